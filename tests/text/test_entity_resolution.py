import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whynext.text.entity_resolution import find_name_variants, normalize_company_names

deterministic = settings(derandomize=True, deadline=None, max_examples=40)


def build_companies(*names):
    """Return a company for each of `names`, with descending interaction counts."""
    columns = {"id": names, "name": names, "interaction_count": range(len(names), 0, -1)}
    return pl.DataFrame(columns, schema={"id": pl.String, "name": pl.String, "interaction_count": pl.Int64})


def find_matches(*names):
    return find_name_variants(build_companies(*names)).select("id", "same_as", "certain").rows()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ACME  Co.,Ltd.", "acme"),
        ("Smith&Nephew U.K. P.L.C.", "smith and nephew uk"),
        ("Müller GmbH & Co. KG", "müller"),
        ("Laird & Company", "laird"),
        ("Barilla S.p.A.", "barilla"),
        ("St Luke's Spa", "st lukes spa"),
        ("Co-op Incubators", "co op incubators"),
        ("Limited Brands Inc", "limited brands"),
        ("㈜한진테크", "한진테크"),
        ("주식회사라지", "라지"),
        ("농업회사법인 푸른들 유한회사", "푸른들"),
        ("주성전자(주)", "주성전자"),
        ("주식회사", "주식회사"),
        ("???", "???"),
        (None, None),
    ],
)
def test_normalization_removes_legal_forms_and_keeps_other_words(name, expected):
    assert normalize_company_names(pl.Series([name], dtype=pl.String)).to_list() == [expected]


@pytest.mark.parametrize(
    "pair",
    [
        ("ACME LTD", "Acme Limited"),
        ("The Wifi Spark Co", "WIFISPARK"),
        ("Couch, Perry & Wilkes", "Couch Perry Wilkes LLP"),
        ("3M", "3M PLC"),
        ("(주)보선워터텍", "주식회사 보선 워터텍"),
    ],
)
def test_exact_match_maps_to_the_company_with_more_interactions(pair):
    assert find_matches(*pair) == [(pair[1], pair[0], True)]


@pytest.mark.parametrize(
    "pair",
    [
        ("Acme Supplies", "Acme Suplies Ltd"),
        ("Redshaw Advisors", "Redshaw Advisosr"),
        ("Specialist Computer Centres plc", "Specialist Computer Cent"),
        ("에이앤씨건축", "에이엔씨건축"),
    ],
)
def test_typos_and_truncated_names_are_fuzzy_matches(pair):
    assert find_matches(*pair) == [(pair[1], pair[0], False)]
    assert 0.8 < find_name_variants(build_companies(*pair))["likeness"][0] < 1


@pytest.mark.parametrize(
    "names",
    [
        (),
        ("Acme",),
        ("Hy-Vee #3", "Hy-Vee #4"),
        ("Depot 1-23", "Depot 12-3"),
        ("S101", "S102", "s-101"),
        ("CUSTOMER-00AF31", "CUSTOMER-00AE31"),
        ("Supplier A", "Supplier B"),
        ("North Road Medical Centre", "South Road Medical Centre"),
        ("Barking Medical Group", "Marking Medical Group"),
        ("Nottingham University", "Nottingham University Hospitals"),
        ("서울특별시 강동구", "서울특별시 강서구"),
        ("경기도교육청 용인신릉중학교", "경기도교육청 용인신촌중학교"),
        ("Unknown", "UNKNOWN", "-", "?", "(주)", "주식회사"),
    ],
)
def test_different_companies_do_not_match(names):
    assert find_matches(*names) == []


def test_names_are_compared_and_ids_reported():
    table = pl.DataFrame({"id": ["7", "8", "9"], "name": ["Acme", "ACME LTD", None], "interaction_count": [1, 5, 2]})
    assert find_name_variants(table).rows() == [("7", "Acme", "8", "ACME LTD", 1.0, True)]


def test_exact_match_has_priority_over_a_fuzzy_match():
    assert find_matches("Acme Supplies", "Acme Suplies", "ACME SUPLIES LTD") == [
        ("ACME SUPLIES LTD", "Acme Suplies", True)
    ]


@deterministic
@given(st.text(min_size=1))
def test_normalized_name_is_never_empty(name):
    assert normalize_company_names(pl.Series([name]))[0]


@deterministic
@given(st.lists(st.from_regex(r"(the )?marb[le]{1,4}( 2)?( ltd)?", fullmatch=True), unique=True), st.integers(0, 99))
def test_variants_have_no_chains_and_are_invariant_to_row_order(names, seed):
    table = build_companies(*names).with_columns(pl.col("interaction_count") % 3)
    variants = find_name_variants(table)
    interaction_counts = dict(table.select("id", "interaction_count").rows())
    assert variants.equals(find_name_variants(table.sample(fraction=1, shuffle=True, seed=seed)))
    assert variants["id"].is_unique().all()
    assert not set(variants["id"]) & set(variants["same_as"])
    for variant_id, canonical_id in variants.select("id", "same_as").rows():
        assert interaction_counts[variant_id] <= interaction_counts[canonical_id]
        assert ("2" in variant_id) == ("2" in canonical_id)
