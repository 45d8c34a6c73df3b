"""Tokenizes item names and removes the tokens that do not describe the goods: sizes, dates, codes and stop words."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from whynext.data.vocabulary import Vocabulary
from whynext.linalg.sparse import expand_counts
from whynext.utils.arrow import split_into_lists

_FUNCTION_WORDS = (
    "a about above after all also an and any are as at be been before being below between both but by can de during "
    "each either etc for from has have he her his if in include included includes including into is it its la "
    "may more must no non not of off on only or other others our out over per shall she should so such than that the "
    "their them there these they this those through to under up upon using via was we were when where which while "
    "who will with within without would you your ii iii iv 관련 위한 포함 미포함 제외 이상 이하"
)
_DATE_WORDS = (
    "jan feb mar apr jun jul aug sep sept oct nov dec january february march april june july august september "
    "october november december fy year years month months 년도 연도 학년도 월분 분기 상반기 하반기"
)
_UNITS = (
    "ea pcs pk qty kg mg ml cl oz lb lbs ltr mm cm km ft kb gb mb tb kw kwh kva hz mhz ghz mah yr yrs hr hrs "
    "개입 인치 미터 리터 킬로그램"
)
_LEGAL_FORMS = "co corp corporation gmbh inc incorporated llc llp ltd plc"
_BOILERPLATE = (
    "amount based contract following invoice item items misc miscellaneous order orders part parts payment po "
    "procured provide provided provides providing purchase purchased purchases ref related required sn subcontract "
    "sundry total various "
    "계약 관급 관급자재 구매 구입 기타 납품 단가 물품 발주 부분품 부품 수량 일식 제품 조달 추가 품목 합계"
)
STOP_WORDS = frozenset(f"{_FUNCTION_WORDS} {_DATE_WORDS} {_UNITS} {_LEGAL_FORMS} {_BOILERPLATE}".split())

HANGUL_PATTERN = "[가-힣]"
_LETTER = r"[\p{L}\p{M}--\p{Hangul}]"
_ALPHANUMERIC = r"[\p{L}\p{M}\p{N}--\p{Hangul}]"
# These words are units only after a number.
_AMBIGUOUS_UNITS = (
    "pc|packs?|box(?:es)?|cases?|sets?|inch(?:es)?|lit(?:re|er)s?|gallons?|tons?|hours?|days?|weeks?|proof"
)
_KOREAN_AMBIGUOUS_UNITS = "학년도|차년도|회계연도|년도|년산|년형|년|월분|개월|개입|분기|인치|인용|인승|회용|차분"
# Each match is replaced by its first capture group and a comma, which ends the run of tokens.
_NOISE_PATTERNS = [
    "()(?:주식|유한책임|유한|합자|합명)회사",
    rf"(\p{{N}}) ?(?:{_AMBIGUOUS_UNITS}|{_KOREAN_AMBIGUOUS_UNITS})\b",
    rf"(\p{{N}})(?:{_KOREAN_AMBIGUOUS_UNITS})",
    # One or two syllables directly after a number are a Korean counter word.
    rf"\b(\p{{N}}+){HANGUL_PATTERN}{{1,2}}\b",
    # A word that is joined to its size or its year is not part of a serial number.
    rf"({_LETTER}{{4}})[-_](?:[\d.]+(?:{_UNITS.replace(' ', '|')}|l|g)|20\d\d)\b",
    rf"()(?:{_ALPHANUMERIC}+[-_])*{_ALPHANUMERIC}*\p{{N}}{_ALPHANUMERIC}*(?:[-_]{_ALPHANUMERIC}+)*",
]
_MIN_WORD_LENGTH = 2
_MAX_WORD_LENGTH = 40


def normalize_words(text: pl.Expr) -> pl.Expr:
    """Normalize the case, character width and whitespace of `text`, and remove format characters and possessives."""
    normalized = text.str.replace_all(r"[\p{Cf}\u2122\u00ae]", "").str.normalize("NFKC")
    normalized = normalized.str.to_lowercase().str.replace_all(r"['\u2019]s?\b", "")
    return normalized.str.replace_all(r"\s+", " ").str.strip_chars()


@dataclass(frozen=True)
class TokenizedNames:
    """Item names, each distinct one tokenized once. A name's `row` is its index in `vocabulary`."""

    vocabulary: Vocabulary
    """The distinct names."""
    rows: np.ndarray
    """Shape (input names,): the row of each name, or UNKNOWN for a null."""
    tokens: pl.DataFrame
    """`row`, `run`, `word` and `korean`, in text order. A run is a sequence of tokens separated only by spaces."""
    token_strings: pl.Series
    """The text of each `word` id in `tokens`."""
    padded_names: pl.DataFrame
    """`row` and `text`: the normalized name with a space on both sides of each word and punctuation mark."""

    @classmethod
    def from_series(cls, names: pl.Series) -> TokenizedNames:
        """Tokenize `names`. Space-delimited segments repeat across names, so each distinct one is processed once."""
        vocabulary, rows = Vocabulary.factorize(names.cast(pl.String))
        # The tab keeps a number in one segment with the next word, which may be its unit.
        segment_lists = vocabulary.ids.str.replace_all(r"(\p{N}) +", "${1}\t").str.split(" ")
        segment_counts = segment_lists.list.len().to_numpy().astype(np.int64)
        segment_vocabulary, segment_ids = Vocabulary.factorize(segment_lists.explode())
        segments = segment_vocabulary.ids.to_frame("text").with_columns(normalize_words(pl.col("text")))

        segment_tokens = _tokenize_segments(segments)
        token_vocabulary = Vocabulary.from_columns(segment_tokens.filter("is_keyword")["word"])
        segment_tokens = segment_tokens.with_columns(
            word=token_vocabulary.encode(segment_tokens["word"]).astype(np.int32)
        )

        # Copy the tokens of each distinct segment to each of its occurrences.
        token_counts = np.bincount(segment_tokens["index"], minlength=len(segment_vocabulary))
        token_starts = np.cumsum(token_counts) - token_counts
        occurrences, offsets = expand_counts(token_counts[segment_ids])
        tokens = segment_tokens.drop("index")[token_starts[segment_ids[occurrences]] + offsets]
        tokens = tokens.with_columns(row=np.arange(len(vocabulary), dtype=np.int32).repeat(segment_counts)[occurrences])
        starts_run = ~pl.col("is_keyword") | pl.col("korean") | (pl.col("row") != pl.col("row").shift(fill_value=0))
        tokens = tokens.with_columns(run=starts_run.cum_sum()).filter("is_keyword").drop("is_keyword")

        padded_segments = segments.select(_pad_tokens(pl.col("text"))).to_series().str.strip_suffix(" ")
        padded_texts = split_into_lists(padded_segments.gather(segment_ids), segment_counts).list.join("") + " "
        padded_names = padded_texts.to_frame("text").with_row_index("row").cast({"row": pl.Int32})
        return cls(vocabulary, rows, tokens, token_vocabulary.ids, padded_names)

    def select(self, rows: np.ndarray) -> TokenizedNames:
        """Return the tokens of the names in `rows`. Row numbers do not change."""
        is_selected = np.zeros(len(self.vocabulary) + 1, dtype=bool)  # UNKNOWN indexes the extra element.
        is_selected[rows] = True
        tokens = self.tokens.filter(is_selected[self.tokens["row"].to_numpy()])
        padded_names = self.padded_names.filter(is_selected[self.padded_names["row"].to_numpy()])
        return replace(self, rows=rows, tokens=tokens, padded_names=padded_names)

    def get_tokens(self, *, korean: bool) -> pl.DataFrame:
        """Return `row` and `word`, as text, for the Korean tokens or for the others."""
        tokens = self.tokens.filter(korean=korean)
        return tokens.select("row", word=self.token_strings.gather(tokens["word"]))

    def match_phrases(self, phrases: pl.Series) -> pl.DataFrame:
        """Return `row` and `word` for each occurrence of one of the normalized `phrases` at token boundaries."""
        patterns = phrases.to_frame("word").with_columns(padded=_pad_tokens(pl.col("word")))
        if patterns.is_empty() or self.padded_names.is_empty():
            return pl.DataFrame(schema={"row": pl.Int32, "word": pl.String})
        match_lists = pl.col("text").str.extract_many(patterns["padded"].unique().to_list(), overlapping=True)
        matches = self.padded_names.lazy().select("row", padded=match_lists).explode("padded")
        return matches.join(patterns.lazy(), on="padded").select("row", "word").collect()


def _tokenize_segments(segments: pl.DataFrame) -> pl.DataFrame:
    """Return the segment's `index`, `word`, `korean` and `is_keyword` for each word or punctuation mark, in order."""
    text = pl.col("text")
    for pattern in _NOISE_PATTERNS:
        text = text.str.replace_all(pattern, "${1},")
    # A hyphen after a single letter, as in "x-ray", is the only punctuation that a word may contain.
    token_pattern = rf"{HANGUL_PATTERN}{{1,{_MAX_WORD_LENGTH}}}|(?: [a-z]-[a-z]{{2}})?{_LETTER}+|\S"
    word = pl.col("word")
    tokens = segments.select(word=(" " + text).str.extract_all(token_pattern)).with_row_index()
    tokens = tokens.explode("word").drop_nulls().with_columns(word.str.strip_chars())
    return tokens.with_columns(korean=word.str.contains(HANGUL_PATTERN), is_keyword=can_be_keyword(word))


def can_be_keyword(word: pl.Expr) -> pl.Expr:
    """Return whether `word` starts with a letter, has a valid length and is not a stop word."""
    starts_with_letter = word.str.contains(rf"^(?:{HANGUL_PATTERN}|[\p{{L}}--\p{{Hangul}}])")
    has_valid_length = word.str.len_chars().is_between(_MIN_WORD_LENGTH, _MAX_WORD_LENGTH)
    return starts_with_letter & has_valid_length & ~word.is_in(STOP_WORDS)


def split_tokens(text: pl.Expr) -> pl.Expr:
    """Return the list of words in normalized `text`. Hangul is separated from other scripts and from digits."""
    return text.str.extract_all(rf"\p{{Hangul}}+|{_ALPHANUMERIC}+")


def _pad_tokens(text: pl.Expr) -> pl.Expr:
    """Put one space on both sides of each token, so that a substring search matches only at token boundaries."""
    tokens = text.str.extract_all(rf"\p{{Hangul}}+|{_ALPHANUMERIC}+|\S")
    return (" " + tokens.list.join(" ") + " ").replace("  ", " ")
