"""Tests that an exception in the HTTP process, such as a failed allocation, fails only its own request."""

from unittest import mock

import pytest

from rorqual.frontend.output_processor import OutputProcessor
from rorqual.frontend.prompts import PromptEncoder
from rorqual.server.api.openai.response import CompletionResponseBuilder
from rorqual.server.api.service import ApiService
from tests.support.servers import parse_events


@pytest.fixture
def server(scripted_v4):
    scripted_v4.set_replies()
    return scripted_v4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("owner", "method", "exception"),
    [
        (ApiService, "prepare_completion", RuntimeError("can't start new thread")),
        (OutputProcessor, "process", MemoryError()),
        (CompletionResponseBuilder, "_build_choice_fields", MemoryError()),
    ],
)
def test_out_of_memory_error_names_a_setting_to_lower(server, owner, method, exception, stream):
    with mock.patch.object(owner, method, side_effect=exception):
        response = server.post("completions", prompt="a", stream=stream)

    # A stream that has already sent its status reports the error in its last event.
    body = parse_events(response)[-1] if response.status_code == 200 else response.json()
    assert body["error"]["code"] == 503
    assert "out of host memory" in body["error"]["message"]
    assert "max_num_queued_reqs" in body["error"]["message"]
    assert server.post("completions", prompt="a").status_code == 200


def test_out_of_memory_error_while_tokenizing_is_explained(server):
    with mock.patch.object(PromptEncoder, "encode", side_effect=MemoryError):
        response = server.post("/tokenize", prompt="a")
    assert response.status_code == 503
    assert "ran out of host memory while allocating this request" in response.text
    assert server.post("completions", prompt="a").is_success


def test_bug_in_output_processing_fails_only_its_own_request(server):
    with mock.patch.object(OutputProcessor, "process", side_effect=ZeroDivisionError):
        response = server.post("completions", prompt="a", n=2)
    assert "cannot be read" in response.json()["error"]["message"]
    assert server.post("completions", prompt="a").is_success
