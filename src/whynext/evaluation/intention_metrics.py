"""Measures the intention paper's three tasks (section 4.2) by cross-validation with sampled negatives."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from whynext.linalg.sparse import get_entry_rows
from whynext.metrics.statistics import Z_SCORE_95
from whynext.utils.progress import create_progress_bar

FOLD_COUNT = 10
_MAX_TEST_QUERY_COUNT = 2000
_HIT_CUTOFFS = (1, 3, 10)

type Encoder = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps query rows to `(query_vectors, target_vectors)`, of shapes (len(rows), dim) and (all targets, dim)."""


@dataclass(frozen=True)
class IntentionTask:
    """A link prediction task, with its trainable method and its cosine baseline."""

    name: str
    ground_truth: sparse.csr_array
    """Shape (queries, targets). It has the annotated edges, and no predicted one."""
    candidate_count: int
    """The number of targets ranked for each edge, including the positive."""
    cosine_encoder: Encoder
    fit_encoder: Callable[[np.ndarray], Encoder]
    """Trains on the given query rows."""


def evaluate_task(task: IntentionTask, rng: np.random.Generator) -> list[dict[str, object]]:
    """Cross-validate `task` over its queries, and return a row of metrics for each method.

    The target of each held-out edge is ranked among random negatives, which are the same for both methods. Large
    data uses only as many folds as it takes to reach `_MAX_TEST_QUERY_COUNT` queries.
    """
    query_rows = rng.permutation(np.flatnonzero(np.diff(task.ground_truth.indptr)))
    folds = [fold[:_MAX_TEST_QUERY_COUNT] for fold in np.array_split(query_rows, FOLD_COUNT)]
    folds = folds[: math.ceil(_MAX_TEST_QUERY_COUNT / len(folds[0]))]
    fold_ranks: dict[str, list[np.ndarray]] = {"cosine": [], "whynext": []}
    seconds = dict.fromkeys(fold_ranks, 0.0)
    edge_query_rows = []
    candidate_counts = []
    with create_progress_bar(f"Evaluating {task.name}", len(folds), "folds") as progress_bar:
        for test_rows in folds:
            edges = _sample_candidates(task.ground_truth[test_rows], task.candidate_count, rng)
            train_rows = np.setdiff1d(query_rows, test_rows)
            for method, encode in {"cosine": task.cosine_encoder, "whynext": task.fit_encoder(train_rows)}.items():
                start_time = time.perf_counter()
                query_vectors, target_vectors = encode(test_rows)
                edge_ranks = [
                    _compute_positive_rank(target_vectors[candidates] @ query_vectors[row]) for row, candidates in edges
                ]
                fold_ranks[method].append(np.array(edge_ranks))
                seconds[method] += time.perf_counter() - start_time
            edge_query_rows += [test_rows[row] for row, _ in edges]
            candidate_counts += [len(candidates) for _, candidates in edges]
            progress_bar.update()

    ranks_by_method = {method: np.concatenate(ranks) for method, ranks in fold_ranks.items()}
    # The edges of one query are correlated, so the standard error is clustered by query.
    mrr_gains = 1 / ranks_by_method["whynext"] - 1 / ranks_by_method["cosine"]
    query_residuals = np.bincount(edge_query_rows, mrr_gains - mrr_gains.mean())
    margin = Z_SCORE_95 * np.linalg.norm(query_residuals) / len(mrr_gains)
    return [
        {
            "task": task.name,
            "method": method,
            "edges": len(ranks),
            "candidates": round(np.mean(candidate_counts)),
            "mrr": np.mean(1 / ranks),
            "margin": margin if method == "whynext" else None,
            **{f"hit@{k}": np.mean(ranks <= k) for k in _HIT_CUTOFFS},
            "ms": 1000 * seconds[method] / len(set(edge_query_rows)),
        }
        for method, ranks in ranks_by_method.items()
    ]


def _sample_candidates(
    ground_truth: sparse.csr_array, candidate_count: int, rng: np.random.Generator
) -> list[tuple[int, np.ndarray]]:
    """Return `(row, candidates)` for each edge of `ground_truth`. The first candidate is the edge's target."""
    target_count = ground_truth.shape[1]
    edges = []
    for row, positive in zip(get_entry_rows(ground_truth), ground_truth.indices, strict=True):
        negatives = _sample_negatives(ground_truth[[row]].indices, target_count, candidate_count - 1, rng)
        edges.append((row, np.append(positive, negatives)))
    return edges


def _sample_negatives(
    positives: np.ndarray, target_count: int, negative_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return up to `negative_count` distinct targets that are not in `positives`."""
    sampled = rng.choice(target_count, min(target_count, negative_count + len(positives)), replace=False)
    return sampled[~np.isin(sampled, positives)][:negative_count]


def _compute_positive_rank(scores: np.ndarray) -> float:
    """Return the 1-based rank of `scores[0]`. Each tie adds one half."""
    higher_count = (scores[1:] > scores[0]).sum()
    tie_count = (scores[1:] == scores[0]).sum()
    return float(1 + higher_count + tie_count / 2)
