"""Trains the next-item model and the reranker of the sessions job, and computes the features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from whynext.data.sequences import Sequences
from whynext.data.sessions import SessionMetadata
from whynext.data.vocabulary import UNKNOWN
from whynext.features.base import split_query_blocks
from whynext.features.session import SessionFeatureExtractor, SessionModelScoreExtractor
from whynext.features.session_schema import FEATURES, MODEL_GROUP
from whynext.features.session_store import SessionFeatureStore, build_session_tables
from whynext.graph.store import Graph
from whynext.inference.session_engine import SessionEngine, build_session_ranker
from whynext.intentions.item_graph import ItemGraph
from whynext.metrics.summary import PRIMARY_K, compute_metrics
from whynext.models.rigrec import encode_sessions
from whynext.models.training.sequential import NextItemTrainer
from whynext.persistence.tensors import module_to_arrays, restore_module
from whynext.pipelines.manifest import compute_popularity_metrics
from whynext.ranking.dataset import RankingDataset
from whynext.ranking.training import add_reference_candidate, build_prior_reranker, fit_reranker
from whynext.retrieval.ivf_index import IvfIndex
from whynext.settings import SessionSettings
from whynext.splitting import SessionSplit
from whynext.utils.formatting import format_count
from whynext.utils.memory import release_memory
from whynext.utils.progress import FitLog, create_progress_bar

# The held-out events need about as many epochs as the training events did, unless they are a small fraction of all.
_MAX_FINAL_EPOCHS = 10
_FINAL_EPOCHS_PER_HOLDOUT_FRACTION = 250

_MIN_ITEMS_FOR_INDEX = 100_000
_ITEMS_PER_PROBED_LIST = 1000
_MIN_INDEX_RECALL = 0.9
_MAX_INDEX_TUNING_QUERIES = 1000


@dataclass(frozen=True)
class TrainedSessionModel:
    """The part of a model artifact that training produces."""

    arrays: dict[str, Any]
    """By their saved keys."""
    metadata: dict[str, Any]
    """Entries for the manifest."""
    validation_metrics: list[dict[str, Any]]


@dataclass(frozen=True)
class _ValidationResult:
    """The reranker that the held-out events selected, with its metrics and those of the popularity baseline."""

    reranker_arrays: dict[str, Any]
    metrics: list[dict[str, Any]] = field(default_factory=list)
    popularity_metrics: list[dict[str, Any]] = field(default_factory=list)


def train_session_model(
    graph: Graph,
    split: SessionSplit,
    session_metadata: SessionMetadata,
    item_graph: ItemGraph,
    settings: SessionSettings,
    allows_repeats: bool,
    fit_log: FitLog,
) -> TrainedSessionModel:
    """Train the next-item model and the reranker.

    The reranker's labels are held out from the model and from the features. Afterwards, the model is trained further
    and the features are recomputed, both on all events.
    """
    text_embeddings = item_graph.text_embeddings
    item_count = len(graph.vocabularies["item"])
    train_sessions = split.train if settings.ranker else split.sessions.drop_last(split.validation_rows)
    trainer = None
    if settings.model != "none":
        trainer = NextItemTrainer(text_embeddings, item_graph.build_sources(train_sessions), settings)
        ground_truth = split.get_ground_truth(split.validation_rows, item_count)
        trainer.train_with_early_stopping(train_sessions, split.validation_rows, ground_truth, allows_repeats)
        _log_training(trainer, settings, fit_log)

    validation = _ValidationResult(build_prior_reranker(FEATURES).to_arrays() if settings.ranker else {})
    if len(split.validation_rows):
        tables = build_session_tables(graph, train_sessions, session_metadata) if settings.ranker else {}
        feature_store = _build_feature_store(
            tables, text_embeddings, train_sessions, session_metadata, allows_repeats, trainer, FitLog(silent=True)
        )
        validation = _fit_and_validate_reranker(feature_store, split, item_count, allows_repeats, settings, fit_log)
        del tables, feature_store
        release_memory()
        if trainer:
            epoch_count = _count_final_epochs(trainer, split)
            trainer.train_on_all_rows(split.sessions, item_graph.build_sources(split.sessions), epoch_count)
    arrays, metadata = _export_model(
        graph, split, session_metadata, text_embeddings, trainer, validation.reranker_arrays, allows_repeats, fit_log
    )
    return TrainedSessionModel(arrays, metadata | {"controls": validation.popularity_metrics}, validation.metrics)


def continue_session_training(
    previous_engine: SessionEngine,
    graph: Graph,
    split: SessionSplit,
    session_metadata: SessionMetadata,
    item_graph: ItemGraph,
    settings: SessionSettings,
    epoch_count: int,
    fit_log: FitLog,
) -> TrainedSessionModel:
    """Train the model of `previous_engine` for `epoch_count` more epochs. Its reranker is unchanged.

    A new item starts with a zero id embedding, so from its text alone.
    """
    previous_arrays = previous_engine.artifact.arrays
    manifest = previous_engine.artifact.manifest
    text_embeddings = item_graph.text_embeddings
    trainer = None
    if settings.model != "none":
        sources = item_graph.build_sources(split.sessions)
        previous_rows = previous_engine.graph.vocabularies["item"].encode(graph.vocabularies["item"].ids)
        trainer = NextItemTrainer(text_embeddings, sources, settings)
        source_weights = [manifest["item_graph"].get(name, settings.training.source_weight) for name in sources]
        resized_arrays = {
            "model.ids": previous_arrays["model.ids"][previous_rows] * (previous_rows != UNKNOWN)[:, None],
            "model.source_weights": np.array(source_weights, np.float32),
        }
        restore_module("model", trainer.model, previous_arrays | resized_arrays)
        trainer.train_on_all_rows(split.sessions, sources, epoch_count)
    reranker_arrays = previous_engine.ranker.reranker.to_arrays() if settings.ranker else {}
    allows_repeats = previous_engine.allows_repeats
    arrays, metadata = _export_model(
        graph, split, session_metadata, text_embeddings, trainer, reranker_arrays, allows_repeats, fit_log
    )
    return TrainedSessionModel(arrays, metadata, manifest["validation"])


def _log_training(trainer: NextItemTrainer, settings: SessionSettings, fit_log: FitLog) -> None:
    if trainer.weights:
        weights = ", ".join(f"{name} {weight:.2f}" for name, weight in trainer.weights.items())
        fit_log.add(f"Item graph weights: {weights}.")
    fit_log.add(f"Trained {settings.model} for {format_count(trainer.epochs, 'epoch')}.")


def _count_final_epochs(trainer: NextItemTrainer, split: SessionSplit) -> int:
    """Return the number of epochs on all events that follow validation."""
    holdout_fraction = (len(split.validation_rows) + len(split.labeled_rows)) / split.sessions.lengths.sum()
    return min(trainer.epochs, _MAX_FINAL_EPOCHS, math.ceil(_FINAL_EPOCHS_PER_HOLDOUT_FRACTION * holdout_fraction))


def _fit_and_validate_reranker(
    feature_store: SessionFeatureStore,
    split: SessionSplit,
    item_count: int,
    allows_repeats: bool,
    settings: SessionSettings,
    fit_log: FitLog,
) -> _ValidationResult:
    """Fit the reranker, if `settings.ranker`, and evaluate on `split.validation_rows`.

    `feature_store` must not contain the held-out events.
    """
    validation_set = RankingDataset.concatenate(
        _iterate_datasets(feature_store, split, split.validation_rows, settings)
    )
    reranker_arrays: dict[str, Any] = {}
    if settings.ranker:
        reranker_arrays = _fit_session_reranker(feature_store, split, validation_set, settings, fit_log)
    ranker = build_session_ranker(settings, reranker_arrays, list(feature_store.embedding_components))
    ranked_lists = validation_set.rank_candidates(ranker.reranker)
    ground_truth = split.get_ground_truth(split.validation_rows, item_count)
    metrics = compute_metrics(ranked_lists, ground_truth, item_count)

    session_items = feature_store.sessions.to_count_matrix(item_count)
    session_counts = np.bincount(session_items.indices, minlength=item_count)
    excluded = None if allows_repeats else session_items[split.validation_rows]
    popularity_metrics = compute_popularity_metrics(session_counts, excluded, ground_truth)
    return _ValidationResult(reranker_arrays, metrics, popularity_metrics)


def _fit_session_reranker(
    feature_store: SessionFeatureStore,
    split: SessionSplit,
    validation_set: RankingDataset,
    settings: SessionSettings,
    fit_log: FitLog,
) -> dict[str, Any]:
    """Return the arrays of a reranker that is trained on `split.labeled_rows`."""
    # Sorting by length minimizes the padding in each block.
    lengths = feature_store.sessions.lengths[split.labeled_rows]
    labeled_rows = split.labeled_rows[np.argsort(lengths, kind="stable")]
    training_set = RankingDataset.concatenate(
        dataset.select_informative() for dataset in _iterate_datasets(feature_store, split, labeled_rows, settings)
    )
    reranker, description = fit_reranker(
        FEATURES, training_set, validation_set.select_informative(), settings.ranker_training, settings.seed
    )
    fit_log.add(f"Lists are ordered by {description}.")
    return reranker.to_arrays()


def _build_feature_store(
    tables: dict[str, np.ndarray],
    text_embeddings: np.ndarray,
    sessions: Sequences,
    session_metadata: SessionMetadata,
    allows_repeats: bool,
    trainer: NextItemTrainer | None,
    fit_log: FitLog,
) -> SessionFeatureStore:
    """Combine `tables` with the model's embeddings. A large catalog gets an IVF index, if its recall is sufficient."""

    def encode_queries(item_vectors: np.ndarray, query_sessions: Sequences) -> np.ndarray:
        assert trainer
        model = trainer.model
        return encode_sessions(model.encoder, torch.from_numpy(item_vectors), query_sessions, model.settings.max_length)

    components = {}
    if trainer:
        component_names = [MODEL_GROUP, *trainer.weights]
        components = dict(zip(component_names, trainer.model.compute_embedding_components(), strict=True))
    feature_store = SessionFeatureStore(
        tables, text_embeddings, sessions, session_metadata, allows_repeats, components, encode_queries
    )
    item_count = len(text_embeddings)
    if not trainer or item_count < _MIN_ITEMS_FOR_INDEX:
        return feature_store

    stride = len(sessions) // _MAX_INDEX_TUNING_QUERIES + 1
    query_vectors = encode_queries(feature_store.vectors, sessions[::stride])
    max_nprobe = item_count // _ITEMS_PER_PROBED_LIST
    index, recall = IvfIndex.from_vectors(feature_store.vectors, query_vectors, PRIMARY_K, max_nprobe)
    is_accurate = recall >= _MIN_INDEX_RECALL
    consequence = "" if is_accurate else ", which is too little, so every item is scored"
    fit_log.add(
        f"An approximate index finds {recall:.1%} of the model's exact top {PRIMARY_K} in {index.nprobe:,} of its "
        f"{len(index.inverted_lists):,} pages{consequence}."
    )
    return replace(feature_store, index=index) if is_accurate else feature_store


def _export_model(
    graph: Graph,
    split: SessionSplit,
    session_metadata: SessionMetadata,
    text_embeddings: np.ndarray,
    trainer: NextItemTrainer | None,
    reranker_arrays: dict[str, Any],
    allows_repeats: bool,
    fit_log: FitLog,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Compute the features from all events, and return `(arrays, manifest entries)` under their saved keys."""
    sessions = split.sessions
    tables = build_session_tables(graph, sessions, session_metadata)
    feature_store = _build_feature_store(
        tables, text_embeddings, sessions, session_metadata, allows_repeats, trainer, fit_log
    )
    components = feature_store.embedding_components
    arrays: dict[str, Any] = {f"signals.{name}": table for name, table in feature_store.tables.items()}
    if reranker_arrays:
        sample_rows = split_query_blocks(np.arange(len(sessions)), len(text_embeddings))[0]
        arrays |= add_reference_candidate(
            reranker_arrays, lambda: SessionFeatureExtractor(feature_store, sessions[sample_rows], sample_rows)
        )
    if feature_store.index:
        arrays["index.pages"] = feature_store.index.inverted_lists
        arrays["index.opened"] = np.array([feature_store.index.nprobe])
    arrays |= {
        "session_times": session_metadata.times,
        "session_users": session_metadata.users,
        "session_kinds": session_metadata.event_types,
        "session_items": sessions.items,
        "session_bounds": np.stack([sessions.starts, sessions.ends]),
        "whitened_text": text_embeddings,
        "held": split.validation_rows,
        "spoiled": split.leaked_rows,
    }
    if trainer:
        arrays["vectors"] = np.stack(list(components.values()))
        arrays |= module_to_arrays("model", trainer.model)
    metadata = {"repeats": allows_repeats, "pieces": list(components), "item_graph": trainer.weights if trainer else {}}
    return arrays, metadata


def _iterate_datasets(
    feature_store: SessionFeatureStore, split: SessionSplit, session_rows: np.ndarray, settings: SessionSettings
) -> Iterator[RankingDataset]:
    """Yield the candidates, features and labels of `session_rows`, one block at a time."""
    extractor_class = SessionFeatureExtractor if settings.ranker else SessionModelScoreExtractor

    def create_extractor(block_rows: np.ndarray) -> SessionFeatureExtractor:
        return extractor_class(feature_store, feature_store.sessions[block_rows], block_rows)

    with create_progress_bar("Gathering signals", len(session_rows), "sessions") as progress_bar:
        ground_truth = split.get_ground_truth(session_rows, len(feature_store.text_embeddings))
        for dataset in RankingDataset.iterate_blocks(create_extractor, session_rows, ground_truth):
            yield dataset
            progress_bar.update(len(dataset))
