"""Summaries of holdout metrics with 95% confidence intervals, and paired comparisons with a baseline."""

from typing import Any

import numpy as np
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.metrics.ranking import CUTOFFS, compute_query_metrics
from whynext.metrics.statistics import Z_SCORE_95

PRIMARY_K = 20


def compute_confidence_half_width(values: np.ndarray) -> float:
    """Return the half-width of the 95% confidence interval of the mean, by the normal approximation."""
    return float(Z_SCORE_95 * values.std() / np.sqrt(max(len(values) - 1, 1)))


def compute_metrics(
    ranked_lists: RankedLists, ground_truth: sparse.csr_array, target_count: int
) -> list[dict[str, Any]]:
    """Return one row per cutoff, with each metric's mean and, as `<metric>_margin`, its confidence half-width.

    `coverage` is the fraction of the `target_count` targets that appear in any list.
    """
    rows = []
    for k in CUTOFFS:
        row: dict[str, Any] = {"k": k}
        for name, values in compute_query_metrics(ranked_lists, ground_truth, k).items():
            row[name] = float(values.mean())
            row[f"{name}_margin"] = compute_confidence_half_width(values)
        row["coverage"] = len(np.unique(ranked_lists.targets[ranked_lists.ranks <= k])) / target_count
        row["queries"] = ground_truth.shape[0]
        rows.append(row)
    return rows


def format_comparison(
    subject: str, model_lists: RankedLists, baseline_lists: RankedLists, ground_truth: sparse.csr_array
) -> str:
    """Return a sentence on `subject` that says whether the paired NDCG difference is significant at the 95% level."""
    model_ndcg = compute_query_metrics(model_lists, ground_truth, PRIMARY_K)["ndcg"]
    baseline_ndcg = compute_query_metrics(baseline_lists, ground_truth, PRIMARY_K)["ndcg"]
    differences = model_ndcg - baseline_ndcg
    mean_difference = differences.mean()
    half_width = compute_confidence_half_width(differences)
    if abs(mean_difference) <= half_width:
        conclusion = "no clear difference"
    elif mean_difference > 0:
        conclusion = "a clear gain"
    else:
        conclusion = "a clear loss"
    means = f"NDCG@{PRIMARY_K} {model_ndcg.mean():.4f} against {baseline_ndcg.mean():.4f}"
    return f"{subject}: {conclusion} ({means}, {mean_difference:+.4f} \u00b1 {half_width:.4f})."
