"""The CSV, JSON Lines, Parquet and Excel writers."""

import csv
import io
import json
import zipfile

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from whynext.errors import InputError
from whynext.io.writers import to_csv_text, validate_table_path, write_table


@settings(derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.text(max_size=8), st.floats(allow_nan=False, allow_infinity=False))
def test_json_lines_and_parquet_are_lossless(tmp_path, text, number):
    rows = [{"id": text, "score": number, "parts": [{"signal": text, "value": number}]}]
    write_table(pl.DataFrame(rows), tmp_path / "a.jsonl")
    write_table(pl.DataFrame(rows), tmp_path / "a.parquet")
    assert json.loads((tmp_path / "a.jsonl").read_bytes()) == rows[0]
    assert pl.read_parquet(tmp_path / "a.parquet").to_dicts() == rows


def test_csv_escapes_only_strings_that_are_formulas():
    frame = pl.DataFrame({"=id": ["=1+1", " @x", "-5", "-5+A1", "a,\rb"], "n": [-1.5] * 5, "path": [["가"]] * 5})
    header, *rows = csv.reader(io.StringIO(to_csv_text(frame), newline=""))
    assert header == ["'=id", "n", "path"]
    assert [row[0] for row in rows] == ["'=1+1", "' @x", "-5", "'-5+A1", "a,\rb"]
    assert rows[0][1:] == ["-1.5", '["가"]']
    assert to_csv_text(frame.clear()) == "'=id,n,path\n"


def test_csv_has_a_byte_order_mark_only_if_it_is_not_ascii(tmp_path):
    for item_id, expected in [("가", "\ufeffid\n가\n"), ("a", "id\na\n")]:
        write_table(pl.DataFrame({"id": [item_id]}), tmp_path / "a.CSV")
        assert (tmp_path / "a.CSV").read_bytes() == expected.encode()


def test_excel_writes_strings_without_formulas_or_hyperlinks(tmp_path):
    texts = ["=1+1", "{=1+1}", "007", "https://shop.example"]
    write_table(pl.DataFrame({"=id": texts, "n": [1.5] * 4, "parts": [[1]] * 4}), tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as archive:
        sheet_xml = archive.read("xl/worksheets/sheet1.xml")
    assert b"<f" not in sheet_xml
    assert b"hyperlink" not in sheet_xml
    assert pl.read_excel(tmp_path / "a.xlsx").rows() == [(text, 1.5, "[1]") for text in texts]


@pytest.mark.parametrize("frame", [pl.select(n=pl.int_range(1_048_576)), pl.DataFrame({"text": ["a" * 40_000]})])
def test_rejected_write_preserves_the_existing_file(write_file, frame):
    path = write_file("existing", "a.xlsx")
    with pytest.raises(InputError, match="A sheet holds"):
        write_table(frame, path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["existing"]


def test_invalid_output_path_is_rejected(tmp_path):
    (tmp_path / "directory.csv").mkdir()
    for name, message in [("a.txt", "Use one of"), ("no/a.csv", "does not exist"), ("directory.csv", "is a folder")]:
        with pytest.raises(InputError, match=message):
            validate_table_path(tmp_path / name)


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet"])
def test_chunked_write_matches_single_write(tmp_path, extension):
    table = pl.DataFrame({"name": ["plain", "=1+1", "caf\xe9"], "list": [[1], [], [2, 3]]})
    single_path = tmp_path / f"single.{extension}"
    chunked_path = tmp_path / f"chunked.{extension}"
    write_table(table, single_path)
    write_table(iter([table[:0], table[:2], table[2:]]), chunked_path)

    def read_content(path):
        return pl.read_parquet(path).rows() if extension == "parquet" else path.read_bytes()

    assert read_content(chunked_path) == read_content(single_path)
    assert len(list(tmp_path.iterdir())) == 2
