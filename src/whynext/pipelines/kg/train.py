"""Builds the graph and the features of a `KgDataset`, and trains KGAT and the reranker on them."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from whynext.features.base import Feature, split_query_blocks
from whynext.features.kg import KgFeatureExtractor, KgModelScoreExtractor
from whynext.features.kg_fit import build_kg_feature_store
from whynext.features.kg_store import FeatureLayout
from whynext.graph.schema import BOUGHT_KEYWORD, InteractionSchema
from whynext.graph.store import Graph
from whynext.inference.kg_engine import KgEngine, build_kg_ranker
from whynext.inference.kg_jobs import SCHEMA_BY_JOB
from whynext.linalg.sparse import binarize
from whynext.metrics.ranking import MAX_K, compute_early_stopping_score, compute_mean_metrics
from whynext.metrics.summary import PRIMARY_K, compute_metrics
from whynext.models.training.kg import compute_uniform_attention, train_kg_model
from whynext.models.warm_start import WarmStartState
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.tensors import select_by_prefix
from whynext.pipelines.kg.dataset import KgDataset
from whynext.pipelines.manifest import build_manifest, compute_popularity_metrics
from whynext.ranking.dataset import RankingDataset
from whynext.ranking.kg_folds import FoldBuilder, FoldDataset, RankingFold
from whynext.ranking.reranker import Reranker
from whynext.ranking.training import add_reference_candidate, build_prior_reranker, fit_reranker
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.settings import KgSettings
from whynext.splitting import MAX_QUERY_COUNT, split_pairs
from whynext.trade.confidentiality import find_identifying_nodes
from whynext.trade.facets import build_item_facets
from whynext.trade.invoice_graph import TradeGraphBuilder
from whynext.trade.pair_statistics import PairStatistics
from whynext.utils.progress import FitLog

_MIN_REPORTED_QUERY_COUNT = 10
# Without a model, validation scores about this many pairs, unless that leaves too few queries.
_QUICK_FIT_SCORE_BUDGET = 8_000_000
_QUICK_FIT_MIN_QUERY_COUNT = 500


@dataclass
class _ModelSelection:
    """What is selected and measured on the validation pairs.

    The defaults apply to data that is too small for a holdout, which is also too small for long training.
    """

    epochs_by_stage: dict[str, int] = field(default_factory=lambda: {"BPR": 0, "KGAT": 1})
    layout: FeatureLayout | None = None
    reranker_arrays: dict[str, np.ndarray] = field(default_factory=dict)
    validation_metrics: list[dict[str, Any]] = field(default_factory=list)
    popularity_metrics: list[dict[str, Any]] = field(default_factory=list)


def train_kg_engine(dataset: KgDataset, settings: KgSettings, fit_log: FitLog) -> KgEngine:
    """Select the epoch counts and the reranker on held-out pairs, then retrain and recompute features on all pairs."""
    interactions = dataset.interactions
    holdout = split_pairs(
        binarize(interactions.count_pairs()),
        settings.validation_share,
        np.random.default_rng(settings.seed),
        interactions.in_company_table,
        _compute_max_query_count(dataset, settings),
    )
    selection = _select_model(dataset, holdout, settings, fit_log) if holdout.nnz else _ModelSelection()
    artifact = _train_final_model(dataset, settings, selection, None)
    manifest = build_manifest(
        dataset.job, settings, fit_log, selection.validation_metrics, controls=selection.popularity_metrics
    )
    return KgEngine(replace(artifact, manifest=manifest | artifact.manifest))


def continue_kg_training(
    previous_engine: KgEngine, dataset: KgDataset, settings: KgSettings, epoch_count: int
) -> ModelArtifact:
    """Train the previous weights for `epoch_count` more epochs and recompute the features. The reranker is kept."""
    selection = _ModelSelection(
        epochs_by_stage=dict.fromkeys(["BPR", "KGAT"], epoch_count),
        layout=previous_engine.feature_store.layout,
        reranker_arrays=previous_engine.ranker.reranker.to_arrays(),
    )
    warm_start = WarmStartState(previous_engine.graph, select_by_prefix("model", previous_engine.artifact.arrays))
    return _train_final_model(dataset, settings, selection, warm_start)


def _compute_max_query_count(dataset: KgDataset, settings: KgSettings) -> int:
    """Return the limit on validation queries. A fit without a model uses fewer if there are many items to score."""
    if settings.model != "none":
        return MAX_QUERY_COUNT
    query_count = _QUICK_FIT_SCORE_BUDGET // len(dataset.interactions.items)
    return int(np.clip(query_count, _QUICK_FIT_MIN_QUERY_COUNT, MAX_QUERY_COUNT))


def _train_final_model(
    dataset: KgDataset, settings: KgSettings, selection: _ModelSelection, warm_start: WarmStartState | None
) -> ModelArtifact:
    """Build the graph, the features and the embeddings from all pairs. The manifest has only layout and settings."""
    schema = SCHEMA_BY_JOB[dataset.job]
    builder = dataset.create_graph_builder(dataset.interactions, settings)
    pair_statistics = PairStatistics.from_interactions(dataset.interactions, builder.columns)
    graph = builder.build_graph(pair_statistics)
    layout = selection.layout or FeatureLayout.from_graph(graph)
    feature_store = build_kg_feature_store(graph, pair_statistics, schema, layout)
    arrays = {f"signals.{name}": table for name, table in feature_store.tables.items()}
    arrays["listed"] = dataset.interactions.in_company_table
    if settings.ranker:
        user_count, item_count = pair_statistics.shape
        sample_rows = split_query_blocks(np.arange(user_count), item_count)[0]
        arrays |= add_reference_candidate(
            selection.reranker_arrays or build_prior_reranker(feature_store.features).to_arrays(),
            lambda: KgFeatureExtractor.from_rows(feature_store, sample_rows),
        )

    attention = compute_uniform_attention(graph)
    if settings.model != "none":
        trained_model = train_kg_model(
            graph, feature_store.tables["chosen"], settings, epochs=selection.epochs_by_stage, earlier=warm_start
        )
        arrays |= {f"model.{name}": weight for name, weight in trained_model.weights.items()}
        arrays["vectors"] = trained_model.vectors
        attention = trained_model.attention
    graph = Graph(
        graph.vocabularies, graph.edges.with_columns(head_attention=attention[0], tail_attention=attention[1])
    )

    tables = {"facets": build_item_facets(graph, schema, dataset.side_tables.get("listed_columns"))}
    if isinstance(builder, TradeGraphBuilder):
        _add_merged_ids_as_aliases(graph, schema, dataset.side_tables["merges"])
        arrays |= _build_confidentiality_arrays(builder, pair_statistics, graph)
        tables["spellings"] = dataset.side_tables["spellings"]
        if builder.words is not None:
            tables["words"] = builder.words
    manifest = {"layout": asdict(feature_store.layout), "settings": settings.model_dump(mode="json")}
    return ModelArtifact(manifest, graph, arrays, tables, lambda: dataset.training_tables)


def _add_merged_ids_as_aliases(graph: Graph, schema: InteractionSchema, merges: pl.DataFrame) -> None:
    for node_type in (schema.user_type, schema.item_type):
        canonical_rows = graph.vocabularies[node_type].encode(merges["same_as"])
        aliases = pl.DataFrame({"row": canonical_rows, "alias": merges["id"], "support": 1})
        graph.add_aliases(node_type, aliases.filter(pl.col("row") >= 0))


def _build_confidentiality_arrays(
    builder: TradeGraphBuilder, pair_statistics: PairStatistics, graph: Graph
) -> dict[str, Any]:
    """Return the suppliers behind each attribute, and the nodes that would identify a company, by their saved keys."""
    supplier_attributes = builder.count_supplier_attributes(pair_statistics, graph)
    if BOUGHT_KEYWORD in supplier_attributes:
        keyword_supplier_counts = supplier_attributes[BOUGHT_KEYWORD].sum(axis=0)
    else:
        keyword_supplier_counts = np.zeros(graph.node_count)
    arrays: dict[str, Any] = {f"sellers.{relation}": matrix for relation, matrix in supplier_attributes.items()}
    arrays["hidden"] = find_identifying_nodes(graph, keyword_supplier_counts)
    return arrays


def _select_model(
    dataset: KgDataset, holdout: sparse.csr_array, settings: KgSettings, fit_log: FitLog
) -> _ModelSelection:
    """Train without the pairs in `holdout`, of shape (users, items), and validate on them."""
    user_count, item_count = holdout.shape
    schema = SCHEMA_BY_JOB[dataset.job]
    interactions = dataset.interactions.drop_pairs(holdout)
    builder = dataset.create_graph_builder(interactions, settings)
    pair_statistics = PairStatistics.from_interactions(interactions, builder.columns)
    graph = builder.build_graph(pair_statistics)
    feature_store = build_kg_feature_store(graph, pair_statistics, schema, FeatureLayout.from_graph(graph))
    max_query_count = _compute_max_query_count(dataset, settings)
    fold = RankingFold.from_ground_truth(feature_store, holdout, interactions.in_company_table, max_query_count)
    ground_truth = fold.ground_truth[fold.query_rows]
    excluded = feature_store.tables["barred"][fold.query_rows]
    selection = _ModelSelection(layout=feature_store.layout)
    popularity = feature_store.item_log_degrees
    selection.popularity_metrics = compute_popularity_metrics(popularity, excluded, ground_truth)

    def compute_validation_score(vectors: np.ndarray) -> float:
        """`vectors` has the rows of the users, followed by those of the items."""
        ranked_lists = rank_by_dot_product(vectors[fold.query_rows], vectors[user_count:], MAX_K, excluded)
        return compute_early_stopping_score(ranked_lists, ground_truth)

    if settings.model != "none":
        trained_model = train_kg_model(
            graph, feature_store.tables["chosen"], settings, validate=compute_validation_score
        )
        selection.epochs_by_stage = trained_model.epochs
        fold = replace(fold, feature_store=replace(fold.feature_store, vectors=trained_model.vectors))
        epoch_counts = ", ".join(f"{stage} {count}" for stage, count in trained_model.epochs.items())
        fit_log.add(f"Epochs chosen on {holdout.nnz:,} validation pairs: {epoch_counts}.")
    if settings.ranker:
        training_set, validation_sets = FoldBuilder(
            builder, pair_statistics, feature_store, schema, max_query_count
        ).build_datasets(fold, np.random.default_rng(settings.seed))
        reranker = _fit_kg_reranker(feature_store.features, training_set, validation_sets, settings, fit_log)
        selection.reranker_arrays = reranker.to_arrays()
    else:
        validation_sets = [fold.build_dataset(KgModelScoreExtractor)]
    ranker = build_kg_ranker(settings, selection.reranker_arrays, feature_store)
    ranked_lists = validation_sets[0].dataset.rank_candidates(ranker.reranker)
    selection.validation_metrics = compute_metrics(ranked_lists, ground_truth, item_count)
    return selection


def _fit_kg_reranker(
    features: list[Feature],
    training_set: RankingDataset,
    validation_sets: list[FoldDataset],
    settings: KgSettings,
    fit_log: FitLog,
) -> Reranker:
    """Fit the reranker, and log its metrics on the temporal holdout, which follows the first of `validation_sets`."""
    validation_set = RankingDataset.concatenate(fold.dataset.select_informative() for fold in validation_sets)
    reranker, description = fit_reranker(
        features, training_set, validation_set, settings.ranker_training, settings.seed
    )
    fit_log.add(f"Lists are ordered by {description}.")
    for temporal_fold in validation_sets[1:]:
        query_count = len(temporal_fold.dataset)
        if query_count < _MIN_REPORTED_QUERY_COUNT:
            continue
        ranked_lists = temporal_fold.dataset.rank_candidates(reranker)
        metrics = compute_mean_metrics(ranked_lists, temporal_fold.ground_truth, PRIMARY_K)
        fit_log.add(
            f"On the latest new customers of {query_count:,} suppliers, from the lines before them: "
            f"Recall@{PRIMARY_K} {metrics['recall']:.3f}, NDCG@{PRIMARY_K} {metrics['ndcg']:.3f}."
        )
    return reranker
