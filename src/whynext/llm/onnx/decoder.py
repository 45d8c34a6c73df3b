"""Runs a converted model on many token sequences that share a prefix."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from whynext.llm.onnx import constants

SHARED_PREFIX_ID = -1
_LOG_SEVERITY_ERROR = 3
_MASKED_BIAS = -1e9


class Decoder:
    """A decoder with sequence packing: all sequences share one KV cache.

    The attention mask limits each token to the shared prefix and its own sequence. A padded batch would store the
    prefix, and read it at every step, once per sequence.
    """

    def __init__(self, model_directory: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _LOG_SEVERITY_ERROR
        # Spin-waiting threads starve each other as soon as another process needs a core.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        graph_path = model_directory / constants.GRAPH_FILE
        self._session = onnxruntime.InferenceSession(graph_path, options, ["CPUExecutionProvider"])
        self._binding = self._session.io_binding()
        self._logits_name = self._session.get_outputs()[0].name
        self._binding.bind_output(self._logits_name)  # Bound first, so that it is the first output.
        self._kv_buffers = []
        for graph_input in self._session.get_inputs():
            if graph_input.name.startswith(constants.KV_INPUT_PREFIX):
                # One buffer is both input and output, so new keys and values are appended in place.
                buffer = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(graph_input.shape, np.float32))
                output_name = graph_input.name.replace(constants.KV_INPUT_PREFIX, constants.KV_OUTPUT_PREFIX)
                self._kv_buffers.append(buffer)
                self._binding.bind_ortvalue_input(graph_input.name, buffer)
                self._binding.bind_ortvalue_output(output_name, buffer)
        self._sequence_ids = np.empty(0, np.int64)
        """The sequence of each token in the KV cache."""

    def load_prefix(self, tokens: Sequence[int]) -> None:
        """Clear the KV cache, and prefill it with `tokens` as the shared prefix."""
        self._sequence_ids = self._sequence_ids[:0]
        self.extend({SHARED_PREFIX_ID: tokens})

    def reset_to_prefix(self) -> None:
        """Remove every sequence from the KV cache, and keep the shared prefix."""
        self._sequence_ids = self._sequence_ids[self._sequence_ids == SHARED_PREFIX_ID]

    def extend(self, tokens_by_sequence: Mapping[int, Sequence[int]]) -> np.ndarray:
        """Append tokens to sequences, and return the next-token logits, of shape (sequence_count, vocabulary_size)."""
        token_counts = [len(tokens) for tokens in tokens_by_sequence.values()]
        new_sequence_ids = np.repeat(list(tokens_by_sequence), token_counts)
        sequence_ids = np.concatenate([self._sequence_ids, new_sequence_ids])
        total_length = len(sequence_ids)

        # Both masks have shape (new_token_count, total_length).
        causal_mask = np.tri(len(new_sequence_ids), total_length, len(self._sequence_ids), dtype=bool)
        is_prefix = sequence_ids == SHARED_PREFIX_ID
        attention_mask = causal_mask & ((sequence_ids == new_sequence_ids[:, None]) | is_prefix)
        attention_bias = np.where(attention_mask, np.float32(0), np.float32(_MASKED_BIAS))
        inputs = {
            constants.TOKEN_IDS_INPUT: np.concatenate(list(tokens_by_sequence.values()), dtype=np.int64)[None],
            constants.POSITION_IDS_INPUT: attention_mask.sum(axis=1, dtype=np.int64)[None] - 1,
            constants.ATTENTION_BIAS_INPUT: attention_bias[None, None],
            constants.LOGIT_INDICES_INPUT: np.cumsum(token_counts, dtype=np.int64) - 1,
            constants.LAST_INDEX_INPUT: np.array([total_length - 1], np.int32),
            constants.TOTAL_LENGTH_INPUT: np.array(total_length, np.int32),
        }
        for name, values in inputs.items():
            self._binding.bind_cpu_input(name, values)
        self._binding.bind_output(self._logits_name)
        self._session.run_with_iobinding(self._binding)
        self._sequence_ids = sequence_ids
        return self._binding.get_outputs()[0].numpy()[0].copy()
