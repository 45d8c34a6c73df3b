"""Filters and merges the concepts of intentions, and builds the `has_concept` edges."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from whynext.intentions.deduplication import MergedPhrases, merge_phrases, normalize_phrase
from whynext.intentions.filtering import VAGUE_REASON
from whynext.linalg.dense import compute_pair_dots
from whynext.linalg.sparse import split_row_blocks
from whynext.llm.embedder import Embedder

_OFF_TOPIC_REASON = "not about its intention"
_MAX_REFERENCE_CONCEPTS = 1000
_MIN_REFERENCE_CONCEPTS = 50
# A small model often gives one intention the concept of another. A concept is dropped if more than this fraction of
# all concepts are more similar to its intention.
_MAX_RELATIVE_RANK = 0.35


@dataclass(frozen=True)
class Concepts:
    merged: MergedPhrases
    embeddings: np.ndarray
    """Shape (concepts, embedding_dim)."""
    edges: pl.DataFrame
    dropped: pl.DataFrame
    """The `session`, `cause` and `wording` of each mention that produced no edge."""


def filter_concepts(
    annotations: pl.DataFrame,
    intention_embeddings: np.ndarray,
    embedder: Embedder,
    is_vague: Callable[[str], bool],
    *,
    drop: bool,
) -> Concepts:
    """Drop vague and off-topic concepts, and merge the paraphrases among the rest.

    `annotations` has the `session`, `row`, `concepts` and `origin` of each accepted intention, where `row` indexes
    `intention_embeddings`. If `drop` is false, off-topic concepts are kept.
    """
    mentions = (
        annotations.explode("concepts")
        .with_columns(concept=normalize_phrase(pl.col("concepts")))
        .filter(pl.col("concept") != "")
    )
    phrases = mentions["concept"].to_list()
    vague_mask = np.array([is_vague(phrase) for phrase in phrases], dtype=bool)
    off_topic_mask = np.zeros(len(phrases), dtype=bool)
    if drop and len(set(phrases)) >= _MIN_REFERENCE_CONCEPTS:
        relative_ranks = _compute_relative_ranks(intention_embeddings, mentions["row"].to_numpy(), phrases, embedder)
        off_topic_mask = relative_ranks > _MAX_RELATIVE_RANK
    drop_mask = vague_mask | off_topic_mask
    drop_reasons = pl.Series("cause", np.where(vague_mask, VAGUE_REASON, _OFF_TOPIC_REASON), pl.String)
    dropped = mentions.select("session", drop_reasons, wording="concept").filter(drop_mask)
    mentions = mentions.filter(~drop_mask)

    merged = merge_phrases(mentions["concept"], embedder)
    edges = (
        mentions.select("origin", head="row", tail=merged.rows)
        .group_by("head", "tail", maintain_order=True)
        .agg(pl.col("origin").first(), support=pl.len(), relation=pl.lit("has_concept"))
    )
    embeddings = embedder.embed(merged.nodes.names.to_list()) if len(edges) else intention_embeddings[:0]
    return Concepts(merged, embeddings, edges, dropped)


def _compute_relative_ranks(
    intention_embeddings: np.ndarray, intention_rows: np.ndarray, concepts: list[str], embedder: Embedder
) -> np.ndarray:
    """For each mention, estimate the fraction of distinct concepts that are more similar to its intention."""
    distinct_concepts, concept_rows = np.unique(concepts, return_inverse=True)
    concept_embeddings = embedder.embed(distinct_concepts.tolist())
    similarities = compute_pair_dots(intention_embeddings, intention_rows, concept_embeddings, concept_rows)
    references = np.random.default_rng(0).permutation(concept_embeddings)[:_MAX_REFERENCE_CONCEPTS]
    fractions = [
        (intention_embeddings[intention_rows[block]] @ references.T > similarities[block, None]).mean(axis=1)
        for block in split_row_blocks(len(intention_rows), len(references))
    ]
    return np.concatenate(fractions)
