"""The top-k lists of a batch of queries, stored as parallel flat arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class RankedLists:
    """One entry per recommendation, sorted by query and then by rank. Ranks start at 1."""

    queries: np.ndarray
    ranks: np.ndarray
    targets: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_dense(cls, targets: np.ndarray, scores: np.ndarray) -> RankedLists:
        """Convert arrays of shape (queries, k). A score of -inf marks padding at the end of a list."""
        rows, positions = np.nonzero(scores > -np.inf)
        return cls(rows, positions + 1, targets[rows, positions], scores[rows, positions])

    @classmethod
    def concatenate(cls, blocks: Iterable[tuple[np.ndarray, RankedLists]]) -> RankedLists:
        """Concatenate `(query_indices, lists)` blocks. `query_indices` maps block queries to output queries."""
        block_columns = [
            (query_indices[lists.queries], lists.ranks, lists.targets, lists.scores) for query_indices, lists in blocks
        ]
        return cls(*map(np.concatenate, zip(*block_columns, strict=True)))

    @cached_property
    def positions(self) -> np.ndarray:
        """The zero-based position of each entry within its query's list."""
        return np.arange(len(self.queries)) - np.searchsorted(self.queries, self.queries)

    def select(self, selection: np.ndarray) -> RankedLists:
        """Return the entries at `selection`, a mask or an index array. Ranks are not renumbered."""
        return RankedLists(
            self.queries[selection], self.ranks[selection], self.targets[selection], self.scores[selection]
        )

    def to_padded(self, query_count: int) -> np.ndarray:
        """Return the targets with the shape (query_count, max_list_length), padded with 0."""
        targets = np.zeros((query_count, self.positions.max(initial=0) + 1), dtype=np.int64)
        targets[self.queries, self.positions] = self.targets
        return targets
