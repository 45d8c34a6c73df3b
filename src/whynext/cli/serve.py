"""The `serve` command, which starts the HTTP service and its web page."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from whynext.cli.options import ModelDirectory
from whynext.errors import InputError

LOOPBACK_HOST = "127.0.0.1"
DEFAULT_PORT = 8000

Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="The port to listen on. 0 takes any free one.")]


def serve_model(
    model_directory: ModelDirectory,
    host: Annotated[
        str, Option(metavar="H", help="The address to listen on. On any but loopback, every query needs a token.")
    ] = LOOPBACK_HOST,
    port: Port = DEFAULT_PORT,
    tokens: Annotated[
        Path | None, Option(metavar="FILE", help="Lines of a token, a space, and a supplier's id or * for all.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A further host name to answer to. Repeatable.")
    ] = None,
) -> None:
    """Serve recommendations over HTTP, with a web page.

    Whatever names a firm, a user or a session needs a token. WHYNEXT_TOKEN sets one for everything. With none
    configured, one is generated and printed in the page's URL.
    """
    # One request's arrays are too small to parallelize, and idle threads would busy-wait on the event loop's core.
    for variable in ("OMP_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ.setdefault(variable, "1")
    if "://" in model_directory:
        raise InputError("The server watches a folder on a disk. Copy the model there, or mount its storage.")
    from whynext.server import run
    from whynext.server.auth import AccessPolicy

    access_policy = AccessPolicy.from_address(host, allow_host or (), tokens)
    run.serve([Path(model_directory)], host, port, access_policy)
