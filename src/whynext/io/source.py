"""Opens files and in-memory tables as `RawTable`s. A file's format is detected from its content."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, Protocol

import fastexcel
import polars as pl
import pyarrow as pa

from whynext.errors import InputError
from whynext.io import limits
from whynext.io.encoding import decode_text
from whynext.io.files import build_corrupt_file_error, find_files, read_bytes
from whynext.io.formats.csv import SNIFF_CHARACTER_COUNT, read_csv_in_place, read_csv_text
from whynext.io.formats.excel import XLS_SIGNATURE, ZIP_SIGNATURE, read_workbook
from whynext.io.formats.json import read_json
from whynext.io.formats.kgat import is_kgat_text, read_kgat_text
from whynext.io.formats.parquet import PARQUET_SIGNATURE, read_parquet
from whynext.io.header import MAX_HEADER_SEARCH_ROWS, HeaderScorer, deduplicate_headers
from whynext.io.parsing.values import evaluate_streaming
from whynext.io.remote import RemotePath
from whynext.io.table import RawTable


class ArrowTable(Protocol):
    """A pandas or Arrow table, or any other object that implements the Arrow C stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type Source = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | ArrowTable | RawTable | RemotePath
type Sources = Source | Sequence[Source]

_WORKBOOK_SIGNATURES = (ZIP_SIGNATURE, XLS_SIGNATURE)
_BINARY_SIGNATURES = (PARQUET_SIGNATURE, *_WORKBOOK_SIGNATURES)
_JSON_START = re.compile(r"\s*(\[\s*)?\{")
_CSV_OR_JSON_DELIMITER = re.compile(r'[,;|\t"{:]')
_POLARS_COLUMN_SELECTOR = re.compile(r"(?s)\^.*\$|\*")
_MMAP_THRESHOLD_BYTES = 16 << 20
_MAX_HEADER_EXCERPT_LENGTH = 50
_CORRUPT_FILE_ERRORS = (
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    fastexcel.FastExcelError,
    pa.ArrowException,
)


def open_tables(sources: Sources, score_header: HeaderScorer, encoding: str | None) -> list[RawTable]:
    """Return one table for each file or in-memory table. `score_header` distinguishes the header from title lines."""
    return [_open_table(source, score_header, encoding) for source in _expand_sources(sources)]


def open_list(source: Source, score_header: HeaderScorer) -> RawTable:
    """Open a table that may be empty, or may have one value per line and no header. Glob matches are concatenated."""
    tables = [_open_single_list(match, score_header) for match in _expand_sources(source)]
    frame = pl.concat([table.frame for table in tables], how="diagonal_relaxed")
    return replace(tables[0], name=", ".join(table.name for table in tables), frame=frame)


def _expand_sources(sources: Sources) -> list[Source]:
    """Return `sources` as a list, with each path or glob pattern replaced by its files."""
    source_list = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    if not source_list:
        raise InputError("No file was given. Name at least one.")
    expanded: list[Source] = []
    for source in source_list:
        if isinstance(source, str | os.PathLike):
            expanded.extend(find_files(source))
        else:
            expanded.append(source)
    return expanded


def _open_single_list(source: Source, score_header: HeaderScorer) -> RawTable:
    if isinstance(source, Path | RemotePath):
        text_list = _read_headerless_list(source, score_header)
        if text_list is not None:
            return text_list
    table = _open_table(source, score_header, None, allow_empty=True)
    if table.sheets and not score_header(table.frame.columns):
        # The workbook has no header, so the row that was parsed as one is data.
        first_row = pl.DataFrame([table.frame.columns], schema=table.frame.columns, orient="row")
        return replace(table, frame=pl.concat([first_row, table.frame]))
    return table


def _read_headerless_list(path: Path | RemotePath, score_header: HeaderScorer) -> RawTable | None:
    """Read one value per line, without CSV quotes. Return None if the file is binary or has a recognized header."""
    data = read_bytes(path)
    if data.startswith(_BINARY_SIGNATURES):
        return None
    lines = decode_text(data, str(path), None)[0].split("\n")
    for line in lines[:MAX_HEADER_SEARCH_ROWS]:
        if score_header(_CSV_OR_JSON_DELIMITER.split(line, maxsplit=limits.MAX_COLUMN_COUNT)):
            return None
    values = pl.Series("", lines).str.strip_chars().str.replace(r'^"(.*)"$', "$1").str.replace_all('""', '"')
    return RawTable(str(path), values.to_frame(), "a list")


def _open_table(
    source: Source, score_header: HeaderScorer, encoding: str | None, *, allow_empty: bool = False
) -> RawTable:
    if isinstance(source, RawTable):
        return source
    name = str(source) if isinstance(source, Path | RemotePath) else "the table"
    try:
        if isinstance(source, Path | RemotePath):
            table = _read_file(source, score_header, encoding)
        else:
            table = RawTable(name, _convert_to_polars(source), "in memory")
    except MemoryError:
        raise limits.build_memory_error(name) from None
    except _CORRUPT_FILE_ERRORS as error:
        raise build_corrupt_file_error(name, error) from None
    if table.frame.is_empty() and not allow_empty:
        raise InputError(f"{name} has no rows below its header. Export it again, with its rows.")
    table = replace(table, frame=_drop_padding_columns(_escape_selector_headers(table.frame)))
    _check_limits(table)
    return table


def _escape_selector_headers(frame: pl.DataFrame) -> pl.DataFrame:
    """Append a space to each header that Polars would interpret as a regex or wildcard selector."""
    return frame.rename({header: f"{header} " for header in frame.columns if _POLARS_COLUMN_SELECTOR.fullmatch(header)})


def _drop_padding_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Drop the columns after the first that have neither a header nor a value, which spreadsheets export."""
    unnamed = [column for column in frame[:, 1:] if column.name.startswith("(column ") and column.dtype == pl.String]
    return frame.drop(column.name for column in unnamed if not column.max())


def _check_limits(table: RawTable) -> None:
    """Check the column count, the size of each string value, and the total size of the strings."""
    limits.check_column_count(table.frame.width, table.name)
    if not table.has_header:  # A long KGAT line is a list of short ids, not one value.
        return
    total_bytes = 0
    for column in table.frame.select(pl.col(pl.String, pl.Categorical, pl.Enum)):
        lengths = pl.first().str.len_bytes() if column.dtype == pl.String else pl.first().cat.len_bytes()
        statistics = evaluate_streaming(column, lengths.max().fill_null(0), lengths.cast(pl.Int64).sum())
        max_bytes, column_bytes = statistics.row(0)
        if max_bytes > limits.MAX_CELL_BYTES:
            raise limits.build_cell_size_error(f"Column {column.name[:_MAX_HEADER_EXCERPT_LENGTH]!r} of {table.name}")
        total_bytes += column_bytes
    limits.check_text_size(total_bytes, table.name)


def _read_file(path: Path | RemotePath, score_header: HeaderScorer, encoding: str | None) -> RawTable:
    """Detect the format from the content, because exports often have the wrong file extension."""
    if isinstance(path, Path) and not encoding and (table := _try_read_large_csv(path, score_header)):
        return table
    name = str(path)
    data = read_bytes(path)
    if data.startswith(PARQUET_SIGNATURE):
        return RawTable(name, read_parquet(data, name), "Parquet")
    if data.startswith(_WORKBOOK_SIGNATURES):
        return read_workbook(data, name, score_header)
    text, encoding = decode_text(data, name, encoding)
    del data  # Lowers peak memory: the parsers make further copies of `text`.
    if _JSON_START.match(text):
        return read_json(text, name, encoding)
    if is_kgat_text(text):
        return read_kgat_text(text, name, encoding)
    return read_csv_text(text, name, score_header, encoding)


def _try_read_large_csv(path: Path, score_header: HeaderScorer) -> RawTable | None:
    """Fast path for a large UTF-8 CSV file, for which decoding and re-encoding costs more than parsing.

    Return None for any other file and on any error, which the general path then reports.
    """
    with suppress(OSError, ValueError, InputError):
        if not (path.is_file() and _MMAP_THRESHOLD_BYTES < path.stat().st_size <= limits.MAX_FILE_BYTES):
            return None
        with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            sample_end = data.rfind(b"\n", 0, 2 * SNIFF_CHARACTER_COUNT) + 1
            sample, encoding = decode_text(data[:sample_end], str(path), None)
            if encoding == "UTF-8" and not (_JSON_START.match(sample) or is_kgat_text(sample)):
                return read_csv_in_place(path, data, sample, score_header)
    return None


def _convert_to_polars(table: Any) -> pl.DataFrame:
    if isinstance(table, pl.DataFrame | pl.LazyFrame):
        return table.lazy().collect()
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        return _convert_pandas_frame(table)
    if hasattr(table, "__arrow_c_stream__"):
        return pl.DataFrame(table)
    raise InputError(f"A {type(table).__name__} is not a table. Give a path, or a Polars, pandas or Arrow table.")


def _convert_pandas_frame(frame: Any) -> pl.DataFrame:
    """Convert a pandas DataFrame. Its index becomes columns if it has a named level that is not a column already."""
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    headers = deduplicate_headers([str(header) for header in frame.columns])
    return pl.DataFrame({header: _convert_pandas_series(frame.iloc[:, index]) for index, header in enumerate(headers)})


def _convert_pandas_series(column: Any) -> pl.Series:
    try:
        return pl.Series(pa.array(column, from_pandas=True))
    except pa.ArrowException, OverflowError:  # The column mixes numbers and strings.
        strings = column.map(_format_value, na_action="ignore")
        return pl.Series(pa.array(strings, from_pandas=True))


def _format_value(value: object) -> str:
    """Return `str(value)`, without the ".0" of an integral float."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
