"""Candidate generation and feature extraction for the sessions job.

The features are the sequence model's score, similarities to the recent items, popularity and repeats.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.data.sequences import Sequences
from whynext.data.sessions import EVENT_TYPES
from whynext.features.base import BASELINE_TIE_BREAK_WEIGHT, CANDIDATE_COUNT, OVERFLOW_SCORE_STEP, POPULARITY_GROUP
from whynext.features.session_schema import (
    CHANNELS,
    FEATURES,
    HISTORY_GROUP,
    NEIGHBOR_CHANNELS,
    TREND_GROUP,
)
from whynext.features.session_store import SessionFeatureStore
from whynext.intentions.dataset import GROUP_RELATIONS
from whynext.linalg.dense import compute_pair_dots, normalize_vectors
from whynext.linalg.sparse import expand_counts, get_entry_rows, get_values, sum_pair_weights
from whynext.retrieval.top_k import select_top_k

RECENT_ITEM_COUNT = 10
_RECENCY_DECAY = 0.75
_MAX_SESSION_LENGTH = 50
_MAX_PREVIOUS_SESSIONS = 30
_PREVIOUS_SESSION_DECAY = 0.85
_MODEL_RETRIEVAL_WEIGHT = 2
_RETRIEVAL_PSEUDOCOUNT = 0.5
_ORDER_STEEPNESS = 5
"""The slope of the soft sign of a HodgeRank difference."""
_REPEAT_EVENT_TYPES = (EVENT_TYPES.index("cart"), EVENT_TYPES.index("purchase"))

type _SparseScores = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Queries, items and values in coordinate format. The values of duplicate coordinates add up."""


class _NeighborEdges(NamedTuple):
    """The neighbor graph's edges from every recent item of every query. Each field has shape (edges,)."""

    queries: np.ndarray
    lags: np.ndarray
    """The column of the edge's source in `recent_items`."""
    edge_indices: np.ndarray
    """The edge's row in the table "tie_strengths"."""
    neighbors: np.ndarray


class SessionFeatureExtractor:
    """The `FeatureExtractor` of a block of sessions.

    `rows` are their rows among the fitted sessions. It is None for new sessions, which have no time and no user.
    """

    def __init__(self, feature_store: SessionFeatureStore, sessions: Sequences, rows: np.ndarray | None) -> None:
        self.feature_store = feature_store
        self.sessions = sessions
        self.rows = rows
        self._tables = feature_store.tables
        self._query_count = len(sessions)
        self._item_count = len(feature_store.text_embeddings)
        lags = np.arange(min(RECENT_ITEM_COUNT, sessions.lengths.max()))
        events = np.maximum(sessions.ends[:, None] - 1 - lags, sessions.starts[:, None])
        event_types = feature_store.session_metadata.event_types
        self._recent_event_types = np.zeros_like(events) if rows is None else event_types[events]
        self.recent_items = sessions.items[events]
        """Shape (queries, recent items), latest first. A short session is padded with its first item."""
        weights = (_RECENCY_DECAY**lags * (lags < sessions.lengths[:, None])).astype(np.float32)
        self.recency_weights = weights / weights.sum(axis=1, keepdims=True)
        """Shape (queries, recent items). Each row sums to 1, and padding has the weight 0."""
        self.excluded = None if feature_store.allows_repeats else self.session_items

    @cached_property
    def session_items(self) -> sparse.csr_array:
        """Shape (queries, items): the number of occurrences in the session."""
        return self.sessions.to_count_matrix(self._item_count)

    @cached_property
    def query_vectors(self) -> np.ndarray:
        """Shape (queries, embedding_dim). `embedding_dim` is 0 without a model."""
        if not self.feature_store.embedding_components:
            return self.recency_weights[:, :0]
        return self.feature_store.encode(self.feature_store.vectors, self.sessions)

    @cached_property
    def _softmax(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The model's probabilities, of shape (queries, items), and the max and logsumexp of each query's logits."""
        values = self.query_vectors @ self.feature_store.vectors.T
        max_logits = values.max(axis=1, keepdims=True)
        values -= max_logits
        totals = np.exp(values, out=values).sum(axis=1, keepdims=True)
        values /= totals
        return values, max_logits, max_logits + np.log(totals)

    @cached_property
    def _index_results(self) -> tuple[RankedLists, np.ndarray]:
        """The approximate nearest items, and the logsumexp of each query's logits."""
        index = self.feature_store.index
        assert index
        exclusion_margin = 0 if self.excluded is None else _MAX_SESSION_LENGTH
        return index.search(self.query_vectors, CANDIDATE_COUNT + exclusion_margin)

    def _get_logit_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the max and the logsumexp of the logits, of shape (queries, 1), from the index if there is one."""
        if not self.feature_store.index:
            _, max_logits, log_normalizers = self._softmax
            return max_logits, log_normalizers
        nearest, log_normalizers = self._index_results
        return nearest.scores[nearest.ranks == 1, None], log_normalizers[:, None]

    @cached_property
    def _neighbor_edges(self) -> _NeighborEdges:
        queries, lags = np.nonzero(self.recency_weights)
        row_pointers = self._tables["tie_starts"]
        items = self.recent_items[queries, lags]
        sources, offsets = expand_counts(row_pointers[items + 1] - row_pointers[items])
        edge_indices = row_pointers[items][sources] + offsets
        return _NeighborEdges(queries[sources], lags[sources], edge_indices, self._tables["tie_items"][edge_indices])

    @cached_property
    def _periods(self) -> np.ndarray:
        """Shape (queries,): each session's row in the table "trend". A new session is in the last period."""
        if self.rows is None:
            times = np.full(self._query_count, np.inf)
        else:
            times = self.feature_store.session_metadata.times[self.rows]
        return np.searchsorted(self._tables["period_limits"], times)

    @cached_property
    def previous_sessions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each previous session of a query's user: the query, the session's row, and its lag in sessions."""
        rows = np.zeros(0, dtype=np.int64) if self.rows is None else self.rows
        return self.feature_store.session_metadata.find_previous_sessions(rows, _MAX_PREVIOUS_SESSIONS)

    @cached_property
    def _previous_session_counts(self) -> np.ndarray:
        queries, _, _ = self.previous_sessions
        return np.bincount(queries, minlength=self._query_count)

    @cached_property
    def _history_items(self) -> sparse.csr_array:
        """Shape (queries, items): the decayed number of occurrences in the user's previous sessions."""
        queries, session_rows, lags = self.previous_sessions
        sessions, items = self.feature_store.sessions[session_rows].to_events()
        return self._to_matrix(queries[sessions], items, _PREVIOUS_SESSION_DECAY ** lags[sessions])

    def _to_matrix(self, queries: np.ndarray, items: np.ndarray, values: np.ndarray) -> sparse.csr_array:
        return sum_pair_weights(queries, items, values, (self._query_count, self._item_count))

    def _score_neighbors(self, edge_weights: np.ndarray) -> _SparseScores:
        """Score the recent items' neighbors. `edge_weights` has one element for each edge of the neighbor graph."""
        queries, lags, edge_indices, neighbors = self._neighbor_edges
        return queries, neighbors, self.recency_weights[queries, lags] * edge_weights[edge_indices]

    def _compute_sparse_scores(self) -> _SparseScores:
        """Return the smoothed item distributions of the neighbors, the previous sessions and the repeats."""
        count_matrices = []
        if self._previous_session_counts.any():
            count_matrices.append(self._history_items)
        if self.feature_store.allows_repeats:
            count_matrices.append(self.session_items)
        sources = [self._score_neighbors(self.feature_store.neighbor_retrieval_weights)]
        sources += [(get_entry_rows(counts), counts.indices, counts.data) for counts in count_matrices]
        distributions = [
            (queries, items, values / (np.bincount(queries, values)[queries] + _RETRIEVAL_PSEUDOCOUNT))
            for queries, items, values in sources
        ]
        queries, items, values = map(np.concatenate, zip(*distributions, strict=True))
        return queries, items, values.astype(np.float32)

    def _compute_retrieval_scores(self) -> np.ndarray:
        """Return shape (queries, items): the sparse scores plus the model's probabilities, or else the trend's."""
        if self.feature_store.embedding_components:
            probabilities, _, _ = self._softmax
            scores = _MODEL_RETRIEVAL_WEIGHT * probabilities
        else:
            scores = np.exp(self._tables["trend"][self._periods], dtype=np.float32)
        queries, items, values = self._compute_sparse_scores()
        np.add.at(scores.ravel(), queries * self._item_count + items, values)
        return scores

    def _compute_pool_scores(self, nearest: RankedLists) -> sparse.csr_array:
        """Return the retrieval scores of only the items in `nearest` and those with a sparse score."""
        queries, items, values = self._compute_sparse_scores()
        pool = self._to_matrix(
            np.append(queries, nearest.queries),
            np.append(items, nearest.targets),
            np.append(values, np.zeros(len(nearest.targets))),
        )
        pool_queries = get_entry_rows(pool)
        logits = compute_pair_dots(self.query_vectors, pool_queries, self.feature_store.vectors, pool.indices)
        _, log_normalizers = self._get_logit_statistics()
        pool.data += _MODEL_RETRIEVAL_WEIGHT * np.exp(logits - log_normalizers[pool_queries, 0])
        return pool

    def generate_candidates(self, k: int, allowed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return items and scores of shape (queries, k). A filter could empty the index's results, so skips it."""
        if not self.feature_store.index or allowed is not None:
            return select_top_k(self._compute_retrieval_scores(), k, self.excluded, allowed)
        items, scores = self._search_index(min(k, CANDIDATE_COUNT))
        if k <= CANDIDATE_COUNT and (scores > -np.inf).all():
            return items, scores
        return self._extend_candidates(items, scores, min(k, self._item_count))

    def _extend_candidates(
        self, head_items: np.ndarray, head_scores: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Append the best other items to the index's results, so that a rank does not depend on `k`.

        The inputs have shape (queries, n) and the results (queries, k). An item that the index missed is scored below
        those that it found.
        """
        head = RankedLists.from_dense(head_items, head_scores)
        other_scores = self._compute_retrieval_scores()
        other_scores[head.queries, head.targets] = -np.inf
        tail_items, tail_scores = select_top_k(other_scores, k, self.excluded)
        min_scores = head_scores.min(axis=1, keepdims=True, where=head_scores > -np.inf, initial=np.inf)
        tail_scores = np.minimum(tail_scores, min_scores - OVERFLOW_SCORE_STEP * np.arange(1, k + 1, dtype=np.float32))
        items = np.hstack([head_items, tail_items])
        scores = np.hstack([head_scores, tail_scores])
        order = np.argsort(scores == -np.inf, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1)

    def _search_index(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the top items of `_compute_pool_scores` and their scores, both of shape (queries, k)."""
        nearest, _ = self._index_results
        pool = self._compute_pool_scores(nearest)
        queries, columns = expand_counts(np.diff(pool.indptr))
        if self.excluded is not None:
            pool.data[get_values(self.excluded, queries, pool.indices) > 0] = -np.inf
        scores = np.full((self._query_count, max(k, columns.max() + 1)), -np.inf, dtype=np.float32)
        scores[queries, columns] = pool.data
        items = np.zeros(scores.shape, dtype=np.int64)
        items[queries, columns] = pool.indices
        top_columns, scores = select_top_k(scores, k)
        return np.take_along_axis(items, top_columns, 1), scores

    def compute_baseline_scores(self) -> dict[str, np.ndarray]:
        popularity = np.tile(self.feature_store.item_log_counts, (self._query_count, 1))
        text_embeddings = self.feature_store.text_embeddings
        mean_embeddings = (self.recency_weights[:, None] @ text_embeddings[self.recent_items])[:, 0]

        def score_channel(name: str) -> np.ndarray:
            edge_weights = self._tables["tie_strengths"][:, NEIGHBOR_CHANNELS.index(name)] ** 2
            return self._to_matrix(*self._score_neighbors(edge_weights)).toarray()

        baselines = {
            "transitions": score_channel("later"),
            "co-occurrence": score_channel("together"),
            "text likeness": mean_embeddings @ text_embeddings.T,
            HISTORY_GROUP: (self._history_items + self.session_items).toarray(),
            TREND_GROUP: self._tables["trend"][self._periods].astype(np.float32),
        }
        return {POPULARITY_GROUP: popularity} | {
            name: scores + BASELINE_TIE_BREAK_WEIGHT * popularity for name, scores in baselines.items()
        }

    def compute_channels(self, targets: np.ndarray, target_text: np.ndarray | None = None) -> np.ndarray:
        """Return shape (queries, recent items, `CHANNELS`, candidates), for `targets` of shape (queries, candidates).

        `target_text` is the targets' text embeddings, if the caller has them. If a query lists a target twice, only
        the first occurrence gets the `NEIGHBOR_CHANNELS`.
        """
        store = self.feature_store
        channels = np.zeros((*self.recent_items.shape, len(CHANNELS), targets.shape[1]), dtype=np.float32)
        queries, lags, edge_indices, neighbors = self._neighbor_edges
        columns = self._map_items_to_columns(targets)[queries, neighbors]
        hits = np.flatnonzero(columns < targets.shape[1])
        similarities = self._tables["tie_strengths"][edge_indices[hits]]
        channels[queries[hits], lags[hits], : len(NEIGHBOR_CHANNELS), columns[hits]] = similarities

        if target_text is None:
            target_text = store.text_embeddings[targets]
        is_same_item = self.recent_items[:, :, None] == targets[:, None]
        dense_channels = [
            store.text_embeddings[self.recent_items] @ target_text.mT,
            store.centered_vectors[self.recent_items] @ store.centered_vectors.take(targets, 0).mT,
            is_same_item,
        ]
        for event_type in _REPEAT_EVENT_TYPES:
            dense_channels.append(is_same_item & (self._recent_event_types[:, :, None] == event_type))
        for node_type in GROUP_RELATIONS:
            recent_codes = self._tables[node_type][self.recent_items][:, :, None]
            target_codes = self._tables[node_type][targets][:, None]
            dense_channels.append((recent_codes == target_codes) & (recent_codes > 0))
            lift = self._tables[f"{node_type}_lift"]
            # Codes past the end of the lift table map to 0.
            lift_rows = recent_codes * (recent_codes < len(lift))
            lift_columns = target_codes * (target_codes < len(lift))
            dense_channels.append(lift[lift_rows, lift_columns])
        for index, values in enumerate(dense_channels, len(NEIGHBOR_CHANNELS)):
            channels[:, :, index] = values
        return channels

    def _map_items_to_columns(self, targets: np.ndarray) -> np.ndarray:
        """Return shape (queries, items): each item's first column in `targets`, or the column count if it has none."""
        query_count, candidate_count = targets.shape
        columns = np.full((query_count, self._item_count), candidate_count, dtype=np.int32)
        flat_indices = np.arange(query_count)[:, None] * self._item_count + targets
        target_columns = np.tile(np.arange(candidate_count, dtype=np.int32), query_count)
        np.minimum.at(columns.ravel(), flat_indices.ravel(), target_columns)
        return columns

    def extract_features(self, targets: np.ndarray) -> np.ndarray:
        """Return shape (queries, candidates, features), in the order of `FEATURES`."""
        query_count, candidate_count = targets.shape
        recent_count = self.recent_items.shape[1]
        target_text = self.feature_store.text_embeddings.take(targets, 0)
        channels = self.compute_channels(targets, target_text).reshape(query_count, recent_count, -1)
        last_two_weights = np.eye(2, recent_count, dtype=np.float32) * (self.recency_weights > 0)[:, None]
        pooling_weights = np.hstack([last_two_weights, self.recency_weights[:, None]])
        other_features = [*self._compute_target_features(targets, target_text), *self._compute_query_features()]

        features = np.empty((query_count, len(FEATURES), candidate_count), dtype=np.float32)
        pooled = [pooling_weights @ channels, channels.max(axis=1, keepdims=True)]
        pooled_count = len(FEATURES) - len(other_features)
        features[:, :pooled_count] = np.hstack(pooled).reshape(query_count, -1, candidate_count)
        for index, values in enumerate(other_features, pooled_count):
            features[:, index] = values
        return features.transpose(0, 2, 1)

    def _compute_target_features(self, targets: np.ndarray, target_text: np.ndarray) -> list[np.ndarray | int]:
        """Return the target features of `FEATURES`. Each has shape (queries, candidates), or is 0 if it is disabled."""
        store = self.feature_store
        query_count, candidate_count = targets.shape
        _, log_normalizers = self._get_logit_statistics()
        log_probabilities = (store.vectors[targets] @ self.query_vectors[:, :, None])[:, :, 0] - log_normalizers
        has_periods = len(self._tables["period_limits"]) > 0
        hodge_ranks = self._tables["stages"]
        rank_differences = hodge_ranks[targets] - hodge_ranks[self.recent_items[:, :1]]
        event_queries, items = self.sessions.keep_last(_MAX_SESSION_LENGTH).to_events()
        session_starts = np.searchsorted(event_queries, np.arange(query_count))
        session_text = normalize_vectors(np.add.reduceat(store.text_embeddings[items], session_starts))

        def get_log_counts(counts: sparse.csr_array) -> np.ndarray:
            queries = np.arange(query_count).repeat(candidate_count)
            return np.log1p(get_values(counts, queries, targets.ravel())).reshape(targets.shape)

        return [
            log_probabilities if store.embedding_components else 0,
            *self._tables["item_facts"][targets].transpose(2, 0, 1),
            self._tables["trend"][self._periods[:, None], targets] * has_periods,
            get_log_counts(self.session_items) if store.allows_repeats else 0,
            get_log_counts(self._history_items) if self._previous_session_counts.any() else 0,
            (target_text @ session_text[:, :, None])[:, :, 0],
            hodge_ranks[targets],
            rank_differences,
            np.tanh(_ORDER_STEEPNESS * rank_differences),
            hodge_ranks[targets] - self._average_over_recent_items(hodge_ranks),
            self._tables["usual_lengths"][targets],
        ]

    def _compute_query_features(self) -> list[np.ndarray]:
        """Return the query features of `FEATURES`. Each has shape (queries, 1)."""
        item_log_counts = self.feature_store.item_log_counts
        max_logits, log_normalizers = self._get_logit_statistics()
        return [
            self._average_over_recent_items(self._tables["usual_lengths"]),
            self._average_over_recent_items(item_log_counts),
            np.log(self.sessions.lengths)[:, None],
            np.log1p(self._previous_session_counts)[:, None],
            max_logits - log_normalizers,
            item_log_counts[self.recent_items[:, :1]],
            self._recent_event_types[:, :1],
        ]

    def _average_over_recent_items(self, item_values: np.ndarray) -> np.ndarray:
        """Return shape (queries, 1): the recency-weighted mean of `item_values`, which has shape (items,)."""
        return (item_values[self.recent_items] * self.recency_weights).sum(axis=1, keepdims=True)


class SessionModelScoreExtractor(SessionFeatureExtractor):
    """The extractor of a model with no reranker. Its features are the logit's terms, one per embedding component."""

    def _compute_retrieval_scores(self) -> np.ndarray:
        return self.query_vectors @ self.feature_store.vectors.T

    def _compute_pool_scores(self, nearest: RankedLists) -> sparse.csr_array:
        return self._to_matrix(nearest.queries, nearest.targets, nearest.scores)

    def extract_features(self, targets: np.ndarray) -> np.ndarray:
        components = self.feature_store.embedding_components.values()
        return np.concatenate([component[targets] @ self.query_vectors[:, :, None] for component in components], 2)
