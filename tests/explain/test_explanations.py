"""Property tests: every row's explanation holds in the input rows, and matches its paths, diagram and attribution."""

import datetime
import json
import logging
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from explanation_checks.base import FALLBACKS, get_names, list_edges
from explanation_checks.network import GraphChecker, ProspectChecker
from explanation_checks.sessions import SessionChecker

import whynext
from whynext.data.samples import generate_invoices, generate_shop

FAST_SETTINGS = {"model": "none", "ranker_training": {"max_epochs": 3}}
DIAGRAM_CHECK_INTERVAL = 101
START_TIME = datetime.datetime(2025, 1, 1)


def check_rows(checker, table, query=None):
    """Assert every invariant on every row, and return the number of clauses of each type."""
    clause_counts = Counter()
    for index, row in enumerate(table.iter_rows(named=True)):
        violations, clause_types = checker.check(row, query, picture=index % DIAGRAM_CHECK_INTERVAL == 0)
        assert not violations, row
        clause_counts.update(clause_types)
    return clause_counts


def check_fitted_and_new_queries(model, checker, k=20, max_query_count=60):
    rng = np.random.default_rng(0)
    keys = rng.permutation(model.graph.vocabularies[model.query_type].ids.to_list())[:max_query_count].tolist()
    clause_counts = check_rows(checker, pl.concat(model.recommend_many(keys, k)))
    field = "customers" if model.query_type == "supplier" else "items"
    for size in (1, 2, 5):
        query = {field: rng.choice(list(checker.names), size, replace=False).tolist()}
        clause_counts += check_rows(checker, model.recommend(k=k, **query), query)
    return clause_counts


def test_explanations_of_every_model_type_hold_in_the_input_rows(model, films):
    if model.query_type == "session":
        checker = SessionChecker(*generate_shop(500), get_names(model), list_edges(model))
    elif model.query_type == "supplier":
        checker = ProspectChecker(generate_invoices(), get_names(model), list_edges(model))
        query = {"sells": "butter and rye flour", "industry": "Dairy products"}
        check_rows(checker, model.recommend(k=120, **query), query)
    else:
        checker = GraphChecker(*films, get_names(model))
    check_fitted_and_new_queries(model, checker)
    top_clause_counts = check_rows(checker, model.recommend_all(1).head(100))
    assert sum(top_clause_counts[clause_type] for clause_type in FALLBACKS) <= 5


def generate_random_shop(seed):
    """Return synthetic events with returning users, repeats, trends and an order of brands, and their catalog."""
    rng = np.random.default_rng(seed)
    events = []
    for session in range(400):
        user = int(rng.integers(50))
        day = int(rng.integers(200))
        first_brand = rng.integers(8)
        items = [10 * (first_brand + step) + rng.integers(10) for step in range(rng.integers(1, 4))]
        items += list(rng.choice([user, 100 + day // 20, items[0]], rng.integers(3)))
        for step, item in enumerate(items):
            time = START_TIME + datetime.timedelta(days=day, minutes=step)
            events.append((f"user{user}@example.com/{session}", f"user{user}", time, f"item {item}"))
    catalog = [(f"item {item}", f"brand {item // 10}" if item % 7 else None) for item in range(120)]
    return (
        pl.DataFrame(events, ["session", "user", "time", "item"], orient="row"),
        pl.DataFrame(catalog, ["item", "brand"], orient="row"),
    )


@pytest.mark.parametrize("seed", range(2))
def test_session_counts_are_exact_with_users_times_brands_and_repeats(chat, seed):
    events, catalog = generate_random_shop(seed)
    model = whynext.fit_sessions(events, catalog, repeats=True, **FAST_SETTINGS)
    checker = SessionChecker(events, catalog, get_names(model), list_edges(model))
    clause_counts = check_fitted_and_new_queries(model, checker, k=30)
    assert {"history", "repeat", "trend", "together", "same_group", "next_group"} <= set(clause_counts)


@pytest.mark.parametrize("seed", range(2))
def test_prospect_claims_hold_on_sparse_random_invoices(seed):
    rng = np.random.default_rng(seed)
    product_names = [f"{first}{second}ware" for first in "bcdfg" for second in "aeiou"]
    invoices = []
    for supplier, buyer in zip(rng.integers(60, size=300), rng.zipf(1.2, size=300) % 150, strict=True):
        item = product_names[(supplier + rng.integers(2)) % len(product_names)]
        date = START_TIME.date() + datetime.timedelta(int(rng.integers(365)))
        invoices.append(
            (f"S{supplier}", f"B{buyer} and {{Sons}}", item, date, f"Trade {supplier % 9}", f"C{buyer % 20}")
        )
    invoices = pl.DataFrame(invoices, ["supplier", "buyer", "item", "date", "supplier_industry", "city"], orient="row")
    model = whynext.fit_prospects(invoices, attributes="city", **FAST_SETTINGS)
    clause_counts = check_fitted_and_new_queries(
        model, ProspectChecker(invoices, get_names(model), list_edges(model)), k=40
    )
    assert {"fact", "common_users", "popular", "similar_suppliers"} <= set(clause_counts)


@pytest.mark.parametrize("job", ["sessions", "prospects"])
def test_a_released_model_is_explained_without_its_training_rows(job, tmp_path):
    model = whynext.load(shutil.copytree(Path(__file__).parents[1] / "formats" / "1" / job, tmp_path / "model"))
    for file in tmp_path.glob("model/*/*/rows/*"):
        file.unlink()
    if job == "sessions":
        checker = SessionChecker(*generate_shop(30), get_names(model), list_edges(model))
    else:
        checker = ProspectChecker(generate_invoices()[:40], get_names(model), list_edges(model))
    assert check_fitted_and_new_queries(model, checker)


def test_checker_detects_each_invariant_violation(fitted):
    model = fitted("prospects")
    checker = ProspectChecker(generate_invoices(), get_names(model), list_edges(model))
    row = model.recommend("Alder Dairy").row(0, named=True)
    other_supplier = {"nodes": [{"type": "supplier", "id": "Elm Dairy", "name": "Elm Dairy"}]}
    for invariant, change in {
        "part": {"parts": [part | {"value": -1.0} for part in row["parts"]]},
        "paths": {"paths": []},
        "claim": {"reason": "Is a popular buyer, with 999 suppliers."},
        "goods": {"shared_keywords": "tyres"},
        "customers": {"similar_customers": "Elm Builders"},
        "leak": {"paths": [*row["paths"], other_supplier]},
        "unparsed": {"reason": "Is nice."},
    }.items():
        assert invariant in checker.check(row | change, picture=False)[0]


def test_recent_activity_is_never_claimed_for_an_inactive_buyer():
    invoices = generate_invoices()
    is_dropped = pl.col("buyer").str.starts_with("A") & (pl.col("date") > datetime.date(2025, 3, 1))
    invoices = invoices.filter(~is_dropped)
    companies = pl.DataFrame({"company": [*invoices["buyer"].unique().sort(), "Never Invoiced"]})
    model = whynext.fit_prospects(invoices, companies=companies, **FAST_SETTINGS)
    checker = ProspectChecker(invoices.drop("region"), get_names(model), list_edges(model))
    clause_counts = check_fitted_and_new_queries(model, checker, k=121, max_query_count=10)
    assert clause_counts["new_user"] + clause_counts["recent_line"]


@pytest.mark.parametrize("prefix", ["user", ""])
def test_explanations_never_identify_a_user_that_occurs_in_the_triples(prefix):
    interactions = [(f"{prefix}{900 + user}", f"f{(user + step) % 12}") for user in range(12) for step in range(3)]
    triples = [(f"{prefix}{900 + film // 4}", "reviewed", f"f{film}") for film in range(12)]
    triples += [(f"f{film}", "year", str(911 + film // 3)) for film in range(12)]
    model = whynext.fit_graph(
        pl.DataFrame(interactions, ["user", "item"], orient="row"),
        pl.DataFrame(triples, ["head", "relation", "tail"], orient="row"),
        **FAST_SETTINGS,
    )
    table = model.recommend_all()
    assert not re.search(r"90\d", " ".join(table["reason"]))
    for query, paths in table.select("query", "paths").iter_rows():
        assert set(re.findall(r'"((?:user)?90\d)"', json.dumps(paths))) <= {query}
    assert table["reason"].str.contains("\u201c911\u201d").any(), "a year that equals a numeric user id is still cited"


@pytest.mark.parametrize(
    ("sells", "expected"),
    [
        (["butter and unobtainium", "Widgets X200"], "'unobtainium', 'widgets', 'x200'"),
        ("door frame, tyre", None),
    ],
)
def test_unmatched_words_of_sells_are_logged(fitted, caplog, sells, expected):
    model = fitted("prospects")
    caplog.clear()
    with caplog.at_level(logging.INFO, "whynext"):
        model.recommend(sells=sells)
    messages = [message.split(": ")[1].split(".")[0] for message in caplog.messages]
    assert messages == ([expected] if expected else [])


def test_unmatched_morpheme_of_a_korean_compound_is_logged(caplog):
    invoices = pl.DataFrame({"supplier": ["A", "B"], "buyer": ["X", "Y"], "item": ["책상", "의자"]})
    model = whynext.fit_prospects(invoices, **FAST_SETTINGS)
    with caplog.at_level(logging.INFO, "whynext"):
        model.recommend(sells="유리책상")
    assert ": '유리'." in caplog.messages[-1]
