"""Failure kinds 18 and 19: scripted replies with reasoning and calls, split and cut off everywhere."""

import random

import pytest

from rorqual import SamplingParams
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits
from rorqual.text.chat.conversation import ToolChoice
from rorqual.text.chat.output_parser import OutputParser
from rorqual.text.tokenizer import AddedTokenText, Tokenizer
from rorqual.text.tools.dsml import DsmlToolFormat
from rorqual.text.tools.dsml_parser import DSML_TOKEN
from rorqual.text.tools.hermes import HermesToolFormat
from tests.support.tokenizers import (
    EOS,
    VOCAB_SIZE,
    collect_parts,
    render_dsml_calls,
    render_hermes_calls,
    write_deepseek_tokenizer,
)

CALLS = [
    ("write", {"text": 'if a > b and c < "d":\n\t</x> \\n é🐋 }\n', "empty": "", "a b\\": "</tool_call>", "n": -1.5}),
    ("look", {"deep": {"a": ["</", {"b": None}], "c": 'x">'}, "on": True, "digits": "12"}),
    ("wait", {}),
]


WRITERS = {
    "v4": render_dsml_calls,
    "v4.1": lambda *calls: render_dsml_calls(*calls, version="v4.1"),
    "json": render_hermes_calls,
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_deepseek_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def play(tokenizer):
    factory = InputProcessor(EngineLimits(VOCAB_SIZE, 10_000, 20, ()), tokenizer, seed=0)

    def play(script, syntax="v4", prompt="<think>", mode="auto", parallel=True, constrained=False, **options):
        """Returns the reasoning, the content, the finished calls and the finish reason."""
        tokens = [*(tokenizer.encode(script) if isinstance(script, str) else script), EOS]
        ids = tokenizer.encode(prompt)
        [choice] = factory.create_request(Prompt(ids), SamplingParams(**{"max_tokens": None} | options)).choices
        calls = (
            HermesToolFormat(tokenizer, True, False)
            if syntax == "json"
            else syntax and DsmlToolFormat(tokenizer, syntax == "v4.1")
        )
        choice.parser = OutputParser(tokenizer, ids, calls, ToolChoice(mode, None, parallel), constrained)
        reply = choice.process(EngineCoreOutput(0, tokens))
        return *collect_parts(reply.parts), reply.finish_reason

    return play


@pytest.mark.parametrize("syntax", WRITERS)
def test_every_split_gives_the_same_calls(tokenizer, play, syntax):
    script = "So < 1\n\n<b>." + WRITERS[syntax](*CALLS)
    assert play("why\n\n</think>" + script, syntax) == ("why\n\n", "So < 1\n\n<b>.", CALLS, "stop")

    def parse(stretches):
        parser = (
            HermesToolFormat(tokenizer, True, False) if syntax == "json" else DsmlToolFormat(tokenizer, False)
        ).create_parser()
        parts = []
        for first, *rest in (stretch.split("\0") for stretch in stretches):
            parts += parser.push(first)
            for text in rest:
                parts += parser.push_added_token(DSML_TOKEN) + parser.push(text)
        return collect_parts(parts + parser.finish(is_truncated=False))

    text = script.replace(DSML_TOKEN, "\0")  # the one token that cannot be split
    for stretches in [list(text), *([text[:n], text[n:]] for n in range(len(text)))]:
        assert parse(stretches) == ("", "So < 1\n\n<b>.", CALLS), stretches


@pytest.mark.parametrize("syntax", WRITERS)
def test_a_call_that_is_cut_off_is_never_complete(tokenizer, play, syntax):
    tokens = tokenizer.encode("r</think>c" + WRITERS[syntax](*CALLS))
    seen = set()
    for length in range(3, len(tokens) + 1):
        reasoning, content, calls, reason = play(tokens, syntax, max_tokens=length)
        assert (reasoning, reason, calls) == ("r", "length", CALLS[: len(calls)])
        assert content in {"c", "c\n\n", "c\n\n<"} or (syntax == "json" and "c\n<tool_call".startswith(content))
        written = tokenizer.decode(tokens[:length])
        assert len(calls) <= written.count("\n</tool_call>" if syntax == "json" else f"\n</{DSML_TOKEN}")
        seen.add(len(calls))
    assert seen == {0, 1, 2, 3}


@pytest.mark.parametrize("syntax", WRITERS)
def test_the_start_of_a_required_call_is_not_content(play, syntax):
    assert play("r</think>" + WRITERS[syntax](*CALLS), syntax, mode="required", max_tokens=3) == ("r", "", [], "length")


def test_a_reply_that_ends_inside_a_call_ends_with_length(play):
    script = render_dsml_calls(CALLS[2], ("f", {"a": "}", "b": [1]}))
    for end in ('name="f">', '"true">}', '"false">[1', '"false">[1]</'):
        assert play("</think>" + script[: script.index(end) + len(end)]) == ("", "", CALLS[2:], "length")


@pytest.mark.parametrize(
    ("attribute", "text", "value"),
    [
        (' string="false"', "oops", "oops"),
        (' string="false"', "{'a': 1}", "{'a': 1}"),
        (' string="false"', '1, "admin": true', '1, "admin": true'),
        (' string="false"', "NaN", "NaN"),
        (' string="false"', "", ""),
        (' string="false"', ' [1,\n"é"] ', [1, "é"]),
        ("", "12", 12),
        ("", "Oslo", "Oslo"),
        (' string="true"', f"a <{DSML_TOKEN}parameter> </think>", f"a <{DSML_TOKEN}parameter> </think>"),
    ],
)
def test_arguments_are_json_whatever_a_value_holds(play, attribute, text, value):
    script = render_dsml_calls(("f", {"a": "VALUE", "b": 2})).replace(' string="true">VALUE', f"{attribute}>{text}")
    assert play("</think>" + script) == ("", "", [("f", {"a": value, "b": 2})], "stop")


@pytest.mark.parametrize("syntax", WRITERS)
def test_damaged_markup_never_gives_a_broken_call(tokenizer, play, syntax):
    scraps = [
        DSML_TOKEN,
        "</",
        "<",
        '"',
        ">",
        "}",
        "1}",
        " ",
        "</think>",
        'parameter name="a"',
        ' string="false">',
        "\\",
    ]
    for seed in range(150):
        dice, script = random.Random(seed), "</think>" + WRITERS[syntax](*CALLS[1:])
        for _ in range(dice.randint(1, 4)):
            start = dice.randrange(len(script))
            script = script[:start] + dice.choice(scraps) + script[start + dice.randrange(9) :]
        _, _, calls, _ = play(script, syntax)
        assert all(isinstance(arguments, dict) for _, arguments in calls), script


def test_a_string_value_is_released_as_it_arrives(tokenizer):
    parser = DsmlToolFormat(tokenizer, False).create_parser()
    for text in render_dsml_calls(("f", {"a": "x"})).split(">x")[0].split(DSML_TOKEN):
        parser.push(text)
        if "parameter" not in text:
            parser.push_added_token(DSML_TOKEN)
    parser.push(">")
    assert [parser.push(text) for text in ('say "', "é\n")] == [[("arguments", 'say \\"')], [("arguments", "é\\n")]]


def test_markers_that_are_spelled_out_stay_text(tokenizer, play):
    quoted = "</think>" + render_dsml_calls(("f", {}))
    tokens = tokenizer.encode_pieces([quoted, AddedTokenText("</think>"), quoted])
    assert play(tokens) == (quoted, quoted, [], "stop")


@pytest.mark.parametrize("syntax", ["v4", "json", None])
@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False}, {"include_stop_str_in_output": True}])
def test_a_reply_that_never_closes_its_thinking_is_all_reasoning(play, syntax, options):
    assert play("The answer is 4.\n\n<", syntax, **options) == ("The answer is 4.\n\n<", "", [], "stop")
    assert play("The answer", syntax, max_tokens=1, **options) == ("T", "", [], "length")


def test_a_call_ends_the_reasoning_unless_a_grammar_waits_for_its_end(play):
    script = "why" + render_dsml_calls(CALLS[2])
    assert play(script) == ("why", "", CALLS[2:], "stop")
    assert play(script + "</think>{}", constrained=True) == (script, "{}", [], "stop")


def test_a_reply_that_is_not_thinking(play):
    assert play("\na</think>b", prompt="</think>") == ("", "\na</think>b", [], "stop")
    assert play("<think>a</think>b", prompt="Q") == ("a", "b", [], "stop")
    assert play("a" + render_dsml_calls(CALLS[2]), None, prompt="Q") == (
        "",
        "a" + render_dsml_calls(CALLS[2]),
        [],
        "stop",
    )


@pytest.mark.parametrize("syntax", WRITERS)
def test_stop_strings_act_on_the_content_alone(play, syntax):
    calls = WRITERS[syntax](("f", {"a": "X"}))
    assert play("aXb</think>c" + calls, syntax, stop=["X", "cd"]) == ("aXb", "c", [("f", {"a": "X"})], "stop")
    assert play("aXb</think>cXd" + calls, syntax, stop="X") == ("aXb", "c", [], "stop")
    assert play("</think>c\n", syntax, stop="\n") == ("", "c", [], "stop")


@pytest.mark.parametrize("syntax", WRITERS)
def test_without_parallel_calls_the_first_ends_the_reply(play, syntax):
    assert play("</think>" + WRITERS[syntax](*CALLS), syntax, parallel=False) == ("", "", CALLS[:1], "stop")


def test_tags_that_hold_no_call_are_content(play):
    for script in ("a <tool_call>oops</tool_call> b", "<tool_call>", '<tool_call>{"name": 1}</tool_call>', "a <tool "):
        assert play(script, "json", prompt="Q") == ("", script, [], "stop")
    assert play('<tool_call>{"name": "f"}', "json", prompt="Q") == ("", "", [("f", {})], "stop")
