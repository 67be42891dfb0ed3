"""Replays the requests that real clients have sent, on V4 and V4.1. `make record-agents` records them anew."""

import json
import re

import pytest

from rorqual.frontend.prompts import PromptEncoder
from tests.agents.hits import check_hits, get_messages
from tests.agents.recordings import FILLER, RECORDINGS_FOLDER, Scrubber, read_recording
from tests.agents.server import Reply, run_agent_server
from tests.support.tokenizers import BOS

MAX_MODEL_LEN = 60_000
RECORDINGS = sorted(RECORDINGS_FOLDER.glob("*.json"))
IMAGE_BLOCK = re.compile(r'"type": "(image|input_image|image_url)"')


@pytest.fixture(scope="module", params=["v4", "v4.1"])
def shared_server(request, tmp_path_factory):
    with run_agent_server(tmp_path_factory.mktemp("model"), MAX_MODEL_LEN, request.param) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    return shared_server


def replay(server, request):
    """Sends a recorded request, to which the model gives the recorded reply. Returns the `Exchange`."""
    server.model = lambda exchange: Reply(**request["reply"])
    body = lengthen_last_text(request["body"]) if request["exceeds_context"] else request["body"]
    server.http.request(request["method"], request["path"], headers=request["headers"], json=body)
    return server.exchanges[-1]


def lengthen_last_text(body):
    """Makes a conversation that filler has shortened too long again. One without filler has too high a token limit."""
    field = "messages" if "messages" in body else "input"
    history = json.dumps(body[field])
    texts = FILLER.findall(history)
    if not texts:
        return body
    return body | {field: json.loads(history.replace(texts[-1], "0" * MAX_MODEL_LEN))}


def assert_history_in_prompt(exchange):
    history = json.dumps([exchange.body.get("system"), get_messages(exchange.body)])
    for text in FILLER.findall(history):
        assert text in exchange.prompt
    assert exchange.prompt.count("[Unsupported Image]") == len(IMAGE_BLOCK.findall(history))


def assert_calls_in_response(exchange):
    """Finds the calls in a response of any API, whole or streamed, as the objects that have a name and arguments."""
    names = set()

    def collect_name(json_object):
        if "name" in json_object and json_object.keys() & {"arguments", "input"}:
            names.add(json_object["name"])
        return json_object

    for json_text in re.findall(rb"^(?:data: )?(\{.*)", exchange.response, re.MULTILINE):
        json.loads(json_text, object_hook=collect_name)
    assert names == {name.rpartition("::")[-1] for name, _ in exchange.reply.calls}


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_a_recorded_client_is_served(server, path):
    for request in read_recording(path):
        exchange = replay(server, request)

        assert exchange.status == request["status"], exchange.response
        assert exchange.exceeds_context == request["exceeds_context"]
        assert (exchange.reply is None) == (request["reply"] is None)
        if exchange.reply and "prompt" not in exchange.body:
            assert_history_in_prompt(exchange)
            assert_calls_in_response(exchange)
    check_hits(server)


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_a_prompt_format_that_changes_earlier_text_is_caught(server, monkeypatch, agent):
    encode_chat = PromptEncoder.encode_chat

    def encode_with_changed_token(self, *arguments):
        prompt = encode_chat(self, *arguments)
        prompt.token_ids[-2 * server.prefix_match_unit] = BOS
        return prompt

    monkeypatch.setattr(PromptEncoder, "encode_chat", encode_with_changed_token)
    requests = read_recording(RECORDINGS_FOLDER / f"{agent}-tools.json")
    for request in [request for request in requests if request["reply"] and request["reply"]["calls"]][:2]:
        replay(server, request)

    with pytest.raises(AssertionError, match="has lost a hit"):
        check_hits(server)


def test_scrubbing_keeps_the_structure_and_which_texts_are_equal():
    prose = "A long instruction. " * 10
    schema = {"description": "A short one.", "properties": {"description": {"type": "string", "maxLength": 5}}}
    body = {"texts": [prose, prose + "!", prose], "schema": schema, "path": "/home/me/a.py", "id": "call_" + "1f" * 16}

    assert Scrubber("/home/me").scrub(body) == {
        "texts": ["Text 0.", "Text 1.", "Text 0."],
        "schema": schema | {"description": "Text 2."},
        "path": "/a.py",
        "id": "call_id0",
    }
