"""The call cache keeps no text about a forgotten session.

`calls-0.1.0.sqlite` is the cache that whynext 0.1.0 wrote while it fitted `tests/formats/1/sessions` with the fakes.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from fakes import FakeEmbedder, put_legacy_completions, put_legacy_values

import whynext
from whynext.data.samples import generate_shop
from whynext.intentions.prompts import CONCEPT_PROMPT, INTENTION_PROMPT
from whynext.llm.cache import CallCache, VectorFunction
from whynext.llm.scorers.chat import RATING_PROMPT
from whynext.pipelines.sessions.continue_intentions import erase_cached_sessions

TEST_DIRECTORY = Path(__file__).parent
PRIVATE_EVENTS = pl.DataFrame({"session": "private", "item": ["X1", "X2"], "title": ["Rare zither", "Old zither bag"]})


def fit_session_model(private_events=PRIVATE_EVENTS, **options):
    events, catalog = generate_shop(30)
    events = pl.concat([events, private_events], how="diagonal")
    defaults = {"llm_sessions": "all", "training": {"max_epochs": 1}, "ranker": False, "relation_calls": 0}
    return whynext.fit_sessions(events, catalog, **defaults | options)


def read_cache_files():
    """Return the bytes of the database and of any journal."""
    return b"".join(path.read_bytes() for path in CallCache().path.parent.glob("calls.sqlite*"))


def read_cached_values():
    with closing(sqlite3.connect(CallCache().path)) as database:
        return [value for (value,) in database.execute("SELECT answer FROM calls")]


def test_sessions_are_erased_without_rebuilding_the_model(chat):
    model = fit_session_model()
    other_values = [value for value in read_cached_values() if b"zither" not in value]
    assert b"zither" in read_cache_files()
    erase_cached_sessions(model, {"private", "unknown"})
    assert b"zither" not in read_cache_files()
    assert sorted(read_cached_values()) == sorted(other_values)


def test_malformed_completions_of_every_attempt_are_erased(chat, monkeypatch):
    generate_default = chat.answer

    def generate_completion(request):
        return "Sorry, a zither?" if "zither" in request else generate_default(request)

    monkeypatch.setattr(chat, "answer", generate_completion)
    model = fit_session_model()
    assert read_cached_values().count(b"Sorry, a zither?") == 3
    model.forget(session="private")
    assert b"zither" not in read_cache_files()


def test_completions_of_previous_fits_models_and_titles_are_erased(chat):
    fit_session_model()
    chat.identity = "another chat"
    model = fit_session_model(PRIVATE_EVENTS.with_columns(title=pl.col("title") + " deluxe"), llm_sessions=0)
    assert b"zither" in read_cache_files()
    erase_cached_sessions(model, ["private"])
    assert b"zither" not in read_cache_files()


def test_another_datasets_session_with_the_same_id_is_kept(chat):
    fit_session_model()
    other_events = pl.DataFrame({"session": "private", "item": ["Y1", "Y2"], "title": ["Oak lute", "Big lute bag"]})
    erase_cached_sessions(fit_session_model(other_events), ["private"])
    assert b"zither" in read_cache_files()
    assert b"lute" not in read_cache_files()


def test_concepts_of_imported_intentions_are_erased(chat, tmp_path):
    intentions = [[{"text": "play a rare zither"}], [{"text": "enjoy a quiet evening"}]]
    pl.DataFrame({"session_id": ["private", "S0001"], "intentions": intentions}).write_ndjson(tmp_path / "in.jsonl")
    model = fit_session_model(intentions=tmp_path / "in.jsonl", llm_sessions=0, drop_intentions=False)
    assert b"Concepts: zither things" in read_cache_files()
    model.forget(session="private")
    assert b"zither" not in read_cache_files()
    assert b"evening things" in read_cache_files()


def test_embeddings_of_every_form_of_the_text_are_erased(chat, monkeypatch):
    vectors = {}
    embed = FakeEmbedder().embed

    class CachedEmbedder(FakeEmbedder):
        def embed(self, texts):
            function = VectorFunction(embed, lambda: "float32")
            result = CallCache().get_vectors(self.identity, texts, function, description="Embedding", batch_size=512)
            vectors.update(zip(texts, result, strict=True))
            return result

    for module in ("pipelines.sessions.fit", "inference.session_engine"):
        monkeypatch.setattr(f"whynext.{module}.SentenceEmbedder", lambda *_: CachedEmbedder())
    model = fit_session_model()
    private_vectors = {text: vector.tobytes() for text, vector in vectors.items() if "zither" in text}
    assert {"enjoy a new rare zither", "enjoy new rare zither", "zither", "Rare zither"} <= private_vectors.keys()
    assert set(private_vectors.values()) <= set(read_cached_values())
    model.forget(session="private")
    remaining_bytes = read_cache_files()
    assert [text for text, vector in private_vectors.items() if vector in remaining_bytes] == []


@pytest.fixture
def legacy_cache():
    CallCache().path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(TEST_DIRECTORY / "calls-0.1.0.sqlite", CallCache().path)


def test_forget_erases_from_a_legacy_cache(legacy_cache, chat, tmp_path):
    model = whynext.load(shutil.copytree(TEST_DIRECTORY.parent / "formats" / "1" / "sessions", tmp_path / "model"))
    descriptions = model.artifact.tables["descriptions"]
    session_id = descriptions["session"][0]
    intentions = [text.encode() for text in descriptions.filter(session=session_id)["intention"]]
    [completion] = [value for value in read_cached_values() if all(text in value for text in intentions)]
    other_values = [value for value in read_cached_values() if value != completion]
    model.forget(session=session_id)
    assert completion not in read_cache_files()
    assert sorted(read_cached_values()) == sorted(other_values)


def test_fit_reuses_a_legacy_cache(legacy_cache, chat):
    whynext.fit_sessions(*generate_shop(30), llm_sessions=8, ranker=False, training={"max_epochs": 1})
    assert chat.requests == []


def test_legacy_values_with_unknown_keys_are_erased_by_content(chat):
    model = fit_session_model()
    [completion] = [value.decode() for value in read_cached_values() if b"zither" in value]
    concepts = model.artifact.tables["descriptions"].filter(session="private")["concepts"][0]
    CallCache().path.unlink()
    identity = "model@http://127.0.0.1:1/v1"
    descriptions = {
        "an earlier title": completion,
        "only repeats a product": "To buy a rare zither | music",
        "prose": "I cannot say why anyone needs a zither.",
        "another session": "To brew tea | tea",
    }
    put_legacy_completions(identity, INTENTION_PROMPT, 1, descriptions)
    put_legacy_completions(identity, CONCEPT_PROMPT, 0, {"a": f"Concepts: {', '.join(concepts)}", "b": "Concepts: tea"})
    put_legacy_completions(identity, RATING_PROMPT, 0, {"a": "People do play a zither.\nRating: 9"})
    vector = np.linspace(-1, 1, 48, dtype=np.float32).tobytes()
    put_legacy_values("embed earlier embedder", {"zither": vector})
    erase_cached_sessions(model, ["private"])
    assert sorted(read_cached_values()) == [b"Concepts: tea", b"Rating: 9", b"To brew tea | tea"]
    assert b"zither" not in read_cache_files()
    assert vector not in read_cache_files()
