"""Reproduces the intention paper's table 10 on `beauty`: RecBole's session models, each with a CPU time budget."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from datasets import build_parser, read_string_csv

from whynext.data.ranked_lists import RankedLists
from whynext.data.vocabulary import Vocabulary
from whynext.evaluation.ground_truth import GroundTruth
from whynext.metrics.ranking import compute_mean_metrics

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
sys.path.append(str(SCRIPT_DIRECTORY.parent / "speed"))
import peers  # noqa: E402

CUTOFFS = (10, 20)


def write_peer_inputs(train_pairs: pl.DataFrame, test_pairs: pl.DataFrame, output_directory: Path) -> None:
    """Write RecBole's interaction file, and `train_pairs` as history.npy with the shape (2, events).

    The test pairs get the latest timestamps, so RecBole's leave-one-out split selects them as its test set.
    """
    interactions = pl.concat([train_pairs, test_pairs]).with_row_index("timestamp:float")
    interactions = interactions.rename({"query": "user_id:token", "target": "item_id:token"})
    (output_directory / "data").mkdir()
    interactions.write_csv(output_directory / "data" / "data.inter", separator="\t")
    np.save(output_directory / "history.npy", train_pairs.to_numpy().T.astype(str))


def read_recommendations(path: Path) -> pl.DataFrame:
    """Read `query`, `target` and `rank` from an array whose rows are a query ID followed by its top k target IDs."""
    rows = np.load(path)
    query_ids = rows[:, 0]
    target_ids = rows[:, 1:]
    recommendations = pl.DataFrame({"query": query_ids.repeat(target_ids.shape[1]), "target": target_ids.ravel()})
    return recommendations.with_columns(rank=pl.int_range(1, pl.len() + 1).over("query"))


def print_metrics(model_name: str, recommendations: pl.DataFrame, test_pairs: pl.DataFrame) -> None:
    queries = Vocabulary.from_columns(test_pairs["query"])
    targets = Vocabulary.from_columns(recommendations["target"], test_pairs["target"])
    recommendations = recommendations.sort("query", "rank")
    ranked_lists = RankedLists(
        queries=queries.encode(recommendations["query"]),
        ranks=recommendations["rank"].to_numpy(),
        targets=targets.encode(recommendations["target"]),
        scores=np.zeros(len(recommendations)),
    )
    ground_truth = GroundTruth.from_pairs(test_pairs, queries, targets)
    for k in CUTOFFS:
        metrics = compute_mean_metrics(ranked_lists, ground_truth.relevant_items, k)
        print(f"{model_name}  recall@{k} {metrics['recall']:.4f}  ndcg@{k} {metrics['ndcg']:.4f}", flush=True)


def main() -> None:
    parser = build_parser(__doc__, ["CORE", "BERT4Rec", "SRGNN"])
    parser.add_argument("--minutes", default="60")
    parser.add_argument("--out", type=Path, help="a folder for each model's lists")
    options = parser.parse_args()
    peer_python = peers.install("recbole")
    events = pl.read_parquet(options.data / "beauty" / "train.parquet").sort("session_id", "position")
    train_pairs = events.select(query=pl.col("session_id").cast(pl.String), target="item_id")
    test_pairs = read_string_csv(options.data / "beauty" / "test.csv")

    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        write_peer_inputs(train_pairs, test_pairs, working_directory)
        for model_name in options.names:
            command = [peer_python, SCRIPT_DIRECTORY / "next_item_recbole.py", model_name, options.minutes]
            subprocess.run(command, cwd=working_directory, check=True)
            recommendations = read_recommendations(working_directory / "lists.npy")
            if options.out:
                recommendations.write_csv(options.out / f"{model_name}.csv")
            print_metrics(model_name, recommendations, test_pairs)


if __name__ == "__main__":
    main()
