"""What a session is for, and the products for an intention."""

import polars as pl
from fastapi import APIRouter, HTTPException, Request, Response

from whynext.server import response_models
from whynext.server.authorization import authorize_fields
from whynext.server.model_loader import NO_EMBEDDER_MESSAGE, LoadedModel
from whynext.server.request_models import Session, Wish
from whynext.server.response_models import build_json_response
from whynext.server.service import get_caller, run_on_worker

router = APIRouter(prefix="/v1/intentions", tags=["Intentions"])


@router.post("/session", response_model=response_models.Intentions)
async def session_intentions(body: Session, request: Request) -> Response:
    """A session's likely intentions, and those that come before, after or with each."""
    authorize_fields(get_caller(request), body)

    def find_intentions(version: LoadedModel) -> dict[str, pl.DataFrame]:
        intentions = version.model.intentions.session(body.key, items=body.items)
        related_tables = [version.model.intentions.related(name) for name in intentions["intention"]]
        return {"intentions": intentions, "related": pl.concat(related_tables or [pl.DataFrame()])}

    fields, notes = await run_on_worker(request, find_intentions)
    return build_json_response(**fields, notes=notes)


@router.post("/products", response_model=response_models.Products)
async def intention_products(body: Wish, request: Request) -> Response:
    """The products for an intention in the caller's own words. It uses the fit's embedding model."""
    authorize_fields(get_caller(request), body)

    def find_products(version: LoadedModel) -> pl.DataFrame:
        if version.lacks_embedder:
            raise HTTPException(503, f"{NO_EMBEDDER_MESSAGE} The server's log has the cause. Every other route works.")
        return version.model.intentions.products(body.text, body.k)

    products, notes = await run_on_worker(request, find_products)
    return build_json_response(products=products, notes=notes)
