"""The tool call parsers read each character only once, however an output is cut into tokens."""

import json
import random
import re
from itertools import pairwise
from unittest.mock import Mock

import pytest

from rorqual.text.tools import dsml_call
from rorqual.text.tools.dsml_lexer import DSML_TOKEN
from rorqual.text.tools.dsml_parser import DsmlParser
from rorqual.text.tools.hermes import CLOSE_TAG, OPEN_TAG, HermesParser
from rorqual.text.tools.json_strings import JsonStringMasker
from tests.support.allocations import measure_peak_bytes
from tests.support.tokenizers import collect_parts, render_dsml_calls

LONG_LEN = 200_000
LONG_TEXT = "x" * LONG_LEN
# The argument of this call contains an escaped quote, the closing tag and an escaped backslash.
HERMES_CALL_JSON = '{"name": "f", "arguments": {"a": "x\\"</tool_call>\\\\"}}'
DSML_CALL_START = f'\n\n<{DSML_TOKEN}tool_calls>\n<{DSML_TOKEN}invoke name="f">\n'
DSML_PARAMETER_START = f"{DSML_CALL_START}<{DSML_TOKEN}parameter"


def create_dsml_parser():
    return DsmlParser(functions=[])


def feed(parser, text):
    """Pushes `text` into a parser, with each DSML token as an added token, and returns the emitted parts."""
    first_text, *texts_after_token = text.split(DSML_TOKEN)
    parts = parser.push(first_text)
    for text_after_token in texts_after_token:
        parts += parser.push_added_token(DSML_TOKEN)
        parts += parser.push(text_after_token)
    return parts


def split_randomly(text, rng):
    offsets = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
    return [text[start:end] for start, end in pairwise([0, *offsets, len(text)])]


@pytest.mark.parametrize(
    ("create_parser", "long_prefix", "token_text"),
    [
        pytest.param(HermesParser, f'{OPEN_TAG}{{"a": "{LONG_TEXT}', "x", id="string"),
        pytest.param(HermesParser, f'{OPEN_TAG}{{"a": "{LONG_TEXT}', CLOSE_TAG, id="tag in a string"),
        pytest.param(HermesParser, OPEN_TAG + "1, " * LONG_LEN, "1", id="list"),
        pytest.param(HermesParser, "a" + "\n" * LONG_LEN, "\n", id="whitespace"),
        pytest.param(HermesParser, " " * LONG_LEN + OPEN_TAG, "x", id="whitespace before a call"),
        pytest.param(
            create_dsml_parser, f'{DSML_PARAMETER_START} name="a" string="true">{LONG_TEXT}', "}", id="dsml string"
        ),
        pytest.param(
            create_dsml_parser, f'{DSML_PARAMETER_START} name="a" string="false">{LONG_TEXT}', "}", id="dsml json"
        ),
        pytest.param(create_dsml_parser, f'{DSML_PARAMETER_START} name="{LONG_TEXT}', "}", id="dsml name"),
        pytest.param(create_dsml_parser, f'{DSML_CALL_START}{{"a": "{LONG_TEXT}', "}", id="dsml body"),
        pytest.param(create_dsml_parser, "a" + "\n" * LONG_LEN, "\n", id="dsml newlines"),
    ],
)
def test_a_token_does_not_copy_the_text_before_it(create_parser, long_prefix, token_text):
    parser = create_parser()
    feed(parser, long_prefix)
    assert measure_peak_bytes(lambda: [parser.push(token_text) for _ in range(10)]) < LONG_LEN // 10


def test_a_call_with_many_objects_is_parsed_only_once(monkeypatch):
    is_json = Mock(wraps=dsml_call.is_json)
    monkeypatch.setattr(dsml_call, "is_json", is_json)
    arguments = {f"key{i}": {"brace": "}"} for i in range(200)}

    parts = feed(create_dsml_parser(), render_dsml_calls(("f", arguments)))

    assert collect_parts(parts).calls == [("f", arguments)]
    num_parsed_chars = sum(len(call.args[0]) for call in is_json.call_args_list)
    assert num_parsed_chars < len(json.dumps(arguments))


def test_strings_are_masked_however_the_text_is_split():
    # This matches a JSON string, which may be left open at the end of the text.
    string_pattern = re.compile(r'(?s)"(?:[^"\\]|\\.)*(?:"|\\?\Z)')
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices('""\\\\a{\n', k=16))
        expected = string_pattern.sub(lambda match: '"' * len(match[0]), text)
        masker = JsonStringMasker()
        assert "".join(masker.mask(piece) for piece in split_randomly(text, rng)) == expected


def parse_hermes_reference(text, is_truncated):
    """Parses a whole text in which only `HERMES_CALL_JSON` is a valid call. Returns the content and the call count."""
    tags_pattern = re.compile(rf'(?s){OPEN_TAG}((?:"(?:[^"\\]|\\.)*+"|[^"])*?){CLOSE_TAG}')
    content = ""
    num_calls = 0
    is_after_call = False

    while OPEN_TAG in text:
        match = tags_pattern.match(text, text.index(OPEN_TAG))
        if not match:
            break
        is_after_call = match[1].strip() == HERMES_CALL_JSON
        if is_after_call:
            content += text[: match.start()].rstrip()
            num_calls += 1
        else:
            content += text[: match.end()]
        text = text[match.end() :]

    # The rest of the text may have an opening tag that is never closed.
    before_tag, open_tag, after_tag = text.partition(OPEN_TAG)
    if open_tag and is_truncated:
        return content + before_tag.rstrip(), num_calls
    if open_tag and after_tag.strip() == HERMES_CALL_JSON:
        return content + before_tag.rstrip(), num_calls + 1

    is_dropped_after_call = OPEN_TAG.startswith(text.lstrip()) if is_truncated else not text.strip()
    if is_after_call and is_dropped_after_call:
        return content, num_calls
    return content + text, num_calls


def test_the_streaming_hermes_parser_matches_a_parser_of_the_whole_text():
    fragments = [OPEN_TAG, OPEN_TAG + HERMES_CALL_JSON, OPEN_TAG + HERMES_CALL_JSON + CLOSE_TAG, CLOSE_TAG]
    fragments += [" ", "\n", "a", '"', "\\", "<", "<tool", "</tool"]
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 7)))
        is_truncated = rng.random() < 0.5

        parser = HermesParser()
        parts = [part for piece in split_randomly(text, rng) for part in parser.push(piece)]
        parsed = collect_parts(parts + parser.finish(is_truncated))

        expected_content, expected_num_calls = parse_hermes_reference(text, is_truncated)
        assert parsed.content == expected_content, text
        assert len(parsed.calls) == expected_num_calls, text
