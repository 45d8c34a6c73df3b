"""What a caller without a token gets, directly and through nginx."""

import io
import re
import socket
import subprocess
import sys

import httpx2
import polars as pl
import pytest
from fastapi import HTTPException
from fastapi.testclient import TestClient

from whynext.data.vocabulary import Vocabulary
from whynext.graph.store import Graph
from whynext.server.authorization import Caller, authorize_fields, find_open_node_types, get_anonymous_routes
from whynext.server.request_models import Recommend

BASKET = {"items": ["P049", "P050"]}
NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    server {{
        listen 127.0.0.1:{proxy_port};
        location / {{ proxy_pass http://127.0.0.1:{upstream_port}; }}
    }}
}}
"""


def read_text(response):
    """Return a response's headers and body, with a spreadsheet as CSV."""
    is_spreadsheet = response.content.startswith(b"PK")
    body = pl.read_excel(io.BytesIO(response.content)).write_csv() if is_spreadsheet else response.text
    return f"{response.headers}\n{body}"


def list_routes(caller):
    paths = caller.get("/openapi.json").json()["paths"]
    return {(method.upper(), path) for path, operations in paths.items() for method in operations}


def get_private_ids(model):
    ids = set(model.graph.vocabularies[model.query_type].ids)
    events = model.artifact.load_training_tables().get("events")
    if events is not None and "user" in events.columns:
        ids |= set(events["user"].drop_nulls())
    return ids


def build_item_requests(model):
    """Yield the method, path and arguments of item-only requests, valid and invalid, for every open route."""
    item_ids = model.graph.vocabularies["item"].ids.to_list()
    # Close enough to a private id that a search or a suggestion over all nodes would return it.
    near_miss = model.graph.vocabularies[model.query_type].ids[-1][:-1] + "_"
    baskets = [{"items": item_ids[index : index + 2]} for index in range(0, len(item_ids), 6)]
    yield "POST", "/v1/recommend/batch", {"json": {"queries": baskets, "k": len(item_ids)}}
    for basket in [baskets[0], {"items": [near_miss]}, {"items": [item_ids[0], near_miss]}]:
        yield "POST", "/v1/recommend", {"json": basket | {"exclude": [near_miss]}}
        yield "POST", "/v1/recommend/spreadsheet", {"json": basket}
        yield "POST", "/v1/intentions/session", {"json": basket}
    for target in [*item_ids[::6], near_miss]:
        yield "POST", "/v1/explain", {"json": baskets[0] | {"target": target, "picture": True}}
    yield "POST", "/v1/intentions/products", {"json": {"text": near_miss}}
    for text in ("", near_miss, near_miss[:-1]):
        yield "GET", "/v1/search", {"params": {"q": text, "k": 500}}
    for node_type, nodes in model.graph.vocabularies.items():
        for node_id in [*nodes.ids.head(3), near_miss]:
            for path in ("/v1/nodes", "/v1/neighbours"):
                yield "GET", path, {"params": {"type": node_type, "id": node_id, "k": 500}}
    for path in ("/v1/filters", "/v1/about", "/metrics"):
        yield "GET", path, {}


@pytest.mark.parametrize("name", ["sessions", "ids only", "graph"])
def test_no_open_route_returns_a_user_or_session_id(client, fitted, name):
    caller = client(name, anonymous=True)
    private_ids = get_private_ids(fitted(name))
    tested_routes = set()
    successful_routes = set()
    for method, path, arguments in build_item_requests(fitted(name)):
        response = caller.request(method, path, **arguments)
        assert response.status_code in (200, 401, 422)
        words = set(re.findall(r"[\w@.:-]*\w", read_text(response)))
        assert not words & private_ids, (path, arguments)
        tested_routes.add((method, path))
        if response.is_success:
            successful_routes.add((method, path))
    assert tested_routes == get_anonymous_routes(frozenset({"item"}))
    assert all(name != "sessions" and "intentions" in path for _, path in tested_routes - successful_routes)


def test_request_that_names_a_session_gets_the_same_401_whether_or_not_it_exists(client):
    caller = client("sessions", anonymous=True)

    def send_requests(session_id):
        query = {"for": session_id}
        responses = [
            caller.post("/v1/recommend", json=query),
            caller.post("/v1/recommend", json=query | BASKET),
            caller.post("/v1/recommend/spreadsheet", json=query),
            caller.post("/v1/recommend/batch", json={"queries": [BASKET, query]}),
            caller.post("/v1/explain", json=query | {"target": "P001"}),
            caller.post("/v1/intentions/session", json=query),
            caller.get("/v1/search", params={"type": "session", "q": session_id}),
            caller.get("/v1/nodes", params={"type": "session", "id": session_id}),
            caller.get("/v1/neighbours", params={"type": "session", "id": session_id}),
            caller.get("/v1/buyers/similar", params={"id": session_id}),
            caller.get("/v1/model"),
        ]
        assert {response.status_code for response in responses} == {401}
        return [response.text for response in responses]

    assert send_requests("S0001") == send_requests("nobody")


def test_prospects_model_opens_only_status_routes(client, fitted):
    caller = client("prospects", anonymous=True)
    graph = fitted("prospects").graph
    companies = [*graph.vocabularies["supplier"].ids, *graph.vocabularies["buyer"].ids]
    open_paths = set()
    for method, path in list_routes(caller):
        response = caller.request(method, path, params={"type": "buyer", "id": "Elm Hotel"}, json={"sells": "butter"})
        assert not [company for company in companies if company in response.text]
        if response.status_code != 401:
            open_paths.add(path)
    assert open_paths == {"/healthz", "/metrics", "/v1/about"}


def test_future_routes_methods_and_fields_need_a_token(client):
    caller = client("sessions", anonymous=True)
    routes = [("GET", "/v1/future"), ("DELETE", "/v1/nodes"), ("POST", "/healthz"), ("PUT", "/static/main.js")]
    for method, path in routes:
        caller.app.add_api_route(path, lambda: "S0001", methods=[method])
        assert caller.request(method, path).status_code == 401

    class FutureRecommend(Recommend):
        user: str | None = None

    with pytest.raises(HTTPException, match=r"401.*`user`"):
        authorize_fields(Caller(None, frozenset({"item"})), FutureRecommend(user="ann", **BASKET))


def test_item_query_is_rejected_with_a_wrong_token_but_not_with_a_proxys_basic_credentials(client):
    caller = client("sessions", anonymous=True)
    assert caller.post("/v1/recommend", json=BASKET, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert caller.post("/v1/recommend", json=BASKET, auth=("ann", "password")).is_success


def test_configured_token_closes_item_queries_too(app, monkeypatch):
    monkeypatch.setenv("WHYNEXT_TOKEN", "0123456789abcdef")
    assert TestClient(app("sessions"), "http://localhost").post("/v1/recommend", json=BASKET).status_code == 401


@pytest.mark.parametrize(
    ("item_id", "entity_id", "is_open"), [("1", "drama", True), ("ann", "drama", False), ("film", "ann", False)]
)
def test_graph_model_is_closed_if_users_are_also_items_or_entities(item_id, entity_id, is_open):
    ids = {"user": ["1", "ann"], "item": [item_id], "entity": [entity_id]}
    graph = Graph({node_type: Vocabulary.from_columns(pl.Series(values)) for node_type, values in ids.items()})
    assert bool(find_open_node_types("graph", graph)) == is_open


@pytest.fixture
def start_process():
    processes = []

    def start(command, **options):
        processes.append(subprocess.Popen(command, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.communicate(timeout=30)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_nginx_proxy_exposes_items_but_no_sessions(
    find_program, start_process, wait_until, model_directory, fitted, tmp_path
):
    nginx = find_program("nginx")
    command = [sys.executable, "-m", "whynext", "serve", model_directory("ids only"), "--port", "0"]
    server = start_process(command, stdout=subprocess.PIPE, text=True)
    printed_url = httpx2.URL(server.stdout.readline().split()[-1])
    token = printed_url.fragment.removeprefix("token=")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy_port = listener.getsockname()[1]
    (tmp_path / "nginx.conf").write_text(NGINX_CONFIG.format(proxy_port=proxy_port, upstream_port=printed_url.port))
    start_process([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    wait_until(lambda: is_listening(proxy_port))

    proxy_url = f"http://127.0.0.1:{proxy_port}"
    with httpx2.Client(base_url=proxy_url, headers={"Host": "shop.example"}, trust_env=False, timeout=30) as caller:
        assert caller.get("/").headers["Server"].startswith("nginx")
        for path, parameters in [("/v1/search", {"type": "session"}), ("/v1/model", {})]:
            assert caller.get(path, params=parameters).status_code == 401
            assert caller.get(path, params=parameters, headers={"Authorization": f"Bearer {token}"}).is_success
        assert caller.post("/v1/recommend", json={"for": "S0001"}).status_code == 401
        open_responses = [
            caller.post("/v1/recommend", json=BASKET | {"k": 50}),
            caller.get("/v1/search", params={"k": 500}),
            caller.get("/v1/neighbours", params={"type": "item", "id": "P049"}),
            # The note quotes this id, and must not exceed nginx's buffer for headers.
            caller.post("/v1/recommend/spreadsheet", json=BASKET | {"exclude": ["잔" * 1000]}),
        ]
    private_ids = get_private_ids(fitted("ids only"))
    for response in open_responses:
        assert response.is_success
        text = read_text(response)
        assert not [private_id for private_id in private_ids if private_id in text]
