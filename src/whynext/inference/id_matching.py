"""Matches the ids and names in users' lists to a model's queries and targets."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.graph.store import Graph
from whynext.io.sessionization import sessionize_events
from whynext.text.entity_resolution import normalize_company_names

_COMPANY_TYPES = ("buyer", "supplier")
# CSV output puts an apostrophe before text that a spreadsheet would run, and such a file may come back as a list.
_FORMULA_ESCAPE_PATTERN = r"^'(\s*[=+\-@])"


def normalize_text[Text: (pl.Series, pl.Expr)](text: Text) -> Text:
    """Apply NFKC normalization, convert to lower case, and collapse whitespace."""
    return text.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars()


class Matches(NamedTuple):
    """Two arrays of shape (matches,). A value may match several nodes, or none."""

    value_indices: np.ndarray
    rows: np.ndarray

    def mark_known(self, value_count: int) -> np.ndarray:
        """Return whether each value has a match, with shape (value_count,)."""
        return np.bincount(self.value_indices, minlength=value_count) > 0


class NodeMatcher:
    """Finds the nodes of one type by id, alias or name. A company's legal form is ignored in its name."""

    def __init__(self, graph: Graph, node_type: str) -> None:
        self._graph = graph
        self._node_type = node_type
        self.vocabulary = graph.vocabularies[node_type]

    def match(self, values: pl.Series) -> Matches:
        """Return the nodes that `values` name. `values` is text without nulls."""
        rows = self._graph.find_rows(self._node_type, values)
        if UNKNOWN in rows:
            values = values.str.replace(_FORMULA_ESCAPE_PATTERN, "$1")
            rows = np.where(rows == UNKNOWN, self._graph.find_rows(self._node_type, values), rows)
        has_id = rows != UNKNOWN
        # Buyers also match by name when the id matches, so that a list covers every name variant of a company.
        # Other types do not, because one item's id may equal another's title.
        name_indices = np.arange(len(values)) if self._node_type == "buyer" else np.flatnonzero(~has_id)
        if not len(name_indices):
            return Matches(np.flatnonzero(has_id), rows[has_id])
        names = self._normalize_names(values.gather(name_indices))
        named_rows = self._names.is_in(names.implode()).arg_true().to_numpy()
        by_name = _join_equal_values(names, self._names.gather(named_rows))
        return Matches(
            np.concatenate([np.flatnonzero(has_id), name_indices[by_name.value_indices]]),
            np.concatenate([rows[has_id], named_rows[by_name.rows]]),
        )

    def mark_known(self, values: pl.Series) -> np.ndarray:
        """Return whether each of `values` names a node, with shape (values,)."""
        distinct, codes = Vocabulary.factorize(values)
        return self.match(distinct.ids).mark_known(len(distinct))[codes]

    @cached_property
    def _names(self) -> pl.Series:
        return self._normalize_names(self.vocabulary.names)

    def _normalize_names(self, names: pl.Series) -> pl.Series:
        return normalize_company_names(names) if self._node_type in _COMPANY_TYPES else normalize_text(names)


class QueryMatcher:
    """Finds the queries that the values of a list's query column refer to."""

    def __init__(
        self,
        graph: Graph,
        query_type: str,
        targets: NodeMatcher,
        load_training_tables: Callable[[], dict[str, pl.DataFrame]],
    ) -> None:
        """`load_training_tables` is called only to map a column of user ids to their sessions."""
        self._query_type = query_type
        self._fitted = NodeMatcher(graph, query_type)
        self._targets = targets
        self._load_training_tables = load_training_tables

    def match(self, values: pl.Series, field_name: str) -> tuple[np.ndarray, pl.Series]:
        """Return the index in `values` and the query id of each match. `field_name` is the column's field."""
        if field_name == "user" and self._query_type == "session":
            matches = _join_equal_values(values, self._user_sessions["user"])
            return matches.value_indices, self._user_sessions["session"].gather(matches.rows)
        fitted = self._fitted.match(values)
        new_indices = (values == f"new {self._query_type}").arg_true().to_numpy()
        indices = [fitted.value_indices, new_indices]
        ids = [self._fitted.vocabulary.ids.gather(fitted.rows), values.gather(new_indices)]
        if self._query_type == "supplier":
            # A company of the master file that has sold nothing yet is a query under its id as a buyer.
            unmatched = np.flatnonzero(~fitted.mark_known(len(values)))
            companies = self._targets.match(values.gather(unmatched))
            indices.append(unmatched[companies.value_indices])
            ids.append(self._targets.vocabulary.ids.gather(companies.rows))
        return np.concatenate(indices), pl.concat(ids)

    def mark_known(self, values: pl.Series, field_name: str) -> np.ndarray:
        """Return whether each of `values` refers to a query, with shape (values,)."""
        distinct, codes = Vocabulary.factorize(values)
        return np.isin(codes, self.match(distinct.ids, field_name)[0])

    @cached_property
    def _user_sessions(self) -> pl.DataFrame:
        events = self._load_training_tables()["events"]
        if "user" not in events.columns:
            return pl.DataFrame(schema={"user": pl.String, "session": pl.String})
        return sessionize_events(events)[0].select("user", "session").drop_nulls().unique().cast(pl.String)


def _join_equal_values(values: pl.Series, candidates: pl.Series) -> Matches:
    """Return the indices of every pair of a value and a candidate that are equal."""
    rows_by_text = defaultdict(list)
    for row, text in enumerate(candidates.to_list()):
        rows_by_text[text].append(row)
    pairs = [(index, row) for index, text in enumerate(values.to_list()) for row in rows_by_text.get(text, ())]
    return Matches(*np.array(pairs, dtype=np.int64).reshape(-1, 2).T)
