"""Default settings work with reasoning models and Azure hosts."""

import json

import pyarrow.parquet as pq
import pytest
from aiohttp import web

from benchmarks.mock_llm_server import MockLlmServer, make_completion
from tests.llm.mock_responses import PROMPT_COUNT, QUERY_COUNT, build_error, build_json

SINGLE_ATTEMPT = {"attempts": 1}
MAX_TOKENS_ERROR = (
    "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
)
TEMPERATURE_ERROR = "Unsupported value: 'temperature' does not support 0.3 with this model."
LIMIT_REACHED_ERROR = "Could not finish the message because max_tokens or model output limit was reached."


@pytest.mark.parametrize("reasoning_tokens", [900, 9_000])
@pytest.mark.parametrize("truncation_is_an_error", [False, True])
def test_a_reasoning_model_is_adapted_to_once(enrich, server, reasoning_tokens, truncation_is_an_error):
    def respond(body):
        if "max_tokens" in body:
            return build_error(MAX_TOKENS_ERROR, param="max_tokens", code="unsupported_parameter")
        if "temperature" in body:
            return build_error(TEMPERATURE_ERROR, param="temperature", code="unsupported_value")
        if body["max_completion_tokens"] < reasoning_tokens:
            return build_error(LIMIT_REACHED_ERROR) if truncation_is_an_error else make_completion("", "length")
        return None

    server.fault = respond
    report, truncation_count = enrich(settings=SINGLE_ATTEMPT), 1 if reasoning_tokens == 900 else 2
    assert report.complete
    assert report.relations.calls + report.queries.calls == PROMPT_COUNT
    assert server.calls == PROMPT_COUNT + 2 + truncation_count
    assert report.relations.reply_tokens == 40 * (2 + truncation_count * (not truncation_is_an_error))
    assert enrich().queries.calls == 0


@pytest.mark.parametrize(
    "content",
    [
        '<think>Perhaps {"answers": ["wrong"]}, or {}.</think>\n\n' + build_json(),
        'The template opened the tag. {"answers": 1}\n</think>```json\n' + build_json() + "\n```",
        [{"type": "thinking", "thinking": "{}"}, {"type": "text", "text": build_json()}],
    ],
)
def test_reasoning_text_is_removed(enrich, server, tmp_path, content):
    server.fault = lambda body: (
        make_completion(content) if body["max_tokens"] > 256 else make_completion("<think>{", "length")
    )
    assert enrich(settings=SINGLE_ATTEMPT).complete
    assert pq.read_table(tmp_path / "text/descriptions.parquet")["text"].to_pylist() == ["Paris; a city"] * QUERY_COUNT


def test_json_in_unfinished_reasoning_is_not_a_response(enrich, server):
    server.fault = lambda body: make_completion(f"<think>{build_json()}") if "Subject: town1\\n" in str(body) else None
    assert enrich().queries.failed == 1


def test_a_raised_limit_that_exceeds_the_context_is_left_to_the_server(enrich, server):
    def respond(body):
        if body.get("max_tokens", 0) > 4_000:
            return build_error("This model's maximum context length is 4096 tokens. However, you requested 4500.")
        return make_completion(None, "length") if "max_tokens" in body else None

    server.fault = respond
    assert enrich(settings=SINGLE_ATTEMPT).complete
    assert server.calls == PROMPT_COUNT + 2


def test_other_failures_change_no_parameter(enrich, server):
    bodies = []

    def respond(body):
        bodies.append(body)
        if "Subject: town1\\n" in str(body):
            return build_error("The prompt 'temperature of the schema' was filtered.", code="content_filter")
        return make_completion('{"answers": ["a', "length") if "Subject: town2\\n" in str(body) else None

    server.fault = respond
    assert enrich(settings={"concurrency": 1}).queries.failed == 2
    assert {(body["temperature"], body["max_tokens"], "maxLength" in str(body)) for body in bodies} == {
        (0.3, 256, True)
    }


@pytest.mark.parametrize(
    ("message", "accepted_type"),
    [
        ("response_format value as json_schema is enabled only for api versions 2024-08-01-preview", "json_object"),
        ("Invalid parameter: 'response_format' is not supported with this model.", None),
    ],
)
def test_a_server_without_schemas_gets_the_format_that_it_accepts(enrich, server, message, accepted_type):
    def respond(body):
        is_accepted = body.get("response_format", {}).get("type") == accepted_type
        return make_completion(build_json()) if is_accepted else build_error(message)

    server.fault = respond
    assert enrich(settings=SINGLE_ATTEMPT).complete
    assert server.calls <= PROMPT_COUNT + 3


@pytest.mark.parametrize(
    ("base_path", "suffix"),
    [
        ("/openai/v1", "/"),
        ("/openai/deployments/mine", "?api-version=2024-10-21"),
        ("/openai/deployments/mine", "/chat/completions?api-version=2024-10-21"),
    ],
)
def test_an_azure_deployment_works_with_default_settings(enrich, monkeypatch, base_path, suffix):
    def authenticate(request):
        if "deployments" in base_path and (request.method == "GET" or request.query.get("api-version") != "2024-10-21"):
            return build_error("Resource not found", 404)
        if request.headers.get("api-key") != "azure-key":
            return build_error("Access denied due to invalid subscription key.", 401)
        return web.json_response({"data": [{"id": "gpt-4o"}]}) if request.method == "GET" else None

    def validate_schema(body):
        for keyword in ("minLength", "maxLength", "minItems", "maxItems"):
            if keyword in json.dumps(body["response_format"]):
                message = f"Invalid schema for response_format 'reply': In context=(), '{keyword}' is not permitted."
                return build_error(message, param="response_format")
        assert body["response_format"]["json_schema"]["strict"]
        return None

    monkeypatch.setenv("OPENAI_API_KEY", "azure-key")
    with MockLlmServer(base_path=base_path) as azure:
        azure.intercept, azure.fault = authenticate, validate_schema
        assert enrich("openai:mine", llm_url=azure.url + suffix, settings=SINGLE_ATTEMPT).complete
        assert enrich("openai:mine", llm_url=azure.url + suffix).queries.calls == 0
