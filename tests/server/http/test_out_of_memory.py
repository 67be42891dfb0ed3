"""An allocation that fails in the HTTP process costs one request, whose error says what to lower."""

import pytest

from rorqual.frontend.output_processor import OutputProcessor
from rorqual.server.api.openai.response import CompletionResponseBuilder
from rorqual.server.api.service import ApiService
from tests.support.scripted import run_scripted_server, write_deepseek_text_files
from tests.support.servers import parse_events


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_scripted_server(write_deepseek_text_files(tmp_path_factory.mktemp("model"))) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("owner", "method", "failure"),
    [
        (ApiService, "completion", RuntimeError("can't start new thread")),
        (OutputProcessor, "advance", MemoryError()),
        (CompletionResponseBuilder, "_build_choice_fields", MemoryError()),
    ],
)
def test_the_error_names_a_setting_and_the_server_goes_on(server, monkeypatch, owner, method, failure, stream):
    def fail(*arguments):
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, fail)
        response = server.post("completions", prompt="a", stream=stream)
    error = (parse_events(response)[-1] if response.status_code == 200 else response.json())["error"]
    assert error["code"] == 503
    assert "out of host memory" in error["message"]
    assert "max_num_queued_reqs" in error["message"]
    assert server.post("completions", prompt="a").status_code == 200
