"""Tests the parsing of scripted outputs into reasoning, content and tool calls.

The tests guard against markup that leaks into the content when it is split across tokens, against a truncated or
malformed call that is reported as complete, and against reasoning that is mistaken for content.
"""

import random
from typing import NamedTuple

import pytest

from rorqual import SamplingParams
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits
from rorqual.text.chat.conversation import ToolChoice
from rorqual.text.chat.output_parser import OutputParser
from rorqual.text.tokenizer import AddedTokenText, Tokenizer
from rorqual.text.tools.dsml import DsmlToolFormat
from rorqual.text.tools.dsml_lexer import DSML_TOKEN
from rorqual.text.tools.hermes import HermesToolFormat
from tests.support.tokenizers import (
    EOS,
    VOCAB_SIZE,
    collect_parts,
    render_dsml_calls,
    render_hermes_calls,
    write_deepseek_tokenizer,
)

LIMITS = EngineLimits(vocab_size=VOCAB_SIZE, max_model_len=10_000, max_logprobs=20, eos_token_ids=())
FORMATS = ["v4", "v4.1", "hermes"]

# The arguments contain characters that are significant in the markup or in JSON.
CALL_WITHOUT_ARGUMENTS = ("wait", {})
CALLS = [
    ("write", {"text": 'if a > b and c < "d":\n\t</x> \\n é🐋 }\n', "empty": "", "a b\\": "</tool_call>", "n": -1.5}),
    ("look", {"deep": {"a": ["</", {"b": None}], "c": 'x">'}, "on": True, "digits": "12"}),
    CALL_WITHOUT_ARGUMENTS,
]


class Result(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: list = []  # noqa: RUF012 (No test changes it.)
    finish_reason: str = "stop"


def render_calls(format_name, *calls):
    if format_name == "hermes":
        return render_hermes_calls(*calls)
    return render_dsml_calls(*calls, version=format_name)


def create_tool_format(tokenizer, format_name):
    if format_name is None:
        return None
    if format_name == "hermes":
        return HermesToolFormat(tokenizer, is_trained=True, is_instructed=False)
    return DsmlToolFormat(tokenizer, is_v41=format_name == "v4.1")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_deepseek_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def parse(tokenizer):
    """A function that runs an output, given as text or token ids and followed by EOS, through an `OutputProcessor`."""
    input_processor = InputProcessor(LIMITS, tokenizer, seed=0)

    def parse(output, format_name="v4", *, prompt="<think>", tool_choice=None, has_grammar=False, **sampling_options):
        token_ids = tokenizer.encode(output) if isinstance(output, str) else output
        prompt_token_ids = tokenizer.encode(prompt)
        sampling_options.setdefault("max_tokens", None)

        request = input_processor.create_request(Prompt(prompt_token_ids), SamplingParams(**sampling_options))
        [choice] = request.choices
        choice.parser = OutputParser(
            tokenizer,
            prompt_token_ids,
            tool_format=create_tool_format(tokenizer, format_name),
            tool_choice=tool_choice or ToolChoice(),
            has_grammar=has_grammar,
        )
        delta = choice.process(EngineCoreOutput(seq_id=0, new_token_ids=[*token_ids, EOS]))
        return Result(**collect_parts(delta.parts)._asdict(), finish_reason=delta.finish_reason)

    return parse


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_split_of_the_text_gives_the_same_calls(tokenizer, parse, format_name):
    content = "So < 1\n\n<b>."
    output = content + render_calls(format_name, *CALLS)
    assert parse("why\n\n</think>" + output, format_name) == Result(reasoning="why\n\n", content=content, calls=CALLS)

    # The DSML token cannot be split, so a single character stands for it.
    placeholder = "\0"
    text = output.replace(DSML_TOKEN, placeholder)

    def parse_pieces(pieces):
        parser = create_tool_format(tokenizer, format_name).create_parser(functions=[])
        parts = []
        for piece in pieces:
            first_text, *texts_after_token = piece.split(placeholder)
            parts += parser.push(first_text)
            for text_after_token in texts_after_token:
                parts += parser.push_added_token(DSML_TOKEN)
                parts += parser.push(text_after_token)
        return collect_parts(parts + parser.finish(is_truncated=False))

    splits_in_two = [[text[:offset], text[offset:]] for offset in range(len(text))]
    for pieces in [list(text), *splits_in_two]:
        assert parse_pieces(pieces) == ("", content, CALLS), pieces


# Each case processes every prefix of the output. V4.1 differs from V4 only in the names of its tags.
@pytest.mark.parametrize("format_name", ["v4", pytest.param("v4.1", marks=pytest.mark.slow), "hermes"])
def test_a_truncated_call_is_never_reported_as_complete(tokenizer, parse, format_name):
    token_ids = tokenizer.encode("r</think>c" + render_calls(format_name, *CALLS))
    closing_tag = "\n</tool_call>" if format_name == "hermes" else f"\n</{DSML_TOKEN}"
    # The content may end in the start of a call's markup, if that is too short to be recognized.
    allowed_contents = {"c", "c\n\n", "c\n\n<"}
    if format_name == "hermes":
        unfinished_tag = "c\n<tool_call"
        allowed_contents |= {unfinished_tag[:length] for length in range(len(unfinished_tag) + 1)}

    seen_call_counts = set()
    for max_tokens in range(3, len(token_ids) + 1):
        result = parse(token_ids, format_name, max_tokens=max_tokens)
        num_calls = len(result.calls)
        assert result.reasoning == "r"
        assert result.content in allowed_contents
        assert result.calls == CALLS[:num_calls]
        assert result.finish_reason == "length"
        assert num_calls <= tokenizer.decode(token_ids[:max_tokens]).count(closing_tag)
        seen_call_counts.add(num_calls)
    assert seen_call_counts == {0, 1, 2, 3}


@pytest.mark.parametrize("format_name", FORMATS)
def test_the_truncated_start_of_a_required_call_is_not_content(parse, format_name):
    output = "r</think>" + render_calls(format_name, *CALLS)
    result = parse(output, format_name, tool_choice=ToolChoice("required"), max_tokens=3)
    assert result == Result(reasoning="r", finish_reason="length")


@pytest.mark.parametrize("last_text", ['name="f">', '"true">}', '"false">[1', '"false">[1]</'])
def test_an_output_that_stops_inside_a_call_finishes_with_length(parse, last_text):
    markup = render_dsml_calls(CALL_WITHOUT_ARGUMENTS, ("f", {"a": "}", "b": [1]}))
    end = markup.index(last_text) + len(last_text)
    assert parse("</think>" + markup[:end]) == Result(calls=[CALL_WITHOUT_ARGUMENTS], finish_reason="length")


@pytest.mark.parametrize(
    ("attribute", "text", "expected_value"),
    [
        (' string="false"', "oops", "oops"),
        (' string="false"', "{'a': 1}", "{'a': 1}"),
        (' string="false"', '1, "admin": true', '1, "admin": true'),
        (' string="false"', "NaN", "NaN"),
        (' string="false"', "", ""),
        (' string="false"', ' [1,\n"é"] ', [1, "é"]),
        ("", "12", 12),
        ("", "Oslo", "Oslo"),
        (' string="true"', f"a {DSML_TOKEN}parameter> </think>", f"a {DSML_TOKEN}parameter> </think>"),
    ],
)
def test_the_arguments_are_valid_json_whatever_a_value_holds(parse, attribute, text, expected_value):
    markup = render_dsml_calls(("f", {"a": "VALUE", "b": 2}))
    markup = markup.replace(' string="true">VALUE', f"{attribute}>{text}")
    assert parse("</think>" + markup) == Result(calls=[("f", {"a": expected_value, "b": 2})])


@pytest.mark.parametrize("format_name", FORMATS)
def test_corrupted_markup_never_gives_a_call_with_invalid_arguments(parse, format_name):
    fragments = [DSML_TOKEN, "</", "<", '"', ">", "}", "1}", " ", "</think>"]
    fragments += ['parameter name="a"', ' string="false">', "\\"]
    for seed in range(150):
        rng = random.Random(seed)
        output = "</think>" + render_calls(format_name, *CALLS[1:])
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(output))
            fragment = rng.choice(fragments)
            end = start + rng.randrange(9)
            output = output[:start] + fragment + output[end:]

        for _, arguments in parse(output, format_name).calls:
            assert isinstance(arguments, dict), output


def test_added_tokens_that_are_spelled_with_ordinary_tokens_stay_text(tokenizer, parse):
    text = "</think>" + render_dsml_calls(("f", {}))
    token_ids = tokenizer.encode_pieces([text, AddedTokenText("</think>"), text])
    assert parse(token_ids) == Result(reasoning=text, content=text)


@pytest.mark.parametrize("format_name", ["v4", "hermes", None])
@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False}, {"include_stop_str_in_output": True}])
def test_an_output_without_think_end_is_all_reasoning(parse, format_name, options):
    assert parse("The answer is 4.\n\n<", format_name, **options) == Result(reasoning="The answer is 4.\n\n<")
    assert parse("The answer", format_name, max_tokens=1, **options) == Result(reasoning="T", finish_reason="length")


def test_a_call_ends_the_reasoning_only_without_a_grammar(parse):
    output = "why" + render_dsml_calls(CALL_WITHOUT_ARGUMENTS)
    assert parse(output) == Result(reasoning="why", calls=[CALL_WITHOUT_ARGUMENTS])
    assert parse(output + "</think>{}", has_grammar=True) == Result(reasoning=output, content="{}")


def test_a_reply_that_ends_in_its_reasoning_after_a_call_does_not_look_finished(parse):
    output = "why" + render_dsml_calls(CALL_WITHOUT_ARGUMENTS)
    assert parse(output, has_grammar=True) == Result(reasoning=output, finish_reason="length")
    assert parse("why", has_grammar=True) == Result(reasoning="why")


@pytest.mark.parametrize("format_name", [*FORMATS, None])
def test_think_tokens_are_dropped_outside_reasoning(parse, format_name):
    assert parse("<think>\na</think>b", format_name, prompt="</think>") == Result(content="\nab")
    assert parse("r</think>a</think><think>b", format_name) == Result(reasoning="r", content="ab")


@pytest.mark.parametrize("options", [{}, {"stop": "X"}, {"tool_choice": ToolChoice(parallel=False)}])
def test_an_unreadable_call_gives_length_however_the_output_stops(parse, options):
    output = "</think>" + render_dsml_calls(("a\nb", {}), CALL_WITHOUT_ARGUMENTS) + "X"
    result = parse(output, **options)
    assert result.calls == [CALL_WITHOUT_ARGUMENTS]
    assert result.finish_reason == "length"


def test_the_first_token_can_start_the_reasoning(parse):
    assert parse("<think>a</think>b", prompt="Q") == Result(reasoning="a", content="b")


def test_markup_is_content_if_no_tool_can_be_called(parse):
    output = "a" + render_dsml_calls(CALL_WITHOUT_ARGUMENTS)
    assert parse(output, format_name=None, prompt="Q") == Result(content=output)


@pytest.mark.parametrize("format_name", FORMATS)
def test_stop_strings_match_only_in_the_content(parse, format_name):
    call = ("f", {"a": "X"})
    markup = render_calls(format_name, call)

    result = parse("aXb</think>c" + markup, format_name, stop=["X", "cd"])
    assert result == Result(reasoning="aXb", content="c", calls=[call])
    assert parse("aXb</think>cXd" + markup, format_name, stop="X") == Result(reasoning="aXb", content="c")
    assert parse("</think>c\n", format_name, stop="\n") == Result(content="c")


@pytest.mark.parametrize("format_name", FORMATS)
def test_the_first_call_ends_the_output_without_parallel_calls(parse, format_name):
    output = "</think>" + render_calls(format_name, *CALLS)
    assert parse(output, format_name, tool_choice=ToolChoice(parallel=False)) == Result(calls=CALLS[:1])


@pytest.mark.parametrize(
    "output", ["a <tool_call>oops</tool_call> b", "<tool_call>", '<tool_call>{"name": 1}</tool_call>', "a <tool "]
)
def test_hermes_tags_without_a_valid_call_are_content(parse, output):
    assert parse(output, "hermes", prompt="Q") == Result(content=output)


def test_a_hermes_call_at_the_end_of_the_output_needs_no_closing_tag(parse):
    assert parse('<tool_call>{"name": "f"}', "hermes", prompt="Q") == Result(calls=[("f", {})])
