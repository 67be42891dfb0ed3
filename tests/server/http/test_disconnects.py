"""Tests that a disconnect aborts a request's sequences, whether they are queued, in prefill or in decode."""

import uuid
from contextlib import closing

import pytest

from tests.support.servers import wait_until

# This many tokens take 1,250 steps to prefill, or 40,000 steps to decode.
LONG_LEN = 40_000


def open_long_request(server, prompt_len=1, **fields):
    """Starts a request that generates `LONG_LEN` tokens and cannot hit the prefix cache."""
    body = {"prompt": [5] * prompt_len, "max_tokens": LONG_LEN, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    return server.open_request("completions", **body, **fields)


def wait_for_load(server, running, waiting=0):
    def has_load():
        stats = server.health()
        return (stats["running"], stats["waiting"]) == (running, waiting)

    wait_until(has_load)


def count_steps_when_idle(server):
    server.wait_until_idle()
    return server.health()["steps"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("num_rounds", [2, pytest.param(25, marks=pytest.mark.slow)])
def test_disconnect_aborts_the_sequences(server, stream, n, num_rounds):
    # The server runs two sequences at a time.
    for _ in range(num_rounds):
        first_step = count_steps_when_idle(server)
        decoding = open_long_request(server, stream=stream)
        wait_for_load(server, running=1)
        prefilling = open_long_request(server, prompt_len=LONG_LEN, stream=stream)
        wait_for_load(server, running=2)
        queued = open_long_request(server, stream=stream, n=n)
        wait_for_load(server, running=2, waiting=n)

        queued.close()
        wait_for_load(server, running=2)
        prefilling.close()
        wait_for_load(server, running=1)

        partly_running = open_long_request(server, stream=stream, n=n)
        wait_for_load(server, running=2, waiting=n - 1)
        decoding.close()
        partly_running.close()
        # A sequence that had run to its end would have taken `LONG_LEN` steps.
        assert count_steps_when_idle(server) - first_step < LONG_LEN

    first_step = server.health()["steps"]
    assert server.post("completions", prompt="next", max_tokens=1).json()["usage"]["completion_tokens"] == 1
    assert server.health()["steps"] - first_step <= 2


def test_stop_string_ends_a_sequence_whose_client_reads_nothing(server):
    first_step = count_steps_when_idle(server)
    [x_id] = server.post("/tokenize", prompt="x").json()["tokens"]
    with closing(open_long_request(server, stream=True, logit_bias={x_id: 100}, stop="x" * 50)):
        wait_until(lambda: server.health()["steps"] >= first_step + 50)
        assert count_steps_when_idle(server) - first_step < LONG_LEN
