"""`where`, `only` and `exclude`: several sources, lists for each query, and empty values."""

import pickle
from pathlib import Path

import polars as pl
import pytest

import whynext
from whynext import InputError

SUPPLIER = "Alder Dairy"


@pytest.fixture
def prospects(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fitted("prospects")


@pytest.fixture(scope="module")
def named_suppliers_model():
    """Suppliers have ids and names, and Trader is both a supplier and a buyer."""
    pairs = [("V1", "Oak Ltd", "B1"), ("V2", "Elm Ltd", "B2"), ("V2", "Elm Ltd", "B3"), ("V2", "Elm Ltd", "Trader")]
    pairs += [("Trader", "Trader", "@Home"), ("Trader", "Trader", "B2")]
    invoices = pl.DataFrame(pairs, schema=["supplier_id", "supplier_name", "buyer"], orient="row")
    companies = pl.DataFrame({"id": ["Idle", "B1"], "name": ["Idle Co", "B1"]})
    return whynext.fit_prospects(invoices, companies=companies, model="none")


def get_targets(model, key, k=10**6, **filters):
    return model.recommend(key, k, reasons=False, **filters)["target"].to_list()


def write_list(name, *lines):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return Path(name)


def test_ids_paths_and_tables_in_one_list_are_all_used(prospects):
    targets = get_targets(prospects, SUPPLIER)
    sources = [write_list("a.txt", targets[0]), pl.DataFrame({"buyer": [targets[1]]}), targets[2]]
    assert get_targets(prospects, SUPPLIER, 3, exclude=sources) == targets[3:6]
    assert get_targets(prospects, SUPPLIER, only=sources) == targets[:3]


def test_glob_pattern_reads_files_with_different_headers(prospects):
    targets = get_targets(prospects, SUPPLIER)
    write_list("a.csv", "buyer", targets[0])
    write_list("b.csv", "company,note", f"{targets[1]},called")
    write_list("c.csv", targets[2])
    assert get_targets(prospects, SUPPLIER, 3, exclude="*.csv") == targets[3:6]


@pytest.mark.parametrize(
    ("name", "headers"),
    [
        ("prospects", ("query", "target")),
        ("prospects", ("Vendor Name", "Customer")),
        ("sessions", ("session_id", "sku")),
        ("graph", ("user", "item")),
    ],
)
def test_pairs_apply_per_query_and_lists_keep_k_targets(fitted, name, headers):
    model = fitted(name)
    unfiltered = model.recommend_all(4, reasons=False).select("query", "target", "rank")
    keys = unfiltered["query"].unique(maintain_order=True).to_list()[::2]
    is_listed = pl.col("query").is_in(keys) & (pl.col("rank") == 1)
    pairs = unfiltered.filter(is_listed).drop("rank")
    table = pairs.rename(dict(zip(pairs.columns, headers, strict=True)))

    expected = unfiltered.filter(~is_listed).group_by("query", maintain_order=True).head(3).drop("rank")
    assert model.recommend_all(3, reasons=False, exclude=table).select("query", "target").equals(expected)
    assert model.recommend_all(3, reasons=False, only=table).select("query", "target").equals(pairs)


def test_excluding_a_previous_output_returns_the_next_targets(run, prospects):
    prospects.save("m")
    expected = prospects.recommend_all(4, reasons=False).filter(pl.col("rank") > 2).select("query", "target")
    run("recommend", "m", "--all", "-k", "2", "--out", "sent.csv")
    run("recommend", "m", "--all", "-k", "2", "--exclude", "sent.csv", "--out", "next.csv")
    assert pl.read_csv("next.csv").select("query", "target").equals(expected)


def test_a_new_sessions_output_applies_to_new_sessions_only(fitted):
    model = fitted("sessions")
    previous = model.recommend(items=["P001"], k=4)
    new_list, fitted_list = model.recommend_many(
        [{"items": ["P001"]}, model.graph.vocabularies["session"].ids[0]], 2, only=previous.tail(2)
    )
    assert new_list["target"].equals(previous["target"].tail(2))
    assert fitted_list.is_empty()


def test_user_column_applies_to_that_users_sessions():
    rows = [("s1", "ann", "a"), ("s2", "ann", "a"), ("s3", "bob", "a"), ("s4", "bob", "b"), ("s4", "bob", "c")]
    model = whynext.fit_sessions(pl.DataFrame(rows, schema=["session", "user", "item"], orient="row"), model="none")
    lists = model.recommend_all(reasons=False, exclude=pl.DataFrame({"user": ["ann"], "item": ["c"]}))
    assert set(lists.filter(target="c")["query"]) - {"s4"} == {"s3"}


@pytest.mark.parametrize("query", ["V1", "Oak Ltd", "OAK limited"])
def test_a_query_is_matched_by_id_or_name(named_suppliers_model, query):
    pairs = pl.DataFrame({"query": [query], "target": ["'@Home"]})
    assert named_suppliers_model.recommend_all(only=pairs).select("query", "target").rows() == [("V1", "@Home")]


def test_pairs_apply_to_a_cold_start_company(named_suppliers_model):
    assert get_targets(named_suppliers_model, "Idle", only=pl.DataFrame({"query": ["Idle Co"], "target": ["B3"]})) == [
        "B3"
    ]


@pytest.mark.parametrize(
    "columns",
    [
        {"vendor": ["Trader"]},
        {"vendor": ["Trader"], "note": ["asked not to be called"]},
        {"supplier_id": ["Trader"], "name": ["Trader Ltd"]},
        {"query": [None], "target": ["Trader"]},
    ],
)
def test_a_list_of_companies_under_a_supplier_header_applies_to_every_query(named_suppliers_model, columns):
    assert get_targets(named_suppliers_model, "V1", only=pl.DataFrame(columns)) == ["Trader"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"rep": ["V1"], "buyer": ["B2"]}, "Rename it to 'query'"),
        ({"query": ["V1", None], "target": ["B2", "B3"]}, "'B3' with a blank 'query'"),
        ({"query": ["nobody"], "target": ["B2"]}, "knows no query in column 'query'"),
        ({"query": ["Trader"], "target": ["nobody"]}, "knows nothing"),
        ({"vendor": ["V1"], "seller": ["V2"], "buyer": ["B2"]}, "Keep only one"),
    ],
)
def test_an_unusable_query_column_is_rejected(named_suppliers_model, columns, message):
    with pytest.raises(InputError, match=message):
        named_suppliers_model.recommend_all(exclude=pl.DataFrame(columns))


def test_out_of_stock_and_totals_rows_are_skipped_with_or_without_a_query_column(named_suppliers_model):
    pairs = pl.DataFrame({"query": ["V1", "V1", None], "target": ["B2", "B3", "Total"], "stock": [0, 4, 4]})
    assert get_targets(named_suppliers_model, "V1", only=pairs) == ["B3"]
    assert get_targets(named_suppliers_model, "V1", only=pairs.drop("query")) == ["B3"]


def test_pickled_filter_is_smaller_than_a_dense_mask(fitted):
    model = fitted("sessions")
    pairs = model.recommend_all(1, reasons=False).select("query", "target").head(5)
    dense_size = len(model.graph.vocabularies["session"]) * len(model.graph.vocabularies["item"])
    assert len(pickle.dumps(model.engine.filters.build_filter(exclude=pairs))) < dense_size / 5


def test_an_empty_list_of_allowed_values_allows_nothing(prospects):
    empty_lists = [[], [" "], write_list("pairs.csv", "query,target"), write_list("buyers.csv", "buyer", "", " ")]
    empty_lists += [pl.DataFrame(), pl.DataFrame({"buyer": [None]}), pl.Series([], dtype=pl.String)]
    for empty in empty_lists:
        assert get_targets(prospects, SUPPLIER, only=empty) == []
        assert get_targets(prospects, SUPPLIER, exclude=empty) == get_targets(prospects, SUPPLIER)
    assert get_targets(prospects, SUPPLIER, where={"region": []}) == []
    assert prospects.recommend_all(where={"region": set()}).is_empty()


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"where": ""}, "not understood"),
        ({"where": [""]}, "not understood"),
        ({"where": "region="}, "No buyer has the region ''"),
        ({"where": {"region": ""}}, "No buyer has the region ''"),
        ({"where": {"region": None}}, "None for the column 'region'"),
        ({"where": {"flavor": []}}, "no column 'flavor'"),
        ({"only": ""}, "blank"),
        ({"exclude": "empty.csv"}, "is empty"),
        ({"exclude": pl.DataFrame({"buyer": [None], "note": ["called"]})}, "blank in every row"),
        ({"exclude": [None]}, "contains None"),
        ({"exclude": ["a.csv", "b.csv"]}, "pathlib.Path"),
    ],
)
def test_blank_or_invalid_filter_is_rejected(prospects, filters, message):
    Path("empty.csv").touch()
    with pytest.raises(InputError, match=message):
        prospects.recommend(SUPPLIER, **filters)
