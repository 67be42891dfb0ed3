"""Claude Code's billing header changes with every request, so no route lets it reach the prompt as system text."""

import pytest

HEADER = "x-anthropic-billing-header: cch=1a2b3;"
QUESTION = {"role": "user", "content": f"{HEADER}\nHi"}


@pytest.mark.parametrize(
    ("route", "build_body"),
    [
        ("messages", lambda text: {"system": text, "messages": [QUESTION], "max_tokens": 5}),
        ("messages", lambda text: {"messages": [QUESTION, {"role": "system", "content": text}], "max_tokens": 5}),
        ("chat/completions", lambda text: {"messages": [{"role": "system", "content": text}, QUESTION]}),
        ("responses", lambda text: {"instructions": text, "input": [QUESTION]}),
        ("responses", lambda text: {"input": [{"role": "developer", "content": text}, QUESTION]}),
    ],
)
@pytest.mark.parametrize("server_name", ["scripted_v4", "scripted_v41", "scripted_llama"])
def test_the_prompt_is_that_of_the_system_text_without_the_header(request, server_name, route, build_body):
    server = request.getfixturevalue(server_name)
    server.post(route, **build_body("You fix bugs.")).raise_for_status()
    expected = server.last_prompt

    server.post(route, **build_body(f"{HEADER}\nYou fix bugs.")).raise_for_status()
    assert server.last_prompt == expected
    assert QUESTION["content"] in expected


@pytest.mark.parametrize(
    ("route", "part_type", "build_body"),
    [
        ("messages", "text", lambda parts: {"system": parts, "messages": [QUESTION], "max_tokens": 5}),
        ("chat/completions", "text", lambda parts: {"messages": [{"role": "system", "content": parts}, QUESTION]}),
        ("responses", "input_text", lambda parts: {"input": [{"role": "system", "content": parts}, QUESTION]}),
    ],
)
def test_a_part_that_is_only_the_header_is_dropped(scripted_v4, route, part_type, build_body):
    parts = [{"type": part_type, "text": text} for text in (HEADER, "You fix bugs.")]
    scripted_v4.post(route, **build_body(parts)).raise_for_status()
    assert scripted_v4.last_prompt.startswith("<｜begin▁of▁sentence｜>You fix bugs.<｜User｜>")
