"""Reranker inference in NumPy: scores candidates from their features, and attributes each score to feature groups."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

REFERENCE_KEY = "ranker.reference"
_SAVED_KEYS = {
    "reference": REFERENCE_KEY,
    "linear_weights": "ranker.linear",
    "first_weights": "ranker.first",
    "first_bias": "ranker.first_bias",
    "second_weights": "ranker.second",
    "second_bias": "ranker.second_bias",
    "output_weights": "ranker.out",
}
"""The key of each `Reranker` field among a saved model's arrays."""
_CHUNK_ROWS = 2048
"""Rows are scored in chunks whose activations fit in the CPU cache."""


class _Activations(NamedTuple):
    """The inputs of the two ReLU layers, and the output."""

    first: np.ndarray
    second: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class Reranker:
    """A linear model plus an MLP with two hidden layers. A linear blend is the case with no hidden units.

    score(x) = x @ linear_weights
        + relu(relu(x @ first_weights + first_bias) @ second_weights + second_bias) @ output_weights
    """

    reference: np.ndarray
    """Shape (features,): the features of an average candidate, which attributions are relative to."""
    linear_weights: np.ndarray
    first_weights: np.ndarray
    first_bias: np.ndarray
    second_weights: np.ndarray
    second_bias: np.ndarray
    output_weights: np.ndarray

    @classmethod
    def from_weights(cls, weights: np.ndarray, reference: np.ndarray) -> Reranker:
        """Return the linear blend with `weights`, of shape (features,)."""
        return cls(
            reference=reference,
            linear_weights=weights.astype(np.float32),
            first_weights=np.zeros((len(weights), 0), np.float32),
            first_bias=np.zeros(0, np.float32),
            second_weights=np.zeros((0, 0), np.float32),
            second_bias=np.zeros(0, np.float32),
            output_weights=np.zeros(0, np.float32),
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Reranker:
        return cls(**{field_name: arrays[key] for field_name, key in _SAVED_KEYS.items()})

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {key: getattr(self, field_name) for field_name, key in _SAVED_KEYS.items()}

    def mix_with_blend(self, scale: float, blend_weights: np.ndarray) -> Reranker:
        """Return the reranker whose score is `scale * self.score(x) + x @ blend_weights`."""
        linear_weights = (scale * self.linear_weights + blend_weights).astype(np.float32)
        return replace(self, linear_weights=linear_weights, output_weights=scale * self.output_weights)

    def _compute_activations(self, features: np.ndarray) -> _Activations:
        first = features @ self.first_weights + self.first_bias
        second = np.maximum(first, 0) @ self.second_weights + self.second_bias
        scores = features @ self.linear_weights + np.maximum(second, 0) @ self.output_weights
        return _Activations(first, second, scores)

    def score(self, features: np.ndarray) -> np.ndarray:
        """Return scores of shape (...), for `features` of shape (..., features)."""
        rows = features.reshape(-1, features.shape[-1])
        dtype = np.result_type(features, np.float32)
        chunks = np.split(rows, range(_CHUNK_ROWS, len(rows), _CHUNK_ROWS))
        scores = [self._compute_activations(chunk.astype(dtype, copy=False)).scores for chunk in chunks]
        return np.concatenate(scores).reshape(features.shape[:-1])

    def attribute_scores(self, features: np.ndarray, membership: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split each score into a base and one contribution for each feature group.

        The base is the score of an average candidate for the same query. The difference is attributed by DeepLIFT's
        rescale rule (Shrikumar et al., 2017), which leaves no remainder.

        Args:
            features: Shape (rows, features).
            membership: Shape (features, groups), from `group_features`.

        Returns:
            The base scores, of shape (rows,), and the contributions, of shape (rows, groups).
        """
        features = features.astype(np.float64)
        # Query features belong to no group, and keep their actual values.
        reference_features = np.where(membership.any(axis=1), self.reference, features)
        actual = self._compute_activations(features)
        reference = self._compute_activations(reference_features)
        multipliers = self.output_weights * _compute_relu_slopes(actual.second, reference.second)
        multipliers = multipliers @ self.second_weights.T * _compute_relu_slopes(actual.first, reference.first)
        multipliers = multipliers @ self.first_weights.T + self.linear_weights
        return reference.scores, (multipliers * (features - reference_features)) @ membership


def _compute_relu_slopes(inputs: np.ndarray, reference_inputs: np.ndarray) -> np.ndarray:
    """Return the slope of ReLU's secant between each input and its reference, or 0 where they are equal."""
    output_differences = np.maximum(inputs, 0) - np.maximum(reference_inputs, 0)
    return output_differences / np.where(inputs == reference_inputs, 1, inputs - reference_inputs)
