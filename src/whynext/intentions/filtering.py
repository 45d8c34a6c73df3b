"""Filters annotated intentions, merges their paraphrases, and finds the items that may serve each."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.data.vocabulary import UNKNOWN
from whynext.intentions.dataset import SessionDataset
from whynext.intentions.deduplication import MergedPhrases, merge_phrases, normalize_phrase
from whynext.intentions.stop_words import find_stop_words, split_words
from whynext.intentions.verification import MIN_SERVES_SIMILARITY, find_supporting_items
from whynext.linalg.dense import center_vectors, compute_pair_dots, find_nonzero_rows, normalize_vectors
from whynext.linalg.sparse import count_pairs, find_row_argmax, get_entry_rows, split_row_blocks, sum_pair_weights
from whynext.llm.embedder import Embedder
from whynext.llm.scorers.base import PlausibilityModel
from whynext.retrieval.ivf_index import find_nearest

# The reasons for dropping an annotation. They are saved with the model.
EMPTY_REASON = "empty"
TITLE_REASON = "a title"
VAGUE_REASON = "vague"
UNGROUNDED_REASON = "no better for its session than for others"
UNUSED_REASON = "not a use of its products"

_PURCHASE_PREFIX = re.compile(r"(?i)^(?:to )?(?:buy|purchase|order|get|have|own|shop for) (?:(?:an?|the|some|new) )*")
_MIN_TITLE_OVERLAP = 0.6
_MAX_REFERENCE_ITEMS = 2000
_SIMILARITY_TOLERANCE = 1e-5  # Rounding errors must not rank an item above itself.
_MAX_P_VALUE = 0.5
_MAX_INTENTIONS_PER_ITEM = 3


@dataclass(frozen=True)
class FilteredIntentions:
    annotations: pl.DataFrame
    """Every input row, with either its drop reason in `dropped` or its intention index in `row`."""
    intentions: MergedPhrases
    embeddings: np.ndarray
    """Shape (intentions, embedding_dim)."""
    serves: sparse.csr_array
    """Shape (items, intentions): the text similarity of each item to the few intentions that it may serve."""

    @property
    def accepted_annotations(self) -> pl.DataFrame:
        return self.annotations.filter(pl.col("dropped").is_null())


class IntentionFilter:
    """Drops intentions that are empty, repeat a title, are vague, or are not grounded in their session's items.

    `sessions` holds the training events of `dataset`. If `drop` is false, only empty phrases are dropped.
    """

    def __init__(
        self,
        dataset: SessionDataset,
        sessions: Sequences,
        item_embeddings: np.ndarray,
        embedder: Embedder,
        *,
        drop: bool,
    ) -> None:
        self._dataset = dataset
        self._sessions = sessions
        self._embedder = embedder
        self._drop = drop
        self._has_text = find_nonzero_rows(item_embeddings)
        self._item_embeddings = center_vectors(item_embeddings)
        self._stop_words = find_stop_words(dataset.get_item_texts())
        event_items = sessions.to_events()[1]
        event_items = np.random.default_rng(0).permutation(event_items[self._has_text[event_items]])
        self._reference_embeddings = self._item_embeddings[event_items[:_MAX_REFERENCE_ITEMS]]

    def filter_annotations(
        self, annotations: pl.DataFrame, scorer: PlausibilityModel | None = None
    ) -> FilteredIntentions | None:
        """Filter and merge the intentions in `annotations`. Returns None if all are dropped.

        `scorer`, if provided, also verifies the generated intentions against their products. A row whose optional
        column `judged` is true was filtered by a previous fit, and keeps its value of `dropped`.
        """
        row_count = len(annotations)
        is_judged = annotations.get_column("judged", default=pl.repeat(False, row_count, eager=True)).fill_null(False)
        annotations = annotations.with_columns(normalize_phrase(pl.col("intention")))
        phrases = annotations["intention"]
        similarities = self.count_annotation_items(annotations)
        embeddings = self._embedder.embed(phrases.to_list())
        similarities.data = compute_pair_dots(
            embeddings, get_entry_rows(similarities), self._item_embeddings, similarities.indices
        )
        supporting_items, p_values = self._find_most_similar_items(similarities, embeddings)

        drop_reasons = self._list_drop_reasons(phrases, similarities, p_values)
        for row in is_judged.arg_true():
            drop_reasons[row] = annotations["dropped"][row]
        if scorer and self._drop:
            is_unverified = (annotations["origin"] == "generated") & ~is_judged
            queried_rows = np.flatnonzero(is_unverified.to_numpy() & [not reason for reason in drop_reasons])
            supporting_items[queried_rows] = find_supporting_items(
                self._dataset, similarities[queried_rows], phrases.gather(queried_rows), scorer
            )
            for row in queried_rows[supporting_items[queried_rows] == UNKNOWN]:
                drop_reasons[row] = UNUSED_REASON
        accepted_rows = np.flatnonzero([reason is None for reason in drop_reasons])
        if not len(accepted_rows):
            return None

        merged = merge_phrases(phrases.gather(accepted_rows), self._embedder)
        embeddings = self._embedder.embed(merged.nodes.names.to_list())
        intention_rows = pl.Series("row", [None] * row_count, pl.Int64).scatter(accepted_rows, merged.rows)
        annotations = annotations.with_columns(intention_rows, dropped=pl.Series(drop_reasons, dtype=pl.String))
        supporting_items = supporting_items[accepted_rows]
        has_support = supporting_items != UNKNOWN
        support_counts = count_pairs(
            merged.rows[has_support], supporting_items[has_support], (len(embeddings), len(self._item_embeddings))
        )
        serves = self._find_serves_candidates(embeddings, support_counts)
        return FilteredIntentions(annotations, merged, embeddings, serves)

    def is_vague(self, phrase: str) -> bool:
        """Return whether `phrase` has only stop words. Always false if `drop` is false."""
        return self._drop and self._stop_words.issuperset(split_words(phrase))

    def count_annotation_items(self, annotations: pl.DataFrame) -> sparse.csr_array:
        """Count the items with text that each annotation is based on. The shape is (annotations, items).

        These are its `item_ids`, or the items of its session if none of `item_ids` is a known item with text.
        """
        exploded = annotations.select("item_ids").with_row_index().explode("item_ids").drop_nulls()
        explicit_items = self._dataset.items.encode(exploded["item_ids"])
        is_usable = (explicit_items != UNKNOWN) & self._has_text[explicit_items]
        explicit_rows = exploded["index"].to_numpy()[is_usable]
        event_rows, event_items = self._sessions[annotations["session"].to_numpy()].to_events()
        is_fallback = ~np.isin(event_rows, explicit_rows) & self._has_text[event_items]
        return count_pairs(
            np.append(explicit_rows, event_rows[is_fallback]),
            np.append(explicit_items[is_usable], event_items[is_fallback]),
            (len(annotations), len(self._item_embeddings)),
        )

    def _find_most_similar_items(
        self, similarities: sparse.csr_array, embeddings: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the most similar item of each row of `similarities` (annotations, items), and its p-value.

        The p-value is the probability that equally many random items include a more similar one. An empty row has the
        item `UNKNOWN`.
        """
        row_count = len(embeddings)
        best_entries = find_row_argmax(similarities)
        item_counts = np.diff(similarities.indptr)
        has_items = item_counts > 0
        best_items = np.full(row_count, UNKNOWN)
        best_items[has_items] = similarities.indices[best_entries]
        best_similarities = np.full(row_count, np.inf)
        best_similarities[has_items] = similarities.data[best_entries]

        reference_count = len(self._reference_embeddings)
        exceedance_counts = np.zeros(row_count)
        for block in split_row_blocks(row_count, reference_count):
            thresholds = best_similarities[block, None] + _SIMILARITY_TOLERANCE
            exceedance_counts[block] = (embeddings[block] @ self._reference_embeddings.T > thresholds).sum(axis=1)
        p_values = 1 - (1 - exceedance_counts / max(reference_count, 1)) ** item_counts
        return best_items, p_values

    def _list_drop_reasons(
        self, phrases: pl.Series, similarities: sparse.csr_array, p_values: np.ndarray
    ) -> list[str | None]:
        titles = self._dataset.products["title"].fill_null("")
        items_by_row = np.split(similarities.indices, similarities.indptr[1:-1])
        return [
            self._get_drop_reason(phrase, titles.gather(items).to_list(), p_value)
            for phrase, items, p_value in zip(phrases, items_by_row, p_values, strict=True)
        ]

    def _get_drop_reason(self, phrase: str, titles: list[str], p_value: float) -> str | None:
        if not split_words(phrase):
            return EMPTY_REASON
        if not self._drop:
            return None
        if _repeats_title(phrase, titles):
            return TITLE_REASON
        if self.is_vague(phrase):
            return VAGUE_REASON
        if p_value > _MAX_P_VALUE:
            return UNGROUNDED_REASON
        return None

    def _find_serves_candidates(
        self, intention_embeddings: np.ndarray, support_counts: sparse.csr_array
    ) -> sparse.csr_array:
        """Return similarities of shape (items, intentions). `support_counts` has the shape (intentions, items).

        An item must be similar both to an intention's text and to the centroid of its supporting items, so the
        similarity is the geometric mean of those two cosines.
        """
        item_embeddings = self._item_embeddings
        centered_intentions = center_vectors(intention_embeddings)
        support_centroids = normalize_vectors(support_counts @ item_embeddings)
        neighbors = find_nearest(
            item_embeddings, centered_intentions + support_centroids, _MAX_INTENTIONS_PER_ITEM, "items' intentions"
        )
        items = neighbors.queries
        intentions = neighbors.targets
        text_cosines = compute_pair_dots(item_embeddings, items, centered_intentions, intentions).clip(0)
        centroid_cosines = compute_pair_dots(item_embeddings, items, support_centroids, intentions).clip(0)
        similarities = np.sqrt(text_cosines * centroid_cosines)
        mask = similarities >= MIN_SERVES_SIMILARITY
        shape = (len(item_embeddings), len(intention_embeddings))
        return sum_pair_weights(items[mask], intentions[mask], similarities[mask], shape)


def _repeats_title(phrase: str, titles: list[str]) -> bool:
    """Return whether `phrase` is most of one of `titles`, or a purchase verb followed only by words of one title."""
    remainder = _PURCHASE_PREFIX.sub("", phrase)
    has_purchase_prefix = remainder != phrase
    words = set(split_words(remainder))
    for title in titles:
        title_words = set(split_words(title))
        if words <= title_words and (has_purchase_prefix or len(words) >= _MIN_TITLE_OVERLAP * len(title_words)):
            return True
    return False
