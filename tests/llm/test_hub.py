"""Pinned revisions of hub models, and the identity of local ones."""

import hashlib
import os
import pickle
import re
import shutil

import numpy as np
import pytest
from fakes import put_legacy_completions, save_tiny_t5
from transformers import T5ForConditionalGeneration

from whynext.errors import InputError
from whynext.intentions.annotation import annotate_sessions
from whynext.intentions.prompts import INTENTION_PROMPT
from whynext.llm import embedder, fingerprint
from whynext.llm.cache import CallCache, get_cache_directory
from whynext.llm.embedder import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER, SentenceEmbedder
from whynext.llm.factory import DEFAULT_CHAT_MODEL, create_chat_model, create_plausibility_model
from whynext.llm.hub import PINNED_REVISIONS, locate_model, prefer_recorded_revision
from whynext.llm.scorers.calibration import ScorerTuning
from whynext.settings import SessionSettings

MAIN_COMMIT = "a" * 40
OLD_COMMIT = "b" * 40


def write_model(directory):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "model.safetensors").write_bytes(b"weights")
    (directory / "config.json").write_text('{"architectures": ["T5ForConditionalGeneration"]}')
    return directory


def get_legacy_identity(directory):
    entries = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(directory.iterdir())]
    return f"{directory.name}@{hashlib.sha256(repr(entries).encode()).hexdigest()[:16]}"


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Replace the hub, and return the list of requested (repository, revision) pairs."""
    requested = []

    def snapshot_download(repository, *, revision, **_):
        requested.append((repository, revision))
        commit = {None: MAIN_COMMIT, "main": MAIN_COMMIT, "v1": OLD_COMMIT}.get(revision, revision)
        return str(write_model(tmp_path / "hub" / repository / commit))

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return requested


@pytest.mark.parametrize(
    "name", [DEFAULT_CHAT_MODEL, ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER, SessionSettings().scorer]
)
def test_a_default_model_is_downloaded_once_at_its_pinned_commit(downloads, name):
    commit = PINNED_REVISIONS[name]
    assert re.fullmatch("[0-9a-f]{40}", commit)
    assert locate_model(name).identity == locate_model(f"{name}@{commit}").identity == f"{name}@{commit}"
    assert downloads == [(name, commit)]
    assert locate_model(f"{name}@main").identity == f"{name}@{MAIN_COMMIT}"


@pytest.mark.parametrize(("commit", "download_count"), [(PINNED_REVISIONS[ENGLISH_EMBEDDER], 0), (OLD_COMMIT, 1)])
def test_a_legacy_download_is_used_only_if_it_is_the_pinned_commit(downloads, tmp_path, commit, download_count):
    receipt_path = get_cache_directory() / "downloads" / hashlib.sha256(ENGLISH_EMBEDDER.encode()).hexdigest()[:16]
    receipt_path.parent.mkdir(parents=True)
    receipt_path.write_text(str(write_model(tmp_path / commit)))
    assert locate_model(ENGLISH_EMBEDDER).identity == f"{ENGLISH_EMBEDDER}@{PINNED_REVISIONS[ENGLISH_EMBEDDER]}"
    assert len(downloads) == download_count
    assert prefer_recorded_revision(ENGLISH_EMBEDDER, f"{ENGLISH_EMBEDDER}@{commit}") == f"{ENGLISH_EMBEDDER}@{commit}"
    assert prefer_recorded_revision(ENGLISH_EMBEDDER, f"{ENGLISH_EMBEDDER}@{MAIN_COMMIT}") == ENGLISH_EMBEDDER


def test_every_model_type_accepts_a_revision(downloads):
    expected = f"owner/model@{OLD_COMMIT}"
    assert create_chat_model("owner/model@v1", None).identity == expected
    assert SentenceEmbedder("owner/model@v1", CallCache(), "cpu").identity == expected
    assert create_plausibility_model("owner/model@v1", None, CallCache(), "cpu").identity == expected
    assert create_plausibility_model("vera@v1", None, CallCache(), "cpu").identity == f"liujch1998/vera@{OLD_COMMIT}"
    assert downloads == [("owner/model", "v1"), ("liujch1998/vera", "v1")]


def test_a_worker_requests_the_same_commit(downloads, tmp_path, monkeypatch):
    pickled = pickle.dumps(locate_model("owner/model"))
    monkeypatch.setenv("WHYNEXT_CACHE", str(tmp_path / "worker"))
    pickle.loads(pickled)
    assert downloads[-1] == ("owner/model", MAIN_COMMIT)


def test_a_tuned_scorer_loads_the_revision_that_it_was_tuned_on(downloads, tmp_path):
    ScorerTuning("owner/model", f"owner/model@{OLD_COMMIT}", {}).write(tmp_path)
    scorer = create_plausibility_model(str(tmp_path), None, CallCache(), "cpu")
    assert scorer.identity == f"owner/model@{OLD_COMMIT} tuned"


def test_an_invalid_revision_is_an_input_error(downloads, tmp_path):
    with pytest.raises(InputError, match="NAME@REVISION"):
        locate_model("owner/model@")
    with pytest.raises(InputError, match="has no revisions"):
        locate_model(f"{tmp_path}@main")
    assert locate_model(str(write_model(tmp_path / "model@v2"))).identity.startswith("local@")
    assert downloads == []


def test_a_local_identity_depends_on_content_only(tmp_path):
    original = write_model(tmp_path / "original")
    (original / "modules.json").write_text("[]")
    write_model(original / "1_Dense")
    copy = shutil.copytree(original, tmp_path / "renamed", copy_function=shutil.copyfile)
    (copy / "README.md").write_text("Copied.")
    (copy / ".DS_Store").touch()
    assert locate_model(str(copy)).identity == locate_model(str(original)).identity
    (copy / "1_Dense" / "model.safetensors").write_bytes(b"WEIGHTS")
    assert locate_model(str(copy)).identity != locate_model(str(original)).identity


def test_large_files_are_hashed_again_only_after_a_change(tmp_path, monkeypatch):
    weights_path = write_model(tmp_path / "model") / "model.safetensors"
    weights_path.write_bytes(b"a" * (5 << 20))
    identity = locate_model(str(weights_path.parent)).identity
    hashed_paths = []
    hash_file = fingerprint._hash_file
    monkeypatch.setattr(fingerprint, "_hash_file", lambda path: hashed_paths.append(path) or hash_file(path))
    assert locate_model(str(weights_path.parent)).identity == identity
    assert weights_path not in hashed_paths

    status = weights_path.stat()
    while weights_path.stat().st_ctime_ns == status.st_ctime_ns:
        weights_path.write_bytes(b"b" * (5 << 20))
        os.utime(weights_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert locate_model(str(weights_path.parent)).identity != identity


def test_legacy_completions_of_a_local_model_are_reused(tmp_path):
    directory = write_model(tmp_path / "model")  # These files cannot be loaded, so any model call fails.
    identity = get_legacy_identity(directory)
    put_legacy_completions(identity, INTENTION_PROMPT, 0, {"- kettle": "To brew tea | tea", "- mug": ""})
    for attempt in (1, 2):
        put_legacy_completions(identity, INTENTION_PROMPT, attempt, {"- mug": ""})
    for name in (directory, shutil.copytree(directory, tmp_path / "copy")):
        results = annotate_sessions([["kettle"], ["mug"]], create_chat_model(str(name), None), CallCache())
        assert results.values == [[("brew tea", ["tea"])], None]


def test_a_scorer_tuned_under_the_legacy_identity_loads(tmp_path):
    directory = save_tiny_t5(tmp_path / "base", T5ForConditionalGeneration)
    ScorerTuning(str(directory), get_legacy_identity(directory), {}, threshold=0.7).write(tmp_path)
    assert create_plausibility_model(str(tmp_path), None, CallCache(), "cpu").threshold == 0.7


def test_embeddings_of_different_precisions_are_cached_separately(tmp_path, monkeypatch):
    directory = write_model(tmp_path / "model")

    def embed_with(precision, computed_value):
        monkeypatch.setattr(embedder, "get_embedder_precision", lambda device: precision)
        monkeypatch.setattr(SentenceEmbedder, "_encode", lambda self, texts: np.array([[computed_value]]))
        return SentenceEmbedder(str(directory), CallCache(), "cpu").embed(["mug"]).item()

    assert embed_with("float32", 1) == 1
    assert embed_with("bfloat16", 2) == 2
    assert embed_with("float32", 3) == 1
