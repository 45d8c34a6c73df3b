import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

# Made-up ids fail at the first look-up, so half of the valid cases take real ones and reach the model.
REAL = {
    "sessions": ({"items": ["P049", "P050"], "target": "P001", "text": "make coffee"}, {"type": "item", "id": "P001"}),
    "prospects": ({"for": "Alder Dairy", "target": "Elm Hotel"}, {"type": "buyer", "id": "Elm Hotel"}),
}
WHO = {"for", "items", "sells", "industry", "customers"}
CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


def substitute_real_ids(case, body, query):
    if isinstance(case.body, dict):
        kept = {name: body.get(name, value) for name, value in case.body.items() if name not in WHO}
        who = {name: body[name] for name in WHO & body.keys()}
        case.body = kept | ({"queries": [who]} if "queries" in kept else {} if "text" in kept else who)
    case.query = {name: query.get(name, value) for name, value in (case.query or {}).items()}
    return case


@pytest.mark.parametrize("name", REAL)
def test_responses_match_the_openapi_schema_without_server_errors(app, name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    application, statuses = app(name), set()
    service = application.state.service
    object.__setattr__(service.access, "hosts", frozenset({"localhost", "testserver"}))
    headers = {"Authorization": f"Bearer {service.access.generated_token}"}
    schema = schemathesis.openapi.from_asgi("/openapi.json", application)
    for operation in (found.ok() for found in schema.get_all_operations()):
        valid = operation.as_strategy()
        cases = [valid, valid.map(lambda case: substitute_real_ids(case, *REAL[name]))]
        if operation.body or operation.query:
            cases.append(operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))

        @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(st.one_of(cases))
        def check(case):
            statuses.add(case.call_and_validate(headers=headers, checks=CHECKS).status_code)

        check()
    assert {200, 422} <= statuses
