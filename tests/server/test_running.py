"""New versions, overload, requests that share a pass, and stopping."""

import asyncio
import gc
import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import httpx2
import pytest

import whynext
from whynext.server import limits, model_loader
from whynext.utils.progress import log

QUERY_BODY = {"for": "Alder Dairy", "k": 2}


def test_version_swap_fails_no_request_and_frees_the_old_model(client, fitted, monkeypatch):
    monkeypatch.setattr(model_loader, "POLL_INTERVAL_SECONDS", 0.02)
    with client("prospects") as caller, ThreadPoolExecutor(4) as callers:
        served, deadline = caller.app.state.service.model_loader, time.monotonic() + 30
        old = weakref.ref(served.current.model)

        def until_swapped(_):
            statuses = set()
            while caller.get("/healthz").json()["version"] == 1 and time.monotonic() < deadline:
                statuses.add(caller.post("/v1/recommend", json=QUERY_BODY).status_code)
            return statuses

        served.start_polling()
        statuses = callers.map(until_swapped, range(4))
        fitted("prospects").save(served.directory)
        assert set().union(*statuses) == {200}
        assert caller.get("/healthz").json() == {"status": "ok", "version": 2, "problems": []}
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("damage", ["arrays", "pointer", "no pointer", "job"])
def test_corrupt_version_is_not_served_and_health_is_degraded(client, fitted, caplog, damage):
    caller = client("prospects")
    served, before = caller.app.state.service.model_loader, caller.post("/v1/recommend", json=QUERY_BODY).json()
    fitted("sessions" if damage == "job" else "prospects").save(served.directory)
    if damage == "no pointer":
        (served.directory / "whynext.json").unlink()
    elif damage != "job":
        (
            served.directory / ("whynext.json" if damage == "pointer" else "whynext-versions/2/arrays.safetensors")
        ).write_text("x")
    assert not served.refresh() and not served.refresh()
    assert caplog.text.count("version 1 is still served") == 1
    health = caller.get("/healthz").json()
    assert (health["status"], health["version"]) == ("degraded", 1) and "could not be loaded" in health["problems"][0]
    assert "whynext_model_stale 1.0" in caller.get("/metrics").text
    assert caller.post("/v1/recommend", json=QUERY_BODY).json() == before
    fitted("prospects").save(served.directory)
    assert served.refresh() and caller.get("/healthz").json()["status"] == "ok"


def test_incomplete_version_is_retried(client, fitted, monkeypatch):
    monkeypatch.setattr(model_loader, "RETRY_SECONDS", 0)
    served = client("prospects").app.state.service.model_loader
    fitted("prospects").save(served.directory)
    edges = served.directory / "whynext-versions/2/edges.parquet"
    late = edges.rename(served.directory / "late")
    assert not served.refresh()
    late.rename(edges)
    assert served.refresh()


def send_while_model_is_busy(app, requests):
    """Sends (body, headers) pairs while the model's thread is held, and then lets it go."""
    worker, release = app.state.service.worker, threading.Event()

    async def send():
        headers = {"Authorization": f"Bearer {app.state.service.access.generated_token}"}
        transport = httpx2.ASGITransport(app)
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as caller:
            holding = asyncio.create_task(worker.run_function(lambda: release.wait(30)))
            sent = [
                asyncio.create_task(caller.post("/v1/recommend", json=body, headers=head)) for body, head in requests
            ]
            while worker.waiting + sum(task.done() for task in sent) <= len(sent):
                await asyncio.sleep(0.01)
            assert (await caller.get("/healthz")).is_success
            early = [task.result() for task in sent if task.done()]
            release.set()
            await holding
            return early, await asyncio.gather(*sent)

    return asyncio.run(send())


def test_full_queue_rejects_requests_immediately(app, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUE_SIZE", 4)
    early, answers = send_while_model_is_busy(app("prospects"), [(QUERY_BODY, {})] * 8)
    assert [(answer.status_code, answer.headers["Retry-After"]) for answer in early] == [(503, "1")] * 5
    assert sum(answer.is_success for answer in answers) == 3


def test_request_that_times_out_in_the_queue_is_not_run(client, monkeypatch):
    monkeypatch.setattr(limits, "QUEUE_TIMEOUT_SECONDS", -1)
    assert client("prospects").post("/v1/recommend", json=QUERY_BODY).status_code == 503


def test_batched_requests_get_only_their_own_results(app, tokens, fitted):
    own, full = ({"Authorization": f"Bearer {tokens[who]}"} for who in ("Alder Dairy", "*"))
    requests = [({"for": "Birch Glass"}, full), ({"for": "Birch Dair"}, full), ({}, own), ({"for": "Elm Linen"}, full)]
    _, (first, failed, mine, last) = send_while_model_is_busy(app("prospects"), requests)
    assert failed.status_code == 422
    for answer, key in ((first, "Birch Glass"), (mine, "Alder Dairy"), (last, "Elm Linen")):
        found = [(row["query"], row["target"], row["reason"]) for row in answer.json()["recommendations"]]
        assert found == fitted("prospects").recommend(key).select("query", "target", "reason").rows()


def test_notes_do_not_cross_between_requests_that_share_a_pass(app, monkeypatch):
    application = app("prospects")
    engine = application.state.service.model_loader.current.model.engine
    recommend_many = engine.recommend_many

    def recommend_and_log(queries, **options):
        for query in queries:
            log.info(f"Ranked {query.ids[0]}.")
        return recommend_many(queries, **options)

    monkeypatch.setattr(engine, "recommend_many", recommend_and_log)
    suppliers = ["Birch Glass", "Elm Linen"]
    requests = [({"for": supplier, "exclude": ["Nobody"]}, {}) for supplier in suppliers]
    _, responses = send_while_model_is_busy(application, requests)
    for supplier, response in zip(suppliers, responses, strict=True):
        own_note, filter_note = response.json()["notes"]
        assert own_note == f"Ranked {supplier}."
        assert "'Nobody'" in filter_note


def test_serve_finishes_the_active_request_and_exits_cleanly(model_directory):
    command = [sys.executable, "-m", "whynext", "serve", model_directory("prospects"), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = httpx2.URL(server.stdout.readline().split()[-1])
            assert address.host == "127.0.0.1"
            body, slow = (
                json.dumps(QUERY_BODY).encode(),
                http.client.HTTPConnection(address.host, address.port, timeout=30),
            )
            slow.request(
                "POST",
                "/v1/recommend",
                b"",
                {
                    "Content-Type": "application/json",
                    "Content-Length": len(body),
                    "Authorization": f"Bearer {address.fragment.removeprefix('token=')}",
                },
            )
            assert httpx2.get(address.join("/healthz"), trust_env=False).is_success
            server.send_signal(signal.SIGTERM)
            time.sleep(0.3)
            slow.send(body)
            assert slow.getresponse().status == 200
            assert (server.wait(30), server.stderr.read()) == (0, "")
        finally:
            server.kill()


def test_port_in_use_is_an_input_error(run, monkeypatch):
    for name in ("OMP_NUM_THREADS", "POLARS_MAX_THREADS"):
        monkeypatch.setenv(name, "1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in run("serve", "model", "--port", str(taken.getsockname()[1]), status=2).err


def test_demo_serves_both_models_with_their_accuracy(run, fitted, monkeypatch):
    evaluate = whynext.Recommender.evaluate
    serve = Mock()
    for job in ("prospects", "sessions"):
        monkeypatch.setattr(whynext, f"fit_{job}", Mock(return_value=fitted(job)))
    monkeypatch.setattr(whynext.Recommender, "evaluate", lambda model: evaluate(model, quick=True))
    monkeypatch.setattr("whynext.server.run.serve", serve)
    run("demo", "--serve")
    served, _, _, access = serve.call_args.args
    assert access.generated_token
    assert [path.name for path in served if (path / "accuracy.csv").exists()] == [
        "prospects",
        "sessions",
    ]
