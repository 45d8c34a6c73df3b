"""Batch inference for every fitted query, one shard at a time, in this process or on a Dask cluster."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from whynext.errors import InputError
from whynext.features.base import split_query_blocks
from whynext.inference.engine import Engine, FilterOptions
from whynext.inference.factory import load_engine
from whynext.inference.filters import TargetFilter
from whynext.inference.id_lookup import validate_count
from whynext.utils.cluster import connect_cluster, map_on_workers
from whynext.utils.progress import create_progress_bar, log
from whynext.utils.threads import limit_to_one_thread, map_in_threads

_BLOCKS_PER_SHARD = 32


@dataclass(frozen=True)
class _EngineReference:
    """A picklable reference to a saved model. A worker loads the version with the same `history` from `url`."""

    url: str
    history: list[str]

    @cached_property
    def engine(self) -> Engine:
        engine = load_engine(self.url)
        if engine.artifact.manifest["history"] != self.history:
            raise InputError("A worker found another version of the model in its folder. Run this again.")
        return engine


@dataclass(frozen=True)
class _RecommendTask:
    """Computes the result table of one shard, which is a list of blocks of query rows."""

    source: Engine | _EngineReference
    k: int
    target_filter: TargetFilter
    with_reasons: bool

    def __call__(self, shard: list[np.ndarray]) -> pl.DataFrame:
        engine = self.source.engine if isinstance(self.source, _EngineReference) else self.source

        def recommend_block(rows: np.ndarray) -> pl.DataFrame:
            queries = engine.get_fitted_queries(rows)
            return engine.recommend_batch(queries, self.k, self.target_filter, self.with_reasons)

        tables = map_in_threads(recommend_block, shard)
        # One thread per block, so that floating-point rounding does not depend on the machine's core count.
        with limit_to_one_thread():
            return pl.concat(tables, how="vertical_relaxed", rechunk=True)


def recommend_all(
    engine: Engine, k: int, filters: FilterOptions, with_reasons: bool, cluster: str | None
) -> Iterator[pl.DataFrame]:
    """Yield the top `k` targets of every fitted query, one shard at a time, and log the number of empty lists."""
    target_filter = engine.filters.build_filter(**filters)
    empty_count = len(engine.graph.vocabularies[engine.query_type])
    for table in _rank_all_queries(engine, validate_count(k), target_filter, with_reasons, cluster):
        empty_count -= int((table["rank"] == 1).sum())
        yield table
    if empty_count:
        reason = engine.describe_empty_list(target_filter.where_mask)
        log.info(f"Nothing is left to recommend for {empty_count:,} of the {engine.query_type}s: {reason}")


def _rank_all_queries(
    engine: Engine, k: int, target_filter: TargetFilter, with_reasons: bool, cluster: str | None
) -> Iterator[pl.DataFrame]:
    artifact = engine.artifact
    query_count = len(engine.graph.vocabularies[engine.query_type])
    if cluster and not artifact.address:
        raise InputError("Workers read the model from its folder. Save it where they can, and load it from there.")
    source = _EngineReference(artifact.address, artifact.manifest["history"]) if cluster else engine
    task = _RecommendTask(source, k, target_filter, with_reasons)
    blocks = split_query_blocks(np.arange(query_count), engine.target_count)
    shards = [blocks[start : start + _BLOCKS_PER_SHARD] for start in range(0, len(blocks), _BLOCKS_PER_SHARD)]
    with (
        connect_cluster(cluster),
        create_progress_bar("Recommending", query_count, f"{engine.query_type}s") as progress_bar,
    ):
        for table, shard in zip(map_on_workers(task, shards), shards, strict=True):
            yield table
            progress_bar.update(sum(map(len, shard)))
