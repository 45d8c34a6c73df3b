"""Recommendations: one list, a batch, a spreadsheet, and the explanation of one target."""

import json
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from fastapi import APIRouter, Request, Response

from whynext.errors import InputError
from whynext.io.writers import write_table
from whynext.reports.path_diagram import render_svg
from whynext.server import limits, response_models
from whynext.server.authorization import authorize_fields, authorize_filters, authorize_query
from whynext.server.errors import get_client_message
from whynext.server.model_loader import LoadedModel
from whynext.server.query_batches import QueryResult, can_share_pass, run_turn
from whynext.server.request_models import Batch, Explain, Options, Query, Recommend
from whynext.server.response_models import build_json_response, serialize_fields
from whynext.server.service import get_caller, get_service, get_visible_notes, run_on_worker, run_while_connected

router = APIRouter(prefix="/v1", tags=["Recommendations"])
_XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_EMPTY_LIST_NOTE = "Nothing is left to recommend. Loosen the filters, if there are any."
_NOTES_HEADER = "Whynext-Notes"
_MAX_NOTES_HEADER_BYTES = 2_000  # By default, nginx rejects a response whose headers exceed 4 kB.
_SPREADSHEET_RESPONSE = {
    "content": {_XLSX: {}},
    "headers": {_NOTES_HEADER: {"description": "The notes, as a JSON array.", "schema": {"type": "string"}}},
}


@router.post("/recommend", response_model=response_models.Recommendations)
async def recommend(body: Recommend, request: Request) -> Response:
    """The best targets for a session, supplier or user of the fitted data, or for a new one."""
    return Response(_format_result(await _run_query(body, request), request), media_type="application/json")


@router.post("/recommend/batch", response_model=response_models.Results)
async def recommend_batch(body: Batch, request: Request) -> Response:
    """Several queries under the same options. One that cannot be answered has a `detail`, and spoils no other."""
    results = await _run_queries(body.queries, body, request)
    json_results = ",".join(_format_result(result, request) for result in results)
    return Response(f'{{"results":[{json_results}]}}', media_type="application/json")


@router.post("/recommend/spreadsheet", response_class=Response, responses={200: _SPREADSHEET_RESPONSE})
async def recommend_spreadsheet(body: Recommend, request: Request) -> Response:
    """The same list as an Excel file."""
    result = await _run_query(body, request)
    table = result.table.drop("base", "parts", "paths", strict=False)
    if "query_name" in table.columns and table["query_name"].equals(table["query"]):
        table = table.drop("query_name")
    workbook, workbook_notes = await run_on_worker(request, lambda _: _build_workbook(table))
    headers = {
        "Content-Disposition": 'attachment; filename="recommendations.xlsx"',
        _NOTES_HEADER: _format_notes_header(_get_result_notes(result, request) + workbook_notes),
    }
    return Response(workbook, media_type=_XLSX, headers=headers)


@router.post("/explain", response_model=response_models.Explanation)
async def explain(body: Explain, request: Request) -> Response:
    """The rank, reason, parts and paths of any one target, in the list that has the same query and filters."""
    caller = get_caller(request)
    query = authorize_query(caller, body)

    def explain_target(version: LoadedModel) -> dict[str, Any]:
        authorize_filters(caller, version.browser, body.where)
        table = version.model.explain(query.key, body.target, **query.get_new_query_fields(), **body.get_filters())
        row = table.row(0, named=True)
        return {"explanation": row, "picture": render_svg(row | {"reason": ""}) if body.picture else None}

    fields, notes = await run_on_worker(request, explain_target)
    return build_json_response(**fields, notes=notes)


async def _run_query(body: Recommend, request: Request) -> QueryResult:
    [result] = await _run_queries([body], body, request)
    if isinstance(result, InputError):
        raise result
    return result


async def _run_queries(queries: list[Query], body: Options, request: Request) -> list[QueryResult | InputError]:
    """Authorize the queries, and run them all on one version of the model."""
    service = get_service(request)
    caller = get_caller(request)
    version = service.model_loader.current
    authorize_fields(caller, body)
    queries = [authorize_query(caller, query) for query in queries]
    if caller.supplier is not None and body.where:
        await run_on_worker(request, lambda _: authorize_filters(caller, version.browser, body.where))
    options = body.get_options()
    is_mergeable = can_share_pass(version.model.engine, is_fitted=queries[0].key is not None)
    job = service.worker.run_job(
        queries,
        partial(run_turn, version.model.engine, options),
        merge_key=(version, options) if is_mergeable else None,
        weight=len(queries) * math.ceil(body.k / limits.ROWS_PER_QUEUE_SLOT),
    )
    return await run_while_connected(request, job)


def _get_result_notes(result: QueryResult, request: Request) -> list[str]:
    notes = get_visible_notes(result.notes, request)
    return [*notes, _EMPTY_LIST_NOTE] if result.table.is_empty() else notes


def _format_result(result: QueryResult | InputError, request: Request) -> str:
    if isinstance(result, InputError):
        return serialize_fields(detail=get_client_message(result, request))
    return serialize_fields(recommendations=result.table, notes=_get_result_notes(result, request))


def _format_notes_header(notes: list[str]) -> str:
    """Return the notes as an ASCII JSON array, with the longest ones truncated until it fits in a header."""
    max_length = _MAX_NOTES_HEADER_BYTES
    while True:
        header = json.dumps([note if len(note) <= max_length else f"{note[:max_length]}..." for note in notes])
        if len(header) <= _MAX_NOTES_HEADER_BYTES or max_length == 0:
            return header
        max_length //= 2


def _build_workbook(table: pl.DataFrame) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "list.xlsx"
        write_table(table, path)
        return path.read_bytes()
