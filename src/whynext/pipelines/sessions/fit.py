"""Fits or continues a sessions model: the split, the intention graph, the item graph, the model and the reranker."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from whynext.data.sequences import Sequences
from whynext.data.tables import TrainingTables
from whynext.errors import InputError
from whynext.graph.schema import SIMILAR_TO
from whynext.graph.store import Graph
from whynext.inference.session_engine import EMBEDDER_PROBE_TEXT, SessionEngine
from whynext.intentions.builder import summarize_intention_graph
from whynext.intentions.dataset import SessionDataset
from whynext.intentions.generation import ANNOTATION_SCHEMA, find_leaked_sessions, import_intentions
from whynext.intentions.item_graph import INTENTION_SOURCES, ItemGraph, filter_similar_pairs
from whynext.intentions.linking import add_session_links
from whynext.io.readers.intentions import SessionAnnotation, read_annotations
from whynext.io.schema import validate_field_names
from whynext.io.sessionization import sessionize_events
from whynext.io.source import Source, Sources
from whynext.linalg.dense import apply_whitening, fit_whitening
from whynext.llm.cache import CallCache
from whynext.llm.embedder import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER, SentenceEmbedder, detect_foreign_language
from whynext.llm.factory import resolve_scorer_name
from whynext.llm.hub import resolve_model_name
from whynext.persistence import local
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.decisions import Decisions, apply_decisions
from whynext.pipelines.cost import FitCost
from whynext.pipelines.fit_reader import FitReader
from whynext.pipelines.ingest import read_previous_decisions, read_sessions_tables
from whynext.pipelines.manifest import build_manifest
from whynext.pipelines.sessions.continue_intentions import continue_intentions, erase_removed_sessions
from whynext.pipelines.sessions.intentions import FittedIntentions, fit_intentions
from whynext.pipelines.sessions.train import TrainedSessionModel, continue_session_training, train_session_model
from whynext.settings import SessionSettings
from whynext.splitting import split_sessions
from whynext.utils.cluster import connect_cluster
from whynext.utils.device import resolve_device
from whynext.utils.formatting import format_count
from whynext.utils.memory import release_memory
from whynext.utils.progress import FitLog

# From about this rate, an item of the session is as likely to come next as the tenth new item of a good list.
_MIN_REPEAT_RATE = 0.05
# The manifest keeps the start of one embedding, to test whether another revision gives the same vectors.
_PROBE_DIMENSIONS = 16
_PROBE_DECIMALS = 4


@dataclass(frozen=True)
class _TrainingInputs:
    """Everything that is computed before the next-item model is trained."""

    dataset: SessionDataset
    item_embeddings: np.ndarray
    """Text embeddings before whitening, of shape (items, embedding_dim). `embedding_dim` is 0 if no item has text."""
    whitening: np.ndarray
    intentions: FittedIntentions | None
    decisions: Decisions

    def build_graph(self) -> Graph:
        """Return the graph to train on: the intention graph, if any, with the group nodes and no rejected edge."""
        base_graph = Graph({"item": self.dataset.items, "session": self.dataset.session_ids})
        graph = self.dataset.add_group_nodes(self.intentions.graph if self.intentions else base_graph)
        return self.decisions.remove_rejected_edges(graph)

    def build_item_graph(self, graph: Graph, settings: SessionSettings) -> ItemGraph:
        return ItemGraph(graph, apply_whitening(self.item_embeddings, self.whitening), settings)

    def build_artifact(
        self,
        manifest: dict[str, Any],
        item_graph: ItemGraph,
        trained_model: TrainedSessionModel,
        training_tables: TrainingTables,
        fit_log: FitLog,
    ) -> ModelArtifact:
        """Return the artifact of `trained_model`. Its graph has the edges of all events, held-out ones included."""
        graph = self.build_graph()
        arrays = trained_model.arrays | {"whitening": self.whitening}
        tables = {"facets": self.dataset.facets}
        if self.intentions:
            graph = add_session_links(graph, self.intentions.predictor, self.dataset.sessions)
            # Linking can restore a rejected edge between a session and an intention.
            graph = self.decisions.remove_rejected_edges(graph)
            fit_log.add(*summarize_intention_graph(graph))
            arrays |= self.intentions.arrays
            tables |= self.intentions.tables
        for event_type, counts in self.dataset.count_by_event_type().items():
            graph.add_matrix_edges("item", "in_session", "session", counts.T.tocsr(), event_type)
        similarities = filter_similar_pairs(item_graph.title_similarities, self.item_embeddings)
        graph.add_matrix_edges("item", SIMILAR_TO, "item", similarities, "embedded", value="score")
        manifest = manifest | trained_model.metadata | {"notes": list(fit_log)}
        return ModelArtifact(manifest, graph, arrays, tables, lambda: training_tables, self.decisions)


def run_sessions_fit(
    events: Sources,
    items: Source | None = None,
    *,
    intentions: str | os.PathLike[str] | None = None,
    earlier: local.DirectoryPath | None = None,
    left_out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ModelArtifact:
    """Read the files and fit the model. `whynext.fit_sessions` documents the arguments."""
    settings = SessionSettings.resolve(config, options)
    fit_log = FitLog()
    validate_field_names(settings.columns, "sessions")
    resolve_device(settings.device)
    decisions = read_previous_decisions(earlier, fit_log)
    with connect_cluster(settings.cluster):
        reader = FitReader(settings, fit_log, left_out)
        tables = read_sessions_tables(reader, {}, events, items=items)
        reader.write_dropped_rows()
        tables, decisions = apply_decisions(tables, decisions, "sessions", fit_log)
        return _fit_tables(tables, decisions, intentions, settings, fit_log)


def _fit_tables(
    tables: TrainingTables,
    decisions: Decisions,
    annotations_path: str | os.PathLike[str] | None,
    settings: SessionSettings,
    fit_log: FitLog,
) -> ModelArtifact:
    dataset = _build_dataset(tables, fit_log)
    annotations = pl.DataFrame(schema=ANNOTATION_SCHEMA)
    if annotations_path is not None:
        imported = read_annotations(annotations_path, encoding=settings.encoding)
        annotations = import_intentions(_remove_forgotten_annotations(imported, decisions, fit_log), dataset, fit_log)
    split = split_sessions(dataset.sessions, settings.validation_share, find_leaked_sessions(annotations, dataset))
    leaked_count = np.isin(split.validation_rows, split.leaked_rows).sum()
    if leaked_count:
        fit_log.add(f"The imported intentions of {leaked_count:,} validation sessions may have seen the item held out.")
    allows_repeats = _resolve_repeats(split.train, len(dataset.items), settings.repeats, fit_log)

    item_embeddings = np.zeros((len(dataset.items), 0), dtype=np.float32)
    intentions = None
    model_identities: dict[str, Any] = {}
    if dataset.get_item_texts().count():
        embedder_name = _select_embedder(dataset.get_item_texts().drop_nulls(), settings, fit_log)
        settings = _resolve_model_names(settings, embedder_name)
        embedder = SentenceEmbedder(embedder_name, CallCache(), settings.device)
        item_embeddings = dataset.embed_items(embedder)
        intentions = fit_intentions(dataset, split.train, item_embeddings, annotations, embedder, settings, fit_log)
        probe = embedder.embed([EMBEDDER_PROBE_TEXT])[0, :_PROBE_DIMENSIONS]
        model_identities = {"embedder": embedder.identity, "probe": probe.astype(float).round(_PROBE_DECIMALS).tolist()}
        if intentions:
            model_identities |= intentions.model_identities
    elif annotations_path is not None:
        raise InputError(
            "Intentions are linked through the items' text, and no item has any. Give titles with --items."
        )
    else:
        fit_log.add("No item has a title, so there is no intention graph: the model learns from ids alone.")

    release_memory()
    inputs = _TrainingInputs(dataset, item_embeddings, fit_whitening(item_embeddings), intentions, decisions)
    graph = inputs.build_graph()
    item_graph = inputs.build_item_graph(graph, settings)
    trained_model = train_session_model(
        graph, split, dataset.session_metadata, item_graph, settings, allows_repeats, fit_log
    )
    manifest = build_manifest("sessions", settings, fit_log, trained_model.validation_metrics, models=model_identities)
    return inputs.build_artifact(manifest, item_graph, trained_model, tables, fit_log)


def continue_sessions_fit(
    previous_engine: SessionEngine,
    tables: TrainingTables,
    decisions: Decisions,
    settings: SessionSettings,
    fit_log: FitLog,
    epoch_count: int,
) -> ModelArtifact:
    """Rebuild the graph and the features from `tables`, and train the previous weights for `epoch_count` epochs.

    The manifest of the result has only the keys that changed.
    """
    dataset = _build_dataset(tables, fit_log)
    whitening = previous_engine.artifact.arrays["whitening"]
    item_embeddings = np.zeros((len(dataset.items), 0), dtype=np.float32)
    if whitening.size:
        embedder = previous_engine.create_embedder(CallCache(), settings.device)
        item_embeddings = dataset.embed_items(embedder)
    elif dataset.get_item_texts().count():
        fit_log.add("This model was fitted without titles, and cannot take them in. A new fit would use them.")

    intentions = None
    if "intention" in previous_engine.graph.vocabularies:
        intentions = continue_intentions(previous_engine, dataset, item_embeddings, embedder, settings, fit_log)
    else:
        # The cache may hold completions whose intentions were all dropped, or those of an older fit.
        erase_removed_sessions(previous_engine, dataset)
    if not intentions:
        fit_log.add("This model has no intention graph.")
        remaining_sources = tuple(source for source in settings.item_graph or () if source not in INTENTION_SOURCES)
        settings = settings.model_copy(update={"item_graph": remaining_sources or None})

    inputs = _TrainingInputs(dataset, item_embeddings, whitening, intentions, decisions)
    graph = inputs.build_graph()
    item_graph = inputs.build_item_graph(graph, settings)
    leaked_rows = find_leaked_sessions(intentions.annotations, dataset) if intentions else np.zeros(0, dtype=np.int64)
    split = split_sessions(dataset.sessions, settings.validation_share, leaked_rows)
    trained_model = continue_session_training(
        previous_engine, graph, split, dataset.session_metadata, item_graph, settings, epoch_count, fit_log
    )
    new_identities = intentions.model_identities if intentions else {}
    manifest = {
        "settings": settings.model_dump(mode="json"),
        "models": previous_engine.artifact.manifest["models"] | new_identities,
    }
    return inputs.build_artifact(manifest, item_graph, trained_model, tables, fit_log)


def _remove_forgotten_annotations(
    annotations: Sequence[SessionAnnotation], decisions: Decisions, fit_log: FitLog
) -> list[SessionAnnotation]:
    forgotten_ids = set(decisions.tombstones.find("session", (annotation.session_id for annotation in annotations)))
    remaining = [annotation for annotation in annotations if annotation.session_id not in forgotten_ids]
    if forgotten_ids:
        removed_count = len(annotations) - len(remaining)
        fit_log.add(f"Left out {format_count(removed_count, 'description')} of forgotten sessions.")
    return remaining


def _build_dataset(tables: TrainingTables, fit_log: FitLog) -> SessionDataset:
    """Group the events into sessions. Raise InputError if no session has a next item, or if memory is insufficient."""
    events, messages = sessionize_events(tables["events"])
    fit_log.add_with_title("Events", messages)
    dataset = SessionDataset.from_tables(events, tables.get("catalogue"), fit_log)
    if dataset.sessions.lengths.max() < 2:
        raise InputError(
            "Every session has just one event, so there is no next item to learn. "
            "Name the column that groups events with --column session=NAME."
        )
    item_count = len(dataset.items)
    fit_log.add(f"Found {format_count(len(dataset.sessions), 'session')} and {format_count(item_count, 'item')}.")
    cost = FitCost.estimate_sessions_fit(len(events), item_count, dataset.get_item_texts().count())
    cost.check_memory("fit on fewer weeks or items")
    return dataset


def _resolve_repeats(sessions: Sequences, item_count: int, requested: bool | None, fit_log: FitLog) -> bool:
    """Return whether a session's own items may be recommended: as `requested`, or by the repeat rate if it is None."""
    event_count = sessions.lengths.sum()
    repeat_count = event_count - sessions.to_count_matrix(item_count).nnz
    repeat_rate = repeat_count / (event_count - len(sessions))
    if requested is None:
        allows_repeats = bool(repeat_rate >= _MIN_REPEAT_RATE)
        hint = "--no-repeats changes that" if allows_repeats else "--repeats changes that"
    else:
        allows_repeats = requested
        hint = "as you asked"
    fit_log.add(
        f"{repeat_rate:.1%} of next items were already in their session. "
        f"Such items {'may be' if allows_repeats else 'are not'} recommended again ({hint})."
    )
    return allows_repeats


def _select_embedder(texts: pl.Series, settings: SessionSettings, fit_log: FitLog) -> str:
    """Return `settings.embedder`, or the default embedding model for the language of `texts`."""
    if settings.embedder:
        return settings.embedder
    language = detect_foreign_language(texts.to_list())
    if not language:
        return ENGLISH_EMBEDDER
    fit_log.add(
        f"The catalogue is not all in English (it looks like {language!r}), so a multilingual model embeds it. "
        "Intentions are written in English."
    )
    return MULTILINGUAL_EMBEDDER


def _resolve_model_names(settings: SessionSettings, embedder_name: str) -> SessionSettings:
    """Return `settings` with the names of the pretrained models in the form that is saved."""
    names = {"embedder": resolve_model_name(embedder_name), "scorer": resolve_scorer_name(settings.scorer)}
    if settings.llm and not settings.llm_url:
        names["llm"] = resolve_model_name(settings.llm)
    return settings.model_copy(update=names)
