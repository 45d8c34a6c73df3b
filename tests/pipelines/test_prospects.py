"""Cold start, company tables, duplicates, filters and reports of a prospects model."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import whynext
from whynext import InputError
from whynext.data.samples import generate_invoices

FAST_OPTIONS = {"model": "none", "ranker_training": {"max_epochs": 1}}
COMPANIES = pl.DataFrame(
    [
        (f"F{n}", f"Firm {chr(65 + n % 26)}{n}", ["C10711", "C10712", "F41112"][n % 3], "North", 5 + 7 * n, f"0{n:06}")
        for n in range(60)
    ],
    schema=["Company ID", "Name", "KSIC", "Region", "Staff", "Phone"],
    orient="row",
)


def build_invoices(rows, *extra_columns):
    return pl.DataFrame(rows, schema=["supplier", "buyer", *extra_columns], orient="row")


def extract_markets(recommendations):
    return set(recommendations["name"].str.extract(r"\w+$", 0))


@pytest.mark.parametrize("name", ["prospects", "prospects none", "kgat"])
@pytest.mark.parametrize(
    "query_features",
    [{"sells": "Brake pad, TYRES"}, {"industry": "vehicle parts"}, {"customers": ["Alder Couriers", "Elm Couriers"]}],
)
def test_cold_start_supplier_gets_buyers_of_its_market(fitted, name, query_features):
    recommendations = fitted(name).recommend(k=5, **query_features)
    assert extract_markets(recommendations) == {"Couriers"}
    assert not set(recommendations["target"]) & set(query_features.get("customers", []))
    assert_frame_equal(
        fitted(name).explain(target=recommendations["target"][2], **query_features), recommendations[2], abs_tol=1e-4
    )


def test_unmatched_cold_start_query_raises_input_error(fitted):
    model = fitted("prospects")
    for query_features, message in [
        ({"sells": " "}, "is blank"),
        ({"industry": "Vehicle prats"}, "Did you mean 'Vehicle parts'"),
        ({"customers": "Nobody"}, "knows none of the customers"),
    ]:
        with pytest.raises(InputError, match=message):
            model.recommend(**query_features)
    assert extract_markets(model.recommend(sells="unobtainium", industry="Vehicle parts", k=3)) == {"Couriers"}


def test_single_supplier_ledger_needs_company_table_to_recommend_similar_companies(caplog):
    ledger = pl.DataFrame({"customer": [f"F{n}" for n in range(0, 30, 3)]})
    with pytest.raises(InputError, match="--ledger-of"):
        whynext.fit_prospects(ledger)
    without_companies = whynext.fit_prospects(ledger, ledger_of="Us")
    assert without_companies.recommend("Us").is_empty()
    assert any("--companies" in note for note in without_companies.notes)

    recommendations, without_reranker = (
        whynext.fit_prospects(ledger, ledger_of="Us", companies=COMPANIES, ranker=ranker).recommend("Us", k=20)
        for ranker in (True, False)
    )
    assert [int(target[1:]) % 3 for target in recommendations["target"]] == [0] * 10 + [1] * 10, (
        "related industries rank next"
    )
    assert recommendations["name"].str.starts_with("Firm ").all()
    assert "in the industry \u201cC10711\u201d, as your customers Firm" in recommendations["reason"][0]
    # KGAT weighs a company's size as it does its industry.
    assert sum(int(target[1:]) % 3 < 2 for target in without_reranker["target"]) >= 18


def test_company_table_adds_attributes_to_both_sides_and_every_column_is_filterable():
    invoices = build_invoices([("F0", "F1"), ("F0", "F2"), ("F3", "F2"), ("F3", "F4")])
    model = whynext.fit_prospects(invoices, companies=COMPANIES, **FAST_OPTIONS)
    assert {"Region", "supplier_Region", "Staff", "sells_in_industry"} < set(model.graph.edges["relation"])
    assert "Phone" not in model.graph.vocabularies
    assert model.graph.vocabularies["Staff"].ids.to_list() == ["10 to 99", "100 to 999", "under 10"]
    assert model.recommend("F0")["query_name"][0] == "Firm A0"
    assert set(model.recommend("F0", 60, where=["staff<60", "industry=C107"])["target"]) == {"F4", "F6", "F7"}
    assert set(model.recommend("F0", 60, where=["Staff <= 61", "industry!=c"])["target"]) == {"F5", "F8"}
    assert "F9" not in model.recommend("F9", 100)["target"], "a company without sales is a valid query"
    with pytest.raises(InputError, match="--column company=NAME"):
        whynext.fit_prospects(build_invoices([("A", "B")]), companies=COMPANIES)


def test_industry_codes_are_nested_and_named_from_best_matching_revision():
    codes = pl.DataFrame(
        [
            ("25111", "New doors", "11"),
            ("25111", "Metal doors", "10"),
            ("25", "Metal goods", "10"),
            ("C", "Making", "10"),
        ],
        schema=["code", "name_en", "revision"],
        orient="row",
    )
    invoices = build_invoices([("A", "X", "C25111"), ("B", "Y", "c 25112"), ("B", "Z", "541511")], "buyer_industry")
    model = whynext.fit_prospects(invoices, codes=codes, **FAST_OPTIONS)
    names = dict(model.graph.sql("SELECT id, name FROM nodes WHERE type = 'industry'").rows())
    assert set(names) == {"C25111", "C25112", "C2511", "C251", "C25", "C", "541511", "54151", "5415", "541", "54"}
    assert (names["C25111"], names["C25"], names["C"]) == ("Metal doors", "Metal goods", "Making")
    assert model.recommend("A")["target"][0] == "Y"
    assert model.recommend("A", where={"industry": "Metal goods"})["target"].to_list() == ["Y"]


def test_duplicate_companies_are_reported_and_merged_only_on_request():
    invoices = build_invoices(
        [("ACME LTD", "X"), ("ACME LTD", "Y"), ("Acme Limited", "Z"), ("Bolt", "W"), ("Nut", "X")]
    )
    unmerged = whynext.fit_prospects(invoices, **FAST_OPTIONS)
    duplicates = unmerged.trade.spellings()
    assert duplicates.select("id", "same_as", "merge").rows() == [("Acme Limited", "ACME LTD", "yes")]
    assert "Z" in unmerged.recommend("ACME LTD")["target"]
    for merge in ("auto", duplicates):
        model = whynext.fit_prospects(invoices, merge=merge, **FAST_OPTIONS)
        assert model.recommend("Acme Limited").select("query", "target").rows() == [("ACME LTD", "W")]
    declined = whynext.fit_prospects(invoices, merge=duplicates.with_columns(merge=pl.lit("No")), **FAST_OPTIONS)
    assert len(declined.graph.vocabularies["supplier"]) == 4
    with pytest.raises(InputError, match="in a circle"):
        whynext.fit_prospects(invoices, merge=pl.DataFrame({"id": ["Bolt", "Nut"], "same_as": ["Nut", "Bolt"]}))


def test_name_variants_of_supplier_and_customers_are_not_recommended():
    rows = [("Acme Ltd", "Booz Allen Inc"), ("Bolt", "BOOZ ALLEN INC."), ("Bolt", "ACME LIMITED"), ("Bolt", "Other")]
    model = whynext.fit_prospects(build_invoices(rows), **FAST_OPTIONS)
    assert model.recommend("Acme Ltd")["target"].to_list() == ["Other"]
    assert "another spelling" in model.explain("Acme Ltd", "BOOZ ALLEN INC.")["reason"][0]


def test_reviewed_words_persist_across_fits(run, tmp_path):
    generate_invoices().head(200).write_csv("lines.csv")
    (tmp_path / "words.csv").write_text("Word;Keep\nButter;no\npallet wrap;\n")
    for options in (["--words", "words.csv"], []):
        run("fit", "prospects", "lines.csv", "--model", "none", "--out", "m", *options)
        keywords = whynext.load("m").graph.vocabularies["keyword"].ids
        assert "pallet wrap" in keywords
        assert "butter" not in keywords
    assert "butter,yours" in run("words", "m").out


@pytest.mark.parametrize(
    "text",
    [
        "Valley Bakery\nelm bakery ltd\n",
        'Customer,Note\r\n"Valley Bakery",x\r\nElm Bakery,\r\nGone,\r\n',
        "\ufeffElm Bakery\n\nValley Bakery",
    ],
)
def test_exclusion_list_is_read_in_common_formats(fitted, tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    recommended = fitted("prospects").recommend("Alder Glass", 200, exclude=tmp_path / "list.csv", reasons=False)
    unfiltered = fitted("prospects").recommend("Alder Glass", 200, reasons=False)
    assert set(unfiltered["target"]) - set(recommended["target"]) == {"Valley Bakery", "Elm Bakery"}


@pytest.mark.parametrize("header", ["in stock", "Qty on hand", "Stock level"])
def test_items_are_filtered_by_catalog_column_and_stock_table(fitted, header):
    model = fitted("sessions")
    assert set(model.recommend("S0001", 50, where="Category=coffee")["target"]) <= {f"P0{n}" for n in range(49, 61)}
    stock = pl.DataFrame({"sku": ["P071", "P072", "P070"], header: ["3", "0", "yes"]})
    assert set(model.recommend(items=["P001"], only=stock)["target"]) == {"P071", "P070"}


def test_similar_buyers_and_suppliers_are_from_the_buyers_market(fitted):
    trade = fitted("prospects").trade
    similar, suppliers = trade.similar("Valley Bakery", 5), trade.suppliers("Valley Bakery", 4)
    assert extract_markets(similar) == {"Bakery"}
    assert "Valley Bakery" not in similar["buyer"]
    assert extract_markets(suppliers) <= {"Mills", "Dairy", "Packaging"}
    assert not set(suppliers["supplier"]) & set(generate_invoices().filter(buyer="Valley Bakery")["supplier"])
    with pytest.raises(InputError, match="fit prospects"):
        fitted("graph").trade.similar("f1")


def test_explain_and_study_commands_write_reports(run, tmp_path):
    invoices = generate_invoices().select("supplier", "buyer", "item", "buyer_industry")
    whynext.fit_prospects(invoices, model="none", training={"max_epochs": 1}).save("m")
    for name in ("why.svg", "why.html"):
        run("explain", "m", "--for", "Alder Glass", "--target", "Elm Builders", "--out", name)
        assert "Elm Builders" in (tmp_path / name).read_text()
    output = run("study", "m", "--seeds", "2", "--out", "study.html").out
    assert [line.split(",")[0] for line in output.splitlines()[1:5]] == [
        "all relations",
        "bought_keyword",
        "in_industry",
        "no relation",
    ]
    page = (tmp_path / "study.html").read_text()
    assert page.count("<svg") == 4
    assert "Bakeries" in page
