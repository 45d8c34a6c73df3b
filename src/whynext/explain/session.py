"""Evidence for why an item suits a session. Other users' sessions are counted, and never identified."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.explain.base import ANCHOR, Evidence, EvidenceProvider, Explanations, Providers, Slot, quote_names
from whynext.explain.intention import IntentionExplainer
from whynext.explain.session_counts import TREND_DAYS, SessionCounts
from whynext.features.base import POPULARITY_GROUP
from whynext.features.session import SessionFeatureExtractor
from whynext.features.session_schema import (
    CHANNELS,
    CO_OCCURRENCE_GROUP,
    HISTORY_GROUP,
    INTENTION_GROUP,
    MODEL_GROUP,
    NEIGHBOR_CHANNELS,
    ORDER_GROUP,
    REPEAT_GROUP,
    TEXT_GROUP,
    TREND_GROUP,
)
from whynext.features.session_store import SessionFeatureStore
from whynext.graph.paths import NO_NODE, PathBatch, PathStep, encode_count_nodes, find_common_neighbors
from whynext.graph.schema import SIMILAR_TO
from whynext.graph.store import Graph
from whynext.intentions.dataset import GROUP_RELATIONS
from whynext.linalg.sparse import get_values, normalize_rows_l1
from whynext.ranking.two_stage import ScoreAttribution

IN_SESSION = "in_session"
CHOSEN_NEXT = "chosen_next"
CHOSEN_LATER = "chosen_later"
_MIN_TEXT_SIMILARITY = 0.2
_MIN_MODEL_SIMILARITY = 0.01
_SIMILARITY_EXPONENT = 3
"""Makes similarity count for more than recency in the choice of an anchor."""
_MIN_LOG_LIFT = 0.3
_MIN_TENDENCY_SESSIONS = 2
"""A claim of popularity or of a usual order needs at least this many sessions."""
_POPULAR_QUANTILE = 0.75
_ANCHOR_SLOT = {ANCHOR: Slot(0, quote_names)}
_COUNT_SLOT = {"count": Slot(0)}
_PRONOUNS = ("that item", "those items")


class SessionExplainer:
    """A model's lookup tables for explanations. Items are the graph's first node type, so an item's row is its key."""

    def __init__(self, graph: Graph, feature_store: SessionFeatureStore) -> None:
        self.graph = graph
        item_count = len(graph.vocabularies["item"])
        self.counts = SessionCounts(feature_store.sessions, feature_store.session_metadata, item_count)
        self.transitions = self.counts.count_transitions(np.arange(item_count))
        self.min_popular_count = max(_MIN_TENDENCY_SESSIONS, np.quantile(self.counts.item_totals, _POPULAR_QUANTILE))
        similar = graph.to_matrix("item", SIMILAR_TO, "item", "score")
        self.similar = similar.maximum(similar.T).tocsr()
        tables = feature_store.tables
        csr_arrays = (
            tables["tie_strengths"][:, NEIGHBOR_CHANNELS.index("together")],
            tables["tie_items"],
            tables["tie_starts"],
        )
        self.co_occurrence = normalize_rows_l1(sparse.csr_array(csr_arrays, similar.shape))
        self.group_rows: dict[str, np.ndarray] = {}
        """For "brand" and "category", shape (items,): the row of each item's group, or `NO_NODE`."""
        for node_type, relation in GROUP_RELATIONS.items():
            members = graph.to_matrix("item", relation, node_type).tocoo()
            self.group_rows[node_type] = np.full(item_count, NO_NODE)
            self.group_rows[node_type][members.row] = members.col

    @cached_property
    def intentions(self) -> IntentionExplainer:
        return IntentionExplainer(self.graph)

    @cached_property
    def group_transitions(self) -> dict[str, sparse.csr_array]:
        return {node_type: self.counts.count_transitions(rows) for node_type, rows in self.group_rows.items()}

    def explain(
        self,
        extractor: SessionFeatureExtractor,
        ranked: RankedLists,
        attribution: ScoreAttribution,
        get_intentions: Callable[[], sparse.csr_array],
    ) -> dict[str, pl.Series]:
        """Return the columns `reason` and `paths`.

        `get_intentions` returns shape (queries, intentions). It is called only if intentions raised a score.
        """
        finder = _EvidenceFinder(self, extractor, ranked)

        def cite_intentions(rows: np.ndarray, concepts: bool = False) -> list[Evidence]:
            return self.intentions.explain(get_intentions(), extractor.rows, ranked, rows, concepts=concepts)

        def cite_intention_neighbors(rows: np.ndarray) -> list[Evidence]:
            rows = finder.select_intention_neighbors(rows)
            return cite_intentions(rows) if len(rows) else []

        # With no reranker, the groups are the item graph's sources: co-occurrence, titles, relations and concepts.
        direct: dict[str, EvidenceProvider] = {
            **dict.fromkeys([CO_OCCURRENCE_GROUP, "co-occurrence"], finder.cite_co_occurrence),
            **dict.fromkeys([TEXT_GROUP, "titles"], finder.cite_similar_text),
            INTENTION_GROUP: cite_intention_neighbors,
            "relations": cite_intentions,
            **{node_type: partial(finder.cite_group, node_type) for node_type in GROUP_RELATIONS},
            "concepts": partial(cite_intentions, concepts=True),
            MODEL_GROUP: finder.cite_next_step,
            ORDER_GROUP: finder.cite_usual_order,
            REPEAT_GROUP: finder.cite_repeat,
            HISTORY_GROUP: finder.cite_previous_sessions,
        }
        general = {POPULARITY_GROUP: finder.cite_popularity, TREND_GROUP: finder.cite_trend}
        indirect = dict.fromkeys([MODEL_GROUP, "co-occurrence"], finder.cite_common_neighbor)
        explanations = Explanations(self.graph, attribution, _PRONOUNS)
        explanations.add_clauses(Providers(direct, general, indirect))
        return explanations.build_columns()


class _EvidenceFinder:
    """The evidence providers for one list of recommendations. An anchor is one of the query's recent items."""

    def __init__(self, explainer: SessionExplainer, extractor: SessionFeatureExtractor, ranked: RankedLists) -> None:
        self._explainer = explainer
        self._counts = explainer.counts
        self._extractor = extractor
        self._queries = ranked.queries
        self._targets = ranked.targets
        padded_targets = ranked.to_padded(len(extractor.recent_items))
        self._channels = extractor.compute_channels(padded_targets)[ranked.queries, :, :, ranked.positions]
        """Shape (recommendations, recent items, `CHANNELS`)."""
        self._recent_items = extractor.recent_items[ranked.queries]
        """Shape (recommendations, recent items), as is `_weights`."""
        self._weights = extractor.recency_weights[ranked.queries] * (self._recent_items != ranked.targets[:, None])

    def _get_channel(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self._channels[rows, :, CHANNELS.index(name)]

    def _look_up_pairs(self, matrix: sparse.csr_array, rows: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
        """Return shape (rows, recent items): the item by item `matrix` at each recent item and the target.

        The result is 0 where `mask` is false, and before a session's start.
        """
        weights = self._weights[rows]
        row_indices, columns = np.nonzero(weights * mask)
        values = np.zeros_like(weights)
        pair_rows = rows[row_indices]
        values[row_indices, columns] = get_values(
            matrix, self._recent_items[pair_rows, columns], self._targets[pair_rows]
        )
        return values

    def _select_anchors(self, rows: np.ndarray, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows with any positive `strengths`, of shape (rows, recent items), and their strongest anchors."""
        weighted = self._weights[rows] * strengths
        has_anchor = weighted.max(axis=1) > 0
        return rows[has_anchor], self._recent_items[rows, weighted.argmax(axis=1)][has_anchor]

    def _get_model_similarity(self, rows: np.ndarray) -> np.ndarray:
        return self._get_channel("learned likeness", rows).clip(_MIN_MODEL_SIMILARITY) ** _SIMILARITY_EXPONENT

    def _cite_session_count(
        self, template: str, rows: np.ndarray, anchors: np.ndarray, counts: np.ndarray, relation: str
    ) -> Evidence:
        """Cite the path from each anchor through `counts` sessions to the target, where the count is positive."""
        steps = [PathStep(IN_SESSION, encode_count_nodes("session", counts)), PathStep(relation, self._targets[rows])]
        paths = PathBatch(rows, anchors, steps).select(counts > 0)
        return Evidence(paths.row_indices, template, paths, _ANCHOR_SLOT | {"count": Slot(1)})

    def _cite_target_count(self, template: str, rows: np.ndarray, noun: str, counts: np.ndarray) -> Evidence:
        paths = PathBatch(rows, encode_count_nodes(noun, counts), [PathStep(IN_SESSION, self._targets[rows])])
        return Evidence(rows, template, paths, _COUNT_SLOT)

    def select_intention_neighbors(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows whose target shares an intention with a recent item, or serves one that follows it."""
        strengths = self._get_channel("same intention", rows) + self._get_channel("following intention", rows)
        return self._select_anchors(rows, strengths)[0]

    def cite_next_step(self, rows: np.ndarray) -> Iterator[Evidence]:
        """Cite the sessions in which the target directly followed an anchor, or else came later than one."""
        similarity = self._get_model_similarity(rows)
        has_step = self._look_up_pairs(self._explainer.transitions, rows) > 0
        next_rows, anchors = self._select_anchors(rows, similarity * has_step)
        counts = get_values(self._explainer.transitions, anchors, self._targets[next_rows])
        template = "is a likely next step after {anchor}, a step taken in {count}"
        yield self._cite_session_count(template, next_rows, anchors, counts, CHOSEN_NEXT)

        is_later = self._get_channel("later", rows) + self._get_channel("together", rows) > 0
        rows, anchors = self._select_anchors(rows, similarity * is_later * ~has_step.any(axis=1, keepdims=True))
        if len(rows):
            counts = self._counts.count_pair_sessions(anchors, self._targets[rows]).after
            yield self._cite_session_count("was chosen after {anchor} in {count}", rows, anchors, counts, CHOSEN_LATER)

    def cite_common_neighbor(self, rows: np.ndarray) -> Iterator[Evidence]:
        """Cite a third item that occurs in sessions with an anchor, and in sessions with the target."""
        rows, anchors = self._select_anchors(rows, self._get_model_similarity(rows))
        common = find_common_neighbors(
            self._explainer.co_occurrence, anchors, self._explainer.co_occurrence, self._targets[rows]
        )
        rows = rows[common.pair_indices]
        anchors = anchors[common.pair_indices]
        targets = self._targets[rows]
        counts = self._counts.count_pair_sessions(
            np.tile(common.best_neighbors, 2), np.append(anchors, targets)
        ).together
        anchor_sessions, target_sessions = encode_count_nodes("session", counts).reshape(2, -1)
        steps = [
            PathStep(IN_SESSION, nodes) for nodes in (anchor_sessions, common.best_neighbors, target_sessions, targets)
        ]
        template = "is linked to {anchor} through {neighbor}, which shoppers chose with each of them"
        yield Evidence(
            rows, template, PathBatch(rows, anchors, steps), _ANCHOR_SLOT | {"neighbor": Slot(2, quote_names)}
        )

    def cite_co_occurrence(self, rows: np.ndarray) -> Iterator[Evidence]:
        channels = np.stack([self._get_channel(name, rows) for name in ("later", "earlier", "together")])
        strengths = np.asarray(channels.sum(axis=0))
        rows, anchors = self._select_anchors(rows, np.square(strengths))
        counts = self._counts.count_pair_sessions(anchors, self._targets[rows]).together
        template = "was chosen together with {anchor} in {count}"
        yield self._cite_session_count(template, rows, anchors, counts, IN_SESSION)

    def cite_usual_order(self, rows: np.ndarray) -> Iterator[Evidence]:
        """Cite the last item, if the target came after it in more sessions than it came before it."""
        rows = rows[self._get_channel("later", rows)[:, 0] > 0]
        anchors = self._recent_items[rows, 0]
        counts = self._counts.count_pair_sessions(anchors, self._targets[rows])
        is_usual = (counts.after > counts.before) & (counts.after >= _MIN_TENDENCY_SESSIONS)
        template = "more often comes after {anchor} than before, as in {count}"
        yield self._cite_session_count(template, rows, anchors, counts.after * is_usual, CHOSEN_LATER)

    def cite_similar_text(self, rows: np.ndarray) -> Iterator[Evidence]:
        """Cite an anchor with similar text, to which a path of one `similar_to` edge leads, or else one of two."""
        similar = self._explainer.similar
        template = "is similar to {anchor}"
        similarity = self._get_channel("text", rows)
        title_similarity = self._get_channel("words", rows)
        strengths = (similarity >= _MIN_TEXT_SIMILARITY) * (similarity + title_similarity) ** _SIMILARITY_EXPONENT
        has_edge = self._look_up_pairs(similar, rows, strengths > 0) > 0
        adjacent_rows, anchors = self._select_anchors(rows, strengths * has_edge)
        targets = self._targets[adjacent_rows]
        step = PathStep(SIMILAR_TO, targets, get_values(similar, anchors, targets))
        yield Evidence(adjacent_rows, template, PathBatch(adjacent_rows, anchors, [step]), _ANCHOR_SLOT)

        rows, anchors = self._select_anchors(rows, strengths * ~has_edge.any(axis=1, keepdims=True))
        if len(rows):
            common = find_common_neighbors(similar, anchors, similar, self._targets[rows])
            rows = rows[common.pair_indices]
            anchors = anchors[common.pair_indices]
            steps = [
                PathStep(SIMILAR_TO, common.best_neighbors, get_values(similar, anchors, common.best_neighbors)),
                PathStep(
                    SIMILAR_TO, self._targets[rows], get_values(similar, common.best_neighbors, self._targets[rows])
                ),
            ]
            yield Evidence(rows, template, PathBatch(rows, anchors, steps), _ANCHOR_SLOT)

    def cite_group(self, node_type: str, rows: np.ndarray) -> Iterator[Evidence]:
        """Cite an anchor of the same brand or category, or else one whose group the target's group followed."""
        groups = self._explainer.group_rows[node_type]
        relation = GROUP_RELATIONS[node_type]
        offset = self._explainer.graph.offsets[node_type]
        is_same = self._weights[rows] * self._get_channel(f"same {node_type}", rows) > 0
        same_rows, anchors = self._select_anchors(rows, is_same)
        steps = [PathStep(relation, groups[anchors] + offset), PathStep(relation, self._targets[same_rows])]
        template = f"has the same {node_type} as {{anchor}}"
        yield Evidence(same_rows, template, PathBatch(same_rows, anchors, steps), _ANCHOR_SLOT)

        has_lift = self._get_channel(f"after {node_type}", rows) > _MIN_LOG_LIFT
        has_lift &= (groups[self._recent_items[rows]] != NO_NODE) & (groups[self._targets[rows], None] != NO_NODE)
        rows, anchors = self._select_anchors(rows, has_lift & ~is_same.any(axis=1, keepdims=True))
        if len(rows):
            targets = self._targets[rows]
            counts = get_values(self._explainer.group_transitions[node_type], groups[anchors], groups[targets])
            steps = [
                PathStep(relation, groups[anchors] + offset),
                PathStep(IN_SESSION, encode_count_nodes("session", counts)),
                PathStep(CHOSEN_NEXT, groups[targets] + offset),
                PathStep(relation, targets),
            ]
            paths = PathBatch(rows, anchors, steps).select(counts >= _MIN_TENDENCY_SESSIONS)
            template = f"is of a {node_type} that followed that of {{anchor}} in {{count}}"
            yield Evidence(paths.row_indices, template, paths, _ANCHOR_SLOT | {"count": Slot(2)})

    def cite_popularity(self, rows: np.ndarray) -> Iterator[Evidence]:
        counts = self._counts.item_totals[self._targets[rows]]
        is_popular = counts >= self._explainer.min_popular_count
        template = "is popular: it was chosen in {count}"
        yield self._cite_target_count(template, rows[is_popular], "session", counts[is_popular])

    def cite_trend(self, rows: np.ndarray) -> Iterator[Evidence]:
        """Cite the sessions of the last `TREND_DAYS` days, if more of them have the target than the average item."""
        times = np.full(len(rows), np.nan)
        if self._extractor.rows is not None:
            times = self._extractor.feature_store.session_metadata.times[self._extractor.rows[self._queries[rows]]]
        has_time = np.isfinite(times)
        end_times = np.where(has_time, times, self._counts.last_time)
        counts, mean_counts = self._counts.count_recent(self._targets[rows], end_times)
        is_popular = (counts >= _MIN_TENDENCY_SESSIONS) & (counts > mean_counts)
        for mask, template in (
            (has_time, f"was popular at the time: it was chosen in {{count}} in the {TREND_DAYS} days up to this one"),
            (~has_time, f"is popular lately: it was chosen in {{count}} in the log's last {TREND_DAYS} days"),
        ):
            yield self._cite_target_count(template, rows[is_popular & mask], "session", counts[is_popular & mask])

    def cite_repeat(self, rows: np.ndarray) -> Iterator[Evidence]:
        rows = rows[get_values(self._extractor.session_items, self._queries[rows], self._targets[rows]) > 0]
        paths = None
        if self._extractor.rows is not None:
            own_sessions = self._extractor.rows[self._queries[rows]] + self._explainer.graph.offsets["session"]
            paths = PathBatch(rows, own_sessions, [PathStep(IN_SESSION, self._targets[rows])])
        yield Evidence(rows, "was already chosen in this session", paths)

    def cite_previous_sessions(self, rows: np.ndarray) -> Iterator[Evidence]:
        if self._extractor.rows is not None:
            counts = self._counts.count_previous_sessions(
                self._extractor.rows[self._queries[rows]], self._targets[rows]
            )
            template = "was chosen by this shopper on {count}"
            yield self._cite_target_count(template, rows[counts > 0], "earlier visit", counts[counts > 0])
