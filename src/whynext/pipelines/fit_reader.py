"""Reads the input files of a fit, and combines their rows with the saved ones."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from whynext.data.tables import TrainingTables
from whynext.io.dropped_rows import write_dropped_rows
from whynext.io.merge.duplicates import describe_duplicates, drop_duplicates
from whynext.io.merge.files import MergeResult, merge_files
from whynext.io.merge.schema import SAVED_SOURCE, DocumentSchema
from whynext.io.reader import ReadResult
from whynext.io.remote import resolve_location
from whynext.io.source import Sources
from whynext.io.writers import validate_table_path
from whynext.settings import Settings
from whynext.utils.progress import FitLog, log


@dataclass
class FitReader:
    """Reads the files of one fit with its `settings`, and adds a summary of each to `fit_log`."""

    settings: Settings
    fit_log: FitLog
    dropped_rows_path: str | os.PathLike[str] | None
    read_results: list[ReadResult] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.dropped_rows_path is not None:
            validate_table_path(self.dropped_rows_path)

    def read_table(
        self, title: str, read_function: Callable[..., ReadResult], source: Sources, **options: Any
    ) -> ReadResult:
        """Read `source` with `read_function`, and log its summary under `title`."""
        read_result = self._read_source(read_function, source, options)
        self._record_result(title, read_result)
        return read_result

    def merge_documents(
        self,
        title: str,
        read_function: Callable[..., ReadResult],
        source: Sources,
        saved_tables: TrainingTables,
        schema: DocumentSchema,
        **options: Any,
    ) -> MergeResult:
        """Read the invoices or events in `source` with `read_function`, and merge them into `saved_tables`."""
        options |= {"by_source": True}
        merge_result = merge_files(self._read_source(read_function, source, options), saved_tables, schema)
        self._record_result(title, merge_result.reading)
        return merge_result

    def write_dropped_rows(self) -> None:
        """Write the dropped rows, if a path is set, and release the files' raw values. Call it after the last read."""
        if self.dropped_rows_path is not None:
            row_count = write_dropped_rows(self.read_results, self.dropped_rows_path)
            log.info(f"Wrote the {row_count:,} rows left out to {resolve_location(self.dropped_rows_path)}.")
        self.read_results.clear()

    def _read_source(
        self, read_function: Callable[..., ReadResult], source: Sources, options: dict[str, Any]
    ) -> ReadResult:
        defaults = {"columns": self.settings.columns, "encoding": self.settings.encoding}
        return read_function(source, **(defaults | options))

    def _record_result(self, title: str, read_result: ReadResult) -> None:
        self.fit_log.add_with_title(title, read_result.summarize())
        self.read_results.append(read_result)


def append_without_duplicates(saved_rows: pl.DataFrame | None, new_rows: pl.DataFrame, fit_log: FitLog) -> pl.DataFrame:
    """Append `new_rows`, whose column `source` identifies each row's file, to `saved_rows`.

    A row is kept as many times as it occurs in the one file that has it most often. So rows in overlapping exports
    count once, and identical rows within one export all count.
    """
    rows = new_rows
    if saved_rows is not None:
        rows = pl.concat([saved_rows.with_columns(source=SAVED_SOURCE), new_rows], how="diagonal_relaxed")
    if rows["source"].min() == rows["source"].max():
        return rows.drop("source")
    rows, duplicate_count = drop_duplicates(rows.with_row_index("row"))
    if duplicate_count:
        fit_log.add(describe_duplicates(duplicate_count, has_saved_rows=saved_rows is not None))
    return rows.drop("row", "source")


def upsert_rows(saved_rows: pl.DataFrame | None, new_rows: pl.DataFrame, key_column: str) -> pl.DataFrame:
    """Return the `saved_rows` whose key is not in `new_rows`, followed by `new_rows`."""
    if saved_rows is None:
        return new_rows
    unchanged_rows = saved_rows.join(new_rows, on=key_column, how="anti", maintain_order="left")
    return pl.concat([unchanged_rows, new_rows], how="diagonal_relaxed")
