"""Compares the ONNX decoder's packed sequences with transformers, on tiny random models."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from whynext.llm.hub import locate_model
from whynext.llm.onnx import export
from whynext.llm.onnx.conversion import convert_to_onnx
from whynext.llm.onnx.decoder import Decoder

MODEL_DIMENSIONS = {
    "vocab_size": 300,
    "hidden_size": 192,  # Not a multiple of the maximum rotation size.
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
}
LLAMA3_ROPE_PARAMETERS = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WHYNEXT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save_random_model(directory, model_type="llama", **config_overrides):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **MODEL_DIMENSIONS, **config_overrides)
    ).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norm weights of one and biases of zero would hide their omission.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory, max_shard_size="1MB")
    return model, locate_model(str(directory))


@pytest.mark.parametrize(
    ("model_type", "config_overrides"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3_ROPE_PARAMETERS}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("smollm3", {"no_rope_layers": [0, 1], "pad_token_id": 0}),
    ],
)
def test_packed_sequence_logits_match_transformers(tmp_path, model_type, config_overrides):
    model, files = save_random_model(tmp_path / "model", model_type, **config_overrides)
    decoder = Decoder(convert_to_onnx(files))
    prefix = list(range(10, 40))
    decoder.load_prefix(prefix)
    first_batch_steps = [{0: [5, 6, 7]}, {1: list(range(50, 90))}, {0: [8], 1: [9]}, {0: [3]}]
    second_batch_steps = [{1: [4], 0: [2, 1]}]
    for steps in (first_batch_steps, second_batch_steps):
        decoder.reset_to_prefix()
        sequences = {0: [], 1: []}
        for step in steps:
            for (sequence_id, tokens), logits in zip(step.items(), decoder.extend(step), strict=True):
                sequences[sequence_id] += tokens
                expected = model(torch.tensor([prefix + sequences[sequence_id]])).logits[0, -1].detach().numpy()
                assert np.linalg.norm(logits - expected) < 0.13 * np.linalg.norm(expected)


def test_conversion_is_cached_and_a_failed_export_leaves_no_weights(tmp_path, monkeypatch, cache_directory):
    def export_to_full_disk(checkpoint_directory, output_directory):
        (output_directory / "weights.bin").write_text("half")
        raise OSError("No space left on device")

    _, files = save_random_model(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(export, "export_onnx_graph", export_to_full_disk)
        with pytest.raises(OSError, match="No space"):
            convert_to_onnx(files)
    assert not list(cache_directory.rglob("weights.bin"))

    converted_directory = convert_to_onnx(files)
    monkeypatch.setattr(export, "export_onnx_graph", export_to_full_disk)
    assert convert_to_onnx(files) == converted_directory


def test_unsupported_model_type_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="its type is granite"):
        convert_to_onnx(save_random_model(tmp_path / "model", "granite")[1])
