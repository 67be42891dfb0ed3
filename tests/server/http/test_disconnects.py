"""A client that leaves stops its work, whether that is queued, in prefill or in decode."""

import itertools

import pytest

from tests.support.servers import wait_until

LONG = 40_000  # tokens: 1,250 steps of prefill, or 40,000 of decode
SALTS = itertools.count()


def open_request(server, prompt_tokens=1, **options):
    body = {"prompt": [5] * prompt_tokens, "max_tokens": LONG, "ignore_eos": True, "cache_salt": str(next(SALTS))}
    return server.open_request("completions", **body | options)


def wait_for(server, running, waiting=0):
    def load():
        now = server.health()
        return (now["running"], now["waiting"]) == (running, waiting) and (running or not now["used_pages"]) and now

    return wait_until(load)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("n", [1, 3])
def test_closed_requests_stop(server, stream, n):
    for _ in range(25):
        first_step = wait_for(server, running=0)["steps"]
        decoding = open_request(server, stream=stream)
        wait_for(server, running=1)
        prefilling = open_request(server, LONG, stream=stream)
        wait_for(server, running=2)
        queued = open_request(server, stream=stream, n=n)
        wait_for(server, running=2, waiting=n)

        queued.close()
        wait_for(server, running=2)
        prefilling.close()
        wait_for(server, running=1)
        several = open_request(server, stream=stream, n=n)
        wait_for(server, running=2, waiting=n - 1)
        decoding.close()
        several.close()
        assert wait_for(server, running=0)["steps"] - first_step < LONG  # so none ran to its end

    steps = server.health()["steps"]
    assert server.post("completions", prompt="next", max_tokens=1).json()["usage"]["completion_tokens"] == 1
    assert server.health()["steps"] - steps <= 2


def test_a_stop_string_ends_the_work_of_a_client_that_reads_nothing(server):
    steps = wait_for(server, running=0)["steps"]
    [x] = server.post("completions", prompt="x", return_token_ids=True).json()["choices"][0]["prompt_token_ids"]
    connection = open_request(server, stream=True, logit_bias={x: 100}, stop="x" * 50)
    wait_until(lambda: server.health()["steps"] >= steps + 50)
    assert wait_for(server, running=0)["steps"] - steps < LONG
    connection.close()
