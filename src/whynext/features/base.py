"""The feature extractor interface, and the feature metadata that the reranker needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

CANDIDATE_COUNT = 200
"""The number of candidates that the reranker scores for each query."""
POPULARITY_GROUP = "popularity"
NOT_SHORTLISTED_GROUP = "not shortlisted"
OVERFLOW_SCORE_STEP = 0.001
"""The score difference between consecutive targets that rank after the candidates."""
BASELINE_TIE_BREAK_WEIGHT = 1e-5
"""The weight of popularity in a baseline's score, where it only breaks ties."""
_ELEMENTS_PER_BLOCK = 500_000
"""The target size of a block's (queries, targets) arrays, in elements."""
_MIN_BLOCK_QUERIES = 16
_MAX_BLOCK_QUERIES = 128


@dataclass(frozen=True)
class Feature:
    """One input column of the reranker."""

    name: str
    group: str | None
    """The feature group that its contribution is attributed to. None if it depends on the query alone."""
    prior_weight: float = 0
    """Its linear weight where there is too little data to train a reranker."""
    is_standalone: bool = False
    """Whether it can serve as a ranking score by itself."""


def group_features(features: Sequence[Feature]) -> tuple[list[str], np.ndarray]:
    """Return the group names, and a boolean membership matrix of shape (features, groups)."""
    group_names = list(dict.fromkeys(feature.group for feature in features if feature.group))
    membership = np.array([[feature.group == name for name in group_names] for feature in features])
    return group_names, membership


class FeatureExtractor(Protocol):
    """Generates candidates and computes their features, for one block of queries."""

    @property
    def excluded(self) -> sparse.csr_array | None:
        """Shape (queries, targets): the targets that must not be recommended."""

    def generate_candidates(self, k: int, allowed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's top `k` targets by retrieval score, and those scores, both of shape (queries, k).

        Scores are minus infinity past the end of a list. `allowed` has shape (targets,) or (queries, targets).
        A shorter list is always a prefix of a longer one.
        """

    def extract_features(self, targets: np.ndarray) -> np.ndarray:
        """Return shape (queries, candidates, features), for `targets` of shape (queries, candidates)."""

    def compute_baseline_scores(self) -> dict[str, np.ndarray]:
        """Return the scores of each single-feature baseline, of shape (queries, targets)."""


def split_query_blocks(rows: np.ndarray, target_count: int) -> list[np.ndarray]:
    """Split `rows` into blocks small enough for an extractor to hold several dense (queries, targets) arrays."""
    block_size = int(np.clip(_ELEMENTS_PER_BLOCK // target_count, _MIN_BLOCK_QUERIES, _MAX_BLOCK_QUERIES))
    return [rows[start : start + block_size] for start in range(0, len(rows), block_size)]
