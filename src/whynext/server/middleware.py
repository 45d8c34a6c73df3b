"""Checks each request's host name, token and size, and adds the security headers to each response."""

import time

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from whynext.server import limits
from whynext.server.auth import parse_host_name
from whynext.server.authorization import (
    STATIC_PREFIX,
    SUPPLIER_ROUTES,
    Caller,
    Route,
    build_token_error,
    get_anonymous_routes,
    is_public_route,
)
from whynext.server.errors import BODY_TOO_LARGE_MESSAGE, build_error_response
from whynext.server.service import Service

_ORPHANED_TOKEN_MESSAGE = "The supplier of your token is no longer in the model. Contact whoever gave you the token."
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class SecurityMiddleware:
    """Plain ASGI, which costs far less for each request than Starlette's middleware class."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        start_time = time.perf_counter()
        status = 500
        cache_control = b"no-cache" if scope["path"].startswith(STATIC_PREFIX) else b"no-store"

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS, (b"cache-control", cache_control)]
            await send(message)

        try:
            return await self._select_handler(scope)(scope, receive, send_with_headers)
        finally:
            # Only a route's own path is a label, so that callers cannot grow the metrics or write in them.
            route = getattr(scope.get("route"), "path", "other")
            self._service.metrics.record_request(route, status, time.perf_counter() - start_time)

    def _select_handler(self, scope: Scope) -> ASGIApp:
        """Return the application, with the caller stored in the request's state, or else an error response."""
        headers = Headers(scope=scope)
        try:
            self._check_host(scope, headers)
            caller = self._authorize_route((scope["method"], scope["path"]), headers.get("authorization"))
        except HTTPException as error:
            return build_error_response(error.status_code, error.detail, error.headers)
        content_length = headers.get("content-length", "")
        if content_length.isdecimal() and float(content_length) > limits.MAX_BODY_BYTES:
            return build_error_response(413, BODY_TOO_LARGE_MESSAGE)
        scope["state"] = {"caller": caller}
        return self._app

    def _check_host(self, scope: Scope, headers: Headers) -> None:
        name = parse_host_name(headers.get("host", ""))
        local_address = (scope.get("server") or [None])[0]
        if name not in self._service.access.hosts and name != local_address:
            raise HTTPException(421, "This server does not answer to that host name. Add it with --allow-host NAME.")

    def _authorize_route(self, route: Route, authorization: str | None) -> Caller:
        access = self._service.access
        version = self._service.model_loader.current
        if is_public_route(route):
            return Caller(None, version.open_node_types)
        # Another scheme, such as Basic, is addressed to a proxy and does not claim to be a token.
        if authorization is None or not authorization.lower().startswith("bearer"):
            if access.allows_anonymous and route in get_anonymous_routes(version.open_node_types):
                return Caller(None, version.open_node_types)
            raise build_token_error("This request")
        grant = access.find_grant(authorization)
        if grant is None:
            raise build_token_error("This request")
        if grant in version.orphaned_grants:
            raise HTTPException(403, _ORPHANED_TOKEN_MESSAGE)
        if grant.supplier is not None and route not in SUPPLIER_ROUTES:
            raise HTTPException(403, "This covers every supplier, and your token is limited to one.")
        return Caller(grant, version.open_node_types)
