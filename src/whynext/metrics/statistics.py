"""Confidence intervals and inter-rater agreement."""

import numpy as np

Z_SCORE_95 = 1.959964  # The 97.5th percentile of the standard normal distribution.


def compute_wilson_interval(success_count: float, trial_count: int) -> tuple[float, float]:
    """Return the bounds of the 95% Wilson score interval. `success_count` is fractional when raters disagree."""
    center = success_count + Z_SCORE_95**2 / 2
    half_width = Z_SCORE_95 * np.sqrt(success_count * (trial_count - success_count) / trial_count + Z_SCORE_95**2 / 4)
    denominator = trial_count + Z_SCORE_95**2
    return float((center - half_width) / denominator), float((center + half_width) / denominator)


def compute_agreement(positive_counts: np.ndarray, rater_counts: np.ndarray) -> tuple[float | None, float | None]:
    """Return the observed agreement and Krippendorff's alpha for binary labels.

    Each item has `rater_counts` labels, at least 2, of which `positive_counts` are positive. Both results are None
    without items, and alpha is None if all labels are equal.
    """
    if not len(rater_counts):
        return None, None
    negative_counts = rater_counts - positive_counts
    label_count = rater_counts.sum()
    observed_disagreement = (2 * positive_counts * negative_counts / (rater_counts - 1)).sum() / label_count
    expected_disagreement = 2 * positive_counts.sum() * negative_counts.sum() / (label_count * (label_count - 1))
    alpha = 1 - observed_disagreement / expected_disagreement if expected_disagreement else None
    return 1 - observed_disagreement, alpha
