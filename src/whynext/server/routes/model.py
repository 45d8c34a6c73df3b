"""The model itself, and the server's health."""

from pathlib import Path
from typing import Any

import polars as pl
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from whynext.server import limits, response_models
from whynext.server.model_loader import LoadedModel
from whynext.server.response_models import build_json_response
from whynext.server.service import get_caller, get_service, run_on_worker

router = APIRouter(tags=["Model"])
ACCURACY_FILE = "accuracy.csv"
_METRIC_SCHEMA = {"method": pl.String, "k": pl.Int64, "queries": pl.Int64} | dict.fromkeys(
    ["recall", "recall_margin", "ndcg", "ndcg_margin", "hit", "hit_margin"], pl.Float64
)
_LIMITS = {
    "k": limits.MAX_K,
    "batch": limits.MAX_BATCH_QUERY_COUNT,
    "items": limits.MAX_SESSION_ITEM_COUNT,
    "bytes": limits.MAX_BODY_BYTES,
}


@router.get("/v1/about", response_model=response_models.About)
async def about(request: Request) -> Response:
    """The model's job, the supplier that the token is limited to, the node types that need none, and the limits."""
    service = get_service(request)
    caller = get_caller(request)
    version = service.model_loader.current
    model = version.model
    key = caller.supplier
    supplier = None
    if key is not None:
        supplier = {
            "type": "supplier",
            "id": key,
            "name": next(iter(version.browser.get_nodes("supplier", [key])["name"]), key),
        }
    types = {"query_type": model.query_type, "target_type": model.target_type, "types": list(model.graph.vocabularies)}
    return build_json_response(
        job=version.job,
        **types,
        intentions="intention" in model.graph.vocabularies,
        supplier=supplier,
        anonymous=caller.is_anonymous,
        open_types=sorted(caller.open_node_types) if service.access.allows_anonymous else [],
        limits=_LIMITS,
    )


@router.get("/v1/filters", response_model=response_models.Filters)
async def filters(request: Request) -> Response:
    """The columns that `where` takes, with their commonest values."""
    public = get_caller(request).supplier is not None
    columns, _ = await run_on_worker(request, lambda version: version.browser.list_filters(public=public))
    return build_json_response(filters=columns)


@router.get("/v1/model", response_model=response_models.Summary)
async def summary(request: Request) -> Response:
    """What the model was fitted on, and its accuracy. The controls come from accuracy.csv in the model's folder."""
    accuracy_path = get_service(request).model_loader.directory / ACCURACY_FILE

    def summarize_model(version: LoadedModel) -> Response:
        return build_json_response(
            version=version.number, **version.browser.summarize_model() | _read_accuracy(accuracy_path, version)
        )

    response, _ = await run_on_worker(request, summarize_model)
    return response


def _read_accuracy(path: Path, version: LoadedModel) -> dict[str, Any]:
    """Return the response fields that the evaluation file at `path` overrides."""
    default_source = "the fit's own validation rows"
    try:
        table = pl.read_csv(path.read_bytes(), columns=list(_METRIC_SCHEMA), schema_overrides=_METRIC_SCHEMA)
        is_outdated = path.stat().st_mtime < version.saved_at
    except FileNotFoundError:
        return {"accuracy_source": default_source}
    except OSError, pl.exceptions.PolarsError:
        return {"accuracy_source": f"{default_source}, since {ACCURACY_FILE} cannot be read"}
    source = "a run of whynext evaluate"
    if is_outdated:
        source += " on an earlier version of the model"
    return {"accuracy": table.fill_nan(None), "accuracy_source": source}


@router.get("/healthz", response_model=response_models.Health)
async def health(request: Request) -> Response:
    """200 whenever recommendations are served. `degraded` comes with its `problems`. It needs no token."""
    model_loader = get_service(request).model_loader
    problems = model_loader.list_problems()
    return build_json_response(
        status="degraded" if problems else "ok", version=model_loader.current.number, problems=problems
    )


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(get_service(request).metrics.render(), media_type=CONTENT_TYPE_LATEST)
