"""Selects the sessions that the chat model annotates next, and the items that each prompt contains."""

import numpy as np
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.linalg.dense import compute_pair_dots, normalize_vectors
from whynext.linalg.sparse import find_row_argmax, sum_pair_weights
from whynext.utils.global_settings import suppress_warnings

_POOL_SIZE_PER_SELECTION = 20
_POOL_SIZE_DIVISOR = 4  # A pool with covered sessions is limited to the least covered quarter.
_MAX_POOL_SIZE = 20_000
_MAX_CLUSTER_COUNT = 2048
_KMEANS_ITERATIONS = 20
_COVERED_ITEM_WEIGHT = 0.1


def select_least_covered_sessions(
    session_items: sparse.csr_array, item_embeddings: np.ndarray, is_covered: np.ndarray, count: int
) -> np.ndarray:
    """Return the indices of up to `count` diverse sessions with the lowest fraction of covered items.

    The least covered sessions are clustered with k-means, and the representatives of the largest clusters come first.

    Args:
        session_items: Binary matrix of shape (sessions, items), restricted to items with text.
        item_embeddings: Shape (items, embedding_dim).
        is_covered: Mask of the items that already serve an intention.
        count: The maximum number of sessions.
    """
    order = np.random.default_rng(0).permutation(session_items.shape[0])
    coverage = (session_items @ is_covered) / session_items.sum(axis=1)
    order = order[np.argsort(coverage[order], kind="stable")]
    if count >= len(order) or count > _MAX_CLUSTER_COUNT:
        return order[:count]
    uncovered_count = int(np.count_nonzero(coverage == 0))
    if uncovered_count >= count:
        pool_size = uncovered_count
        required = order[:0]
    else:
        # The pool is limited because well covered sessions would outnumber the few uncovered ones.
        pool_size = min(_POOL_SIZE_PER_SELECTION * count, max(count, len(order) // _POOL_SIZE_DIVISOR))
        required = order[:uncovered_count]
    pool = order[: min(pool_size, _MAX_POOL_SIZE)]
    item_weights = np.where(is_covered, _COVERED_ITEM_WEIGHT, 1)[:, None]
    session_vectors = normalize_vectors(session_items[pool] @ (item_embeddings * item_weights).astype(np.float32))
    representatives = pool[_find_cluster_representatives(session_vectors, count)]
    fallback = order[: 2 * count]  # Empty clusters have no representative.
    return np.array(list(dict.fromkeys([*required, *representatives, *fallback])))[:count]


def _find_cluster_representatives(vectors: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the row nearest to the centroid of each non-empty k-means cluster, in descending order of cluster size."""
    from sklearn.cluster import KMeans

    with suppress_warnings():  # Identical sessions can leave clusters empty, which is harmless.
        kmeans = KMeans(cluster_count, init="random", n_init=1, max_iter=_KMEANS_ITERATIONS, random_state=0)
        kmeans.fit(vectors)
    rows = np.arange(len(vectors))
    similarities = compute_pair_dots(vectors, rows, kmeans.cluster_centers_, kmeans.labels_)
    cluster_members = sum_pair_weights(kmeans.labels_, rows, similarities, (cluster_count, len(rows)))
    cluster_sizes = np.diff(cluster_members.indptr)
    representatives = cluster_members.indices[find_row_argmax(cluster_members)]
    return representatives[np.argsort(-cluster_sizes[cluster_sizes > 0], kind="stable")]


def select_prompt_items(
    sessions: Sequences, item_embeddings: np.ndarray, is_covered: np.ndarray, max_items: int
) -> list[np.ndarray]:
    """Return up to `max_items` distinct items with text for each session, in event order.

    Uncovered items have priority, and then the items most similar to the session's centroid.
    """
    prompt_items = []
    for start, end in zip(sessions.starts, sessions.ends, strict=True):
        items = np.array([item for item in dict.fromkeys(sessions.items[start:end]) if item_embeddings[item].any()])
        similarities = item_embeddings[items] @ item_embeddings[items].mean(axis=0)
        positions = np.lexsort([-similarities, is_covered[items]])[:max_items]
        prompt_items.append(items[np.sort(positions)])
    return prompt_items
