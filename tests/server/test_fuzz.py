"""Fuzzes a real server with schemathesis, from the server's own OpenAPI document and with a fixed seed.

No request may cause a 5xx, hang, or leave a sequence behind.
"""

import os
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

from tests.support.checkpoints import write_deepseek_chat
from tests.support.servers import TIMEOUT_S, assert_metrics_consistent, run_server, write_chat_model

SEED = int(os.environ.get("RORQUAL_FUZZ_SEED", 0))
MAX_TOKENS = 2
MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

CHAT = {"messages": [{"role": "user", "content": "a"}]}
VALID_BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": MAX_TOKENS},
    "/v1/chat/completions": CHAT | {"max_tokens": MAX_TOKENS},
    "/v1/messages": CHAT | {"max_tokens": MAX_TOKENS},
    "/v1/messages/count_tokens": CHAT,
    "/v1/responses": {"input": "a", "max_output_tokens": MAX_TOKENS},
    "/tokenize": CHAT,
}


@pytest.fixture(
    scope="module",
    params=["v4", pytest.param("v4.1", marks=pytest.mark.slow), pytest.param("llama", marks=pytest.mark.slow)],
)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "llama":
        write_chat_model(folder)
    elif request.param == "v4":
        write_deepseek_chat(folder, "v4", num_hidden_layers=1, compress_ratios=[0])
    else:
        write_deepseek_chat(folder, "v4.1")
    with run_server(folder, "--max-model-len", 2048, "--kv-cache-memory-bytes", "64M") as server:
        yield server


def limit_output_len(path, body):
    """Caps the token limits of a generated body, since a model with random weights generates as much as it may."""
    for field in MAX_TOKENS_FIELDS:
        value = body.get(field)
        is_too_large = isinstance(value, int) and value > MAX_TOKENS
        is_unset = value is None and field in VALID_BODIES[path]
        if is_too_large or is_unset:
            body[field] = MAX_TOKENS


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("examples_per_route", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_no_request_causes_a_server_error(server, examples_per_route, mode):
    status_counts = Counter()
    tried_values = set()

    def send_case(case):
        has_fields = isinstance(case.body, dict) and case.path in VALID_BODIES
        if has_fields:
            limit_output_len(case.path, case.body)
        responses = [case.call(timeout=TIMEOUT_S)]

        # Few generated bodies are valid in every field, so each field is also tried alone in a valid body.
        if has_fields:
            for field, value in case.body.items():
                key = (case.path, field, repr(value))
                if key not in tried_values:
                    tried_values.add(key)
                    body = VALID_BODIES[case.path] | {field: value}
                    responses.append(server.post(case.path, **body))

        status_counts.update(response.status_code for response in responses)
        assert all(response.status_code < 500 for response in responses), case.body

    fuzz_settings = settings(
        max_examples=examples_per_route,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=HealthCheck,
    )
    schema = schemathesis.openapi.from_url(f"{server.http.base_url}/openapi.json")
    for result in schema.get_all_operations():
        operation = result.ok()
        if operation.method != "post" and mode == GenerationMode.NEGATIVE:
            continue  # A GET request has nothing that could be invalid.
        fuzz = given(operation.as_strategy(generation_mode=mode))(send_case)
        fuzz = seed(SEED)(fuzz_settings(fuzz))
        fuzz()

    assert status_counts[200] > 0, status_counts
    assert status_counts[400] > 0, status_counts
    server.wait_until_idle()
    assert_metrics_consistent(server.metrics())
