"""Sentence embeddings, and the language detection that selects the default embedding model."""

import statistics
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import batched
from typing import Any, Protocol

import numpy as np

from whynext.errors import InputError
from whynext.llm.cache import CallCache, VectorFunction
from whynext.llm.hub import locate_model
from whynext.llm.precision import get_embedder_precision
from whynext.llm.quiet_loading import suppress_transformers_output
from whynext.utils.device import enable_mixed_precision, resolve_device

ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MAX_TOKEN_COUNT = 64
_ENCODE_BATCH_SIZE = 64
_CACHE_BATCH_SIZE = 512

_MAX_SAMPLE_SIZE = 600
_MAX_SAMPLE_TEXT_LENGTH = 200
_TEXTS_PER_GROUP = 6  # A single title is too short for language identification.
_MIN_LANGUAGE_PROBABILITY = 0.5
_MIN_FOREIGN_FRACTION = 0.15
_NON_FOREIGN_LANGUAGES = ("en", "zxx")  # "zxx" is the ISO 639 code for no linguistic content.


def detect_foreign_language(texts: Sequence[str]) -> str | None:
    """Return the code of the most frequent non-English language, or None if few of `texts` are non-English."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    stride = len(texts) // _MAX_SAMPLE_SIZE + 1
    sample = [text[:_MAX_SAMPLE_TEXT_LENGTH].lower() for text in texts[::stride]]
    groups = [". ".join(group) for group in batched(sample, _TEXTS_PER_GROUP, strict=False)]
    foreign_languages = [
        language
        for language, probability in map(identifier.classify, groups)
        if language not in _NON_FOREIGN_LANGUAGES and probability > _MIN_LANGUAGE_PROBABILITY
    ]
    if len(foreign_languages) > _MIN_FOREIGN_FRACTION * len(groups):
        return statistics.mode(foreign_languages)
    return None


class Embedder(Protocol):
    identity: str

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return L2-normalized embeddings of shape (len(texts), embedding_dim)."""


class SentenceEmbedder:
    """An `Embedder` backed by a sentence-transformers model, which is loaded on the first cache miss."""

    def __init__(self, name: str, cache: CallCache, device: str) -> None:
        self._files = locate_model(name)
        self._cache = cache
        self._device = device
        self.identity = self._files.identity

    @cached_property
    def _model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        try:
            with suppress_transformers_output():
                model = SentenceTransformer(
                    str(self._files.directory), device=str(resolve_device(self._device)), local_files_only=True
                )
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self._files.name} cannot embed text ({error}). Give --embedder a sentence-transformers model."
            ) from error
        model.max_seq_length = _MAX_TOKEN_COUNT
        return model

    def _encode(self, texts: list[str]) -> np.ndarray:
        with enable_mixed_precision(self._model.device, include_cpu=True):
            return self._model.encode(
                texts, batch_size=_ENCODE_BATCH_SIZE, normalize_embeddings=True, show_progress_bar=False
            )

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        function = VectorFunction(self._encode, partial(get_embedder_precision, self._device))
        model_key = f"embed {self.identity}"
        return self._cache.get_vectors(
            model_key, texts, function, description="Embedding text", batch_size=_CACHE_BATCH_SIZE
        )
