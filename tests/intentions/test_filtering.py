import json

import polars as pl
import pytest
from fakes import FakeEmbedder, FakeScorer
from hypothesis import given
from hypothesis import strategies as st

import whynext
from whynext.data.samples import generate_shop
from whynext.intentions.deduplication import merge_phrases
from whynext.llm.cache import CallCache
from whynext.llm.embedder import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER, SentenceEmbedder, detect_foreign_language

EVENTS, CATALOG = generate_shop(400)
FAST_SETTINGS = {"training": {"max_epochs": 1}}


def get_canonical_names(phrases, embedder):
    merged = merge_phrases(pl.Series(phrases, dtype=pl.String), embedder)
    return merged.nodes.names.gather(merged.rows).to_list()


@given(
    st.lists(
        st.lists(st.sampled_from(["Wash", "wash", "the", "dog", "cat", "hair", "and", "2"]), min_size=1).map(" ".join)
    )
)
def test_each_phrase_is_one_node_or_alias_regardless_of_input_order(phrases):
    merged = merge_phrases(pl.Series(phrases, dtype=pl.String), FakeEmbedder())
    assert sorted([*merged.nodes.ids, *merged.aliases["alias"]]) == sorted({phrase.lower() for phrase in phrases})
    assert get_canonical_names(phrases[::-1], FakeEmbedder())[::-1] == get_canonical_names(phrases, FakeEmbedder())


@pytest.mark.real_model
def test_real_embedder_merges_paraphrases_but_not_contrasts():
    paraphrases = [
        ("moisturize and nourish hair", "nourish and moisturize their hair"),
        ("protect skin from sun damage", "protect their skin from the sun's damage"),
        ("skin care", "skincare"),
        ("hairstyle", "hairstyles"),
    ]
    contrasts = [
        ("buy a birthday gift for a young boy", "buy a birthday gift for a young girl"),
        ("charge an iPhone 14 in the car", "charge an iPhone 15 in the car"),
        ("convert tapes to discs", "convert discs to tapes"),
        ("bake bread with gluten", "bake bread without gluten"),
        ("moisturize their hair", "moisturize their skin"),
        ("curl their hair", "straighten their hair"),
    ]
    embedder = SentenceEmbedder(ENGLISH_EMBEDDER, CallCache(), "cpu")
    node_counts = [len(set(get_canonical_names(pair, embedder))) for pair in paraphrases + contrasts]
    assert node_counts == [1] * len(paraphrases) + [2] * len(contrasts)


def test_invalid_intentions_are_dropped_and_reported_with_reasons(chat, tmp_path):
    session = EVENTS.filter(item="P049")["session"][0]
    expected_reasons = {
        "...": "empty",
        "Espresso machine": "a title",
        "buy an espresso machine": "a title",
        "enhance their overall experience": "vague",
        "sand a wall crack": "no better for its session than for others",
    }
    phrases = ["pull espresso shots", "Pull the espresso shots.", *expected_reasons]
    intentions = [{"text": text, "concepts": ["coffee", "quality"]} for text in phrases]
    path = tmp_path / "intentions.jsonl"
    path.write_text(json.dumps({"session_id": session, "item_ids": ["P049", "P050", "P051"], "intentions": intentions}))
    model = whynext.fit_sessions(EVENTS, CATALOG, intentions=path, **FAST_SETTINGS)
    dropped = model.intentions.dropped()
    assert dropped.filter(type="intention")["cause"].to_list() == list(expected_reasons.values())
    assert set(dropped.filter(type="concept")["wording"]) == {"quality"}
    assert any("Of 7 intentions written, dropped 5" in note for note in model.notes)
    aliases = model.graph.sql("SELECT name, alias FROM aliases JOIN nodes USING (key)")
    assert aliases.rows() == [("pull espresso shots", "pull the espresso shots")]


def test_intentions_rejected_by_scorer_get_no_serves_edges_or_links(chat, monkeypatch):
    monkeypatch.setattr(
        FakeScorer,
        "accepts_uses",
        lambda _, texts: pl.Series(["baby" not in text.lower() for text in texts]).to_numpy(),
    )
    model = whynext.fit_sessions(EVENTS, CATALOG, llm_sessions=60, **FAST_SETTINGS)
    assert "not a use of its products" in model.intentions.dropped()["cause"]
    baby_items = CATALOG.filter(category="Baby")["item"]
    assert all(model.intentions.served(item).is_empty() for item in baby_items)
    assert model.intentions.session(items=baby_items).is_empty()


def test_links_require_serving_item_and_coverage_grows_with_llm_sessions(chat):
    def fit_with_coverage(session_count):
        chat.requests = []
        model = whynext.fit_sessions(EVENTS, CATALOG, llm_sessions=session_count, **FAST_SETTINGS)
        return model, model.graph.stats().filter(name="sessions with an intention")["share"].item()

    model, coverage = fit_with_coverage(3)
    assert 0 < coverage < 0.7
    unsupported_links_query = """SELECT * FROM edges l WHERE origin = 'linked' AND NOT EXISTS (
        SELECT 1 FROM edges i, edges s
        WHERE i.relation = 'in_session' AND i.tail = l.head
        AND s.relation = 'serves' AND s.head = i.head AND s.tail = l.tail)"""
    assert model.graph.sql(unsupported_links_query).is_empty()
    assert fit_with_coverage(70)[1] > 0.95
    assert len(chat.requests) <= 67
    fit_with_coverage(150)
    assert 60 < len(chat.requests) <= 80


def test_annotation_selects_uncovered_sessions_first(chat, tmp_path):
    rows = EVENTS.join(CATALOG, on="item").filter(pl.col("category") != "Running").unique("item")
    annotations = [
        {
            "session_id": session,
            "item_ids": [item],
            "intentions": [{"text": f"love {title} {category}", "concepts": ["x"]}],
        }
        for session, item, title, category in rows.select("session", "item", "title", "category").rows()
    ]
    (tmp_path / "known.jsonl").write_text("\n".join(map(json.dumps, annotations)))
    whynext.fit_sessions(EVENTS, CATALOG, intentions=tmp_path / "known.jsonl", llm_sessions=10, **FAST_SETTINGS)
    assert len(chat.requests) > 5
    assert all("running" in request.lower() for request in chat.requests)


@pytest.mark.parametrize(
    ("titles", "language"),
    [
        (CATALOG["title"].to_list(), None),
        (["Mug", "Rug"], None),
        (["Kaffeemühle mit Keramikmahlwerk", "Wasserkocher aus Edelstahl", "Windeln für Neugeborene"], "de"),
        (["무선 마우스 (블랙)", "기계식 키보드", "27인치 모니터"], "ko"),
    ],
)
def test_catalog_language_selects_default_embedder(chat, monkeypatch, titles, language):
    assert detect_foreign_language(titles) == language
    embedder_names = []
    monkeypatch.setattr(
        "whynext.pipelines.sessions.fit.SentenceEmbedder",
        lambda name, *_: embedder_names.append(name) or FakeEmbedder(),
    )
    events = pl.DataFrame({"session": ["s"] * len(titles), "item": range(len(titles)), "title": titles})
    for embedder_option in (None, "mine"):
        whynext.fit_sessions(events, embedder=embedder_option, llm_sessions=0, **FAST_SETTINGS)
    assert embedder_names == [MULTILINGUAL_EMBEDDER if language else ENGLISH_EMBEDDER, "mine"]
