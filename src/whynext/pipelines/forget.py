"""Removes users, sessions or companies from a fitted model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import polars as pl

from whynext.data.vocabulary import UNKNOWN
from whynext.errors import InputError
from whynext.graph.store import Graph
from whynext.inference.engine import Engine
from whynext.inference.factory import create_engine
from whynext.inference.id_lookup import to_ids
from whynext.persistence import store
from whynext.persistence.artifact import ModelArtifact, derive_artifact
from whynext.persistence.decisions import count_records, has_interactions
from whynext.persistence.tombstones import (
    NORMALIZED_COMPANY,
    Tombstones,
    compute_company_keys,
    list_ids,
    remove_forgotten_rows,
)
from whynext.pipelines.rebuild import WEIGHTS_NOTE, are_rows_equal, rebuild_without_new_sessions
from whynext.utils.formatting import format_count, format_names
from whynext.utils.progress import log

_ID_TYPES_BY_JOB = {"sessions": ("user", "session"), "prospects": ("firm",), "graph": ("user",)}

type IdsByType = dict[str, list[str]]


def forget_ids(engine: Engine, keys_by_type: dict[str, Any]) -> ModelArtifact:
    """Return the artifact of `engine` without the rows of these ids, and with a tombstone for each."""
    job = engine.artifact.manifest["job"]
    ids_by_type = {id_type: to_ids(keys) for id_type, keys in keys_by_type.items() if keys is not None}
    if not any(ids_by_type.values()) or not ids_by_type.keys() <= set(_ID_TYPES_BY_JOB[job]):
        options = " or ".join(f"--{id_type}" for id_type in _ID_TYPES_BY_JOB[job])
        raise InputError(f"Say whom to forget. A {job} model forgets by {options}.")
    old_engines = _find_old_versions_with_ids(engine, ids_by_type)
    tombstones = engine.artifact.decisions.tombstones
    for old_engine in old_engines:
        removal = remove_forgotten_rows(
            old_engine.artifact.load_training_tables(), _add_tombstones(tombstones, old_engine, ids_by_type)
        )
        tombstones = removal.tombstones
        _erase_cached_sessions(old_engine, removal.session_ids)
    tables = engine.artifact.load_training_tables()
    removal = remove_forgotten_rows(tables, _add_tombstones(tombstones, engine, ids_by_type))
    decisions = engine.artifact.decisions.add_tombstones(removal.tombstones)

    if are_rows_equal(removal.rows, tables):
        log.info("This model has no row of theirs. Saving it deletes any older version that has.")
        return derive_artifact(engine.artifact, engine.artifact, decisions)
    if not has_interactions(removal.rows, job):
        _erase_cached_sessions(engine, removal.session_ids)
        raise InputError("No row would be left. Delete the model's directory instead.")
    artifact = rebuild_without_new_sessions(engine, removal.rows, decisions, epoch_count=0)
    removed_count = count_records(tables) - count_records(removal.rows)
    summary = (
        f"Removed {format_count(removed_count, 'row')}, and all that the graph and the signals drew from them. "
        f"{WEIGHTS_NOTE} Only a new fit into the model's directory ends that."
    )
    log.info(summary)
    if job == "prospects":
        _log_similar_companies(engine, _list_company_aliases(engine.graph, ids_by_type["firm"]))
    messages = [*decisions.tombstones.filter_messages(artifact.manifest["notes"]), summary]
    artifact = replace(artifact, manifest=artifact.manifest | {"notes": messages})
    return derive_artifact(engine.artifact, artifact, decisions)


def _find_old_versions_with_ids(engine: Engine, ids_by_type: IdsByType) -> list[Engine]:
    """Return the older versions in the model's directory if they are needed to know all ids. Raise for any other id."""
    unknown_ids = _select_unknown_ids(engine, ids_by_type)
    if not any(unknown_ids.values()):
        return []
    old_engines = [
        create_engine(artifact)
        for uri in engine.artifact.source_uris | engine.artifact.saved_uris
        for artifact in store.read_other_versions(uri)
        if artifact.manifest["job"] == engine.artifact.manifest["job"]
    ]
    for old_engine in old_engines:
        unknown_ids = _select_unknown_ids(old_engine, unknown_ids)
    for id_type, ids in unknown_ids.items():
        if ids:
            raise InputError(
                f"This model holds no {id_type} {ids[0]!r}, so nothing was forgotten. Give the id as the files had it."
            )
    return old_engines


def _select_unknown_ids(engine: Engine, ids_by_type: IdsByType) -> IdsByType:
    """Return the ids that are neither in the rows of `engine` nor forgotten already."""
    unknown_ids = {}
    for id_type, ids in ids_by_type.items():
        known_ids = list_ids(engine.artifact.load_training_tables(), id_type)
        known_ids.update(engine.artifact.decisions.tombstones.find(id_type, ids))
        unknown_ids[id_type] = [value for value in ids if value not in known_ids]
    return unknown_ids


def _add_tombstones(tombstones: Tombstones, engine: Engine, ids_by_type: IdsByType) -> Tombstones:
    """Add the requested ids, and the other ids by which `engine` knows the same users or companies."""
    for id_type, ids in ids_by_type.items():
        if id_type == "firm":
            ids = _list_company_aliases(engine.graph, ids)
        tombstones = tombstones.add(id_type, ids)
        if id_type == "firm" and getattr(engine.settings, "merge_certain", False):
            tombstones = tombstones.add(NORMALIZED_COMPANY, compute_company_keys(ids))
        if id_type == "user" and "session" in engine.graph.vocabularies:
            tombstones = tombstones.add("session", _list_audited_sessions(engine, ids))
    return tombstones


def _list_audited_sessions(engine: Engine, user_ids: list[str]) -> list[str]:
    """Return the sessions of these users that only a rejected edge from an older fit still names."""
    session_ids = sorted(engine.artifact.decisions.list_session_ids())
    indices = engine.graph.find_rows("session", session_ids)
    users = set(user_ids)
    return [
        session_id
        for session_id, index in zip(session_ids, indices, strict=True)
        # The three forms of a generated session id: USER, USER@TIME and USER/SESSION.
        if index == UNKNOWN and users & {session_id, session_id.rpartition("@")[0], session_id.rpartition("/")[0]}
    ]


def _list_company_aliases(graph: Graph, company_ids: list[str]) -> list[str]:
    """Return `company_ids` and every id that was merged with one of them."""
    keys = [*graph.find_keys("supplier", company_ids).tolist(), *graph.find_keys("buyer", company_ids).tolist()]
    keys = [key for key in keys if key != UNKNOWN]
    aliases = graph.aliases.filter(pl.col("key").is_in(keys))["alias"]
    return sorted({*company_ids, *graph.nodes["id"].gather(keys), *aliases})


def _erase_cached_sessions(engine: Any, session_ids: Iterable[str]) -> None:
    if engine.artifact.manifest["job"] == "sessions":
        from whynext.pipelines.sessions.continue_intentions import erase_cached_sessions

        erase_cached_sessions(engine, list(session_ids))


def _log_similar_companies(engine: Engine, company_ids: list[str]) -> None:
    duplicates = engine.artifact.tables["spellings"]
    is_requested = pl.col("id").is_in(company_ids) | pl.col("same_as").is_in(company_ids)
    canonical_ids = duplicates.filter(is_requested)["same_as"]
    variant_ids = duplicates.filter(pl.col("same_as").is_in(canonical_ids.implode()))["id"]
    similar_ids = sorted({*canonical_ids, *variant_ids} - set(company_ids))
    if similar_ids:
        log.info(
            f"These ids look like the same firm, and stay unless you forget them too: {format_names(similar_ids)}."
        )
