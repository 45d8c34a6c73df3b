"""Measures how well a bundle's generated intentions retrieve its human-written intent, compared with its titles.

FOLDER contains BundleRec's items.csv, bundle_items.csv and bundle_intents.csv.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

from whynext.intentions.annotation import annotate_sessions
from whynext.intentions.prompts import format_product_line
from whynext.linalg.dense import normalize_vectors
from whynext.llm.cache import CallCache
from whynext.llm.chat.base import ChatModel, sanitize_prompt_text
from whynext.llm.embedder import ENGLISH_EMBEDDER, Embedder, SentenceEmbedder
from whynext.llm.factory import create_chat_model

CUTOFFS = (1, 10, 50)
Z_SCORE_95 = 1.96


def read_intents(directory: Path) -> pl.DataFrame:
    """Read each bundle's `intent`, in lowercase and without surrounding spaces and periods."""
    intents = pl.read_csv(directory / "bundle_intents.csv").drop_nulls("intent")
    return intents.with_columns(pl.col("intent").str.to_lowercase().str.strip_chars(" ."))


def sample_bundles(directory: Path, intents: pl.DataFrame, bundle_count: int) -> pl.DataFrame:
    """Return `bundle_count` random rows of `intents`, with the list of each bundle's item titles in `title`."""
    items = pl.read_csv(directory / "bundle_items.csv").join(pl.read_csv(directory / "items.csv"), on="item_id")
    titles = items.drop_nulls("title").sort("bundle_id", "item_id").group_by("bundle_id").agg("title")
    bundles = intents.join(titles, on="bundle_id").sort("bundle_id")
    return bundles[np.random.default_rng(0).permutation(len(bundles))[:bundle_count]]


def embed_groups(text_groups: list[list[str]], embedder: Embedder, embedding_dim: int) -> np.ndarray:
    """Return normalized mean embeddings with the shape (groups, embedding_dim). An empty group gives zeros."""
    means = [embedder.embed(texts).mean(axis=0) if texts else np.zeros(embedding_dim) for texts in text_groups]
    return normalize_vectors(np.array(means))


def format_retrieval_metrics(scores: np.ndarray, target_indices: np.ndarray) -> str:
    """Format hit rates and MRR with its 95% confidence interval. `scores` has the shape (bundles, intents)."""
    target_scores = scores[np.arange(len(target_indices)), target_indices, None]
    ranks = (scores >= target_scores).sum(axis=1)  # Ties count against the target.
    hit_rates = "  ".join(f"Hit@{k} {(ranks <= k).mean():.3f}" for k in CUTOFFS)
    reciprocal_ranks = 1 / ranks
    half_width = Z_SCORE_95 * reciprocal_ranks.std() / len(ranks) ** 0.5
    return f"{hit_rates}  MRR {reciprocal_ranks.mean():.3f} ± {half_width:.3f}"


def evaluate_retrieval(directory: Path, bundle_count: int, chat: ChatModel, embedder: Embedder) -> None:
    """Print the retrieval metrics of each query representation on the dataset in `directory`."""
    intents = read_intents(directory)
    bundles = sample_bundles(directory, intents, bundle_count)
    # Identical intents are one target, because no query could distinguish them.
    distinct_intents = intents["intent"].unique().sort()
    intent_embeddings = embedder.embed(distinct_intents.to_list())
    embedding_dim = intent_embeddings.shape[1]
    target_indices = distinct_intents.search_sorted(bundles["intent"]).to_numpy()

    baskets = [[format_product_line(title, None, None, None, None) for title in titles] for titles in bundles["title"]]
    results = annotate_sessions(baskets, chat, CallCache())
    annotations = [annotation or [] for annotation in results.values]

    query_texts = {
        "raw titles": [[sanitize_prompt_text(title) for title in titles] for titles in bundles["title"]],
        "intentions": [[intention for intention, _ in annotation] for annotation in annotations],
        "intentions and concepts": [
            [text for intention, concepts in annotation for text in (intention, *concepts)]
            for annotation in annotations
        ],
    }
    queries = {name: embed_groups(text_groups, embedder, embedding_dim) for name, text_groups in query_texts.items()}
    queries["all together"] = queries["raw titles"] + queries["intentions and concepts"]

    print(f"{directory.name}: {len(bundles)} random bundles among {len(distinct_intents):,} distinct intents.")
    print(results.summarize("Described", "bundles"))
    for name, query_embeddings in queries.items():
        print(f"  {name:<24}{format_retrieval_metrics(query_embeddings @ intent_embeddings.T, target_indices)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--bundles", type=int, default=160, help="from each folder (default: 160)")
    options = parser.parse_args()
    with closing(create_chat_model(None, None)) as chat:
        for directory in options.directories:
            evaluate_retrieval(directory, options.bundles, chat, SentenceEmbedder(ENGLISH_EMBEDDER, CallCache(), "cpu"))


if __name__ == "__main__":
    main()
