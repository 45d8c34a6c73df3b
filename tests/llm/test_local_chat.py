import json
import subprocess
import sys
from dataclasses import replace

import pytest

from whynext.errors import InputError
from whynext.intentions.annotation import annotate_sessions, generate_concepts
from whynext.intentions.prompts import INTENTION_PROMPT
from whynext.llm.cache import CallCache
from whynext.llm.chat import local
from whynext.llm.factory import create_chat_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WHYNEXT_CACHE", str(tmp_path / "cache"))
    return CallCache()


def test_creating_a_chat_model_imports_no_backend_library():
    script = (
        "import sys; from whynext.llm.factory import create_chat_model; import whynext.intentions.annotation;"
        "create_chat_model(None, None); create_chat_model(None, 'http://127.0.0.1:8080/v1');"
        "print({'torch', 'transformers', 'onnxruntime', 'openai', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_model_with_custom_code_is_rejected_without_running_it(tmp_path, cache):
    model_directory = tmp_path / "model"
    marker_path = tmp_path / "ran"
    model_directory.mkdir()
    (model_directory / "own.py").write_text(f"open({str(marker_path)!r}, 'w')")
    (model_directory / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    with pytest.raises(InputError, match=r"cannot run as the embedded model.*--llm-url"):
        annotate_sessions([["kettle"]], create_chat_model(str(model_directory), None), cache)
    assert not marker_path.exists()


@pytest.mark.real_model
def test_real_model_annotates_sessions(cache, monkeypatch, capfd):
    monkeypatch.setattr(local, "_BATCH_SIZE", 2)
    chat = create_chat_model("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    sessions = [["Ground coffee", "Coffee maker"], ["Christmas tree lights", "Christmas wreath"], ["Cake tin", "Flour"]]

    results = annotate_sessions(sessions, chat, cache)
    for value, expected_keyword in zip(results.values, ["coffee", "tree", "cake"], strict=True):
        assert expected_keyword in str(value).lower()
    assert "coffee" in " ".join(generate_concepts(["brew fresh coffee at home"], chat, cache).values[0])
    assert capfd.readouterr().out == ""

    request = "- Ground coffee"
    greedy, sampled, repeated = (dict(chat.complete(INTENTION_PROMPT, [request], attempt)) for attempt in (0, 1, 1))
    assert greedy != sampled == repeated
    # The first request exceeds the KV cache, and the second completion is truncated within its first line.
    assert dict(chat.complete(replace(INTENTION_PROMPT, tokens=3), ["word " * 4000, request], 0)) == {0: "", 1: ""}

    chat.close()
    monkeypatch.setattr(local, "_load_generator", None)
    cached_results = annotate_sessions(sessions, chat, cache)
    assert (cached_results.values, cached_results.call_count) == (results.values, 0)
