"""One turn of recommendation queries on the model's thread."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from whynext.errors import InputError
from whynext.inference.engine import Engine, QueryBatch
from whynext.server import limits
from whynext.server.log_capture import collect_notes
from whynext.server.request_models import Query


@dataclass(frozen=True)
class QueryResult:
    table: pl.DataFrame
    notes: list[str]


def can_share_pass(model: Engine, is_fitted: bool) -> bool:
    """Return whether the model ranks such a query together with others. A new supplier or user takes its own pass."""
    return is_fitted or model.query_type == "session"


def run_turn(model: Engine, options: dict[str, Any], queries: Sequence[Query]) -> list[QueryResult | InputError]:
    """Return the results of the first query, and of as many more as fit in one turn.

    The queries may be from different callers, so each keeps its own notes and its own error.

    Args:
        model: The served model.
        options: The keyword arguments of `recommend_many`.
        queries: The waiting queries, in order.

    Raises:
        InputError: If the filters in `options` are invalid.
    """
    deadline = time.monotonic() + limits.TURN_SECONDS
    max_query_count = min(limits.MAX_TURN_QUERY_COUNT, limits.MAX_TURN_ROW_COUNT // options["k"])
    lookups = []
    for query in queries[:max_query_count]:
        resolved, notes = _resolve_query(model, query)
        lookups.append((resolved, notes))
        takes_own_pass = isinstance(resolved, QueryBatch) and not can_share_pass(
            model, resolved.extractor.rows is not None
        )
        if takes_own_pass or time.monotonic() > deadline:
            break
    valid_queries = [resolved for resolved, _ in lookups if isinstance(resolved, QueryBatch)]
    ranked = iter(_rank_queries(model, options, valid_queries))
    results: list[QueryResult | InputError] = []
    for resolved, notes in lookups:
        if isinstance(resolved, InputError):
            results.append(resolved)
        else:
            result = next(ranked)
            results.append(QueryResult(result.table, notes + result.notes))
    return results


def _resolve_query(model: Engine, query: Query) -> tuple[QueryBatch | InputError, list[str]]:
    with collect_notes() as notes:
        try:
            return model.resolve_query(query.key, **query.get_new_query_fields()), notes
        except InputError as error:
            return error, notes


def _rank_queries(model: Engine, options: dict[str, Any], queries: list[QueryBatch]) -> list[QueryResult]:
    """Rank the queries in one pass, unless that logs a note which may concern only one of them."""
    with collect_notes() as notes:
        tables = model.recommend_many(queries, **options)
    if notes and len(queries) > 1:
        with collect_notes() as filter_notes:
            model.recommend_many([], **options)
        if notes != filter_notes:
            return [_rank_queries(model, options, [query])[0] for query in queries]
    return [QueryResult(table, notes) for table in tables]
