"""The size limits on input files."""

import gzip
import io
import subprocess
import sys
import zipfile

import polars as pl
import pytest
import xlsxwriter

from whynext.errors import InputError
from whynext.io import limits
from whynext.io.readers.events import read_events

HEADER = "session,item\n"


def build_workbook(*cells):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["session", "item"])
        sheet.write_row(1, 0, ["s", "a"])
        for row, column, value in cells:
            sheet.write(row, column, value, workbook.add_format({"bold": True}))
    return buffer.getvalue()


def build_zip(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def build_repeated_parquet(text, row_count):
    buffer = io.BytesIO()
    pl.select(item=pl.repeat(text, row_count, dtype=pl.Enum([text]))).write_parquet(buffer)
    return buffer.getvalue()


LIMIT_CASES = {
    "cell": (lambda: HEADER + "s," + "a" * (limits.MAX_CELL_BYTES + 1) + "\n", "cell longer"),
    "unclosed quote": (lambda: HEADER + 's,"a\n' + "s,abcdefgh\n" * 110_000, "Line 2 .* cell longer"),
    "one line": (lambda: "a" * (limits.MAX_CELL_BYTES + 9), "cell longer"),
    "columns": (lambda: "a," * 2000 + HEADER + "1," * 2000 + "s,a\n", "2,002 columns"),
    "separators": (lambda: "," * 500_000 + "a\nb\n", "columns"),
    "keys": (lambda: "".join(f'{{"k{index}": 1}}\n' for index in range(3000)), "3,000 columns"),
    "nesting": (lambda: '{"item": ' + "[" * 100_000 + "]" * 100_000 + "}", "deeper"),
    "session": (lambda: HEADER + "t,a\n" + "s,a\n" * (limits.MAX_SESSION_EVENT_COUNT + 1), "'s' has 100,001 events"),
    "gzip": (lambda: gzip.compress(b"s,a\n" * (1 << 20)) * 40, "unpacks to more"),
    "xlsx": (lambda: build_zip("xl/worksheets/sheet1.xml", b" " * (65 << 20)), "unpacks to more"),
    "sheet dimensions": (lambda: build_workbook((1_000_000, 16_000, "x")), "stray cells"),
    "dictionary-encoded string": (lambda: build_repeated_parquet("x" * 900_000, row_count=20_000), "limit of 8 GB"),
    "archive": (lambda: build_zip("events.csv", HEADER), "zip archive"),
}


@pytest.mark.parametrize("case", LIMIT_CASES)
def test_input_that_exceeds_a_limit_is_rejected(write_file, case):
    build_content, message = LIMIT_CASES[case]
    with pytest.raises(InputError, match=message):
        read_events(write_file(build_content()))


def test_padding_quoted_brackets_and_blank_cells_do_not_count_toward_limits(write_file):
    padded_csv = "".join(line + "," * 16_382 + "\n" for line in ("session,item", "s,a"))
    quoted_brackets_json = '{"session": "s", "item": "a", "note": "' + '\\"[{' * 99 + '"}'
    for content in (padded_csv, quoted_brackets_json, build_workbook((1_000_000, 16_000, None))):
        assert read_events(write_file(content)).frame.rows() == [("s", "a")]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")
def test_address_space_limit_raises_input_error(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(3 << 30)
    pl.select(session=pl.repeat(None, 300_000_000, dtype=pl.Null)).write_parquet(tmp_path / "blank.parquet")
    script = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
from whynext import InputError
from whynext.io.readers.events import read_events
for name in ("large.csv", "blank.parquet"):
    try:
        read_events(name)
    except InputError as error:
        print(error)
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.count("does not fit in the memory") == 2
