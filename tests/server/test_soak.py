"""2,000 mixed requests from 200 clients, in a cache that is too small for them."""

import asyncio
import json
import random
import re
from collections import Counter

import aiohttp
import psutil
import pytest

from tests.support.checkpoints import speculative_options, write_deepseek_chat
from tests.support.driving import EXHAUSTIVE
from tests.support.servers import assert_metrics_consistent, run_server, wait_until, write_chat_model

CLIENTS, ROUNDS, TURNS = 200, 5, 2
SALTS = [letter * 16_000 for letter in "abc"]  # long, so that a request which is never freed shows in the memory
MOST_GROWTH = 10 << 20  # the allocator moves a reading by up to 7 MiB; the salts of the last three rounds are 14
PARAMETERS = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
GRAMMARS = [{"regex": "[ab]{3}"}, {"choice": ["aab", "bbb"]}, {"json": {"enum": ["a", "b"]}}]
BAD = [
    ("/v1/completions", '{"prompt": "a", "temperature": NaN}', 400),
    ("/v1/completions", '{"prompt": ""}', 400),
    ("/v1/completions", '{"prompt": "a", "structured_outputs": {"regex": "("}}', 400),
    ("/v1/completions", json.dumps({"prompt": [5] * 3000}), 400),
    ("/v1/chat/completions", '{"messages": [', 400),
    ("/v1/messages", "[" * 1000, 400),
    ("/v1/responses", '{"input": "a", "model": "other"}', 404),
    ("/tokenize", " " * 70_000, 413),
]


def generation(rng):
    """A route, and a body for it."""
    text = rng.choice("xyz") * 24 + "".join(rng.choices("abcdef", k=rng.randrange(1, 16)))
    chat, tokens = [{"role": "user", "content": text}], rng.randrange(1, 24)
    tool = {"tools": [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]}
    options = {"max_tokens": tokens, "stream_options": {"include_usage": True}}
    kinds = [
        (4, "completions", {"prompt": text, "n": rng.choice([1, 1, 3]), "stop": ["a", "b"], **options}),
        (4, "completions", {"prompt": [text, text + "!"], "logprobs": 2, "echo": rng.random() < 0.2, **options}),
        (4, "completions", {"prompt": text, "structured_outputs": rng.choice(GRAMMARS), **options, "max_tokens": 8}),
        (8, "chat/completions", {"messages": chat, **options}),
        (0.5, "chat/completions", {"messages": chat, "tool_choice": "required", **tool, **options}),
        (4, "messages", {"messages": chat, "max_tokens": tokens}),
        (4, "responses", {"input": text, "max_output_tokens": tokens}),
    ]
    [(_, route, body)] = rng.choices(kinds, [kind[0] for kind in kinds])
    return f"/v1/{route}", body | {"stream": rng.random() < 0.6, "cache_salt": rng.choice(SALTS)}


def sequences_in(body):
    return body.get("n", 1) * (len(body["prompt"]) if isinstance(body.get("prompt"), list) else 1)


def usage_in(text):
    """Prompt and output tokens, in any of the three dialects. A stream's last figures hold."""

    def last(*names):
        return int((re.findall(f'"(?:{"|".join(names)})":(\\d+)', text) or [0])[-1])

    prompt = last("prompt_tokens", "input_tokens") + last("cache_read_input_tokens")
    return prompt, last("completion_tokens", "output_tokens")


async def answered(session, rng, tally):
    path, body = generation(rng)
    async with session.post(path, json=body) as response:
        text = await response.text()
    assert response.status == 200 and '"error":{' not in text.replace(" ", ""), text
    assert not body["stream"] or re.search(r"\[DONE]|message_stop|response\.(in)?complete", text), text
    if "structured_outputs" in body and not body["stream"]:
        assert re.fullmatch('[ab]{3}|"[ab]"', json.loads(text)["choices"][0]["text"]), text
    prompt, output = usage_in(text)
    tally.update(sequences=sequences_in(body), prompt=prompt, output=output)


async def abandoned(session, rng, tally):
    """It leaves while sending, while queued, or after its first bytes."""
    path, body = generation(rng)
    tally.update(left=sequences_in(body), left_output=24 * sequences_in(body))
    if rng.random() < 0.2:
        async with session.get("/health") as response:
            _, writer = await asyncio.open_connection(response.url.host, response.url.port)
        writer.write(b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n\r\n{" % path.encode())
        writer.close()
        return await writer.wait_closed()
    async with session.post(path, json=body | {"stream": True}) as response:
        assert response.status == 200
        tally["surely_left"] += sequences_in(body)
        if rng.random() < 0.7:
            await response.content.readany()
        response.close()


async def refused(session, rng, tally):
    path, data, status = rng.choice(BAD)
    async with session.post(path, data=data, headers={"content-type": "application/json"}) as response:
        assert (response.status, "error" in await response.json()) == (status, True)
    tally["refused"] += 1


async def other(session, rng, tally):
    choices = [
        (3, "POST", "/tokenize", {"prompt": "hello"}),
        (3, "POST", "/detokenize", {"tokens": [40, 41]}),
        (3, "POST", "/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a"}]}),
        (1, "POST", "/reset_prefix_cache", None),
        *((2, "GET", path, None) for path in ("/health", "/metrics", "/v1/models")),
    ]
    [(_, method, path, body)] = rng.choices(choices, [choice[0] for choice in choices])
    async with session.request(method, path, json=body) as response:
        assert response.status == 200 and await response.read()


async def one_round(url, number, tally):
    async def client(rng):
        async with aiohttp.ClientSession(url) as session:
            # Nobody leaves in the first round, so its counters must agree exactly.
            for act in rng.choices([answered, abandoned, refused, other], [12, 4 if number else 0, 2, 2], k=TURNS):
                await act(session, rng, tally)
                tally["requests"] += 1

    await asyncio.gather(*(client(random.Random(number * CLIENTS + index)) for index in range(CLIENTS)))


@pytest.mark.parametrize("family", ["llama", "v4", "v4.1"][: 3 if EXHAUSTIVE else 1])
def test_soak(tmp_path, family):
    flags = ["--max-model-len", 2048, "--max-body-bytes", "64K", "--max-num-seqs", 128]
    if family == "llama":
        speculation = json.dumps(speculative_options("ngram", 2)["speculative_config"])
        flags += [write_chat_model(tmp_path), "--kv-cache-memory-bytes", "1200K", "--speculative-config", speculation]
    else:
        small, cache = ({"num_hidden_layers": 2, "compress_ratios": [0, 4]}, "600K") if family == "v4" else ({}, "3M")
        flags += [write_deepseek_chat(tmp_path, family, **small), "--kv-cache-memory-bytes", cache]
        flags += ["--block-size", 16]  # so that short replies outgrow their pages
    with run_server(*flags) as server:
        processes, tally, memory = [psutil.Process(server.process.pid), server.engine_core], Counter(), []
        for number in range(ROUNDS):
            asyncio.run(one_round(str(server.http.base_url), number, tally))
            server.wait_until_idle()
            assert_metrics_consistent(counts := server.metrics())
            ended = {reason: counts["request_success_total", reason] for reason in ("stop", "length", "abort", "error")}
            assert tally["surely_left"] <= sum(ended.values()) - tally["sequences"] <= tally["left"]
            assert ended["abort"] <= tally["left"] and ended["error"] == 0
            assert 0 <= counts["generation_tokens_total"] - tally["output"] <= tally["left_output"]
            assert 0 <= counts["prompt_tokens_total"] - tally["prompt"] <= 2048 * tally["left"]
            failures = (n for key, n in counts.items() if key[0] == "http_requests_total" and key[2] != "200")
            assert sum(failures) == tally["refused"]
            memory.append([process.memory_info().rss for process in processes])

        print(dict(tally), ended, server.health(), [[size >> 20 for size in sizes] for sizes in memory])
        assert tally["requests"] == 2000 and ended["abort"] and ended["stop"] and ended["length"]
        assert counts["num_preemptions_total"] and counts["prefix_cache_hits_total"]
        for sizes in zip(*memory, strict=True):
            assert sizes[-1] - max(sizes[:2]) < MOST_GROWTH, memory

        wait_until(lambda: re.search(r"Prefill [\d.]+ tokens/s, output", server.log.read_text()))
        server.process.terminate()
        assert server.process.wait() == 0 and "Requests in flight: 0," in server.log.read_text()
