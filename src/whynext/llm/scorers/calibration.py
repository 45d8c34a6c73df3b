"""A tuned scorer's adapters, Platt scaling and threshold, and the file that stores them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open
from scipy import special

from whynext.errors import InputError
from whynext.llm.scorers.base import PlausibilityModel
from whynext.utils.atomic_write import replace_atomically

TUNING_FILE = "whynext-scorer.safetensors"
_PROBABILITY_EPSILON = 1e-4


class CalibratedScorer:
    """A `PlausibilityModel` that applies the calibration and threshold of `tuning` to `scorer`."""

    def __init__(self, scorer: PlausibilityModel, base_scorer: PlausibilityModel, tuning: ScorerTuning) -> None:
        self._scorer = scorer
        self._base_scorer = base_scorer
        self._tuning = tuning
        self.threshold = tuning.threshold

    @property
    def identity(self) -> str:
        return f"{self._scorer.identity} tuned"

    def score(self, statements: Sequence[str]) -> np.ndarray:
        return self._tuning.calibrate(self._scorer.score(statements))

    def accepts_uses(self, statements: Sequence[str]) -> np.ndarray:
        """Delegate to the untuned scorer, since the tuning data has no product-use statements."""
        return self._base_scorer.accepts_uses(statements)


def to_log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Return the logits of `probabilities`, which are clipped so that the result is finite."""
    return special.logit(probabilities.clip(_PROBABILITY_EPSILON, 1 - _PROBABILITY_EPSILON))


@dataclass(frozen=True)
class ScorerTuning:
    """The result of tuning a scorer. The field names are saved keys in `TUNING_FILE`."""

    base: str
    """The name of the untuned scorer."""
    base_identity: str
    adapters: dict[str, np.ndarray]
    """The LoRA weights, which are empty if the scorer is only calibrated."""
    scale: float = 1
    shift: float = 0
    threshold: float = 0.5

    def calibrate(self, probabilities: np.ndarray) -> np.ndarray:
        """Apply Platt scaling: sigmoid(scale * logit(probabilities) + shift)."""
        return special.expit(self.scale * to_log_odds(probabilities) + self.shift).astype(np.float32)

    def write(self, directory: Path) -> None:
        """Write a single file, so that the adapters and their calibration are replaced atomically."""
        metadata = json.dumps(asdict(replace(self, adapters={})))
        with replace_atomically(directory / TUNING_FILE) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(self.adapters, {"tuning": metadata}))

    @classmethod
    def read(cls, directory: Path) -> ScorerTuning:
        """Read the file that `write` created, or raise `InputError` if it is corrupt."""
        path = directory / TUNING_FILE
        try:
            with safe_open(path, "np") as file:
                metadata = json.loads(file.metadata()["tuning"])
            field_values = metadata | {"adapters": safetensors.numpy.load_file(path)}
            return cls(**field_values)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(
                f"The scorer in {directory} is damaged ({error}). Run `whynext scorer tune` again."
            ) from None
