"""Voids, corrections and restatements across files, on synthetic invoices and orders."""

from datetime import date, timedelta

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whynext.errors import InputError
from whynext.pipelines.fit_reader import FitReader
from whynext.pipelines.ingest import read_prospects_tables, read_sessions_tables
from whynext.pipelines.inspection import inspect
from whynext.settings import ProspectSettings, SessionSettings
from whynext.utils.progress import FitLog

DAY = date(2025, 3, 14)
ORDER_HEADERS = {"invoice": "order_id", "buyer": "customer_id"}


def build_lines(number, items, *, supplier="Ash", buyer="Elm", day=DAY, status="paid"):
    """`items` is such as "a b:25": an item and its amount, which by default differs from item to item."""
    rows = []
    for line in items.split():
        item, _, amount = line.partition(":")
        amount = float(amount or ord(item[0]))
        rows.append((supplier, buyer, number, day, item, amount, status))
    return pl.DataFrame(rows, ["supplier", "buyer", "invoice", "date", "item", "amount", "status"], orient="row")


def build_export(*documents, prefix="F"):
    """Put `documents` between two other invoices, so that the file truncates none of them."""
    return pl.concat([build_lines(f"{prefix}1", "y"), *documents, build_lines(f"{prefix}2", "z")], how="diagonal")


class MergeRunner:
    """Reads invoice tables as invoices, or as orders."""

    def __init__(self, name):
        self.is_orders = name == "orders"
        self.fit_log = FitLog(silent=True)

    def convert(self, file):
        return file.drop("supplier").rename(ORDER_HEADERS, strict=False) if self.is_orders else file

    def read(self, files, rows=None, dropped_rows_path=None, **options):
        self.fit_log = FitLog(silent=True)
        settings_class = SessionSettings if self.is_orders else ProspectSettings
        reader = FitReader(settings_class(**options), self.fit_log, dropped_rows_path)
        read_rows = read_sessions_tables if self.is_orders else read_prospects_tables
        rows = read_rows(reader, rows or {}, [self.convert(file) for file in files])
        reader.write_dropped_rows()
        return rows

    def read_in_sequence(self, files):
        rows = {}
        for file in files:
            rows = self.read([file], rows)
        return rows

    def get_sales(self, rows):
        return rows["events"].rename({"session": "invoice", "user": "buyer"}) if self.is_orders else rows["lines"]

    def merge(self, *files):
        return self.get_sales(self.read(files))

    def merge_and_verify(self, *files):
        """Return the sales, having checked that a fit equals the updates and that no file changes them again."""
        rows = self.read_in_sequence(files)
        assert_same_tables(self.read(files), rows, ordered=False)
        for file in files:
            assert_same_tables(self.read([file], rows), rows)
        return self.get_sales(rows)

    def merge_items(self, *files, verify=False):
        """Return the items of document 7."""
        sales = self.merge_and_verify(*files) if verify else self.merge(*files)
        return "".join(sorted(sales.filter(invoice="7")["item"]))

    @property
    def report(self):
        return " ".join(self.fit_log)


def assert_same_tables(actual, expected, *, ordered=True):
    assert actual.keys() == expected.keys()
    for name, table in expected.items():
        if ordered:
            assert actual[name].equals(table), name
        else:
            assert actual[name].select(table.columns).sort(table.columns).equals(table.sort(table.columns)), name


@pytest.fixture(params=["invoices", "orders"])
def runner(request):
    return MergeRunner(request.param)


@pytest.fixture
def invoices():
    return MergeRunner("invoices")


@pytest.fixture
def orders():
    return MergeRunner("orders")


@pytest.mark.parametrize("status", ["Voided", "wc-cancelled", "refunded"])
def test_void_removes_the_sale_in_either_file_order(runner, status):
    sales = build_export(build_lines("7", "a b"))
    voids = build_lines("7", "a b", status=status)
    assert runner.merge_items(sales, voids) == ""
    assert "Left out 2 rows: voided in another file" in runner.report
    assert runner.merge_items(build_export(voids), sales, verify=True) == ""
    assert runner.get_sales(runner.read([voids, sales])).height == 2


@pytest.mark.parametrize(
    ("void", "expected"),
    [
        (build_lines("7", "a", status="void"), ""),
        (build_lines("7", "a:0 b:0", status="void"), ""),
        (build_lines("7", "a:-97 b:-98", status="cancelled"), ""),
        (build_lines("7", "a b c", status="void"), ""),
        (build_lines("7", "a c", status="void"), ""),
        (build_lines("7", "a", status="void").select("supplier", "invoice", "status"), ""),
        (build_lines("7", "a b", status="void", day=DAY + timedelta(20)), ""),
        (build_lines("7", "a", status="cancelled"), "b"),
        (build_lines("7", "a", status="cancelled").rename({"status": "order_status"}), ""),
        (build_lines("7", "a", status="refunded"), "b"),
        (pl.concat([build_lines("7", "a"), build_lines("7", "b", status="void")]), "a"),
        (build_lines("7", "a b", status="void", day=date(2026, 3, 1)), "ab"),
        (build_lines("7", "a b", status="void", day=DAY - timedelta(3)), "ab"),
        (build_lines("7", "c", status="void", day=DAY + timedelta(20)), "ab"),
        (build_lines("7", "a b", status="void", buyer="Oak"), "ab"),
    ],
)
def test_void_scope_depends_on_status_lines_date_and_party(runner, void, expected):
    assert runner.merge_items(build_export(build_lines("7", "a b")), void) == expected


def test_undated_void_of_a_number_used_in_two_years_is_reported(runner):
    sales = build_export(build_lines("7", "a"), build_lines("7", "a", day=date(2024, 3, 14)))
    assert runner.merge_items(sales, build_lines("7", "a", status="void").drop("date")) == "aa"
    assert "Kept 2 rows where it is unclear" in runner.report
    assert "such as '7'" in runner.report


def test_void_does_not_remove_next_years_document(runner):
    void = build_lines("7", "a", status="void").select("supplier", "invoice", "status")
    next_year = build_lines("7", "a", day=date(2026, 3, 14))
    rows = runner.read_in_sequence([build_export(build_lines("7", "a")), void, next_year])
    assert runner.get_sales(rows).filter(invoice="7").height == 1


def test_other_issuers_number_is_another_invoice(invoices):
    other_void = build_lines("7", "a", supplier="Birch", status="void")
    assert invoices.merge_items(build_export(build_lines("7", "a")), other_void) == "a"
    assert invoices.merge_items(build_export(build_lines("7", "a")), build_lines("7", "a:5", supplier="Birch")) == "aa"


def test_cancelled_installment_keeps_the_previous_ones(invoices):
    paid = [build_lines("7", "a", day=DAY + timedelta(80 * index)) for index in range(2)]
    void = build_lines("7", "a", day=DAY + timedelta(160), status="void")
    assert invoices.merge_items(build_export(*paid), void) == "aa"


@pytest.mark.parametrize(
    "credit",
    [
        build_lines("7", "a:-97"),
        build_lines("7", "a:-97", status="refunded"),
        build_lines("7", "a").with_columns(document_type=pl.lit("Credit Note")),
        build_lines("7", "a", status="void").with_columns(document_type=pl.lit("Credit Note")),
        build_lines("7", "a", status="draft"),
    ],
)
def test_credit_note_or_draft_with_the_invoices_number_voids_nothing(runner, credit):
    assert runner.merge_items(build_export(build_lines("7", "a")), build_export(credit, prefix="G")) == "a"


def test_draft_counts_once_it_is_issued(runner):
    assert runner.merge_items(build_export(build_lines("7", "a", status="draft")), build_lines("7", "a")) == "a"


@pytest.mark.parametrize(("reissued", "expected"), [("a b", "ab"), ("a c", "ac"), ("c", "c")])
def test_void_and_reissue_in_one_file_keep_the_reissue(runner, reissued, expected):
    sales = build_export(build_lines("7", "a b"))
    reissue = pl.concat([build_lines("7", "a b", status="void"), build_lines("7", reissued)])
    assert runner.merge_items(sales, reissue, verify=True) == expected
    assert runner.merge_items(reissue, sales) == expected


@pytest.mark.parametrize("overlap", [0, 1])
def test_reissue_split_by_a_row_limit_keeps_its_unchanged_lines(runner, overlap):
    lines = build_export(build_lines("7", "a b", status="void"), build_lines("7", "c b"))
    assert runner.merge_items(lines[:4], lines[4 - overlap :]) == "bc"


def test_reissue_in_a_later_file_counts(runner):
    files = [build_export(build_lines("7", "a b")), build_lines("7", "a b", status="void"), build_lines("7", "a c")]
    assert runner.merge_items(*files, verify=True) == "ac"


@pytest.mark.parametrize(
    ("later_file", "expected"),
    [
        (build_lines("7", "a b:25"), [("Elm", "a", 97), ("Elm", "b", 25)]),
        (build_lines("7", "a:1 b:2"), [("Elm", "a", 1), ("Elm", "b", 2)]),
        (build_lines("7", "c:97 d:98"), [("Elm", "c", 97), ("Elm", "d", 98)]),
        (build_lines("7", "a b", buyer="Oak"), [("Oak", "a", 97), ("Oak", "b", 98)]),
        (build_lines("7", "a b:25", buyer="Oak"), [("Oak", "a", 97), ("Oak", "b", 25)]),
    ],
)
def test_correction_replaces_the_invoice(invoices, later_file, expected):
    sales = invoices.merge(build_export(build_lines("7", "a b")), later_file)
    assert sales.filter(invoice="7").select("buyer", "item", "amount").rows() == expected


def test_corrected_customer_replaces_the_order(orders):
    sales = orders.merge(build_export(build_lines("7", "a b")), build_lines("7", "a b", buyer="Oak"))
    assert sales.filter(invoice="7")["buyer"].to_list() == ["Oak", "Oak"]


def test_corrected_attribute_replaces_the_line(invoices):
    files = [build_export(build_lines("7", "a")).with_columns(buyer_industry=pl.lit(code)) for code in ("11", "22")]
    assert invoices.merge(*files).filter(invoice="7")["buyer_industry"].to_list() == ["22"]


@pytest.mark.parametrize("items", ["a b", "a c", "a b d", "a b c d"])
def test_restatement_replaces_the_document(runner, items):
    original_export = build_export(build_lines("7", "a b c"))
    expected = items.replace(" ", "")
    assert runner.merge_items(original_export, build_export(build_lines("7", items))) == expected
    assert runner.merge_items(original_export, build_lines("7", items)) == expected


def test_first_document_of_a_full_export_can_lose_its_last_line(runner):
    files = [pl.concat([build_lines("7", items), build_lines("8", "d")]) for items in ("a b", "a")]
    assert runner.merge_items(*files) == "a"


@pytest.mark.parametrize(
    ("later_file", "is_reported"),
    [
        (build_lines("7", "c"), True),
        (build_lines("7", "c", buyer="Oak"), True),
        (build_lines("7", "a", day=DAY + timedelta(2)), True),
        (build_lines("7", "a", day=date(2026, 3, 14)), False),
    ],
)
def test_other_sale_under_the_same_number_is_kept(runner, later_file, is_reported):
    assert len(runner.merge_items(build_export(build_lines("7", "a")), later_file)) == 2
    assert ("Kept 1 row where it is unclear" in runner.report) == is_reported


def test_two_buyers_ledgers_may_share_a_number(invoices):
    ledgers = [
        pl.concat([build_lines("7", "a", buyer=buyer), build_lines("8", "b", buyer=buyer, supplier="Birch")])
        for buyer in ("Elm", "Oak")
    ]
    assert invoices.merge(*ledgers).height == 4


def test_extract_of_some_items_removes_no_line(runner):
    full_export = pl.concat(build_lines(str(number), "a b") for number in range(10))
    assert runner.merge(full_export, full_export.filter(item="a")).height == 20
    assert runner.merge(full_export.filter(item="a"), full_export.filter(item="b")).height == 20


def test_items_repeated_across_a_file_boundary_are_not_a_restatement(runner):
    lines = build_export(build_lines("7", "a b c a b d"))
    assert runner.merge_items(lines[:4], lines[4:]) == "abcd"


def test_order_split_by_time_keeps_its_lines(orders):
    times = [f"2025-03-14 23:5{minute}" for minute in range(4)] + ["2025-03-15 00:01"]
    lines = pl.concat(build_lines(number, item) for number, item in zip("78787", "abcde", strict=True))
    lines = lines.with_columns(date=pl.Series(times))
    assert orders.merge_items(lines[:4], lines[1:]) == "ace"


def test_lines_split_from_their_refunded_status_are_dropped(orders):
    refunded = build_lines("7", "a b c").with_columns(status=pl.Series(["refunded", None, None]))
    paid = build_lines("8", "d e").with_columns(status=pl.Series(["paid", None]))
    lines = pl.concat([build_lines("6", "f"), refunded, paid])
    assert orders.merge_items(lines[:2], lines[2:]) == ""
    assert orders.merge_items(lines[2:], lines[:2]) == ""


@pytest.mark.parametrize(
    "columns", [{"session_id": pl.col("invoice")}, {"order_id": pl.col("invoice"), "event": pl.lit("view")}]
)
def test_click_sessions_are_never_documents(orders, columns):
    def build_clicks(items, status="paid"):
        export = build_export(build_lines("7", items, status=status))
        return export.select("supplier", "buyer", "item", "status", **columns)

    assert orders.merge_items(build_clicks("a b"), build_clicks("a c"), build_clicks("a", "cancelled")) == "abc"
    assert orders.merge_items(build_clicks("a b"), build_lines("7", "a b", status="void")) == "ab"


@pytest.mark.parametrize("column", ["date", "amount", "item", "invoice"])
def test_old_export_with_fewer_columns_does_not_undo_a_void(invoices, column):
    sales = build_export(build_lines("7", "a b"))
    void = build_lines("7", "a b", status="void")
    assert invoices.merge(sales, void, sales.drop(column)).height == 2
    assert invoices.merge_and_verify(sales.drop(column), void).height == 2


def test_added_column_fills_the_saved_rows(invoices):
    sales = build_export(build_lines("7", "a b")).drop("invoice")
    assert invoices.merge_and_verify(sales.drop("amount"), sales)["amount"].to_list() == sales["amount"].to_list()


def test_file_without_numbers_replaces_nothing(invoices):
    sales = build_export(build_lines("7", "a b")).drop("invoice")
    assert invoices.merge(sales, build_lines("7", "a", status="void").drop("invoice")).height == 4
    assert "Kept 1 row where it is unclear" in invoices.report
    assert invoices.merge(sales, build_lines("7", "a b:5").drop("invoice")).height == 5


def test_one_file_without_numbers_does_not_merge_other_files_invoices(invoices):
    files = [build_lines("7", "a"), build_lines("8", "a"), build_lines("9", "b").drop("invoice")]
    assert invoices.merge(*files).height == 3


def test_rows_saved_without_a_history_can_be_voided_and_corrected(runner):
    export = build_export(build_lines("7", "a b"), build_lines("8", "c d"))
    rows = {
        name: table.drop("is_order", strict=False)
        for name, table in runner.read([export]).items()
        if not name.startswith("document_")
    }
    assert_same_tables(runner.read([export], rows), rows)
    rows = runner.read([build_lines("7", "a b", status="void"), build_lines("8", "c e"), export], rows)
    assert "".join(runner.get_sales(rows)["item"]) == "ycze"
    assert "Removed 2 rows from the model: voided in another file" in runner.report
    assert "Removed 1 row from the model: replaced by a later file" in runner.report


def test_old_export_of_a_forgotten_party_does_not_replace_the_correction(runner):
    export = build_export(build_lines("7", "a", buyer="Wrong"))
    rows = runner.read([export, build_lines("7", "a", buyer="Oak")])
    party = pl.selectors.by_name("buyer", "user", require_all=False)
    rows = {name: table.filter(pl.all_horizontal(True, party.ne_missing("Wrong"))) for name, table in rows.items()}
    assert "Oak" in runner.get_sales(runner.read([export], rows))["buyer"]


def test_history_contains_no_plaintext_order_number_or_item(orders):
    sales = build_export(build_lines("order-77", "zither lute"))
    history = orders.read([sales, build_lines("order-77", "zither", status="void")])["document_history"]
    assert set(history["state"]) >= {"void", "voided"}
    assert not any(word in str(history.rows()) for word in ("order-77", "zither", "lute"))


def test_fit_on_only_voids_raises_input_error(runner):
    with pytest.raises(InputError, match="No sale remains"):
        runner.read([build_lines("7", "a", status="void")])
    assert "only voids" in str(inspect(runner.convert(build_lines("7", "a", status="void"))))


def test_void_list_needs_none_of_the_fits_line_columns(invoices):
    options = {"columns": {"buyer": "Account", "item": "Goods"}, "attributes": ["region"], "ledger_of": "Ash"}
    sales = build_export(build_lines("7", "a")).rename({"buyer": "Account", "item": "Goods", "supplier": "region"})
    rows = invoices.read([sales], **options)
    rows = invoices.read([pl.DataFrame({"invoice": ["7"], "status": ["void"]})], rows, **options)
    assert rows["lines"]["invoice"].to_list() == ["F1", "F2"]


def test_inspect_and_fit_drop_the_same_rows(runner, tmp_path):
    export = build_export(build_lines("7", "a b"), build_lines("8", "c d"))
    files = [export, export, build_lines("7", "a b", status="void"), build_lines("8", "c e")]
    runner.read(files, dropped_rows_path=tmp_path / "fit.parquet")
    report = str(inspect([runner.convert(file) for file in files], left_out=tmp_path / "inspect.parquet"))
    dropped_rows = pl.read_parquet(tmp_path / "fit.parquet")
    assert dropped_rows.equals(pl.read_parquet(tmp_path / "inspect.parquet"))
    assert dropped_rows.select("item", "cause").rows() == [
        *[("a", "voided in another file"), ("b", "voided in another file"), ("d", "replaced by a later file")] * 2,
        ("a", "cancelled or void"),
        ("b", "cancelled or void"),
    ]
    assert all(message.partition(": ")[2] in report for message in runner.fit_log)


@st.composite
def ledger_strategy(draw):
    """Return documents whose numbers repeat across years."""
    keys = st.tuples(st.sampled_from("12"), st.sampled_from(["Elm", "Oak"]), st.sampled_from([2024, 2025]))
    keys = st.lists(keys, min_size=3, max_size=6, unique_by=lambda key: (key[0], key[2]))
    documents = []
    for number, buyer, year in draw(keys):
        items = draw(st.lists(st.sampled_from("abcde"), min_size=1, max_size=4, unique=True))
        documents.append(build_lines(number, " ".join(items), buyer=buyer, day=date(year, 3, 14)))
    return documents


@settings(max_examples=8)
@given(st.sampled_from(["invoices", "orders"]), ledger_strategy(), st.data())
def test_no_sale_is_lost_when_an_export_is_split(name, documents, data):
    lines = pl.concat(documents)
    split_index = data.draw(st.integers(1, lines.height - 1))
    overlap = data.draw(st.integers(0, split_index))
    files = data.draw(st.permutations([lines[:split_index], lines[split_index - overlap :]]))
    assert MergeRunner(name).merge_and_verify(*files).height == lines.height


@settings(max_examples=8)
@given(st.sampled_from(["invoices", "orders"]), ledger_strategy(), st.data())
def test_successive_full_exports_give_the_last_one(name, documents, data):
    runner = MergeRunner(name)
    exports = [build_export(*documents)]
    for step in range(2):
        index = data.draw(st.integers(0, len(documents) - 1))
        document = documents[index]
        changes = [
            document.with_columns(status=pl.lit("void")),
            document.with_columns(buyer=pl.lit(f"New {step}")),
            document.with_columns(pl.col("amount") + 1),
            document[:1],
            pl.concat([document, document[:1].with_columns(item=pl.lit(f"extra {step}"))]),
        ]
        changed = data.draw(st.sampled_from(changes))
        exports.append(build_export(*documents[:index], changed, *documents[index + 1 :]))
        # Each document changes once at most.
        documents = [*documents[:index], *documents[index + 1 :]]
        if step == 0:
            first_change = changed
        else:
            exports[-1] = build_export(first_change, changed, *documents)
    actual = runner.merge_and_verify(*exports)
    expected = runner.get_sales(runner.read(exports[-1:]))
    assert sorted(actual.rows()) == sorted(expected.rows())


def test_export_filtered_by_item_replaces_nothing(runner):
    unchanged = [build_lines(f"U{number}", "a c") for number in range(30)]
    full = build_export(*unchanged, build_lines("7", "a b c"), build_lines("8", "b c"))
    assert runner.merge(full, full.filter(pl.col("item") != "b")).height == full.height
    assert "Kept 2 rows where it is unclear" in runner.report


def test_export_that_shortens_many_documents_replaces_nothing(runner):
    documents = [build_lines(f"U{number}", f"a c:{number + 1}") for number in range(30)]
    full = build_export(*documents)
    assert runner.merge(full, full.filter(pl.col("amount") > 6)).height == full.height


def test_same_item_on_both_sides_of_a_file_boundary_counts_twice(invoices):
    first = pl.concat([build_lines("6", "y"), build_lines("7", "a:100")])
    second = pl.concat([build_lines("7", "a:7"), build_lines("8", "z")])
    assert invoices.merge_items(first, second) == "aa"
    assert "Kept 1 row where it is unclear" in invoices.report
    assert invoices.merge_items(first, second, build_lines("7", "a:100", status="cancelled")) == "a"
    assert invoices.merge_items(first, build_lines("7", "a:7")) == "a"


def test_blank_required_column_is_reported_when_the_file_has_a_void(invoices):
    lines = pl.concat([*(build_lines(str(number), "a") for number in range(20)), build_lines("7", "b", status="void")])
    with pytest.raises(InputError, match="no buyer"):
        invoices.read([lines.with_columns(buyer=pl.lit(None, pl.String))])
