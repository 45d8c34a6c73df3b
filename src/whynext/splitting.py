"""Holds out validation data from sessions and from interaction pairs, before any training."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.linalg.sparse import count_pairs, get_entry_rows

# More validation queries slow down every epoch without improving model selection.
MAX_QUERY_COUNT = 4000
_MAX_LABELED_SESSIONS = 30_000
# Short sessions would otherwise lose most of the transitions that the features are computed from.
_MAX_LABELED_TRANSITION_FRACTION = 0.2


@dataclass(frozen=True)
class SessionSplit:
    sessions: Sequences
    validation_rows: np.ndarray
    """Sessions whose last item is held out for validation."""
    labeled_rows: np.ndarray
    """Other sessions, whose last item is held out as a training label for the reranker."""
    leaked_rows: np.ndarray
    """Sessions whose annotation may leak their last item."""

    @cached_property
    def train(self) -> Sequences:
        """All sessions, with the last item removed from `validation_rows` and `labeled_rows`."""
        return self.sessions.drop_last(np.append(self.validation_rows, self.labeled_rows))

    def get_ground_truth(self, rows: np.ndarray, item_count: int) -> sparse.csr_array:
        """Return the last item of each session in `rows`, one-hot encoded with the shape (len(rows), item_count)."""
        return self.sessions[rows].keep_last(1).to_count_matrix(item_count)


def split_sessions(sessions: Sequences, validation_fraction: float, avoid: np.ndarray) -> SessionSplit:
    """Hold out the last item of randomly selected sessions that have at least two items.

    The sessions in `avoid` are never labeled, and are used for validation only if there are too few others.

    The seed is fixed, because different training events would need new chat model calls.
    """
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(sessions.lengths > 1))
    candidates = candidates[np.argsort(np.isin(candidates, avoid), kind="stable")]
    validation_count = min(int(validation_fraction * len(candidates)), MAX_QUERY_COUNT)
    validation_rows, remaining_rows = np.split(candidates, [validation_count])
    remaining_rows = remaining_rows[~np.isin(remaining_rows, avoid)]
    labeled_count = 0
    if len(validation_rows):
        transition_count = (sessions.lengths - 1).sum()
        labeled_count = min(int(transition_count * _MAX_LABELED_TRANSITION_FRACTION), _MAX_LABELED_SESSIONS)
    return SessionSplit(sessions, np.sort(validation_rows), np.sort(remaining_rows[:labeled_count]), avoid)


def split_pairs(
    pairs: sparse.csr_array,
    holdout_fraction: float,
    rng: np.random.Generator,
    is_known_column: np.ndarray | None = None,
    max_query_count: int = MAX_QUERY_COUNT,
) -> sparse.csr_array:
    """Return a random holdout of the entries of `pairs`, with the same shape.

    Every row keeps at least one pair for training, and so does every column outside `is_known_column`.

    Args:
        pairs: Interaction matrix of shape (queries, targets).
        holdout_fraction: The maximum fraction of the entries to hold out.
        rng: The random generator.
        is_known_column: Mask of the columns that another table defines, which need no training pair.
        max_query_count: The maximum number of rows with a held-out pair.
    """
    order = rng.permutation(pairs.nnz)
    rows = get_entry_rows(pairs)[order]
    columns = pairs.indices[order]
    is_eligible = np.ones(len(order), dtype=bool)
    reserved_entries = np.unique(columns, return_index=True)[1]
    if is_known_column is not None:
        reserved_entries = reserved_entries[~is_known_column[columns[reserved_entries]]]
    is_eligible[reserved_entries] = False
    is_eligible[np.unique(rows, return_index=True)[1]] = False
    # Sample from the end of the permutation, because the reserved entries are concentrated at its start.
    holdout = np.flatnonzero(is_eligible)[::-1][: int(holdout_fraction * len(order))]
    query_rows = rng.permutation(np.unique(rows[holdout]))[:max_query_count]
    holdout = holdout[np.isin(rows[holdout], query_rows)]
    return count_pairs(rows[holdout], columns[holdout], pairs.shape)
