"""The two-stage ranker that every job uses: candidate generation by a retrieval score, then reranking."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from whynext.data.ranked_lists import RankedLists
from whynext.features.base import NOT_SHORTLISTED_GROUP, OVERFLOW_SCORE_STEP, Feature, FeatureExtractor, group_features
from whynext.ranking.reranker import Reranker
from whynext.utils.arrow import split_into_lists

_SCORE_TOLERANCE = 1e-4
_PADDING_MULTIPLE = 8
_CONTRIBUTION_DECIMALS = 6


@dataclass(frozen=True)
class ScoreAttribution:
    """For each recommendation, score = base + the sum of its row of `values`."""

    names: list[str]
    """The feature groups."""
    base: np.ndarray
    """Shape (recommendations,)."""
    values: np.ndarray
    """Shape (recommendations, groups): the contribution of each group."""

    def to_series(self) -> pl.Series:
        """Return one list of {signal, value} for each recommendation. `NOT_SHORTLISTED_GROUP` is omitted where 0."""
        is_included = (self.values != 0) | (np.array(self.names) != NOT_SHORTLISTED_GROUP)
        _, group_indices = np.nonzero(is_included)
        columns = {
            "signal": pl.Series(self.names)[group_indices],
            "value": self.values[is_included].round(_CONTRIBUTION_DECIMALS),
        }
        return split_into_lists(pl.DataFrame(columns).to_struct(), is_included.sum(axis=1))


def sort_candidates(targets: np.ndarray, scores: np.ndarray, k: int) -> RankedLists:
    """Return the top `k` of each row. Both arrays have shape (queries, candidates). The lower target wins a tie."""
    order = np.lexsort([targets, -scores])[:, :k]
    return RankedLists.from_dense(np.take_along_axis(targets, order, 1), np.take_along_axis(scores, order, 1))


@dataclass(frozen=True)
class TwoStageRanker:
    """Ranks the targets of a `FeatureExtractor`'s queries, and attributes their scores to feature groups."""

    features: Sequence[Feature]
    reranker: Reranker
    candidate_count: int
    """The number of targets to rerank. With 0 the retrieval score is final, and `reranker` only attributes it."""

    @classmethod
    def from_score_components(cls, component_names: Sequence[str]) -> TwoStageRanker:
        """Return the ranker of a model's own score, which is the sum of one feature for each component."""
        reranker = Reranker.from_weights(np.ones(len(component_names)), np.zeros(len(component_names)))
        return cls([Feature(name, name) for name in component_names], reranker, candidate_count=0)

    @cached_property
    def _feature_groups(self) -> tuple[list[str], np.ndarray]:
        return group_features(self.features)

    def rank(self, extractor: FeatureExtractor, k: int, allowed: np.ndarray | None = None) -> RankedLists:
        """Return each query's top `k`. Targets past `candidate_count` keep retrieval order, with decreasing scores."""
        targets, scores = extractor.generate_candidates(max(k, self.candidate_count), allowed)
        reranked_count = min(self.candidate_count, targets.shape[1])
        if reranked_count:
            is_valid = scores > -np.inf
            scores[:, :reranked_count] = self.reranker.score(extractor.extract_features(targets[:, :reranked_count]))
            offsets = OVERFLOW_SCORE_STEP * np.arange(1, targets.shape[1] - reranked_count + 1)
            scores[:, reranked_count:] = scores[:, :reranked_count].min(axis=1, keepdims=True) - offsets
            scores[~is_valid] = -np.inf
        return sort_candidates(targets, scores, k)

    def attribute_scores(self, extractor: FeatureExtractor, ranked: RankedLists, query_count: int) -> ScoreAttribution:
        """Attribute the scores of `ranked`. For a target that was not a candidate, an extra group has the residual."""
        targets = ranked.to_padded(query_count)
        # BLAS rounds a remainder of columns differently, which would make contributions depend on the list's length.
        targets = np.pad(targets, ((0, 0), (0, -targets.shape[1] % _PADDING_MULTIPLE)))
        features = extractor.extract_features(targets)[ranked.queries, ranked.positions]
        group_names, membership = self._feature_groups
        base_scores, contributions = self.reranker.attribute_scores(features, membership)
        residuals = ranked.scores - base_scores - contributions.sum(axis=1)
        # Without reranking, only a target that an approximate index missed is scored below its contributions' sum.
        is_overflow = ranked.ranks > self.candidate_count if self.candidate_count else residuals < -_SCORE_TOLERANCE
        if is_overflow.any():
            group_names = [*group_names, NOT_SHORTLISTED_GROUP]
            contributions = np.column_stack([contributions, np.where(is_overflow, residuals, 0)])
        return ScoreAttribution(group_names, base_scores, contributions)
