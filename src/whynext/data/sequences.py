"""Variable-length item sequences, stored as offsets into one flat array."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from whynext.linalg.sparse import count_pairs, expand_counts


@dataclass(frozen=True)
class Sequences:
    """Sequence n is `items[starts[n]:ends[n]]`. Truncation and indexing share `items` without copying it."""

    items: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_events(cls, session_indices: np.ndarray, items: np.ndarray, session_count: int) -> Sequences:
        """Group `items` by `session_indices`, preserving the event order within each session."""
        lengths = np.bincount(session_indices, minlength=session_count)
        ends = np.cumsum(lengths)
        return cls(items[np.argsort(session_indices, kind="stable")], ends - lengths, ends)

    @classmethod
    def from_items(cls, items: np.ndarray) -> Sequences:
        """Return a single sequence."""
        return cls(items, np.array([0]), np.array([len(items)]))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray | slice) -> Sequences:
        return Sequences(self.items, self.starts[rows], self.ends[rows])

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    def keep_last(self, count: int) -> Sequences:
        """Truncate each sequence to its last `count` items."""
        return Sequences(self.items, np.maximum(self.starts, self.ends - count), self.ends)

    def drop_last(self, rows: np.ndarray) -> Sequences:
        """Remove the last item from the sequences at `rows`."""
        ends = self.ends.copy()
        ends[rows] -= 1
        return Sequences(self.items, self.starts, ends)

    def split_halves(self) -> tuple[Sequences, Sequences]:
        """Return the first and the second half of each sequence. An odd middle item goes to the second."""
        middles = (self.starts + self.ends) // 2
        return Sequences(self.items, self.starts, middles), Sequences(self.items, middles, self.ends)

    def split_windows(self, length: int) -> Sequences:
        """Split from the end into windows of up to `length` + 1 items that contain each transition exactly once."""
        transition_counts = np.maximum(self.lengths - 1, 0)
        window_counts = -(-transition_counts // length)  # Ceiling division.
        rows, window_indices = expand_counts(window_counts)
        ends = self.ends[rows] - window_indices * length
        return Sequences(self.items, np.maximum(self.starts[rows], ends - length - 1), ends)

    def to_events(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sequence index and the item index of every event, in order."""
        rows, positions = expand_counts(self.lengths)
        return rows, self.items[self.starts[rows] + positions]

    def to_padded(self) -> np.ndarray:
        """Return items of shape (sequences, max_length), each row right-padded with its last item."""
        positions = self.starts[:, None] + np.arange(self.lengths.max())
        return self.items[np.minimum(positions, self.ends[:, None] - 1)]

    def to_count_matrix(self, item_count: int) -> sparse.csr_array:
        """Return occurrence counts of shape (sequences, item_count)."""
        return count_pairs(*self.to_events(), (len(self), item_count))

    def split_batches(self, token_budget: int, rng: np.random.Generator | None = None) -> list[np.ndarray]:
        """Return batches of sequence indices with about `token_budget` events each, shuffled if `rng` is provided.

        Sequences are bucketed by length to reduce padding.
        """
        rows = np.arange(len(self)) if rng is None else rng.permutation(len(self))
        rows = rows[np.argsort(self.lengths[rows], kind="stable")]
        batch_indices = (np.cumsum(self.lengths[rows]) - 1) // token_budget
        batches = np.split(rows, np.flatnonzero(np.diff(batch_indices)) + 1) if len(rows) else []
        return batches if rng is None else [batches[index] for index in rng.permutation(len(batches))]
