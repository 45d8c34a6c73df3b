"""The inference engine of the sessions job: next-item recommendations for fitted and new sessions."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import polars as pl
import torch
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.data.sequences import Sequences
from whynext.data.sessions import SessionMetadata
from whynext.errors import InputError
from whynext.explain.session import SessionExplainer
from whynext.features.base import CANDIDATE_COUNT
from whynext.features.session import SessionFeatureExtractor, SessionModelScoreExtractor
from whynext.features.session_schema import FEATURES
from whynext.features.session_store import SessionFeatureStore
from whynext.inference.engine import Engine, QueryBatch
from whynext.inference.id_lookup import Id, resolve_known_rows
from whynext.intentions.linking import link_sessions
from whynext.llm.cache import CallCache
from whynext.llm.embedder import Embedder, SentenceEmbedder
from whynext.models.intention_predictor import IntentionPredictor
from whynext.models.rigrec import create_encoder, encode_sessions
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.tensors import restore_module, select_by_prefix
from whynext.ranking.reranker import Reranker
from whynext.ranking.two_stage import ScoreAttribution, TwoStageRanker
from whynext.retrieval.ivf_index import IvfIndex
from whynext.settings import SessionSettings

NEW_SESSION = "new session"
EMBEDDER_PROBE_TEXT = "prepare for a newborn"
# The relative difference allowed between probe embeddings. bfloat16 alone moves a vector by about 1% of its norm.
_PROBE_TOLERANCE = 0.03


def build_session_ranker(
    settings: SessionSettings, arrays: dict[str, Any], component_names: list[str]
) -> TwoStageRanker:
    """Return the ranker with the reranker weights in `arrays`, or by model score alone if `settings.ranker` is off."""
    if not settings.ranker:
        return TwoStageRanker.from_score_components(component_names)
    return TwoStageRanker(FEATURES, Reranker.from_arrays(arrays), CANDIDATE_COUNT)


def _load_ivf_index(arrays: dict[str, Any]) -> IvfIndex | None:
    """Return the approximate nearest neighbor index of the item vectors, or None if the model has none."""
    if "index.pages" not in arrays:
        return None
    inverted_lists = arrays["index.pages"]
    probe_count = int(arrays["index.opened"][0])
    return IvfIndex(arrays["vectors"].sum(axis=0), inverted_lists, probe_count)


class SessionEngine(Engine):
    """Recommends the next items of a session."""

    query_type = "session"
    target_type = "item"
    settings: SessionSettings

    def __init__(self, artifact: ModelArtifact) -> None:
        super().__init__(artifact)
        arrays = artifact.arrays
        manifest = artifact.manifest
        self.settings = SessionSettings.model_validate(manifest["settings"])
        self.allows_repeats: bool = manifest["repeats"]
        embedding_components = dict(zip(manifest["pieces"], arrays.get("vectors", []), strict=True))
        if embedding_components:
            encoder = create_encoder(self.settings.model, self.settings.training)
            self._encoder = restore_module("model.encoder", encoder, arrays)
        self.feature_store = SessionFeatureStore(
            select_by_prefix("signals", arrays),
            arrays["whitened_text"],
            Sequences(arrays["session_items"], *arrays["session_bounds"]),
            SessionMetadata(arrays["session_times"], arrays["session_users"], arrays["session_kinds"]),
            self.allows_repeats,
            embedding_components,
            self._encode_sessions,
            _load_ivf_index(arrays),
        )
        self.ranker = build_session_ranker(self.settings, arrays, list(embedding_components))
        self._extractor_class = SessionFeatureExtractor if self.settings.ranker else SessionModelScoreExtractor

    def get_session_intentions(self, key: Id | None, items: Iterable[Id] | None) -> sparse.csr_array:
        """Return the intention scores of the fitted session `key` or a new one of `items`, shape (1, intentions)."""
        return self._compute_session_intentions(self.resolve_query(key, items=items).extractor)

    def create_extractor(self, rows: np.ndarray) -> SessionFeatureExtractor:
        return self._extractor_class(self.feature_store, self.feature_store.sessions[rows], rows)

    @cached_property
    def predictor(self) -> IntentionPredictor:
        """The model that links a new session to intentions."""
        arrays = self.artifact.arrays
        return restore_module("predictor", IntentionPredictor(arrays["item_text"], arrays["intention_text"]), arrays)

    def create_embedder(self, cache: CallCache, device: str = "cpu") -> Embedder:
        """Return the fit's text embedder. Another revision is accepted if it embeds the probe text the same way."""
        embedder = SentenceEmbedder(str(self.settings.embedder), cache, device)
        fitted_models = self.artifact.manifest["models"]
        if embedder.identity == fitted_models["embedder"]:
            return embedder
        expected = np.array(fitted_models["probe"])
        actual = embedder.embed([EMBEDDER_PROBE_TEXT])[0, : len(expected)]
        tolerance = _PROBE_TOLERANCE * np.linalg.norm(expected)
        if actual.shape != expected.shape or np.linalg.norm(actual - expected) > tolerance:
            raise InputError(
                f"This model was fitted with {fitted_models['embedder']}, and the embedding model here, "
                f"{embedder.identity}, gives other vectors. Restore that one, or fit again."
            )
        return embedder

    @cached_property
    def _explainer(self) -> SessionExplainer:
        return SessionExplainer(self.graph, self.feature_store)

    def _encode_sessions(self, item_vectors: np.ndarray, sessions: Sequences) -> np.ndarray:
        """Return the session vectors, with shape (sessions, dim), from `item_vectors` of shape (items, dim)."""
        max_length = self.settings.training.max_length
        return encode_sessions(self._encoder, torch.from_numpy(item_vectors), sessions, max_length)

    def _resolve_new_query(self, query_features: dict[str, Any]) -> QueryBatch:
        if query_features.keys() != {"items"}:
            raise InputError("A new session is described by its items alone. Give them with --item, or items=[...].")
        item_rows = resolve_known_rows(self.graph, "item", query_features["items"], "session's items")
        return self._build_new_queries(Sequences.from_items(item_rows))

    def _build_new_queries(self, sessions: Sequences) -> QueryBatch:
        labels = pl.Series([NEW_SESSION] * len(sessions))
        return QueryBatch(labels, labels, self._extractor_class(self.feature_store, sessions, None))

    def _group_new_queries(self, indices: list[int]) -> list[list[int]]:
        return [indices]

    def _concatenate_queries(self, queries: list[QueryBatch]) -> QueryBatch:
        if len(queries) == 1 or queries[0].is_fitted:
            return super()._concatenate_queries(queries)
        session_items = [query.extractor.sessions.items for query in queries]
        lengths = np.array([len(items) for items in session_items])
        ends = np.cumsum(lengths)
        return self._build_new_queries(Sequences(np.concatenate(session_items), ends - lengths, ends))

    def _compute_session_intentions(self, extractor: SessionFeatureExtractor) -> sparse.csr_array:
        """Return scores of shape (queries, intentions): predicted for new sessions, and from the graph otherwise."""
        intentions = self._explainer.intentions
        if extractor.rows is None:
            return link_sessions(self.predictor, intentions.serves, extractor.sessions)
        return intentions.links[extractor.rows]

    def _explain_lists(
        self, extractor: SessionFeatureExtractor, ranked: RankedLists, attribution: ScoreAttribution
    ) -> dict[str, pl.Series]:
        # Computed at most once, and only if a reason needs it.
        get_session_intentions = lru_cache(lambda: self._compute_session_intentions(extractor))
        return self._explainer.explain(extractor, ranked, attribution, get_session_intentions)

    def _describe_exclusion(self, queries: QueryBatch, target_row: int) -> str:
        return "Not offered, because it is already in this session and this model does not recommend repeats."
