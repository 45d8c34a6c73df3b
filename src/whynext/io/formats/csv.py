"""Reads delimited text (CSV, TSV and RecBole atomic files), with every column as a string.

Polars parses files that have no quotes and no ragged rows. Arrow parses the rest: unlike Polars, it reports a row that
is too short, and it accepts a literal quote, as in 12", inside an unquoted value.
"""

import csv
import io
import re
from collections.abc import Iterable
from functools import partial
from itertools import islice
from mmap import mmap
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from whynext.errors import InputError
from whynext.io import limits
from whynext.io.header import (
    MAX_HEADER_SEARCH_ROWS,
    HeaderScorer,
    deduplicate_headers,
    describe_skipped_lines,
    find_header,
)
from whynext.io.parsing.values import is_total
from whynext.io.table import RawTable

SNIFF_CHARACTER_COUNT = 1 << 20

_SCAN_CHUNK_BYTES = 1 << 20
_ARROW_BLOCK_BYTES = 1 << 24
_MAX_FOOTER_LINE_COUNT = 10
_MAX_NARROW_COLUMN_COUNT = 20
_MAX_ROW_EXCERPT_LENGTH = 80
_BLANK_CHARACTERS = ' \t\n"'
_DOS_EOF_MARKER = b"\x1a"
_FORMAT_NAMES = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_RECBOLE_HEADER = re.compile(r"(?i)\s*(?:[^\t\n:,]+:(?:token|float)(?:_seq)? *(?:\t|$))+\s*")

# A product description can exceed the default limit.
csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_BYTES))


class _Layout(NamedTuple):
    """A file's dialect and header."""

    separator: str
    uses_quoting: bool
    """False for RecBole atomic files, in which a quote is a literal character."""
    header: list[str]
    header_line_count: int
    """The number of lines up to and including the header."""
    messages: list[str]

    @property
    def format_name(self) -> str:
        return _FORMAT_NAMES[self.separator] if self.uses_quoting else "RecBole atomic file"

    @property
    def first_row_number(self) -> int:
        """The 1-based line number after the header."""
        return self.header_line_count + 1


def read_csv_text(text: str, name: str, score_header: HeaderScorer, encoding: str) -> RawTable:
    """Detect the layout of `text`, and return the rows below its header. Blank lines are skipped."""
    layout, sample_lines = _detect_layout(text, len(text), name, score_header)
    format_description = f"{layout.format_name}, {encoding}"
    data = text.encode()
    frame = _try_parse_with_polars(data, data, layout)
    if frame is not None:
        return RawTable(name, frame, format_description, layout.messages, row_numbers=layout.first_row_number)
    del data

    header_lines = sample_lines[: layout.header_line_count]
    body = text[sum(map(len, header_lines)) :]
    if not body.endswith("\n"):
        body += "\n"
    if layout.uses_quoting and f"{layout.separator} " in header_lines[-1]:
        # Remove the spaces between a separator and an opening quote, as in: a, "b, c"
        body = re.sub(rf'("[^"]*")|(?<=[{layout.separator}]) +(?=")', r"\1", body)
    frame, footer = _parse_with_arrow(body, name, layout)
    has_one_row_per_line = not footer and body.count("\n") == frame.height
    row_numbers = layout.first_row_number if has_one_row_per_line else partial(_compute_line_numbers, body, layout)
    return RawTable(name, frame, format_description, layout.messages, footer, row_numbers)


def read_csv_in_place(path: Path, data: mmap, sample: str, score_header: HeaderScorer) -> RawTable | None:
    """Parse a UTF-8 file without copying its text. Return None if it needs `decode_text` or the Arrow parser.

    Args:
        path: The file.
        data: A memory map of the file.
        sample: The decoded first lines of the file.
        score_header: Distinguishes the header from title lines.
    """
    layout, _ = _detect_layout(sample, len(data), str(path), score_header)
    has_bare_carriage_return = data.find(b"\r") >= 0 and re.search(rb"\r(?!\n)", data)
    if has_bare_carriage_return or data.find(b"\0") >= 0 or data[-1:] == _DOS_EOF_MARKER:
        return None
    frame = _try_parse_with_polars(path, data, layout)
    if frame is None:
        return None
    format_description = f"{layout.format_name}, UTF-8"
    return RawTable(str(path), frame, format_description, layout.messages, row_numbers=layout.first_row_number)


def _detect_layout(text: str, file_size: int, name: str, score_header: HeaderScorer) -> tuple[_Layout, list[str]]:
    """Return the layout with the best-scoring, then widest header, and the lines of `text` that were sampled.

    Also check the size limits, with the cell count extrapolated from the sample to `file_size`.
    """
    sample_lines = io.StringIO(text[:SNIFF_CHARACTER_COUNT], newline="").readlines()
    first_line = next((line for line in sample_lines if line.strip()), "")
    is_recbole = bool(_RECBOLE_HEADER.fullmatch(first_line))
    separators = ["\t"] if is_recbole else list(_FORMAT_NAMES)
    layouts = [_build_layout(sample_lines, separator, not is_recbole, score_header) for separator in separators]
    layout = max(layouts, key=lambda layout: (score_header(layout.header), len(layout.header)))

    limits.check_column_count(len(layout.header), name, limits.MAX_RAW_COLUMN_COUNT)
    if file_size > SNIFF_CHARACTER_COUNT and layout.header_line_count == len(sample_lines):
        raise limits.build_cell_size_error(f"The header of {name}")
    sample_cell_count = sum(line.count(layout.separator) + 1 for line in sample_lines)
    sample_size = sum(map(len, sample_lines))
    limits.check_cell_count(sample_cell_count * file_size // sample_size, name)
    return layout, sample_lines


def _build_layout(sample_lines: list[str], separator: str, uses_quoting: bool, score_header: HeaderScorer) -> _Layout:
    """Locate the header in `sample_lines`, assuming the given dialect."""
    reader = _create_reader(sample_lines, separator, uses_quoting, skipinitialspace=True)
    rows = []
    end_line_numbers = []
    for row in islice(reader, MAX_HEADER_SEARCH_ROWS):
        rows.append(row)
        end_line_numbers.append(reader.line_num)
    header_index = find_header(rows, score_header)
    messages = describe_skipped_lines(rows[:header_index])
    return _Layout(separator, uses_quoting, rows[header_index], end_line_numbers[header_index], messages)


def _create_reader(lines: Iterable[str], separator: str, uses_quoting: bool, **options: Any) -> Any:
    return csv.reader(
        lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if uses_quoting else csv.QUOTE_NONE, **options
    )


def _try_parse_with_polars(source: Path | bytes, data: mmap | bytes, layout: _Layout) -> pl.DataFrame | None:
    """Return the rows, or None unless each line is one unquoted row of the header's width.

    `data` is the content of `source`.
    """
    names = deduplicate_headers(layout.header)
    separator = layout.separator.encode()
    separators_per_row = len(names) - 1
    body_start = 0
    for _ in range(layout.header_line_count):
        body_start = data.find(b"\n", body_start) + 1 or len(data)

    def count_in_body(byte: bytes) -> int:
        # An mmap has no `count` method, and slicing it makes a copy.
        offsets = range(body_start, len(data), _SCAN_CHUNK_BYTES)
        return sum(data[offset : offset + _SCAN_CHUNK_BYTES].count(byte) for offset in offsets)

    if len(names) < 2 or data[-1:] == separator:
        return None
    if layout.uses_quoting and data.find(b'"', body_start) >= 0:
        return None
    if len(names) > _MAX_NARROW_COLUMN_COUNT and count_in_body(separator) < separators_per_row * count_in_body(b"\n"):
        return None  # Polars would pad every short line to the header's width.
    try:
        frame = pl.read_csv(
            source,
            has_header=False,
            skip_lines=layout.header_line_count,
            separator=layout.separator,
            quote_char=None,
            schema={str(index): pl.String for index in range(len(names))},
            glob=False,
        )
    except pl.exceptions.PolarsError:
        return None
    # A null in the last column is a short row or a blank value. The separator count distinguishes them.
    if frame[:, -1].has_nulls() and count_in_body(separator) != separators_per_row * frame.height:
        return None
    return frame.rename(dict(zip(frame.columns, names, strict=True)))


def _parse_with_arrow(body: str, name: str, layout: _Layout) -> tuple[pl.DataFrame, list[str]]:
    """Return the rows of `body`, and the footer lines that follow them."""
    names = deduplicate_headers(layout.header or [""])
    ragged_lines: list[str] = []

    def handle_invalid_row(row: Any) -> str:
        if row.text.strip(layout.separator + _BLANK_CHARACTERS):
            ragged_lines.append(row.text)
        return "skip" if len(ragged_lines) <= _MAX_FOOTER_LINE_COUNT else "error"

    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body.encode()),
            arrow_csv.ReadOptions(column_names=names, block_size=_ARROW_BLOCK_BYTES, use_threads=False),
            arrow_csv.ParseOptions(
                delimiter=layout.separator,
                quote_char='"' if layout.uses_quoting else False,
                newlines_in_values=layout.uses_quoting,
                invalid_row_handler=handle_invalid_row,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        _validate_rows(body, name, layout)
        raise
    frame = pl.DataFrame(table)
    # An unclosed quote consumes newlines, but does not always change a row's width.
    has_multiline_value = pl.any_horizontal(pl.all().str.contains("\n", literal=True).any())
    if ragged_lines or (layout.uses_quoting and '"' in body and frame.select(has_multiline_value).item()):
        _validate_rows(body, name, layout)
    return frame, ragged_lines


def _compute_line_numbers(body: str, layout: _Layout) -> pl.Series:
    """Return the 1-based line number at which each row starts, followed by that of each footer line."""
    reader = _create_reader(io.StringIO(body, newline=""), layout.separator, layout.uses_quoting)
    column_count = max(len(layout.header), 1)
    row_line_numbers = []
    footer_line_numbers = []
    line_number = layout.first_row_number
    for row in reader:
        if len(row) == column_count:
            row_line_numbers.append(line_number)
        elif "".join(row).strip(layout.separator + _BLANK_CHARACTERS):
            footer_line_numbers.append(line_number)
        line_number = layout.first_row_number + reader.line_num
    return pl.Series(row_line_numbers + footer_line_numbers, dtype=pl.Int64)


def _is_footer_row(row: list[str], column_count: int) -> bool:
    """Return whether the non-blank `row` is a single value, or a totals row that omits its blank values."""
    if len(row) == 1:
        return True
    first_value = next(value.strip() for value in row if value.strip())
    return len(row) < column_count and is_total(first_value)


def _validate_rows(body: str, name: str, layout: _Layout) -> None:
    """Raise `InputError` for the first malformed row. A footer of up to `_MAX_FOOTER_LINE_COUNT` lines is allowed.

    This is slow, so it runs only if the Arrow parser's result indicates a malformed row.
    """
    reader = _create_reader(io.StringIO(body, newline=""), layout.separator, layout.uses_quoting, strict=True)
    column_count = len(layout.header)
    line_number = layout.first_row_number
    # One for each ragged row. They are raised only if those rows are not a footer.
    error_messages: list[str] = []
    try:
        for row in reader:
            if "".join(row).strip():
                if len(row) != column_count:
                    excerpt = layout.separator.join(row)[:_MAX_ROW_EXCERPT_LENGTH]
                    error_messages.append(
                        f"Line {line_number} of {name} has {len(row)} cells, but the header has {column_count}: "
                        f"{excerpt!r}. Give each row all its cells, "
                        f"and put quotes around any cell that holds {layout.separator!r}."
                    )
                is_footer_too_long = len(error_messages) > _MAX_FOOTER_LINE_COUNT
                if error_messages and (not _is_footer_row(row, column_count) or is_footer_too_long):
                    raise InputError(error_messages[0])
            line_number = layout.first_row_number + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.build_cell_size_error(f"Line {line_number} of {name}") from None
        raise InputError(
            f"Line {line_number} of {name} opens a quote that is not closed at the end of its cell. "
            'Close it, and write a quote inside a quoted cell as "".'
        ) from None
