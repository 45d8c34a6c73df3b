"""Builds the feature store of a knowledge graph. It is a separate module because it imports PyTorch."""

from whynext.features.kg_store import FeatureLayout, KgFeatureStore, build_kg_tables
from whynext.graph.schema import InteractionSchema
from whynext.graph.store import Graph
from whynext.models.logistic_mf import fit_logistic_factors
from whynext.trade.pair_statistics import PairStatistics


def build_kg_feature_store(
    graph: Graph, pair_statistics: PairStatistics, schema: InteractionSchema, layout: FeatureLayout
) -> KgFeatureStore:
    """Return a feature store that has no model embeddings yet."""
    tables = build_kg_tables(graph, pair_statistics, schema, layout)
    if layout.dense:
        tables |= fit_logistic_factors(tables["chosen"])
    return KgFeatureStore(layout, tables, graph.key_ranges, None)
