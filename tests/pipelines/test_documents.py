"""Voids and corrections, from files to saved models, on synthetic data."""

from pathlib import Path

import polars as pl

import whynext

FAST_OPTIONS = {"training": {"max_epochs": 1}, "ranker_training": {"max_epochs": 1}}
SALES = """supplier,buyer,invoice,date,item,amount,status
Ash,Elm,1,2025-01-13,flour,10,paid
Ash,Oak,2,2025-01-14,sugar,20,paid
Ash,Yew,3,2025-01-15,salt,30,paid
Birch,Oak,2,2025-01-14,jars,40,paid
Birch,Fir,3,2025-01-16,lids,50,paid
Birch,Yew,4,2025-01-17,lids,60,paid
"""
CHANGES = """supplier,buyer,invoice,date,item,amount,status
Ash,Oak,2,2025-01-14,sugar,20,void
Ash,Fir,3,2025-01-15,salt,30,paid
"""


def test_update_makes_buyers_of_voided_and_corrected_invoices_recommendable(run):
    Path("sales.csv").write_text(SALES)
    Path("changes.csv").write_text(CHANGES)
    run("fit", "prospects", "sales.csv", "--model", "none", "--out", "m")
    run("update", "m", "changes.csv")
    model = whynext.load("m")
    assert set(model.recommend("Ash")["target"]) == {"Oak", "Yew"}
    assert model.update("sales.csv", left_out="left.csv") is model
    assert pl.read_csv("left.csv").select("row", "cause").rows() == [
        (3, "voided in another file"),
        (4, "replaced by a later file"),
    ]


def test_list_of_cancelled_orders_updates_a_sessions_model():
    orders = pl.DataFrame({"order_id": list("112233"), "item": list("abacbc")})
    model = whynext.fit_sessions(orders, **FAST_OPTIONS).update(
        pl.DataFrame({"order_id": ["2"], "status": ["cancelled"]})
    )
    assert model.graph.vocabularies["session"].ids.to_list() == ["1", "3"]
    assert model.update(orders) is model
