"""Candidate generation and feature extraction for the prospects and graph jobs.

Every feature is defined for a cold-start user as well as for a fitted one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from whynext.features.base import BASELINE_TIE_BREAK_WEIGHT, POPULARITY_GROUP
from whynext.features.ease import DEFAULT_FILTER_INDEX
from whynext.features.kg_store import PATTERN_GROUP, KgFeatureStore
from whynext.linalg.sparse import (
    get_entry_rows,
    multiply_to_dense,
    multiply_top_k,
    normalize_rows_l1,
    normalize_rows_l2,
    scale_columns,
)
from whynext.retrieval.top_k import select_top_k

_NEIGHBOR_COUNT = 60
_MAX_WALK_USERS = 300
"""A random walk continues from this many of the most probable users."""
_MAX_PROFILE_ENTRIES = 40
"""A query's profile of items or attributes is truncated to this many entries."""
_UNIFORM_NEIGHBOR_WEIGHT = 1e-4
"""Spread over all users, so that a cold-start user with no neighbors gets the mean embedding."""
_EPSILON = 1e-6

_NEWTON_STEPS = 6
_MAX_NEWTON_STEP = 1
_USER_BIAS_PENALTY = 1e-3

_HALF_WEIGHT_DEGREE = 8
"""The number of items at which a user's cold-start weight is one half."""
_MIN_COLD_START_WEIGHT = 0.1
_BASE_POPULARITY_WEIGHT = 0.15
_COLD_START_POPULARITY_WEIGHT = 0.45
_MODEL_RETRIEVAL_WEIGHT = 0.05
_GROUP_SUMMARY_SCALE = 10


class _FullCatalogScores(NamedTuple):
    scores: np.ndarray
    """Shape (full-catalog features, queries, items). Excluded items have the score 0."""
    max_scores: np.ndarray
    """Shape (full-catalog features, queries, 1): the positive divisor that scales each query's scores to at most 1."""


@dataclass(frozen=True)
class KgFeatureExtractor:
    """The `FeatureExtractor` of a block of users."""

    feature_store: KgFeatureStore
    user_items: sparse.csr_array
    """Shape (queries, items): the binary interaction matrix."""
    recency_weighted_items: sparse.csr_array
    """Shape (queries, items): the interactions, weighted by their count and recency."""
    user_attributes: sparse.csr_array
    """Shape (queries, nodes): for example a supplier's keywords and its industry."""
    excluded: sparse.csr_array
    rows: np.ndarray | None
    """The queries' rows among the fitted users. None for cold-start users."""

    @classmethod
    def from_rows(cls, feature_store: KgFeatureStore, rows: np.ndarray) -> KgFeatureExtractor:
        """Return the extractor of the fitted users `rows`."""
        tables = feature_store.tables
        attributes = tables["own"] if feature_store.query_attributes is None else feature_store.query_attributes
        return cls(
            feature_store,
            user_items=tables["chosen"][rows],
            recency_weighted_items=tables["close"][rows],
            user_attributes=attributes[rows],
            excluded=tables["barred"][rows],
            rows=rows,
        )

    @cached_property
    def _degrees(self) -> np.ndarray:
        """Shape (queries,): the number of items of each."""
        return np.diff(self.user_items.indptr)

    @cached_property
    def _cold_start_weights(self) -> np.ndarray:
        """Shape (queries,): the weight of attributes and popularity, which add less the more items a user has."""
        return np.maximum(1 / (1 + self._degrees / _HALF_WEIGHT_DEGREE), _MIN_COLD_START_WEIGHT)

    @cached_property
    def _profiles(self) -> dict[str, sparse.csr_array]:
        """For each shared node type, the queries' attribute profiles, of shape (queries, nodes)."""
        return {
            node_type: self.feature_store.build_profiles(self.user_attributes, node_type)
            for node_type in self.feature_store.users_by_node
        }

    @cached_property
    def _neighbor_weights(self) -> dict[str, sparse.csr_array]:
        """By feature name, shape (queries, fitted users): the squared cosine similarities of the nearest users."""
        store = self.feature_store
        item_profiles = normalize_rows_l2(scale_columns(self.user_items, store.item_idf))
        factors = {"neighbours": (item_profiles, store.users_by_item)}
        for node_type, user_profiles in store.users_by_node.items():
            factors[f"neighbours by {node_type}"] = (self._profiles[node_type], user_profiles)
        return {
            name: multiply_top_k(query_profiles, user_profiles, _NEIGHBOR_COUNT).power(2)
            for name, (query_profiles, user_profiles) in factors.items()
        }

    @cached_property
    def query_vectors(self) -> np.ndarray:
        """Shape (queries, embedding_dim). A cold-start user gets the weighted mean of its neighbors' embeddings."""
        assert self.feature_store.vectors is not None
        user_count = self.feature_store.tables["chosen"].shape[0]
        user_vectors = self.feature_store.vectors[:user_count]
        if self.rows is not None:
            return user_vectors[self.rows]
        uniform_weight = np.float32(_UNIFORM_NEIGHBOR_WEIGHT / user_count)
        weights = sum(neighbors.toarray() for neighbors in self._neighbor_weights.values()) + uniform_weight
        return weights @ user_vectors / np.sum(weights, axis=1, keepdims=True)

    @property
    def item_vectors(self) -> np.ndarray:
        """Shape (items, embedding_dim)."""
        assert self.feature_store.vectors is not None
        return self.feature_store.vectors[-self.user_items.shape[1] :]

    @cached_property
    def _full_catalog_scores(self) -> _FullCatalogScores:
        store = self.feature_store
        scores = np.empty((len(store.full_catalog_features), *self.user_items.shape), dtype=np.float32)
        scores_by_name = dict(zip(store.full_catalog_features, scores, strict=True))
        ease_feature_count = len(store.tables["filters"]) + 1
        self._write_ease_scores(scores[:ease_feature_count])
        self._write_neighbor_scores(scores_by_name)
        item_probabilities = normalize_rows_l1(self.user_items)
        self._write_random_walk_scores(item_probabilities, scores_by_name["random walk"])
        self._write_attribute_scores(item_probabilities, scores_by_name)
        scores[:, get_entry_rows(self.excluded), self.excluded.indices] = 0
        max_scores = scores.max(axis=2, keepdims=True)
        # A query whose items share no user with any other has EASE scores of zero, plus rounding error that depends on
        # the batch. Dividing by the maximum would turn that error into evidence.
        noise_level = store.layout.ease_noise_level
        for feature, query in np.argwhere(max_scores[:ease_feature_count, :, 0] < noise_level):
            query_scores = scores[feature, query]
            query_scores[query_scores > -noise_level] = 0
        return _FullCatalogScores(scores, np.maximum(max_scores, _EPSILON))

    def _write_ease_scores(self, out: np.ndarray) -> None:
        """Fill `out`, of shape (filters + 1, queries, items). Its last layer scores the recency-weighted items."""
        tables = self.feature_store.tables
        eigenvectors = tables["axes"]
        filters = tables["filters"]
        projections = scale_columns(self.user_items, tables["damping"]) @ eigenvectors
        recency_projections = scale_columns(self.recency_weighted_items, tables["damping"]) @ eigenvectors
        filtered = np.vstack([*(filters[:, None] * projections), filters[DEFAULT_FILTER_INDEX] * recency_projections])
        np.matmul(filtered, eigenvectors.T, out=out.reshape(len(filtered), -1))
        filter_indices = [*range(len(filters)), DEFAULT_FILTER_INDEX]
        out *= tables["leverage"][filter_indices, None]

    def _write_neighbor_scores(self, scores_by_name: dict[str, np.ndarray]) -> None:
        """Fill the user-based kNN features, and the random walks that start at the neighbors' items."""
        store = self.feature_store
        for name, neighbor_weights in self._neighbor_weights.items():
            multiply_to_dense(neighbor_weights, store.tables["chosen"], scores_by_name[name])
            walk_name = f"walk from {name}"
            if walk_name in scores_by_name:
                item_weights = multiply_top_k(neighbor_weights, store.user_to_item_probabilities, _MAX_PROFILE_ENTRIES)
                self._write_random_walk_scores(normalize_rows_l1(item_weights), scores_by_name[walk_name])

    def _write_random_walk_scores(self, item_probabilities: sparse.csr_array, out: np.ndarray) -> None:
        """Fill `out` with the distribution of an item-user-item walk. Both arguments have shape (queries, items)."""
        store = self.feature_store
        user_probabilities = multiply_top_k(item_probabilities, store.item_to_user_probabilities, _MAX_WALK_USERS)
        multiply_to_dense(user_probabilities, store.user_to_item_probabilities, out)

    def _write_attribute_scores(
        self, item_probabilities: sparse.csr_array, scores_by_name: dict[str, np.ndarray]
    ) -> None:
        """Fill each relation's content-based features: similarity to the query's items, and to the query itself."""
        store = self.feature_store
        for relation, (item_attributes, attribute_items) in zip(
            store.relations, store.item_attribute_matrices, strict=True
        ):
            mean_attributes = multiply_top_k(item_probabilities, item_attributes, _MAX_PROFILE_ENTRIES)
            multiply_to_dense(mean_attributes, attribute_items, scores_by_name[f"{relation} like those chosen"])
            if node_type := store.layout.shared.get(relation):
                out = scores_by_name[f"{relation} like its own"]
                multiply_to_dense(self._profiles[node_type], attribute_items, out)

    @cached_property
    def _model_scores(self) -> np.ndarray:
        """Shape (queries, items): the graph model's scores, standardized for each query. All 0 without a model."""
        if self.feature_store.vectors is None:
            return np.broadcast_to(np.float32(0), self.user_items.shape)
        scores = self.query_vectors @ self.item_vectors.T
        scores -= scores.mean(axis=1, keepdims=True)
        return scores / (scores.std(axis=1, keepdims=True) + _EPSILON)

    @cached_property
    def _user_factors(self) -> np.ndarray:
        """The queries' factors in the logistic matrix factorization. Cold-start users are folded in."""
        tables = self.feature_store.tables
        if self.rows is not None:
            return tables["odds.users"][self.rows]
        return _fold_in_users(self.user_items, tables["odds.items"], tables["odds.penalty"])

    def _compute_log_odds(self, targets: np.ndarray) -> np.ndarray:
        """Return shape (queries, candidates, 1). It is 0 without a factorization, and for a query with no items."""
        if not self.feature_store.layout.dense:
            return np.zeros((*targets.shape, 1))
        user_factors = self._user_factors * (self._degrees > 0)[:, None]
        return self.feature_store.tables["odds.items"][targets] @ user_factors[:, :, None]

    def compute_retrieval_scores(self) -> np.ndarray:
        """Return shape (queries, items): a fixed blend of the full-catalog features, popularity and the model."""
        store = self.feature_store
        scores, max_scores = self._full_catalog_scores
        cold_start_weights = self._cold_start_weights
        feature_weights = np.column_stack(
            [
                np.full(len(cold_start_weights), weight) if group == PATTERN_GROUP else weight * cold_start_weights
                for group, weight in store.full_catalog_features.values()
            ]
        )
        feature_weights = feature_weights.astype(np.float32) / max_scores[:, :, 0].T
        blend = (feature_weights[:, None] @ scores.transpose(1, 0, 2))[:, 0]
        popularity_weights = _BASE_POPULARITY_WEIGHT + _COLD_START_POPULARITY_WEIGHT * cold_start_weights
        blend += np.outer(popularity_weights.astype(np.float32), store.item_log_degrees)
        blend += _MODEL_RETRIEVAL_WEIGHT * self._model_scores
        if store.is_unknown_item is not None:
            blend[:, store.is_unknown_item] = -np.inf
        return blend

    def generate_candidates(self, k: int, allowed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        return select_top_k(self.compute_retrieval_scores(), k, self.excluded, allowed)

    def compute_baseline_scores(self) -> dict[str, np.ndarray]:
        popularity = np.tile(self.feature_store.item_log_degrees, (self.user_items.shape[0], 1))
        scores, max_scores = self._full_catalog_scores
        baselines = scores / max_scores + BASELINE_TIE_BREAK_WEIGHT * popularity
        names = self.feature_store.full_catalog_features
        return {POPULARITY_GROUP: popularity} | dict(zip(names, baselines, strict=True))

    def extract_features(self, targets: np.ndarray) -> np.ndarray:
        """Return shape (queries, candidates, features), in the order of `KgFeatureStore.features`."""
        store = self.feature_store
        scores, max_scores = self._full_catalog_scores
        queries = np.arange(len(targets))[:, None]
        unscaled = scores[:, queries, targets]
        scaled_and_unscaled = np.concatenate([unscaled / max_scores, unscaled])
        scaled = scaled_and_unscaled[: len(unscaled)]
        group_weights = list(store.group_prior_weights.values())
        group_summaries = np.log1p(_GROUP_SUMMARY_SCALE * np.tensordot(group_weights, scaled.clip(0), 1))
        group_summaries[1:] *= self._cold_start_weights[:, None]  # Every group but the first, PATTERN_GROUP.
        query_features = self._compute_query_features()
        columns = [
            (np.sign(scaled_and_unscaled) * np.sqrt(np.abs(scaled_and_unscaled))).transpose(1, 2, 0),
            group_summaries.transpose(1, 2, 0),
            store.item_log_degrees[targets, None] * self._cold_start_weights[:, None, None],
            store.tables["activity"][targets],
            self._compute_log_odds(targets),
            self._model_scores[queries, targets, None],
            np.broadcast_to(query_features[:, None], (*targets.shape, query_features.shape[1])),
        ]
        return np.concatenate(columns, axis=2, dtype=np.float32)

    def _compute_query_features(self) -> np.ndarray:
        """Return shape (queries, 4): the features that are the same for all of a query's candidates."""
        degrees = self._degrees
        mean_item_log_degrees = self.user_items @ self.feature_store.item_log_degrees / np.maximum(degrees, 1)
        attribute_counts = np.diff(self.user_attributes.indptr)
        return np.column_stack([np.log1p(degrees), degrees == 0, mean_item_log_degrees, np.log1p(attribute_counts)])


class KgModelScoreExtractor(KgFeatureExtractor):
    """The extractor of a model with no reranker. The graph model's score is the retrieval score and the one feature."""

    def compute_retrieval_scores(self) -> np.ndarray:
        return self.query_vectors @ self.item_vectors.T

    def extract_features(self, targets: np.ndarray) -> np.ndarray:
        return self.item_vectors[targets] @ self.query_vectors[:, :, None]


def _fold_in_users(user_items: sparse.csr_array, item_factors: np.ndarray, l2_penalty: np.ndarray) -> np.ndarray:
    """Fit each user's logistic factors by Newton's method, with `item_factors` fixed.

    The last two columns of `item_factors` are a constant 1 and the item bias. The result has shape (users, columns),
    and its last two columns are the user bias and a constant 1.
    """
    design_matrix = item_factors[:, :-1]
    item_biases = item_factors[:, -1]
    penalties = np.append(np.repeat(l2_penalty, design_matrix.shape[1] - 1), _USER_BIAS_PENALTY)
    user_factors = np.zeros((user_items.shape[0], design_matrix.shape[1]))
    for factors, labels in zip(user_factors, user_items.toarray(), strict=True):
        # The initial bias makes the expected number of items about equal to the actual one.
        factors[-1] = np.log(max(labels.sum(), 1)) - special.logsumexp(item_biases)
        for _ in range(_NEWTON_STEPS):
            probabilities = special.expit(design_matrix @ factors + item_biases)
            hessian = (design_matrix.T * (probabilities * (1 - probabilities))) @ design_matrix + np.diag(penalties)
            gradient = (probabilities - labels) @ design_matrix + penalties * factors
            factors -= np.linalg.solve(hessian, gradient).clip(-_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
    return np.column_stack([user_factors, np.ones(len(user_factors))])
