from math import log, sqrt

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whynext.data.sequences import Sequences
from whynext.text.keywords import extract_keywords
from whynext.text.tokenizer import TokenizedNames
from whynext.text.word_discovery import REVIEW_COLUMNS, discover_words, score_prefixes

WHISKY_NAMES = ["조니워커블루 판매수수료", "조니워커블루", "3월 판매수수료"]


def run_discovery(names, groups=None, reviews=None):
    review_table = reviews and pl.DataFrame(reviews, schema={"word": pl.String, "keep": pl.Boolean}, orient="row")
    columns = [pl.Series(column, dtype=pl.String) for column in (names, groups or ["C"] * len(names))]
    return discover_words(TokenizedNames.from_series(columns[0]), columns[1], review_table)


def index_by_word(words):
    return words.rows_by_key("word", named=True, unique=True)


def test_cohesion_and_entropy_match_equations_9_and_10():
    names = "abc", "abc", "abd", "ab", "ax", "a"
    rows, token_ids = np.array([(row, "abcdx".index(token)) for row, name in enumerate(names) for token in name]).T
    scores = index_by_word(
        score_prefixes(np.arange(6), Sequences.from_events(rows, token_ids, 6), pl.Series(list("abcdx")), 3, "")
    )
    assert scores["ab"]["cohesion"] == pytest.approx(4 / 6)
    assert scores["abc"]["cohesion"] == pytest.approx(sqrt(4 / 6 * 2 / 4))
    # After "ab" come c, c, d and a boundary. After "abc" come two boundaries.
    assert scores["ab"]["entropy"] == pytest.approx(-(2 / 4 * log(2 / 4) + 2 * (1 / 4 * log(1 / 4))))
    assert scores["abc"]["entropy"] == pytest.approx(log(2))
    assert "abd" not in scores


def test_korean_scores_count_distinct_names():
    names = ["조니워커", "조니워커", "조니워커 조니워커", "조니워커를 판매", "조니워커를 수입", "조명"]
    word = index_by_word(run_discovery(names, list("ABAAAA")))["조니워커"]
    assert word["cohesion"] == pytest.approx((4 / 5 * 4 / 4 * 4 / 4) ** (1 / 3))
    assert word["entropy"] == pytest.approx(-(2 / 4 * log(2 / 4) + 2 * (1 / 4 * log(1 / 4))))
    assert (word["names"], word["example"]) == (4, "조니워커")
    # Four names in group A and one in B, and the word is in both of the two groups.
    assert word["tfidf"] == pytest.approx((1 + log(4) + 1) * (1 + log(3 / 3)))


def test_phrases_use_words_as_tokens():
    words = index_by_word(run_discovery(["Door frames", "Steel door frames", "door frames, glass", "door handle"]))
    assert list(words) == ["door frames"]
    assert (words["door frames"]["cohesion"], words["door frames"]["entropy"]) == pytest.approx((3 / 4, log(3)))


def test_new_words_and_compounds_are_classified_as_in_table_3():
    words = run_discovery(WHISKY_NAMES)
    assert dict(words.select("word", "kind").iter_rows()) == {"조니워커블루": "new word", "판매수수료": "compound"}
    assert set(extract_keywords(pl.Series(WHISKY_NAMES[:1]), words)["keyword"]) == {
        "조니워커블루",
        "판매수수료",
        "판매",
        "수수료",
    }


@pytest.mark.parametrize(
    "text", ["보안등을", "전광판", "활용한", "전광판구매", "door, frames", "door 2 frames", "oil and gas"]
)
def test_known_words_inflections_and_interrupted_phrases_are_not_discovered(text):
    assert run_discovery([f"{text} {number}" for number in range(5)]).is_empty()


def test_phrase_suffix_is_not_discovered():
    assert set(run_discovery(["Johnnie Walker Blue", "Johnnie Walker Blue 1l", "Johnnie Walker Red"])["word"]) == {
        "johnnie walker",
        "johnnie walker blue",
    }


def test_words_with_above_mean_tfidf_are_kept():
    words = run_discovery([f"door frames {size}" for size in range(9)] + ["red wine", "red wine 1l"])
    assert words.select("word", "keep", "reviewed").rows() == [("door frames", True, False), ("red wine", False, False)]


def test_reviews_override_the_default_and_stay_in_the_result():
    reviews = [(" 조니워커블루", False), ("\uff24oor   FRAMES", True), ("수수료", False), ("수수료 ", True)]
    words = run_discovery(WHISKY_NAMES, reviews=[*reviews, ("  ", True), (None, True), ("판매수수료", None)])
    assert set(words.select("word", "kind", "names", "keep", "reviewed").rows()) == {
        ("조니워커블루", "new word", 2, False, True),
        ("판매수수료", "compound", 2, True, False),
        ("door frames", "yours", 0, True, True),
        ("수수료", "yours", 2, False, True),
    }
    assert run_discovery(WHISKY_NAMES, reviews=words.filter("reviewed").select("word", "keep").rows()).equals(words)


def test_empty_input_returns_only_reviewed_words():
    assert run_discovery([]).schema == REVIEW_COLUMNS
    assert run_discovery([], reviews=[("glass", True)])["word"].to_list() == ["glass"]


NAME_FRAGMENTS = st.sampled_from(["조니", "워커", "판매", "수수료", "를", " ", " door", " frames", " red", ",", "7"])
NAMES = st.lists(NAME_FRAGMENTS, max_size=6).map("".join) | st.text(max_size=6)


@settings(max_examples=20)
@given(st.lists(st.tuples(NAMES, st.sampled_from("AB")), unique=True, min_size=1, max_size=30), st.data())
def test_result_is_invariant_to_row_order(pairs, data):
    words = run_discovery(*zip(*pairs, strict=True))
    assert words.equals(run_discovery(*zip(*data.draw(st.permutations(pairs)), strict=True)))
    assert words["word"].is_unique().all()
    assert words["cohesion"].is_between(0, 1).all()
    assert (words["cohesion"] * words["entropy"]).is_sorted(descending=True)


@settings(max_examples=20)
@given(st.lists(NAMES, unique=True, max_size=10), st.lists(st.tuples(NAMES, st.booleans()), min_size=1, max_size=5))
def test_rejected_word_is_never_a_keyword(names, reviews):
    words = run_discovery(names, reviews=reviews)
    keywords = extract_keywords(pl.Series(names, dtype=pl.String), words)
    assert set(keywords["keyword"]).isdisjoint(words.filter("reviewed", keep=False)["word"])
