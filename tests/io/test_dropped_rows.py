"""The report of dropped rows: their locations, reasons and original values."""

import polars as pl
import pytest
import xlsxwriter

from whynext.errors import InputError
from whynext.io.dropped_rows import write_dropped_rows
from whynext.io.readers.events import read_catalog, read_events
from whynext.io.readers.invoices import read_invoices


def test_dropped_rows_have_original_values_and_line_numbers(write_file):
    text = 'Spend\n\nsupplier,buyer,amount\na,"b\nc",1\n\n a , ,£2\na,b,(3)\nTotal,,0\nEnd of report\n'
    assert read_invoices(write_file(text)).get_dropped_rows().drop("file").rows() == [
        (7, "no buyer", " a ", " ", "£2"),
        (8, "return or credit note", "a", "b", "(3)"),
        (9, "totals row", "Total", None, "0"),
        (10, "text below the table", "End of report", None, None),
    ]


def test_provenance_is_preserved_when_rows_are_dropped_after_sorting(write_file):
    files = [
        write_file("session,item,position\ns,a,2\nt,b,1\ns,c,1\n", "a.csv"),
        write_file('\n{"session": "s", "item": "c"}', "b.jsonl"),
    ]
    result = read_events(files).drop_rows(pl.col("item") == "c", "discontinued")
    assert result.get_dropped_rows().select("file", "row", "cause", "item").rows() == [
        (str(files[0]), 4, "discontinued", "c"),
        (str(files[1]), 2, "discontinued", "c"),
    ]


def test_dropped_workbook_rows_have_sheet_title_and_row_number(tmp_path):
    path = tmp_path / "a.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        for title, first_row_index in (("May", 0), ("June", 2)):
            sheet = workbook.add_worksheet(title)
            for offset, row in enumerate([["supplier", "buyer"], ["a"], ["a", "b"]]):
                sheet.write_row(first_row_index + offset, 1, row)
    assert read_invoices(path).get_dropped_rows().select("file", "row").rows() == [
        (f"{path} [May]", 2),
        (f"{path} [June]", 4),
    ]


@pytest.mark.parametrize(
    ("extension", "read_report"), [("csv", pl.read_csv), ("parquet", pl.read_parquet), ("xlsx", pl.read_excel)]
)
def test_dropped_rows_of_several_results_are_written_to_one_file(write_file, tmp_path, extension, read_report):
    events_path = write_file("session,item,row\ns,a,1\n,b,x\n")
    results = [read_events(events_path), read_catalog(pl.DataFrame({"item": ["a", "a"], "price": [1, 2]}))]
    assert write_dropped_rows(results, tmp_path / f"out.{extension}") == 2
    rows = read_report(tmp_path / f"out.{extension}")
    assert rows.select("row", "cause", "item").rows() == [(3, "no session", "b"), (2, "item listed before", "a")]
    assert rows["row (column 6)"].to_list() == ["x", None]
    with pytest.raises(InputError, match="files that were read"):
        write_dropped_rows(results, events_path)
