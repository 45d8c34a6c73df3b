"""Merges paraphrases into one node by greedy leader clustering of their embeddings."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from whynext.data.vocabulary import Vocabulary
from whynext.llm.embedder import Embedder
from whynext.retrieval.ivf_index import find_nearest

_FILLER_PATTERN = re.compile(
    r"\b(?:their|the|an?|some|and|overall|effectively|properly|easily|efficiently|themselves)\b|['\u2019]s\b|[,&]"
)
# These words change the meaning of a phrase but barely change its embedding.
_CONTRAST_PATTERN = re.compile(
    r"\d+|\b(?:not?|non|without|anti|free|un(?=\w{5})|men|man|women|woman|boy|girl|son|daughter|mother|father|"
    r"dog|cat|day|night|morning|evening|indoor|outdoor|summer|winter|hot|cold|dry|oily|wet|before|after|more|less|"
    r"increase|decrease|small|large|long|short|black|white|red|blue|green|pink|yellow)(?:(?<=un)|(?=s?\b))"
)
_DIRECTION_PATTERN = re.compile(r" (?:to|into|from) ")
_UNRELATED_PHRASES = [
    "mend a bicycle tyre",
    "bake a birthday cake",
    "file a tax return",
    "paint their nails",
    "walk the dog",
]
# Cosine similarities, rescaled so that `_UNRELATED_PHRASES` average 0 and identical texts are 1.
_MIN_SIMILARITY = 0.9
_MIN_SIMILARITY_WITH_EQUAL_STEMS = 0.75
_STEM_LENGTH = 5
_NEIGHBOR_COUNT = 20


@dataclass(frozen=True)
class MergedPhrases:
    nodes: Vocabulary
    rows: np.ndarray
    """The node index of each input phrase."""
    aliases: pl.DataFrame
    """A node's `row`, a paraphrase of its name as `alias`, and the frequency of that paraphrase as `support`."""


def normalize_phrase(text: pl.Expr) -> pl.Expr:
    return text.str.normalize("NFKC").str.replace_all(r"\s+", " ").str.strip_chars(" .!\"'")


def _remove_fillers(phrase: str) -> str:
    """Return `phrase` without a leading "to" and filler words, or unchanged if nothing would remain."""
    words = _FILLER_PATTERN.sub(" ", phrase.removeprefix("to ")).split()
    return " ".join(words) or phrase


def list_embedded_texts(phrases: list[str]) -> set[str]:
    """Return every form in which filtering and merging embed these intentions or concepts."""
    normalized = pl.select(normalize_phrase(pl.lit(pl.Series(phrases, dtype=pl.String)))).to_series()
    return {*phrases, *normalized, *map(_remove_fillers, normalized.str.to_lowercase())}


def _extract_stems(phrase: str) -> set[str]:
    return {word.removesuffix("s")[:_STEM_LENGTH] for word in re.findall(r"\w+", phrase)}


def merge_phrases(phrases: pl.Series, embedder: Embedder) -> MergedPhrases:
    """Cluster `phrases` into nodes, each named by its most frequent phrase.

    Every member must be similar to that name itself: merging is not transitive.
    """
    ids = phrases.str.to_lowercase().alias("id")
    distinct = ids.value_counts(name="support").sort(
        -pl.col("support").cast(pl.Int64), pl.col("id").str.len_chars(), "id"
    )
    representatives = _find_representatives([_remove_fillers(phrase) for phrase in distinct["id"]], embedder)
    canonical_ids = distinct["id"].gather(representatives)
    nodes = Vocabulary.from_columns(canonical_ids)
    distinct = distinct.with_columns(row=nodes.encode(canonical_ids))
    return MergedPhrases(
        nodes=Vocabulary(nodes.ids, nodes.find_most_common_values(ids, phrases)),
        rows=distinct["row"].to_numpy()[Vocabulary(distinct["id"]).encode(ids)],
        aliases=distinct.filter(pl.col("id") != canonical_ids).select("row", "support", alias="id"),
    )


def _find_representatives(phrases: list[str], embedder: Embedder) -> np.ndarray:
    """For each phrase, return the index of the preceding phrase that it merges into, or its own index."""
    representatives = np.arange(len(phrases))
    if not phrases:
        return representatives
    unrelated_embeddings = embedder.embed(_UNRELATED_PHRASES)
    embeddings = embedder.embed(phrases)
    upper_triangle = np.triu_indices(len(unrelated_embeddings), 1)
    baseline = (unrelated_embeddings @ unrelated_embeddings.T)[upper_triangle].mean()
    neighbors = find_nearest(embeddings, embeddings, _NEIGHBOR_COUNT, "like wordings")
    similarities = (neighbors.scores - baseline) / (1 - baseline)
    mask = (similarities >= _MIN_SIMILARITY_WITH_EQUAL_STEMS) & (neighbors.targets < neighbors.queries)
    candidates = zip(neighbors.queries[mask], neighbors.targets[mask], similarities[mask], strict=True)
    for index, neighbor, similarity in candidates:
        are_representatives = representatives[index] == index and representatives[neighbor] == neighbor
        if are_representatives and _are_paraphrases(phrases[index], phrases[neighbor], similarity):
            representatives[index] = neighbor
    return representatives


def _are_paraphrases(first: str, second: str, similarity: float) -> bool:
    if set(_CONTRAST_PATTERN.findall(first)) != set(_CONTRAST_PATTERN.findall(second)):
        return False
    if _have_opposite_directions(first, second):
        return False
    return (
        similarity >= _MIN_SIMILARITY
        or _extract_stems(first) == _extract_stems(second)
        or first.replace(" ", "") == second.replace(" ", "")
    )


def _have_opposite_directions(first: str, second: str) -> bool:
    """Detect swapped arguments, as in "convert tapes to discs" and "convert discs to tapes"."""
    first_segments = _DIRECTION_PATTERN.split(first, maxsplit=1)
    second_segments = _DIRECTION_PATTERN.split(second, maxsplit=1)
    return (
        len(first_segments) == len(second_segments) == 2
        and _extract_stems(first) == _extract_stems(second)
        and _extract_stems(first_segments[1]) != _extract_stems(second_segments[1])
    )
