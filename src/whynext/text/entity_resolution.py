"""Entity resolution for company names.

"ACME LTD" and "Acme Limited" are an exact match after normalization. "Acme Suplies" and "Acme Supplies" are a fuzzy
match, found by the sorted neighborhood method.
"""

import numpy as np
import polars as pl
from rapidfuzz import process
from rapidfuzz.distance import OSA, Indel

# Selected from cleanco's terms, excluding those that are also words or common initials (as, spa, uk, ok, ent, pc).
_INFIX_LEGAL_FORMS = "ltd|limited|inc|incorporated|llc|llp|lllp|pllc|plc|gmbh|pty|pte|pvt|ltda"
_SUFFIX_LEGAL_FORMS = (
    "(?:and )?(?:co|company)|corp|corporation|lp|cic|unltd|ag|kg|kgaa|mbh|ohg|gbr|sa|sa de cv|sarl|sasu|eurl|sprl|srl"
    "|bv|bvba|nv|vof|vzw|ab|aps|oy|oyj|ehf|kft|zrt|nyrt|sro|sp z oo|uab|lda|sdn bhd|bhd|kk"
)
_PUNCTUATED_LEGAL_FORMS = r"\b(?:s\.p\.a|s\.a\.s|p\.c|s\.l|a/s)\.?\s*$"
# No space separates these from the name.
_EAST_ASIAN_LEGAL_FORMS = (
    r"주식회사|유한책임회사|유한회사|합자회사|합명회사|농업회사법인|어업회사법인|영농조합법인|영어조합법인"
    r"|(?:사단|재단|의료|학교|사회복지)법인|株式会社|有限会社|合同会社|(?:股份)?有限(?:责任)?公司"
    r"|\(\s*(?:주|유|유한|합|합자|자|사|재|의|학|복|株|有)\s*\)|^\s*[주유사재]\)"
)
_ACCOUNT_CODE_PATTERN = r"^(?:[a-z]{0,4}[\d\W_]*\d\d[\d\W_]*[a-z]?|[a-z][\W_]?\d)$"
_PLACEHOLDERS = [
    "unknown",
    "na",
    "none",
    "null",
    "other",
    "various",
    "misc",
    "redacted",
    "cash",
    "기타",
    "미상",
    "개인",
]
_SYLLABIC_SCRIPT_PATTERN = r"[\p{Hangul}\p{Han}\p{Hiragana}\p{Katakana}]"
_NEIGHBOR_COUNT = 3
_MIN_LETTERS_PER_EDIT = 6
_MAX_EDIT_DISTANCE = 2
_MIN_TRUNCATED_LENGTH = 18


def normalize_company_names(names: pl.Series) -> pl.Series:
    """Return `names` in lower case, without punctuation or legal forms. A name that has nothing else keeps them."""
    lowercase = names.cast(pl.String).str.normalize("NFKC").str.to_lowercase()
    normalized = _remove_legal_forms(lowercase)
    for fallback in (_remove_punctuation(lowercase), lowercase.str.strip_chars(), lowercase):
        normalized = normalized.zip_with(normalized != "", fallback)
    return normalized.alias(names.name)


def _remove_legal_forms(names: pl.Series) -> pl.Series:
    """Remove the legal forms and the punctuation from lowercase `names`."""
    words = _remove_punctuation(names.str.replace_all(f"{_EAST_ASIAN_LEGAL_FORMS}|{_PUNCTUATED_LEGAL_FORMS}", " "))
    words = words.str.replace_all(rf" (?:{_INFIX_LEGAL_FORMS})\b", "")
    return words.str.replace(f"(?: (?:{_SUFFIX_LEGAL_FORMS}))+$", "")


def _remove_punctuation(names: pl.Series) -> pl.Series:
    return (
        names.str.replace_all("&", " and ", literal=True)
        # A dot separates words in "co.ltd", and joins initials in "u.k.".
        .str.replace_all(r"\.(\pL\pL|\d)", " $1")
        .str.replace_all("[.'`\u2018\u2019]", "")
        .str.replace_all(r"[^\pL\pM\pN]+", " ")
        .str.strip_chars()
    )


def find_name_variants(companies: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each company whose name matches that of a company with more interactions.

    Args:
        companies: `id`, `name` and `interaction_count`.

    Returns:
        `id`, `name`, `same_as`, `same_as_name`, `likeness` (the similarity, from 0 to 1) and `certain`. Rows that are
        `certain` differ only in case, spacing, punctuation, legal form, "the" and "and". The others are fuzzy matches.
        No `same_as` value is also an `id`.
    """
    # `index` ranks the companies by interaction count. The first of a group is its canonical company.
    companies = _build_match_keys(companies).with_columns(canonical=pl.col("index").min().over("key", "numbers"))
    is_canonical = pl.col("index") == pl.col("canonical")
    exact_matches = companies.filter(~is_canonical)
    exact_matches = exact_matches.select("index", "canonical", similarity=pl.lit(1.0), certain=pl.lit(True))
    fuzzy_matches = _find_fuzzy_matches(companies.filter(is_canonical))
    # A fuzzy match for the canonical company of an exact match would form a chain, and the exact match has priority.
    fuzzy_matches = fuzzy_matches.join(exact_matches, left_on="index", right_on="canonical", how="anti")
    fuzzy_matches = _remove_chains(fuzzy_matches).with_columns(certain=pl.lit(False))
    matches = pl.concat([exact_matches, fuzzy_matches]).sort("canonical", "index")
    variants = companies[matches["index"]]
    canonical = companies[matches["canonical"]]
    return variants.select("id", "name").with_columns(
        same_as=canonical["id"],
        same_as_name=canonical["name"],
        likeness=matches["similarity"],
        certain=matches["certain"],
    )


def _build_match_keys(companies: pl.DataFrame) -> pl.DataFrame:
    """Add `words`, `key`, `numbers` and `index`, and sort by descending `interaction_count`.

    Companies whose name is an account code or a placeholder are dropped.
    """
    companies = companies.select(pl.col("id", "name").cast(pl.String), "interaction_count")
    companies = companies.with_columns(pl.col("name").fill_null(pl.col("id")))
    lowercase = companies["name"].str.normalize("NFKC").str.to_lowercase().str.strip_chars()
    words = _remove_legal_forms(lowercase)
    words = words.str.replace_all("^the | the$", "").str.replace_all(" and ", " ", literal=True)
    key = pl.col("key")
    return (
        companies.with_columns(
            words=words,
            key=words.str.replace_all(" ", "", literal=True),
            numbers=words.str.replace_all(r"\D+", " ").str.strip_chars(),
        )
        .filter(~lowercase.str.contains(_ACCOUNT_CODE_PATTERN), key.str.len_bytes() > 1, ~key.is_in(_PLACEHOLDERS))
        .sort("interaction_count", "id", descending=[True, False], nulls_last=True)
        .with_row_index("index")
    )


def _find_fuzzy_matches(companies: pl.DataFrame) -> pl.DataFrame:
    """Return `index`, `canonical` and `similarity` for each pair of names that differ by a typo or a truncation.

    This is the sorted neighborhood method with two passes. A typo preserves the prefix or the suffix of a name, so the
    two names are neighbors when sorted by the key or by the reversed key.
    """
    # Korean transcribes the same foreign sound with either of two vowels, as in 에이앤씨 and 에이엔씨.
    phonetic_key = pl.col("key").str.normalize("NFD").str.replace_all("\u1162", "\u1166").str.normalize("NFC")
    companies = companies.select("index", "words", "numbers", "key", phonetic_key=phonetic_key)
    matches = []
    for sort_key in (pl.col("phonetic_key"), pl.col("phonetic_key").str.reverse()):
        ordered = companies.sort("numbers", sort_key, "index")
        keys = ordered["phonetic_key"].to_list()
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            distances = process.cpdist(
                keys[:-offset], keys[offset:], scorer=OSA.distance, score_cutoff=_MAX_EDIT_DISTANCE
            )
            pairs = ordered.head(-offset).hstack(ordered.tail(-offset).select(pl.all().name.prefix("other_")))
            matches.append(_filter_typo_pairs(pairs.with_columns(distance=pl.Series(distances, dtype=pl.UInt32))))
    pairs = pl.concat(matches).unique(["index", "other_index"])
    similarities = process.cpdist(
        pairs["key"].to_list(), pairs["other_key"].to_list(), scorer=Indel.normalized_similarity, dtype=np.float64
    )
    return pairs.select(
        index=pl.max_horizontal("index", "other_index"), canonical=pl.min_horizontal("index", "other_index")
    ).with_columns(similarity=pl.Series(similarities).round(3))


def _filter_typo_pairs(pairs: pl.DataFrame) -> pl.DataFrame:
    """Return the `pairs` whose difference is a typo or a truncation.

    Only the differing words are compared: a similarity over the full name would match "North Road" with "South Road".
    """
    distance = pl.col("distance")
    words = pl.col("words")
    other_words = pl.col("other_words")
    # A fixed-width field truncates a name inside a word. Additional complete words mean a branch or another company.
    is_truncated = (
        other_words.str.starts_with(words)
        & ~other_words.str.starts_with(words + " ")
        & (words.str.len_chars() >= _MIN_TRUNCATED_LENGTH)
    )
    pairs = pairs.filter(pl.col("numbers") == pl.col("other_numbers"), (distance <= _MAX_EDIT_DISTANCE) | is_truncated)
    tokens = words.str.split(" ")
    other_tokens = other_words.str.split(" ")
    pairs = pairs.with_columns(
        difference=tokens.list.set_difference(other_tokens).list.join(""),
        other_difference=other_tokens.list.set_difference(tokens).list.join(""),
    )
    difference = pl.col("difference")
    other_difference = pl.col("other_difference")
    letter_count = pl.min_horizontal(difference.str.len_chars(), other_difference.str.len_chars())
    # A deletion rarely yields another name, even in a shorter word. A different first letter usually does.
    has_deletion = pl.col("key").str.len_chars() != pl.col("other_key").str.len_chars()
    is_typo = (
        (letter_count + has_deletion >= distance * _MIN_LETTERS_PER_EDIT)
        & (difference.str.head(1) == other_difference.str.head(1))
        & ~difference.str.contains(r"\d")
    )
    # Two Korean districts or schools may differ in a single syllable.
    is_syllabic = (difference + other_difference).str.contains(_SYLLABIC_SCRIPT_PATTERN)
    return pairs.filter((distance == 0) | ((is_truncated | is_typo) & ~is_syllabic))


def _remove_chains(pairs: pl.DataFrame) -> pl.DataFrame:
    """Keep for each `index` its most similar `canonical` company that is not itself a variant of another."""
    pairs = pairs.sort("index", "similarity", "canonical", descending=[False, True, False])
    variants: set[int] = set()
    keep_mask = np.zeros(len(pairs), dtype=bool)
    for row, (index, canonical) in enumerate(pairs.select("index", "canonical").iter_rows()):
        if index not in variants and canonical not in variants:
            variants.add(index)
            keep_mask[row] = True
    return pairs.filter(keep_mask)
