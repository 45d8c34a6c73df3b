"""The item attributes that explanations can cite, and which of them each query may be shown."""

from functools import cached_property

import numpy as np
import polars as pl
from scipy import sparse

from whynext.features.kg_store import (
    ACTIVITY_DECAYS,
    ACTIVITY_SMOOTHING,
    FIRST_INTERACTION_COLUMNS,
    LAST_INTERACTION_COLUMNS,
    LOG_DEGREE_COLUMN,
    FeatureLayout,
    KgFeatureStore,
    list_item_attributes,
)
from whynext.graph.schema import BOUGHT_KEYWORD, BUYS_FROM_INDUSTRY, TRADE_SCHEMA, InteractionSchema
from whynext.graph.store import Graph
from whynext.linalg.sparse import binarize, compute_idf, scale_columns, sum_pair_weights
from whynext.trade.confidentiality import MIN_SUPPLIER_COUNT, mark_user_entities

RECENT_FRACTION = 0.2
"""In a reason, "lately" means within this last fraction of the data's time span."""
_POPULAR_QUANTILE = 0.75
_MIN_ATTENTION = 1e-9
"""Keeps an edge with no attention stored in a sparse matrix."""
_MAX_DOCUMENT_FRACTION = 0.6
_COMMON_ATTRIBUTE_WEIGHT = 1e-3
"""The informativeness factor of an attribute that more than `_MAX_DOCUMENT_FRACTION` of the items have."""
_TYPICAL_KEYWORD_BYTES = 7
_MAX_KEYWORD_BYTES = 14
_MAX_SINGLE_VALUED_MEAN = 1.1
"""A relation with more values per item than this describes purchases, and not the item itself."""
_FLOAT32_TOLERANCE = 1e-5


class ItemAttributes:
    """The attributes of a graph's items. An attribute is a distinct relation, direction and node next to an item.

    Args:
        graph: The knowledge graph.
        schema: The user and item node types.
        layout: Assigns each relation to a feature group.
        sellers: For each relation that could identify a supplier, shape (suppliers, nodes): the nodes on its invoices.
        is_hidden_node: Shape (nodes,): the nodes that are never shown through a relation of `sellers`.

    Attributes:
        relations: Shape (attributes,), as are `nodes`, `groups`, `is_keyword`, `is_public` and `informativeness`.
        groups: Indices of `layout.relations`.
        user_item_attention: Shape (users, items).
        item_users: Shape (items, users), binary.
        item_attributes: Shape (items, attributes), binary. `attribute_items` is its transpose.
        outgoing_attention: Shape (items, attributes): the item's attention to the attribute's node.
        incoming_attention: Shape (items, attributes): that node's attention to the item.
    """

    def __init__(
        self,
        graph: Graph,
        schema: InteractionSchema,
        layout: FeatureLayout,
        sellers: dict[str, sparse.csr_array],
        is_hidden_node: np.ndarray | None,
    ) -> None:
        self.graph = graph
        self.schema = schema
        self.first_item = graph.offsets[schema.item_type]
        self.user_item_attention = schema.get_user_items(graph, "head_attention")
        self.item_users = binarize(schema.get_user_items(graph).T.tocsr())
        item_count = self.item_users.shape[0]
        item_degrees = np.diff(self.item_users.indptr)
        self.min_popular_count = max(MIN_SUPPLIER_COUNT, np.quantile(item_degrees, _POPULAR_QUANTILE))

        edges = list_item_attributes(graph)
        key_columns = ["relation", "outward", "node"]
        attributes = edges.select(key_columns).unique().sort(key_columns).with_row_index("attribute")
        attributes = attributes.with_columns(group=layout.build_relation_index())
        edges = edges.join(attributes, on=key_columns)
        self.relations = attributes["relation"].to_numpy()
        self.nodes = attributes["node"].to_numpy()
        self.groups = attributes["group"].to_numpy()
        self.is_keyword = self.relations == BOUGHT_KEYWORD

        shape = (item_count, len(attributes))
        self.outgoing_attention = _build_attention_matrix(edges, "head_attention", "tail_attention", shape)
        self.incoming_attention = _build_attention_matrix(edges, "tail_attention", "head_attention", shape)
        # An attribute's node can be an item, as a film is for its sequel. That item is given the attribute too.
        item_valued = np.flatnonzero(self.nodes < self.first_item + item_count)
        node_items = self.nodes[item_valued] - self.first_item
        self_links = sum_pair_weights(node_items, item_valued, np.ones(len(item_valued)), shape)
        self.item_attributes = binarize(self.outgoing_attention + self_links)
        self.attribute_items = self.item_attributes.T.tocsr()
        self.informativeness = self._compute_informativeness()

        value_counts = edges.group_by("relation").agg(mean_count=pl.len() / pl.col("item").n_unique())
        self.purchase_relations = set(value_counts.filter(pl.col("mean_count") > _MAX_SINGLE_VALUED_MEAN)["relation"])

        self._sellers = sellers
        self._has_enough_sellers = np.ones(len(attributes), dtype=bool)
        for relation, supplier_nodes in sellers.items():
            mask = self.relations == relation
            self._has_enough_sellers[mask] = supplier_nodes.sum(axis=0)[self.nodes[mask]] >= MIN_SUPPLIER_COUNT
        self._is_hidden = self._mark_hidden(is_hidden_node)
        self.is_public = self._has_enough_sellers & ~self._is_hidden

    def _compute_informativeness(self) -> np.ndarray:
        """Return each attribute's IDF. A longer keyword is more specific, so its IDF is weighted by its length."""
        byte_counts = self.graph.nodes["id"].gather(self.nodes).str.len_bytes().to_numpy().clip(max=_MAX_KEYWORD_BYTES)
        length_weights = np.where(self.is_keyword, byte_counts / _TYPICAL_KEYWORD_BYTES, 1)
        informativeness = compute_idf(self.item_attributes) * length_weights
        is_common = np.diff(self.attribute_items.indptr) > _MAX_DOCUMENT_FRACTION * self.item_attributes.shape[0]
        informativeness[is_common] *= _COMMON_ATTRIBUTE_WEIGHT
        return informativeness

    def _mark_hidden(self, is_hidden_node: np.ndarray | None) -> np.ndarray:
        """Return shape (attributes,): those that no query may be shown."""
        is_hidden = np.zeros(len(self.nodes), dtype=bool)
        if is_hidden_node is not None:
            is_hidden = np.isin(self.relations, list(self._sellers)) & is_hidden_node[self.nodes]
        # An industry of two suppliers would reveal each one's customers to the other.
        is_hidden |= (self.relations == BUYS_FROM_INDUSTRY) & ~self._has_enough_sellers
        if self.schema != TRADE_SCHEMA:
            is_hidden |= mark_user_entities(self.graph, self.relations, self.nodes)
        return is_hidden

    @cached_property
    def public_keyword_sellers(self) -> sparse.csr_array:
        """Shape (suppliers, attributes): 1 where the supplier sold the keyword, if every supplier may be shown it."""
        sellers = scale_columns(self._sellers[BOUGHT_KEYWORD][:, self.nodes], self.is_keyword & self.is_public)
        sellers.eliminate_zeros()
        return sellers

    def get_visibility_mask(self, is_own: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        """Return shape (queries, attributes): what each query may be shown.

        `is_own` has the same shape, and marks the queries' own attributes. `rows` are the queries' rows among the
        fitted users, or None for cold-start users.
        """
        is_visible = is_own | self._has_enough_sellers
        if rows is not None:
            for relation, supplier_nodes in self._sellers.items():
                if relation != BOUGHT_KEYWORD:
                    is_visible |= (supplier_nodes[rows].toarray()[:, self.nodes] > 0) & (self.relations == relation)
        return is_visible & ~self._is_hidden


def _build_attention_matrix(
    edges: pl.DataFrame, outward_column: str, inward_column: str, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return shape (items, attributes): `outward_column` where the item is the edge's head, else `inward_column`."""
    values = edges.select(pl.when("outward").then(outward_column).otherwise(inward_column)).to_series().to_numpy()
    return sum_pair_weights(edges["item"].to_numpy(), edges["attribute"].to_numpy(), values.clip(_MIN_ATTENTION), shape)


def find_recent_activity(feature_store: KgFeatureStore, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks over `items`: those that gained a user recently, and those with any recent interaction.

    A model saves no dates, only each item's sums of exp(-age / decay) over its users, for a fast and a slow decay. If
    every age is above `RECENT_FRACTION`, the ratio of the two sums is below its value at that age. A higher ratio
    therefore proves a recent date. An item must also be above the median, and without dates none is.
    """
    activity = feature_store.tables["activity"][items]
    smoothed_degrees = np.expm1(activity[:, LOG_DEGREE_COLUMN].astype(np.float64)) + ACTIVITY_SMOOTHING
    sums = np.exp(activity.astype(np.float64)) * smoothed_degrees[:, None] - ACTIVITY_SMOOTHING
    tolerances = _FLOAT32_TOLERANCE * smoothed_degrees
    fast_decay, slow_decay = ACTIVITY_DECAYS
    min_ratio = np.exp(RECENT_FRACTION / slow_decay - RECENT_FRACTION / fast_decay)

    def mark_recent(fast_column: int, slow_column: int) -> np.ndarray:
        is_proven = sums[:, fast_column] - tolerances > min_ratio * (sums[:, slow_column] + tolerances)
        return is_proven & (activity[:, slow_column] > feature_store.median_activity[slow_column])

    return mark_recent(*FIRST_INTERACTION_COLUMNS), mark_recent(*LAST_INTERACTION_COLUMNS)
