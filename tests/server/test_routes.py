import io
import json
import logging
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from whynext import InputError
from whynext.llm.embedder import SentenceEmbedder
from whynext.server import limits
from whynext.utils.progress import log

BASKET = {"items": ["P049", "P050"]}
ROLES = ("query_type", "target_type")


@pytest.mark.parametrize(("name", "key"), [("prospects", "Alder Dairy"), ("sessions", "S0001")])
def test_recommend_gives_the_python_apis_rows_without_the_training_rows(client, fitted, tmp_path, name, key):
    caller = client(name)
    shutil.rmtree(tmp_path / name / "whynext-versions" / "1" / "rows")
    fitted(name).save(tmp_path / name)
    shutil.rmtree(tmp_path / name / "whynext-versions" / "2" / "rows")
    assert caller.app.state.service.model_loader.refresh()
    for reasons in (True, False):
        rows = caller.post("/v1/recommend", json={"for": key, "k": 3, "reasons": reasons}).json()["recommendations"]
        assert rows == fitted(name).recommend(key, 3, reasons=reasons).to_dicts()


def test_filter_new_supplier_spreadsheet_and_explain_routes(client):
    caller, asked = client("prospects"), {"sells": "butter", "where": ["industry=Hotels"], "exclude": ["Elm Hotel"]}
    names = [row["name"] for row in caller.post("/v1/recommend", json=asked).json()["recommendations"]]
    assert len(names) == 10 and all("Hotel" in name for name in names) and "Elm Hotel" not in names
    assert (
        pl.read_excel(io.BytesIO(caller.post("/v1/recommend/spreadsheet", json=asked).content))["name"].to_list()
        == names
    )
    told = caller.post("/v1/explain", json={"sells": "butter", "target": names[0], "picture": True}).json()
    assert told["explanation"]["parts"] and told["picture"].startswith("<svg")
    for route in ("similar", "suppliers"):
        assert len(caller.get(f"/v1/buyers/{route}", params={"id": names[0], "k": 2}).json()["firms"]) == 2


def test_batch_isolates_notes_and_errors_per_query_and_logs_none(client, capfd):
    caller, queries = client("sessions"), [{"items": ["P001", "nothing"]}, {"for": "nobody"}, BASKET]
    capfd.readouterr()
    noted, failed, plain = caller.post("/v1/recommend/batch", json={"queries": queries, "k": 2}).json()["results"]
    assert "'nothing'" in noted["notes"][0] and "no session 'nobody'" in failed["detail"]
    assert (len(plain["recommendations"]), plain["notes"]) == (2, [])
    assert capfd.readouterr().err == ""


@pytest.fixture(params=["default", "debug", "error", "disabled logger", "disabled logging"])
def logging_configuration(request, monkeypatch):
    previous_level = log.level
    log.setLevel({"debug": logging.DEBUG, "error": logging.ERROR}.get(request.param, previous_level))
    monkeypatch.setattr(log, "disabled", request.param == "disabled logger")
    if request.param == "disabled logging":
        logging.disable()
    yield
    logging.disable(logging.NOTSET)
    log.setLevel(previous_level)


def test_notes_reach_the_caller_under_any_logging_configuration(client, logging_configuration, caplog):
    caller = client("sessions")
    caplog.clear()
    basket = {"items": ["P049", "nothing"]}
    for path, body, expected in [
        ("recommend", basket, "'nothing'"),
        ("explain", BASKET | {"target": "P001", "exclude": ["nothing"]}, "'nothing'"),
        ("intentions/session", basket, "'nothing'"),
        ("intentions/products", {"text": "go fishing"}, "'go fishing'"),
    ]:
        assert expected in caller.post(f"/v1/{path}", json=body).json()["notes"][0]
    [spreadsheet_note] = json.loads(caller.post("/v1/recommend/spreadsheet", json=basket).headers["Whynext-Notes"])
    assert "'nothing'" in spreadsheet_note
    assert caller.post("/v1/recommend", json=BASKET).json()["notes"] == []
    assert not [record for record in caplog.records if record.name == "whynext"]


def test_explain_returns_the_row_of_the_filtered_list(client):
    caller = client("prospects")
    northern = {"for": "Alder Dairy", "where": ["region=North"]}
    targets = [row["target"] for row in caller.post("/v1/recommend", json=northern).json()["recommendations"]]
    body = northern | {"only": targets[:5], "exclude": targets[:1]}
    rows = caller.post("/v1/recommend", json=body).json()["recommendations"]
    assert len(rows) == 4
    for row in rows:
        assert caller.post("/v1/explain", json=body | {"target": row["target"]}).json()["explanation"] == row
    assert caller.post("/v1/explain", json=body | {"target": targets[0]}).json()["explanation"]["rank"] is None


def test_request_body_cannot_name_a_file(client, tmp_path):
    (listed := tmp_path / "list.txt").write_text("P001\n")
    caller = client("sessions")
    for name in ("only", "exclude"):
        assert caller.post("/v1/recommend", json=BASKET | {name: str(listed)}).status_code == 422
    for path, body in (("recommend", BASKET), ("explain", BASKET | {"target": "P001"})):
        assert "has no id" in caller.post(f"/v1/{path}", json=body | {"only": [str(listed)]}).json()["detail"]
    drawn = tmp_path / "drawn.svg"
    assert caller.post("/v1/explain", json=BASKET | {"target": "P001", "picture": str(drawn)}).status_code == 422


def test_invalid_request_error_names_the_cause(client):
    caller = client("sessions")
    for path, body, cause in [
        ("recommend", {}, "Give either"),
        ("recommend", BASKET | {"k": limits.MAX_K + 1}, f"k: Input should be less than or equal to {limits.MAX_K}"),
        ("recommend", BASKET | {"colour": 1}, "colour"),
        ("recommend", BASKET | {"where": ["size=9"]}, "no column 'size'"),
        ("recommend", {"items": []}, "empty"),
        ("recommend/batch", {"queries": [BASKET] * 101}, "at most 100"),
        ("recommend/batch", {"queries": [BASKET] * 100, "k": 51}, "5,000 at most"),
    ]:
        answer = caller.post(f"/v1/{path}", json=body)
        assert answer.status_code == 422 and cause in answer.json()["detail"]
    as_json, large = {"Content-Type": "application/json"}, b" " * (limits.MAX_BODY_BYTES + 1)
    for content in (b"{", b"\xff", b"[" * 100_000, b'{"for": "\\ud800"}', b'{"\\ud800": 1}', b'{"k": NaN}'):
        assert caller.post("/v1/recommend", content=content, headers=as_json).status_code in (400, 422)
    for content in (large, iter([large])):
        answer = caller.post("/v1/recommend", content=content, headers=as_json)
        assert answer.status_code == 413 and "1,000,000 bytes" in answer.json()["detail"]


def test_intentions_call_no_chat_model(client, chat):
    caller = client("sessions")
    assert caller.post("/v1/intentions/session", json=BASKET).json()["intentions"]
    products = caller.post("/v1/intentions/products", json={"text": "espresso machine", "k": 3}).json()["products"]
    assert "Espresso machine" in [row["name"] for row in products] and not chat.requests


def test_missing_embedder_disables_only_the_products_route(client, monkeypatch):
    def absent(*_):
        raise InputError("It is not downloaded.")

    monkeypatch.setattr("whynext.inference.session_engine.SentenceEmbedder", absent)
    caller = client("sessions")
    answer = caller.post("/v1/intentions/products", json={"text": "make coffee"})
    assert answer.status_code == 503 and "embedding model" in answer.json()["detail"]
    assert caller.get("/healthz").json()["status"] == "degraded"
    assert all(caller.post(f"/v1/{path}", json=BASKET).is_success for path in ("recommend", "intentions/session"))


def test_requests_leave_nothing_in_the_call_cache(client, monkeypatch, tmp_path):
    files = SimpleNamespace(folder=Path(), identity="fake embedder")
    monkeypatch.setattr("whynext.inference.session_engine.SentenceEmbedder", SentenceEmbedder)
    monkeypatch.setattr("whynext.llm.embedder.locate_model", lambda _: files)
    monkeypatch.setattr(SentenceEmbedder, "_encode", lambda _, texts: np.ones((len(texts), 48)))
    assert client("sessions").post("/v1/intentions/products", json={"text": "make coffee"}).is_success
    assert not (tmp_path / "cache" / "calls.sqlite").exists()


def test_model_route_reports_baselines_from_the_accuracy_file(client, fitted, tmp_path):
    caller = client("prospects")
    assert "validation" in caller.get("/v1/model").json()["accuracy_source"]
    truth = pl.DataFrame({"query": ["Alder Dairy"], "target": ["Elm Hotel"]})
    assert {row["method"] for row in caller.get("/v1/model").json()["accuracy"]} == {"whynext", "popularity"}
    fitted("prospects").evaluate(truth, quick=True).write_csv(tmp_path / "prospects" / "accuracy.csv")
    assert len({row["method"] for row in caller.get("/v1/model").json()["accuracy"]}) == 3
    (tmp_path / "prospects" / "accuracy.csv").write_text("something else")
    assert "cannot be read" in caller.get("/v1/model").json()["accuracy_source"]


def test_metrics_count_routes_and_contain_no_request_text(client):
    caller = client("prospects")
    caller.post("/v1/recommend", json={"for": "Alder Dairy"})
    caller.get("/Alder")
    caller.get("/static/Alder")
    text = caller.get("/metrics").text
    assert 'whynext_requests_total{route="/v1/recommend",status="200"} 1.0' in text and "Alder" not in text


@pytest.mark.parametrize("name", ["graph", "ids only"])
def test_models_without_optional_components_are_served(client, name):
    caller = client(name)
    about = caller.get("/v1/about").json()
    asking, chosen = (caller.get("/v1/search", params={"type": about[role]}).json()["nodes"][0] for role in ROLES)
    queries = [{"for": asking["id"]}, {"items": [chosen["id"]]}] * 2
    assert all(
        one["recommendations"]
        for one in caller.post("/v1/recommend/batch", json={"queries": queries}).json()["results"]
    )
    assert all(caller.get(f"/v1/{path}", params=chosen).is_success for path in ("model", "filters", "neighbours"))
    assert caller.post("/v1/intentions/products", json={"text": "relax"}).status_code == 422
