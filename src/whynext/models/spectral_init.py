"""Initial node embeddings, from item popularity and a truncated SVD of the graph.

With random initial embeddings, a buyer with one or two suppliers never learns enough to beat the popularity baseline.
"""

import numpy as np
import torch
from scipy import sparse

from whynext.linalg.dense import normalize_vectors
from whynext.linalg.sparse import (
    apply_idf,
    binarize,
    compute_truncated_svd,
    count_pairs,
    normalize_rows_l1,
    scale_columns,
    scale_rows,
)
from whynext.utils.randomness import sample_normal

_EMBEDDING_SCALE = 0.7
_NOISE_STD = 0.01
_USER_ATTRIBUTE_WEIGHT = 2.5
_FACTOR_WEIGHT = 2.5  # The weight of the SVD factors in a score, relative to popularity.
_ROW_DEGREE_EXPONENT = 0.5
_ITEM_DEGREE_EXPONENT = 0.25  # A larger exponent makes the leading components fit rare items.
_SVD_ITERATION_COUNT = 6
_EPSILON = 1e-12


def compute_spectral_embedding(
    triples: np.ndarray, node_count: int, user_items: sparse.csr_array, embedding_dim: int
) -> torch.Tensor:
    """Return initial embeddings of shape (node_count, embedding_dim).

    Column 0 scores items by log popularity. The other columns hold an item's SVD factors, and for any other node the
    mean factors of its adjacent items.

    Args:
        triples: Rows of (head, relation, tail). Users have the first node keys and items the next.
        node_count: The number of nodes of all types.
        user_items: The interactions, of shape (users, items).
        embedding_dim: The number of columns.
    """
    user_keys = slice(0, user_items.shape[0])
    item_keys = slice(user_keys.stop, sum(user_items.shape))
    node_items = _build_item_adjacency(triples, node_count, item_keys)
    item_factors = _compute_item_factors(_build_svd_input(triples, node_items, item_keys), embedding_dim - 1)

    embedding = np.zeros((node_count, embedding_dim), dtype=np.float32)
    factors = embedding[:, 1 : 1 + item_factors.shape[1]]  # A view, so writes go to `embedding`.
    factors[:] = normalize_rows_l1(node_items) @ item_factors
    factors[item_keys] = item_factors

    # For a user with one or two interactions, its attributes (what a supplier sells) are more informative.
    user_triples = triples[(triples[:, 0] < user_keys.stop) & (triples[:, 2] >= item_keys.stop)]
    user_attributes = count_pairs(user_triples[:, 0], user_triples[:, 2], (user_keys.stop, node_count))
    user_attributes = normalize_rows_l1(apply_idf(user_attributes))
    user_degrees = np.maximum(user_items.sum(axis=1), 1)[:, None]
    factors[user_keys] += _USER_ATTRIBUTE_WEIGHT * normalize_vectors(user_attributes @ factors) / user_degrees**0.5
    factors[user_keys] = normalize_vectors(factors[user_keys])
    factors *= _FACTOR_WEIGHT**0.5

    log_popularity = np.log(np.maximum(user_items.sum(axis=0), 1))
    embedding[user_keys, 0] = 1
    embedding[item_keys, 0] = log_popularity - log_popularity.mean()
    return torch.from_numpy(embedding) * _EMBEDDING_SCALE + sample_normal(node_count, embedding_dim) * _NOISE_STD


def _build_item_adjacency(triples: np.ndarray, node_count: int, item_keys: slice) -> sparse.csr_array:
    """Return the binary, undirected adjacency matrix of shape (nodes, items)."""
    adjacency = count_pairs(triples[:, 0], triples[:, 2], (node_count, node_count))
    return binarize(adjacency + adjacency.T)[:, item_keys]


def _normalize_by_degree(matrix: sparse.csr_array) -> sparse.csr_array:
    """Downweight the rows with many entries and, less strongly, the popular items (columns)."""
    row_factors = np.maximum(matrix.sum(axis=1), 1) ** -_ROW_DEGREE_EXPONENT
    column_factors = np.maximum(matrix.sum(axis=0), 1) ** -_ITEM_DEGREE_EXPONENT
    return scale_columns(scale_rows(matrix, row_factors), column_factors)


def _build_svd_input(triples: np.ndarray, node_items: sparse.csr_array, item_keys: slice) -> sparse.csr_array:
    """Stack the user-item matrix and one node-item matrix per attribute relation.

    Each is normalized separately, so that thousands of keywords dominate neither the interactions nor a few industries.
    """
    user_count = item_keys.start
    attribute_triples = triples[triples[:, 0] >= user_count]
    relation_ids = np.unique(attribute_triples[:, 1])
    blocks = [_normalize_by_degree(node_items[:user_count])]
    for relation_id in relation_ids:
        is_in_relation = attribute_triples[:, 1] == relation_id
        adjacency = _build_item_adjacency(attribute_triples[is_in_relation], node_items.shape[0], item_keys)
        has_several_items = np.diff(adjacency.indptr) > 1
        blocks.append(_normalize_by_degree(adjacency[has_several_items]) * len(relation_ids) ** -0.5)
    return sparse.vstack(blocks, format="csr")


def _compute_item_factors(matrix: sparse.csr_array, factor_count: int) -> np.ndarray:
    """Return at most `factor_count` SVD factors for each column of `matrix`, scaled to a mean norm of 1."""
    eigenvalues, eigenvectors = compute_truncated_svd(matrix, factor_count, _SVD_ITERATION_COUNT)
    item_factors = eigenvectors * np.sqrt(eigenvalues)
    # Partial normalization: an item that the components explain poorly keeps a smaller norm.
    item_factors /= np.sqrt(np.linalg.norm(item_factors, axis=1, keepdims=True) + _EPSILON)
    item_factors /= np.linalg.norm(item_factors, axis=1).mean() + _EPSILON
    return item_factors
