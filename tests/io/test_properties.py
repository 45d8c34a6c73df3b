"""Property tests: tables round-trip through every format, and malformed input raises nothing but `InputError`."""

import csv
import gzip
import io
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from typing import NamedTuple

import polars as pl
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from whynext.errors import InputError
from whynext.io.parsing.datetimes import parse_datetimes
from whynext.io.parsing.values import is_negative, parse_numbers
from whynext.io.readers.events import read_catalog, read_events
from whynext.io.readers.id_lists import open_id_lists, select_ids
from whynext.io.readers.intentions import read_annotations
from whynext.io.readers.interactions import read_interactions, read_triples
from whynext.io.readers.invoices import read_invoices
from whynext.pipelines.inspection import inspect

DETERMINISTIC = settings(derandomize=True, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck))
INVOICE_HEADER = ["supplier", "buyer", "date", "amount"]
DATE_FORMATS = ("%Y-%m-%d", "%d %b %Y", "%B %d, %Y", "%Y%m%d", "%d.%m.%Y", "%Y년 %m월 %d일", "%Y-%m-%dT00:00:00Z")
AMOUNT_FORMATS = ("{:.2f}", "£{:,.2f}", "{:,.2f} USD")

RANDOM_IDS = st.text("abé0 ,;|\"\t\n'", min_size=1, max_size=5).filter(lambda text: text == text.strip())
IDS = st.sampled_from(["007", "7", "NA", "null", "=1+1"]) | RANDOM_IDS
INVOICE_LINES = st.tuples(IDS, IDS, st.dates(date(2001, 1, 1), date(2030, 1, 1)), st.integers(1, 10**9))


def encode_delimited(rows, draw):
    separator = draw(st.sampled_from(",;\t|"))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    line_ending = draw(st.sampled_from(["\n", "\r\n"]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, quoting=quoting, lineterminator=line_ending).writerows(rows)
    return buffer.getvalue().encode(encoding)


def encode_workbook(rows):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"strings_to_formulas": False, "in_memory": True}) as workbook:
        workbook.set_properties({"created": datetime(2024, 1, 31)})
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate(rows):
            sheet.write_row(row_index, 0, [7 if value == "7" else value for value in row])
    return buffer.getvalue()


def encode_parquet(rows):
    buffer = io.BytesIO()
    pl.DataFrame(rows[1:], schema=rows[0], orient="row").write_parquet(buffer)
    return buffer.getvalue()


def encode_json_lines(rows):
    return "".join(json.dumps(dict(zip(rows[0], row, strict=True))) + "\n" for row in rows[1:]).encode()


def build_text_strategy(fragments):
    """Return a strategy for concatenations of `fragments`."""
    return st.lists(st.sampled_from(fragments), max_size=24).map("".join)


@DETERMINISTIC
@given(st.lists(INVOICE_LINES, min_size=1, max_size=6), st.data())
def test_invoices_round_trip_through_every_file_format(write_file, invoice_lines, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    date_format = draw_choice(*DATE_FORMATS)
    amount_format = draw_choice(*AMOUNT_FORMATS)
    format_header = draw_choice(str, str.upper, " {} ".format)
    rows = [[format_header(header) for header in INVOICE_HEADER]]
    for supplier, buyer, invoice_date, cents in invoice_lines:
        rows.append([supplier, buyer, invoice_date.strftime(date_format), amount_format.format(cents / 100)])

    file_format = draw_choice("text", "text", "workbook", "parquet", "json")
    if file_format in ("text", "workbook"):
        blank_row_index = data.draw(st.integers(1, len(rows)))
        rows.insert(blank_row_index, draw_choice([], [""] * 4))
        title_rows = draw_choice([], [["Spend report"], []])
        totals_rows = draw_choice([], [["Total", "", "", "9.99"]])
        rows = title_rows + rows + totals_rows
    encoders = {"workbook": encode_workbook, "parquet": encode_parquet, "json": encode_json_lines}
    content = encoders[file_format](rows) if file_format in encoders else encode_delimited(rows, data.draw)
    compress = draw_choice(bytes, gzip.compress)

    result = read_invoices(write_file(compress(content)))
    expected = [(supplier, buyer, invoice_date, cents / 100) for supplier, buyer, invoice_date, cents in invoice_lines]
    assert result.frame.rows() == expected


@DETERMINISTIC
@given(st.lists(st.lists(st.text("AB07", min_size=1, max_size=10), min_size=1, max_size=12), min_size=1, max_size=4))
def test_amazon_m2_item_lists_round_trip(sessions):
    table = pl.DataFrame({"prev_items": [str(items).replace(",", "") for items in sessions]})
    frame = read_events(table).frame
    assert frame.group_by("session", maintain_order=True).agg("item")["item"].to_list() == sessions


class FuzzCase(NamedTuple):
    """`prefix` is followed by random `fragments` in a fuzzed file, and by `valid_suffix` in a valid one."""

    read: Callable
    prefix: str
    fragments: tuple[str, ...]
    valid_suffix: str
    """Has one `%d` for an id, which is read as the last value of `id_column`."""
    id_column: str
    valid_row_count: int


CSV_FRAGMENTS = (
    ",",
    ",",
    "\n",
    "\n",
    '"',
    " ",
    "a",
    "C1",
    "2",
    "-1",
    "Total",
    "1/2/24",
    "view",
    "void",
    "\t",
    ";",
    "é",
)
M2_FRAGMENTS = (",UK\n", ",DE\n", "[", "]", "'A'", " ", '"', "...", ",\n")
JSON_LINES_FRAGMENTS = ('{"session":', ',"item":', ',"time":', "1", "null", '"a"', "[", "]", "{}", "}\n", "\n")
JSON_ARRAY_FRAGMENTS = (',{"id":', ',"":', "1e999", "[1]", "{}", '"\\ud800"', "}", "]", "true")
FUZZ_CASES = [
    FuzzCase(read_events, "user,item,event\n", CSV_FRAGMENTS, "u,%d,view\n", "item", 1),
    FuzzCase(read_events, "invoice,item\n", CSV_FRAGMENTS, "1,%d\n", "item", 1),
    FuzzCase(read_invoices, "Report\nsupplier, buyer\na,b\n", CSV_FRAGMENTS, "a,%d\n", "buyer", 2),
    FuzzCase(read_catalog, "id\n", CSV_FRAGMENTS, "%d\n", "item", 1),
    FuzzCase(read_events, "prev_items,locale\n", M2_FRAGMENTS, "['A' '%d'],UK\n", "item", 2),
    FuzzCase(read_interactions, "0 1", ("1", "2", " ", "\n", "\t", "a"), "\n1 %d\n", "item", 2),
    FuzzCase(read_triples, "0 1 2", ("\n1 2 3", "4", " ", "\n"), "\n1 2 %d\n", "tail", 2),
    FuzzCase(read_events, '{"session": 1, "item": 2}\n', JSON_LINES_FRAGMENTS, '{"session":1,"item":%d}\n', "item", 2),
    FuzzCase(read_catalog, '[{"id": 1}', JSON_ARRAY_FRAGMENTS, ',{"id":%d}]', "item", 2),
]


def assert_every_row_is_kept_or_reported(result):
    dropped_count = sum(result.dropped_counts.values())
    assert result.read_row_count == result.frame.height + dropped_count
    is_reshaped = result.provenance.tables[0].original_row_indices is not None
    assert result.get_dropped_rows().height == dropped_count or is_reshaped


@settings(DETERMINISTIC, max_examples=300)
@given(st.sampled_from(FUZZ_CASES), st.data())
def test_parser_accepts_valid_text_and_counts_every_fuzzed_row_or_raises_input_error(write_file, case, data):
    fuzzed_suffix = data.draw(build_text_strategy(case.fragments))
    valid_id = data.draw(st.integers(3, 10**6))  # Differs from the ids in the prefixes.

    result = case.read(write_file(case.prefix + case.valid_suffix % valid_id))
    assert result.frame.height == result.read_row_count == case.valid_row_count
    assert result.frame[case.id_column][-1] == str(valid_id)
    assert_every_row_is_kept_or_reported(result)

    fuzzed_path = write_file(case.prefix + fuzzed_suffix)
    with suppress(InputError):
        assert_every_row_is_kept_or_reported(case.read(fuzzed_path))


def read_inspection_report(path):
    return str(inspect(path))


def read_id_list(path):
    ids = select_ids(open_id_lists(path)[0], lambda ids: ids.is_not_null().to_numpy(), in_stock=True)
    return ids.to_list()


def assert_events_are_accepted(path):
    assert "Read 2 rows and used 2." in read_inspection_report(path)
    assert read_id_list(path) == ["a", "b"]


def assert_annotations_are_accepted(path):
    [annotation] = read_annotations(path)
    assert annotation.session_id == "s"
    assert [intention.text for intention in annotation.intentions] == ["go camping"]


EVENT_ROWS = [["session", "item", "time"], ["s", "a", "2024-01-31"], ["s", "b", "2024-02-01"]]
ANNOTATION_ROWS = [["session_id", "intentions"], ["s", [{"text": "go camping"}]]]
VALID_FILES = {
    "workbook": (encode_workbook(EVENT_ROWS), assert_events_are_accepted),
    "parquet": (encode_parquet(EVENT_ROWS), assert_events_are_accepted),
    "json lines": (encode_json_lines(EVENT_ROWS), assert_events_are_accepted),
    "gzip": (gzip.compress(encode_json_lines(EVENT_ROWS), mtime=0), assert_events_are_accepted),
    "annotations": (encode_json_lines(ANNOTATION_ROWS), assert_annotations_are_accepted),
}


@settings(DETERMINISTIC, max_examples=180)
@given(st.sampled_from([*VALID_FILES, "empty"]), st.randoms(), st.binary(max_size=6), st.integers(0, 6))
def test_intact_file_is_accepted_and_corrupt_copy_raises_only_input_error(
    write_file, file_format, rng, noise, deleted_byte_count
):
    content = b""
    if file_format in VALID_FILES:
        content, assert_accepted = VALID_FILES[file_format]
        assert_accepted(write_file(content))

    start = rng.randint(0, len(content))
    end = start + rng.choice([deleted_byte_count, len(noise)])
    corrupt_path = write_file(content[:start] + noise + content[end:])
    for read in (read_inspection_report, read_annotations, read_id_list):
        with suppress(InputError):
            read(corrupt_path)


DIGIT_FRAGMENTS = ("1", "20", "2024", "99999999999")
SYMBOL_FRAGMENTS = ("-", "/", ".", ",", ":", " ", "T", "Z", "+", "jan", "pm", "(", ")", "e", "£", "٣")


@DETERMINISTIC
@given(st.lists(build_text_strategy(DIGIT_FRAGMENTS + SYMBOL_FRAGMENTS), max_size=4))
def test_datetime_and_number_parsers_return_a_value_or_null_for_any_string(values):
    strings = pl.Series(values, dtype=pl.String)
    numbers = parse_numbers(strings)
    assert len(parse_datetimes(strings).to_list()) == len(numbers) == len(values)
    assert is_negative(strings).filter(numbers < 0).all()
