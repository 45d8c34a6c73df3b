import io

import polars as pl
import pytest

from whynext import InputError
from whynext.server.auth import TOKEN_VARIABLE, AccessPolicy
from whynext.server.authorization import PUBLIC_ROUTES, SUPPLIER_ROUTES

OWN, OTHER = "Alder Dairy", "Birch Dairy"
PUBLIC = {path for _, path in PUBLIC_ROUTES}
OPEN_TO_SUPPLIERS = {path for _, path in SUPPLIER_ROUTES}


def build_auth_header(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def others(fitted):
    return set(fitted("prospects").graph.vocabularies["supplier"].ids) - {OWN}


@pytest.fixture
def own(client, tokens, others):
    """Alder Dairy's client. No answer to it may name another supplier."""

    def check(answer):
        text = answer.read()
        text = pl.read_excel(io.BytesIO(text)).write_csv() if text.startswith(b"PK") else text.decode()
        assert not [name for name in others if name.lower() in text.lower()]

    caller = client("prospects", tokens[OWN])
    caller.event_hooks = {"response": [check]}
    return caller


def test_only_configured_host_names_are_accepted(client):
    caller = client("prospects")
    for host in ("localhost:8000", "127.0.0.1", "[::1]:80", "LOCALHOST"):
        assert caller.get("/healthz", headers={"Host": host}).status_code == 200
    for host in ("shop.example", "localhost.shop.example", "localhost:80@shop.example", ""):
        assert caller.get("/healthz", headers={"Host": host}).status_code == 421


def test_other_addresses_and_names_need_a_token(monkeypatch):
    for host, names in (("0.0.0.0", []), ("::", []), ("", []), ("shop.example", []), ("127.0.0.1", ["shop.example"])):
        access = AccessPolicy.from_address(host, names)
        assert not access.allows_anonymous
        assert access.find_grant(f"Bearer {access.generated_token}").supplier is None
    monkeypatch.setenv(TOKEN_VARIABLE, "0123456789abcdef")
    access = AccessPolicy.from_address("0.0.0.0", ["Shop.example:443"])
    assert "shop.example" in access.hosts and access.find_grant("bearer 0123456789abcdef").supplier is None
    assert access.generated_token is None
    assert not AccessPolicy.from_address("127.0.0.1").allows_anonymous


@pytest.mark.parametrize("lines", ["", "secret *", "secret-0123456789", "secret-0123456789 A\nsecret-0123456789 B"])
def test_invalid_token_file_is_rejected_without_quoting_it(tmp_path_factory, lines):
    (path := tmp_path_factory.mktemp("file") / "tokens").write_text(lines)
    with pytest.raises(InputError) as refusal:
        AccessPolicy.from_address("127.0.0.1", (), path)
    assert "secret " not in str(refusal.value) and "secret-" not in str(refusal.value)


def test_supplier_token_requires_a_prospects_model(app, tokens):
    with pytest.raises(InputError, match="not a prospects model"):
        app("sessions")


def test_every_route_needs_a_token_and_is_closed_to_suppliers_until_opened(own, tokens):
    own.app.get("/v1/later")(lambda: OTHER)
    routes = own.get("/openapi.json").json()["paths"] | {"/v1/later": ["get"]}
    assert set(routes) > OPEN_TO_SUPPLIERS | {"/v1/search", "/v1/neighbours", "/v1/model", "/metrics"}
    for path in set(routes) - PUBLIC:
        for method in routes[path]:
            for wrong in ("", f"Bearer {tokens[OWN][:-1]}", f"Basic {tokens[OWN]}"):
                assert own.request(method, path, headers={"Authorization": wrong}).status_code == 401
            answer = own.request(method, path, params={"q": "Birch", "type": "buyer", "id": "Elm Hotel"})
            assert (answer.status_code == 403) == (path not in OPEN_TO_SUPPLIERS)
    for path in ("/static/%2e%2e/v1/later", "/static/%2e%2e/access.py", "//v1/later", "/v1/recommend/%2e%2e/later"):
        assert own.get(f"http://localhost{path}").status_code in (403, 404)
    assert own.get("/v1/search?q=Alder Dairy&k=1", headers=build_auth_header(tokens["*"])).is_success


def test_supplier_token_gets_its_own_list_on_each_allowed_route(own, fitted):
    expected = fitted("prospects").recommend(OWN, 500).to_dicts()
    for query in ({}, {"for": OWN}):
        assert own.post("/v1/recommend", json=query | {"k": 500}).json()["recommendations"] == expected
        assert own.post("/v1/recommend/batch", json={"queries": [query]}).is_success
        assert own.post("/v1/recommend/spreadsheet", json=query | {"k": 500}).is_success
        assert own.post("/v1/explain", json=query | {"target": expected[0]["target"], "picture": True}).is_success
    assert own.get("/v1/about").json()["supplier"]["id"] == OWN
    assert all(own.get(path).is_success for path in PUBLIC)


def test_supplier_token_cannot_query_another_or_a_new_supplier(own):
    posing = [{"sells": "butter"}, {"industry": "Textiles"}, {"customers": ["Elm Hotel"]}, {"items": ["Elm Hotel"]}]
    for query in [{"for": OTHER}, {"for": "Elm Hotel"}, {"for": OWN, "sells": "butter"}, *posing]:
        assert own.post("/v1/recommend", json=query).status_code == 403
        assert own.post("/v1/recommend/spreadsheet", json=query).status_code == 403
        assert own.post("/v1/recommend/batch", json={"queries": [{"for": OWN}, query]}).status_code == 403
        assert own.post("/v1/explain", json=query | {"target": "Elm Hotel"}).status_code == 403
    assert len({own.post("/v1/recommend", json={"for": key}).text for key in (OTHER, "Birch Dair", "Nobody")}) == 1


def test_supplier_token_cannot_filter_on_purchases(own):
    assert {row["column"] for row in own.get("/v1/filters").json()["filters"]} == {"industry", "region"}
    assert own.post("/v1/recommend", json={"where": ["region=North", "industry!=Hotels"]}).json()["recommendations"]
    filtered_routes = {
        "recommend": {},
        "recommend/spreadsheet": {},
        "recommend/batch": {"queries": [{}]},
        "explain": {"target": "Elm Hotel"},
    }
    for condition in ("buys_from_industry=Textiles", "Buys From Industry!=Textiles", "region=Nort", "colour=red"):
        for path, query in filtered_routes.items():
            assert own.post(f"/v1/{path}", json=query | {"where": [condition]}).status_code == 403


def test_supplier_token_gets_no_suggestions_or_notes(own, tokens):
    assert "Did you mean" not in own.post("/v1/explain", json={"target": "Elm Hote"}).text
    assert own.post("/v1/recommend", json={"exclude": ["Nobody"]}).json()["notes"] == []
    assert own.post("/v1/explain", json={"target": "Elm Hotel", "exclude": ["Nobody"]}).json()["notes"] == []
    assert own.post("/v1/recommend/spreadsheet", json={"exclude": ["Nobody"]}).headers["Whynext-Notes"] == "[]"


def test_startup_fails_for_a_token_whose_supplier_is_unknown(app, tokens, tmp_path):
    with (tmp_path / "tokens").open("a") as token_file:
        token_file.write("typo-0123456789abcdef Birch Dair\n")
    with pytest.raises(InputError, match=r"line 5 of .*'Birch Dair'.* Did you mean 'Birch Dairy'") as error:
        app("prospects")
    assert "typo-" not in str(error.value)


def test_version_without_a_tokens_supplier_is_served_and_reported(client, tokens, fitted, caplog):
    supplier_client = client("prospects", tokens[OWN])
    admin_headers = build_auth_header(tokens["*"])
    versions = supplier_client.app.state.service.model_loader
    fitted("prospects").forget(firm=OWN).save(versions.directory)
    caplog.clear()
    assert versions.refresh()

    response = supplier_client.post("/v1/recommend", json={})
    assert response.status_code == 403
    assert "no longer in the model" in response.json()["detail"]
    health = supplier_client.get("/healthz").json()
    assert health["status"] == "degraded"
    assert "supplier of 1 token" in health["problems"][0]
    assert "whynext_orphaned_tokens 1.0" in supplier_client.get("/metrics", headers=admin_headers).text
    assert "token in line 4 of" in caplog.text
    assert OWN not in caplog.text + str(health)
    assert supplier_client.post("/v1/recommend", json={"for": OTHER}, headers=admin_headers).is_success
