"""The graph, the exclusions and the confidentiality of prospects and graph models."""

import json
import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import whynext
from whynext import InputError
from whynext.data.samples import generate_invoices

FAST_OPTIONS = {"training": {"max_epochs": 2}, "ranker_training": {"max_epochs": 2}}


def build_invoices(rows, *extra_columns):
    return pl.DataFrame(rows, schema=["supplier", "buyer", *extra_columns], orient="row")


def list_edges_by_id(model):
    query = "SELECT h.id, relation, t.id AS tail_id, support FROM edges, nodes h, nodes t"
    query += " WHERE head = h.key AND tail = t.key"
    return set(model.graph.sql(query).rows())


def test_invoice_lines_become_edges_with_support_counts():
    rows = [
        ("A", "B", "Door frame 90cm", "Metal", "Trade", "Leeds"),
        ("A", "B", "door", "Metal", "Trade", "Leeds"),
        ("B", "C", None, "Trade", None, None),
    ]
    invoices = build_invoices(rows, "item", "supplier_industry", "buyer_industry", "city")
    model = whynext.fit_prospects(invoices, attributes="city")
    assert list_edges_by_id(model) == {
        ("A", "sells_to", "B", 2),
        ("B", "sells_to", "C", 1),
        ("B", "same_firm", "B", 1),
        ("B", "bought_keyword", "door", 2),
        ("B", "bought_keyword", "frame", 1),
        ("B", "in_industry", "Trade", 2),
        ("B", "buys_from_industry", "Metal", 2),
        ("C", "buys_from_industry", "Trade", 1),
        ("A", "sells_keyword", "door", 2),
        ("A", "sells_keyword", "frame", 1),
        ("A", "sells_in_industry", "Metal", 2),
        ("B", "sells_in_industry", "Trade", 1),
        ("B", "city", "Leeds", 2),
    }
    assert model.graph.nodes["key"].is_unique().all()


def test_recommendations_exclude_the_supplier_and_its_existing_buyers():
    rows = [("A", "B", 1), ("B", "A", 1), ("B", "C", 1), ("B", "D", 1), ("A", "D", -1), ("E", "A", 1)]
    model = whynext.fit_prospects(build_invoices(rows, "amount"))
    recommended = set(model.recommend_all().select("query", "target").rows())
    assert recommended == {("A", "C"), ("E", "B"), ("E", "C"), ("E", "D")}
    assert model.recommend("B").is_empty()
    assert "your own firm" in model.explain("A", "A")["reason"][0]
    assert "already your customer" in model.explain("A", "D")["reason"][0]


def test_recommendations_exclude_validation_pairs(fitted):
    recommended = fitted("kgat").recommend_all(200, reasons=False)
    assert recommended.join(generate_invoices(), left_on=["query", "target"], right_on=["supplier", "buyer"]).is_empty()


def test_k_core_filter_is_optional_and_reports_dropped_rows(tmp_path):
    invoices = build_invoices([(supplier, buyer) for supplier in "AB" for buyer in "XY"] + [("C", "X"), ("C", "Z")])
    assert len(whynext.fit_prospects(invoices).graph.vocabularies["supplier"]) == 3
    model = whynext.fit_prospects(invoices, core=2, left_out=tmp_path / "out.csv")
    dropped_rows = pl.read_csv(tmp_path / "out.csv").select("row", "cause")
    assert dropped_rows.rows() == [(5, "fewer than 2 partners"), (6, "fewer than 2 partners")]
    assert model.graph.nodes["id"].to_list() == ["A", "B", "X", "Y"]
    assert any("Left out 2 rows" in note for note in model.notes)
    with pytest.raises(InputError, match="lower --core"):
        whynext.fit_prospects(invoices, core=10)


def test_reasons_never_reveal_another_supplier():
    """Zephyr's name, and the goods that Rival alone sells, are the only links from Customer to Prospect."""
    rows = [
        ("Ours", "Customer", "bolts"),
        *((competitor, "Prospect", "zephyr") for competitor in ("Zephyr Ltd", "R2", "R3")),
    ]
    rows += [("Zephyr Ltd", "Customer", "zephyr"), ("Rival", "Customer", "widgets"), ("Rival", "Prospect", "widgets")]
    rows += [(f"S{number}", f"B{number}", "paint") for number in range(6)]
    explanation = whynext.fit_prospects(build_invoices(rows, "item"), model="none").explain("Ours", "Prospect")
    assert explanation["similar_customers"].to_list() == ["Customer"]
    assert not re.search("(?i)zephyr|widgets|rival", json.dumps(explanation.to_dicts()))
    assert "keyword" not in json.dumps(explanation["paths"].to_list())

    rows += [(competitor, "Prospect", "widgets") for competitor in ("R2", "R3")]
    explanation = whynext.fit_prospects(build_invoices(rows, "item"), model="none").explain("Ours", "Prospect")
    assert explanation["shared_keywords"][0] == "", "Ours sold no widgets"
    node_ids = [[node["id"] for node in path["nodes"]] for path in explanation["paths"][0]]
    assert ["Ours", "Customer", "widgets", "Prospect"] in node_ids


def test_shared_supplier_reason_names_the_customer_and_no_supplier():
    rows = [
        ("Ours", "Customer"),
        *((competitor, buyer) for competitor in ("R1", "R2") for buyer in ("Customer", "Prospect")),
    ]
    rows += [(f"S{number}", f"B{number}") for number in range(6)]
    model = whynext.fit_prospects(pl.DataFrame(rows, ["supplier", "buyer"], orient="row"), model="none")
    assert "some of the same suppliers as your customer Customer" in model.explain("Ours", "Prospect")["reason"][0]


def test_morpheme_of_another_suppliers_korean_name_is_hidden():
    rows = [("우리", "고객", "무지개 책상"), ("(주)무지개의자", "고객", "무지개")]
    rows += [(competitor, "후보", "무지개") for competitor in ("(주)무지개의자", "R2", "R3")]
    assert "무지개" not in str(whynext.fit_prospects(build_invoices(rows, "item")).recommend("우리").to_dicts())
    renamed = [(supplier.replace("무지개", "튼튼"), *rest) for supplier, *rest in rows]
    assert "무지개" in whynext.fit_prospects(build_invoices(renamed, "item")).recommend("우리")["shared_keywords"][0]


def test_industry_with_two_suppliers_is_hidden():
    rows = [("Ours", "Customer", "Smelting"), ("Rival", "Prospect", "Smelting"), ("Farm", "Shop", "Farming")]
    assert "Smelting" not in str(
        whynext.fit_prospects(build_invoices(rows, "supplier_industry")).recommend("Ours").to_dicts()
    )
    rows.append(("Third", "Other", "Smelting"))
    assert "Smelting" in whynext.fit_prospects(build_invoices(rows, "supplier_industry")).recommend("Ours")["reason"][0]


@pytest.mark.parametrize("name", ["prospects", "kgat"])
def test_no_recommendation_names_another_supplier(fitted, name):
    suppliers = set(generate_invoices()["supplier"])
    for row in fitted(name).recommend_all(20).iter_rows(named=True):
        text = json.dumps(row)
        assert [name for name in suppliers if name in text] == [row["query"]]


def test_attention_is_learned_and_sums_to_one_at_each_node(fitted):
    attention = fitted("kgat").graph.sql(
        "SELECT sum(a) AS total, max(a) / min(a) AS spread FROM "
        "(SELECT head AS node, head_attention AS a FROM edges UNION ALL SELECT tail, tail_attention FROM edges) "
        "GROUP BY node"
    )
    assert attention["total"].to_list() == pytest.approx([1] * len(attention), abs=1e-4)
    assert attention["spread"].median() > 1.05


def test_results_depend_on_seed_but_not_on_row_order_or_frame_type():
    invoices = generate_invoices()
    expected = whynext.fit_prospects(invoices, **FAST_OPTIONS).recommend_all(3)
    for equivalent_input in (invoices.reverse().to_pandas(), [invoices[100:].to_arrow(), invoices[:100]]):
        assert_frame_equal(
            whynext.fit_prospects(equivalent_input, **FAST_OPTIONS).recommend_all(3), expected, check_exact=True
        )
    assert not whynext.fit_prospects(invoices, seed=1, **FAST_OPTIONS).recommend_all(3).equals(expected)


def test_ids_keep_their_display_names():
    invoices = pl.DataFrame({"supplier_id": [1, 2], "customer_id": [10, 20], "customer_name": ["Ten", "Twenty"]})
    assert whynext.fit_prospects(invoices).recommend(1).select("query", "target", "name").rows() == [
        ("1", "20", "Twenty")
    ]


def test_attribute_may_have_a_reserved_name():
    model = whynext.fit_prospects(build_invoices([("A", "X", "bolt", "k")], "item", "keyword"), attributes=["keyword"])
    assert {("X", "bought_keyword", "bolt", 1), ("X", "keyword_attribute", "k", 1)} < list_edges_by_id(model)


def test_triples_are_joined_to_items_through_links(fitted, films):
    model = fitted("graph kgat")
    assert {("f0", "film.genre", "genre 0", 1), ("f0", "sequel_of", "f4", 1)} < list_edges_by_id(model)
    reasons = model.recommend_all(8)["reason"]
    assert reasons.str.contains(r"(?i)shares .genre \d. \(genre\) with your earlier choices? f").any()
    sequel_reasons = whynext.fit_graph(*films, relations="sequel_of", ranker=False, **FAST_OPTIONS).recommend_all(20)[
        "reason"
    ]
    assert sequel_reasons.str.contains(r"(?i)is linked \(sequel of\) to your earlier choice f").any()


def test_triples_must_use_item_ids_without_links(films):
    interactions, triples, _ = films
    with pytest.raises(InputError, match="--links"):
        whynext.fit_graph(interactions, triples)
    model = whynext.fit_graph(
        interactions, triples.with_columns(pl.col("head", "tail").str.replace("^e", "f")), **FAST_OPTIONS
    )
    assert ("f0", "sequel_of", "f4", 1) in list_edges_by_id(model)
