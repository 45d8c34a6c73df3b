"""An adjacency matrix in a memory-mapped temporary file, for relations that do not fit in memory."""

import tempfile
from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy import sparse

from whynext.linalg.sparse import count_pairs, expand_counts, split_row_blocks

_EDGES_PER_BATCH = 8_000_000


class DiskAdjacency:
    """The symmetric matrix A + A', where A[head, tail] counts the `edges`. All node indices are below `size`."""

    def __init__(self, edges: pl.LazyFrame, size: int) -> None:
        self.size = size
        # A counting sort in two passes: compute the degrees, then write each node's neighbors to its range.
        self.degrees = np.zeros(size, dtype=np.int64)
        for nodes, _ in _iterate_symmetric_batches(edges):
            self.degrees += np.bincount(nodes, minlength=size)
        self._row_starts = np.cumsum(self.degrees) - self.degrees
        with tempfile.TemporaryFile() as file:
            # The extra element is there because a memory map cannot be empty.
            self._neighbors = np.memmap(file, np.int32, "w+", shape=int(self.degrees.sum()) + 1)
        write_offsets = self._row_starts.copy()
        for nodes, neighbors in _iterate_symmetric_batches(edges):
            counts = np.bincount(nodes, minlength=size)
            # Sort by (node, neighbor), packed into the high and low 32 bits. The cast keeps the neighbor.
            packed_edges = np.sort(nodes.astype(np.int64) << 32 | neighbors)
            self._neighbors[_concatenate_ranges(write_offsets, counts)] = packed_edges.astype(np.int32)
            write_offsets += counts

    def left_multiply(self, left: sparse.csr_array) -> sparse.csr_array:
        """Return `left @ (A + A')`. Duplicate entries in the result are not summed."""
        counts = self.degrees[left.indices]
        indptr = np.append(0, np.cumsum(counts))[left.indptr].astype(np.int32)
        columns = self._neighbors[_concatenate_ranges(self._row_starts[left.indices], counts)]
        return sparse.csr_array((left.data.repeat(counts), columns, indptr), (left.shape[0], self.size))

    def sample_neighbors(self, max_neighbor_count: int) -> sparse.csr_array:
        """Return the matrix in memory, with at most `max_neighbor_count` evenly spaced neighbors per node."""
        sample_counts = np.minimum(self.degrees, max_neighbor_count)
        matrices = []
        for block in split_row_blocks(self.size, max_neighbor_count):
            block_counts = sample_counts[block]
            rows, indices = expand_counts(block_counts)
            indices = self._row_starts[block][rows] + indices * self.degrees[block][rows] // block_counts[rows]
            matrices.append(count_pairs(rows, self._neighbors[indices], (len(block_counts), self.size)))
        return sparse.vstack(matrices, format="csr")


def _iterate_symmetric_batches(edges: pl.LazyFrame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `(heads, tails)` and then `(tails, heads)` for each batch of `edges`."""
    for batch in edges.select("head", "tail").collect_batches(chunk_size=_EDGES_PER_BATCH):
        heads = batch["head"].to_numpy()
        tails = batch["tail"].to_numpy()
        yield heads, tails
        yield tails, heads


def _concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + count)` for each start and count."""
    return np.arange(counts.sum()) + (starts - np.cumsum(counts) + counts).repeat(counts)
