"""Reads Excel workbooks, with every column as a string."""

import io
import re
import zipfile
import zlib
from typing import IO, NamedTuple

import fastexcel
import polars as pl

from whynext.errors import InputError
from whynext.io import limits
from whynext.io.files import build_empty_file_error
from whynext.io.header import (
    MAX_HEADER_SEARCH_ROWS,
    HeaderScorer,
    deduplicate_headers,
    describe_skipped_lines,
    find_header,
)
from whynext.io.table import RawTable

ZIP_SIGNATURE = b"PK\x03\x04"
XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"

# Captures the column letters and the row number of a <c> element that is not self-closing.
_NON_EMPTY_CELL = re.compile(rb"""<(?:\w+:)?c\s(?:[^<>]{0,200}\s)?r=["']([A-Z]{1,7})(\d{1,12})["'][^<>]*(?<!/)>""")
# Captures a cell's index into the shared string table.
_SHARED_STRING_REFERENCE = re.compile(rb"""t=["']s["'][^<>]{0,200}>\s*<(?:\w+:)?v>(\d{1,12})<""")
_SHARED_STRING_START = re.compile(rb"<(?:\w+:)?si\b")
_CORRUPT_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_CHUNK_BYTES = 1 << 22
# Chunks overlap, so that an XML element at a chunk boundary is still matched.
_CHUNK_OVERLAP_BYTES = 200
_XML_MEMORY_FACTOR = 2
_MEMORY_BYTES_PER_CELL = 64
_MAX_REASON_LENGTH = 200
_ALPHABET_SIZE = 26


class _Sheet(NamedTuple):
    frame: pl.DataFrame
    first_row_number: int
    """The 1-based sheet row of the first row of `frame`."""
    messages: list[str]


def read_workbook(data: bytes, name: str, score_header: HeaderScorer) -> RawTable:
    """Return the sheet with the highest `score_header`, concatenated with all sheets that have the same header."""
    if data.startswith(ZIP_SIGNATURE):
        _check_archive_limits(data, name)
    workbook = fastexcel.read_excel(data)
    sheets: dict[str, _Sheet] = {}
    for title in workbook.sheet_names:
        cells = workbook.load_sheet(title, header_row=None, skip_rows=0, dtypes="string").to_polars()
        if cells.height and cells.width:
            sheets[title] = _extract_table(cells, score_header)
    if not sheets:
        raise build_empty_file_error(name)

    header = max((sheet.frame.columns for sheet in sheets.values()), key=score_header)
    selected = {title: sheet for title, sheet in sheets.items() if sheet.frame.columns == header}
    messages = [f"Of the sheets {list(sheets)}, read {list(selected)}."] if len(sheets) > 1 else []
    messages += next(iter(selected.values())).messages
    row_numbers = pl.concat(
        pl.int_range(len(sheet.frame), eager=True) + sheet.first_row_number for sheet in selected.values()
    )
    return RawTable(
        name,
        pl.concat(sheet.frame for sheet in selected.values()),
        "Excel",
        messages,
        row_numbers=lambda: row_numbers,
        sheets=[(title, len(sheet.frame)) for title, sheet in selected.items()],
    )


def _extract_table(cells: pl.DataFrame, score_header: HeaderScorer) -> _Sheet:
    """Locate the header in a sheet's `cells`, and return the rows below it."""
    blank_row_count = cells.select(pl.any_horizontal(pl.all().is_not_null()).arg_max()).item() or 0
    sample_rows = [[cell or "" for cell in row] for row in cells.slice(blank_row_count, MAX_HEADER_SEARCH_ROWS).rows()]
    header_index = find_header(sample_rows, score_header)
    names = deduplicate_headers(sample_rows[header_index])
    first_row_index = blank_row_count + header_index + 1
    frame = cells.slice(first_row_index).rename(dict(zip(cells.columns, names, strict=True)))
    return _Sheet(frame, first_row_index + 1, describe_skipped_lines(sample_rows[:header_index]))


def _check_archive_limits(data: bytes, name: str) -> None:
    """Check the size limits of a zip-based workbook before it is parsed.

    The parser allocates a sheet's whole bounding box, so one cell at a high row and column could exhaust memory.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if not any(member.filename.lower().startswith(("xl/", "content.xml")) for member in members):
                raise InputError(f"{name} is a zip archive and not a workbook. Unpack it, and name the files in it.")
            decompressed_bytes = sum(member.file_size for member in members)
            if decompressed_bytes > limits.get_max_decompressed_bytes(len(data)):
                raise limits.build_decompression_error(name, len(data), "Save the sheet as CSV.")
            limits.check_available_memory(_XML_MEMORY_FACTOR * decompressed_bytes, name)
            shared_string_sizes = _measure_shared_strings(archive)
            for member in members:
                with archive.open(member) as stream:
                    _check_sheet_limits(stream, shared_string_sizes, name)
    except InputError:
        raise
    except _CORRUPT_ZIP_ERRORS as error:
        reason = str(error)[:_MAX_REASON_LENGTH]
        raise InputError(f"{name} is a damaged workbook ({reason}). Copy or export it again.") from None


def _measure_shared_strings(archive: zipfile.ZipFile) -> list[int]:
    """Return the size in bytes of each entry of the shared string table, XML markup included."""
    xml = b"".join(archive.read(member) for member in archive.infolist() if "sharedstrings" in member.filename.lower())
    return [len(entry) for entry in _SHARED_STRING_START.split(xml)[1:]]


def _check_sheet_limits(stream: IO[bytes], shared_string_sizes: list[int], name: str) -> None:
    """Scan a sheet's XML, and check its bounding box and the total size of the strings that it references."""
    row_count = 0
    column_count = 0
    text_bytes = 0
    overlap = b""
    while chunk := stream.read(_CHUNK_BYTES):
        xml = overlap + chunk
        overlap = chunk[-_CHUNK_OVERLAP_BYTES:]
        references = _NON_EMPTY_CELL.findall(xml)
        if not references:
            continue
        column_letters, row_numbers = map(set, zip(*references, strict=True))
        row_count = max(row_count, *map(int, row_numbers))
        column_count = max(column_count, *map(_parse_column_letters, column_letters))
        _check_sheet_dimensions(row_count, column_count, name)
        string_indices = map(int, _SHARED_STRING_REFERENCE.findall(xml))
        text_bytes += sum(shared_string_sizes[index] for index in string_indices if index < len(shared_string_sizes))
        limits.check_text_size(text_bytes, name)


def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based column number: A is 1, and AA is 27."""
    return sum((letter - ord("A") + 1) * _ALPHABET_SIZE**power for power, letter in enumerate(reversed(letters)))


def _check_sheet_dimensions(row_count: int, column_count: int, name: str) -> None:
    if row_count * column_count > limits.MAX_SHEET_CELL_COUNT:
        raise InputError(
            f"A sheet of {name} reaches row {row_count:,} and column {column_count:,}, and the limit is "
            f"{limits.MAX_SHEET_CELL_COUNT:,} cells. Delete any stray cells beyond the table, or save it as CSV."
        )
    limits.check_available_memory(_MEMORY_BYTES_PER_CELL * row_count * column_count, name)
