"""What users have decided about a model. Every fit and update into its directory applies these decisions."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import polars as pl
from pydantic import BaseModel, ConfigDict

from whynext.errors import InputError
from whynext.graph.store import Graph
from whynext.persistence.tombstones import Tombstones, remove_forgotten_rows
from whynext.utils.formatting import format_count
from whynext.utils.progress import FitLog

if TYPE_CHECKING:
    from whynext.data.tables import TrainingTables

_EDGE_SCHEMA = pl.Schema({"relation": pl.String, "head": pl.String, "tail": pl.String})
_WORD_SCHEMA = pl.Schema({"word": pl.String, "keep": pl.Boolean})
_MERGE_SCHEMA = pl.Schema({"id": pl.String, "same_as": pl.String})
_SESSION_RELATION = "has_intention"
_RECORD_TABLES = ("events", "lines", "returns", "companies")


class Edge(NamedTuple):
    """An edge by the ids of its ends, which stay valid in another fit."""

    relation: str
    head: str
    tail: str


class Choice[Value](BaseModel):
    """A decision that can be revised. Of two choices about one subject, the later one applies."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    value: Value
    decided_at: float
    """Unix time."""


class Decisions(BaseModel):
    """All decisions of one model. `merge` combines two sets without losing any, in either order."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tombstones: Tombstones = Tombstones()
    rejected_edges: tuple[Edge, ...] = ()
    words: dict[str, Choice[bool]] = {}
    """Whether each reviewed word is a keyword."""
    merges: dict[str, Choice[str]] = {}
    """The canonical id of each reviewed company id. An id that maps to itself is never merged."""

    def __bool__(self) -> bool:
        return self != Decisions()

    def merge(self, other: Decisions) -> Decisions:
        """Return the decisions of both sets, less those that name a forgotten id."""
        tombstones = self.tombstones.merge(other.tombstones)
        edges = {*self.rejected_edges, *other.rejected_edges}
        merges = _select_latest(
            _remove_forgotten_merges(self.merges, tombstones), _remove_forgotten_merges(other.merges, tombstones)
        )
        return Decisions(
            tombstones=tombstones,
            rejected_edges=_remove_forgotten_edges(edges, tombstones),
            words=_select_latest(self.words, other.words),
            merges=_break_merge_cycles(merges),
        )

    def add_tombstones(self, tombstones: Tombstones) -> Decisions:
        """Return these decisions with further forgotten ids."""
        return self.merge(Decisions(tombstones=tombstones))

    def add_rejected_edges(self, edges: pl.DataFrame) -> Decisions:
        """Return these decisions with further rejected `edges`, which has the columns relation, head and tail."""
        rejected = tuple(Edge(*row) for row in edges.select(Edge._fields).iter_rows())
        return self.merge(Decisions(rejected_edges=rejected))

    def add_reviews(self, rows: TrainingTables, decided_at: float | None = None) -> Decisions:
        """Return these decisions with the reviewed words and merges in `rows`. `decided_at` defaults to now."""
        decided_at = time.time() if decided_at is None else decided_at
        reviews = Decisions(
            words={word: Choice[bool](value=keep, decided_at=decided_at) for word, keep in _list_words(rows)},
            merges={
                company_id: Choice[str](value=canonical_id, decided_at=decided_at)
                for company_id, canonical_id in _list_merges(rows)
            },
        )
        return self.merge(reviews)

    def summarize(self) -> str:
        """Return the number of decisions of each type, as text."""
        counts = {
            "forgotten id": self.tombstones.count_ids(),
            "rejected edge": len(self.rejected_edges),
            "reviewed word": len(self.words),
            "reviewed spelling": len(self.merges),
        }
        return ", ".join(format_count(count, noun) for noun, count in counts.items() if count)

    def list_session_ids(self) -> set[str]:
        """Return the ids of the sessions that the rejected edges name."""
        return _list_edge_sessions(self.rejected_edges)

    def remove_rejected_edges(self, graph: Graph) -> Graph:
        """Return `graph` without the rejected edges, or `graph` itself if it can have none."""
        if not self.rejected_edges or "intention" not in graph.vocabularies:
            return graph
        from whynext.intentions.audit import remove_edges

        return remove_edges(graph, pl.DataFrame(self.rejected_edges, schema=_EDGE_SCHEMA, orient="row"))

    def build_review_tables(self) -> TrainingTables:
        """Return the tables `verdicts` and `merges` of the training rows, each if there is such a decision."""
        tables = {}
        for name, choices, schema in (("verdicts", self.words, _WORD_SCHEMA), ("merges", self.merges, _MERGE_SCHEMA)):
            if choices:
                values = [(subject, choice.value) for subject, choice in choices.items()]
                tables[name] = pl.DataFrame(values, schema=schema, orient="row")
        return tables


def apply_decisions(
    rows: TrainingTables, decisions: Decisions, job: str, fit_log: FitLog
) -> tuple[TrainingTables, Decisions]:
    """Return the training rows that `decisions` allow, and the decisions with the sessions that this removed.

    Rejected edges are not applied here, since they are edges of the graph that is built from the rows.
    """
    removal = remove_forgotten_rows(rows, decisions.tombstones)
    decisions = decisions.add_tombstones(removal.tombstones)
    fit_log[:] = decisions.tombstones.filter_messages(fit_log)
    removed_count = count_records(rows) - count_records(removal.rows)
    if removed_count:
        fit_log.add(
            f"Left out {format_count(removed_count, 'row')} of users, sessions or firms "
            "that this model was told to forget."
        )
    if removed_count and not has_interactions(removal.rows, job):
        raise InputError("Every row names a forgotten id. Give other files, or save to a new directory.")
    if job != "prospects":
        return removal.rows, decisions
    return remove_review_tables(removal.rows) | decisions.build_review_tables(), decisions


def remove_review_tables(rows: TrainingTables) -> TrainingTables:
    """Return `rows` without the reviewed words and merges."""
    return {name: table for name, table in rows.items() if name not in ("verdicts", "merges")}


def has_interactions(tables: TrainingTables, job: str) -> bool:
    """Return whether the job's table of events or invoice lines has any row."""
    return not tables["events" if job == "sessions" else "lines"].is_empty()


def count_records(rows: TrainingTables) -> int:
    """Return the number of rows in the tables that hold users' business records."""
    return sum(len(rows[name]) for name in _RECORD_TABLES if name in rows)


def _list_words(rows: TrainingTables) -> list[tuple[str, bool]]:
    if "verdicts" not in rows:
        return []
    # A word with conflicting rows in one file is not kept.
    return rows["verdicts"].group_by("word").agg(pl.col("keep").all()).rows()


def _list_merges(rows: TrainingTables) -> list[tuple[str, str]]:
    from whynext.trade.companies import resolve_merge_chains

    if "merges" not in rows:
        return []
    pairs = rows["merges"].select("id", "same_as")
    resolve_merge_chains(pairs)  # Raises InputError for a list that contradicts itself.
    # Sorted so that an accepted merge overrides a declined one for the same id.
    return pairs.sort(pl.col("id") != pl.col("same_as")).rows()


def _select_latest[Value](
    first: dict[str, Choice[Value]], second: dict[str, Choice[Value]]
) -> dict[str, Choice[Value]]:
    choices = [*first.items(), *second.items()]
    choices.sort(key=lambda item: (item[0], item[1].decided_at, item[1].value))
    return dict(choices)


def _list_edge_sessions(edges: Iterable[Edge]) -> set[str]:
    return {edge.head for edge in edges if edge.relation == _SESSION_RELATION}


def _remove_forgotten_edges(edges: set[Edge], tombstones: Tombstones) -> tuple[Edge, ...]:
    sessions = set(tombstones.find("session", _list_edge_sessions(edges)))
    remaining = [edge for edge in edges if edge.relation != _SESSION_RELATION or edge.head not in sessions]
    return tuple(sorted(remaining))


def _remove_forgotten_merges(merges: dict[str, Choice[str]], tombstones: Tombstones) -> dict[str, Choice[str]]:
    forgotten_ids = set(tombstones.find("firm", [*merges, *(choice.value for choice in merges.values())]))
    return {
        company_id: choice
        for company_id, choice in merges.items()
        if company_id not in forgotten_ids and choice.value not in forgotten_ids
    }


def _break_merge_cycles(merges: dict[str, Choice[str]]) -> dict[str, Choice[str]]:
    """Decline the oldest merge of each cycle: a later review may choose another name variant as the canonical id."""
    accepted: dict[str, Choice[str]] = {}
    for company_id, choice in sorted(merges.items(), key=lambda item: item[1].decided_at, reverse=True):
        canonical_id = choice.value
        while canonical_id in accepted and accepted[canonical_id].value != canonical_id:
            canonical_id = accepted[canonical_id].value
        closes_cycle = canonical_id == company_id
        accepted[company_id] = Choice[str](value=company_id, decided_at=choice.decided_at) if closes_cycle else choice
    return dict(sorted(accepted.items()))
