"""Table type detection, the report and the cost estimate of `inspect`."""

import subprocess
import sys

import polars as pl
import pytest

from whynext.errors import InputError
from whynext.pipelines.inspection import inspect


def write_csv_files(directory, **text_by_name):
    for name, text in text_by_name.items():
        (directory / f"{name}.csv").write_text(text)
    return directory / "*.csv"


@pytest.mark.parametrize(
    ("text", "table_type", "job"),
    [
        ("InvoiceNo,StockCode,Description,CustomerID\n1,a,Mug,9\n", "events", "sessions"),
        ("user,item,time\nu,a,2024-01-01\n", "events", "sessions"),
        ("prev_items,locale\n['a' 'b'],UK\n", "events", "sessions"),
        ("Vendor,Customer,Product\na,b,c\n", "invoices", "prospects"),
        ("user_id,item_id\n1,2\n", "interactions", "graph"),
        ("0 1 2 3\n1 4\n", "interactions", "graph"),
        ("0 1 2\n0 1 3\n", "triples", None),
        ("sku,title,vendor,price\n1,Mug,Acme,2\n", "catalogue", None),
        ("company_id,name,industry\n1,Acme,C25\n", "companies", None),
        ("query,target\na,b\n", "test", None),
    ],
)
def test_table_type_and_job_are_detected_from_content(tmp_path, text, table_type, job):
    inspection = inspect(write_csv_files(tmp_path, file=text))
    assert (list(inspection.readings), inspection.job) == ([table_type], job)


def test_report_describes_events_and_catalog(tmp_path):
    events = "session;item;date;event\ns;a;2024-01-31;view\ns;b;2024-02-01;buy\nt;;2024-03-01;buy\n"
    files = write_csv_files(tmp_path, events=events, items="item,title\na,Mug\nb,Tea\nc,Pot\n")
    report = str(inspect(files, left_out=tmp_path / "out.parquet"))
    for expected_text in (
        "CSV with semicolons, UTF-8",
        "Read 3 rows and used 2",
        "1 session, 2 items",
        "1 view, 1 purchase",
        "2024-01-31 to 2024-02-01",
        "Estimate",
        "embedding 3 items",
        "9.5 GB",
    ):
        assert expected_text in report
    assert pl.read_parquet(tmp_path / "out.parquet").select("row", "cause").rows() == [(4, "no item")]
    assert "Downloads: none" in str(inspect(tmp_path / "events.csv"))


def test_time_estimate_grows_with_pair_count():
    pairs = pl.DataFrame({"supplier": range(100_000), "buyer": 1})
    small_estimate, large_estimate = (inspect(pairs[:count]).estimate()[0] for count in (100, 100_000))
    assert small_estimate.startswith("Time: about 10 seconds")
    assert 20 < int(large_estimate.split()[2]) < 90


@pytest.mark.parametrize(
    ("text", "message", "columns"),
    [
        ("Entuty,Supplier,Amount\nTrust,a,1\n", "Perhaps it is 'Entuty', which holds 'Trust'", {"buyer": "Entuty"}),
        ("Date,Supplier,Amount\n2024-01-01,a,1\n", "--column buyer==NAME", {"buyer": "=Trust"}),
        ("From,To\na,Trust\n", "No column .* is recognised", {"supplier": "From", "buyer": "To"}),
    ],
)
def test_error_suggests_a_working_column_option(tmp_path, text, message, columns):
    file = write_csv_files(tmp_path, file=text)
    with pytest.raises(InputError, match=message):
        inspect(file)
    assert inspect(file, columns=columns).readings["invoices"].frame["buyer"].item() == "Trust"


def test_command_escapes_control_characters_and_does_not_import_torch(tmp_path):
    write_csv_files(tmp_path, file="Who,buyer\na,b\n")
    file = (tmp_path / "file.csv").rename(tmp_path / "\x1b[2J.csv")
    script = (
        "import sys; from whynext.cli.inspect import inspect; "
        "inspect(sys.argv[1:], ['supplier=Who']); assert 'torch' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True, check=True)
    assert "1 supplier, 1 buyer, 1 pair" in process.stdout
    assert "\x1b" not in process.stdout
