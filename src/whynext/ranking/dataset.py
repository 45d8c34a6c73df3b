"""The reranker's training and validation data: candidates, their features, and labels that the features never saw."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.features.base import CANDIDATE_COUNT, FeatureExtractor, split_query_blocks
from whynext.linalg.sparse import get_values
from whynext.metrics.ranking import MAX_K, compute_discounts
from whynext.ranking.reranker import Reranker
from whynext.ranking.two_stage import sort_candidates
from whynext.utils.threads import map_in_threads


@dataclass(frozen=True)
class RankingDataset:
    """One labeled candidate list for each query. Padding in a list is neither positive nor negative."""

    features: np.ndarray
    """Shape (queries, candidates, features)."""
    is_positive: np.ndarray
    """Shape (queries, candidates)."""
    is_negative: np.ndarray
    """Shape (queries, candidates)."""
    relevant_counts: np.ndarray
    """Shape (queries,): the number of relevant targets, including those that are not candidates."""
    candidates: np.ndarray
    """Shape (queries, candidates): the targets' rows."""

    def __len__(self) -> int:
        return len(self.features)

    @classmethod
    def iterate_blocks(
        cls,
        create_extractor: Callable[[np.ndarray], FeatureExtractor],
        rows: np.ndarray,
        ground_truth: sparse.csr_array,
    ) -> Iterator[RankingDataset]:
        """Yield the dataset of the queries `rows` in blocks. `ground_truth` has shape (len(rows), targets)."""

        def build_block(queries: np.ndarray) -> RankingDataset:
            extractor = create_extractor(rows[queries])
            candidates, scores = extractor.generate_candidates(CANDIDATE_COUNT)
            labels = get_values(ground_truth, np.repeat(queries, candidates.shape[1]), candidates.ravel())
            is_relevant = labels.reshape(candidates.shape) > 0
            is_valid = scores > -np.inf
            return cls(
                features=extractor.extract_features(candidates).astype(np.float16, order="C"),
                is_positive=is_relevant & is_valid,
                is_negative=~is_relevant & is_valid,
                relevant_counts=np.diff(ground_truth.indptr)[queries],
                candidates=candidates,
            )

        return map_in_threads(build_block, split_query_blocks(np.arange(len(rows)), ground_truth.shape[1]))

    @classmethod
    def concatenate(cls, datasets: Iterable[RankingDataset]) -> RankingDataset:
        """Join the queries of `datasets`, which may be empty."""
        chunks_by_field = zip(*(dataset._get_arrays() for dataset in datasets), strict=True)
        arrays = [np.concatenate(chunks) for chunks in chunks_by_field]
        if not arrays:
            arrays = [np.zeros(0)] * len(fields(cls))
        return cls(*arrays)

    def _get_arrays(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]

    def select_informative(self) -> RankingDataset:
        """Keep the queries that have a positive and a negative candidate. No other query constrains the order."""
        keep_mask = self.is_positive.any(axis=1) & self.is_negative.any(axis=1)
        return RankingDataset(*(array[keep_mask] for array in self._get_arrays()))

    def rank_candidates(self, reranker: Reranker) -> RankedLists:
        """Return each query's top `MAX_K` candidates by the score of `reranker`."""
        return sort_candidates(self.candidates, self._mask_padding(reranker.score(self.features)), MAX_K)

    def _mask_padding(self, scores: np.ndarray) -> np.ndarray:
        return np.where(self.is_positive | self.is_negative, scores, -np.inf)

    @cached_property
    def _positives(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each positive's query and column, and a (positives, candidates) mask of the columns that precede it."""
        queries, columns = np.nonzero(self.is_positive)
        return queries, columns, np.arange(self.is_positive.shape[1]) < columns[:, None]

    def compute_ndcg(self, scores: np.ndarray) -> np.ndarray:
        """Return each query's NDCG@`MAX_K` for `scores` of shape (queries, candidates). Ties keep retrieval order."""
        queries, columns, is_preceding = self._positives
        list_scores = self._mask_padding(scores)[queries]
        positive_scores = scores[queries, columns, None]
        positions = np.count_nonzero(
            (list_scores > positive_scores) | ((list_scores == positive_scores) & is_preceding), axis=1
        )
        dcg = np.bincount(queries, (positions < MAX_K) * compute_discounts(positions), len(self))
        ideal_dcg_by_count = np.cumsum(compute_discounts(np.arange(MAX_K)))
        return dcg / ideal_dcg_by_count[self.relevant_counts.clip(1, MAX_K) - 1]
