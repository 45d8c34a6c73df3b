"""Queries on the intention graph of a sessions model. `model.intentions` exposes them."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.vocabulary import UNKNOWN
from whynext.errors import InputError
from whynext.graph.schema import BEFORE, CAUSES, SERVES, SIMULTANEOUS
from whynext.inference.id_lookup import Id, replace_surrogates, validate_count
from whynext.inference.session_engine import SessionEngine
from whynext.intentions.templates import to_verb_phrase
from whynext.linalg.dense import find_nonzero_rows
from whynext.linalg.sparse import binarize, get_entry_rows, keep_top_k_per_row
from whynext.llm.cache import CallCache
from whynext.llm.embedder import Embedder
from whynext.models.text_matcher import TextMatcher
from whynext.persistence.tensors import restore_module
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.utils.arrow import split_into_lists
from whynext.utils.entry_points import entry_point_methods
from whynext.utils.progress import log

# (label of the other intention, relation, the edge column of the queried intention)
_RELATION_LABELS = [
    ("comes before it", BEFORE, "tail"),
    ("comes after it", BEFORE, "head"),
    ("goes with it", SIMULTANEOUS, "head"),
    ("goes with it", SIMULTANEOUS, "tail"),
    ("is a reason for it", CAUSES, "tail"),
    ("happens because of it", CAUSES, "head"),
]
# An Enum sorts the labels in the order above.
_RELATION_LABEL_DTYPE = pl.Enum(list(dict.fromkeys(label for label, _, _ in _RELATION_LABELS)))
_MIN_INTENTION_SIMILARITY = 0.5  # The cosine below which free text matches no intention.
_WEAK_MATCH_SIMILARITY = 0.4  # The cosine below which matches are returned with a warning.
_NEAREST_INTENTION_COUNT = 4
_MAX_TEXT_LENGTH = 1000
_EXAMPLE_COUNT = 3
_SCORE_DECIMALS = 4


@entry_point_methods
class IntentionQueries:
    """Queries on an intention graph. Only text that is not a node's name or alias loads the embedding model."""

    def __init__(self, engine: SessionEngine) -> None:
        self._engine = engine
        self._artifact = engine.artifact
        self._graph = engine.artifact.graph
        self._arrays = engine.artifact.arrays
        self._intention_names = self._graph.vocabularies["intention"].names

    def top(self, k: int = 20) -> pl.DataFrame:
        """List the intentions that are linked to the most sessions.

        Args:
            k: The maximum number of intentions.

        Returns:
            The columns `intention`, `sessions` (a count), `share` (its fraction of all sessions), and `concepts` and
            `products`, which each name up to three examples.

        Raises:
            InputError: If `k` is not a positive integer.

        Example:
            >>> model.intentions.top(5)
        """
        rows = np.argsort(-self._session_counts, kind="stable")[: validate_count(k)]
        intention_concepts = self._graph.to_matrix("intention", "has_concept", "concept")
        intention_items = self._graph.to_matrix("item", SERVES, "intention").T.tocsr()
        table = pl.DataFrame({"intention": self._intention_names.gather(rows), "sessions": self._session_counts[rows]})
        return table.with_columns(
            share=(pl.col("sessions") / len(self._graph.vocabularies["session"])).round(_SCORE_DECIMALS),
            concepts=self._format_top_names(intention_concepts[rows], "concept"),
            products=self._format_top_names(intention_items[rows], "item"),
        )

    def related(self, text: str, k: int = 5) -> pl.DataFrame:
        """List the intentions that come before an intention, after it or with it, cause it, or follow from it.

        Args:
            text: An intention's name, or free text, for which the nearest intention is used.
            k: The maximum number of intentions per relation.

        Returns:
            The columns `intention`, `relation`, `other`, `score`, `sessions` (the edge's support) and `origin`.

        Raises:
            InputError: If `text` has no letter, exceeds 1,000 characters or is similar to no intention, or if `k` is
                not a positive integer.

        Example:
            >>> model.intentions.related("prepare for a newborn", k=3)
        """
        row = self._find_nearest_intention(text)
        key_offset = self._graph.offsets["intention"]
        edges = pl.concat(
            self._graph.edges.filter(pl.col(own_column) == row + key_offset, relation=relation).select(
                pl.col("tail" if own_column == "head" else "head").alias("other"),
                pl.lit(label).cast(_RELATION_LABEL_DTYPE).alias("relation"),
                pl.col("score").cast(pl.Float64).round(_SCORE_DECIMALS),
                pl.col("support").alias("sessions"),
                "origin",
            )
            for label, relation, own_column in _RELATION_LABELS
        )
        edges = edges.sort("relation", "sessions", "score", "other", descending=[False, True, True, False])
        edges = edges.filter(pl.int_range(pl.len()).over("relation") < min(validate_count(k), len(edges)))
        name = self._intention_names[row]
        if edges.is_empty():
            log.info(f"The graph relates nothing to {name!r}.")
        other_names = self._intention_names.gather(edges["other"] - key_offset).alias("other")
        edges = edges.with_columns(other_names, pl.col("relation").cast(pl.String))
        return edges.select(pl.repeat(name, pl.len()).alias("intention"), "relation", pl.exclude("relation"))

    def served(self, item: Id) -> pl.DataFrame:
        """List the intentions that a product serves.

        Args:
            item: The product's id.

        Returns:
            The columns `intention`, `score` and `sessions`, in descending order of score. It may be empty.

        Raises:
            InputError: If `item` is unknown.

        Example:
            >>> model.intentions.served("P049")
        """
        row = self._engine.resolve_row("item", item)
        item_name = self._graph.vocabularies["item"].names[row]
        scores = self._graph.to_matrix("item", SERVES, "intention", "score")[[row]]
        return self._build_intention_table(scores, f"The graph has no intention that {item_name!r} clearly serves.")

    def session(self, key: Id | None = None, *, items: Iterable[Id] | None = None) -> pl.DataFrame:
        """List the intentions of a fitted session or of a new one.

        Args:
            key: The id of a fitted session.
            items: The item ids of a new session, in order.

        Returns:
            The columns `intention`, `score` and `sessions`, in descending order of score. It is empty if no intention
            fits.

        Raises:
            InputError: Unless exactly one of `key` and `items` is given, or if `key` or all of `items` are unknown.

        Example:
            >>> model.intentions.session(items=["P049", "P050"])
        """
        scores = self._engine.get_session_intentions(key, items)
        return self._build_intention_table(scores, "No intention of the graph fits this session.")

    def concepts(self, text: str, k: int = 5) -> pl.DataFrame:
        """Rank the graph's concepts for an intention.

        Args:
            text: An intention's name, or free text.
            k: The maximum number of concepts.

        Returns:
            The columns `rank`, `concept` and `score`.

        Raises:
            InputError: If `text` has no letter or exceeds 1,000 characters, if `k` is not a positive integer, or if the
                graph has no concepts.

        Example:
            >>> model.intentions.concepts("make espresso at home")
        """
        return self._rank_nodes(self._concept_matcher, "concept", text, k).drop("id").rename({"name": "concept"})

    def products(self, text: str, k: int = 10) -> pl.DataFrame:
        """Rank the products for an intention. Items without text are never returned.

        Args:
            text: An intention's name, or free text.
            k: The maximum number of products.

        Returns:
            The columns `rank`, `item`, `name` and `score`.

        Raises:
            InputError: If `text` has no letter or exceeds 1,000 characters, or if `k` is not a positive integer.

        Example:
            >>> model.intentions.products("prepare for a newborn", k=5)
        """
        return self._rank_nodes(self._product_matcher, "item", text, k).rename({"id": "item"})

    def dropped(self) -> pl.DataFrame:
        """List the generated or imported intentions and concepts that produced no edge.

        Returns:
            One row for each, with the reason in the column `cause`.

        Example:
            >>> model.intentions.dropped()["cause"].value_counts()
        """
        return self._artifact.tables["dropped"]

    @cached_property
    def _session_counts(self) -> np.ndarray:
        """The number of sessions linked to each intention, with shape (intentions,)."""
        session_intentions = binarize(self._graph.to_matrix("session", "has_intention", "intention"))
        return session_intentions.sum(axis=0).astype(np.int64)

    @cached_property
    def _concept_matcher(self) -> TextMatcher:
        return restore_module("concepts", TextMatcher(self._arrays["concept_text"], prior=True), self._arrays)

    @cached_property
    def _product_matcher(self) -> TextMatcher:
        return restore_module("products", TextMatcher(self._arrays["item_text"], prior=False), self._arrays)

    @cached_property
    def _embedder(self) -> Embedder:
        # The cache is in memory, so that query text is never written to disk.
        return self._engine.create_embedder(CallCache(Path(":memory:")))

    def _resolve_text(self, text: str) -> tuple[int, np.ndarray]:
        """Return the row of the intention with this name or alias, or UNKNOWN, and an embedding of shape (1, dim)."""
        if not isinstance(text, str) or not any(map(str.isalpha, text)) or len(text) > _MAX_TEXT_LENGTH:
            example = self._intention_names[0]
            raise InputError(f"Give an intention in up to {_MAX_TEXT_LENGTH:,} characters, such as {example!r}.")
        text = replace_surrogates(text)
        verb_phrase = to_verb_phrase(text)
        keys = self._graph.find_keys("intention", [" ".join(text.lower().split()), verb_phrase.lower()])
        if keys.max() == UNKNOWN:
            return UNKNOWN, self._embedder.embed([verb_phrase])
        row = int(keys[keys != UNKNOWN][0]) - self._graph.offsets["intention"]
        return row, self._arrays["intention_text"][[row]]

    def _find_nearest_intention(self, text: str) -> int:
        """Return the row of the intention named `text`, or else of the one with the most similar embedding."""
        row, embedding = self._resolve_text(text)
        if row != UNKNOWN:
            return row
        nearest = rank_by_dot_product(embedding, self._arrays["intention_text"], _NEAREST_INTENTION_COUNT)
        names = [repr(name) for name in self._intention_names.gather(nearest.targets)]
        if nearest.scores[0] < _MIN_INTENTION_SIMILARITY:
            raise InputError(f"The graph has no intention like {text!r}. The nearest are {', '.join(names)}.")
        log.info(f"The nearest intention in the graph is {names[0]}. Next come {', '.join(names[1:]) or 'none'}.")
        return int(nearest.targets[0])

    def _rank_nodes(self, matcher: TextMatcher, node_type: str, text: str, k: int) -> pl.DataFrame:
        """Return `rank`, `id`, `name` and `score` of the top `k` nodes of `node_type` for `text`."""
        _, embedding = self._resolve_text(text)
        vocabulary = self._graph.vocabularies[node_type]
        node_embeddings = self._arrays[f"{node_type}_text"]
        if not len(vocabulary):
            raise InputError("This graph has no concepts. Import them with --intentions, or choose a stronger --llm.")
        nodes_without_text = sparse.csr_array(~find_nonzero_rows(node_embeddings)[None])
        ranked = rank_by_dot_product(*matcher.compute_vectors(embedding), validate_count(k), nodes_without_text)
        if (node_embeddings @ embedding[0]).max() < _WEAK_MATCH_SIMILARITY:
            log.info(f"No {node_type} is close to {text!r}, so these are long shots.")
        return pl.DataFrame(
            {
                "rank": ranked.ranks,
                "id": vocabulary.ids.gather(ranked.targets),
                "name": vocabulary.names.gather(ranked.targets),
                "score": ranked.scores.astype(np.float64).round(_SCORE_DECIMALS),
            }
        )

    def _build_intention_table(self, scores: sparse.csr_array, empty_message: str) -> pl.DataFrame:
        """Convert `scores`, of shape (1, intentions), to a sorted table. Log `empty_message` if it has no entry."""
        if not scores.nnz:
            log.info(empty_message)
        table = pl.DataFrame(
            {
                "intention": self._intention_names.gather(scores.indices),
                "score": scores.data.astype(np.float64).round(_SCORE_DECIMALS),
                "sessions": self._session_counts[scores.indices],
            }
        )
        return table.sort("score", descending=True, maintain_order=True)

    def _format_top_names(self, weights: sparse.csr_array, node_type: str) -> pl.Series:
        """For each row of `weights`, of shape (rows, nodes of `node_type`), join the names of its largest entries."""
        top_weights = keep_top_k_per_row(weights, _EXAMPLE_COUNT)
        order = np.lexsort([-top_weights.data, get_entry_rows(top_weights)])
        names = self._graph.vocabularies[node_type].names.gather(top_weights.indices[order])
        return split_into_lists(names, np.diff(top_weights.indptr)).list.join("; ")
