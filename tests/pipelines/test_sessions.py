"""The intention graph, the item graph and the recommendations of a sessions model."""

import json
import re

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import whynext
from whynext import InputError
from whynext.data.samples import generate_shop

EVENTS, CATALOG = generate_shop(120)
FAST_OPTIONS = {"training": {"max_epochs": 2}, "ranker": False}


def has_note(model, text):
    return any(text in note for note in model.notes)


def select_edges(model, relation):
    return model.graph.sql(
        "SELECT h.id AS head, t.id AS tail, origin, support FROM edges "
        f"JOIN nodes h ON head = h.key JOIN nodes t ON tail = t.key WHERE relation = '{relation}' ORDER BY ALL"
    )


def test_graph_has_all_six_edge_types(chat):
    model = whynext.fit_sessions(*generate_shop(), llm_sessions=60, **FAST_OPTIONS)
    relations = {"in_session", "has_intention", "has_concept", "before", "simultaneous", "causes"}
    assert set(model.graph.edges["relation"]) == relations | {"serves", "similar_to", "in_category"}
    origins = dict(select_edges(model, "has_intention").group_by("origin").agg(pl.col("head").n_unique()).rows())
    assert origins["generated"] > 55
    assert origins["linked"] > 1800
    assert select_edges(model, "in_session")["support"].sum() == len(generate_shop()[0])


def test_consecutive_sessions_of_a_user_support_before_edges(chat):
    daily_products = [(1, "cot sheet"), (2, "toy truck"), (3, "school bag"), (4, "phone case")]
    rows = [
        (user, f"{user} {day}", f"2025-01-0{day}", f"{color} {product}")
        for user in range(90)
        for day, product in daily_products[user % 3 : user % 3 + 2]
        for color in ("red", "blue", "green")
    ]
    events = pl.DataFrame(rows, schema=["user", "session", "date", "product_name"], orient="row")

    def fit_and_select_supported_edges(events):
        return select_edges(whynext.fit_sessions(events, **FAST_OPTIONS), "before").filter(pl.col("support") > 0)

    assert fit_and_select_supported_edges(events.drop("user")).is_empty()
    actual = fit_and_select_supported_edges(events).select(pl.col("head", "tail").str.extract(r"\w+$", 0))
    assert set() < set(actual.rows()) <= {("sheet", "truck"), ("truck", "bag"), ("bag", "case")}


def test_default_annotations_are_cached_across_seeds(chat):
    events, catalog = generate_shop(400)
    assert has_note(whynext.fit_sessions(events, catalog, **FAST_OPTIONS), "Described 200 of 200 sessions")
    chat.requests = []
    assert has_note(whynext.fit_sessions(events, catalog, seed=1, **FAST_OPTIONS), " 0 language model calls")
    assert chat.requests == []


def test_malformed_completions_are_counted_and_never_become_nodes(chat):
    original_answer = chat.answer
    chat.answer = lambda request: (
        "Sorry, I cannot help." if "Baby" in request or "baby" in request else original_answer(request)
    )
    model = whynext.fit_sessions(EVENTS, CATALOG, llm_sessions="all", **FAST_OPTIONS)
    baby_session_count = EVENTS.join(CATALOG, on="item").filter(category="Baby")["session"].n_unique()
    assert has_note(model, f"{baby_session_count} left out as malformed")
    assert not model.graph.nodes["name"].str.contains("(?i)sorry").any()


def test_fit_fails_if_every_completion_is_malformed(chat):
    chat.answer = lambda request: "No."
    with pytest.raises(InputError, match="stronger model"):
        whynext.fit_sessions(EVENTS, CATALOG)


def test_imported_intentions_get_concepts_and_disable_default_generation(chat, tmp_path):
    annotations = [
        {"session_id": "S0001", "intentions": [{"text": "Brew coffee."}, {"text": "run far", "concepts": ["Sport"]}]},
        {"session_id": "S0002", "item_ids": ["P001"], "intentions": [{"text": "brew coffee", "concepts": []}]},
        {"session_id": "gone", "intentions": [{"text": "vanish"}]},
    ]
    path = tmp_path / "intentions.jsonl"
    path.write_text("\n".join(map(json.dumps, annotations)))
    model = whynext.fit_sessions(EVENTS, CATALOG, intentions=path, drop_intentions=False, **FAST_OPTIONS)
    assert model.graph.vocabularies["intention"].ids.to_list() == ["brew coffee", "run far"]
    assert set(select_edges(model, "has_concept")["tail"]) == {"coffee things", "shopping", "sport"}
    assert not any(request.startswith("- ") for request in chat.requests)
    assert has_note(model, "Left out 1 descriptions")

    extended = whynext.fit_sessions(
        EVENTS, CATALOG, intentions=path, llm_sessions=5, drop_intentions=False, **FAST_OPTIONS
    )
    origins = dict(select_edges(extended, "has_intention").group_by("origin").agg(pl.col("head").n_unique()).rows())
    assert (origins["imported"], origins["generated"]) == (2, 5)


def test_titles_come_from_events_without_a_catalog(chat):
    model = whynext.fit_sessions(
        EVENTS.join(CATALOG.drop("category"), on="item", maintain_order="left"), **FAST_OPTIONS
    )
    assert set(model.recommend("S0001")["name"]) <= set(CATALOG["title"])
    assert len(model.intentions.session("S0001"))


def test_items_without_text_are_kept_and_their_sessions_are_unlinked(chat):
    events = pl.concat([EVENTS, pl.DataFrame({"session": ["blank"] * 2, "item": ["X1", "X2"]})])
    model = whynext.fit_sessions(events, CATALOG, llm_sessions=10, **FAST_OPTIONS)
    assert has_note(model, "lacks 2 of the events' items")
    assert model.intentions.session("blank").is_empty()
    assert model.intentions.session(items=["X1"]).is_empty()
    assert len(model.recommend(items=["X1"])) == 10


def test_fit_without_text_has_no_intention_graph(fitted):
    model = fitted("ids only")
    assert has_note(model, "no intention graph")
    assert set(model.graph.edges["relation"]) == {"in_session"}
    with pytest.raises(InputError, match="no intention graph"):
        model.intentions.session("S0001")


def test_new_session_is_linked_and_ranked_like_a_training_session(session_model):
    session_id = select_edges(session_model, "has_intention").filter(origin="linked")["head"][0]
    items = generate_shop(500)[0].filter(session=session_id)["item"]
    assert_frame_equal(
        session_model.intentions.session(items=items), session_model.intentions.session(session_id), abs_tol=1e-5
    )
    actual = session_model.recommend(items=items)
    expected = session_model.recommend(session_id)
    assert_frame_equal(actual.drop("query", "paths"), expected.drop("query", "paths"), abs_tol=1e-4)


def test_unknown_items_of_a_session_are_ignored(session_model):
    with_unknown_item = session_model.recommend(items=["P001", "unknown", "P002"])
    assert_frame_equal(with_unknown_item, session_model.recommend(items=["P001", "P002"]))


def test_only_rig_models_have_an_item_graph(fitted):
    def list_feature_groups(name):
        return [contribution["signal"] for contribution in fitted(name).recommend("S0001")["parts"][0]]

    assert (
        list_feature_groups("rigrec")
        == list_feature_groups("rig-gru")
        == ["sequence model", "concepts", "relations", "titles", "co-occurrence"]
    )
    assert list_feature_groups("sasrec") == list_feature_groups("gru") == ["sequence model"]


def test_reason_cites_intentions_only_if_their_contribution_is_positive(fitted):
    table = fitted("rigrec").recommend_all(20).filter(pl.col("reason").str.contains("want to"))
    assert len(table)
    assert all(max(contributions[1]["value"], contributions[2]["value"]) > 0 for contributions in table["parts"])
    assert not fitted("sasrec").recommend_all(20)["reason"].str.contains("want to").any()


def test_item_graph_setting_selects_the_sources(chat):
    model = whynext.fit_sessions(EVENTS, CATALOG, llm_sessions=10, item_graph="titles, concepts", **FAST_OPTIONS)
    contributions = model.recommend("S0001")["parts"][0]
    assert [contribution["signal"] for contribution in contributions] == ["sequence model", "concepts", "titles"]
    with pytest.raises(InputError, match="needs item titles"):
        whynext.fit_sessions(EVENTS, item_graph="titles")


@pytest.mark.parametrize(
    ("reorders", "requested", "expected"), [(0, None, False), (1, None, True), (1, False, False), (0, True, True)]
)
def test_repeats_are_inferred_from_data_unless_set(reorders, requested, expected):
    model = whynext.fit_sessions(pl.concat([EVENTS] * (1 + reorders)), repeats=requested, **FAST_OPTIONS)
    recommended = model.recommend_all(72).join(EVENTS, left_on=["query", "target"], right_on=["session", "item"])
    assert len(recommended) == (len(EVENTS) if expected else 0)
    assert has_note(model, "may be recommended again" if expected else "are not recommended again")


@pytest.mark.parametrize("titles", [None, ["Red mug", "Blue mug"], ["Mug", "Mug"], ["Mug", None]])
def test_fit_succeeds_on_a_single_two_event_session(chat, titles):
    catalog = titles and pl.DataFrame({"item": ["007", "7"], "title": titles})
    model = whynext.fit_sessions(pl.DataFrame({"session": [1, 1], "item": ["007", "7"]}), catalog)
    assert model.recommend(items=["007"])["target"].to_list() == ["7"]
    assert model.recommend(1).is_empty()
    assert model.recommend_all().columns == model.recommend(items=[7]).columns
    with pytest.raises(InputError, match="no validation rows"):
        model.evaluate()


def test_error_names_the_reason_for_untrainable_events(chat):
    with pytest.raises(InputError, match="just one event"):
        whynext.fit_sessions(EVENTS.unique("session"))
    with pytest.raises(InputError, match="is in the catalogue"):
        whynext.fit_sessions(EVENTS, CATALOG.with_columns(item="other " + pl.col("item")))


def test_explanations_count_other_users_without_identifying_them(tmp_path):
    session_number = pl.col("session").str.slice(1).cast(pl.Int64)
    events = EVENTS.select(
        "item",
        user=pl.format("shopper{}@example.com", session_number % 40),
        time=pl.datetime(2025, 1, 1) + pl.duration(days=session_number),
    )
    model = whynext.fit_sessions(events, model="none", ranker_training={"max_epochs": 1})
    new_rows = model.recommend(items=["P001", "P002"], k=72).to_dicts()
    assert "session_count" in json.dumps(new_rows)
    assert "example.com" not in json.dumps(new_rows)
    model.explain(items=["P001", "P002"], target=new_rows[0]["target"], picture=tmp_path / "why.html")
    assert "example.com" not in (tmp_path / "why.html").read_text()
    for row in model.recommend_all(20).iter_rows(named=True):
        assert set(re.findall(r'shopper\d+@[^"]*', json.dumps(row))) == {row["query"]}
