"""Tests whether any intention-based item graph source improves on titles and co-occurrence, on `beauty`'s training set.

Each model is trained without the last training item of every sequence, and is evaluated on the held-out items that
early stopping did not use.
"""

import numpy as np
from datasets import build_parser, load_task
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.graph.store import Graph
from whynext.intentions.item_graph import NEIGHBOR_COUNT, ItemGraph
from whynext.intentions.linking import add_session_links
from whynext.linalg.sparse import (
    apply_idf,
    binarize,
    keep_top_k_per_row,
    multiply_top_k,
    normalize_rows_l1,
    normalize_rows_l2,
    remove_diagonal,
)
from whynext.metrics.ranking import compute_query_metrics
from whynext.models.rigrec import encode_sessions
from whynext.models.training.sequential import NextItemTrainer
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.settings import SessionSettings
from whynext.splitting import SessionSplit, split_sessions
from whynext.utils.progress import suppress_logging

K = 20
EPOCH_COUNT = 8
VALIDATION_FRACTION = 0.1
RARE_ITEM_SESSION_LIMIT = 8  # An item in fewer training sessions than this is rare.

Sources = dict[str, sparse.csr_array]


def build_knn_graph(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """Return the row-normalized top cosines between the rows of `left` and `right`, with the shape (items, items)."""
    cosines = multiply_top_k(normalize_rows_l2(left), normalize_rows_l2(right).T, NEIGHBOR_COUNT + 1)
    return normalize_rows_l1(remove_diagonal(cosines))


def build_designs(graph: Graph, default_sources: Sources, session_items: sparse.csr_array) -> dict[str, Sources]:
    """Return the sources that each design adds to titles and co-occurrence."""
    session_intentions = graph.to_matrix("session", "has_intention", "intention", "score")
    item_intentions = apply_idf((session_items.T @ binarize(session_intentions)).tocsr())
    item_top_intentions = apply_idf((session_items.T @ binarize(keep_top_k_per_row(session_intentions, 1))).tocsr())
    served_intentions = graph.to_matrix("item", "serves", "intention", "score")
    successors = sum(graph.to_matrix("intention", name, "intention", "score") for name in ("before", "causes"))
    return {
        "none": {},
        "concepts and relations": {name: default_sources[name] for name in ("concepts", "relations")},
        "each session's surest intention": {"added": build_knn_graph(item_top_intentions, item_top_intentions)},
        "directed relations": {"added": build_knn_graph((item_intentions @ successors).tocsr(), item_intentions)},
        "intentions of single products": {"added": build_knn_graph(served_intentions, served_intentions)},
    }


def train_and_evaluate(
    split: SessionSplit, text_embeddings: np.ndarray, sources: Sources, settings: SessionSettings
) -> np.ndarray:
    """Train RIGRec on `split.train`, and return the recall at `K` of each of `split.labeled_rows`."""
    item_count = len(text_embeddings)
    validation_labels = split.get_ground_truth(split.validation_rows, item_count)
    with suppress_logging():
        trainer = NextItemTrainer(text_embeddings, sources, settings)
        trainer.train_with_early_stopping(split.train, split.validation_rows, validation_labels, repeats=False)
    queries = split.train[split.labeled_rows]
    item_embeddings = trainer.model.compute_item_embeddings().detach()
    query_embeddings = encode_sessions(trainer.model.encoder, item_embeddings, queries, settings.training.max_length)
    ranked_lists = rank_by_dot_product(
        query_embeddings, item_embeddings.numpy(), K, queries.to_count_matrix(item_count)
    )
    return compute_query_metrics(ranked_lists, split.get_ground_truth(split.labeled_rows, item_count), K)["recall"]


def build_segment_masks(
    queries: Sequences, target_items: np.ndarray, session_items: sparse.csr_array, categories: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a mask of shape (queries,) for each segment that is reported."""
    last_items = queries.items[queries.ends - 1]
    return {
        "all": np.ones(len(queries), dtype=bool),
        "rare items": session_items.sum(axis=0)[target_items] < RARE_ITEM_SESSION_LIMIT,
        "another category": categories[target_items] != categories[last_items],
    }


def main() -> None:
    options = build_parser(__doc__, ["beauty"]).parse_args()
    with suppress_logging():
        model = load_task(options.data, "beauty").fit(model="none")
    training_settings = {"max_epochs": EPOCH_COUNT, "patience": EPOCH_COUNT}
    settings = model.settings.with_changes({"model": "rigrec", "training": training_settings})
    feature_store = model.engine.feature_store
    text_embeddings = feature_store.text_embeddings
    item_count = len(text_embeddings)

    split = split_sessions(feature_store.sessions, VALIDATION_FRACTION, np.zeros(0, dtype=int))
    graph = add_session_links(model.graph, model.engine.predictor, split.train)
    default_sources = ItemGraph(graph, text_embeddings, settings).build_sources(split.train)
    base_sources = {name: default_sources[name] for name in ("titles", "co-occurrence")}
    session_items = binarize(split.train.to_count_matrix(item_count))

    queries = split.train[split.labeled_rows]
    target_items = split.get_ground_truth(split.labeled_rows, item_count).indices
    segment_masks = build_segment_masks(queries, target_items, session_items, feature_store.tables["category"])
    print(*(f"{segment}: {mask.sum():,} queries" for segment, mask in segment_masks.items()), sep="  ")

    for design, added_sources in build_designs(graph, default_sources, session_items).items():
        segment_recalls = []  # Shape (seeds, segments).
        for seed in range(options.seeds):
            seed_settings = settings.with_changes({"seed": seed})
            recalls = train_and_evaluate(split, text_embeddings, base_sources | added_sources, seed_settings)
            segment_recalls.append([recalls[mask].mean() for mask in segment_masks.values()])
        means = np.mean(segment_recalls, axis=0)
        standard_deviations = np.std(segment_recalls, axis=0, ddof=1)
        summaries = [
            f"{segment} {mean:.4f} ± {std:.4f}"
            for segment, mean, std in zip(segment_masks, means, standard_deviations, strict=True)
        ]
        print(design, *summaries, sep="  ", flush=True)


if __name__ == "__main__":
    main()
