"""Stalled connections, fair scheduling and disconnected clients."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack

import httpx2
import pytest

from whynext.server import connections, limits
from whynext.server.batcher import Worker

LARGE_FILE_REQUEST = b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n"
POST_HEADERS = b"POST /v1/recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
STALLED_REQUESTS = {
    "idle": b"",
    "headers": POST_HEADERS,
    "body": POST_HEADERS + b"Content-Length: 100\r\n\r\n{",
    "second request": b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea",
    "reader": (LARGE_FILE_REQUEST + b"\r\n") * 3,
    "reader after close": LARGE_FILE_REQUEST + b"Connection: close\r\n\r\n",
}
SMALL_BUFFER_BYTES = 1024


@pytest.fixture
def open_connection():
    with ExitStack() as stack:

        def connect(port, data):
            connection = stack.enter_context(socket.socket())
            connection.settimeout(30)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_BUFFER_BYTES)
            connection.connect(("127.0.0.1", port))
            connection.sendall(data)
            return connection

        yield connect


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(connections, "CHECK_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(limits, "REQUEST_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(limits, "WRITE_TIMEOUT_SECONDS", 0.5)


def build_post(application, path, body):
    content = json.dumps(body)
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Authorization: Bearer {application.state.service.access.generated_token}\r\n"
        f"Content-Length: {len(content)}\r\n\r\n{content}"
    ).encode()


def test_every_kind_of_stalled_connection_times_out(app, start_server, open_connection, wait_until, short_timeouts):
    application = app("ids only")
    port = start_server(application, SMALL_BUFFER_BYTES)
    open_protocols = application.state.server.server_state.connections
    for data in STALLED_REQUESTS.values():
        open_connection(port, data)
    wait_until(lambda: open_protocols)
    transports = [protocol.transport for protocol in list(open_protocols)]
    wait_until(lambda: not open_protocols and not any(transport.get_write_buffer_size() for transport in transports))
    wait_until(lambda: not application.state.server.server_state.tasks)


def test_trickled_headers_do_not_extend_the_timeout(app, start_server, open_connection, wait_until, short_timeouts):
    connection = open_connection(start_server(app("ids only")), POST_HEADERS + b"X-Padding: ")

    def send_byte_fails():
        try:
            connection.sendall(b"x")
        except ConnectionError:
            return True
        return False

    wait_until(send_byte_fails)


def test_stalled_connections_are_evicted_for_a_new_request(app, start_server, open_connection, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTION_COUNT", 5)
    application = app("ids only")
    port = start_server(application, SMALL_BUFFER_BYTES)
    for data in STALLED_REQUESTS.values():
        for _ in range(limits.MAX_CONNECTION_COUNT + 1):
            open_connection(port, data)
        url = f"http://127.0.0.1:{port}/v1/recommend"
        assert httpx2.post(url, json={"items": ["P049"]}, trust_env=False, timeout=30).is_success
        assert len(application.state.server.server_state.connections) <= limits.MAX_CONNECTION_COUNT


@pytest.fixture
def blocked_server(app, start_server, monkeypatch):
    """Returns an application, its port, the queries that it has started, and an event that lets them finish."""
    application = app("prospects")
    model = application.state.service.model_loader.current.model.engine
    resolve_query = model.resolve_query
    started_queries = []
    release = threading.Event()

    def record_query(key, **description):
        started_queries.append(key or description["sells"])
        release.wait(30)
        return resolve_query(key, **description)

    monkeypatch.setattr(model, "resolve_query", record_query)
    yield application, start_server(application), started_queries, release
    release.set()


def test_single_query_runs_after_one_turn_of_a_batch(blocked_server, open_connection, wait_until):
    application, port, started_queries, release = blocked_server
    batch = {"queries": [{"sells": "butter"}] * 10}
    batch_connection = open_connection(port, build_post(application, "/v1/recommend/batch", batch))
    wait_until(lambda: started_queries)
    open_connection(port, build_post(application, "/v1/recommend", {"for": "Alder Dairy"}))
    wait_until(lambda: application.state.service.worker.waiting == 11)
    release.set()
    assert batch_connection.recv(12) == b"HTTP/1.1 200"
    assert started_queries == ["butter", "Alder Dairy", *["butter"] * 9]


def test_work_of_disconnected_clients_is_dropped(blocked_server, open_connection, wait_until):
    application, port, started_queries, release = blocked_server
    worker = application.state.service.worker
    batch = {"queries": [{"sells": "butter"}] * 10}
    abandoned = [open_connection(port, build_post(application, "/v1/recommend/batch", batch))]
    wait_until(lambda: started_queries)
    for path, body in [("/v1/recommend", {}), ("/v1/explain", {"target": "Elm Hotel"})]:
        abandoned.append(open_connection(port, build_post(application, path, body | {"for": "Elm Linen"})))
    wait_until(lambda: worker.waiting == 12)
    for connection in abandoned:
        connection.close()
    wait_until(lambda: worker.waiting == 0)
    release.set()
    connection = open_connection(port, build_post(application, "/v1/recommend", {"for": "Alder Dairy"}))
    assert connection.recv(12) == b"HTTP/1.1 200"
    assert started_queries == ["butter", "Alder Dairy"]


def test_request_that_waits_for_the_model_is_not_timed_out(short_timeouts, blocked_server, open_connection):
    application, port, _, release = blocked_server
    waiting = open_connection(port, build_post(application, "/v1/recommend", {"for": "Alder Dairy"}))
    later_idle = open_connection(port, b"")
    assert later_idle.recv(1) == b""
    release.set()
    assert waiting.recv(12) == b"HTTP/1.1 200"


def test_batches_that_fill_the_queue_do_not_reject_a_single_query():
    worker = Worker()

    async def run_both():
        batch = worker.run_job([1, 2, 3], lambda inputs: [-inputs[0]], weight=limits.MAX_QUEUE_SIZE)
        return await asyncio.gather(batch, worker.run_function(lambda: "single"))

    assert asyncio.run(run_both()) == [[-1, -2, -3], "single"]
    worker.close()
