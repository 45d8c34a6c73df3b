import subprocess
import sys

import numpy as np
import pytest
import torch
from fakes import save_tiny_t5
from transformers import AutoTokenizer, T5EncoderModel, T5ForConditionalGeneration

from whynext.errors import InputError
from whynext.llm import precision
from whynext.llm.cache import CallCache
from whynext.llm.factory import create_plausibility_model
from whynext.llm.hub import locate_model
from whynext.llm.scorers import t5

REAL_MODEL_NAME = "google/flan-t5-base"
STATEMENTS = [
    "People change diapers, and simultaneously, they prevent diaper rash.",
    "People fold origami, and simultaneously, they replace ink cartridges in the old printer.",
]


def create_scorer(name):
    return create_plausibility_model(str(name), None, CallCache(), "cpu")


def test_vera_scorer_matches_a_reference_computation(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_fast_int8", lambda: False)
    model_directory = save_tiny_t5(tmp_path / "vera", T5EncoderModel)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = T5EncoderModel.from_pretrained(model_directory)
    embeddings = model.shared.weight
    expected = []
    for statement in STATEMENTS:
        last_state = model(**tokenizer(statement, return_tensors="pt")).last_hidden_state[0, -1]
        logit = last_state @ embeddings[32099] + embeddings[32098, 0]
        temperature = embeddings[32097, 0]
        expected.append((logit / temperature).sigmoid().item())
    assert abs(expected[0] - expected[1]) > 1e-3
    np.testing.assert_allclose(create_scorer(model_directory).score(STATEMENTS), expected, atol=1e-5)
    assert create_scorer(model_directory).threshold == 0.9


def test_each_distinct_statement_is_computed_once(tmp_path, monkeypatch):
    computed_statements = []
    model_directory = save_tiny_t5(tmp_path / "t5", T5ForConditionalGeneration)

    def compute_probabilities(self, statements):
        computed_statements.extend(statements)
        return np.array([0.75 if "diaper" in statement else 0.25 for statement in statements])

    monkeypatch.setattr(t5.T5Scorer, "compute_probabilities", compute_probabilities)
    assert create_scorer(model_directory).score(STATEMENTS * 2).tolist() == [0.75, 0.25, 0.75, 0.25]
    assert create_scorer(model_directory).score(STATEMENTS[::-1]).tolist() == [0.25, 0.75]
    assert create_scorer(model_directory).score([]).shape == (0,)
    assert len(computed_statements) == 2


def test_scores_of_different_precisions_are_cached_separately(tmp_path, monkeypatch):
    model_directory = save_tiny_t5(tmp_path / "t5", T5ForConditionalGeneration)

    def score_with(has_int8, computed_score):
        monkeypatch.setattr(precision, "has_fast_int8", lambda: has_int8)
        monkeypatch.setattr(t5.T5Scorer, "compute_probabilities", lambda self, texts: np.array([computed_score]))
        return create_scorer(model_directory).score(STATEMENTS[:1]).item()

    assert score_with(True, 0.25) == 0.25
    assert score_with(False, 0.5) == 0.5
    assert score_with(True, 0.75) == 0.25


def test_invalid_or_corrupt_model_directory_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="cannot score relations"):
        create_scorer(tmp_path)
    model_directory = save_tiny_t5(tmp_path / "t5", T5ForConditionalGeneration)
    (model_directory / "model.safetensors").write_bytes(b"half")
    with pytest.raises(InputError, match="download it again"):
        create_scorer(model_directory).score(STATEMENTS)
    (model_directory / "whynext-scorer.safetensors").write_bytes(b"half")
    with pytest.raises(InputError, match="is damaged"):
        create_scorer(model_directory)


@pytest.mark.real_model
def test_real_model_matches_transformers_and_is_not_loaded_on_a_cache_hit():
    scorer = create_scorer(REAL_MODEL_NAME)
    scores = scorer.score(STATEMENTS)
    assert scores[0] > scorer.threshold > scores[1]

    model_directory = locate_model(REAL_MODEL_NAME).directory
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    reference_model = T5ForConditionalGeneration.from_pretrained(model_directory)
    prompts = [scorer._prompt_template.format(text) for text in STATEMENTS]
    tokens = tokenizer(prompts, padding=True, return_tensors="pt")
    logits = reference_model(**tokens, decoder_input_ids=torch.zeros(2, 1, dtype=torch.long)).logits.detach()
    yes_no_logits = logits[:, 0, tokenizer.convert_tokens_to_ids(["▁yes", "▁no"])]
    np.testing.assert_allclose(scores, yes_no_logits.softmax(dim=1)[:, 0], atol=0.03)

    cached_run_script = (
        "import sys; from whynext.llm.factory import CallCache, create_plausibility_model;"
        f"scorer = create_plausibility_model({REAL_MODEL_NAME!r}, None, CallCache(), 'cpu');"
        f"assert scorer.score({STATEMENTS}).tolist() == {scores.tolist()};"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", cached_run_script], check=True)
