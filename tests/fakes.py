"""Test doubles for the pretrained models, so that unit tests are fast and need no download."""

import hashlib
import json
import re
import sqlite3
import zlib
from contextlib import closing
from dataclasses import astuple

import numpy as np

from whynext.llm.cache import CallCache
from whynext.llm.chat.base import TokenCount

EMBEDDING_DIM = 48


class FakeChat:
    """Generates one intention from the last words of each product, and records its requests in `requests`."""

    identity = legacy_identity = "fake chat"
    precision = "float32"

    def __init__(self):
        self.requests = []
        self.tokens = TokenCount()

    def answer(self, request):
        words_by_line = [re.findall(r"\w+", line.lower()) for line in request.splitlines()]
        if not request.startswith("- "):
            return f"Concepts: {words_by_line[0][-1]} things, shopping"
        return "\n".join(f"To enjoy a new {' '.join(words[-3:])} | {words[-1]}, {words[0]}" for words in words_by_line)

    def complete(self, prompt, requests, attempt):
        self.requests += requests
        return enumerate(map(self.answer, requests))

    def close(self):
        pass


class FakeEmbedder:
    """Embeds a text as the normalized sum of one pseudorandom vector per word."""

    identity = "fake embedder"

    def embed(self, texts):
        def embed_word(word):
            return np.random.default_rng(zlib.crc32(word.encode())).normal(size=EMBEDDING_DIM)

        def sum_word_vectors(text):
            words = re.findall(r"\w+", text.lower()) or [""]
            return sum(map(embed_word, words))

        vectors = np.array([sum_word_vectors(text) for text in texts])
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


class FakeScorer:
    """Scores each statement deterministically, by its hash."""

    identity = "fake scorer"
    threshold = 0.3

    def score(self, statements):
        return np.array([zlib.crc32(statement.encode()) % 100 / 100 for statement in statements], dtype=np.float32)

    def accepts_uses(self, statements):
        return self.score(statements) >= 0.05


def use_fakes(monkeypatch):
    """Replace the chat model, embedder and scorer with fakes, and return the chat model."""
    chat = FakeChat()
    monkeypatch.setattr("whynext.pipelines.sessions.intentions.create_chat_model", lambda *_, **__: chat)
    for module in ("pipelines.sessions.fit", "inference.session_engine"):
        monkeypatch.setattr(f"whynext.{module}.SentenceEmbedder", lambda *_: FakeEmbedder())
    monkeypatch.setattr("whynext.pipelines.sessions.intentions.create_plausibility_model", lambda *_: FakeScorer())
    return chat


def put_legacy_values(namespace, values):
    """Write a map from request to bytes into the call cache, in the format of whynext 0.1.0."""
    CallCache().get_many(namespace, [])  # Creates the table.
    rows = [(hashlib.sha256(f"{namespace}\0{request}".encode()).digest(), value) for request, value in values.items()]
    with closing(sqlite3.connect(CallCache().path)) as database, database:
        database.executemany("INSERT OR REPLACE INTO calls VALUES (?, ?)", rows)


def put_legacy_completions(identity, prompt, attempt, completions):
    namespace = json.dumps(["chat", identity, astuple(prompt), attempt])
    put_legacy_values(namespace, {request: completion.encode() for request, completion in completions.items()})


def save_tiny_t5(directory, model_class):
    """Save a random T5 with the real embedding count, a small word-level tokenizer and a valid Vera head."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, T5Config

    vocabulary = "<pad> <unk> yes no People they diapers origami printer . good bad thing before because"
    words = vocabulary.split()
    tokenizer = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = model_class(T5Config(vocab_size=32128, decoder_start_token_id=0, **sizes))
    model.shared.weight.data[32097, 0] = 2.5  # Vera's temperature.
    model.shared.weight.data[32099] /= 3  # Vera's head weights.
    model.save_pretrained(directory)
    return directory
