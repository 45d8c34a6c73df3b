"""Reads the values of `only` and `exclude`: targets listed for every query, or for one query each."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.errors import InputError
from whynext.inference.id_lookup import Id, to_ids
from whynext.inference.id_matching import NodeMatcher, QueryMatcher
from whynext.io.parsing.values import parse_ids
from whynext.io.readers.id_lists import QUERY_FIELDS, TARGET_FIELD, open_id_lists, select_ids
from whynext.io.schema import FieldSpec
from whynext.io.source import Source
from whynext.io.table import RawTable
from whynext.linalg.sparse import count_pairs
from whynext.utils.formatting import format_names
from whynext.utils.progress import log

type Ids = Source | Iterable[Id | Source]
"""A path, a table, or an iterable of ids, `os.PathLike` paths and tables. Text in an iterable is always an id."""

_FILE_NAME_PATTERN = re.compile(r"(?i)\.(csv|tsv|txt|xlsx?|parquet|jsonl?)(\.gz)?$")
_SMALL_NUMBER_PATTERN = r"^\d{1,5}$"
_SAMPLE_ROW_COUNT = 1000
_MAJORITY_FRACTION = 0.5


@dataclass(frozen=True)
class PairList:
    """The targets that a table lists for each query. An entry is one distinct value of its query column."""

    query_ids: Vocabulary
    query_entries: sparse.csr_array
    """Shape (query_ids, entries)."""
    entry_targets: sparse.csr_array
    """Shape (entries, targets)."""

    def mark_pairs(self, query_ids: pl.Series) -> np.ndarray:
        """Return whether each pair is listed, with shape (queries, targets)."""
        rows = self.query_ids.find(query_ids)
        indices = np.flatnonzero(rows != UNKNOWN)
        pairs = (self.query_entries[rows[indices]] @ self.entry_targets).tocoo()
        mask = np.zeros((len(query_ids), self.entry_targets.shape[1]), dtype=bool)
        mask[indices[pairs.row], pairs.col] = True
        return mask


@dataclass(frozen=True)
class IdList:
    """The union of all values of `only`, or of `exclude`."""

    target_mask: np.ndarray
    """The targets listed for every query, with shape (targets,)."""
    pair_lists: list[PairList]

    def build_mask(self, query_ids: pl.Series) -> np.ndarray:
        """Return what is listed, with shape (queries, targets), or (targets,) if it is the same for every query."""
        mask = self.target_mask
        for pair_list in self.pair_lists:
            mask = mask | pair_list.mark_pairs(query_ids)
        return mask


@dataclass(frozen=True)
class IdListReader:
    """Reads the value of one option, "only" or "exclude", against one model."""

    option: str
    query_type: str
    queries: QueryMatcher
    targets: NodeMatcher

    def read(self, provided: Any) -> IdList:
        """Return the union of the ids, files and tables in `provided`, which is of type `Ids`."""
        ids, sources = self._split_sources(provided)
        rows = [self._match_ids(ids)]
        pair_lists = []
        for table in (table for source in sources for table in open_id_lists(source)):
            if pair_list := self._read_pairs(table):
                pair_lists.append(pair_list)
            else:
                rows.append(self._match_targets(self._read_targets(table)))
        return IdList(np.bincount(np.concatenate(rows), minlength=len(self.targets.vocabulary)) > 0, pair_lists)

    def _split_sources(self, provided: Any) -> tuple[list[str], list[Source]]:
        if isinstance(provided, str) or _is_source(provided):
            provided_values = []
            sources = [provided]
        else:
            values = list(provided) if isinstance(provided, Iterable) else [provided]
            provided_values = [value for value in values if not _is_source(value)]
            sources = [value for value in values if _is_source(value)]
        if any(isinstance(source, str | os.PathLike) and not os.fspath(source).strip() for source in sources):
            raise InputError(f"The file name given for `{self.option}` is blank. Name a file, or omit the option.")
        if any(value is None for value in provided_values):
            raise InputError(f"The list given for `{self.option}` contains None. Give ids or names only.")
        return [text for text in to_ids(provided_values) if text], sources

    def _match_ids(self, ids: list[str]) -> np.ndarray:
        """Return the rows of the targets that `ids` name. A file name raises, as it would match nothing."""
        if not ids:
            return np.zeros(0, dtype=np.int64)
        file_names = [text for text in ids if _FILE_NAME_PATTERN.search(text)]
        if file_names and not self.targets.mark_known(pl.Series(file_names)).any():
            raise InputError(
                f"Text in a list for `{self.option}` is an id, and the model has no id {file_names[0]!r}. "
                "In Python, give several files as pathlib.Path objects."
            )
        return self._match_targets(pl.Series(ids, dtype=pl.String))

    def _match_targets(self, ids: pl.Series) -> np.ndarray:
        matches = self.targets.match(ids)
        self._report_unknown(ids, matches.value_indices, self._action_phrase)
        return matches.rows

    @property
    def _action_phrase(self) -> str:
        return "to keep" if self.option == "only" else "to exclude"

    def _report_unknown(self, values: pl.Series, matched_indices: np.ndarray, description: str) -> None:
        unknown = np.flatnonzero(np.bincount(matched_indices, minlength=len(values)) == 0)
        if len(unknown):
            example = values[int(unknown[0])]
            log.info(
                f"The model does not know {len(unknown):,} of the {len(values):,} {description}, such as {example!r}."
            )

    def _select_targets(self, table: RawTable) -> pl.Series:
        return select_ids(table, self.targets.mark_known, in_stock=self.option == "only")

    def _read_targets(self, table: RawTable) -> pl.Series:
        """Return the targets of a table that has no query header. A query column under another header is an error."""
        target_values = self._select_targets(table)
        for header in table.frame.columns:
            if header != target_values.name and self._contains_queries(table.frame[header], target_values):
                raise InputError(
                    f"Column {header!r} of {table.name} holds {self.query_type}s. Rename it to 'query' to apply each "
                    f"row to that {self.query_type} alone, or remove it to apply the rows to every {self.query_type}."
                )
        return target_values.drop_nulls()

    def _contains_queries(self, values: pl.Series, target_values: pl.Series) -> bool:
        """Whether most of `values` are queries and not targets. Quantities may equal ids, and do not count."""
        sample = self._sample_known_targets(values, target_values)["value"]
        if sample.is_empty():
            return False
        is_query = self.queries.mark_known(sample, "query") & ~self.targets.mark_known(sample)
        return bool((is_query & ~sample.str.contains(_SMALL_NUMBER_PATTERN).to_numpy()).mean() > _MAJORITY_FRACTION)

    def _sample_known_targets(self, values: pl.Series, target_values: pl.Series) -> pl.DataFrame:
        """Return the columns `value` and `target` for the first rows that have a value and a known target."""
        pairs = pl.DataFrame({"value": parse_ids(values), "target": target_values})
        sample = pairs.drop_nulls().head(_SAMPLE_ROW_COUNT)
        return sample.filter(self.targets.mark_known(sample["target"]))

    def _read_pairs(self, table: RawTable) -> PairList | None:
        """Return None unless the table has a query column beside a column of targets."""
        fields = QUERY_FIELDS[self.query_type]
        query_headers = [
            header for header in table.frame.columns if any(field.match_headers([header]) for field in fields)
        ]
        other_columns = table.frame.drop(query_headers)
        if not other_columns.width or not any(parse_ids(table.frame[header]).count() for header in query_headers):
            return None
        if not self._has_target_column(other_columns):
            return None
        target_values = self._select_targets(replace(table, frame=other_columns))
        if self._is_company_list(table, target_values):
            return None
        field_name, query_values = self._select_queries(table, fields)
        pairs = pl.DataFrame({"query": query_values, "target": target_values}).drop_nulls("target")
        if pairs["query"].has_nulls():
            example = pairs.filter(pl.col("query").is_null())["target"][0]
            raise InputError(
                f"{table.name} lists {example!r} with a blank "
                f"{query_values.name!r}. Fill it in, or put the rows for every {self.query_type} in a file without it."
            )
        log.info(f"Each row of {table.name} applies to the {self.query_type} in its column {query_values.name!r}.")
        return self._build_pair_list(pairs, field_name)

    def _has_target_column(self, frame: pl.DataFrame) -> bool:
        if TARGET_FIELD.match_headers(frame.columns):
            return True
        return any(self.targets.mark_known(parse_ids(column).drop_nulls()).any() for column in frame)

    def _is_company_list(self, table: RawTable, target_values: pl.Series) -> bool:
        """Whether the supplier column names each row's own target, as in a master file of `vendor_id,name`."""
        query_field, supplier_field = QUERY_FIELDS["supplier"]
        headers = supplier_field.match_headers(table.frame.columns)
        if self.query_type != "supplier" or not headers or query_field.match_headers(table.frame.columns):
            return False
        sample = self._sample_known_targets(table.frame[headers[0]], target_values)
        is_same = self._build_target_matrix(sample["value"]).multiply(self._build_target_matrix(sample["target"]))
        return 2 * int(np.count_nonzero(is_same.sum(axis=1))) > len(sample)

    def _select_queries(self, table: RawTable, fields: tuple[FieldSpec, ...]) -> tuple[str, pl.Series]:
        """Return the field name and the values of the first query column in which the model knows any value."""
        columns = table.frame.columns
        candidates = [(field.name, headers) for field in fields if (headers := field.match_headers(columns))]
        for field_name, headers in candidates:
            if len(headers) > 1:
                raise InputError(
                    f"Any of {format_names(headers)} could be the query column of {table.name}. Keep only one."
                )
            values = parse_ids(table.frame[headers[0]])
            if self.queries.mark_known(values.drop_nulls(), field_name).any():
                return field_name, values
        field_name, headers = candidates[0]
        raise InputError(
            f"This model knows no {field_name} in column {headers[0]!r} of {table.name}. List those of "
            f"the fitted data, or remove the column to apply the rows to every {self.query_type}."
        )

    def _build_target_matrix(self, values: pl.Series) -> sparse.csr_array:
        """Return the matches with shape (values, targets)."""
        return count_pairs(*self.targets.match(values), (len(values), len(self.targets.vocabulary)))

    def _build_pair_list(self, pairs: pl.DataFrame, field_name: str) -> PairList:
        entries, entry_codes = Vocabulary.factorize(pairs["query"])
        entry_indices, matched_ids = self.queries.match(entries.ids, field_name)
        self._report_unknown(entries.ids, entry_indices, f"{self.query_type}s in that column")
        query_ids, query_codes = Vocabulary.factorize(matched_ids)
        query_entries = count_pairs(query_codes, entry_indices, (len(query_ids), len(entries)))

        values, value_codes = Vocabulary.factorize(pairs["target"])
        value_targets = self._build_target_matrix(values.ids)
        self._report_unknown(values.ids, value_targets.nonzero()[0], self._action_phrase)
        entry_values = count_pairs(entry_codes, value_codes, (len(entries), len(values)))
        return PairList(query_ids, query_entries, entry_values @ value_targets)


def _is_source(value: object) -> bool:
    """Whether `value` is a path object or a table. It checks the class, because a LazyFrame warns on `.columns`."""
    return isinstance(value, os.PathLike) or hasattr(type(value), "columns")
