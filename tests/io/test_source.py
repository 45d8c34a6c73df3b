"""Format, encoding, dialect and header detection, and the errors for malformed input."""

import csv
import gzip
import io
import json

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from whynext.errors import InputError
from whynext.io.readers.events import read_catalog, read_events
from whynext.io.readers.interactions import read_ground_truth, read_interactions, read_links, read_triples
from whynext.io.readers.invoices import read_invoices
from whynext.io.schema import validate_field_names

DETERMINISTIC = settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
VALID_CSV = 'supplier,buyer,amount\nAcme,Café Müller,1200.5\n007,"NA, Inc",3\nnull,NA,4\n'
EXPECTED_ROWS = [("Acme", "Café Müller", 1200.5), ("007", "NA, Inc", 3.0), ("null", "NA", 4.0)]


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        VALID_CSV.encode("utf-8-sig"),
        VALID_CSV.encode("utf-16"),
        VALID_CSV.replace("1200.5", "£1200.5").encode("cp1252"),
        gzip.compress(VALID_CSV.encode()),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace("é M", "é\xa0M"),
        VALID_CSV.replace("é", "e\u0301"),
        VALID_CSV.replace("\n007", "\n\n  \n,,\nsupplier,buyer,amount\n007"),
        "Spend by supplier\nSupplier:,all\n\n" + VALID_CSV + "Total,,1207.5\nEnd of report\n",
        'sep=;\n Vendor ;CUSTOMER;Amount (EUR)\nAcme;Café Müller;"1.200,50 €"\n007;NA, Inc;3\nnull;NA;4',
        'supplier, buyer, amount\nAcme, Café Müller, 1200.5\n007, "NA, Inc", 3\nnull, NA, 4\n',
    ],
)
def test_rows_are_independent_of_encoding_dialect_and_compression(write_file, content):
    result = read_invoices(write_file(content))
    assert result.frame.rows() == EXPECTED_ROWS
    assert result.read_row_count == 3 + sum(result.dropped_counts.values())


IDS = st.text("abNA07 ,;|\"\t\n'é가", min_size=1, max_size=6).filter(lambda text: text == text.strip())


@DETERMINISTIC
@given(
    st.lists(st.tuples(IDS, IDS), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "Report\n\n"]),
)
def test_ids_round_trip_through_any_csv_dialect(write_file, rows, separator, encoding, line_ending, title):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator=line_ending).writerows([("Query", "TARGET"), *rows])
    assert read_ground_truth(write_file(title + buffer.getvalue(), encoding=encoding)).frame.rows() == rows


FILE_PREFIXES = [b"", b"PAR1", b"PK\x03\x04", b"\x1f\x8b", b"{", b"[{", b"\xff\xfe", b"user,item,time,amount\n"]
FRAGMENTS = [
    b",",
    b",",
    b"\n",
    b'"',
    b"a",
    b"-1",
    b"1/2/24",
    b" ",
    b"\xe9",
    b"Total",
    b"9:30",
    b'"item":',
    b"}",
    b"1e99",
]


@settings(DETERMINISTIC, max_examples=200)
@given(
    st.sampled_from(FILE_PREFIXES),
    st.binary(max_size=40) | st.lists(st.sampled_from(FRAGMENTS), max_size=25).map(b"".join),
)
def test_arbitrary_bytes_are_parsed_or_raise_input_error(write_file, prefix, suffix):
    path = write_file(prefix + suffix)
    for read in (read_events, read_catalog):
        try:
            result = read(path)
        except InputError:
            continue
        assert result.read_row_count == result.frame.height + sum(result.dropped_counts.values())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("supplier,buyer\n", "no rows below"),
        ("supplier,buyer\na,\n", "Left out 1 row: no buyer"),
        ("supplier,shop\na,b\n", "'supplier', 'shop'.*--column buyer=NAME"),
        ("supplier,customer,client\na,b,c\n", "any of 'customer', 'client'.*--column buyer=NAME"),
        ("supplier,buyer,buyer\na,b,c\n", "any of 'buyer', 'buyer "),
        ("Title\nsupplier,buyer\na,b\nc,d,e\n", "Line 4 .* 3 cells"),
        ("supplier,buyer\na,b\nc\nd,e\n", "Line 3 .* 1 cells"),
        ('supplier,buyer\na,"b\nc,d\n', "Line 2 .* quote"),
        ('supplier,buyer\na,"b\nc,"d"\n', "Line 2 .* quote"),
        ("supplier,buyer\n1.23457E+12,b\n", "rounded"),
        ('{"supplier": "a", "buyer": "b"}\n{"supplier"\n', "Line 2"),
        (bytes(range(256)), "not text"),
        (gzip.compress(VALID_CSV.encode())[:-9], "damaged"),
        (b"PAR1 and no more", "damaged"),
    ],
)
def test_malformed_file_raises_input_error_with_the_reason(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_invoices(write_file(content))


def test_invalid_source_raises_input_error(tmp_path):
    for source, message in [(tmp_path, "folder"), (tmp_path / "x", "not exist"), ([], "No file"), (5, "not a table")]:
        with pytest.raises(InputError, match=message):
            read_invoices(source)


def test_encoding_is_detected_or_taken_from_the_option(write_file):
    korean_text = "공급자,구매자\n주식회사 가비아,서울특별시 성북구\n"
    assert read_invoices(write_file(korean_text, encoding="cp949")).frame.rows() == [
        ("주식회사 가비아", "서울특별시 성북구")
    ]
    accented_text = "item_id,title,colour\n1001,Goë Nébä-Goçvügü,red\n"
    assert read_catalog(write_file(accented_text)).frame["title"].item() == "Goë Nébä-Goçvügü"
    polish_path = write_file("query,target\nŁódź,b\n", encoding="cp1250")
    assert read_ground_truth(polish_path, encoding="cp1250").frame["query"].item() == "Łódź"
    for invalid_encoding in ("utf-8", "no-such"):
        with pytest.raises(InputError, match="--encoding"):
            read_ground_truth(polish_path, encoding=invalid_encoding)


def test_numeric_id_parses_to_the_same_string_in_every_format(write_file, tmp_path):
    frame = pl.DataFrame({"user": [8801234567890.0, 7.0], "item": ["007", "NA"]})
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_excel(tmp_path / "a.xlsx")
    sources = [
        tmp_path / "a.parquet",
        str(tmp_path / "a.xlsx"),
        write_file(frame.write_csv()),
        write_file('user,item\n"8,801,234,567,890",007\n7,NA\n', "formatted.csv"),
        write_file(frame.write_ndjson(), "a.jsonl"),
        write_file(json.dumps(frame.to_dicts(), indent=1), "a.json"),
        write_file('{"user": 8801234567890, "item": "007", "x": NaN}\n{"user": " 7", "item": "NA"}', "b.jsonl"),
        frame.lazy(),
        frame.to_arrow(),
        frame.to_pandas().set_index("user"),
        pd.DataFrame({"user": ["8801234567890", 7.0], "item": pd.Categorical(["007", "NA"])}),
    ]
    assert read_interactions(sources).frame.rows() == [("8801234567890", "007"), ("7", "NA")] * len(sources)


def test_workbook_sheets_with_the_best_header_are_concatenated(tmp_path):
    sheets = {
        "Notes": [["Read me"]],
        "May": [["Sales"], [], ["user", "item"], [1, "a"]],
        "June": [["user", "item"], [2, 3]],
    }
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        for title, rows in sheets.items():
            sheet = workbook.add_worksheet(title)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    result = read_interactions(tmp_path / "a.xlsx")
    assert result.frame.rows() == [("1", "a"), ("2", "3")]
    assert "read ['May', 'June']" in result.messages[0]
    assert "'Sales'" in result.messages[1]


def test_recbole_files_have_typed_headers_and_no_quoting(write_file):
    triples = write_file('head_id:token\trelation_id:token\ttail_id:token\n"a\tr, s\tb\n', "x.kg")
    assert read_triples(triples).frame.rows() == [('"a', "r, s", "b")]
    links = write_file("item_id:token\tentity_id:token\n1\tm.1\n", "x.link")
    assert read_links(links, columns={"item": "film", "user": "who"}).frame.rows() == [("1", "m.1")]


def test_column_options_map_headers_and_reject_invalid_names(write_file):
    path = write_file("From,To\na,b\n")
    assert read_interactions(path, columns={"user": "to", "item": "From"}).frame.rows() == [("b", "a")]
    with pytest.raises(InputError, match="no column 'who'"):
        read_interactions(path, columns={"user": "who", "item": "From"})
    with pytest.raises(InputError, match="named for two"):
        read_interactions(path, columns={"user": "To", "item": "To"})
    validate_field_names({"brand": "x", "session": "y"}, "sessions")
    with pytest.raises(InputError, match=r"'session' is not a column role.*supplier"):
        validate_field_names({"session": "y"}, "prospects")


def test_glob_patterns_expand_and_literal_paths_take_precedence(write_file, tmp_path):
    (tmp_path / "old [1]").mkdir()
    for name in ("b.csv", "a.csv", "[ab].csv", "old [1]/c.csv", "~$a.csv"):
        write_file(f"user,item\nu,{name}\n", name)

    def read_items(pattern):
        return read_interactions(tmp_path / pattern).frame["item"].to_list()

    assert read_items("*.csv") == ["[ab].csv", "a.csv", "b.csv"]
    assert read_items("[ab].csv") == ["[ab].csv"]
    assert read_items("[a-b].csv") == ["a.csv", "b.csv"]
    assert read_items("old [1]/*.csv") == read_items("**/c.csv") == ["old [1]/c.csv"]
    assert read_interactions(str(tmp_path / "?.csv"), by_source=True).frame["source"].to_list() == [0, 1]
    with pytest.raises(InputError, match="No file matches"):
        read_items("*.tsv")


@pytest.mark.parametrize(
    "last_lines",
    [
        "",
        "S,B,x\r\n",
        "S,B,x\rS,C,y\n",
        'S,"B, Ltd",x\n',
        "S,B,\n",
        "S,B,caf\xe9 cr\xe8me br\xfbl\xe9e\n",
        "Total\n",
        "\n\x1a",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_memory_mapped_reader_matches_general_reader_for_any_last_lines(write_file, monkeypatch, last_lines, encoding):
    path = write_file("Sales\nsupplier,buyer,item\n" + "Acme,Birch,plain flour\n" * 300 + last_lines, encoding=encoding)
    expected = read_invoices(path)
    monkeypatch.setattr("whynext.io.source._MMAP_THRESHOLD_BYTES", 0)
    monkeypatch.setattr("whynext.io.source.SNIFF_CHARACTER_COUNT", 1000)
    actual = read_invoices(path)
    assert actual.frame.equals(expected.frame)
    assert actual.summarize() == expected.summarize()


def test_short_totals_row_is_dropped_as_a_footer(write_file):
    result = read_invoices(write_file("supplier,buyer,item,amount\nA,B,flour,1\nA,C,salt,2\nTotal,3\n"))
    assert (result.frame.height, result.dropped_counts) == (2, {"text below the table": 1})


def test_file_without_the_named_header_falls_back_to_aliases(write_file):
    files = (write_file("supplier,Entuty\nA,B\n", "a.csv"), write_file("supplier,buyer\nA,C\n", "b.csv"))
    assert read_invoices(files, columns={"buyer": "Entuty"}).frame["buyer"].to_list() == ["B", "C"]
