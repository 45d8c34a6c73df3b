"""Salted hashes of forgotten ids, and the removal of the rows that name them."""

import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import polars as pl
from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from whynext.data.tables import TrainingTables

NORMALIZED_COMPANY = "spelled"
"""The id type of a company name without case, spacing and legal form. Saved models contain this string."""

_SESSION_ID_COLUMN = "session name"
_ID_COLUMNS = {
    "user": ["user"],
    "session": [_SESSION_ID_COLUMN],
    "firm": ["supplier", "buyer", "company", "id", "same_as"],
}
_QUOTED_VALUE = re.compile(r"""(?<!\w)(?=('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"))""")


def compute_company_keys(names: list[str]) -> list[str]:
    """Return the key that all certain variants of each name share."""
    from whynext.text.entity_resolution import normalize_company_names

    return normalize_company_names(pl.Series(names, dtype=pl.String)).str.replace_all(" ", "").to_list()


def _hash_id(salt: str, id_type: str, value: str) -> str:
    digest = hashlib.sha256(f"{salt} {value}".encode()).hexdigest()
    return f"{id_type}:{digest}"


class Tombstones(BaseModel):
    """The forgotten ids of each type ("user", "session", "firm"), which can be tested for but not listed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    hashes_by_salt: dict[str, tuple[str, ...]] = {}
    """Sorted hashes. There are several salts once models that forgot ids independently share a directory."""

    def __bool__(self) -> bool:
        return bool(self.hashes_by_salt)

    def add(self, id_type: str, ids: Iterable[str]) -> Tombstones:
        """Return these tombstones with one for each of `ids`."""
        new_ids = set(ids)
        new_ids -= set(self.find(id_type, new_ids))
        if not new_ids:
            return self
        salt = min(self.hashes_by_salt, default=secrets.token_hex())
        hashes = tuple(_hash_id(salt, id_type, value) for value in new_ids)
        return self.merge(Tombstones(hashes_by_salt={salt: hashes}))

    def merge(self, other: Tombstones) -> Tombstones:
        """Return the union of both sets."""
        merged = {}
        for salt in sorted(self.hashes_by_salt.keys() | other.hashes_by_salt.keys()):
            hashes = {*self.hashes_by_salt.get(salt, ()), *other.hashes_by_salt.get(salt, ())}
            merged[salt] = tuple(sorted(hashes))
        return Tombstones(hashes_by_salt=merged)

    def includes(self, other: Tombstones) -> bool:
        """Return whether every tombstone of `other` is one of these."""
        return self.merge(other) == self

    def has_type(self, id_type: str) -> bool:
        """Return whether any id of `id_type` was forgotten."""
        return id_type in self._counts_by_type

    def count_ids(self) -> int:
        """Return the number of forgotten users, sessions and companies."""
        return sum(self._counts_by_type[id_type] for id_type in _ID_COLUMNS)

    def find(self, id_type: str, ids: Iterable[str]) -> list[str]:
        """Return those of `ids` that were forgotten, in their order."""
        if not self.has_type(id_type):
            return []
        candidates = list(ids)
        is_forgotten = self._match(id_type, candidates)
        if id_type == "firm" and self.has_type(NORMALIZED_COMPANY):
            is_forgotten |= self._match(NORMALIZED_COMPANY, compute_company_keys(candidates))
        return [candidates[index] for index in sorted(is_forgotten)]

    def filter_messages(self, messages: Iterable[str]) -> list[str]:
        """Return the `messages` that quote no forgotten id as an example."""
        return [message for message in messages if not self._is_quoted_in(message)]

    @cached_property
    def _counts_by_type(self) -> Counter[str]:
        return Counter(value.partition(":")[0] for hashes in self.hashes_by_salt.values() for value in hashes)

    def _match(self, id_type: str, values: list[str]) -> set[int]:
        """Return the indices of the `values` that have a tombstone."""
        indices: set[int] = set()
        for salt, sorted_hashes in self.hashes_by_salt.items():
            hashes = set(sorted_hashes)
            indices.update(index for index, value in enumerate(values) if _hash_id(salt, id_type, value) in hashes)
        return indices

    def _is_quoted_in(self, message: str) -> bool:
        values = [re.sub(r"\\(.)", r"\1", quoted[1:-1]) for quoted in _QUOTED_VALUE.findall(message)]
        return any(self.find(id_type, values) for id_type in _ID_COLUMNS)


@dataclass(frozen=True)
class Removal:
    """The result of `remove_forgotten_rows`."""

    rows: TrainingTables
    tombstones: Tombstones
    """The given ones, and one for each session that lost all of its rows."""
    session_ids: set[str]
    """The sessions that lost all of their rows."""


def list_ids(rows: TrainingTables, id_type: str) -> set[str]:
    """Return every id of `id_type` in any table of `rows`."""
    if id_type == "session":
        rows = _add_session_ids(rows)
    return _collect_ids(rows, id_type)


def remove_forgotten_rows(rows: TrainingTables, tombstones: Tombstones) -> Removal:
    """Remove each row that names a forgotten id, and the anonymous rows of a forgotten user's sessions."""
    if not tombstones:
        return Removal(rows, tombstones, set())
    original = _add_session_ids(rows)
    remaining = original
    for id_type in _ID_COLUMNS:
        if tombstones.has_type(id_type):
            forgotten_ids = tombstones.find(id_type, _collect_ids(remaining, id_type))
            remaining = _remove_ids(remaining, id_type, forgotten_ids)
    # Events from before a sign-in belong to the user too, unless another user shares the session.
    orphaned_sessions = _list_signed_in_sessions(original) - _list_signed_in_sessions(remaining)
    remaining = _remove_ids(remaining, "session", orphaned_sessions)
    session_ids = _collect_ids(original, "session") - _collect_ids(remaining, "session")
    remaining = {name: table.drop(_SESSION_ID_COLUMN, strict=False) for name, table in remaining.items()}
    # A later export may contain the same sessions without their users.
    return Removal(remaining, tombstones.add("session", session_ids), session_ids)


def _add_session_ids(rows: TrainingTables) -> TrainingTables:
    """Add a column with each event's final session id, which no row has if sessions are cut from a log of users."""
    from whynext.io.sessionization import sessionize_events

    if "events" not in rows:
        return rows
    sessionized, _ = sessionize_events(rows["events"].with_row_index("line"))
    session_ids = sessionized.sort("line")["session"]
    return rows | {"events": rows["events"].with_columns(session_ids.alias(_SESSION_ID_COLUMN))}


def _collect_ids(rows: TrainingTables, id_type: str) -> set[str]:
    ids: set[str] = set()
    for table in rows.values():
        for column in table.select(_select_id_columns(id_type)):
            ids.update(column.unique().drop_nulls())
    return ids


def _list_signed_in_sessions(rows: TrainingTables) -> set[str]:
    events = rows.get("events")
    if events is None or "user" not in events.columns:
        return set()
    return set(events.drop_nulls("user")[_SESSION_ID_COLUMN].unique())


def _remove_ids(rows: TrainingTables, id_type: str, ids: Collection[str]) -> TrainingTables:
    if not ids:
        return rows
    is_named = _select_id_columns(id_type).is_in(list(ids)).fill_null(False)
    return {name: table.filter(~pl.any_horizontal(False, is_named)) for name, table in rows.items()}


def _select_id_columns(id_type: str) -> pl.Expr:
    return pl.selectors.by_name(*_ID_COLUMNS[id_type], require_all=False)
