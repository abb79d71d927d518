"""Requests generated from the OpenAPI schema, with real names among them so that they reach the model."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

NAMES = dict.fromkeys(("head", "tail", "id"), "Lisbon") | {"relation": "part of", "time": None, "types": None}


def substitute_real_names(value):
    if isinstance(value, dict):
        return {
            k: NAMES[k] if k in NAMES and not isinstance(v, dict) else substitute_real_names(v)
            for k, v in value.items()
        }
    return list(map(substitute_real_names, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_no_generated_request_causes_a_server_error(start_server, model_copy, mode):
    schema, statuses = schemathesis.openapi.from_url(f"{start_server(model_copy)}/openapi.json"), set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        if mode.is_negative and not (operation.body or operation.query):
            continue

        @settings(
            max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
        )
        @given(operation.as_strategy(generation_mode=mode), st.booleans())
        def send_request(case, use_real_names):
            if use_real_names:
                case.body, case.query = substitute_real_names(case.body), substitute_real_names(case.query)
            checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
            statuses.add(case.call_and_validate(checks=checks).status_code)

        send_request()
    assert statuses >= ({422} if mode.is_negative else {200, 422})
