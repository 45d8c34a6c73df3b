"""What each kind of caller may request. Routes, body fields and node types are denied unless they are listed here.

There are three kinds of caller. A full token allows everything. A supplier's token allows that supplier's own list. An
anonymous caller, where `AccessPolicy.allows_anonymous` holds, gets only what names no firm, user or session.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from fastapi import HTTPException

from whynext.graph.store import Graph
from whynext.inference.graph_search import GraphBrowser
from whynext.inference.id_lookup import to_id
from whynext.server.auth import Grant
from whynext.server.request_models import Body, Query

type Route = tuple[str, str]
"""An HTTP method and a path."""

STATIC_PREFIX = "/static/"
PUBLIC_ROUTES = frozenset(
    {("GET", "/"), ("GET", "/healthz"), ("GET", "/openapi.json"), ("HEAD", "/openapi.json")},
)
"""These and the page's files contain no data, so they never need a token."""

_LIST_ROUTES = frozenset(
    {
        ("POST", "/v1/recommend"),
        ("POST", "/v1/recommend/batch"),
        ("POST", "/v1/recommend/spreadsheet"),
        ("POST", "/v1/explain"),
        ("GET", "/v1/filters"),
    }
)
SUPPLIER_ROUTES = _LIST_ROUTES | {("GET", "/v1/about")}
_STATUS_ROUTES = frozenset({("GET", "/v1/about"), ("GET", "/metrics")})
_ITEM_ROUTES = _LIST_ROUTES | {
    ("POST", "/v1/intentions/session"),
    ("POST", "/v1/intentions/products"),
    ("GET", "/v1/search"),
    ("GET", "/v1/nodes"),
    ("GET", "/v1/neighbours"),
}
_ITEM_FIELDS = frozenset({"items", "text", "target", "queries", "k", "reasons", "picture", "where", "only", "exclude"})
_ITEM_NODE_TYPES = {
    "sessions": frozenset({"item", "brand", "category", "intention", "concept"}),
    "graph": frozenset({"item", "entity"}),
}


@dataclass(frozen=True)
class Caller:
    """Who sent a request.

    Attributes:
        grant: What its token allows, or None if it sent no token.
        open_node_types: The node types that the served model may show without a token.
    """

    grant: Grant | None
    open_node_types: frozenset[str]

    @property
    def is_anonymous(self) -> bool:
        return self.grant is None

    @property
    def supplier(self) -> str | None:
        """The one supplier that the caller is limited to."""
        return None if self.grant is None else self.grant.supplier

    @property
    def visible_node_types(self) -> frozenset[str] | None:
        """The node types that search and neighbours may return, or None for all."""
        return self.open_node_types if self.is_anonymous else None


def is_public_route(route: Route) -> bool:
    method, path = route
    return route in PUBLIC_ROUTES or (method in ("GET", "HEAD") and path.startswith(STATIC_PREFIX))


def get_anonymous_routes(open_node_types: frozenset[str]) -> frozenset[Route]:
    """Return the routes, other than the public ones, that an anonymous caller may reach."""
    return _STATUS_ROUTES | _ITEM_ROUTES if open_node_types else _STATUS_ROUTES


def find_open_node_types(job: str, graph: Graph) -> frozenset[str]:
    """Return the node types that name no firm, user or session. It is empty if the model's lists can name one."""
    if job == "graph" and _has_users_among_other_nodes(graph):
        return frozenset()
    return _ITEM_NODE_TYPES.get(job, frozenset()).intersection(graph.vocabularies)


def _has_users_among_other_nodes(graph: Graph) -> bool:
    """Return whether users also occur as items or in the triples, as they do in a social graph."""
    user_ids = graph.vocabularies["user"].ids.implode()
    item_ids = graph.vocabularies["item"].ids
    # Users and items are often numbered independently, so an equal number does not make an item a user.
    textual_item_ids = item_ids.filter(~item_ids.str.contains(r"^\d+$"))
    return bool(textual_item_ids.is_in(user_ids).any() or graph.vocabularies["entity"].ids.is_in(user_ids).any())


def build_token_error(subject: str) -> HTTPException:
    """Return the 401 error which says that `subject` needs a token."""
    detail = (
        f"{subject} needs a valid token, in the header Authorization: Bearer TOKEN. "
        "If none is configured, the token is in the URL that the server printed at startup."
    )
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def authorize_fields(caller: Caller, body: Body) -> None:
    """Reject an anonymous request that sets any field but the item-only ones.

    This runs before any id is looked up, so the response does not show whether the id exists.
    """
    if not caller.is_anonymous:
        return
    for name in sorted(body.model_fields_set - _ITEM_FIELDS):
        if getattr(body, name) is not None:
            json_name = type(body).model_fields[name].alias or name
            raise build_token_error(f"A request with the field `{json_name}`")


def authorize_node_type(caller: Caller, node_type: str) -> None:
    """Reject an anonymous request for a node type that is not open."""
    if caller.is_anonymous and node_type not in caller.open_node_types:
        raise build_token_error(f"A node type other than {', '.join(sorted(caller.open_node_types))}")


def authorize_query(caller: Caller, query: Query) -> Query:
    """Return the query to run for this caller. The error is the same whether or not another supplier exists."""
    authorize_fields(caller, query)
    if caller.supplier is None:
        return query
    if query.get_new_query_fields():
        raise HTTPException(403, "Your token is limited to one supplier, so it cannot ask as a new one.")
    if query.key is not None and to_id(query.key) != caller.supplier:
        raise HTTPException(403, "Your token is limited to one supplier. Give its id in `for`, or leave `for` out.")
    return Query.model_construct(key=caller.supplier)


def authorize_filters(caller: Caller, browser: GraphBrowser, conditions: Iterable[str] | None) -> None:
    """Reject a supplier's `where` conditions that would reveal another supplier's customers."""
    if caller.supplier is not None and not all(map(browser.is_public_condition, conditions or ())):
        raise HTTPException(
            403,
            "Your token can filter only on the columns that /v1/filters lists, and on values that buyers there have. "
            "Check the spelling.",
        )
