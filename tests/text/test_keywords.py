import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from whynext.text.keywords import extract_keywords, split_words
from whynext.text.tokenizer import TokenizedNames
from whynext.text.word_discovery import discover_words


def extract_keyword_set(name, *entries):
    """Return the keywords of `name`. Each of `entries` is a `(word, kind, keep, reviewed)` row."""
    words = pl.DataFrame(entries, schema=["word", "kind", "keep", "reviewed"], orient="row") if entries else None
    return set(extract_keywords(pl.Series([name]), words)["keyword"])


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("Triple glass production and delivery", {"triple", "glass", "production", "delivery"}),
        ("TITO'S VODKA 750ml, 12 pk (March 2022) SN-88A1", {"tito", "vodka"}),
        ("LED보안등을 설치 1150\u00d7935mm", {"led", "보안등", "설치"}),
        ("\uff23af\u00e9 cr\u00e8me", {"caf\u00e9", "cr\u00e8me"}),
        ("Sol\u00adstice\u2122 solvent", {"solstice", "solvent"}),
        ("Pump RCS-509-PP C2FK6AT", {"pump"}),
        ("Vodka-750ml, 6 packs; ice packs", {"vodka", "ice", "packs"}),
        ("X-ray film", {"x-ray", "film"}),
        ("2026년 3월분 생수 10개입 20회로", {"생수"}),
        ("2026학년도교복 A4용지", {"교복", "용지"}),
        ("주식회사삼성 기타 부품 구매", {"삼성"}),
        ("Misc purchase, Acme Ltd", {"acme"}),
        ("조니워커블루", {"조니", "워커", "블루"}),
        ("12 - 34", set()),
        ("", set()),
    ],
)
def test_keywords_exclude_sizes_dates_codes_and_stop_words(name, keywords):
    assert extract_keyword_set(name) == keywords


@pytest.mark.parametrize(
    ("name", "word", "word_type", "keywords"),
    [
        ("조니워커블루 판매", "조니워커블루", "new word", {"조니워커블루", "판매"}),
        ("삼성비스포크냉장고를", "비스포크", "yours", {"삼성", "비스포크", "냉장고"}),
        ("스컴제거전광판", "스컴제거전광판", "new word", {"스컴제거전광판", "전광판"}),
        ("판매수수료", "판매수수료", "compound", {"판매수수료", "판매", "수수료"}),
        ("스테인리스", "테인", "yours", {"스테인리스"}),
        ("Steel DOOR  frames", "door frames", "compound", {"steel", "door frames", "door", "frames"}),
        ("door, frames; indoor frames", "door frames", "compound", {"door", "frames", "indoor"}),
        ("WD-40 spray", "wd-40", "yours", {"wd-40", "spray"}),
        ("LED보안등", "led 보안등", "yours", {"led 보안등", "led", "보안등"}),
        ("전자 기타", "기타", "yours", {"전자", "기타"}),
    ],
)
def test_user_dictionary_entries_are_extracted_as_keywords(name, word, word_type, keywords):
    assert extract_keyword_set(name, (word, word_type, True, False)) == keywords


def test_only_a_reviewed_rejection_removes_a_regular_keyword():
    entries = [("glass", "yours", False, True), ("유리", "yours", False, True), ("door", "compound", False, False)]
    assert extract_keyword_set("glass door 유리 창문", *entries) == {"door", "창문"}


def test_split_words_keeps_codes_and_stop_words():
    assert split_words(pl.Series(["3M코리아 Ltd"]))["word"].to_list() == ["3m", "코리아", "ltd"]


@pytest.mark.parametrize("repeated_text", ["가", "전광판 ", "a", "a-", "ab cd ", "1", "\ufdfa", "\u0301", "\x00", "ㅋ"])
def test_very_long_names_yield_a_bounded_number_of_keywords(repeated_text):
    names = pl.Series([f"{start} {repeated_text * (100_000 // len(repeated_text))}" for start in ("glass", "steel")])
    keywords = extract_keywords(names, discover_words(TokenizedNames.from_series(names), names))["keyword"]
    assert {"glass", "steel"} <= set(keywords)
    assert len(keywords) < 200


@pytest.mark.parametrize("filler", ["steel ", "steel,"])
def test_words_at_the_end_of_a_long_name_are_keywords(filler):
    keywords = extract_keywords(pl.Series([filler * 2_000 + "catalyst"]))["keyword"]
    assert set(keywords) == {"steel", "catalyst"}


@given(st.lists(st.none() | st.text() | st.text("조니워커을개입 ab1-,'"), max_size=8))
def test_any_text_gives_distinct_keywords_without_digits(names):
    keywords = extract_keywords(pl.Series(names, dtype=pl.String))
    assert keywords.schema == {"name": pl.String, "keyword": pl.String}
    assert not keywords.is_duplicated().any()
    assert set(keywords["name"]) <= set(names)
    assert all(len(keyword) > 1 and not any(map(str.isdecimal, keyword)) for keyword in keywords["keyword"])
