"""The `PlausibilityModel` protocol, and score averaging over paraphrases."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np


class PlausibilityModel(Protocol):
    """A model that scores how plausible a natural-language statement is."""

    threshold: float
    """The minimum score at which a statement about two intentions is accepted. It is specific to each model."""

    @property
    def identity(self) -> str: ...

    def score(self, statements: Sequence[str]) -> np.ndarray:
        """Return probabilities of shape (len(statements),)."""

    def accepts_uses(self, statements: Sequence[str]) -> np.ndarray:
        """Return a boolean mask of the accepted product-use statements ("X is used to Y")."""


def compute_mean_scores(
    score_statements: Callable[[list[str]], np.ndarray], paraphrase_groups: Sequence[Sequence[str]]
) -> np.ndarray:
    """Return the mean score of each group of paraphrases, as float32 of shape (len(paraphrase_groups),)."""
    if not paraphrase_groups:
        return np.zeros(0, dtype=np.float32)
    group_sizes = np.array(list(map(len, paraphrase_groups)))
    scores = score_statements([statement for group in paraphrase_groups for statement in group])
    group_starts = np.cumsum(group_sizes) - group_sizes
    return (np.add.reduceat(scores, group_starts) / group_sizes).astype(np.float32)
