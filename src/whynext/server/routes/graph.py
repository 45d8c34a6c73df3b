"""Search, neighbours, and firms like a buyer. All of these span every supplier."""

from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Query, Request, Response

from whynext.inference.graph_search import Direction
from whynext.server import limits, response_models
from whynext.server.authorization import Caller, authorize_node_type
from whynext.server.model_loader import LoadedModel
from whynext.server.request_models import Count, Text
from whynext.server.response_models import build_json_response
from whynext.server.service import get_caller, run_on_worker

router = APIRouter(prefix="/v1", tags=["Graph"])
_NodeType = Annotated[Text, Query(alias="type", description="A type of node, such as item, supplier or buyer.")]
_NodeId = Annotated[Text, Query(alias="id")]


@router.get("/search", response_model=response_models.Nodes)
async def search(
    request: Request,
    q: Annotated[str, Query(max_length=limits.MAX_SEARCH_LENGTH)] = "",
    node_type: Annotated[Text | None, Query(alias="type")] = None,
    k: Count = 10,
) -> Response:
    """Nodes by name or id. With no text, the best connected."""
    caller = get_caller(request)
    if node_type is not None:
        authorize_node_type(caller, node_type)

    def search_nodes(version: LoadedModel) -> pl.DataFrame:
        return version.browser.search(
            q, node_type, k, node_types=caller.visible_node_types if node_type is None else None
        )

    matches, notes = await run_on_worker(request, search_nodes)
    if node_type is None:
        notes += _describe_visible_types(caller)
    return build_json_response(nodes=matches, notes=notes)


@router.get("/nodes", response_model=response_models.Nodes)
async def nodes(
    request: Request,
    node_type: _NodeType,
    ids: Annotated[list[Text], Query(alias="id", max_length=limits.MAX_SESSION_ITEM_COUNT)],
) -> Response:
    """The names of some ids. Unknown ones are left out."""
    authorize_node_type(get_caller(request), node_type)
    matches, notes = await run_on_worker(request, lambda version: version.browser.get_nodes(node_type, ids))
    return build_json_response(nodes=matches, notes=notes)


@router.get("/neighbours", response_model=response_models.Neighbours)
async def neighbours(
    request: Request,
    node_type: _NodeType,
    key: _NodeId,
    k: Count = 10,
    relation: Text | None = None,
    direction: Direction | None = None,
) -> Response:
    """A node's `k` strongest neighbours by each relation and direction."""
    caller = get_caller(request)
    authorize_node_type(caller, node_type)

    def find_neighbors(version: LoadedModel) -> dict[str, Any]:
        neighbors = version.browser.list_neighbors(
            node_type, key, k, relation=relation, direction=direction, node_types=caller.visible_node_types
        )
        return {"node": version.browser.get_nodes(node_type, [key]).row(0, named=True), "neighbours": neighbors}

    fields, notes = await run_on_worker(request, find_neighbors)
    return build_json_response(**fields, notes=notes + _describe_visible_types(caller))


@router.get("/buyers/similar", response_model=response_models.Firms)
async def similar_buyers(request: Request, key: _NodeId, k: Count = 10) -> Response:
    """The buyers most like this one."""
    firms, notes = await run_on_worker(request, lambda version: version.model.trade.similar(key, k))
    return build_json_response(firms=firms.rename({"buyer": "id"}), notes=notes)


@router.get("/buyers/suppliers", response_model=response_models.Firms)
async def best_suppliers(request: Request, key: _NodeId, k: Count = 10) -> Response:
    """The best suppliers that this buyer does not have yet."""
    firms, notes = await run_on_worker(request, lambda version: version.model.trade.suppliers(key, k))
    return build_json_response(firms=firms.rename({"supplier": "id"}), notes=notes)


def _describe_visible_types(caller: Caller) -> list[str]:
    """Return a note for a caller who does not see every node type."""
    if not caller.is_anonymous:
        return []
    return [f"Without a token, only these node types are shown: {', '.join(sorted(caller.open_node_types))}."]
