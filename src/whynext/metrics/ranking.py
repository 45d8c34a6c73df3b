"""Top-k ranking metrics: recall, NDCG, hit rate, precision and MRR."""

import numpy as np
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.linalg.sparse import get_values

CUTOFFS = (5, 10, 20, 30, 40, 50, 100)
MAX_K = max(CUTOFFS)


def compute_discounts(positions: np.ndarray) -> np.ndarray:
    """Return the DCG discount of each list position, counted from 0."""
    return 1 / np.log2(positions + 2)


def compute_query_metrics(ranked_lists: RankedLists, ground_truth: sparse.csr_array, k: int) -> dict[str, np.ndarray]:
    """Return each metric at cutoff `k`, with one value per row of `ground_truth`, of shape (queries, targets).

    Relevance is binary. A query without a list scores 0.
    """
    query_count = ground_truth.shape[0]
    is_relevant = get_values(ground_truth, ranked_lists.queries, ranked_lists.targets) > 0
    is_hit = is_relevant & (ranked_lists.ranks <= k)
    hit_queries = ranked_lists.queries[is_hit]
    hit_ranks = ranked_lists.ranks[is_hit]
    hit_counts = np.bincount(hit_queries, minlength=query_count)
    relevant_counts = np.diff(ground_truth.indptr)
    first_hits = np.unique(hit_queries, return_index=True)[1]

    discounts = compute_discounts(np.arange(k))
    dcg = np.bincount(hit_queries, weights=discounts[hit_ranks - 1], minlength=query_count)
    ideal_dcg = np.cumsum(discounts)[np.minimum(relevant_counts, k) - 1]
    return {
        "recall": hit_counts / relevant_counts,
        "ndcg": dcg / ideal_dcg,
        "hit": hit_counts > 0,
        "precision": hit_counts / k,
        "mrr": np.bincount(hit_queries[first_hits], weights=1 / hit_ranks[first_hits], minlength=query_count),
    }


def compute_mean_metrics(ranked_lists: RankedLists, ground_truth: sparse.csr_array, k: int) -> dict[str, float]:
    """Return the mean over queries of each metric of `compute_query_metrics`."""
    query_metrics = compute_query_metrics(ranked_lists, ground_truth, k)
    return {name: float(values.mean()) for name, values in query_metrics.items()}


def compute_early_stopping_score(ranked_lists: RankedLists, ground_truth: sparse.csr_array) -> float:
    """Return the mean NDCG at `MAX_K`, which is the least noisy of the metrics."""
    return compute_mean_metrics(ranked_lists, ground_truth, MAX_K)["ndcg"]
