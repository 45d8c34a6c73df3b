"""Tests which of two intentions significantly more often occurs first in sessions."""

import numpy as np
from scipy import sparse, stats

_MIN_SESSION_COUNT = 8
_SIGNIFICANCE_LEVEL = 0.05
_MAX_FALSE_DISCOVERY_RATE = 0.3
_NULL_PROBABILITY = 0.5  # Under the null hypothesis both orders are equally likely.


def find_observed_directions(precedence_counts: sparse.csr_array) -> sparse.csr_array:
    """Return an upper triangular matrix: 1 where the row significantly precedes the column, and -1 for the reverse.

    `precedence_counts[a, b]` is the number of sessions in which a precedes b. The test is a two-sided sign test with
    mid-p values. Thousands of pairs are tested, so the Benjamini-Hochberg procedure limits the false discovery rate.
    """
    pair_counts = sparse.triu(precedence_counts + precedence_counts.T, k=1, format="coo").astype(np.float64)
    totals = pair_counts.sum(axis=0) + pair_counts.sum(axis=1)
    # A pair must reach its expected count, or a popular intention that tends to come early would precede all others.
    expected_counts = totals[pair_counts.row] * totals[pair_counts.col] / max(totals.sum(), 1)
    is_tested = pair_counts.data >= np.maximum(expected_counts, _MIN_SESSION_COUNT)
    if not is_tested.any():
        return sparse.csr_array(precedence_counts.shape)
    heads = pair_counts.row[is_tested]
    tails = pair_counts.col[is_tested]
    session_counts = pair_counts.data[is_tested]
    forward_counts = precedence_counts[heads, tails]
    minority_counts = np.minimum(forward_counts, session_counts - forward_counts)
    tail_probabilities = stats.binom.cdf(minority_counts, session_counts, _NULL_PROBABILITY)
    point_probabilities = stats.binom.pmf(minority_counts, session_counts, _NULL_PROBABILITY)
    p_values = np.minimum(1, 2 * tail_probabilities - point_probabilities)
    q_values = stats.false_discovery_control(p_values)
    is_significant = (p_values <= _SIGNIFICANCE_LEVEL) & (q_values <= _MAX_FALSE_DISCOVERY_RATE)
    directions = np.sign(forward_counts - session_counts / 2) * is_significant
    return sparse.csr_array((directions, (heads, tails)), shape=precedence_counts.shape)
