"""Builds the reranker's datasets for the prospects and graph jobs.

Each fold holds out pairs as labels, and recomputes the features without them. A random fold holds out random pairs and
simulates cold-start users. A temporal fold holds out the pairs that first occur after a cutoff day.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from whynext.features.kg import KgFeatureExtractor
from whynext.features.kg_fit import build_kg_feature_store
from whynext.features.kg_store import KgFeatureStore
from whynext.graph.schema import InteractionSchema
from whynext.linalg.sparse import binarize, scale_columns, scale_rows
from whynext.ranking.dataset import RankingDataset
from whynext.trade.base import GraphBuilder
from whynext.trade.pair_statistics import PairStatistics
from whynext.utils.progress import create_progress_bar
from whynext.utils.threads import map_in_threads

_FOLD_COUNT = 10
_COLD_START_FRACTION = 0.04
"""The fraction of users that a random fold turns into cold-start users."""
_COLD_START_ITEM_COUNT = 3
"""Half of the cold-start users keep this many items on average. The others keep none."""
_ATTRIBUTE_DROPOUT = 0.15
_CUTOFF_QUANTILES = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
"""The cutoff days of the temporal folds, as quantiles of the pairs' first days."""
_MIN_PAST_FRACTION = 0.5
"""A cutoff is used only if more than this fraction of the pairs precede it."""


class FoldDataset(NamedTuple):
    dataset: RankingDataset
    ground_truth: sparse.csr_array
    """Shape (queries, items)."""


@dataclass(frozen=True)
class RankingFold:
    """A feature store, and held-out pairs that it was computed without."""

    feature_store: KgFeatureStore
    ground_truth: sparse.csr_array
    """Shape (users, items)."""
    query_rows: np.ndarray
    """The sorted rows of the users that serve as queries."""

    @classmethod
    def from_ground_truth(
        cls,
        feature_store: KgFeatureStore,
        ground_truth: sparse.csr_array,
        in_company_table: np.ndarray,
        max_query_count: int,
    ) -> RankingFold:
        """Sample the fold's queries. An item that occurs only in `ground_truth` is neither a candidate nor a label."""
        is_known = in_company_table | (feature_store.item_log_degrees > 0)
        ground_truth = binarize(scale_columns(ground_truth, is_known))
        labeled_users = np.flatnonzero(np.diff(ground_truth.indptr))
        query_rows = np.random.default_rng(0).permutation(labeled_users)[:max_query_count]
        return cls(replace(feature_store, is_unknown_item=~is_known), ground_truth, np.sort(query_rows))

    def build_dataset(self, extractor_class: type[KgFeatureExtractor] = KgFeatureExtractor) -> FoldDataset:
        ground_truth = self.ground_truth[self.query_rows]
        create_extractor = partial(extractor_class.from_rows, self.feature_store)
        blocks = RankingDataset.iterate_blocks(create_extractor, self.query_rows, ground_truth)
        return FoldDataset(RankingDataset.concatenate(blocks), ground_truth)


class FoldBuilder:
    """Builds the random and temporal folds.

    Args:
        graph_builder: Holds the interactions that all folds are built from. They exclude the validation pairs.
        pair_statistics: The statistics of those interactions.
        full_store: The feature store of those interactions.
        schema: The user and item node types.
        max_query_count: The maximum number of queries in one fold.
    """

    def __init__(
        self,
        graph_builder: GraphBuilder,
        pair_statistics: PairStatistics,
        full_store: KgFeatureStore,
        schema: InteractionSchema,
        max_query_count: int,
    ) -> None:
        self._graph_builder = graph_builder
        self._pairs = pair_statistics
        self._full_store = full_store
        self._schema = schema
        self._max_query_count = max_query_count
        first_days = pair_statistics.first_days
        quantile_days = np.unique(np.quantile(first_days, _CUTOFF_QUANTILES, method="higher"))
        self._cutoff_days = [int(day) for day in quantile_days[::-1] if (first_days < day).mean() > _MIN_PAST_FRACTION]
        """In descending order. Empty if the interactions have no dates."""

    def build_datasets(
        self, validation_fold: RankingFold, rng: np.random.Generator
    ) -> tuple[RankingDataset, list[FoldDataset]]:
        """Return the reranker's training set and its nonempty validation sets.

        The validation sets are `validation_fold` and, if the interactions have dates, a temporal holdout of the newest
        pairs.
        """
        fold_factories = self._plan_training_folds(rng)
        training_fold_count = len(fold_factories)
        if self._cutoff_days:
            fold_factories.append(partial(self._build_temporal_fold, self._cutoff_days[0], np.inf))
        fold_factories.append(lambda: validation_fold)

        results = map_in_threads(lambda build_fold: build_fold().build_dataset(), fold_factories)
        folds = []
        with create_progress_bar("Gathering signals", len(fold_factories), "folds") as bar:
            for fold in results:
                folds.append(fold)
                bar.update()
        training_set = RankingDataset.concatenate(
            fold.dataset.select_informative() for fold in folds[:training_fold_count] if len(fold.dataset)
        )
        validation_sets = [fold for fold in reversed(folds[training_fold_count:]) if len(fold.dataset)]
        return training_set, validation_sets

    def _plan_training_folds(self, rng: np.random.Generator) -> list[Callable[[], RankingFold]]:
        """Return a factory for each training fold. Each has its own generator, so they can run in any order."""
        pair_users = self._pairs.users
        if self._cutoff_days:
            in_temporal_holdout = self._pairs.first_days >= self._cutoff_days[0]
        else:
            in_temporal_holdout = np.zeros(len(pair_users), dtype=bool)
        fold_indices = rng.integers(_FOLD_COUNT, size=len(pair_users))
        users = np.unique(pair_users[~in_temporal_holdout])
        # Build only as many random folds as it takes to reach `max_query_count` queries in total.
        queries_per_fold = max(1, len(np.unique(pair_users[fold_indices == 0])))
        random_fold_count = min(_FOLD_COUNT, math.ceil(self._max_query_count / queries_per_fold))

        factories: list[Callable[[], RankingFold]] = []
        for fold_index, fold_rng in enumerate(rng.spawn(random_fold_count)):
            cold_start_users = rng.permutation(users)[: int(_COLD_START_FRACTION * len(users))]
            is_held_out = (fold_indices == fold_index) | self._sample_cold_start_pairs(cold_start_users, rng)
            if not is_held_out.all():
                factories.append(partial(self._build_random_fold, is_held_out, in_temporal_holdout, fold_rng))
        temporal_fold_count = math.ceil(random_fold_count / 2)
        for end_day, start_day in pairwise(self._cutoff_days[: temporal_fold_count + 1]):
            factories.append(partial(self._build_temporal_fold, start_day, end_day))
        return factories

    def _sample_cold_start_pairs(self, users: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a mask of the pairs to hold out: all pairs of `users`, except a few that half of the users keep."""
        pair_users = self._pairs.users
        user_count = self._pairs.shape[0]
        keep_counts = np.zeros(user_count)
        keep_counts[users] = _COLD_START_ITEM_COUNT * rng.integers(2, size=len(users))
        keep_probabilities = keep_counts / np.maximum(np.bincount(pair_users, minlength=user_count), 1)
        return np.isin(pair_users, users) & (rng.random(len(pair_users)) >= keep_probabilities[pair_users])

    def _build_random_fold(
        self, is_held_out: np.ndarray, in_temporal_holdout: np.ndarray, rng: np.random.Generator
    ) -> RankingFold:
        """Both masks have shape (pairs,)."""
        store = self._build_feature_store(self._pairs.select(~is_held_out))
        tables = store.tables
        degrees = np.diff(tables["chosen"].indptr)
        # A cold-start query states its attributes, though no interaction shows them. One that names a few items may
        # state nothing else.
        omits_attributes = (degrees <= _COLD_START_ITEM_COUNT) & (rng.random(len(degrees)) < _ATTRIBUTE_DROPOUT)
        query_attributes = scale_rows(tables["own"], ~omits_attributes)
        query_attributes = query_attributes + scale_rows(self._full_store.tables["own"], degrees == 0)
        # The pairs of the temporal holdout are neither positives nor negatives in training.
        excluded = tables["barred"] + self._pairs.to_matrix(is_held_out & in_temporal_holdout)
        store = replace(store, tables=tables | {"barred": excluded}, query_attributes=query_attributes)
        return self._create_fold(store, is_held_out & ~in_temporal_holdout)

    def _build_temporal_fold(self, start_day: int, end_day: float) -> RankingFold:
        """Use features from before `start_day`. The labels are known users' new pairs from then until `end_day`."""
        builder = self._graph_builder
        past_pairs = PairStatistics.from_interactions(builder.interactions, builder.columns, start_day)
        store = self._build_feature_store(past_pairs)
        is_in_window = (self._pairs.first_days >= start_day) & (self._pairs.first_days < end_day)
        return self._create_fold(store, is_in_window & np.isin(self._pairs.users, past_pairs.users))

    def _build_feature_store(self, pair_statistics: PairStatistics) -> KgFeatureStore:
        graph = self._graph_builder.build_graph(pair_statistics)
        return build_kg_feature_store(graph, pair_statistics, self._schema, self._full_store.layout)

    def _create_fold(self, feature_store: KgFeatureStore, is_label: np.ndarray) -> RankingFold:
        ground_truth = self._pairs.to_matrix(is_label)
        in_company_table = self._graph_builder.interactions.in_company_table
        return RankingFold.from_ground_truth(feature_store, ground_truth, in_company_table, self._max_query_count)
