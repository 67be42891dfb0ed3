"""Seeded schemathesis runs against the server's own OpenAPI document: no 5xx, no hang, and nothing left behind."""

import os
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

from tests.support.checkpoints import write_deepseek_chat
from tests.support.driving import EXHAUSTIVE
from tests.support.servers import assert_metrics_consistent, run_server, write_chat_model

EXAMPLES = 200 if EXHAUSTIVE else 10  # for each route, in each mode
SEED = int(os.environ.get("RORQUAL_FUZZ_SEED", 0))
LIMITS = "max_tokens", "max_completion_tokens", "max_output_tokens"
CHAT = {"messages": [{"role": "user", "content": "a"}]}
# Few generated bodies are right in every field, so each field is also tried alone, in one of these.
VALID = {
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": CHAT | {"max_tokens": 2},
    "/v1/messages": CHAT | {"max_tokens": 2},
    "/v1/messages/count_tokens": CHAT,
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/tokenize": CHAT,
}


@pytest.fixture(scope="module", params=["v4", "v4.1", "llama"][: 3 if EXHAUSTIVE else 1])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small = {"num_hidden_layers": 1, "compress_ratios": [0]} if request.param == "v4" else {}
    model = (
        write_chat_model(folder) if request.param == "llama" else write_deepseek_chat(folder, request.param, **small)
    )
    with run_server(model, "--max-model-len", 2048, "--kv-cache-memory-bytes", "64M") as server:
        yield server


@pytest.mark.parametrize("mode", GenerationMode)
def test_no_request_fails_the_server(server, mode):
    """A hang is a timeout."""
    statuses, tried = Counter(), set()

    def attempt(case):
        whole = case.body if isinstance(case.body, dict) and case.path in VALID else None
        for limit in LIMITS if whole is not None else ():  # a random model writes as much as it may
            asked = whole.get(limit)
            if (isinstance(asked, int) and asked > 2) or (asked is None and limit in VALID[case.path]):
                whole[limit] = 2
        responses = [case.call(timeout=120)]
        for field, value in (whole or {}).items():
            if (key := (case.path, field, repr(value))) not in tried:
                tried.add(key)
                responses.append(server.post(case.path, **VALID[case.path] | {field: value}))
        statuses.update(response.status_code for response in responses)
        assert all(response.status_code < 500 for response in responses), case.body

    options = {"database": None, "deadline": None, "phases": [Phase.generate], "suppress_health_check": HealthCheck}
    for result in schemathesis.openapi.from_url(f"{server.http.base_url}/openapi.json").get_all_operations():
        operation = result.ok()
        if operation.method == "post" or mode == GenerationMode.POSITIVE:  # the others have nothing to get wrong
            cases = given(operation.as_strategy(generation_mode=mode))
            seed(SEED)(settings(max_examples=EXAMPLES, **options)(cases(attempt)))()
    print(dict(statuses))
    assert statuses[200] and statuses[400]
    server.wait_until_idle()
    assert_metrics_consistent(server.metrics())
