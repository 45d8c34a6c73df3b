"""Writes result tables. JSON Lines and Parquet are lossless; CSV and Excel are protected against formula injection."""

import codecs
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl
import xlsxwriter

from whynext.errors import InputError
from whynext.io.remote import RemotePath, resolve_location
from whynext.utils.atomic_write import replace_atomically, validate_output_path

type DropdownChoices = Mapping[str, Sequence[Sequence[str]]]
"""For each column that the user fills in, the allowed values of each row."""

_FILE_EXTENSIONS = (".csv", ".jsonl", ".parquet", ".xlsx")
_FORMULA_PATTERN = r"^(\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|[\t\r\n])"
_NUMBER_PATTERN = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"

# Excel's limits. The row count excludes the header.
_MAX_SHEET_ROW_COUNT = 1_048_575
_MAX_SHEET_COLUMN_COUNT = 16_384
_MAX_CELL_LENGTH = 32_767

# Column widths, in characters.
_MIN_TEXT_COLUMN_WIDTH = 18
_MAX_COLUMN_WIDTH = 70
_COLUMN_PADDING = 2
_WIDTH_SAMPLE_ROW_COUNT = 1000


def validate_table_path(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` if `write_table` cannot write to `path`, so that a caller can fail before expensive work."""
    location = resolve_location(path)
    if location.suffix.lower() not in _FILE_EXTENSIONS:
        raise InputError(f"The ending of {location} names no format. Use one of: {', '.join(_FILE_EXTENSIONS)}.")
    if isinstance(location, RemotePath):
        location.list_names()  # Raises if the store is unreachable or the bucket does not exist.
    else:
        validate_output_path(location)


def write_table(
    table: pl.DataFrame | Iterable[pl.DataFrame],
    path: str | os.PathLike[str],
    *,
    choices: DropdownChoices | None = None,
) -> None:
    """Write `table` to `path`. A local file is replaced atomically.

    Args:
        table: A frame, or an iterable of chunks. Chunks are streamed, except to Excel.
        path: A local path or URL. Its file extension selects the format.
        choices: Dropdown lists, which only Excel files support.
    """
    validate_table_path(path)
    location = resolve_location(path)
    if isinstance(location, RemotePath):
        with tempfile.TemporaryDirectory() as temporary_directory:
            local_path = Path(temporary_directory) / f"table{location.suffix}"
            write_table(table, local_path, choices=choices)
            location.upload(local_path)
        return
    chunks = [table] if isinstance(table, pl.DataFrame) else table
    extension = location.suffix.lower()
    with replace_atomically(location) as temporary_path:
        if extension == ".xlsx":
            _write_xlsx(pl.concat(chunks), temporary_path, choices or {})
        else:
            _STREAMING_WRITERS[extension](iter(chunks), temporary_path)


def to_csv_text(frame: pl.DataFrame, *, header: bool = True) -> str:
    """Return `frame` as CSV, with an apostrophe before each string that a spreadsheet would evaluate as a formula."""
    frame = _flatten_columns(frame)
    frames = [frame]
    if header:
        # The header is written as a data row, because two escaped column names could collide.
        frames.insert(0, pl.DataFrame([frame.columns], schema=frame.columns, orient="row"))
    escaped_strings = _escape_formulas(pl.col(pl.String))
    return "".join(rows.with_columns(escaped_strings).write_csv(include_header=False) for rows in frames)


def _escape_formulas(text: pl.Expr) -> pl.Expr:
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_NUMBER_PATTERN)
    return pl.when(is_formula).then(text.str.replace("^", "'")).otherwise(text)


def _flatten_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert nested columns to JSON strings, and other dtypes that a spreadsheet cell cannot hold to strings."""
    return pl.DataFrame([_flatten_column(column) for column in frame])


def _flatten_column(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        return _serialize_values(column, _serialize_json)
    if column.dtype in (pl.Binary, pl.Duration):
        return _serialize_values(column, str)
    if column.dtype in (pl.Categorical, pl.Enum):
        return column.cast(pl.String)
    return column


def _serialize_values(column: pl.Series, serialize: Callable[[object], str]) -> pl.Series:
    strings = [None if value is None else serialize(value) for value in column.to_list()]
    return pl.Series(column.name, strings, pl.String)


def _serialize_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _write_csv(chunks: Iterator[pl.DataFrame], path: Path) -> None:
    is_ascii = True
    with tempfile.TemporaryFile(dir=path.parent) as body, path.open("wb") as file:
        for index, chunk in enumerate(chunks):
            text = to_csv_text(chunk, header=index == 0)
            body.write(text.encode())
            is_ascii &= text.isascii()
        # Excel needs a byte order mark to detect UTF-8. ASCII output omits it, because it breaks simple parsers.
        if not is_ascii:
            file.write(codecs.BOM_UTF8)
        body.seek(0)
        shutil.copyfileobj(body, file)


def _write_jsonl(chunks: Iterator[pl.DataFrame], path: Path) -> None:
    binary_as_hex = pl.col(pl.Binary).bin.encode("hex")  # JSON has no binary type.
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk.with_columns(binary_as_hex).write_ndjson().encode())


def _write_parquet(chunks: Iterator[pl.DataFrame], path: Path) -> None:
    """Spill each chunk to an Arrow IPC file, then stream those into one Parquet file."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        chunk_paths = []
        for index, chunk in enumerate(chunks):
            chunk_path = Path(temporary_directory, str(index))
            chunk.write_ipc(chunk_path, compression="lz4")
            chunk_paths.append(chunk_path)
        pl.scan_ipc(chunk_paths, glob=False).sink_parquet(path)


def _write_xlsx(frame: pl.DataFrame, path: Path, choices: DropdownChoices) -> None:
    frame = _flatten_columns(frame)
    _check_sheet_limits(frame)
    options = {
        "constant_memory": True,
        "nan_inf_to_errors": True,
        "remove_timezone": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
    }
    with xlsxwriter.Workbook(path, options) as workbook:
        sheet = workbook.add_worksheet()
        # By default xlsxwriter converts some strings to formulas and hyperlinks.
        sheet.add_write_handler(str, lambda sheet, *arguments: sheet.write_string(*arguments))
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, frame.height, frame.width - 1)
        text_format = workbook.add_format({"text_wrap": True, "valign": "top"})
        for column_index, column in enumerate(frame):
            cell_format = text_format if column.dtype == pl.String else None
            sheet.set_column(column_index, column_index, _compute_column_width(column), cell_format)
            for row_index, allowed_values in enumerate(choices.get(column.name, []), 1):
                validation = {"validate": "list", "source": list(allowed_values)}
                sheet.data_validation(row_index, column_index, row_index, column_index, validation)
        sheet.write_row(0, 0, frame.columns, workbook.add_format({"bold": True}))
        for row_index, row in enumerate(frame.iter_rows(), 1):
            sheet.write_row(row_index, 0, row)


def _check_sheet_limits(frame: pl.DataFrame) -> None:
    max_length = frame.select(pl.max_horizontal(0, pl.col(pl.String).str.len_chars().max())).item()
    if frame.height > _MAX_SHEET_ROW_COUNT or frame.width > _MAX_SHEET_COLUMN_COUNT or max_length > _MAX_CELL_LENGTH:
        raise InputError(
            f"A sheet holds {_MAX_SHEET_ROW_COUNT:,} rows, and a cell {_MAX_CELL_LENGTH:,} characters. This result has "
            f"{frame.height:,} rows, and cells of up to {max_length:,}. Write it as .csv, .jsonl or .parquet."
        )


def _compute_column_width(column: pl.Series) -> float:
    """Return the width in characters. It is estimated from byte lengths, because Korean characters are double-width."""
    lengths = column.head(_WIDTH_SAMPLE_ROW_COUNT).cast(pl.String).str.len_bytes().drop_nulls().to_list()
    min_width = _MIN_TEXT_COLUMN_WIDTH if column.dtype == pl.String else 0
    return min(max(len(column.name), min_width, *lengths) + _COLUMN_PADDING, _MAX_COLUMN_WIDTH)


_STREAMING_WRITERS: dict[str, Callable[[Iterator[pl.DataFrame], Path], None]] = {
    ".csv": _write_csv,
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}
