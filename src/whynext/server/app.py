"""The ASGI application of one model directory."""

import mimetypes
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from whynext.server import limits
from whynext.server.authorization import STATIC_PREFIX, get_anonymous_routes, is_public_route
from whynext.server.errors import register_error_handlers
from whynext.server.middleware import SecurityMiddleware
from whynext.server.response_models import Problem
from whynext.server.routes import graph, intentions, model, recommend
from whynext.server.service import Service

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is at fault, or its token does not allow it."},
    503: {"model": Problem, "description": "The server is busy, or lacks the embedding model for this route."},
}


def create_app(service: Service) -> FastAPI:
    """Return the application that serves the routes and the web page of `service`."""
    app = FastAPI(
        title="whynext",
        summary="Recommendations with their reasons.",
        version=version("whynext"),
        # FastAPI's own documentation pages load scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        max_body_size=limits.MAX_BODY_BYTES,
        responses=_ERROR_RESPONSES,
    )
    app.state.service = service
    register_error_handlers(app)
    for route_module in (recommend, intentions, graph, model):
        app.include_router(route_module.router)

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    # Windows may know scripts as plain text, which browsers refuse to run as modules.
    mimetypes.add_type("text/javascript", ".js")
    app.mount(STATIC_PREFIX.rstrip("/"), StaticFiles(directory=_STATIC_DIRECTORY))
    _add_security_requirements(app.openapi(), service)
    # Outside FastAPI's own layers, so that their responses get the security headers too.
    app.middleware_stack = SecurityMiddleware(app.build_middleware_stack(), service)
    return app


def _add_security_requirements(specification: dict[str, Any], service: Service) -> None:
    """Add each operation's security requirement to the OpenAPI specification. An empty one makes the token optional."""
    specification["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    anonymous_routes = get_anonymous_routes(service.model_loader.current.open_node_types)
    for path, operations in specification["paths"].items():
        for method, operation in operations.items():
            route = (method.upper(), path)
            if is_public_route(route):
                operation["security"] = []
            elif service.access.allows_anonymous and route in anonymous_routes:
                operation["security"] = [{"token": []}, {}]
            else:
                operation["security"] = [{"token": []}]
