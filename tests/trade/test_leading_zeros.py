"""Industry codes whose leading zero a spreadsheet has stripped."""

import polars as pl
import pytest

from whynext.trade.industry_codes import find_code_names, get_major_industries, list_code_ancestors
from whynext.trade.leading_zeros import restore_leading_zeros
from whynext.utils.progress import FitLog

KSIC_CODES = "01 011 0111 01110 014 0141 01411 11 111 1111 11111 14 141 1411 14111 25 251 2511 25111 46510"


def build_code_table(codes):
    return pl.DataFrame({"code": codes.split(), "code_name": [f"name of {code}" for code in codes.split()]})


def restore_column(codes, table_codes, fit_log):
    code_table = build_code_table(table_codes) if table_codes else None
    tables = {"lines": pl.DataFrame({"industry": [*codes.split(), None]})}
    column = restore_leading_zeros(tables, pl.all(), code_table, fit_log)["lines"]["industry"]
    assert column[-1] is None
    return " ".join(column.drop_nulls())


@pytest.mark.parametrize(
    ("codes", "table_codes", "expected"),
    [
        pytest.param("1110 25111 46510", None, "01110 25111 46510", id="fixed width"),
        pytest.param("3111000 45210000", None, "03111000 45210000", id="CPV"),
        pytest.param("1110 01110 11111", None, "01110 01110 11111", id="two exports"),
        pytest.param("1411 14111 25111", None, "(0)1411 14111 25111", id="ambiguous"),
        pytest.param("1110 11111 25111", KSIC_CODES, "01110 11111 25111", id="only the padded code exists"),
        pytest.param("1110 1411", KSIC_CODES, "01110 01411", id="farms only"),
        pytest.param("1110 1411 14111", KSIC_CODES, "01110 01411 14111", id="both exist in a stripped column"),
        pytest.param("1411 14111", KSIC_CODES, "(0)1411 14111", id="both exist without other evidence"),
        pytest.param("1110 1411 2511 25111", KSIC_CODES, "01110 (0)1411 2511 25111", id="several levels, stripped"),
        pytest.param("11 14 111 141 251", None, "(0)11 (0)14 111 141 251", id="prefixes by chance"),
        pytest.param("111 4651 2511 25111", None, "111 4651 2511 25111", id="several levels"),
        pytest.param("1110 25111", "1110 25111", "01110 25111", id="stripped table"),
    ],
)
def test_stripped_zeros_are_restored_or_reported(codes, table_codes, expected):
    fit_log = FitLog()
    assert restore_column(codes, table_codes, fit_log) == expected
    assert any("leading zero" in message for message in fit_log)


@pytest.mark.parametrize(
    ("codes", "table_codes"),
    [
        pytest.param("1111 2511 4651", None, id="one width"),
        pytest.param("01110 1111 25111", None, id="intact zeros"),
        pytest.param("11111 2362 236220 541711", None, id="NAICS"),
        pytest.param("01411 1411 4651 25111", None, id="several levels with intact zeros"),
        pytest.param("25 251 25111", None, id="prefixes of longer codes"),
        pytest.param("A1110 C25111 Retail", None, id="section letters and words"),
        pytest.param("1 2 11 12", None, id="sector numbers"),
        pytest.param("2511 251 46510", KSIC_CODES, id="table has the short code"),
    ],
)
def test_intact_codes_are_unchanged(codes, table_codes):
    fit_log = FitLog()
    assert restore_column(codes, table_codes, fit_log) == codes
    assert not list(fit_log)


def test_ambiguous_code_has_no_ancestors():
    assert list_code_ancestors("(0)1411") == ["(0)1411"]
    assert get_major_industries(pl.Series(["(0)1411"])).to_list() == ["(0)1411"]


def test_each_column_has_its_own_width_and_tables_share_it():
    invoices = pl.DataFrame({"supplier_industry": ["25111", "46510"], "buyer_industry": ["1111", "2511"]})
    returns = pl.DataFrame({"supplier_industry": ["1110"]})
    tables = restore_leading_zeros({"lines": invoices, "returns": returns}, pl.all(), None, FitLog())
    assert tables["lines"].equals(invoices)
    assert tables["returns"]["supplier_industry"].to_list() == ["01110"]


def test_stripped_code_table_gives_no_wrong_name():
    code_table = build_code_table(KSIC_CODES).with_columns(pl.col("code").str.strip_prefix("0"))
    names = dict(find_code_names(code_table, pl.Series(["01110", "11111"]), FitLog()).rows())
    assert names == {"01110": "name of 01110", "11111": "name of 11111", "1111": "name of 1111"}
