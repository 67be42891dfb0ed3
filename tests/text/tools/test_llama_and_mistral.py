"""Llama's and Mistral's calls are read however the reply is cut into tokens, and their grammars allow exactly those."""

import random
import re
from itertools import pairwise

import pytest

from rorqual.text.chat.chat_template import ChatTemplate
from rorqual.text.chat.conversation import ToolChoice
from rorqual.text.chat.output_parser import merge_parts
from rorqual.text.grammar.matcher import build_llguidance_tokenizer, check_matcher, create_matcher
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.hermes import HermesParser
from rorqual.text.tools.tool_grammar import build_tool_grammar
from tests.support.allocations import measure_peak_bytes
from tests.support.chat_templates import LLAMA, MARKERS, MISTRAL_ARGS, MISTRAL_LIST, write_template_model
from tests.support.tokenizers import EOS, collect_parts

TEMPLATES = {"llama": LLAMA, "list": MISTRAL_LIST, "args": MISTRAL_ARGS}
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
FUNCTIONS = [{"name": "read", "parameters": PARAMETERS, "strict": True}, {"name": "read_all"}]
MARKER_PATTERN = re.compile(f"({'|'.join(map(re.escape, MARKERS))})")

READ = ("read", {"path": "a.py"})
READ_ALL = ("read_all", {})
LLAMA_READ = '{"name": "read", "parameters": {"path": "a.py"}}'
LIST_READ = '{"name": "read", "arguments": {"path": "a.py"}}'
LIST_READ_ALL = '{"name": "read_all", "arguments": {}, "id": "a1b2c3d4e"}'
ARGS_READ = '[TOOL_CALLS]read[ARGS]{"path": "a.py"}'
ARGS_READ_ALL = "[TOOL_CALLS]read_all[CALL_ID]a1b2c3d4e[ARGS]{}"


class Harness:
    """A tokenizer, and the tool format that each template is found to have."""

    def __init__(self, folder, has_marker_tokens):
        self._tokenizer = Tokenizer(write_template_model(folder, None, has_marker_tokens))
        self.formats = {name: ChatTemplate(source, self._tokenizer).tool_format for name, source in TEMPLATES.items()}
        token_bytes = [
            self._tokenizer.token_bytes(token_id) for token_id in range(max(self._tokenizer.added_tokens) + 1)
        ]
        self._llguidance_tokenizer = build_llguidance_tokenizer(token_bytes, self._tokenizer.added_tokens, [EOS])

    def parse(self, name, text, rng=None, is_truncated=False):
        """Returns the parts of a reply. With `rng`, the text between its added tokens is cut at random."""
        tool_format = self.formats[name]
        parser = tool_format.create_parser(FUNCTIONS)
        segments = MARKER_PATTERN.split(text) if tool_format.added_tokens else [text]
        parts = []
        for segment in segments:
            if segment in tool_format.added_tokens.values():
                parts += parser.push_added_token(segment)
                continue
            offsets = sorted(rng.choices(range(len(segment) + 1), k=len(segment))) if rng else []
            for start, end in pairwise([0, *offsets, len(segment)]):
                parts += parser.push(segment[start:end])
        return merge_parts([part for part in parts + parser.finish(is_truncated) if part != ("content", "")])

    def accepts(self, name, text, tool_choice, response_schema=None):
        lark = build_tool_grammar(self.formats[name], FUNCTIONS, tool_choice, response_schema)
        matcher = create_matcher(self._llguidance_tokenizer, lark)
        check_matcher(matcher)
        token_ids = self._tokenizer.encode(text)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()


@pytest.fixture(scope="module", params=[True, False], ids=["tokens", "text"])
def harness(request, tmp_path_factory):
    return Harness(tmp_path_factory.mktemp("model"), has_marker_tokens=request.param)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("llama", LLAMA_READ, "", [READ]),
        ("llama", f"<|python_tag|>{LLAMA_READ}", "", [READ]),
        ("llama", f"\n {LLAMA_READ}\n", "", [READ]),
        ("llama", f"Let me see.\n<|python_tag|>{LLAMA_READ}", "Let me see.", [READ]),
        ("llama", f"{LLAMA_READ}; {LIST_READ_ALL}", "", [READ, READ_ALL]),
        ("llama", '{\n "type": "function", "name": "read", "parameters": "{\\"path\\": \\"a.py\\"}"}', "", [READ]),
        ("llama", '{"parameters": {"path": "}\\""}, "name": "other"}', "", [("other", {"path": '}"'})]),
        ("list", f"[TOOL_CALLS] [{LIST_READ}]", "", [READ]),
        ("list", f"Hm.\n[TOOL_CALLS][{LIST_READ},\n{LIST_READ_ALL},] Done.", "Hm. Done.", [READ, READ_ALL]),
        ("list", f"[TOOL_CALLS] [{LIST_READ}][TOOL_CALLS] {LIST_READ_ALL}", "", [READ, READ_ALL]),
        ("list", f"[TOOL_CALLS] [{LIST_READ}", "", [READ]),
        ("list", "a [b] [TOOL_CALLS] []", "a [b]", []),
        ("args", f"Hm.{ARGS_READ}{ARGS_READ_ALL}", "Hm.", [READ, READ_ALL]),
        ("args", '[TOOL_CALLS]read{"path": "a.py"}', "", [READ]),
        ("args", '[TOOL_CALLS]read[ARGS]{"arguments": {"path": "a.py"}}', "", [READ]),
    ],
)
def test_calls_are_read(harness, name, text, content, calls):
    parts = harness.parse(name, text, random.Random(0))
    assert collect_parts(parts) == ("", content, calls)
    assert ("unreadable", "") not in parts


@pytest.mark.parametrize(
    "text",
    [
        '{"answer": 4}',
        '{"name": "Ann", "age": 3}',
        '{"name": "read"}',
        '{"name": "Ann", "parameters": [1]}',
        '{"name": "Ann", "parameters": {}, "age": 3} ',
        '{"name": "An',
        f"[{LLAMA_READ}]",
        f"A call looks like {LLAMA_READ}",
        " { ",
    ],
)
def test_other_json_is_llamas_content(harness, text):
    assert harness.parse("llama", text, random.Random(0)) == [("content", text)]


def test_json_that_cannot_be_a_call_is_streamed_before_it_ends(harness):
    assert harness.formats["llama"].create_parser(FUNCTIONS).push('{"city": 1') == [("content", '{"city": 1')]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama", "<|python_tag|>\n"),
        ("llama", LLAMA_READ[:-1]),
        ("llama", '{"name": "read", "parameters": {path: 1}}'),
        ("llama", '{"name": "read", "parameters": 5}'),
        ("llama", '{"name": "read\\nNo.", "parameters": {}}'),
        ("list", "[TOOL_CALLS]"),
        ("list", "[TOOL_CALLS] I will read it."),
        ("list", '[TOOL_CALLS] [{"name": "read", "path": "a.py"}]'),
        ("list", '[TOOL_CALLS] [{"arguments": {}}]'),
        ("list", f"[TOOL_CALLS] [{LIST_READ[:-1]}]"),
        ("args", "[TOOL_CALLS]read[ARGS]"),
        ("args", "[TOOL_CALLS][ARGS]{}"),
        ("args", '[TOOL_CALLS]read[ARGS]{"path": 1e999}'),
        ("args", "[TOOL_CALLS]read\nNo.[ARGS]{}"),
    ],
)
def test_a_damaged_call_is_unreadable_and_leaves_no_content(harness, name, text):
    parts = harness.parse(name, text, random.Random(0))
    assert [part.kind for part in parts if part.kind != "markup"] == ["unreadable"]


@pytest.mark.parametrize(
    ("call", "calls"),
    [
        (LLAMA_READ, [READ]),
        ('{"name": "read", "path": "a.py"}', []),
        ('{"name": "<read", "arguments": {}}', []),
        ('{"name": "read", "arguments": [1]}', []),
    ],
)
def test_hermes_delivers_the_arguments_that_were_meant_or_no_call(call, calls):
    parts = HermesParser(FUNCTIONS).push(f"<tool_call>{call}</tool_call>")
    assert collect_parts(parts) == ("", "", calls)
    assert (("unreadable", "") in parts) == (not calls)


@pytest.mark.parametrize("name", ["llama", "list"])
def test_streaming_gives_what_the_whole_reply_gives(harness, name):
    fragments = [*MARKERS, LLAMA_READ, LIST_READ, ARGS_READ, '{"name"', "read", *'{}[]",; \n\\<a']
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 8)))
        is_truncated = rng.random() < 0.3
        assert harness.parse(name, text, rng, is_truncated) == harness.parse(name, text, None, is_truncated), text


@pytest.mark.parametrize(
    ("name", "start", "token"),
    [
        ("llama", '{"name": "', "x"),
        ("llama", '{"name": ', "{"),
        ("llama", "{", " "),
        ("llama", "", "\n"),
        ("args", "[TOOL_CALLS]", "x"),
        ("args", "[TOOL_CALLS]read[ARGS]", "{"),
    ],
)
def test_a_token_does_not_copy_the_text_before_it(tmp_path, name, start, token):
    long_len = 100_000
    parser = Harness(tmp_path, has_marker_tokens=False).formats[name].create_parser(FUNCTIONS)
    parser.push(start + token * long_len)
    assert measure_peak_bytes(lambda: [parser.push(token) for _ in range(10)]) < long_len // 10


@pytest.mark.parametrize(
    ("name", "one_call", "two_calls"),
    [
        ("llama", LLAMA_READ, None),
        ("llama", f"<|python_tag|>{LLAMA_READ}", None),
        ("list", f"[TOOL_CALLS] [{LIST_READ}]", f"[TOOL_CALLS][{LIST_READ}, {LIST_READ_ALL}]"),
        ("args", ARGS_READ, ARGS_READ + ARGS_READ_ALL),
    ],
)
def test_the_grammars_allow_only_valid_calls(harness, name, one_call, two_calls):
    invalid_call = one_call.replace('"a.py"', "5")
    for mode in ("required", "auto"):
        assert harness.accepts(name, one_call, ToolChoice(mode))
        assert not harness.accepts(name, invalid_call, ToolChoice(mode))
        assert not harness.accepts(name, one_call, ToolChoice(mode, names=["read_all"]))
        assert harness.accepts(name, '{"city": "Oslo"} is JSON.', ToolChoice(mode)) == (mode == "auto")
        assert harness.accepts(name, f"Hm. {one_call}", ToolChoice(mode)) == (mode == "auto")
        if two_calls:
            assert harness.accepts(name, two_calls, ToolChoice(mode))
            assert not harness.accepts(name, two_calls, ToolChoice(mode, parallel=False))

    assert harness.accepts(name, one_call, ToolChoice(), {"type": "object", "required": ["city"]})
    assert harness.accepts(name, '{"city": "Oslo"}', ToolChoice(), {"type": "object", "required": ["city"]})
    assert harness.accepts(name, '{"name": "Oslo"}', ToolChoice(), {"type": "object", "required": ["name"]})
    assert not harness.accepts(name, "Hm.", ToolChoice(), {"type": "object"})
