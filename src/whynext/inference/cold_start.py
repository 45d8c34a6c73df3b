"""Matches a new supplier's `sells` and `industry` to the keyword and industry nodes of a trade graph."""

import re
from itertools import compress
from typing import Any

import polars as pl

from whynext.data.vocabulary import UNKNOWN
from whynext.errors import InputError
from whynext.inference.id_lookup import suggest_similar_ids, to_id, to_ids
from whynext.persistence.artifact import ModelArtifact
from whynext.text.keywords import extract_keywords, split_words
from whynext.text.tokenizer import HANGUL_PATTERN, STOP_WORDS
from whynext.trade.industry_codes import list_code_ancestors, list_zero_prefixed_codes, normalize_codes
from whynext.utils.progress import log

_SECTION_PREFIX_PATTERN = r"^[A-Z](\d+)$"  # A section letter before the digits, as in "C1051".


def match_supplier_attributes(artifact: ModelArtifact, query_features: dict[str, Any]) -> tuple[list[int], list[str]]:
    """Return the node keys that `sells` and `industry` match, and an error message for each that cannot be used."""
    keys: list[int] = []
    error_messages: list[str] = []
    for option, match_nodes in (("sells", _match_keywords), ("industry", _match_industry)):
        if option not in query_features:
            continue
        try:
            keys += match_nodes(artifact, query_features[option])
        except InputError as error:
            error_messages.append(str(error))
    return keys, error_messages


def _match_keywords(artifact: ModelArtifact, item_names: Any) -> list[int]:
    """Return the node keys of the keywords in `item_names`, and log the words that match none."""
    if "keyword" not in artifact.graph.vocabularies:
        raise InputError("The invoices had no item names, so the model cannot match what a supplier sells.")
    texts = to_ids(item_names)
    if not any(texts):
        raise InputError("What the supplier sells is blank. Name the goods as invoices would.")
    descriptions = pl.Series(texts, dtype=pl.String)
    keywords = extract_keywords(descriptions, artifact.tables.get("words"))["keyword"].to_list()
    # Singular and plural both match, because a query may say "door frame" where the invoices say "door frames".
    variants = [keyword[:-1] if keyword.endswith("s") else f"{keyword}s" for keyword in keywords]
    keys = artifact.graph.find_keys("keyword", keywords + variants)
    is_matched = (keys != UNKNOWN).reshape(2, -1).any(axis=0)
    if not is_matched.any():
        log.info(
            f"No invoice has any word of {', '.join(texts)!r} as a keyword, so the list owes nothing to these goods. "
            "If they are not new to this market, name them as invoices would."
        )
    elif unmatched_words := _find_unmatched_words(descriptions, list(compress(keywords, is_matched))):
        log.info(
            f"These words of `sells` match no keyword of the invoices: {', '.join(map(repr, unmatched_words))}. "
            "The list is based on the other words."
        )
    return keys[keys != UNKNOWN].tolist()


def _find_unmatched_words(descriptions: pl.Series, matched_keywords: list[str]) -> list[str]:
    """Return the distinct words of `descriptions` that no matched keyword covers, except stop words such as "and"."""
    matched_words = set(split_words(pl.Series(matched_keywords, dtype=pl.String))["word"])
    # Korean nouns are written without spaces, so the remainder of a word around its keywords is reported.
    korean_words = sorted((word for word in matched_words if re.match(HANGUL_PATTERN, word)), key=len, reverse=True)
    unmatched_words = []
    for word in split_words(descriptions)["word"]:
        remainder = word
        for korean_word in korean_words:
            remainder = remainder.replace(korean_word, " ")
        unmatched_words += remainder.split()
    return [word for word in dict.fromkeys(unmatched_words) if word not in matched_words and word not in STOP_WORDS]


def _match_industry(artifact: ModelArtifact, code_or_name: Any) -> list[int]:
    """Return the node keys of an industry and its ancestors. An unknown code falls back to its nearest ancestor."""
    industries = artifact.graph.vocabularies.get("industry")
    if not industries:
        raise InputError("The fitted data had no industries.")
    code = normalize_codes(pl.Series([to_id(code_or_name)]))[0]
    if code not in industries.ids:
        code = next((variant for variant in list_zero_prefixed_codes(code) if variant in industries.ids), code)
    label_columns = [industries.ids, industries.names, industries.ids.str.replace(_SECTION_PREFIX_PATTERN, "$1")]
    has_section_letter = code[1:].isdecimal() and code[0].isalpha()
    numeric_code = code[1:] if has_section_letter else ""
    for candidate in [*list_code_ancestors(code), *list_code_ancestors(numeric_code)]:
        for labels in label_columns:
            matches = industries.ids.filter(labels.str.to_lowercase() == candidate.lower())
            if matches.is_empty():
                continue
            if not code.endswith(candidate):
                log.info(f"The fitted data lacks the industry {code}, so the wider {matches[0]} stands in.")
            return artifact.graph.find_keys("industry", list_code_ancestors(min(matches, key=len))).tolist()
    hint = suggest_similar_ids(industries, code) or f"They look like {industries.ids[0]!r}."
    raise InputError(f"The model has no industry {code!r}. {hint}")
