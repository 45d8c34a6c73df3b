"""Evidence for why a buyer suits a supplier, or an item a user: what it has in common with the query's own items.

An anchor is one of those items, such as a supplier's customer. Other users are counted, and never identified.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.explain import kg_templates
from whynext.explain.attributes import ItemAttributes, find_recent_activity
from whynext.explain.base import (
    ANCHOR,
    Evidence,
    EvidenceProvider,
    Explanations,
    Providers,
    Slot,
    get_short_names,
    quote_names,
)
from whynext.features.base import POPULARITY_GROUP
from whynext.features.ease import DEFAULT_FILTER_INDEX
from whynext.features.kg import KgFeatureExtractor
from whynext.features.kg_store import ACTIVITY_GROUP, MODEL_GROUP, PATTERN_GROUP, get_feature_group
from whynext.graph.paths import NO_NODE, PathBatch, PathStep, encode_count_nodes, find_common_neighbors
from whynext.graph.schema import BOUGHT_KEYWORD, IN_INDUSTRY, SELLS_KEYWORD, TRADE_SCHEMA
from whynext.linalg.sparse import find_top_k_columns, get_entry_rows, get_values, normalize_rows_l1, normalize_rows_l2
from whynext.ranking.two_stage import ScoreAttribution

_MAX_CANDIDATE_ATTRIBUTES = 8
_MAX_CITED_ATTRIBUTES = 2
_MAX_CITED_ANCHORS = 2
_MAX_LISTED_KEYWORDS = 5
_MAX_LISTED_CUSTOMERS = 3
# What a supplier sells itself tells its salespeople more than whatever else its customers happen to buy.
_OWN_ATTRIBUTE_WEIGHT = 5
_SIMILARITY_OFFSET = 2  # EASE weights are between -1 and 1.


class KgExplainer:
    """The evidence providers for one list of recommendations."""

    def __init__(self, attribute_index: ItemAttributes, extractor: KgFeatureExtractor, ranked: RankedLists) -> None:
        self._attribute_index = attribute_index
        self._graph = attribute_index.graph
        self._extractor = extractor
        self._queries = ranked.queries
        self._targets = ranked.targets
        self._is_trade = attribute_index.schema == TRADE_SCHEMA
        self._templates = kg_templates.TRADE_TEMPLATES if self._is_trade else kg_templates.GRAPH_TEMPLATES
        self._anchor_slot = {ANCHOR: Slot(1, self._templates.format_anchors)}
        can_be_own = attribute_index.relations != IN_INDUSTRY
        own_weights = normalize_rows_l2(extractor.user_attributes).toarray()[:, attribute_index.nodes] * can_be_own
        self._is_own = own_weights > 0
        """Shape (queries, attributes): what the supplier itself sold, or is."""
        anchor_fractions = (normalize_rows_l1(extractor.user_items) @ attribute_index.item_attributes).toarray()
        relevance = (anchor_fractions + own_weights) * np.where(self._is_own, _OWN_ATTRIBUTE_WEIGHT, 1)
        relevance = relevance * attribute_index.informativeness
        self._relevance = relevance * attribute_index.get_visibility_mask(self._is_own, extractor.rows)
        """Shape (queries, attributes): each one's value as evidence. It is 0 if it is not shared or not visible."""

    def explain(self, attribution: ScoreAttribution) -> dict[str, pl.Series]:
        """Return the columns `reason` and `paths`, and for prospects `shared_keywords` and `similar_customers`."""
        direct: dict[str, EvidenceProvider] = {PATTERN_GROUP: self._cite_common_users}
        for group, relation in enumerate(self._extractor.feature_store.relations):
            direct[get_feature_group(relation)] = partial(self._cite_relation, group)
        # Beside other feature groups, the graph model must not cite their evidence: they may have lowered the score.
        has_reranker = attribution.names != [MODEL_GROUP]
        if not has_reranker:
            direct[MODEL_GROUP] = self._cite_any_link
        general = {POPULARITY_GROUP: self._cite_popularity, ACTIVITY_GROUP: self._cite_activity}
        indirect = {MODEL_GROUP: self._cite_connection} if has_reranker else {}
        explanations = Explanations(self._graph, attribution, self._templates.pronouns)
        explanations.add_clauses(Providers(direct, general, indirect))
        if not self._is_trade:
            return explanations.build_columns()
        # A salesperson asks about goods first, so they are cited even where their contribution is small.
        explanations.add_group_clause(get_feature_group(BOUGHT_KEYWORD), self._cite_own_keywords)
        return explanations.build_columns() | {
            "shared_keywords": self._list_shared_keywords(),
            "similar_customers": self._list_similar_customers(),
        }

    @cached_property
    def _anchor_similarity(self) -> sparse.csr_array:
        """Shape (recommendations, items): what each anchor adds to the target's score in EASE, made positive."""
        eigenvectors = self._extractor.feature_store.tables["axes"]
        ease_filter = self._extractor.feature_store.tables["filters"][DEFAULT_FILTER_INDEX]
        user_items = self._extractor.user_items
        similarity = user_items[self._queries]
        bounds = np.searchsorted(self._queries, np.arange(user_items.shape[0] + 1))
        for query, (start, end) in enumerate(pairwise(bounds)):
            anchors = user_items.indices[user_items.indptr[query] : user_items.indptr[query + 1]]
            weights = (eigenvectors[self._targets[start:end]] * ease_filter) @ eigenvectors[anchors].T
            similarity.data[similarity.indptr[start] : similarity.indptr[end]] = _SIMILARITY_OFFSET + weights.ravel()
        similarity.data *= similarity.indices != self._targets[get_entry_rows(similarity)]
        return similarity

    @cached_property
    def _similar_anchors(self) -> tuple[np.ndarray, np.ndarray]:
        """The anchors most similar to each target, and how many users each has in common with it.

        Both have shape (recommendations, `_MAX_LISTED_CUSTOMERS`). An anchor with no common user is `NO_NODE`.
        """
        anchors = find_top_k_columns(self._anchor_similarity, _MAX_LISTED_CUSTOMERS)
        rows, columns = np.nonzero(anchors != NO_NODE)
        common = find_common_neighbors(
            self._attribute_index.item_users,
            anchors[rows, columns],
            self._attribute_index.item_users,
            self._targets[rows],
        )
        user_counts = np.zeros_like(anchors)
        user_counts[rows[common.pair_indices], columns[common.pair_indices]] = common.counts
        return np.where(user_counts > 0, anchors, NO_NODE), user_counts

    @cached_property
    def _own_keywords(self) -> np.ndarray:
        """Shape (recommendations, `_MAX_CANDIDATE_ATTRIBUTES`): the supplier's keywords that the buyer bought."""
        return self._rank_attributes(np.arange(len(self._targets)), self._is_own & self._attribute_index.is_keyword)

    def _rank_attributes(self, rows: np.ndarray, mask: np.ndarray | bool = True) -> np.ndarray:
        """Return shape (rows, `_MAX_CANDIDATE_ATTRIBUTES`): the targets' top attributes, padded with `NO_NODE`.

        `mask` broadcasts to (queries, attributes), and marks the attributes to consider.
        """
        scores = self._attribute_index.outgoing_attention[self._targets[rows]]
        scores.data = (self._relevance * mask)[self._queries[rows][get_entry_rows(scores)], scores.indices]
        scores.eliminate_zeros()
        return find_top_k_columns(scores, _MAX_CANDIDATE_ATTRIBUTES)

    def _find_anchors_with_attribute(self, rows: np.ndarray, attributes: np.ndarray, max_count: int) -> np.ndarray:
        """Return shape (rows, `max_count`): the most similar anchors that have each row's attribute."""
        return find_top_k_columns(
            self._anchor_similarity[rows].multiply(self._attribute_index.attribute_items[attributes]), max_count
        )

    def _get_name_lists(self, keys: np.ndarray, is_present: np.ndarray) -> list[list[str]]:
        """Return the names of `keys[is_present]`, as one list for each row."""
        names = get_short_names(self._graph, keys[is_present])
        return [names[start:end] for start, end in pairwise([0, *is_present.sum(axis=1).cumsum().tolist()])]

    def _get_query_keys(self, rows: np.ndarray) -> np.ndarray:
        """A new query is not a node, so its paths start at the next node."""
        if self._extractor.rows is None:
            return np.full(len(rows), NO_NODE)
        return self._extractor.rows[self._queries[rows]]

    def _build_anchor_step(self, query_keys: np.ndarray, anchors: np.ndarray) -> PathStep:
        keys = np.where(anchors != NO_NODE, anchors + self._attribute_index.first_item, NO_NODE)
        attention = get_values(self._attribute_index.user_item_attention, query_keys.clip(0), anchors.clip(0))
        return PathStep(self._attribute_index.schema.relation, keys, attention)

    def _cite_attributes(self, rows: np.ndarray, candidates: np.ndarray) -> Evidence:
        """Cite the first of each row's `candidates` from `_rank_attributes`, with the anchors that have it too."""
        attribute_index = self._attribute_index
        has_attribute = candidates[:, 0] != NO_NODE
        rows = rows[has_attribute]
        candidates = candidates[has_attribute]
        if not len(rows):
            return Evidence(rows, [])
        anchors = self._find_anchors_with_attribute(rows, candidates[:, 0], _MAX_CITED_ANCHORS)
        # An attribute's node can itself be an anchor, as a film is for its sequel. That anchor is then cited alone.
        node_items = attribute_index.nodes[candidates[:, 0]] - attribute_index.first_item
        is_direct = node_items < self._extractor.user_items.shape[1]
        is_direct[is_direct] = (
            get_values(self._extractor.user_items, self._queries[rows[is_direct]], node_items[is_direct]) > 0
        )
        anchors[is_direct] = NO_NODE
        anchors[is_direct, 0] = node_items[is_direct]
        # An existing customer that is explained can be the only one with the attribute, and is not its own anchor.
        is_supported = (anchors[:, 0] != NO_NODE) | self._is_own[self._queries[rows], candidates[:, 0]]
        rows, candidates, anchors, is_direct = (array[is_supported] for array in (rows, candidates, anchors, is_direct))

        relations = attribute_index.relations[candidates[:, 0]].tolist()
        if self._is_trade:
            describes_purchases = [relation in attribute_index.purchase_relations for relation in relations]
            anchor_counts = (anchors != NO_NODE).sum(axis=1).tolist()
            templates = list(
                map(kg_templates.get_trade_template, relations, describes_purchases, anchor_counts, strict=True)
            )
        else:
            templates = list(map(kg_templates.get_graph_template, relations, is_direct.tolist(), strict=True))
        paths = self._build_attribute_paths(rows, self._select_cited_attributes(rows, candidates, anchors), anchors)
        return Evidence(rows, templates, paths, self._anchor_slot | {"facts": Slot(2, quote_names)})

    def _select_cited_attributes(self, rows: np.ndarray, candidates: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Return shape (rows, `_MAX_CITED_ATTRIBUTES`): the first candidate, and a second keyword if one is valid."""
        attribute_index = self._attribute_index
        attributes = np.full((len(rows), _MAX_CITED_ATTRIBUTES), NO_NODE)
        attributes[:, 0] = candidates[:, 0]
        is_citable = (
            (candidates != NO_NODE)
            & attribute_index.is_keyword[candidates]
            & attribute_index.is_keyword[candidates[:, :1]]
        )
        if not is_citable.any():
            return attributes
        for column in anchors.T:
            has_attribute = get_values(
                attribute_index.item_attributes, column.clip(0).repeat(candidates.shape[1]), candidates.clip(0).ravel()
            )
            is_citable &= (has_attribute.reshape(candidates.shape) > 0) | (column == NO_NODE)[:, None]
        is_citable &= self._is_own[self._queries[rows, None], candidates] | (anchors[:, :1] != NO_NODE)
        for row, words in enumerate(self._get_name_lists(attribute_index.nodes[candidates], is_citable)):
            indices = _select_distinct_words(words, _MAX_CITED_ATTRIBUTES)
            if len(indices) > 1:
                attributes[row, : len(indices)] = candidates[row, is_citable[row]][indices]
        return attributes

    def _build_attribute_paths(self, rows: np.ndarray, attributes: np.ndarray, anchors: np.ndarray) -> PathBatch:
        """Return the path query-anchor-attribute-target for each attribute and each anchor.

        An attribute with no anchor has one path, which starts at the attribute.
        """
        attribute_index = self._attribute_index
        has_path = anchors != NO_NODE
        has_path[:, 0] = True
        row_indices, attribute_columns, anchor_columns = np.nonzero(
            (attributes != NO_NODE)[:, :, None] & has_path[:, None]
        )
        rows = rows[row_indices]
        attributes = attributes[row_indices, attribute_columns]
        anchors = anchors[row_indices, anchor_columns]
        targets = self._targets[rows]
        query_keys = self._get_query_keys(rows)
        anchor_step = self._build_anchor_step(query_keys, anchors)
        attribute_keys = np.where(
            attribute_index.nodes[attributes] == anchor_step.node, NO_NODE, attribute_index.nodes[attributes]
        )
        steps = [
            anchor_step,
            PathStep(
                attribute_index.relations[attributes],
                attribute_keys,
                get_values(attribute_index.outgoing_attention, anchors.clip(0), attributes),
            ),
            PathStep(
                attribute_index.relations[attributes],
                targets + attribute_index.first_item,
                get_values(attribute_index.incoming_attention, targets, attributes),
            ),
        ]
        return PathBatch(rows, np.where(anchors != NO_NODE, query_keys, NO_NODE), steps)

    def _cite_relation(self, group: int, rows: np.ndarray) -> Iterator[Evidence]:
        evidence = self._cite_attributes(rows, self._rank_attributes(rows, self._attribute_index.groups == group))
        yield evidence
        is_keyword_group = self._is_trade and self._extractor.feature_store.relations[group] == BOUGHT_KEYWORD
        if is_keyword_group and len(evidence.rows) < len(rows):
            yield self._cite_similar_suppliers(np.setdiff1d(rows, evidence.rows, assume_unique=True))

    def _cite_own_keywords(self, rows: np.ndarray) -> Iterator[Evidence]:
        yield self._cite_attributes(rows, self._own_keywords[rows])

    def _cite_similar_suppliers(self, rows: np.ndarray) -> Evidence:
        """Count the buyer's suppliers that sold one of this supplier's keywords, if that points to none of them."""
        attribute_index = self._attribute_index
        supplier_counts = attribute_index.item_users[self._targets[rows]] @ attribute_index.public_keyword_sellers
        relevance = sparse.csr_array(self._relevance * self._is_own)
        common = find_common_neighbors(relevance, self._queries[rows], supplier_counts, np.arange(len(rows)))
        counts = get_values(supplier_counts, common.pair_indices, common.best_neighbors)
        rows = rows[common.pair_indices]
        steps = [
            PathStep(SELLS_KEYWORD, attribute_index.nodes[common.best_neighbors]),
            PathStep(SELLS_KEYWORD, encode_count_nodes(attribute_index.schema.user_type, counts)),
            PathStep(attribute_index.schema.relation, self._targets[rows] + attribute_index.first_item),
        ]
        slots = {"facts": Slot(1, quote_names), "count": Slot(2)}
        return Evidence(
            rows, kg_templates.SIMILAR_SUPPLIERS_TEMPLATE, PathBatch(rows, self._get_query_keys(rows), steps), slots
        )

    def _cite_common_users(self, rows: np.ndarray) -> Iterator[Evidence]:
        """Cite the anchors that have users in common with the target, and count those users."""
        anchors, user_counts = self._similar_anchors
        is_cited = anchors[rows] != NO_NODE
        is_cited &= np.cumsum(is_cited, axis=1) <= _MAX_CITED_ANCHORS
        row_indices, columns = np.nonzero(is_cited)
        path_rows = rows[row_indices]
        query_keys = self._get_query_keys(path_rows)
        schema = self._attribute_index.schema
        steps = [
            self._build_anchor_step(query_keys, anchors[path_rows, columns]),
            PathStep(schema.relation, encode_count_nodes(schema.user_type, user_counts[path_rows, columns])),
            PathStep(schema.relation, self._targets[path_rows] + self._attribute_index.first_item),
        ]
        paths = PathBatch(path_rows, query_keys, steps)
        yield Evidence(rows[is_cited.any(axis=1)], self._templates.common_users, paths, self._anchor_slot)

    def _cite_any_link(self, rows: np.ndarray) -> Iterator[Evidence]:
        evidence = self._cite_attributes(rows, self._rank_attributes(rows))
        yield evidence
        if len(evidence.rows) < len(rows):
            yield from self._cite_common_users(np.setdiff1d(rows, evidence.rows, assume_unique=True))

    def _cite_connection(self, rows: np.ndarray) -> Iterator[Evidence]:
        """Cite anchors that are at most two edges from the target, which is how the graph model relates them."""
        for evidence in self._cite_any_link(rows):
            if evidence.paths is not None:
                paths = evidence.paths.select(evidence.paths.get_nodes(1) != NO_NODE)
                yield replace(
                    evidence, rows=np.unique(paths.row_indices), templates=self._templates.connected, paths=paths
                )

    def _cite_popularity(self, rows: np.ndarray) -> Iterator[Evidence]:
        attribute_index = self._attribute_index
        user_counts = np.diff(attribute_index.item_users.indptr)[self._targets[rows]]
        step = PathStep(attribute_index.schema.relation, self._targets[rows] + attribute_index.first_item)
        paths = PathBatch(rows, encode_count_nodes(attribute_index.schema.user_type, user_counts), [step])
        paths = paths.select(user_counts >= attribute_index.min_popular_count)
        yield Evidence(paths.row_indices, self._templates.popular, paths, {"count": Slot(0)})

    def _cite_activity(self, rows: np.ndarray) -> Iterator[Evidence]:
        has_new_user, has_recent_interaction = find_recent_activity(self._extractor.feature_store, self._targets[rows])
        yield Evidence(rows[has_new_user], self._templates.gained_user)
        yield Evidence(rows[has_recent_interaction & ~has_new_user], self._templates.recently_chosen)

    def _list_shared_keywords(self) -> pl.Series:
        keys = np.append(self._attribute_index.nodes, [NO_NODE])[self._own_keywords]
        keyword_lists = [
            ", ".join(words[index] for index in _select_distinct_words(words, _MAX_LISTED_KEYWORDS))
            for words in self._get_name_lists(keys, keys != NO_NODE)
        ]
        return pl.Series(keyword_lists, dtype=pl.String)

    def _list_similar_customers(self) -> pl.Series:
        """List customers that have a supplier in common with the buyer, or else its most relevant attribute."""
        anchors = self._similar_anchors[0].copy()
        rows = np.flatnonzero((anchors == NO_NODE).all(axis=1))
        if len(rows):
            attributes = self._rank_attributes(rows)[:, 0]
            rows = rows[attributes != NO_NODE]
            anchors[rows] = self._find_anchors_with_attribute(
                rows, attributes[attributes != NO_NODE], _MAX_LISTED_CUSTOMERS
            )
        name_lists = self._get_name_lists(anchors + self._attribute_index.first_item, anchors != NO_NODE)
        return pl.Series(list(map("; ".join, name_lists)), dtype=pl.String)


def _select_distinct_words(words: list[str], max_count: int) -> list[int]:
    """Return the indices of the first `max_count` words that neither contain a selected word nor are part of one."""
    selected: list[int] = []
    for index, word in enumerate(words):
        for other in selected:
            if word in words[other] or words[other] in word:
                break
        else:
            selected.append(index)
            if len(selected) == max_count:
                break
    return selected
