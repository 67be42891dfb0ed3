"""Grammars across the boundary between the server's processes."""

import re
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import parse_events

PATTERN = r"(hello|END!|中文){2} [0-9]{3}"


def test_a_grammar_that_crashes_llguidance_or_fails_in_mid_reply_costs_only_its_own_request(server):
    chain = "start: a0\n" + "".join(f'a{at}: a{at + 1} "x"\n' for at in range(20_000)) + 'a20000: "b"'
    wide = 'start: "hello" wide\nwide: ' + " | ".join(f'"x" "{number}"' for number in range(2100))

    def ask(form, **more):
        return server.post("completions", prompt="hello", max_tokens=40, structured_outputs=form, **more)

    with ThreadPoolExecutor() as threads:
        deep, failed = (threads.submit(ask, {"grammar": lark}) for lark in (chain, wide))
        whole, streamed = ask({"regex": PATTERN}, n=3), ask({"regex": PATTERN}, stream=True)
    texts = [choice["text"] for choice in whole.json()["choices"]]
    texts.append("".join(event["choices"][0]["text"] for event in parse_events(streamed)))
    assert len(texts) == 4 and all(re.fullmatch(PATTERN, text) for text in texts)
    for response, cause in (deep.result(), "lead too deep"), (failed.result(), "failed in mid-reply"):
        assert response.status_code == 400 and cause in response.json()["error"]["message"]
    server.wait_until_idle()
