"""Reproduces the B2B paper's table 4: random, popularity, RecBole's FM, AutoInt and KGCN, and whynext's KGAT alone.

RecBole gets the same training pairs, validation pairs and item attributes as KGAT.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from datasets import build_parser, format_metric, load_task

import whynext
from whynext.data.ranked_lists import RankedLists
from whynext.evaluation.evaluate import rank_test_queries
from whynext.evaluation.ground_truth import GroundTruth
from whynext.features.kg_store import list_item_attributes
from whynext.linalg.sparse import binarize, get_entry_rows
from whynext.metrics.ranking import compute_mean_metrics
from whynext.retrieval.top_k import select_top_k
from whynext.splitting import split_pairs
from whynext.utils.progress import suppress_logging

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
sys.path.append(str(SCRIPT_DIRECTORY.parent / "speed"))
import peers  # noqa: E402

K = 20
MAX_ATTRIBUTES_PER_ITEM = 20
VALIDATION_FRACTION = 0.1
RANDOM_BASELINE_SEED_COUNT = 5


def write_atomic_files(model: whynext.Recommender, output_directory: Path) -> None:
    """Write the training data of `model` to `output_directory`/data, in RecBole's atomic file format."""
    user_items = binarize(model.engine.schema.get_user_items(model.graph))
    validation_pairs = split_pairs(user_items, VALIDATION_FRACTION, np.random.default_rng(0))
    attributes = list_item_attributes(model.graph).with_columns(
        pl.col("item").cast(pl.String), node="n" + pl.col("node").cast(pl.String)
    )
    items = pl.DataFrame({"item": np.arange(user_items.shape[1]).astype(str)})

    # FM and AutoInt pad every item to the longest attribute list, so each item keeps only the attributes
    # with the highest support among those that another item also has.
    shared_attributes = attributes.filter(pl.len().over("node") > 1).sort("support", "node", descending=True)
    attribute_lists = shared_attributes.group_by("item").agg(pl.col("node").head(MAX_ATTRIBUTES_PER_ITEM).str.join(" "))

    # RecBole's KGCN requires every item to occur in the graph.
    placeholder_triples = items.select("item", relation=pl.lit("is"), node=pl.lit("item"))
    triples = pl.concat([attributes.select("item", "relation", "node"), placeholder_triples])

    user_rows = get_entry_rows(user_items)
    tables_by_extension = {
        "item": items.join(attribute_lists, on="item", how="left").select(
            pl.col("item").alias("item_id:token"), pl.col("node").fill_null("none").alias("facts:token_seq")
        ),
        "kg": triples.rename({"item": "head_id:token", "relation": "relation_id:token", "node": "tail_id:token"}),
        "link": pl.DataFrame({"item_id:token": items["item"], "entity_id:token": items["item"]}),
        "inter": pl.DataFrame(
            {
                "user_id:token": user_rows,
                "item_id:token": user_items.indices,
                "held:float": validation_pairs[user_rows, user_items.indices],
            }
        ),
    }
    (output_directory / "data").mkdir()
    for extension, table in tables_by_extension.items():
        table.write_csv(output_directory / "data" / f"data.{extension}", separator="\t")


def run_peer(python: Path, peer: str, budget_seconds: str, seed: int, working_directory: Path) -> np.ndarray:
    """Tune and train one RecBole model, and return its scores with the shape (test users, items)."""
    command = [python, SCRIPT_DIRECTORY / "baselines_recbole.py", peer, budget_seconds, str(seed)]
    subprocess.run(command, cwd=working_directory, check=True, env=os.environ | {"DGLBACKEND": "pytorch"})
    return np.load(working_directory / "scores.npy")


def compare_methods(name: str, options: argparse.Namespace, peer_python: Path) -> None:
    """Print the recall and hit rate of every method on the dataset `name`."""
    task = load_task(options.data, name)
    with suppress_logging():
        models = [task.fit(ranker=False, seed=seed) for seed in range(options.seeds)]
        model = models[0]
        vocabularies = model.graph.vocabularies
        ground_truth = GroundTruth.from_pairs(
            task.test_pairs, vocabularies[model.query_type], vocabularies[model.target_type]
        )
    query_rows = ground_truth.rows
    extractor = model.engine.create_extractor(query_rows)

    def print_metrics(method: str, lists_by_seed: list[RankedLists]) -> None:
        metrics = pl.DataFrame([compute_mean_metrics(lists, ground_truth.relevant_items, K) for lists in lists_by_seed])
        summaries = [format_metric(metric, K, metrics[metric]) for metric in ("recall", "hit")]
        print(name, method, *summaries, sep="  ", flush=True)

    def rank_by_scores(scores: np.ndarray) -> RankedLists:
        return RankedLists.from_dense(*select_top_k(scores, K, extractor.excluded))

    random_lists = [
        rank_by_scores(np.random.default_rng(seed).random(extractor.user_items.shape))
        for seed in range(RANDOM_BASELINE_SEED_COUNT)
    ]
    print_metrics("random", random_lists)
    print_metrics("popularity", [rank_by_scores(extractor.compute_baseline_scores()["popularity"])])
    print_metrics("whynext KGAT", [rank_test_queries(seed_model.engine, ground_truth) for seed_model in models])

    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        write_atomic_files(model, working_directory)
        np.save(working_directory / "users.npy", query_rows)
        for peer in options.peers.split(","):
            peer_lists = [
                rank_by_scores(run_peer(peer_python, peer, options.seconds, seed, working_directory))
                for seed in range(options.peer_seeds)
            ]
            print_metrics(peer, peer_lists)


def main() -> None:
    parser = build_parser(__doc__, ["iowa", "korea", "ml-100k"])
    parser.add_argument("--seconds", default="120", help="the tuning budget of each peer on each data set")
    parser.add_argument("--peers", default="FM,AutoInt,KGCN")
    parser.add_argument("--peer-seeds", type=int, default=1)
    options = parser.parse_args()
    peer_python = peers.install("recbole")
    for name in options.names:
        compare_methods(name, options, peer_python)


if __name__ == "__main__":
    main()
