"""An inverted file (IVF) index: approximate top-k search by dot product, for catalogs too large to score exhaustively.

Similar vectors are stored in inverted lists of a fixed capacity, and a query probes only the lists whose centroids
score highest. Queries that probe the same list share one matrix product, which is many times as fast as scanning the
lists one query at a time.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from whynext.data.ranked_lists import RankedLists
from whynext.linalg.dense import normalize_vectors
from whynext.linalg.sparse import count_pairs, expand_counts, split_row_blocks
from whynext.metrics.ranking import compute_mean_metrics
from whynext.retrieval.top_k import rank_by_dot_product, select_top_k
from whynext.utils.progress import log
from whynext.utils.threads import map_in_threads

_LIST_CAPACITY = 128
_PADDING = -1
_LISTS_PER_CLUSTER = 4
_KMEANS_ITERATION_COUNT = 8
_KMEANS_SAMPLES_PER_CLUSTER = 40
_MIN_NPROBE = 16
_MAX_NEIGHBOR_SEARCH_NPROBE = 128
_MAX_TUNING_QUERY_COUNT = 200
_TARGET_RECALL = 0.95
_MAX_EXACT_PAIR_COUNT = 2_000_000_000
_MIN_INDEXED_TARGET_COUNT = 4 * _LIST_CAPACITY * _MIN_NPROBE


class _ListStorage(NamedTuple):
    vectors: np.ndarray
    """Shape (lists, _LIST_CAPACITY, embedding_dim), padded with zeros."""
    centroids: np.ndarray
    """Shape (lists, embedding_dim)."""
    sizes: np.ndarray
    """The number of vectors in each list."""


@dataclass(frozen=True)
class IvfIndex:
    """An IVF index.

    Attributes:
        vectors: The indexed vectors, of shape (targets, embedding_dim).
        inverted_lists: Row indices into `vectors`, of shape (lists, _LIST_CAPACITY) and padded with `_PADDING`.
        nprobe: The number of lists that a query probes.
    """

    vectors: np.ndarray
    inverted_lists: np.ndarray
    nprobe: int

    @classmethod
    def from_vectors(cls, vectors: np.ndarray, queries: np.ndarray, k: int, max_nprobe: int) -> tuple[IvfIndex, float]:
        """Return an index and its recall of the exact top `k` on a sample of `queries`.

        `nprobe` grows until that recall reaches `_TARGET_RECALL`, or until it equals `max_nprobe`.
        """
        sample_queries = queries[:: len(queries) // _MAX_TUNING_QUERY_COUNT + 1]
        exact_lists = rank_by_dot_product(sample_queries, vectors, k)
        ground_truth = count_pairs(exact_lists.queries, exact_lists.targets, (len(sample_queries), len(vectors)))
        inverted_lists = _build_inverted_lists(vectors)
        max_nprobe = min(max_nprobe, len(inverted_lists))
        index = cls(vectors, inverted_lists, min(_MIN_NPROBE, max_nprobe))

        def measure_recall(candidate_index: IvfIndex) -> float:
            return compute_mean_metrics(candidate_index.rank(sample_queries, k), ground_truth, k)["recall"]

        recall = measure_recall(index)
        while recall < _TARGET_RECALL and index.nprobe != max_nprobe:
            index = replace(index, nprobe=min(index.nprobe * 3 // 2 + 1, max_nprobe))
            recall = measure_recall(index)
        return index, recall

    def search(self, queries: np.ndarray, k: int) -> tuple[RankedLists, np.ndarray]:
        """Return each query's approximate top `k`, and an estimate of the logsumexp of its scores for all vectors.

        In that estimate, the middle vector of each unprobed list represents all the vectors of that list.
        """
        storage = self._storage
        probed_lists, scores = self._probe_lists(queries)
        middle_vectors = storage.vectors[np.arange(len(storage.sizes)), storage.sizes // 2]
        unprobed_scores = queries @ middle_vectors.T + np.log(storage.sizes, dtype=np.float32)
        np.put_along_axis(unprobed_scores, probed_lists, -np.inf, axis=1)
        ranked_lists = RankedLists.from_dense(*self._select_top_rows(probed_lists, scores, k))
        return ranked_lists, special.logsumexp(np.hstack([scores, unprobed_scores]), axis=1)

    def rank(self, queries: np.ndarray, k: int) -> RankedLists:
        """Return each query's approximate top `k`. Blocks of queries run in parallel threads."""
        # Queries with the same nearest centroid probe many of the same lists, so they go in the same block.
        query_order = np.argsort(_find_nearest_centroids(queries, self._storage.centroids), kind="stable")
        blocks = [query_order[block] for block in split_row_blocks(len(queries), self.nprobe * _LIST_CAPACITY)]

        def search_block(query_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            probed_lists, scores = self._probe_lists(queries[query_rows])
            return self._select_top_rows(probed_lists, scores, k)

        row_blocks, score_blocks = zip(*map_in_threads(search_block, blocks), strict=True)
        inverse_order = np.argsort(query_order)
        top_rows = np.concatenate(row_blocks)[inverse_order]
        top_scores = np.concatenate(score_blocks)[inverse_order]
        del row_blocks, score_blocks
        return RankedLists.from_dense(top_rows, top_scores)

    @cached_property
    def _storage(self) -> _ListStorage:
        is_padding = self.inverted_lists == _PADDING
        list_vectors = self.vectors[self.inverted_lists]
        list_vectors[is_padding] = 0
        sizes = (~is_padding).sum(axis=1)
        centroids = list_vectors.sum(axis=1) / sizes[:, None].astype(np.float32)
        return _ListStorage(list_vectors, centroids, sizes)

    def _probe_lists(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probed lists, (queries, nprobe), and their vectors' scores, (queries, nprobe * _LIST_CAPACITY)."""
        storage = self._storage
        probed_lists = select_top_k(queries @ storage.centroids.T, self.nprobe)[0]
        scores = np.empty((probed_lists.size, _LIST_CAPACITY), dtype=np.float32)
        # A probe is a flat index into `probed_lists`. Group the probes by list.
        probe_order = np.argsort(probed_lists, axis=None)
        list_ids, group_starts = np.unique(probed_lists.ravel()[probe_order], return_index=True)
        for list_id, probes in zip(list_ids.tolist(), np.split(probe_order, group_starts[1:]), strict=True):
            list_scores = queries[probes // self.nprobe] @ storage.vectors[list_id].T
            list_scores[:, storage.sizes[list_id] :] = -np.inf
            scores[probes] = list_scores
        return probed_lists, scores.reshape(len(queries), -1)

    def _select_top_rows(self, probed_lists: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's top `k` rows of `vectors` and their scores, given the result of `_probe_lists`."""
        top_columns, top_scores = select_top_k(scores, k)
        list_ids = np.take_along_axis(probed_lists, top_columns // _LIST_CAPACITY, axis=1)
        return self.inverted_lists[list_ids, top_columns % _LIST_CAPACITY], top_scores


def find_nearest(queries: np.ndarray, targets: np.ndarray, k: int, description: str) -> RankedLists:
    """Return each query's top `k` targets by dot product: exact for small inputs, and from an IVF index otherwise.

    `description` names the neighbors in the log message of an approximate search.
    """
    if len(queries) * len(targets) <= _MAX_EXACT_PAIR_COUNT or len(targets) < _MIN_INDEXED_TARGET_COUNT:
        return rank_by_dot_product(queries, targets, k)
    index, recall = IvfIndex.from_vectors(targets, queries, k, _MAX_NEIGHBOR_SEARCH_NPROBE)
    log.info(f"Finding {description} with an approximate index, which has {recall:.0%} of the exact ones in a sample.")
    return index.rank(queries, k)


def _find_nearest_centroids(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the index of the centroid with the highest dot product, for each vector."""
    blocks = split_row_blocks(len(vectors), len(centroids))
    return np.concatenate([(vectors[block] @ centroids.T).argmax(axis=1) for block in blocks])


def _fit_spherical_kmeans(unit_vectors: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return unit centroids. The first `cluster_count` rows of `unit_vectors` are the initial ones."""
    vector_count = len(unit_vectors)
    centroids = unit_vectors[:cluster_count]
    for _ in range(_KMEANS_ITERATION_COUNT):
        cluster_ids = _find_nearest_centroids(unit_vectors, centroids)
        membership: sparse.csr_array = count_pairs(cluster_ids, np.arange(vector_count), (cluster_count, vector_count))
        centroids = normalize_vectors(membership @ unit_vectors)
    return centroids


def _build_inverted_lists(vectors: np.ndarray) -> np.ndarray:
    """Cluster `vectors` by direction, then split each cluster into lists by norm, which also determines the scores."""
    cluster_count = len(vectors) // (_LIST_CAPACITY * _LISTS_PER_CLUSTER) + 1
    sample_size = cluster_count * _KMEANS_SAMPLES_PER_CLUSTER
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[:sample_size]]
    mean = sample.mean(axis=0)
    sample = normalize_vectors(sample - mean)
    centroids = _fit_spherical_kmeans(sample, cluster_count)

    centered = vectors - mean
    cluster_ids = _find_nearest_centroids(centered, centroids)
    squared_norms = np.einsum("ij,ij->i", centered, centered)
    sorted_rows = np.lexsort([-squared_norms, cluster_ids])

    cluster_sizes = np.bincount(cluster_ids)
    sorted_cluster_ids, offsets = expand_counts(cluster_sizes)
    list_counts = (cluster_sizes + _LIST_CAPACITY - 1) // _LIST_CAPACITY
    first_list_ids = np.cumsum(list_counts) - list_counts
    list_ids = first_list_ids[sorted_cluster_ids] + offsets // _LIST_CAPACITY
    inverted_lists = np.full((list_counts.sum(), _LIST_CAPACITY), _PADDING, dtype=np.int32)
    inverted_lists[list_ids, offsets % _LIST_CAPACITY] = sorted_rows
    return inverted_lists
