"""EASE (Steck, 2019), computed as spectral filters so that no (items, items) matrix is built."""

import numpy as np
from scipy import sparse

from whynext.linalg.sparse import compute_truncated_svd, scale_columns, scale_rows

REGULARIZATION_RANKS = (3, 15, 80)
"""There is one filter for each rank. Its L2 penalty is the eigenvalue of that rank, which scales with the data."""
DEFAULT_FILTER_INDEX = 1
"""The filter of medium regularization, for uses that need only one."""
_MIN_REGULARIZATION = 0.1
_DEGREE_EXPONENT = 0.25
"""Active users and popular items are downweighted by this power of their degree."""
_MAX_EXACT_DIMENSION = 1500
_MAX_EXACT_ELEMENTS = 16_000_000
_MIN_RELATIVE_EIGENVALUE = 1e-5
_TRUNCATED_ELEMENTS = 2_000_000
"""The target size of the (items, components) eigenvector matrix of a truncated decomposition."""
_MIN_COMPONENTS = 64
_MAX_COMPONENTS = 256
_SUBSPACE_ITERATIONS = 3


def fit_ease(user_items: sparse.csr_array) -> dict[str, np.ndarray]:
    """Fit EASE to the degree-normalized interaction matrix X, through the eigenpairs (s, V) of X'X.

    With P = V diag(s / (s + penalty)) V', the item weights are B = P / (1 - diag(P)) off the diagonal. With few users
    or few items every component is kept, and B is exact.

    Returns:
        Feature tables, whose keys are saved with the model:
        - "axes", shape (items, components): V.
        - "filters", shape (filters, components): s / (s + penalty).
        - "damping", shape (items,): the degree normalization of each item.
        - "leverage", shape (filters, items): 1 / (1 - diag(P)), with the degree normalization undone.
    """
    min_dimension = min(user_items.shape)
    item_count = user_items.shape[1]
    user_weights = np.maximum(user_items.sum(axis=1), 1) ** -_DEGREE_EXPONENT
    item_weights = np.maximum(user_items.sum(axis=0), 1) ** -_DEGREE_EXPONENT
    normalized = scale_columns(scale_rows(user_items, user_weights), item_weights)
    if min_dimension <= _MAX_EXACT_DIMENSION and min_dimension * item_count <= _MAX_EXACT_ELEMENTS:
        eigenvalues, eigenvectors = _compute_exact_eigenpairs(normalized)
    else:
        component_count = int(np.clip(_TRUNCATED_ELEMENTS // item_count, _MIN_COMPONENTS, _MAX_COMPONENTS))
        eigenvalues, eigenvectors = compute_truncated_svd(normalized, component_count, _SUBSPACE_ITERATIONS)
    ranks = np.minimum(REGULARIZATION_RANKS, len(eigenvalues) - 1)
    penalties = eigenvalues[ranks, None].clip(_MIN_REGULARIZATION)
    filters = (eigenvalues / (eigenvalues + penalties)).astype(np.float32)
    eigenvectors = np.ascontiguousarray(eigenvectors, dtype=np.float32)
    return {
        "axes": eigenvectors,
        "filters": filters,
        "damping": item_weights,
        "leverage": 1 / (1 - filters @ np.square(eigenvectors).T) / item_weights,
    }


def _compute_exact_eigenpairs(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero eigenvalues of X'X in descending order, and its eigenvectors as columns.

    The smaller of the two Gram matrices, X'X and XX', is decomposed.
    """
    from scipy import linalg  # Slow to import, and serving needs only this module's constants.

    has_fewer_rows = matrix.shape[0] < matrix.shape[1]
    wide_matrix = matrix if has_fewer_rows else matrix.T.tocsr()
    eigenvalues, eigenvectors = linalg.eigh(
        wide_matrix @ wide_matrix.T.toarray(), driver="evd", overwrite_a=True, check_finite=False
    )
    components = np.flatnonzero(eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1])[::-1]
    eigenvalues = eigenvalues[components]
    eigenvectors = eigenvectors[:, components]
    if has_fewer_rows:
        eigenvectors = matrix.T @ (eigenvectors / np.sqrt(eigenvalues))
    return eigenvalues, eigenvectors
