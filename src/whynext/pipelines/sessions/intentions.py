"""Runs the stages of a sessions fit that need language models: annotation, filtering, linking and relations."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import polars as pl

from whynext.data.sequences import Sequences
from whynext.data.vocabulary import UNKNOWN
from whynext.graph.store import Graph
from whynext.intentions.builder import build_intention_graph
from whynext.intentions.concepts import Concepts, filter_concepts
from whynext.intentions.dataset import SessionDataset
from whynext.intentions.filtering import FilteredIntentions, IntentionFilter
from whynext.intentions.generation import ANNOTATION_SCHEMA, complete_concepts, generate_intentions
from whynext.linalg.sparse import binarize, count_pairs
from whynext.llm.cache import CallCache
from whynext.llm.embedder import Embedder
from whynext.llm.factory import create_chat_model, create_plausibility_model
from whynext.models.intention_predictor import IntentionPredictor
from whynext.models.text_matcher import fit_matcher
from whynext.persistence.tensors import module_to_arrays
from whynext.settings import SessionSettings
from whynext.utils.device import resolve_device
from whynext.utils.formatting import format_count
from whynext.utils.progress import FitLog

_DEFAULT_ANNOTATED_SESSION_COUNT = 200


@dataclass(frozen=True)
class FittedIntentions:
    """The intention graph, with the arrays and tables that are saved for it."""

    graph: Graph
    predictor: IntentionPredictor
    arrays: dict[str, np.ndarray]
    tables: dict[str, pl.DataFrame]
    model_identities: dict[str, str]
    """The language models that were used, for the manifest's `models` entry."""
    annotations: pl.DataFrame
    """The accepted and the dropped annotations. `session` is a row index."""


def fit_intentions(
    dataset: SessionDataset,
    sessions: Sequences,
    item_embeddings: np.ndarray,
    annotations: pl.DataFrame,
    embedder: Embedder,
    settings: SessionSettings,
    fit_log: FitLog,
    previous_graph: Graph | None = None,
) -> FittedIntentions | None:
    """Build the intention graph, or return None if there is no annotation or none passes the filter.

    Args:
        dataset: The items and all sessions.
        sessions: The sessions without their held-out events.
        item_embeddings: Text embeddings of shape (items, embedding_dim), before whitening.
        annotations: The imported intentions, or those of `previous_graph`.
        embedder: The model that computed `item_embeddings`.
        settings: `llm_sessions` is the number of further sessions to annotate.
        fit_log: Receives the messages of each stage.
        previous_graph: The graph of the model being updated. Only sessions that it lacks are annotated.
    """
    provided_count = len(annotations)
    session_count = settings.llm_sessions
    if session_count is None:
        session_count = 0 if provided_count or settings.model == "none" else _DEFAULT_ANNOTATED_SESSION_COUNT
    if not session_count and annotations.is_empty():
        fit_log.add(
            "No session was described, so there is no intention graph. "
            "To have one, fit with neither --model none nor --llm-sessions 0."
        )
        return None
    cache = CallCache()
    device = resolve_device(settings.device)
    chat = create_chat_model(
        settings.llm, settings.llm_url, concurrency=settings.llm_concurrency, timeout=settings.llm_timeout
    )
    scorer = create_plausibility_model(settings.scorer, chat, cache, settings.device)
    intention_filter = IntentionFilter(dataset, sessions, item_embeddings, embedder, drop=settings.drop_intentions)
    new_session_rows = None
    if previous_graph is not None:
        previous_sessions = previous_graph.vocabularies["session"]
        new_session_rows = np.flatnonzero(previous_sessions.encode(dataset.session_ids.ids) == UNKNOWN)

    # The chat model is released after each use, so that it and the scorer are seldom in memory together.
    if session_count:
        with closing(chat):
            annotations = generate_intentions(
                dataset,
                sessions,
                item_embeddings,
                annotations,
                count=session_count,
                cleaner=intention_filter,
                chat=chat,
                cache=cache,
                notes=fit_log,
                among=new_session_rows,
            )
    with closing(chat):
        filtered = intention_filter.filter_annotations(annotations, scorer) if len(annotations) else None
        if filtered is None:
            fit_log.add(
                "No intention fits its session's products, so there is no intention graph. Try a stronger --llm or "
                "another --embedder, or keep every intention with drop_intentions = false in --config."
            )
            return None
        accepted = filtered.accepted_annotations
        if not previous_graph:
            accepted = complete_concepts(accepted, dataset, chat, cache, fit_log)
    concepts = filter_concepts(
        accepted, filtered.embeddings, embedder, intention_filter.is_vague, drop=settings.drop_intentions
    )
    dropped_phrases = _report_dropped_phrases(dataset, filtered, concepts, fit_log)
    with closing(chat):
        result = build_intention_graph(
            dataset, sessions, item_embeddings, filtered, concepts, scorer, settings, previous_graph
        )

    intention_embeddings = filtered.embeddings
    intention_annotations = count_pairs(
        accepted["row"].to_numpy(), np.arange(len(accepted)), (len(intention_embeddings), len(accepted))
    )
    intention_items = binarize(intention_annotations @ intention_filter.count_annotation_items(accepted))
    intention_concepts = binarize(result.graph.to_matrix("intention", "has_concept", "concept"))
    arrays = {
        "item_text": item_embeddings,
        "intention_text": intention_embeddings,
        "concept_text": concepts.embeddings,
        "written_for": np.stack(intention_items.nonzero()),
    }
    arrays |= module_to_arrays("predictor", result.predictor)
    arrays |= module_to_arrays(
        "concepts", fit_matcher(intention_embeddings, concepts.embeddings, intention_concepts, device, prior=True)
    )
    arrays |= module_to_arrays(
        "products", fit_matcher(intention_embeddings, item_embeddings, intention_items, device, prior=False)
    )

    dropped_annotations = filtered.annotations.drop_nulls("dropped")
    all_annotations = pl.concat([accepted, dropped_annotations]).select(*ANNOTATION_SCHEMA, "dropped")
    tables = {"descriptions": _decode_session_ids(dataset, all_annotations), "dropped": dropped_phrases}
    model_identities = {}
    if previous_graph is None:
        model_identities["plausibility"] = scorer.identity
    if len(annotations) > provided_count:
        model_identities["chat"] = chat.identity
    return FittedIntentions(result.graph, result.predictor, arrays, tables, model_identities, all_annotations)


def _decode_session_ids(dataset: SessionDataset, table: pl.DataFrame) -> pl.DataFrame:
    """Replace the row indices in the column `session` with session ids."""
    return table.with_columns(session=dataset.session_ids.ids.gather(table["session"]))


def _report_dropped_phrases(
    dataset: SessionDataset, filtered: FilteredIntentions, concepts: Concepts, fit_log: FitLog
) -> pl.DataFrame:
    """Log the counts of dropped and merged phrases, and return the dropped ones as `type, wording, cause, session`."""
    dropped_intentions = filtered.annotations.select("session", wording="intention", cause="dropped")
    phrases_by_node_type = {
        "intention": (dropped_intentions.drop_nulls("cause"), filtered.intentions),
        "concept": (concepts.dropped, concepts.merged),
    }
    tables = []
    for node_type, (dropped, merged) in phrases_by_node_type.items():
        reason_counts = dropped["cause"].value_counts().sort("cause").rows()
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in reason_counts)
        details = f" ({reasons})" if reasons else ""
        fit_log.add(
            f"Of {len(dropped) + len(merged.rows):,} {node_type}s written, dropped {len(dropped):,}{details}. "
            f"The rest have {format_count(len(merged.aliases) + len(merged.nodes), 'distinct wording')}, "
            f"merged into {len(merged.nodes):,}."
        )
        tables.append(dropped.select(pl.lit(node_type).alias("type"), "wording", "cause", "session"))
    return _decode_session_ids(dataset, pl.concat(tables))
