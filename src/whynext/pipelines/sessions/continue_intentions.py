"""Updates an intention graph: the existing annotations stay, and only new sessions that lack coverage are annotated."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl

from whynext.data.vocabulary import UNKNOWN
from whynext.inference.session_engine import SessionEngine
from whynext.intentions.dataset import SessionDataset
from whynext.intentions.erasure import erase_sessions
from whynext.io.sessionization import sessionize_events
from whynext.llm.cache import CallCache
from whynext.llm.chat.base import is_server_identity
from whynext.llm.embedder import Embedder
from whynext.llm.factory import CHAT_SCORER_NAME, DEFAULT_CHAT_MODEL
from whynext.llm.hub import PINNED_REVISIONS, prefer_recorded_revision
from whynext.pipelines.sessions.intentions import FittedIntentions, fit_intentions
from whynext.settings import SessionSettings
from whynext.utils.progress import FitLog


def continue_intentions(
    previous_engine: SessionEngine,
    dataset: SessionDataset,
    item_embeddings: np.ndarray,
    embedder: Embedder,
    settings: SessionSettings,
    fit_log: FitLog,
) -> FittedIntentions | None:
    """Return the intention graph of `dataset`, starting from that of `previous_engine`.

    If `settings.llm_sessions` is None, the same fraction of the new sessions is annotated as of the previous ones.
    """
    model_identities = previous_engine.artifact.manifest["models"]
    annotations = previous_engine.artifact.tables["descriptions"]
    annotations = annotations.with_columns(session=dataset.session_ids.encode(annotations["session"]), judged=True)
    erase_removed_sessions(previous_engine, dataset)

    session_count = settings.llm_sessions
    if session_count != 0 and is_server_identity(model_identities.get("chat") or "") and not settings.llm_url:
        fit_log.add("The fit used a server, whose address is never saved. Give --llm-url to describe new sessions.")
        session_count = 0
    elif session_count is None:
        previous_sessions = previous_engine.graph.vocabularies["session"]
        annotated_fraction = annotations.filter(origin="generated")["session"].n_unique() / len(previous_sessions)
        new_session_count = (previous_sessions.encode(dataset.session_ids.ids) == UNKNOWN).sum()
        session_count = math.ceil(annotated_fraction * new_session_count)
    changes = _get_recorded_model_names(previous_engine, settings) | {"llm_sessions": session_count}
    if is_server_identity(model_identities.get("plausibility", "")) and not settings.llm_url:
        # No other model may substitute for the server, so the scorer gets no calls.
        changes |= {"scorer": CHAT_SCORER_NAME, "link_calls": 0, "relation_calls": 0}
        fit_log.add("The fit's scorer was a server. Give --llm-url to check the edges of new items and intentions.")
    settings = settings.model_copy(update=changes)
    annotations = annotations.filter(pl.col("session") != UNKNOWN)
    return fit_intentions(
        dataset, dataset.sessions, item_embeddings, annotations, embedder, settings, fit_log, previous_engine.graph
    )


def _get_recorded_model_names(engine: SessionEngine, settings: SessionSettings) -> dict[str, Any]:
    """Return the `scorer` and `llm` settings that select the revisions of `engine`'s fit, if this machine has them."""
    identities = engine.artifact.manifest["models"]
    names = {"scorer": prefer_recorded_revision(settings.scorer, identities.get("plausibility"))}
    if not settings.llm_url:
        names["llm"] = prefer_recorded_revision(settings.llm or DEFAULT_CHAT_MODEL, identities.get("chat"))
    return names


def erase_removed_sessions(previous_engine: SessionEngine, dataset: SessionDataset) -> None:
    """Erase the cached calls about the sessions of `previous_engine` that are not in `dataset`."""
    previous_ids = previous_engine.graph.vocabularies["session"].ids
    removed_ids = previous_ids.filter(dataset.session_ids.encode(previous_ids) == UNKNOWN)
    erase_cached_sessions(previous_engine, removed_ids.to_list())


def erase_cached_sessions(engine: SessionEngine, session_ids: Collection[str]) -> None:
    """Erase what the call cache holds about some sessions of `engine`, without rebuilding the model.

    Args:
        engine: The model that still contains the sessions.
        session_ids: The sessions' ids. Ids that the model lacks are ignored.

    Raises:
        InputError: The call cache cannot be written.
    """
    cache = CallCache()
    if not len(session_ids) or not cache.path.exists():
        return
    tables = engine.artifact.load_training_tables()
    catalog = tables.get("catalogue")
    dataset = SessionDataset.from_tables(sessionize_events(tables["events"])[0], catalog, FitLog(silent=True))
    # An earlier fit of the same sessions may have used the default model.
    chat_identities = {f"{DEFAULT_CHAT_MODEL}@{PINNED_REVISIONS[DEFAULT_CHAT_MODEL]}"}
    if chat_identity := engine.artifact.manifest["models"].get("chat"):
        chat_identities.add(chat_identity)
    erase_sessions(dataset, catalog, engine.artifact.tables.get("descriptions"), session_ids, chat_identities, cache)
