"""Operations on dense matrices that hold one vector per row."""

import numpy as np

from whynext.linalg.sparse import split_row_blocks

_CACHE_BLOCK_DIVISOR = 64  # Makes the blocks of `split_row_blocks` small enough for the CPU cache.
_MIN_NORM = 1e-12
_MIN_VARIANCE = 1e-6
_MIN_WHITENED_DIM = 2
_MAX_WHITENED_DIM = 256
_VECTORS_PER_COMPONENT = 8


def compute_pair_dots(left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
    """Return the float32 dot product of `left[left_rows[n]]` and `right[right_rows[n]]` for each n."""
    dots = np.empty(len(left_rows), dtype=np.float32)
    for block in split_row_blocks(len(left_rows), _CACHE_BLOCK_DIVISOR * left.shape[1]):
        dots[block] = np.einsum("ij,ij->i", left.take(left_rows[block], axis=0), right.take(right_rows[block], axis=0))
    return dots


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` with each row scaled to unit L2 norm. Zero rows stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)


def find_nonzero_rows(vectors: np.ndarray) -> np.ndarray:
    """Return a mask of the rows with a nonzero element. An item without text has a zero vector."""
    return np.asarray(vectors.any(axis=1))


def center_vectors(vectors: np.ndarray) -> np.ndarray:
    """Subtract the mean from each nonzero row and normalize it. Zero rows stay zero.

    Centering makes cosine similarities comparable across catalogs and embedding models.
    """
    is_nonzero = find_nonzero_rows(vectors)
    # The + 1 shrinks the mean, so that a few identical vectors do not all become zero.
    mean = vectors.sum(axis=0) / (is_nonzero.sum() + 1)
    centered = np.empty(vectors.shape, dtype=np.float32)
    for block in split_row_blocks(*vectors.shape):
        centered[block] = normalize_vectors((vectors[block] - mean) * is_nonzero[block, None])
    return centered


def fit_whitening(vectors: np.ndarray) -> np.ndarray:
    """Fit PCA whitening to the nonzero rows, for `apply_whitening`. Items that are added later reuse the transform.

    Returns:
        Shape (embedding_dim, 1 + components): the mean, then the scaled principal components. Without a nonzero row,
        the shape is (0, 1).
    """
    nonzero_vectors = vectors[find_nonzero_rows(vectors)]
    if not len(nonzero_vectors):
        return np.zeros((0, 1), dtype=np.float32)
    mean = nonzero_vectors.mean(axis=0)
    centered = nonzero_vectors - mean
    variances, eigenvectors = np.linalg.eigh(centered.T @ centered)
    # With as many components as vectors, whitening would make all vectors equidistant.
    component_count = min(_MAX_WHITENED_DIM, max(_MIN_WHITENED_DIM, len(nonzero_vectors) // _VECTORS_PER_COMPONENT))
    scales = np.sqrt(np.maximum(variances[-component_count:], _MIN_VARIANCE))
    return np.column_stack([mean, eigenvectors[:, -component_count:] / scales])


def apply_whitening(vectors: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """Return `vectors` transformed by the result of `fit_whitening` and normalized. Zero rows stay zero.

    Whitening stops the directions that all of a catalog's titles share from dominating their similarities.
    """
    mean = whitening[:, 0]
    projection = whitening[:, 1:]

    def whiten_block(block_vectors: np.ndarray) -> np.ndarray:
        centered = (block_vectors - mean) * find_nonzero_rows(block_vectors)[:, None]
        return normalize_vectors(centered @ projection)

    return np.concatenate([whiten_block(vectors[block]) for block in split_row_blocks(*vectors.shape)])
