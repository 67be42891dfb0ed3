"""The parsers of tool calls read each character once, however much they hold back."""

import json
import random
import re

import pytest

from rorqual.text.tools import dsml_parser
from rorqual.text.tools.dsml_parser import DSML_TOKEN, DsmlParser
from rorqual.text.tools.hermes import CLOSE_TAG, OPEN_TAG, HermesParser
from rorqual.text.tools.json_strings import JsonStringMasker
from tests.support.allocations import measure_peak_bytes
from tests.support.tokenizers import collect_parts, render_dsml_calls

LONG = 200_000
CALL = '{"name": "f", "arguments": {"a": "x\\"</tool_call>\\\\"}}'
INVOKE = f'\n\n<{DSML_TOKEN}tool_calls>\n<{DSML_TOKEN}invoke name="f">\n'


def feed(parser, text):
    first, *others = text.split(DSML_TOKEN)
    parts = parser.push(first)
    for other in others:
        parts += parser.push_added_token(DSML_TOKEN) + parser.push(other)
    return parts


def split(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize(
    ("parser", "start", "token"),
    [
        (HermesParser, f'{OPEN_TAG}{{"a": "{"x" * LONG}', "x"),
        (HermesParser, f'{OPEN_TAG}{{"a": "{"x" * LONG}', CLOSE_TAG),
        (HermesParser, f"{OPEN_TAG}{'1, ' * LONG}", "1"),
        (HermesParser, "a" + "\n" * LONG, "\n"),
        (HermesParser, " " * LONG + OPEN_TAG, "x"),
        (DsmlParser, f'{INVOKE}<{DSML_TOKEN}parameter name="a" string="true">{"x" * LONG}', "}"),
        (DsmlParser, f'{INVOKE}<{DSML_TOKEN}parameter name="a" string="false">{"x" * LONG}', "}"),
        (DsmlParser, f'{INVOKE}<{DSML_TOKEN}parameter name="{"x" * LONG}', "}"),
    ],
    ids=["string", "quoted tag", "list", "whitespace", "space before", "dsml string", "dsml json", "dsml name"],
)
def test_a_token_does_not_copy_what_came_before(parser, start, token):
    parser = parser()
    feed(parser, start)
    assert measure_peak_bytes(lambda: [parser.push(token) for _ in range(10)]) < LONG // 10


def test_a_call_with_many_objects_is_parsed_once(monkeypatch):
    parsed, is_json = [], dsml_parser._is_json
    monkeypatch.setattr(dsml_parser, "_is_json", lambda text: parsed.append(len(text)) or is_json(text))
    arguments = {f"key{n}": {"brace": "}"} for n in range(200)}
    assert collect_parts(feed(DsmlParser(), render_dsml_calls(("f", arguments))))[2] == [("f", arguments)]
    assert sum(parsed) < 2 * len(json.dumps(arguments))


def test_strings_are_masked_however_the_text_is_split():
    rng = random.Random(0)
    for _ in range(1000):
        text, masker = "".join(rng.choices('""\\\\a{\n', k=16)), JsonStringMasker()
        expected = re.sub(r'(?s)"(?:[^"\\]|\\.)*(?:"|\\?\Z)', lambda string: '"' * len(string[0]), text)
        assert "".join(map(masker.mask, split(text, rng))) == expected


def read_whole(text, cut_off):
    """The content, and the number of calls, in a text where only `CALL` makes a call."""
    content, calls, called = "", 0, False
    tagged = re.compile(rf'(?s){OPEN_TAG}((?:"(?:[^"\\]|\\.)*+"|[^"])*?){CLOSE_TAG}')
    while (start := text.find(OPEN_TAG)) >= 0 and (found := tagged.match(text, start)):
        called = found[1].strip() == CALL
        content += text[:start].rstrip() if called else text[: found.end()]
        calls += called
        text = text[found.end() :]
    before, opened, inside = text.partition(OPEN_TAG)
    if opened and (cut_off or inside.strip() == CALL):
        return content + before.rstrip(), calls + (not cut_off)
    dropped = called and (OPEN_TAG.startswith(text.lstrip()) if cut_off else not text.strip())
    return content + ("" if dropped else text), calls


def test_tagged_calls_match_a_reading_of_the_whole_text():
    rng = random.Random(0)
    fragments = [
        OPEN_TAG,
        OPEN_TAG + CALL,
        OPEN_TAG + CALL + CLOSE_TAG,
        CLOSE_TAG,
        " ",
        "\n",
        "a",
        '"',
        "\\",
        "<",
        "<tool",
        "</tool",
    ]
    for _ in range(2000):
        text, cut_off = "".join(rng.choices(fragments, k=rng.randint(1, 7))), rng.random() < 0.5
        parser = HermesParser()
        parts = [part for piece in split(text, rng) for part in parser.push(piece)] + parser.finish(cut_off)
        _, content, calls = collect_parts(parts)
        assert (content, len(calls)) == read_whole(text, cut_off), text


def test_text_that_bypasses_the_recipe_is_read_as_the_recipe_reads_it(monkeypatch):
    rng = random.Random(0)
    fragments = [
        render_dsml_calls(("f", {"a": "b c"})),
        INVOKE,
        DSML_TOKEN,
        *"ab \t\r\n\n</>`{",
        "</think>",
        "\ufdd0",
        "\ufdd1",
        "中",
    ]
    replies = [rng.choices(fragments, k=10) for _ in range(500)]

    def read(pieces):
        parser = DsmlParser()
        return [feed(parser, piece) for piece in pieces] + parser.finish(is_truncated=False)

    bypassed = list(map(read, replies))
    monkeypatch.setattr(dsml_parser, "_MAY_BEGIN_MARKUP", re.compile(""))
    assert bypassed == list(map(read, replies))
