"""Tests grammars on a real server, where they pass from the HTTP process to the engine core."""

import re
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import parse_events

PATTERN = r"(hello|END!|中文){2} [0-9]{3}"


def build_deep_grammar(depth=20_000):
    """Returns a chain of rules that overflows llguidance's stack when it is compiled."""
    rules = [f'a{level}: a{level + 1} "x"' for level in range(depth)]
    return "\n".join(["start: a0", *rules, f'a{depth}: "b"'])


def build_wide_grammar(width=2100):
    """Returns a grammar that compiles, but exceeds llguidance's limits once "hello" has been generated."""
    alternatives = " | ".join(f'"x" "{number}"' for number in range(width))
    return f'start: "hello" wide\nwide: {alternatives}'


def test_crashing_or_failing_grammar_affects_only_its_own_request(server):
    def complete(structured_outputs, **fields):
        return server.post(
            "completions", prompt="hello", max_tokens=40, structured_outputs=structured_outputs, **fields
        )

    with ThreadPoolExecutor() as pool:
        deep = pool.submit(complete, {"grammar": build_deep_grammar()})
        wide = pool.submit(complete, {"grammar": build_wide_grammar()})
        full = complete({"regex": PATTERN}, n=3)
        streamed = complete({"regex": PATTERN}, stream=True)

    texts = [choice["text"] for choice in full.json()["choices"]]
    texts.append("".join(event["choices"][0]["text"] for event in parse_events(streamed)))
    assert len(texts) == 4
    for text in texts:
        assert re.fullmatch(PATTERN, text)

    assert deep.result().status_code == 400
    assert "lead too deep" in deep.result().json()["error"]["message"]
    assert wide.result().status_code == 400
    assert "failed in mid-reply" in wide.result().json()["error"]["message"]
    server.wait_until_idle()
