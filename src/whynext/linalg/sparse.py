"""Operations on CSR matrices: construction, scaling, top-k selection, products and truncated SVD."""

from itertools import pairwise

import numpy as np
from scipy import sparse
from sparse_dot_topn import sp_matmul_topn

from whynext.utils.threads import get_core_count

_ELEMENTS_PER_BLOCK = 8_000_000  # Elements per dense block.
_ENTRIES_PER_CACHE_BLOCK = 400_000  # Stored entries that fit in the CPU cache.
# The multiplication budget of `multiply_top_k` is the largest of three limits: fixed, per row and per entry.
_BASE_MULTIPLICATION_BUDGET = 1_000_000_000
_MULTIPLICATIONS_PER_ROW = 2000
_MULTIPLICATIONS_PER_ENTRY = 8
_MIN_NORM = 1e-12
_MIN_SQUARED_NORM = 1e-24
_SVD_OVERSAMPLING = 8
_RANK_TOLERANCE = 1e-12


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Return a float32 matrix with the number of occurrences of each (row, column) pair."""
    return sum_pair_weights(rows, columns, np.ones(len(rows)), shape)


def sum_pair_weights(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return a float32 matrix with the sum of the `weights` of each (row, column) pair."""
    coordinates = (np.asarray(rows, dtype=np.int32), np.asarray(columns, dtype=np.int32))
    return sparse.csr_array((np.asarray(weights, dtype=np.float32), coordinates), shape=shape)


def binarize(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return a float32 matrix with 1 at each nonzero entry."""
    return (matrix != 0).astype(np.float32)


def get_entry_rows(matrix: sparse.csr_array) -> np.ndarray:
    """Return the row index of each stored entry, aligned with `matrix.indices` and `matrix.data`."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(row_indices, offsets)`, each of length `counts.sum()`. [2, 1] gives ([0, 0, 1], [0, 1, 0])."""
    row_indices = np.repeat(np.arange(len(counts)), counts)
    row_starts = np.cumsum(counts) - counts
    return row_indices, np.arange(len(row_indices)) - row_starts[row_indices]


def get_values(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `matrix[rows, columns]` as a dense vector, also when `rows` is empty."""
    return matrix[rows, columns] if len(rows) else np.zeros(0, dtype=matrix.dtype)


def scale_rows(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    """Return a float32 copy with row i multiplied by `factors[i]`. Zero entries are removed."""
    scaled = matrix.astype(np.float32)
    scaled.data *= np.repeat(factors, np.diff(scaled.indptr))
    scaled.eliminate_zeros()
    return scaled


def scale_columns(matrix: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    """Return a float32 copy with column j multiplied by `factors[j]`. Zero entries stay stored."""
    scaled = matrix.astype(np.float32)
    scaled.data *= factors[scaled.indices]
    return scaled


def compute_idf(matrix: sparse.csr_array) -> np.ndarray:
    """Return each column's inverse document frequency. The rows are the documents."""
    return compute_idf_from_counts(matrix.shape[0], np.bincount(matrix.indices, minlength=matrix.shape[1]))


def compute_idf_from_counts(document_count: int, document_frequencies: np.ndarray) -> np.ndarray:
    """Return log(1 + document_count / document_frequency). A frequency of 0 counts as 1."""
    return np.log1p(document_count / np.maximum(document_frequencies, 1))


def apply_idf(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return a copy with each column multiplied by its inverse document frequency."""
    return scale_columns(matrix, compute_idf(matrix))


def normalize_rows_l1(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return a copy of the non-negative `matrix` in which each nonzero row sums to 1."""
    return scale_rows(matrix, 1 / np.maximum(matrix.sum(axis=1), _MIN_NORM))


def normalize_rows_l2(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return a copy in which each nonzero row has unit L2 norm."""
    squared_norms = matrix.multiply(matrix).sum(axis=1)
    return scale_rows(matrix, 1 / np.sqrt(np.maximum(squared_norms, _MIN_SQUARED_NORM)))


def find_row_argmax(matrix: sparse.csr_array) -> np.ndarray:
    """Return the index in `matrix.data` of the largest entry of each non-empty row. Ties go to the first entry."""
    row_lengths = np.diff(matrix.indptr)
    is_nonempty = row_lengths > 0
    row_starts = matrix.indptr[:-1][is_nonempty]
    row_maxima = np.maximum.reduceat(matrix.data, row_starts)
    maximum_indices = np.flatnonzero(matrix.data == np.repeat(row_maxima, row_lengths[is_nonempty]))
    return maximum_indices[np.searchsorted(maximum_indices, row_starts)]


def keep_top_k_per_row(matrix: sparse.csr_array, k: int) -> sparse.csr_array:
    """Return a copy with only the `k` largest positive entries of each row."""
    return multiply_top_k(matrix, sparse.eye_array(matrix.shape[1], format="csr"), k)


def find_top_k_columns(matrix: sparse.csr_array, k: int) -> np.ndarray:
    """Return the columns of each row's largest positive entries, largest first, with shape (rows, k) and -1 padding."""
    top_columns = np.full((matrix.shape[0], k), -1)
    remaining = matrix.copy()
    nonempty_rows = np.flatnonzero(np.diff(remaining.indptr))
    for rank in range(k):
        entries = find_row_argmax(remaining)
        top_columns[nonempty_rows, rank] = np.where(remaining.data[entries] > 0, remaining.indices[entries], -1)
        remaining.data[entries] = 0
    return top_columns


def compute_truncated_svd(
    matrix: sparse.csr_array, component_count: int, iteration_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest eigenvalues of M'M and their eigenvectors, by randomized subspace iteration.

    These are the squared singular values of `matrix`, in descending order, and its right singular vectors, as columns.
    There are fewer than `component_count` if the rank of `matrix` is lower.
    """
    basis_shape = (matrix.shape[1], component_count + _SVD_OVERSAMPLING)
    basis = np.random.default_rng(0).standard_normal(basis_shape, dtype=np.float32)
    for _ in range(iteration_count):
        basis = _orthonormalize_columns(matrix.T @ (matrix @ basis))
    projected = matrix @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(projected.T @ projected)  # In ascending order.
    return eigenvalues[::-1][:component_count].clip(0), basis @ eigenvectors[:, ::-1][:, :component_count]


def _orthonormalize_columns(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the column space. Decomposing the Gram matrix is several times as fast as QR."""
    float64_matrix = matrix.astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(float64_matrix.T @ float64_matrix)
    is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues.max(initial=0)
    transform = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
    return (float64_matrix @ transform).astype(np.float32)


def remove_diagonal(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return a copy of the square `matrix` without its diagonal entries."""
    return (matrix - sparse.diags_array(matrix.diagonal())).tocsr()


def multiply_top_k(left: sparse.sparray, right: sparse.sparray, k: int, above: float = 0) -> sparse.csr_array:
    """Return the `k` largest entries greater than `above` in each row of `left @ right`, without the full product.

    If that needs billions of multiplications, the result is approximate: see `_prune_to_budget`.
    """
    if not (left.nnz and right.nnz):
        return sparse.csr_array((left.shape[0], right.shape[1]), dtype=np.float32)
    thread_count = get_core_count() if left.shape[0] > 1 else None
    left = sparse.csr_matrix(left, dtype=np.float32)
    right = sparse.csr_matrix(right, dtype=np.float32)
    product = sparse.csr_array(
        sp_matmul_topn(left, _prune_to_budget(left, right), top_n=k, threshold=above, n_threads=thread_count)
    )
    product.sort_indices()
    return product


def _prune_to_budget(left: sparse.csr_matrix, right: sparse.csr_matrix) -> sparse.csr_matrix:
    """Return `right` with its longest rows cut to their largest entries, so that `left @ right` fits the budget."""
    budget = max(
        _BASE_MULTIPLICATION_BUDGET, _MULTIPLICATIONS_PER_ROW * left.shape[0], _MULTIPLICATIONS_PER_ENTRY * left.nnz
    )
    if left.nnz * right.shape[1] <= budget:
        return right
    row_use_counts = np.bincount(left.indices, minlength=right.shape[0])
    row_lengths = np.diff(right.indptr)
    max_row_length = row_lengths.max()
    while row_use_counts @ np.minimum(row_lengths, max_row_length) > budget:
        max_row_length = max_row_length * 3 // 4
    long_rows = np.flatnonzero(row_lengths > max_row_length)
    if not len(long_rows):
        return right
    # Multiplying by `scatter` moves row n to row `long_rows[n]`.
    scatter = count_pairs(long_rows, np.arange(len(long_rows)), (len(row_lengths), len(long_rows)))
    pruned_rows = scatter @ keep_top_k_per_row(right[long_rows], int(max_row_length))
    return sparse.csr_matrix(scale_rows(right, row_lengths <= max_row_length) + pruned_rows)


def multiply_to_dense(left: sparse.csr_array, right: sparse.csr_array, out: np.ndarray) -> None:
    """Write `left @ right` to `out`. Gathering and summing rows of `right` is faster than a sparse product."""
    gathered_lengths = right.indptr[left.indices + 1] - right.indptr[left.indices]
    # Split the rows of `left` into blocks whose gathered entries fit in the CPU cache.
    block_ids = np.append(0, np.cumsum(gathered_lengths))[left.indptr[:-1]] // _ENTRIES_PER_CACHE_BLOCK
    block_starts = np.flatnonzero(np.diff(block_ids, prepend=-1)).tolist()
    for start_row, stop_row in pairwise([*block_starts, len(block_ids)]):
        block_indptr = left.indptr[start_row : stop_row + 1]
        entries = slice(block_indptr[0], block_indptr[-1])
        gathered = right[left.indices[entries]]
        gathered.data *= np.repeat(left.data[entries], gathered_lengths[entries])
        # Merge the gathered rows that belong to one row of `left`. `toarray` sums the duplicate entries.
        merged_indptr = gathered.indptr[block_indptr - block_indptr[0]]
        block_shape = (stop_row - start_row, right.shape[1])
        output_block = out[start_row:stop_row]
        sparse.csr_array((gathered.data, gathered.indices, merged_indptr), block_shape).toarray(out=output_block)


def split_row_blocks(row_count: int, row_size: int) -> list[slice]:
    """Split `range(row_count)` into slices that are small enough to store densely, at `row_size` elements per row."""
    rows_per_block = max(1, _ELEMENTS_PER_BLOCK // max(1, row_size))
    return [slice(start, min(start + rows_per_block, row_count)) for start in range(0, row_count, rows_per_block)]


def compute_co_occurrence(session_items: sparse.csr_array, k: int) -> sparse.csr_array:
    """Return each item's `k` nearest other items by the cosine of their binary session vectors, as (items, items)."""
    item_sessions = normalize_rows_l2(binarize(session_items).T.tocsr())
    return remove_diagonal(multiply_top_k(item_sessions, item_sessions.T, k + 1))
