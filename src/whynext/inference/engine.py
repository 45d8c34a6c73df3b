"""The base inference engine: it resolves queries, ranks targets and builds result tables.

A job's subclass supplies the feature extractor, the handling of cold-start queries, and the explanations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict, Unpack, cast

import numpy as np
import polars as pl

from whynext.data.ranked_lists import RankedLists
from whynext.errors import InputError
from whynext.features.base import FeatureExtractor, split_query_blocks
from whynext.inference.filters import FilterBuilder, TargetFilter, Where
from whynext.inference.id_lists import Ids
from whynext.inference.id_lookup import Id, resolve_row, validate_count
from whynext.persistence.artifact import ModelArtifact
from whynext.ranking.two_stage import ScoreAttribution, TwoStageRanker
from whynext.settings import Settings
from whynext.utils.progress import create_progress_bar, log
from whynext.utils.threads import limit_to_one_thread, map_in_threads

type Keys = Id | Iterable[Id]

_SCORE_DECIMALS = 6


class NewQuery(TypedDict, total=False):
    """A cold-start query: the `items` of a new session (in order) or user, or the attributes of a new supplier."""

    items: Keys | None
    sells: str | Iterable[str] | None
    industry: Id | None
    customers: Keys | None


class FilterOptions(TypedDict, total=False):
    """Filters on the targets. `where` takes conditions on their columns, such as "city=Leeds" or "price<20".

    `only` and `exclude` take a path, a table, or a list of ids, `pathlib.Path` objects and tables. A file or table
    with a query column applies each row to that query alone.
    """

    where: Where | None
    only: Ids | None
    exclude: Ids | None


class RecommendOptions(NewQuery, FilterOptions):
    """The keywords of `recommend`: a cold-start query and the filters."""


@dataclass(frozen=True)
class QueryBatch:
    """Resolved queries. `ids` and `names` have shape (queries,), and `extractor` computes their features."""

    ids: pl.Series
    names: pl.Series
    extractor: Any

    @property
    def is_fitted(self) -> bool:
        """Whether the queries are in the training data. Otherwise they are cold-start queries."""
        return self.extractor.rows is not None


class Engine(ABC):
    """Ranks and explains targets from one fitted model. Arguments and results use external ids, not row indices."""

    query_type: str
    target_type: str
    settings: Settings
    ranker: TwoStageRanker

    def __init__(self, artifact: ModelArtifact) -> None:
        self.artifact = artifact
        self.graph = artifact.graph
        self.notes: list[str] = artifact.manifest["notes"]

    @abstractmethod
    def create_extractor(self, rows: np.ndarray) -> FeatureExtractor:
        """Return the feature extractor of the fitted queries at `rows`."""

    @abstractmethod
    def _resolve_new_query(self, query_features: dict[str, Any]) -> QueryBatch:
        """Return the cold-start query for `query_features`, the entries of a `NewQuery` that are not None."""

    @abstractmethod
    def _explain_lists(
        self, extractor: Any, ranked: RankedLists, attribution: ScoreAttribution
    ) -> dict[str, pl.Series]:
        """Return the columns `reason` and `paths`, and any job-specific columns, with one value per ranked pair."""

    @abstractmethod
    def _describe_exclusion(self, queries: QueryBatch, target_row: int) -> str:
        """Return the reason why the model never offers `target_row` to the single query in `queries`."""

    @property
    def target_count(self) -> int:
        """The number of targets in the catalog."""
        return len(self.graph.vocabularies[self.target_type])

    @cached_property
    def filters(self) -> FilterBuilder:
        """The builder of this model's `where`, `only` and `exclude` filters."""
        return FilterBuilder(
            self.graph,
            self.query_type,
            self.target_type,
            self.artifact.tables["facets"],
            self.artifact.load_training_tables,
        )

    def recommend(
        self, key: Id | None = None, k: int = 10, *, reasons: bool = True, **options: Unpack[RecommendOptions]
    ) -> pl.DataFrame:
        """Return the top `k` targets for the fitted query `key`, or for the cold-start query in `options`."""
        target_filter = self.filters.build_filter(options.get("where"), options.get("only"), options.get("exclude"))
        new_query = {name: value for name, value in options.items() if name not in FilterOptions.__optional_keys__}
        queries = self.resolve_query(key, **cast(NewQuery, new_query))
        # One query's matrix products are too small to parallelize, and threads that wait for a busy core make the call
        # five times as slow.
        with limit_to_one_thread():
            table = self.recommend_batch(queries, k, target_filter, reasons)
        if table.is_empty():
            reason = self.describe_empty_list(target_filter.where_mask)
            log.info(f"Nothing is left to recommend for {queries.ids[0]!r}: {reason}")
        return table

    def recommend_many(
        self,
        queries: Iterable[Id | NewQuery | QueryBatch],
        k: int = 10,
        *,
        reasons: bool = True,
        **filters: Unpack[FilterOptions],
    ) -> list[pl.DataFrame]:
        """Return one result table per query, in order. Compatible queries are ranked in one batch."""
        target_filter = self.filters.build_filter(**filters)
        resolved = [self._resolve_any_query(query) for query in queries]
        tables_by_index: dict[int, pl.DataFrame] = {}
        for group in self._group_queries(resolved):
            for block in split_query_blocks(np.array(group), self.target_count):
                batch = self._concatenate_queries([resolved[index] for index in block])
                ranked = self.ranker.rank(batch.extractor, validate_count(k), target_filter.build_mask(batch.ids))
                table = self._build_result_table(batch, ranked, reasons)
                offsets = np.searchsorted(ranked.queries, range(len(block) + 1)).tolist()
                for index, start, stop in zip(block, offsets[:-1], offsets[1:], strict=True):
                    tables_by_index[index] = table.slice(start, stop - start)
        return [tables_by_index[index] for index in range(len(resolved))]

    def recommend_batch(
        self, queries: QueryBatch, k: int, target_filter: TargetFilter, with_reasons: bool
    ) -> pl.DataFrame:
        """Return the top `k` targets of every query in `queries`, as one table."""
        allowed = target_filter.build_mask(queries.ids)
        ranked = self.ranker.rank(queries.extractor, validate_count(k), allowed)
        return self._build_result_table(queries, ranked, with_reasons)

    def explain(self, key: Id | None, target: Id | None, new_query: NewQuery, filters: FilterOptions) -> pl.DataFrame:
        """Return the result row of `target`. Its rank is null if the model excludes it or a filter removes it."""
        target_filter = self.filters.build_filter(**filters)
        queries = self.resolve_query(key, **new_query)
        allowed = target_filter.build_mask(queries.ids)
        target_row = self.resolve_row(self.target_type, target)
        with limit_to_one_thread():
            ranked = self.ranker.rank(queries.extractor, self.target_count, allowed)
            is_target = ranked.targets == target_row
            if is_target.any():
                return self._build_result_table(queries, ranked.select(is_target), with_reasons=True)
            excluded = queries.extractor.excluded
            if excluded is not None and excluded[0, target_row]:
                reason = self._describe_exclusion(queries, target_row)
            else:
                reason = "Not offered, because the filters remove it."
            return self._build_unranked_row(queries, target_row, reason)

    def resolve_query(self, key: Id | None, **new_query: Unpack[NewQuery]) -> QueryBatch:
        """Return a batch of one query. Exactly one of `key` and `new_query` must be given."""
        if unknown_options := new_query.keys() - NewQuery.__annotations__.keys():
            valid_options = ", ".join(RecommendOptions.__annotations__)
            raise InputError(f"There is no option {min(unknown_options)!r}. Choose from: {valid_options}.")
        query_features = {name: value for name, value in new_query.items() if value is not None}
        if (key is not None) == bool(query_features):
            raise InputError(f"Give either the id of one {self.query_type}, or a description of a new one.")
        if query_features:
            return self._resolve_new_query(query_features)
        return self._resolve_known_query(key)

    def resolve_row(self, node_type: str, key: Id | None) -> int:
        """Return the index of `key` in the vocabulary of `node_type`. An unknown id raises `InputError`."""
        return resolve_row(self.graph, node_type, key, self.target_type)

    def get_fitted_queries(self, rows: np.ndarray) -> QueryBatch:
        """Return the batch of the fitted queries at `rows` of the query vocabulary."""
        vocabulary = self.graph.vocabularies[self.query_type]
        return QueryBatch(vocabulary.ids[rows], vocabulary.names[rows], self.create_extractor(rows))

    def map_query_blocks[Result](
        self, function: Callable[[np.ndarray], Result], rows: np.ndarray, progress_label: str
    ) -> Iterator[Result]:
        """Split the query `rows` into blocks, apply `function` to them in threads, and yield the results in order."""
        blocks = split_query_blocks(rows, self.target_count)
        with create_progress_bar(progress_label, len(rows), f"{self.query_type}s") as progress_bar:
            for result, block in zip(map_in_threads(function, blocks), blocks, strict=True):
                yield result
                progress_bar.update(len(block))

    def describe_empty_list(self, where_mask: np.ndarray | None) -> str:
        """Return the reason for an empty list. `where_mask` is None if the request had no filter."""
        if where_mask is not None:
            return f"no {self.target_type} that may be offered passes the filters."
        return f"every {self.target_type} in the data is one that it already has."

    def _resolve_any_query(self, query: Id | NewQuery | QueryBatch) -> QueryBatch:
        if isinstance(query, QueryBatch):
            return query
        if isinstance(query, dict):
            return self.resolve_query(None, **query)
        return self.resolve_query(query)

    def _resolve_known_query(self, key: Id | None) -> QueryBatch:
        row = self.resolve_row(self.query_type, key)
        return self.get_fitted_queries(np.array([row]))

    def _group_queries(self, queries: list[QueryBatch]) -> list[list[int]]:
        """Return groups of indices into `queries`. The queries of a group can share one feature extractor."""
        fitted_indices = [index for index, query in enumerate(queries) if query.is_fitted]
        new_indices = [index for index, query in enumerate(queries) if not query.is_fitted]
        return [fitted_indices, *self._group_new_queries(new_indices)]

    def _group_new_queries(self, indices: list[int]) -> list[list[int]]:
        """Group the indices of cold-start queries. By default each needs its own feature extractor."""
        return [[index] for index in indices]

    def _concatenate_queries(self, queries: list[QueryBatch]) -> QueryBatch:
        """Merge the queries of one group into a batch."""
        if len(queries) == 1:
            return queries[0]
        return self.get_fitted_queries(np.concatenate([query.extractor.rows for query in queries]))

    def _build_unranked_row(self, queries: QueryBatch, target_row: int, reason: str) -> pl.DataFrame:
        """Return the score, attribution and paths of a target that is not in the list, with a null rank."""
        features = queries.extractor.extract_features(np.array([[target_row]]))
        scores = self.ranker.reranker.score(features)[0]
        ranked = RankedLists(np.array([0]), np.array([1]), np.array([target_row]), scores)
        table = self._build_result_table(queries, ranked, with_reasons=True)
        return table.with_columns(rank=pl.lit(None, pl.Int64), reason=pl.lit(reason))

    def _build_result_table(self, queries: QueryBatch, ranked: RankedLists, with_reasons: bool) -> pl.DataFrame:
        """Return one row per ranked pair. Without `with_reasons`, the `reason` column is null."""
        targets = self.graph.vocabularies[self.target_type]
        columns = {
            "query": queries.ids[ranked.queries],
            "rank": pl.Series(ranked.ranks),
            "target": targets.ids[ranked.targets],
            "name": targets.names[ranked.targets],
            "score": _round_scores(ranked.scores),
            "reason": pl.Series(dtype=pl.String).clear(len(ranked.ranks)),
        }
        if with_reasons:
            attribution = self.ranker.attribute_scores(queries.extractor, ranked, len(queries.ids))
            explanation_columns = self._explain_lists(queries.extractor, ranked, attribution)
            paths = explanation_columns.pop("paths")
            columns |= explanation_columns
            columns["base"] = _round_scores(attribution.base)
            columns["parts"] = attribution.to_series()
            columns["paths"] = paths
        if self.query_type == "supplier":
            columns["query_name"] = queries.names[ranked.queries]
        return pl.DataFrame(columns)


def _round_scores(scores: np.ndarray) -> pl.Series:
    return pl.Series(scores.astype(np.float64).round(_SCORE_DECIMALS))
