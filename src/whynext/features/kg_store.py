"""The feature store of the prospects and graph jobs: the feature list, and tables that are computed once per fit.

In the prospects job a user is a supplier and an item is a buyer. The table keys are saved with the model:

- "chosen", shape (users, items): the binary interaction matrix.
- "barred", shape (users, items): the pairs that must not be recommended.
- "close", shape (users, items): the interactions, weighted by their count and recency.
- "activity", shape (items, 7): popularity and recency statistics. The `*_COLUMN` and `*_COLUMNS` constants index it.
- "facts.<n>", shape (items, nodes): the items' TF-IDF attribute vectors for relation n of the `FeatureLayout`.
- "own", shape (users, nodes): the users' attributes. "own_rarity", shape (nodes,), is their IDF.
- The tables of `fit_ease`, and for a dense layout those of `fit_logistic_factors`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from whynext.features.base import POPULARITY_GROUP, Feature
from whynext.features.ease import REGULARIZATION_RANKS, fit_ease
from whynext.graph.schema import InteractionSchema
from whynext.graph.store import Graph
from whynext.linalg.sparse import (
    binarize,
    compute_idf,
    normalize_rows_l1,
    normalize_rows_l2,
    scale_columns,
    sum_pair_weights,
)
from whynext.trade.pair_statistics import PairStatistics

MODEL_GROUP = "graph model"
PATTERN_GROUP = "buying pattern"
ACTIVITY_GROUP = "recent activity"
_RESERVED_GROUPS = (MODEL_GROUP, PATTERN_GROUP, ACTIVITY_GROUP, POPULARITY_GROUP)
_GROUP_BY_RELATION = {
    "bought_keyword": "keywords",
    "in_industry": "industry",
    "buys_from_industry": "its suppliers' industries",
}

OTHER_ATTRIBUTES = "other facts"
"""The name under which the smaller relations are pooled."""
_MAX_RELATIONS = 6
_MIN_DENSITY = 0.01
_MAX_DENSE_ELEMENTS = 20_000_000

ACTIVITY_DECAYS = (0.03, 0.2)
"""The fast and the slow time constant of exponential decay, as fractions of the data's time span."""
ACTIVITY_SMOOTHING = 0.5
_MIN_RECENCY_WEIGHT = 0.2
LOG_DEGREE_COLUMN = 0
"""The column of the "activity" table that holds log(1 + the item's user count)."""
FIRST_INTERACTION_COLUMNS = (2, 3)
"""The columns of the "activity" table for the fast and the slow decay of the age of each user's first interaction."""
LAST_INTERACTION_COLUMNS = (4, 5)
"""The same, for each user's last interaction."""


def get_feature_group(relation: str) -> str:
    """Return the feature group of a relation's features. It never collides with a built-in group."""
    if relation in _RESERVED_GROUPS:
        return f"{relation} (fact)"
    return _GROUP_BY_RELATION.get(relation, relation)


def list_item_attributes(graph: Graph) -> pl.DataFrame:
    """Return each edge that touches no user, once for each of its ends that is an item.

    The added columns are `item` (that end's row), `node` (the other end's key) and `outward` (the item is the head).
    """
    user_count, item_count = _count_users_and_items(graph)
    edges = graph.edges.filter(pl.col("head") >= user_count, pl.col("head") != pl.col("tail"))
    return pl.concat(
        edges.filter(pl.col(item_end) < user_count + item_count).with_columns(
            outward=pl.lit(item_end == "head"), item=pl.col(item_end) - user_count, node=node_end
        )
        for item_end, node_end in (("head", "tail"), ("tail", "head"))
    )


def _list_user_attributes(graph: Graph) -> pl.DataFrame:
    """Return the edges from a user to a node that is neither a user nor an item."""
    user_count, item_count = _count_users_and_items(graph)
    return graph.edges.filter(pl.col("head") < user_count, pl.col("tail") >= user_count + item_count)


def _count_users_and_items(graph: Graph) -> tuple[int, int]:
    """Users and items are the graph's first two node types, so they have the lowest keys."""
    users, items, *_ = graph.vocabularies.values()
    return len(users), len(items)


@dataclass(frozen=True)
class FeatureLayout:
    """Determines the feature list. Every graph that one reranker is used with must have the same layout.

    The field names are saved as manifest keys.
    """

    relations: list[str]
    """The item attribute relations, largest first. The smaller ones may be pooled as `OTHER_ATTRIBUTES`."""
    shared: dict[str, str]
    """The node type of each relation whose nodes are user attributes too."""
    dense: bool
    """Whether the interaction matrix is small and dense enough for logistic matrix factorization."""
    ease_noise_level: float = 1e-5
    """EASE scores below this are rounding error. The reranker is trained with one value, and must be used with it."""

    @classmethod
    def from_graph(cls, graph: Graph) -> FeatureLayout:
        node_types = graph.nodes["type"]
        edge_counts = list_item_attributes(graph).group_by("relation").agg(pl.len(), pl.col("node").min())
        edge_counts = edge_counts.sort("len", "relation").reverse()
        edge_counts = edge_counts.with_columns(node_type=node_types.gather(edge_counts["node"]))
        is_pooled = len(edge_counts) > _MAX_RELATIONS + 1
        largest = edge_counts.head(_MAX_RELATIONS) if is_pooled else edge_counts
        relations = largest["relation"].to_list()
        if is_pooled:
            relations.append(OTHER_ATTRIBUTES)

        user_node_types = set(node_types.gather(_list_user_attributes(graph)["tail"].unique()))
        shared = {
            relation: node_type
            for relation, node_type in largest.select("relation", "node_type").rows()
            if node_type in user_node_types
        }

        user_count, item_count = _count_users_and_items(graph)
        pair_count = graph.edges.filter(pl.col("head") < user_count, pl.col("tail") < user_count + item_count).height
        is_dense = user_count * item_count <= min(_MAX_DENSE_ELEMENTS, pair_count / _MIN_DENSITY)
        return cls(relations, shared, is_dense)

    def build_relation_index(self) -> pl.Expr:
        """Map the column `relation` to indices of `relations`. An unpooled relation that an update added gets -1."""
        indices = {name: index for index, name in enumerate(self.relations)}
        default_index = indices.get(OTHER_ATTRIBUTES, -1)
        return pl.col("relation").replace_strict(indices, default=default_index, return_dtype=pl.Int32)


class FeaturePrior(NamedTuple):
    """The group of a full-catalog feature, and its weight in the retrieval score and in the group's summary."""

    group: str
    weight: float


@dataclass(frozen=True)
class KgFeatureStore:
    """The feature tables of one graph, and the matrices that are derived from them on first use."""

    layout: FeatureLayout
    tables: dict[str, Any]
    key_ranges: dict[str, range]
    """The node keys of each node type."""
    vectors: np.ndarray | None
    """Shape (users + items, embedding_dim): the graph model's embeddings, or None without a model."""
    is_unknown_item: np.ndarray | None = None
    """Shape (items,): the items that occur only in held-out rows."""
    query_attributes: sparse.csr_array | None = None
    """Shape (users, nodes): the attributes that users have as queries, if they differ from the table "own"."""

    @property
    def relations(self) -> list[str]:
        return self.layout.relations

    @cached_property
    def full_catalog_features(self) -> dict[str, FeaturePrior]:
        """The features that are computed for every item, by name. The EASE features come first."""
        priors = {f"EASE {rank}": FeaturePrior(PATTERN_GROUP, 0.5) for rank in REGULARIZATION_RANKS}
        priors["EASE by closeness"] = FeaturePrior(PATTERN_GROUP, 0.3)
        priors["neighbours"] = FeaturePrior(PATTERN_GROUP, 1.0)
        priors["random walk"] = FeaturePrior(PATTERN_GROUP, 0.7)
        for relation in self.relations:
            group = get_feature_group(relation)
            priors[f"{relation} like those chosen"] = FeaturePrior(group, 1.5 / len(self.relations) ** 0.5)
            if relation in self.layout.shared:
                priors[f"{relation} like its own"] = FeaturePrior(group, 0.7)
        # Of the relations that share a node type, the first in alphabetical order determines the group.
        relation_by_node_type = {
            node_type: relation for relation, node_type in sorted(self.layout.shared.items(), reverse=True)
        }
        for node_type, relation in relation_by_node_type.items():
            group = get_feature_group(relation)
            priors[f"neighbours by {node_type}"] = FeaturePrior(group, 1.2)
            priors[f"walk from neighbours by {node_type}"] = FeaturePrior(group, 0.5)
        return priors

    @cached_property
    def group_prior_weights(self) -> dict[str, np.ndarray]:
        """For each group, the prior weights of the full-catalog features, with 0 for those of other groups."""
        groups = np.array([prior.group for prior in self.full_catalog_features.values()])
        weights = np.array([prior.weight for prior in self.full_catalog_features.values()])
        return {group: (weights * (groups == group)).astype(np.float32) for group in dict.fromkeys(groups.tolist())}

    @cached_property
    def features(self) -> list[Feature]:
        """The reranker's inputs, in the column order of `KgFeatureExtractor.extract_features`."""
        full_catalog = self.full_catalog_features.items()
        return [
            *(Feature(name, prior.group, is_standalone=True) for name, prior in full_catalog),
            *(Feature(f"{name}, unscaled", prior.group) for name, prior in full_catalog),
            # These are logarithms, so the prior models a probability as popularity times each group's evidence.
            *(Feature(f"all of {group}", group, 0.7) for group in self.group_prior_weights),
            Feature("popularity, for a user with few partners", POPULARITY_GROUP, 1.0),
            # The columns of the "activity" table.
            Feature(POPULARITY_GROUP, POPULARITY_GROUP, is_standalone=True),
            Feature("lines a partner", POPULARITY_GROUP),
            Feature("won of late", ACTIVITY_GROUP),
            Feature("won recently", ACTIVITY_GROUP),
            Feature("seen of late", ACTIVITY_GROUP),
            Feature("seen recently", ACTIVITY_GROUP),
            Feature("size of its partners", PATTERN_GROUP),
            # The scores of the two models.
            Feature("log odds", PATTERN_GROUP, is_standalone=True),
            Feature("the graph model", MODEL_GROUP, is_standalone=True),
            # The query features.
            *(Feature(name, None) for name in ("partners", "has no partner", "partners' size", "own facts")),
        ]

    @property
    def item_log_degrees(self) -> np.ndarray:
        """Shape (items,): log(1 + user count), the popularity feature."""
        return self.tables["activity"][:, LOG_DEGREE_COLUMN]

    @cached_property
    def median_activity(self) -> np.ndarray:
        """The median of each column of the "activity" table."""
        return np.median(self.tables["activity"], axis=0)

    @cached_property
    def item_idf(self) -> np.ndarray:
        """Shape (items,): the square root of the IDF, so that a dot product of two users applies the IDF once."""
        return np.sqrt(compute_idf(self.tables["chosen"]))

    @cached_property
    def users_by_item(self) -> sparse.csr_array:
        """Shape (items, users): each column is a user's L2-normalized, IDF-weighted interaction vector."""
        return normalize_rows_l2(scale_columns(self.tables["chosen"], self.item_idf)).T.tocsr()

    @cached_property
    def item_to_user_probabilities(self) -> sparse.csr_array:
        """Shape (items, users): the transition matrix of a random walk."""
        return normalize_rows_l1(self.tables["chosen"].T.tocsr())

    @cached_property
    def user_to_item_probabilities(self) -> sparse.csr_array:
        """Shape (users, items): the transition matrix of a random walk."""
        return normalize_rows_l1(self.tables["chosen"])

    @cached_property
    def item_attribute_matrices(self) -> list[tuple[sparse.csr_array, sparse.csr_array]]:
        """For each relation, its matrix of shape (items, nodes) and the transpose."""
        matrices = [self.tables[f"facts.{index}"] for index in range(len(self.relations))]
        return [(matrix, matrix.T.tocsr()) for matrix in matrices]

    @cached_property
    def users_by_node(self) -> dict[str, sparse.csr_array]:
        """For each shared node type, shape (nodes, users): each column is a user's profile."""
        return {
            node_type: self.build_profiles(self.tables["own"], node_type).T.tocsr()
            for node_type in sorted(set(self.layout.shared.values()))
        }

    def build_profiles(self, user_attributes: sparse.csr_array, node_type: str) -> sparse.csr_array:
        """Return shape (users, nodes): L2-normalized, IDF-weighted rows of the attributes of `node_type`."""
        keys = self.key_ranges[node_type]
        profiles = scale_columns(user_attributes, self.tables["own_rarity"])
        profiles.data *= (profiles.indices >= keys.start) & (profiles.indices < keys.stop)
        return normalize_rows_l2(profiles)


def build_kg_tables(
    graph: Graph, pair_statistics: PairStatistics, schema: InteractionSchema, layout: FeatureLayout
) -> dict[str, Any]:
    """Compute the feature tables that the module docstring lists, except for the logistic factors."""
    user_count, item_count = pair_statistics.shape
    interaction_counts = pair_statistics.interaction_counts
    user_items = binarize(pair_statistics.to_matrix(interaction_counts))
    attribute_edges = list_item_attributes(graph).with_columns(group=layout.build_relation_index())

    last_day = pair_statistics.last_days.max()
    time_span = max(last_day - pair_statistics.first_days.min(), 1)
    first_ages = (last_day - pair_statistics.first_days) / time_span
    last_ages = (last_day - pair_statistics.last_days) / time_span
    _, slow_decay = ACTIVITY_DECAYS
    tables = {
        "chosen": user_items,
        "barred": schema.get_exclusion_matrix(graph),
        "close": pair_statistics.to_matrix(
            np.log1p(interaction_counts) * (_MIN_RECENCY_WEIGHT + np.exp(-last_ages / slow_decay))
        ),
        "activity": _compute_item_activity(pair_statistics, first_ages, last_ages),
        **fit_ease(user_items),
    }

    for index in range(len(layout.relations)):
        item_attributes = _build_attribute_matrix(
            attribute_edges.filter(group=index), "item", "node", (item_count, graph.node_count)
        )
        tables[f"facts.{index}"] = normalize_rows_l2(scale_columns(item_attributes, compute_idf(item_attributes)))
    user_attributes = _build_attribute_matrix(
        _list_user_attributes(graph), "head", "tail", (user_count, graph.node_count)
    )
    return tables | {"own": user_attributes, "own_rarity": compute_idf(user_attributes).astype(np.float32)}


def _build_attribute_matrix(
    edges: pl.DataFrame, row_column: str, node_column: str, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return the sublinear term frequencies of `edges`, 1 + log(support)."""
    weights = 1 + np.log(edges["support"].to_numpy())
    return sum_pair_weights(edges[row_column].to_numpy(), edges[node_column].to_numpy(), weights, shape)


def _compute_item_activity(
    pair_statistics: PairStatistics, first_ages: np.ndarray, last_ages: np.ndarray
) -> np.ndarray:
    """Return the "activity" table. The ages have shape (pairs,), and are fractions of the data's time span.

    Its columns are the item's log degree; the log means, over its users, of the interaction count and of the four
    decayed ages; and the mean centered log degree of its users. Without dates, the decayed ages do not vary.
    """
    users = pair_statistics.users
    items = pair_statistics.items
    item_count = pair_statistics.shape[1]
    degrees = np.bincount(items, np.ones(len(items)), item_count)
    pair_values = [
        pair_statistics.interaction_counts,
        *(np.exp(-ages / decay) for ages in (first_ages, last_ages) for decay in ACTIVITY_DECAYS),
    ]
    sums = np.column_stack([np.bincount(items, values, item_count) for values in pair_values])
    log_means = np.log((sums + ACTIVITY_SMOOTHING) / (degrees[:, None] + ACTIVITY_SMOOTHING))
    user_log_degrees = np.log1p(np.bincount(users))[users]
    mean_user_log_degrees = np.bincount(items, user_log_degrees - user_log_degrees.mean(), item_count) / (degrees + 1)
    return np.column_stack([np.log1p(degrees), log_means, mean_user_log_degrees]).astype(np.float32)
