import os
import shutil
import socket
import threading
import time
from dataclasses import replace

import pytest
import uvicorn
from fastapi.testclient import TestClient

import whynext
from whynext.data.vocabulary import Vocabulary
from whynext.graph.store import Graph
from whynext.server.app import create_app
from whynext.server.auth import TOKEN_VARIABLE, AccessPolicy
from whynext.server.run import build_uvicorn_config
from whynext.server.service import Service

NEW_NAMES = {"Espresso tamper": "<img src=x onerror=alert(1)>", "Latte glasses": "라떼 유리잔"}


@pytest.fixture(autouse=True)
def fake_models_and_no_token(chat, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture
def model_directory(fitted, tmp_path):
    """Saves the model of a name. Two of the shop's products have awkward names."""

    def save(name):
        model = fitted(name)
        if name == "sessions":
            graph, items = model.graph, model.graph.vocabularies["item"]
            types = graph.vocabularies | {"item": Vocabulary(items.ids, items.names.replace(NEW_NAMES))}
            model = whynext.Recommender.from_artifact(
                replace(model.artifact, graph=Graph(types, graph.edges, graph.aliases))
            )
        model.save(tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def tokens(tmp_path):
    """A token for everything, and one for Alder Dairy."""
    given = {"*": "everything-0123456789", "Alder Dairy": "own-0123456789abcdef"}
    (tmp_path / "tokens").write_text("# A comment\n\n" + "".join(f"{token} {who}\n" for who, token in given.items()))
    return given


@pytest.fixture
def app(model_directory, tmp_path, request):
    """Makes the application of a model. Its token is generated, unless the test uses `tokens`."""

    def make(name):
        access = AccessPolicy.from_address(
            "127.0.0.1", (), tmp_path / "tokens" if "tokens" in request.fixturenames else None
        )
        service = Service(model_directory(name), access)
        request.addfinalizer(service.close)
        return create_app(service)

    return make


@pytest.fixture
def client(app):
    """Creates a client of a model. It sends `token`, or else the generated one, unless it is `anonymous`."""

    def create_client(name, token=None, *, anonymous=False):
        application = app(name)
        token = token or application.state.service.access.generated_token
        headers = {} if anonymous else {"Authorization": f"Bearer {token}"}
        return TestClient(application, "http://localhost", headers=headers)

    return create_client


@pytest.fixture
def start_server(app):
    """Serves an application on loopback with the command's configuration, and returns the port."""
    servers = []

    def start(application, send_buffer_size=None):
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        if send_buffer_size:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer_size)
        server = uvicorn.Server(build_uvicorn_config(application))
        thread = threading.Thread(target=server.run, args=[[listener]])
        servers.append((server, thread))
        application.state.server = server
        thread.start()
        return listener.getsockname()[1]

    yield start
    for server, thread in servers:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def find_program():
    """Returns a program's path. A missing program skips the test, or fails it if CI is set."""

    def find(name):
        path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
        if path is None and not os.environ.get("CI"):
            pytest.skip(f"{name} is not installed")
        assert path, f"{name} is not installed"
        return path

    return find


@pytest.fixture
def wait_until():
    def wait(condition, timeout=30):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"The condition is still false after {timeout} seconds."
            time.sleep(0.01)

    return wait
