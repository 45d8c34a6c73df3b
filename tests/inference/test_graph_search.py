"""`GraphBrowser` search, neighbors and public filters, and batched queries."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import whynext
from whynext import InputError
from whynext.data.samples import generate_invoices
from whynext.inference.graph_search import GraphBrowser


def test_search_ignores_case_and_word_order_and_matches_ids_and_typos(fitted):
    browser = GraphBrowser(fitted("sessions").engine)
    for text in ("ESPRESSO MACHINE", "machine espr", "espreso machin", "p049"):
        assert browser.search(text, "item")["name"][0] == "Espresso machine"
    assert browser.search("coffee", "item")["name"][0] == "Coffee machine descaler"
    assert browser.search("coffee")["type"].n_unique() > 1
    assert browser.search("(.*zzz").is_empty()
    assert browser.search("", "item", 5)["edges"].is_sorted(descending=True)
    with pytest.raises(InputError, match="Choose from"):
        browser.search("x", "shoe")


def test_list_neighbors_returns_incoming_and_outgoing_edges(fitted):
    model = fitted("prospects")
    neighbors = GraphBrowser(model.engine).list_neighbors("buyer", "Alder Bakery", 500)
    key = model.graph.find_keys("buyer", ["Alder Bakery"])[0]
    assert len(neighbors) == len(model.graph.edges.filter((pl.col("head") == key) | (pl.col("tail") == key)))
    suppliers = neighbors.filter(relation="sells_to")
    assert set(suppliers.select("direction", "type", "total").rows()) == {("in", "supplier", len(suppliers))}
    top_suppliers = GraphBrowser(model.engine).list_neighbors(
        "buyer", "Alder Bakery", 2, relation="sells_to", direction="in"
    )
    assert_frame_equal(top_suppliers, suppliers.head(2))


def test_public_filters_exclude_purchase_columns(fitted):
    browser = GraphBrowser(fitted("prospects").engine)
    assert set(browser.list_filters()["column"]) == {"industry", "buys_from_industry", "region"}
    assert set(browser.list_filters(public=True)["column"]) == {"industry", "region"}
    assert all(map(browser.is_public_condition, ["region=north", "industry!=Hotels"]))
    assert not any(
        map(browser.is_public_condition, ["buys_from_industry=Textiles", "buys_from_industry>1", "region=Nort", "="])
    )


@pytest.mark.parametrize(
    ("name", "queries"),
    [
        ("sessions", [{"items": ["P001"]}, "S0003", {"items": ["P049", "P050", "P053"]}, "S0001", "S0003"]),
        ("prospects", ["Alder Dairy", {"sells": "butter"}, "Birch Glass", {"customers": ["Alder Hotel"]}]),
    ],
)
def test_recommend_many_matches_recommend_for_each_query(fitted, name, queries):
    model = fitted(name)
    for query, table in zip(queries, model.recommend_many(queries, 5), strict=True):
        expected = model.recommend(k=5, **query) if isinstance(query, dict) else model.recommend(query, 5)
        assert_frame_equal(table, expected, abs_tol=1e-4)
    assert [len(table) for table in model.recommend_many(queries, only=[])] == [0] * len(queries)
    assert model.recommend_many([]) == []


def test_public_filters_exclude_values_that_identify_a_supplier():
    invoices = generate_invoices().with_columns(
        goods="item", depot=pl.when(buyer="Elm Hotel", supplier_industry="Textiles").then("supplier")
    )
    companies = invoices.select(company="buyer").unique().sort("company")
    companies = companies.with_columns(staff=pl.int_range(pl.len()), owner=pl.lit("Birch Dairy Ltd"))
    model = whynext.fit_prospects(
        invoices,
        companies=companies,
        attributes=["goods", "depot"],
        model="bpr",
        ranker=False,
        training={"max_epochs": 1},
    )
    browser = GraphBrowser(model.engine)
    assert {"goods", "depot", "owner"} < set(browser.list_filters()["column"])
    assert set(browser.list_filters(public=True)["column"]) == {"industry", "staff"}
    assert browser.is_public_condition("staff>50")
