"""Collects the intentions of sessions and their concepts, from an imported file and from the chat model."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from whynext.data.sequences import Sequences
from whynext.data.vocabulary import UNKNOWN
from whynext.errors import InputError
from whynext.intentions.annotation import annotate_sessions, create_annotation_progress_bar, generate_concepts
from whynext.intentions.dataset import SessionDataset
from whynext.intentions.erasure import link_requests
from whynext.intentions.filtering import IntentionFilter
from whynext.intentions.parsing import Intention
from whynext.intentions.prompts import MAX_PROMPT_PRODUCTS, format_basket_request, format_product_line
from whynext.intentions.sampling import select_least_covered_sessions, select_prompt_items
from whynext.io.readers.intentions import SessionAnnotation
from whynext.linalg.dense import find_nonzero_rows
from whynext.linalg.sparse import binarize
from whynext.llm.cache import CallCache
from whynext.llm.chat.base import ChatModel, sanitize_prompt_text
from whynext.llm.chat.completion import CompletionResults
from whynext.utils.progress import FitLog

_FIRST_ROUND_SIZE = 64
ANNOTATION_SCHEMA = pl.Schema(
    {
        "session": pl.Int64(),
        "item_ids": pl.List(pl.String),
        "intention": pl.String(),
        "concepts": pl.List(pl.String),
        "origin": pl.String(),
    }
)
"""One row per intention of each annotated session. `item_ids` are the items that the annotation is based on."""


def import_intentions(
    annotations: Sequence[SessionAnnotation], dataset: SessionDataset, fit_log: FitLog
) -> pl.DataFrame:
    """Convert `annotations` to `ANNOTATION_SCHEMA`, skipping the sessions that `dataset` lacks.

    Raises:
        InputError: No intention belongs to a session of `dataset`.
    """
    session_indices = dataset.session_ids.find(annotation.session_id for annotation in annotations)
    unknown_ids = []
    rows = []
    for annotation, session_index in zip(annotations, session_indices, strict=True):
        if session_index == UNKNOWN:
            unknown_ids.append(annotation.session_id)
            continue
        for intention in annotation.intentions:
            rows.append((int(session_index), annotation.item_ids, intention.text, intention.concepts, "imported"))
    if not rows:
        raise InputError(
            "The intentions file has no intention for any session of the events. "
            f"Its session_id values must be the events' own, such as {dataset.session_ids.ids[0]!r}."
        )
    session_count = len({row[0] for row in rows})
    fit_log.add(f"Imported {len(rows):,} intentions of {session_count:,} sessions.")
    if unknown_ids:
        fit_log.add(
            f"Left out {len(unknown_ids):,} descriptions of sessions that the events lack, such as {unknown_ids[0]!r}."
        )
    return pl.DataFrame(rows, schema=ANNOTATION_SCHEMA, orient="row")


def find_leaked_sessions(annotations: pl.DataFrame, dataset: SessionDataset) -> np.ndarray:
    """Return the sessions whose annotation may leak their last item: `item_ids` contains it or is null."""
    last_positions = dataset.sessions.ends[annotations["session"].to_numpy()] - 1
    last_item_ids = dataset.items.ids.gather(dataset.sessions.items[last_positions])
    may_leak = pl.col("item_ids").list.contains(last_item_ids).fill_null(True)
    return annotations.filter(may_leak)["session"].to_numpy()


def generate_intentions(
    dataset: SessionDataset,
    sessions: Sequences,
    item_embeddings: np.ndarray,
    annotations: pl.DataFrame,
    *,
    count: int | Literal["all"],
    cleaner: IntentionFilter,
    chat: ChatModel,
    cache: CallCache,
    notes: FitLog,
    among: np.ndarray | None = None,
) -> pl.DataFrame:
    """Return `annotations` extended by the generated intentions of up to `count` more sessions.

    Each round selects from the sessions whose items are least covered by the intentions that `cleaner` accepts so far.
    No round depends on `count`, so a larger `count` starts with the cached requests of a smaller one.

    If `among` is provided, only those of its session indices that no intention covers are annotated.

    Raises:
        InputError: `annotations` is empty and the first round yields no intention.
    """
    item_count = len(item_embeddings)
    session_items = binarize(sessions.to_count_matrix(item_count).multiply(find_nonzero_rows(item_embeddings)).tocsr())
    pending = np.setdiff1d(np.flatnonzero(np.diff(session_items.indptr)), annotations["session"].to_numpy())
    if among is not None:
        pending = np.intersect1d(pending, among)
    target_count = len(pending) if count == "all" else min(count, len(pending))
    completions: CompletionResults[list[Intention]] = CompletionResults()
    with create_annotation_progress_bar(target_count) as progress_bar:
        while len(completions.values) < target_count:
            completed_count = len(completions.values)
            is_covered = _find_covered_items(annotations, cleaner, item_count)
            if among is not None:
                pending = pending[session_items[pending] @ is_covered == 0]
                if not len(pending):
                    break
            round_size = max(completed_count, _FIRST_ROUND_SIZE)
            positions = select_least_covered_sessions(session_items[pending], item_embeddings, is_covered, round_size)
            selected = pending[positions[: target_count - completed_count]]
            prompt_items = select_prompt_items(sessions[selected], item_embeddings, is_covered, MAX_PROMPT_PRODUCTS)
            baskets = [
                [format_product_line(*dataset.products.row(item)) for item in items.tolist()] for items in prompt_items
            ]
            link_requests(dataset, selected, list(map(format_basket_request, baskets)), cache)
            completions += annotate_sessions(baskets, chat, cache, progress_bar)
            generated = _build_annotations(dataset, selected, prompt_items, completions.values[completed_count:])
            annotations = pl.concat([annotations, generated], how="diagonal")
            pending = np.setdiff1d(pending, selected)
            if annotations.is_empty():
                raise InputError(
                    f"No reply of {chat.identity} held usable intentions. Choose a stronger model with --llm or "
                    "--llm-url, or fit without intentions with --llm-sessions 0."
                )
    if completions.values:
        notes.add(completions.summarize("Described", "sessions"))
    return annotations


def _find_covered_items(annotations: pl.DataFrame, intention_filter: IntentionFilter, item_count: int) -> np.ndarray:
    """Return a mask of the items that may serve an accepted intention of `annotations`."""
    filtered = intention_filter.filter_annotations(annotations) if len(annotations) else None
    if filtered is None:
        return np.zeros(item_count, dtype=bool)
    return np.diff(filtered.serves.indptr) > 0


def _build_annotations(
    dataset: SessionDataset,
    session_indices: np.ndarray,
    prompt_items: list[np.ndarray],
    session_intentions: Sequence[list[Intention] | None],
) -> pl.DataFrame:
    """Convert parsed completions to `ANNOTATION_SCHEMA`. A session whose completion is None gets no row."""
    rows = [
        (int(session_index), dataset.items.ids.gather(items).to_list(), intention, concepts, "generated")
        for session_index, items, intentions in zip(session_indices, prompt_items, session_intentions, strict=True)
        for intention, concepts in intentions or []
    ]
    return pl.DataFrame(rows, schema=ANNOTATION_SCHEMA, orient="row")


def complete_concepts(
    annotations: pl.DataFrame, dataset: SessionDataset, chat: ChatModel, cache: CallCache, fit_log: FitLog
) -> pl.DataFrame:
    """Return `annotations` with generated concepts for each intention that has none in any of its rows."""
    lacks_concepts = (pl.col("concepts").list.len() == 0).all().over("row")
    incomplete = annotations.filter(lacks_concepts).unique("row", keep="first", maintain_order=True)
    if incomplete.is_empty():
        return annotations
    requests = list(map(sanitize_prompt_text, incomplete["intention"]))
    link_requests(dataset, incomplete["session"].to_numpy(), requests, cache)
    completions = generate_concepts(incomplete["intention"].to_list(), chat, cache)
    fit_log.add(completions.summarize("Found concepts for", "intentions"))
    concepts = pl.Series("concepts", completions.values, ANNOTATION_SCHEMA["concepts"])
    return annotations.update(incomplete.select("row", concepts), on="row")
