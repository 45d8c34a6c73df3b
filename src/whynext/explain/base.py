"""Builds each recommendation's sentence and paths from the evidence for its feature groups.

Two invariants hold by construction. A clause is accepted only for a group that raised the score, and its template is
filled with the nodes of its own paths, so the sentence cannot name an entity or a count that the paths lack.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import polars as pl

from whynext.features.base import NOT_SHORTLISTED_GROUP
from whynext.graph.paths import NO_NODE, PathBatch, build_path_column, make_name_getter
from whynext.graph.store import Graph
from whynext.ranking.two_stage import ScoreAttribution
from whynext.utils.formatting import format_count

MIN_CONTRIBUTION = 0.005
"""A feature group raised the score if its contribution is at least this. A smaller one is displayed as 0.00."""
ANCHOR = "anchor"
"""The template field for the query's own items or customers."""
_MAX_NAME_LENGTH = 60
_MAX_MAIN_CLAUSES = 2
_MAX_MAIN_GROUPS = 4
_MIN_FRACTION_OF_LARGEST = 0.2
_get_contribution = attrgetter("contribution")


@lru_cache(maxsize=2**16)
def shorten_name(name: str) -> str:
    """Truncate `name` at a word boundary if it is too long for a sentence."""
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    return re.sub(r"[\s,;:(/-]+\S{0,20}$", "", name[:_MAX_NAME_LENGTH]) + "\u2026"


def get_short_names(graph: Graph, keys: np.ndarray) -> list[str]:
    return list(map(shorten_name, graph.nodes["name"][keys].to_list()))


def quote_names(names: Iterable[str]) -> str:
    return " and ".join([f"\u201c{shorten_name(name)}\u201d" for name in names])


def join_names(names: Iterable[str]) -> str:
    return " and ".join(map(shorten_name, names))


def get_quoted_names(graph: Graph, keys: np.ndarray) -> list[str]:
    return [quote_names([name]) for name in graph.nodes["name"][keys].to_list()]


def format_counts(counts: np.ndarray, noun: str) -> list[str]:
    return [format_count(count, noun) for count in counts.tolist()]


def escape_template(text: str) -> str:
    """Make text from the user's data, such as a relation's name, safe to put in a template."""
    return text.replace("{", "{{").replace("}", "}}")


@dataclass(frozen=True)
class Slot:
    """Fills a template field with the distinct nodes at `position` of a clause's paths (see `PathBatch.get_nodes`)."""

    position: int
    format_names: Callable[[list[str]], str] = join_names


@dataclass(frozen=True)
class Evidence:
    """One clause for each recommendation in `rows`, with the paths that support it.

    Attributes:
        rows: Sorted indices of recommendations.
        templates: One `str.format` template for all rows, or one for each. Its implied subject is the target.
        paths: At least one for each of `rows`, in the same order.
        slots: The source of each template field.
    """

    rows: np.ndarray
    templates: str | Sequence[str]
    paths: PathBatch | None = None
    slots: Mapping[str, Slot] = field(default_factory=dict)


type EvidenceProvider = Callable[[np.ndarray], Iterable[Evidence]]
"""Takes sorted rows, and yields evidence for those that have any: at most one clause for each row."""


class Clause(NamedTuple):
    """One clause of one recommendation."""

    contribution: float
    """The contribution of the feature group that it explains."""
    template: str
    fields: dict[str, str]
    anchor_keys: tuple[int, ...]


@dataclass(frozen=True)
class Providers:
    """A job's evidence providers, by the name of the feature group that each explains.

    Attributes:
        direct: Evidence that links the target to the query.
        general: Evidence about the target alone, such as its popularity.
        indirect: Weak links, cited only where no group has direct evidence.
    """

    direct: Mapping[str, EvidenceProvider]
    general: Mapping[str, EvidenceProvider]
    indirect: Mapping[str, EvidenceProvider]


class Explanations:
    """The clauses and paths of a list of recommendations.

    Args:
        graph: The graph that the paths' keys refer to.
        attribution: The contribution of each feature group to each recommendation's score.
        pronouns: The singular and plural replacements for anchors that the previous clause has just named.
    """

    def __init__(self, graph: Graph, attribution: ScoreAttribution, pronouns: tuple[str, str]) -> None:
        self._graph = graph
        self._get_name = make_name_getter(graph)
        self._pronouns = pronouns
        self._group_names = np.array(attribution.names)
        self._contributions = attribution.values
        self._is_raised = (attribution.values >= MIN_CONTRIBUTION) & (self._group_names != NOT_SHORTLISTED_GROUP)
        self._is_cited = np.zeros_like(self._is_raised)
        self._is_tried = np.zeros_like(self._is_raised)
        self._clauses: list[list[Clause]] = [[] for _ in range(len(attribution.values))]
        self._paths: list[PathBatch] = []

    def add_clauses(self, providers: Providers) -> None:
        """Cite the largest contributions. Where none links the target to the query, also cite a smaller one."""
        main_providers = {**providers.direct, **providers.general}
        is_direct = self._mark_groups(providers.direct)
        contributions = self._contributions * self._mark_groups(main_providers)
        is_large = _rank_columns(contributions) < _MAX_MAIN_GROUPS
        is_large &= contributions >= _MIN_FRACTION_OF_LARGEST * contributions.max(axis=1, keepdims=True)
        self._add_largest(main_providers, is_large, _MAX_MAIN_CLAUSES)
        self._add_largest(providers.direct, ~self._is_tried & ~self._has_clause(is_direct), 1)
        self._add_largest(providers.indirect, ~self._has_clause(is_direct), 1)
        self._add_largest(providers.general, ~self._is_tried & ~self._has_clause(), 1)

    def add_group_clause(self, group_name: str, provider: EvidenceProvider) -> None:
        """Cite `group_name` wherever it raised the score, however little, and has no clause yet."""
        self._add_largest({group_name: provider}, ~self._is_cited, 1)

    def build_columns(self) -> dict[str, pl.Series]:
        """Return the columns `reason` and `paths`."""
        sentences = [
            format_sentence(clauses, self._pronouns) if clauses else self._format_generic_sentence(row)
            for row, clauses in enumerate(self._clauses)
        ]
        return {
            "reason": pl.Series("reason", sentences, dtype=pl.String),
            "paths": build_path_column(self._graph, self._paths, len(sentences)),
        }

    def _mark_groups(self, providers: Mapping[str, EvidenceProvider]) -> np.ndarray:
        return np.array([name in providers for name in self._group_names.tolist()])

    def _has_clause(self, group_mask: np.ndarray | bool = True) -> np.ndarray:
        """Return shape (rows, 1): whether any of the groups in `group_mask` has a clause."""
        return (self._is_cited & group_mask).any(axis=1, keepdims=True)

    def _add_largest(self, providers: Mapping[str, EvidenceProvider], mask: np.ndarray, max_count: int) -> None:
        """Add a clause for up to `max_count` of each row's largest contributions that have evidence.

        `mask` broadcasts to (rows, groups), and marks the groups to try.
        """
        if not mask.any():
            return
        is_candidate = mask & self._is_raised & self._mark_groups(providers)
        has_evidence = np.zeros_like(is_candidate)
        candidates = []
        for column in np.flatnonzero(is_candidate.any(axis=0)).tolist():
            for evidence in providers[self._group_names[column]](np.flatnonzero(is_candidate[:, column])):
                candidates.append((column, evidence))
                has_evidence[evidence.rows, column] = True
        is_selected = has_evidence & (_rank_columns(self._contributions * has_evidence) < max_count)
        for column, evidence in candidates:
            self._add_evidence(column, evidence, is_selected[:, column])
        self._is_cited |= is_selected
        self._is_tried |= is_candidate & ~has_evidence

    def _add_evidence(self, column: int, evidence: Evidence, is_selected: np.ndarray) -> None:
        selected = np.flatnonzero(is_selected[evidence.rows])
        if not len(selected):
            return
        rows = evidence.rows[selected]
        fields: list[dict[str, str]] = [{} for _ in range(len(rows))]
        anchor_keys: list[tuple[int, ...]] = [()] * len(rows)
        if evidence.paths is not None:
            paths = evidence.paths.select(is_selected[evidence.paths.row_indices])
            self._paths.append(paths)
            for field_name, slot in evidence.slots.items():
                key_groups = _group_keys(paths, slot.position, rows)
                texts = {keys: slot.format_names(list(map(self._get_name, keys))) for keys in set(key_groups)}
                for row_fields, keys in zip(fields, key_groups, strict=True):
                    row_fields[field_name] = texts[keys]
                if field_name == ANCHOR:
                    anchor_keys = key_groups
        if isinstance(evidence.templates, str):
            templates = [evidence.templates] * len(rows)
        else:
            templates = [evidence.templates[index] for index in selected.tolist()]
        clauses = map(Clause, self._contributions[rows, column].tolist(), templates, fields, anchor_keys, strict=True)
        for row, clause in zip(rows.tolist(), clauses, strict=True):
            self._clauses[row].append(clause)

    def _format_generic_sentence(self, row: int) -> str:
        if not self._is_raised[row].any():
            return "Is a long shot: no part raised its score."
        group_name = self._group_names[np.argmax(self._contributions[row] * self._is_raised[row])]
        return f"Is ranked mainly on its {group_name} score, with no specific evidence to show."


def _group_keys(paths: PathBatch, position: int, rows: np.ndarray) -> list[tuple[int, ...]]:
    """For each of `rows`, return the distinct keys at `position` of its paths, in order."""
    keys = paths.get_nodes(position).tolist()
    if len(keys) == len(rows):
        return [() if key == NO_NODE else (key,) for key in keys]
    groups: dict[int, tuple[int, ...]] = dict.fromkeys(rows.tolist(), ())
    for row, key in zip(paths.row_indices.tolist(), keys, strict=True):
        if key != NO_NODE and key not in groups[row]:
            groups[row] += (key,)
    return list(groups.values())


def _rank_columns(values: np.ndarray) -> np.ndarray:
    """Return each element's rank within its row, from 0 for the largest."""
    return np.argsort(np.argsort(-values, axis=1, kind="stable"), axis=1)


def format_sentence(clauses: Sequence[Clause], pronouns: tuple[str, str]) -> str:
    """Join the distinct clauses, the largest contribution first. A pronoun replaces anchors that were just named."""
    texts: dict[str, str] = {}
    previous_keys: tuple[int, ...] = ()
    for _, template, fields, anchor_keys in sorted(clauses, key=_get_contribution, reverse=True):
        text = template.format_map(fields)
        if text in texts:
            continue
        texts[text] = text
        if anchor_keys and anchor_keys == previous_keys:
            texts[text] = template.format_map(fields | {ANCHOR: pronouns[len(anchor_keys) > 1]})
        previous_keys = anchor_keys
    sentence = "; ".join(texts.values())
    return f"{sentence[0].upper()}{sentence[1:]}."
