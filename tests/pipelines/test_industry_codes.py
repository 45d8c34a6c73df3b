"""A fit on industry codes that lost their leading zero."""

import polars as pl

import whynext
from whynext.data.samples import generate_invoices


def test_fit_nests_a_stripped_code_under_its_own_division():
    invoices = generate_invoices()
    is_farm = pl.col("supplier") == invoices["supplier"][0]
    invoices = invoices.with_columns(supplier_industry=pl.when(is_farm).then(1110).otherwise(25111))
    model = whynext.fit_prospects(invoices, model="none")
    industries = set(model.graph.vocabularies["industry"].ids)
    assert {"01110", "0111", "011", "01"} <= industries
    assert industries.isdisjoint({"1110", "111", "11"})
