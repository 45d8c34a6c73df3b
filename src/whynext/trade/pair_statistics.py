"""Counts, dates and attributes of each user and item pair."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from whynext.data.vocabulary import UNKNOWN
from whynext.linalg.sparse import count_pairs, sum_pair_weights
from whynext.trade.interactions import Interactions

USER_AXIS = 0
ITEM_AXIS = 1


@dataclass(frozen=True)
class AttributeColumn:
    """A dictionary-encoded column, with the graph nodes that each distinct value maps to."""

    value_indices: np.ndarray
    """Shape (rows,): the index of each row's value, or UNKNOWN for a null."""
    value_nodes: sparse.csr_array
    """Shape (distinct values, nodes), binary."""


@dataclass(frozen=True)
class PairStatistics:
    """Aggregates for each (user, item) pair that has interactions. Each array has shape (pairs,)."""

    shape: tuple[int, int]
    """The user count and the item count."""
    users: np.ndarray
    items: np.ndarray
    interaction_counts: np.ndarray
    first_days: np.ndarray
    last_days: np.ndarray
    attribute_counts: dict[str, sparse.csr_array]
    """For each column, shape (pairs, nodes): how many of the pair's interactions map to each node."""

    @classmethod
    def from_interactions(
        cls, interactions: Interactions, columns: dict[str, AttributeColumn], end_day: int | None = None
    ) -> PairStatistics:
        """Aggregate all `interactions`, or those before `end_day`."""
        selection = np.s_[:] if end_day is None else interactions.days < end_day
        users, items = interactions.pair_indices
        days = interactions.days[selection]
        item_count = len(interactions.items)
        pair_keys, pair_indices, interaction_counts = np.unique(
            users[selection] * item_count + items[selection], return_inverse=True, return_counts=True
        )
        first_days = np.full(len(pair_keys), days.max())
        last_days = np.full(len(pair_keys), days.min())
        np.minimum.at(first_days, pair_indices, days)
        np.maximum.at(last_days, pair_indices, days)
        attribute_counts = {}
        for name, column in columns.items():
            value_indices = column.value_indices[selection]
            has_value = value_indices != UNKNOWN
            counts_shape = (len(pair_keys), column.value_nodes.shape[0])
            attribute_counts[name] = (
                count_pairs(pair_indices[has_value], value_indices[has_value], counts_shape) @ column.value_nodes
            )
        users, items = np.divmod(pair_keys, item_count)
        shape = (len(interactions.users), item_count)
        return cls(shape, users, items, interaction_counts, first_days, last_days, attribute_counts)

    def select(self, mask: np.ndarray) -> PairStatistics:
        """Return the statistics of the pairs that `mask` selects."""
        return PairStatistics(
            shape=self.shape,
            users=self.users[mask],
            items=self.items[mask],
            interaction_counts=self.interaction_counts[mask],
            first_days=self.first_days[mask],
            last_days=self.last_days[mask],
            attribute_counts={name: counts[mask] for name, counts in self.attribute_counts.items()},
        )

    def to_matrix(self, values: np.ndarray) -> sparse.csr_array:
        """Return `values`, of shape (pairs,), as a matrix of shape (users, items) without explicit zeros."""
        matrix = sum_pair_weights(self.users, self.items, values, self.shape)
        matrix.eliminate_zeros()
        return matrix

    def sum_attribute_counts(self, column: str, axis: int) -> sparse.csr_array:
        """Sum the counts of `column` to shape (users, nodes) for USER_AXIS, or (items, nodes) for ITEM_AXIS."""
        row_indices = self.users if axis == USER_AXIS else self.items
        pair_count = len(row_indices)
        incidence = count_pairs(row_indices, np.arange(pair_count), (self.shape[axis], pair_count))
        return incidence @ self.attribute_counts[column]
