"""Converts exceptions to error responses. Each has a status, and a body {"detail": message}."""

import json
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from whynext.errors import InputError
from whynext.server import limits

BODY_TOO_LARGE_MESSAGE = (
    f"A request's body holds {limits.MAX_BODY_BYTES:,} bytes at most. Send fewer queries or shorter lists."
)
_GENERIC_MESSAGE = "This cannot be answered. Check the buyer's id and the filters, or ask whoever gave you the token."
_MAX_REPORTED_ERROR_COUNT = 3
_MAX_FIELD_PATH_LENGTH = 100
_UNION_MEMBER_LABELS = ("constrained-str", "int")


def build_error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII escapes, since the detail may quote text that is not valid Unicode.
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


def get_client_message(error: InputError, request: Request) -> str:
    """Return the message for this caller. A supplier gets a generic one, since errors can suggest any id."""
    return str(error) if request.state.caller.supplier is None else _GENERIC_MESSAGE


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(InputError)
    async def handle_input_error(request: Request, error: InputError) -> Response:
        return build_error_response(422, get_client_message(error, request))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        messages = dict.fromkeys(map(_format_validation_error, error.errors()[:_MAX_REPORTED_ERROR_COUNT]))
        return build_error_response(422, " ".join(messages))

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        return build_error_response(
            error.status_code, BODY_TOO_LARGE_MESSAGE if error.status_code == 413 else error.detail, error.headers
        )

    @app.exception_handler(Exception)
    async def handle_unexpected_error(_request: Request, _error: Exception) -> Response:
        return build_error_response(500, "The server failed on this request. Its log has the cause.")


def _format_validation_error(error: Mapping) -> str:
    if error["type"] == "json_invalid" or (tuple(error["loc"]) == ("body",) and error["type"] != "value_error"):
        return "The body must be a JSON object, sent with Content-Type: application/json."
    field_path = ".".join(str(part) for part in error["loc"][1:] if part not in _UNION_MEMBER_LABELS)
    message = error["msg"].removeprefix("Value error, ")
    return f"{field_path[:_MAX_FIELD_PATH_LENGTH]}: {message}." if field_path else f"{message}."
