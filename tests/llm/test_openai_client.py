import base64
import json
import threading
import time
import traceback
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import pytest
from fakes import put_legacy_completions

import whynext
from whynext.data.samples import generate_shop
from whynext.errors import InputError
from whynext.intentions.annotation import annotate_sessions
from whynext.intentions.prompts import INTENTION_PROMPT
from whynext.llm.cache import CallCache
from whynext.llm.chat import retry
from whynext.llm.factory import create_chat_model, create_plausibility_model

VALID_COMPLETION = "To brew tea | tea, drinks"
EXPECTED_INTENTIONS = [("brew tea", ["tea", "drinks"])]
SESSIONS = [[f"kettle {number}"] for number in range(12)]
OPENAI_ENVIRONMENT = {
    "OPENAI_API_KEY": "secret-key",
    "OPENAI_ADMIN_KEY": "secret-admin",
    "OPENAI_ORG_ID": "secret-organization",
    "OPENAI_PROJECT_ID": "secret-project",
    "OPENAI_CUSTOM_HEADERS": "X-Team: secret-team\nUser-Agent: secret-agent\nCookie: secret-cookie",
}


def build_response(text, finish_reason="stop", **message_fields):
    """Return the status and body of a successful chat completion response."""
    message = {"role": "assistant", "content": text, **message_fields}
    return 200, {"choices": [{"finish_reason": finish_reason, "message": message}]}


class MockApiHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_body(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call |= {"path": self.path, "key": self.headers["Authorization"], "request": call["messages"][-1]["content"]}
        self.server.calls.append(call | {"headers": str(self.headers)})
        self.send_body(*self.server.respond(call))

    def send_body(self, status, body, content_type="application/json"):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        for name, value in self.server.response_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """Record the waits between retries, and skip them."""
    recorded_delays = []
    monkeypatch.setattr(retry, "wait_for_retry", lambda cancelled, seconds: recorded_delays.append(seconds))
    return recorded_delays


@pytest.fixture(autouse=True)
def openai_environment(monkeypatch):
    monkeypatch.delenv("WHYNEXT_LLM_KEY", raising=False)
    for name, value in OPENAI_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def transport(monkeypatch):
    """Serve every URL in this process. `redirects` maps a URL to its new location."""

    def handle_request(request):
        mock.requests.append(request)
        if location := mock.redirects.get(str(request.url)):
            return httpx2.Response(307, headers={"Location": location})
        body = {"data": [{"id": "only"}]} if request.method == "GET" else build_response(VALID_COMPLETION)[1]
        return httpx2.Response(200, json=body)

    mock = httpx2.MockTransport(handle_request)
    mock.requests = []
    mock.redirects = {}
    client_class = openai.DefaultHttpxClient
    monkeypatch.setattr(
        openai, "DefaultHttpxClient", lambda **options: client_class(transport=mock, trust_env=False, **options)
    )
    return mock


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("WHYNEXT_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockApiHandler) as mock:
        mock.models = ["only"]
        mock.calls = []
        mock.respond = lambda call: build_response(VALID_COMPLETION)
        mock.response_headers = {}
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


def annotate_with_server(url, sessions=SESSIONS, name=None):
    return annotate_sessions(sessions, create_chat_model(name, url), CallCache())


def create_chat_scorer(url):
    return create_plausibility_model("chat", create_chat_model(None, url), CallCache(), "cpu")


def test_single_listed_model_is_used_and_a_second_run_is_cached(server):
    assert (
        annotate_with_server(server.url).values == annotate_with_server(server.url).values == [EXPECTED_INTENTIONS] * 12
    )
    assert [(call["model"], call["messages"][-1]["role"]) for call in server.calls] == [("only", "user")] * 12


def test_several_listed_models_require_a_model_name(server):
    server.models = ["small", "large"]
    with pytest.raises(InputError, match=r"large, small.*--llm"):
        annotate_with_server(server.url)
    assert annotate_with_server(server.url, name="large").malformed == 0


def test_default_concurrency_is_four_requests(server):
    barrier = threading.Barrier(4, timeout=10)

    def handle_call(call):
        barrier.wait()
        return build_response(VALID_COMPLETION)

    server.respond = handle_call
    assert annotate_with_server(server.url).call_count == 12


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {"error": "bad key"}), "401.*WHYNEXT_LLM_KEY"),
        ((404, "no such route"), "404.*/v1"),
        ((503, "overloaded"), "503.*overloaded"),
        ((400, "too long"), "400.*too long"),
        ((200, "<html>", "text/html"), "format"),
        ((200, "{broken"), "format"),
        ((200, ""), "format"),
        ((200, {"choices": []}), "format"),
        (build_response(""), "empty answers"),
        (build_response(None, "length"), "empty answers"),
        ((403, {"error": {"code": "model_not_allowed"}}), "403.*WHYNEXT_LLM_KEY"),
        ((400, {"error": {"code": "invalid_prompt"}}), "400.*invalid_prompt"),
        ((400, {"error": {"code": "content_filter"}}), "400.*content_filter"),
        (build_response(None, refusal="No."), "refuses even"),
        ((200, {"error": {"code": 401, "message": "bad key"}}), "401.*WHYNEXT_LLM_KEY"),
    ],
)
def test_server_failure_raises_input_error_and_is_not_cached(server, response, message):
    server.respond = lambda call: response
    with pytest.raises(InputError, match=message):
        annotate_with_server(server.url)
    server.respond = lambda call: build_response(VALID_COMPLETION)
    results = annotate_with_server(server.url)
    assert (results.cached_count, results.malformed) == (0, 0)


def test_closed_connection_raises_input_error(server, monkeypatch):
    monkeypatch.setattr(MockApiHandler, "do_GET", lambda self: None)
    with pytest.raises(InputError, match=r"did not answer \(.*Start the server"):
        annotate_with_server(server.url)


@pytest.mark.parametrize("url", ["127.0.0.1:8080", "http://", "http://127.0.0.1:port/v1"])
def test_invalid_url_raises_input_error(url):
    with pytest.raises(InputError, match="not a web address"):
        create_chat_model(None, url)


def test_finished_completions_are_cached_despite_a_later_failure(server):
    server.respond = lambda call: (500, "down") if call["request"] == "- kettle 6" else build_response(VALID_COMPLETION)
    with pytest.raises(InputError):
        annotate_with_server(server.url)
    finished_count = sum(call["request"] != "- kettle 6" for call in server.calls)
    server.respond = lambda call: build_response(VALID_COMPLETION)
    assert annotate_with_server(server.url).cached_count == finished_count >= 6


def test_rate_limited_request_is_retried(server):
    server.respond = lambda call: (429, "slow down") if len(server.calls) < 3 else build_response(VALID_COMPLETION)
    assert annotate_with_server(server.url, SESSIONS[:1]).values == [EXPECTED_INTENTIONS]


OUTAGES = [
    (503, "overloaded"),
    (429, "slow down"),
    (200, {"error": {"message": "provider is down"}}),
    (200, {"error": "provider is down"}),
    (200, build_response("")[1] | {"error": {"code": 502}}),
    (200, {"choices": [{"error": {"code": 502}, "message": {"content": "To"}}]}),
    build_response("", "error"),
    build_response("To brew tea | te", "error"),
    build_response(""),
]


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_is_retried_for_a_minute_and_is_not_cached(server, delays, outage):
    server.respond = lambda call: build_response(VALID_COMPLETION) if len(server.calls) <= 2 else outage
    with pytest.raises(InputError, match="language model server"):
        annotate_sessions(SESSIONS, create_chat_model("only", server.url, concurrency=1), CallCache())
    assert 59 < sum(delays) < 90
    server.respond = lambda call: build_response(VALID_COMPLETION)
    results = annotate_with_server(server.url)
    assert (results.cached_count, results.call_count, results.retried_count) == (2, 10, 0)


def test_run_recovers_from_an_outage_of_almost_a_minute(server, delays):
    server.respond = lambda call: build_response("", "error") if sum(delays) < 58 else build_response(VALID_COMPLETION)
    assert annotate_with_server(server.url, SESSIONS[:1]).values == [EXPECTED_INTENTIONS]


@pytest.mark.parametrize(
    ("name", "format_value", "min_delay", "max_delay"),
    [
        ("Retry-After", lambda: "90", 90, 90),
        ("retry-after-ms", lambda: "7000", 7, 7),
        ("Retry-After", lambda: formatdate(time.time() + 300, usegmt=True), 200, 300),
        ("Retry-After", lambda: "soon", 1, 2),
        ("Retry-After", lambda: "nan", 1, 2),
        ("Retry-After", lambda: "0", 1, 2),
    ],
)
def test_retry_after_sets_the_delay(server, delays, name, format_value, min_delay, max_delay):
    server.response_headers = {name: format_value()}
    server.respond = lambda call: build_response(VALID_COMPLETION) if delays else (429, "slow down")
    assert annotate_with_server(server.url, SESSIONS[:1]).values == [EXPECTED_INTENTIONS]
    [delay] = delays
    assert min_delay <= delay <= max_delay


def test_a_retry_after_of_hours_stops_the_run(server, delays):
    server.response_headers = {"Retry-After": "7200"}
    server.respond = lambda call: (429, "daily limit")
    with pytest.raises(InputError, match="Retry-After is 7,200 s"):
        annotate_with_server(server.url)
    assert delays == []


def test_a_permanent_failure_ends_the_waits_of_other_requests(server, monkeypatch):
    is_waiting = threading.Event()
    was_cancelled = []

    def wait_for_retry(cancelled, seconds):
        is_waiting.set()
        was_cancelled.append(cancelled.wait(10))

    def handle_call(call):
        if call["request"] == "- kettle 0":
            return 503, "overloaded"
        is_waiting.wait(10)
        return 401, "bad key"

    monkeypatch.setattr(retry, "wait_for_retry", wait_for_retry)
    server.respond = handle_call
    with pytest.raises(InputError, match="401"):
        annotate_with_server(server.url, SESSIONS[:2])
    assert was_cancelled == [True]


@pytest.mark.parametrize(
    ("rejected", "expected"),
    [
        ({"max_tokens"}, {"max_completion_tokens", "temperature"}),
        ({"max_tokens", "temperature"}, {"max_completion_tokens"}),
        ({"temperature", "max_completion_tokens"}, {"max_tokens"}),
        ({"max_tokens", "max_completion_tokens", "temperature"}, set()),
    ],
)
def test_only_rejected_parameters_are_replaced(server, rejected, expected):
    server.respond = lambda call: (400, "unsupported") if rejected & call.keys() else build_response(VALID_COMPLETION)
    assert annotate_with_server(server.url).retried_count == 0
    assert server.calls[-1].keys() & {"max_tokens", "max_completion_tokens", "temperature"} == expected
    assert len(server.calls) <= 12 + 4 + 6  # The requests in flight, and one probe of each parameter set.


@pytest.mark.parametrize(
    "response",
    [
        build_response(VALID_COMPLETION, "length"),
        build_response(VALID_COMPLETION, "content_filter"),
        build_response(None, refusal="No."),
        build_response(""),
        (400, {"error": {"code": "content_filter"}}),
        (400, {"error": {"code": "invalid_prompt"}}),
        (403, {"error": {"code": 403, "metadata": {"reasons": ["violence"]}}}),
        (200, {"error": {"code": 403, "metadata": {"reasons": ["violence"]}}}),
        (200, {"error": {"code": "invalid_prompt"}}),
    ],
)
def test_unusable_completion_is_resampled_and_then_counted_as_malformed(server, response):
    server.respond = lambda call: response if call["request"] == "- kettle 0" else build_response(VALID_COMPLETION)
    assert annotate_with_server(server.url).values == [None] + [EXPECTED_INTENTIONS] * 11
    assert [call["temperature"] for call in server.calls if call["request"] == "- kettle 0"] == [0, 0.7, 0.7]
    assert all("max_tokens" in call for call in server.calls)
    assert annotate_with_server(server.url).call_count == 0


def test_rejection_of_the_only_request_does_not_stop_the_run(server):
    server.respond = lambda call: (
        (403, "flagged") if call["request"] == "- kettle 0" else build_response(VALID_COMPLETION)
    )
    assert annotate_with_server(server.url, SESSIONS[:1]).values == [None]


def test_a_key_revoked_during_a_run_stops_it(server):
    server.respond = lambda call: build_response(VALID_COMPLETION) if len(server.calls) <= 5 else (403, "revoked")
    with pytest.raises(InputError, match=r"403.*WHYNEXT_LLM_KEY"):
        annotate_with_server(server.url)
    server.respond = lambda call: build_response(VALID_COMPLETION)
    assert annotate_with_server(server.url).retried_count == 0


def test_legacy_completions_are_reused_except_for_cached_outages(server):
    identity = f"only@{server.url}"
    first_attempts = {"- kettle 0": VALID_COMPLETION, "- kettle 1": "", "- kettle 2": "", "- kettle 3": "To"}
    put_legacy_completions(identity, INTENTION_PROMPT, 0, first_attempts)
    put_legacy_completions(
        identity, INTENTION_PROMPT, 1, {"- kettle 1": VALID_COMPLETION, "- kettle 2": "", "- kettle 3": "To"}
    )
    put_legacy_completions(identity, INTENTION_PROMPT, 2, {"- kettle 2": "", "- kettle 3": "To"})
    assert annotate_with_server(server.url, SESSIONS[:4]).values == [EXPECTED_INTENTIONS] * 4
    assert sorted(call["request"] for call in server.calls) == ["- kettle 2", "- kettle 3"]
    assert annotate_with_server(server.url, SESSIONS[:4]).call_count == 0


@pytest.mark.parametrize("truncated_text", [None, "<think>Well,"])
def test_token_limit_is_raised_for_a_reasoning_model(server, truncated_text):
    full_response = build_response(f"<think>Well, tea.</think>{VALID_COMPLETION}")
    truncated_response = build_response(truncated_text, "length")
    server.respond = lambda call: full_response if call["max_tokens"] > 1000 else truncated_response
    assert annotate_with_server(server.url).retried_count == 0
    assert 12 < len(server.calls) <= 12 + 4


def test_whynext_key_is_preferred_and_redacted_from_errors(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "general-secret")
    monkeypatch.setenv("WHYNEXT_LLM_KEY", "own-secret")
    server.respond = lambda call: (401, {"error": f"{call['key']} is wrong"})
    with pytest.raises(InputError) as failure:
        annotate_with_server(server.url)
    assert server.calls[0]["key"] == "Bearer own-secret"
    assert "own-secret" not in "".join(traceback.format_exception(failure.value))


def test_no_openai_variable_reaches_a_local_server(server):
    server.respond = lambda call: (401, "key required")
    with pytest.raises(InputError, match=r"OPENAI_API_KEY is sent only to https://api\.openai\.com"):
        annotate_with_server(server.url)
    assert server.calls
    assert "secret" not in str(server.calls)


@pytest.mark.parametrize(
    "url",
    [
        "http://api.openai.com/v1",
        "https://api.openai.com:8443/v1",
        "https://api.openai.com.example/v1",
        "https://notapi.openai.com.example/v1",
        "https://api.openai.com@gateway.example/v1",
        "https://api.openai.com:443@gateway.example/v1",
        "https://gateway.example/api.openai.com/v1",
        "https://gateway.example/v1?host=.api.openai.com",
        "https://gateway.example#@api.openai.com/v1",
    ],
)
def test_no_openai_variable_reaches_another_origin(transport, url):
    assert annotate_with_server(url, SESSIONS[:1]).values == [EXPECTED_INTENTIONS]
    assert [request.method for request in transport.requests] == ["GET", "POST"]
    assert "secret" not in str([request.headers.raw for request in transport.requests])


@pytest.mark.parametrize("host", ["api.openai.com", "API.OpenAI.com:443", "eu.api.openai.com"])
def test_openai_variables_reach_openai(transport, host):
    annotate_with_server(f"https://{host}/v1", SESSIONS[:1])
    headers = transport.requests[-1].headers
    assert headers["Authorization"] == "Bearer secret-key"
    assert headers["OpenAI-Organization"] == "secret-organization"
    assert headers["OpenAI-Project"] == "secret-project"


@pytest.mark.parametrize(
    ("url", "location"),
    [
        ("https://api.openai.com/v1", "https://gateway.example/v1"),
        ("https://api.openai.com/v1", "http://api.openai.com/v1"),
        ("https://gateway.example/v1", "https://api.openai.com/v1"),
        ("https://gateway.example/v1", "https://gateway.example:8443/v1"),
    ],
)
def test_a_redirect_to_another_origin_is_not_followed(transport, delays, url, location):
    transport.redirects[f"{url}/chat/completions"] = f"{location}/chat/completions"
    with pytest.raises(InputError, match=r"redirects to another server.*--llm-url"):
        annotate_with_server(url, SESSIONS[:1], name="only")
    assert len(transport.requests) == 1
    assert delays == []


@pytest.mark.parametrize("location", ["http://gateway.example/v2", "https://gateway.example/v1"])
def test_a_redirect_on_the_named_host_is_followed(transport, monkeypatch, location):
    monkeypatch.setenv("WHYNEXT_LLM_KEY", "own-key")
    transport.redirects["http://gateway.example/v1/chat/completions"] = f"{location}/chat/completions"
    assert annotate_with_server("http://gateway.example/v1", SESSIONS[:1], name="only").values == [EXPECTED_INTENTIONS]
    assert transport.requests[-1].headers["Authorization"] == "Bearer own-key"
    assert "secret" not in str(transport.requests[-1].headers.raw)


def test_url_credentials_are_sent_but_excluded_from_the_identity(server):
    url = server.url.replace("//", "//ann:p%40ss@") + "/?token=hidden"
    annotate_with_server(url, SESSIONS[:1])
    assert server.calls[0]["key"] == "Basic " + base64.b64encode(b"ann:p@ss").decode()
    assert server.calls[0]["path"] == "/v1/chat/completions?token=hidden"
    assert create_chat_model(None, url).identity == f"only@{server.url}"


def test_tokens_are_counted_as_the_server_reports_them(server):
    usage = {"usage": {"prompt_tokens": 200, "completion_tokens": 9, "total_tokens": 209}}
    server.respond = lambda call: (200, build_response(VALID_COMPLETION)[1] | usage)
    assert "12 language model calls (2,400 tokens read, 108 written)" in annotate_with_server(server.url).summarize(
        "Did", "these"
    )
    assert annotate_with_server(server.url).input_token_count == 0


def test_timeout_error_names_the_timeout_setting(server, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0)
    monkeypatch.setattr(retry, "_MIN_RETRY_COUNT", 0)
    released = threading.Event()

    def handle_call(call):
        released.wait(10)
        return build_response(VALID_COMPLETION)

    server.respond = handle_call
    with pytest.raises(InputError, match=r"within 0\.2 s.*llm_timeout"):
        annotate_sessions(SESSIONS, create_chat_model(None, server.url, concurrency=2, timeout=0.2), CallCache())
    assert len(server.calls) == 2
    released.set()


def test_chat_scorer_parses_each_rating_format(server):
    completions = {
        "a": "Rating: 10",
        "b": "<think>Rating: 9?</think>**Rating:** 2/10",
        "c": "7",
        "d": "I have 3 doubts",
    }
    server.respond = lambda call: build_response(completions[call["request"]])
    scorer = create_chat_scorer(server.url)
    assert (scorer.score(list(completions)) * 11).tolist() == pytest.approx([10.5, 2.5, 7.5, 0])
    assert scorer.accepts_uses(list(completions)).tolist() == [True, False, True, False]


def test_the_chat_scorer_does_not_cache_an_outage(server):
    server.respond = lambda call: (
        build_response("Rating: 10") if call["request"] == "a" else build_response("", "error")
    )
    with pytest.raises(InputError, match="reported an error"):
        create_chat_scorer(server.url).score(["a", "b"])
    server.respond = lambda call: build_response("Rating: 10")
    assert create_chat_scorer(server.url).accepts_uses(["a", "b"]).all()


def test_the_chat_scorer_stops_only_if_no_statement_is_ever_rated(server):
    server.respond = lambda call: (403, "flagged") if "knife" in call["request"] else build_response("Rating: 10")
    rejected_statements = [f"knife {number}" for number in range(6)]
    scorer = create_chat_scorer(server.url)
    assert scorer.accepts_uses(["spoon", "knife"]).tolist() == [True, False]
    assert not scorer.accepts_uses(rejected_statements).any()
    with pytest.raises(InputError, match="held a rating"):
        create_chat_scorer(server.url).score(rejected_statements)


def test_the_chat_scorer_caches_only_the_rating(server):
    server.respond = lambda call: build_response(
        f"{call['request']} Rating: 8" if "tune" in call["request"] else "A zither?"
    )
    scores = create_chat_scorer(server.url).score(["People tune a zither.", "People eat a zither."])
    assert (scores * 11).tolist() == pytest.approx([8.5, 0])
    assert b"zither" not in CallCache().path.read_bytes()


def test_a_model_scored_by_a_server_forgets_and_updates_without_it(server, chat, monkeypatch):
    def handle_call(call):
        return build_response(chat.answer(call["request"]) if call["request"].startswith("- ") else "Rating: 9")

    def fail_on_locate(name):
        pytest.fail(f"The embedded model {name} replaced the server.")

    monkeypatch.setattr("whynext.pipelines.sessions.intentions.create_chat_model", create_chat_model)
    monkeypatch.setattr("whynext.pipelines.sessions.intentions.create_plausibility_model", create_plausibility_model)
    monkeypatch.setattr("whynext.llm.chat.local.locate_model", fail_on_locate)
    server.respond = handle_call
    events, catalog = generate_shop(30)
    options = {"link_calls": 30, "relation_calls": 30, "ranker": False, "training": {"max_epochs": 1}}
    model = whynext.fit_sessions(events, catalog, llm_url=server.url, llm_sessions=8, scorer="chat", **options)
    call_count = len(server.calls)
    model = model.forget(session=model.artifact.tables["descriptions"]["session"][0])
    model = model.update(items=catalog[:1].with_columns(item=catalog["item"][:1] + "-new"))
    assert len(server.calls) == call_count
    assert any("The fit's scorer was a server" in note for note in model.notes)
