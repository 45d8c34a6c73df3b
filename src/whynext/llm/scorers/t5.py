"""The plausibility models that run in this process: flan-t5 with a yes/no prompt, and Vera."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from whynext.errors import InputError
from whynext.llm.cache import CallCache, VectorFunction
from whynext.llm.hub import ModelFiles
from whynext.llm.precision import BFLOAT16, INT8, get_scorer_precision
from whynext.llm.quiet_loading import suppress_transformers_output
from whynext.utils.device import resolve_device

if TYPE_CHECKING:
    from torch import Tensor

_MAX_TOKEN_COUNT = 128
_BATCH_SIZE = 48
_ADAPTER_DIGEST_LENGTH = 16
# Vera stores its classification head in these unused rows of the embedding matrix.
_VERA_WEIGHT_ROW = 32099
_VERA_BIAS_ROW = 32098
_VERA_TEMPERATURE_ROW = 32097


class T5Scorer(ABC):
    """A T5 `PlausibilityModel` with optional LoRA adapters. The weights are loaded on the first cache miss."""

    threshold: float
    _product_use_threshold: float
    _architecture: str
    """The name of the model's class in transformers."""
    _prompt_template = "{}"

    def __init__(self, files: ModelFiles, cache: CallCache, device: str, adapters: dict[str, np.ndarray]) -> None:
        self._files = files
        self._cache = cache
        self._device = device
        self._adapters = adapters
        self.identity = f"{files.identity} + {_hash_adapters(adapters)}" if adapters else files.identity
        self.legacy_identity = files.legacy_identity

    @abstractmethod
    def _compute_batch_log_odds(self, batch: Any) -> Tensor:
        """Return log odds of shape (statement_count,) for the tokenizer's right-padded `batch`."""

    @cached_property
    def _tokenizer(self) -> Any:
        return self._load_pretrained("AutoTokenizer")

    @cached_property
    def model(self) -> Any:
        """The frozen transformers model, in the device's precision and with the adapters attached."""
        import torch

        from whynext.llm import quantization
        from whynext.llm.scorers.lora import LoraAdapters

        device = resolve_device(self._device)
        precision = get_scorer_precision(self._device)
        dtype = torch.bfloat16 if precision == BFLOAT16 else torch.float32
        model = self._load_pretrained(self._architecture, dtype=dtype)
        if precision == INT8:
            quantization.quantize_blocks(model)
        for layer in model.modules():
            activation = getattr(layer, "act", None)
            if type(activation).__name__ == "NewGELUActivation":
                layer.act = torch.nn.GELU("tanh")  # The same function, as one fused kernel.
        model = model.to(device).eval().requires_grad_(False)
        if self._adapters:
            LoraAdapters(model).load_arrays(self._adapters)
        return model

    def _load_pretrained(self, class_name: str, **options: Any) -> Any:
        import transformers
        from safetensors import SafetensorError

        try:
            with suppress_transformers_output():
                return getattr(transformers, class_name).from_pretrained(
                    self._files.directory, local_files_only=True, trust_remote_code=False, **options
                )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(
                f"{self._files.name} cannot be loaded ({error}). "
                f"Copy or download it again into {self._files.directory}."
            ) from error

    def compute_log_odds(self, statements: Sequence[str]) -> Tensor:
        """Return log odds of shape (len(statements),), bypassing the cache. Gradients flow to trainable adapters."""
        prompts = [self._prompt_template.format(statement) for statement in statements]
        batch = self._tokenizer(
            prompts,
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=_MAX_TOKEN_COUNT,
            return_tensors="pt",
        )
        return self._compute_batch_log_odds(batch.to(self.model.device))

    def compute_probabilities(self, statements: Sequence[str]) -> np.ndarray:
        """Return probabilities of shape (len(statements),), as one batch that bypasses the cache."""
        import torch

        with torch.no_grad():
            return self.compute_log_odds(statements).sigmoid().cpu().numpy()

    def score(self, statements: Sequence[str]) -> np.ndarray:
        model_key = f"plausibility {self.identity} {self._prompt_template}"
        function = VectorFunction(self.compute_probabilities, partial(get_scorer_precision, self._device))
        scores = self._cache.get_vectors(
            model_key, statements, function, description="Checking edges", batch_size=_BATCH_SIZE
        )
        return scores[:, 0]

    def accepts_uses(self, statements: Sequence[str]) -> np.ndarray:
        return self.score(statements) >= self._product_use_threshold


def _hash_adapters(adapters: dict[str, np.ndarray]) -> str:
    weight_bytes = b"".join(adapters[name].tobytes() for name in sorted(adapters))
    return hashlib.sha256(weight_bytes).hexdigest()[:_ADAPTER_DIGEST_LENGTH]


class YesNoScorer(T5Scorer):
    """An instruction-tuned T5. The log odds are logit("yes") - logit("no") at the first decoder step."""

    # Both thresholds are chosen with benchmarks/relations/calibrate.py.
    threshold = 0.35
    _product_use_threshold = 0.4
    _architecture = "T5ForConditionalGeneration"
    _prompt_template = "Does this make sense, yes or no? {}"

    @cached_property
    def _logit_difference_weights(self) -> Tensor:
        """The output layer's "yes" row minus its "no" row, of shape (hidden_dim,).

        Only the difference of two of the 32,128 logits is needed, so the first access removes the output layer.
        """
        import torch

        output_weights = self.model.lm_head.weight
        yes_weights = output_weights[self._tokenizer.encode("yes")[0]].float()
        no_weights = output_weights[self._tokenizer.encode("no")[0]].float()
        self.model.lm_head = torch.nn.Identity()
        return yes_weights - no_weights

    def _compute_batch_log_odds(self, batch: Any) -> Tensor:
        weights = self._logit_difference_weights  # Must precede the forward pass, which then returns hidden states.
        start_ids = batch.input_ids.new_full((len(batch.input_ids), 1), self.model.config.decoder_start_token_id)
        hidden_states = self.model(**batch, decoder_input_ids=start_ids, use_cache=False).logits
        return hidden_states[:, 0].float() @ weights


class VeraScorer(T5Scorer):
    """Vera (Liu et al., 2023): a T5 encoder with a temperature-scaled linear head on the last token."""

    threshold = 0.9  # The value in the intention knowledge graph paper.
    _product_use_threshold = 0.5  # Vera's probabilities are calibrated.
    _architecture = "T5EncoderModel"

    def _compute_batch_log_odds(self, batch: Any) -> Tensor:
        embeddings = self.model.shared.weight
        if len(embeddings) <= _VERA_WEIGHT_ROW or embeddings[_VERA_TEMPERATURE_ROW, 0] <= 0:
            raise InputError(f"{self._files.name} is a T5 encoder without Vera's head. Give --scorer a Vera model.")
        hidden_states = self.model(**batch).last_hidden_state
        last_positions = batch.attention_mask.sum(dim=1) - 1
        last_states = hidden_states[range(len(hidden_states)), last_positions].float()
        logits = last_states @ embeddings[_VERA_WEIGHT_ROW].float() + embeddings[_VERA_BIAS_ROW, 0]
        return logits / embeddings[_VERA_TEMPERATURE_ROW, 0]
