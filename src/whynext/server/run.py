"""Runs the HTTP server until SIGINT or SIGTERM, and then lets the active requests finish."""

import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from whynext.errors import InputError
from whynext.server import limits
from whynext.server.app import create_app
from whynext.server.auth import AccessPolicy
from whynext.server.connections import create_protocol_class
from whynext.server.service import Service


def serve(directories: Sequence[Path], host: str, port: int, access: AccessPolicy) -> None:
    """Serve the model `directories` on consecutive ports from `port`. With port 0, the system chooses free ones."""
    with ExitStack() as stack:
        apps: dict[int, ASGIApp] = {}
        ports = [port + index if port else 0 for index in range(len(directories))]
        sockets = [stack.enter_context(_bind_socket(host, each)) for each in ports]
        for directory, listener in zip(directories, sockets, strict=True):
            service = stack.enter_context(closing(Service(directory, access)))
            service.model_loader.start_polling()
            apps[listener.getsockname()[1]] = create_app(service)

        async def dispatch_by_port(scope: Scope, receive: Receive, send: Send) -> None:
            await apps[scope["server"][1]](scope, receive, send)

        # A browser sends no fragment, so the token reaches no proxy's log. A configured token is never printed.
        fragment = f"#token={access.generated_token}" if access.generated_token else ""
        server = uvicorn.Server(build_uvicorn_config(dispatch_by_port))
        with _stop_on_signals(server):
            for directory, listener in zip(directories, sockets, strict=True):
                print(f"Serving {directory} at {_format_url(host, listener.getsockname()[1])}{fragment}", flush=True)
            server.run(sockets)


def build_uvicorn_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=create_protocol_class(),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=limits.SHUTDOWN_TIMEOUT_SECONDS,
    )


def _format_url(host: str, port: int) -> str:
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    elif ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/"


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. It is bound before the model is loaded, so that a port in use is reported at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port or --host.") from None


@contextmanager
def _stop_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """uvicorn raises the signal again once it has stopped, which would turn a clean stop into a failure."""
    previous_handlers = {
        number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
