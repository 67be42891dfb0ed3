"""Properties of the output parsers, each checked on one random reply. `test_properties` and `fuzz` run them.

In a reply's text, one private-use character stands for each added token, so that no cut or edit can split a token.
"""

import json
import re
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import tokenizers

from rorqual.text.chat.conversation import ToolChoice, is_valid_tool_name
from rorqual.text.chat.output_parser import OutputParser, merge_parts
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.dsml import DsmlToolFormat
from rorqual.text.tools.hermes import HermesToolFormat
from rorqual.text.tools.llama import LlamaToolFormat
from rorqual.text.tools.mistral import MistralToolFormat
from tests.support.tokenizers import collect_parts, render_dsml_calls, render_hermes_calls, write_deepseek_tokenizer

DSML = "\ue000"
THINK = "\ue001"
THINK_END = "\ue002"
# The markers of the JSON formats are added tokens in some tokenizers, and ordinary text in others.
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
CHAR_BY_MARKER = {marker: chr(0xE010 + i) for i, marker in enumerate(MARKERS)}
SPELLINGS = {DSML: "｜DSML｜", THINK: "<think>", THINK_END: "</think>"}
SPELLINGS |= {char: marker for marker, char in CHAR_BY_MARKER.items()}
ADDED_TOKEN_PATTERN = re.compile(f"([{''.join(SPELLINGS)}])")
ORDINARY_TOKEN_ID = 10

DSML_FORMATS = ["v4", "v4.1"]
JSON_FORMATS = ["hermes", "llama", "mistral list", "mistral"]
FORMAT_NAMES = DSML_FORMATS + JSON_FORMATS + [f"{name} with added tokens" for name in JSON_FORMATS]

TAG_PATTERN = re.compile("|".join([f"</?{DSML}[^>]*>", *map(re.escape, MARKERS), *CHAR_BY_MARKER.values(), THINK_END]))
TAG_END_PATTERN = re.compile(r"""(true|[ \t\n"'\\/=])*>""")

# Some names are prefixes of others, so that a name which is cut short would name another tool or parameter.
PARAMETER_NAMES = ["path", "path_glob", "lines", "text", "a b", "é"]
FUNCTION_NAMES = ["read", "read_all", "fs::write", "finish"]
FUNCTIONS = [
    {"name": name, "parameters": {"properties": {parameter: {} for parameter in PARAMETER_NAMES}}}
    for name in FUNCTION_NAMES
]

# The text of values and content. It has whatever is significant in some markup or in JSON, but no added token.
TEXT_FRAGMENTS = [*"ab \n\n<>/\"'\\{}[]=,:é🐋\t", "</", "/>", '">', "5", "true", "x = 1 > 0", '<p id="x">']
SPELLED_MARKUP = ["<｜DSML｜invoke>", "</｜DSML｜parameter>", "</think>", "<think>"]
MARKUP_FRAGMENTS = [
    *SPELLINGS,
    *(f"<{slash}{DSML}{name}" for slash in ("", "/") for name in ("", "tool_calls", " calls", "invoke", " parameter")),
    *[' name="read"', ' name="path"', ' name="input"', ' name="arguments"', ' string="true"', ' string="false"'],
    *MARKERS,
    *['{"name": "read", "arguments": ', '{"path": "a"}', '"arguments"', '"parameters"'],
    *["1e999", "\\ud800", "\\u0000", "NaN", "[" * 70, "]" * 70, "\0", "x" * 1100],
]


class Reply(NamedTuple):
    text: str
    reasoning: str
    content: str
    calls: list  # These are (name, arguments) pairs.


class Harness:
    """Runs the text of a reply through an `OutputParser` for one tool format."""

    def __init__(self, folder, format_name, functions=FUNCTIONS):
        self.format_name = format_name.removesuffix(" with added tokens")
        self._has_marker_tokens = self.format_name != format_name
        self._functions = functions

        tokenizer_path = str(write_deepseek_tokenizer(folder) / "tokenizer.json")
        if self._has_marker_tokens:
            backend = tokenizers.Tokenizer.from_file(tokenizer_path)
            backend.add_tokens(MARKERS)
            backend.save(tokenizer_path)
        self._tokenizer = Tokenizer(folder)
        self._tool_format = create_tool_format(self._tokenizer, self.format_name)

    def render(self, calls):
        if not calls:
            return ""
        if self.format_name in DSML_FORMATS:
            # The values' own text must not turn into the DSML token.
            hidden_calls = json.loads(json.dumps(calls, ensure_ascii=False).replace("｜", "\ue0ff"))
            markup = render_dsml_calls(*hidden_calls, version=self.format_name)
            return markup.replace(SPELLINGS[DSML], DSML).replace("\ue0ff", "｜")

        markup = _render_json_calls(self.format_name, calls)
        if self._has_marker_tokens:
            for marker, char in CHAR_BY_MARKER.items():
                markup = markup.replace(marker, char)
        return markup

    def parse(self, pieces, is_truncated=False, thinks=True):
        """Returns the parts of a reply that arrives in these pieces, which are further cut at every added token."""
        token_ids = self._tokenizer.added_token_ids
        parser = OutputParser(
            self._tokenizer,
            prompt_token_ids=[token_ids["<think>" if thinks else "</think>"]],
            tool_format=self._tool_format,
            tool_choice=ToolChoice(),
            has_grammar=False,
            functions=self._functions,
        )
        parts = []
        for piece in pieces:
            for text in ADDED_TOKEN_PATTERN.split(piece):
                spelling = SPELLINGS.get(text)
                parts += parser.push(token_ids.get(spelling, ORDINARY_TOKEN_ID), spelling or text)
        return merge_parts(parts + parser.finish(is_truncated))


def create_tool_format(tokenizer, format_name):
    if format_name in DSML_FORMATS:
        return DsmlToolFormat(tokenizer, is_v41=format_name == "v4.1")
    if format_name == "hermes":
        return HermesToolFormat(tokenizer, is_trained=True, is_instructed=False)
    if format_name == "llama":
        return LlamaToolFormat(tokenizer)
    return MistralToolFormat(tokenizer, writes_list=format_name == "mistral list")


def check_streaming_gives_what_the_whole_reply_gives(harness, rng):
    text = _edit_randomly(_create_reply(harness, rng).text, rng)
    options = {"is_truncated": rng.random() < 0.2, "thinks": rng.random() < 0.8}
    parts = harness.parse([text], **options)

    assert harness.parse(_cut_randomly(text, rng), **options) == parts, text
    assert harness.parse(list(text), **options) == parts, text
    _check_calls_can_be_sent_back(parts, text)

    # The other formats return text that proves not to be a call just as it was written.
    if harness.format_name in DSML_FORMATS:
        # With no "h" in the ordinary text, only a token can put "think" into the content.
        parts = harness.parse([text.replace("h", "H")], **options)
        assert "think" not in collect_parts(parts).content, text


def check_a_well_formed_reply_gives_exactly_its_calls(harness, rng):
    reply = _create_reply(harness, rng)
    parts = harness.parse(_cut_randomly(reply.text, rng))

    assert collect_parts(parts) == (reply.reasoning, reply.content, reply.calls), reply.text
    assert "unreadable" not in [part.kind for part in parts], reply.text


def check_one_damaged_tag_gives_no_call_the_arguments_of_another(harness, rng):
    reply = _create_reply(harness, rng)
    tag = rng.choice(list(TAG_PATTERN.finditer(reply.text)))
    replacement = rng.choice(["", tag[0] * 2, f"{tag[0]}\n{tag[0]}", tag[0][: rng.randrange(len(tag[0]))]])
    text = reply.text[: tag.start()] + replacement + reply.text[tag.end() :]
    parts = harness.parse(_cut_randomly(text, rng))
    _check_calls_can_be_sent_back(parts, text)

    if replacement in tag[0] and TAG_END_PATTERN.match(reply.text, tag.end()):
        return  # The text after the damaged tag happens to complete it, so nothing shows the damage.

    parsed = collect_parts(parts)
    written_calls = iter(reply.calls)
    for call in parsed.calls:
        if call[0] not in FUNCTION_NAMES and harness.format_name == "mistral":
            continue  # Without `[CALL_ID]`, the id runs into the name, and an agent answers that there is no such tool.
        # The iterator is shared, so the calls must also come in order, and at most once each.
        assert any(_is_same_call(call, written, replacement) for written in written_calls), text

    is_dsml = harness.format_name in DSML_FORMATS
    opens_call_or_value = "name=" in tag[0]
    if is_dsml and (replacement.count(tag[0]) == 2 or (not opens_call_or_value and not replacement)):
        assert parsed.calls == reply.calls, text  # The meaning is still plain.

    is_reported = "unreadable" in [part.kind for part in parts]
    lost_calls = [call for call in reply.calls if call[0] not in [name for name, _ in parsed.calls]]
    if is_dsml and not is_reported:
        # Only a call without arguments can vanish without a trace, along with its opening tag.
        assert not any(arguments or DSML in replacement for _, arguments in lost_calls), text
    elif len(parsed.calls) < len(reply.calls) and not is_reported:
        assert (parsed.reasoning, parsed.content) != (reply.reasoning, reply.content), text  # The call became text.
    if reply.calls and not is_reported and not parsed.calls:
        assert parsed.content or tag[0] == THINK_END, text  # The reply must not look like a finished, empty answer.


PROPERTIES = [
    check_streaming_gives_what_the_whole_reply_gives,
    check_a_well_formed_reply_gives_exactly_its_calls,
    check_one_damaged_tag_gives_no_call_the_arguments_of_another,
]


def _render_json_calls(format_name, calls):
    to_json = partial(json.dumps, ensure_ascii=False)
    if format_name == "hermes":
        return render_hermes_calls(*calls)
    if format_name == "llama":
        objects = [to_json({"name": name, "parameters": arguments}) for name, arguments in calls]
        return "<|python_tag|>" + "; ".join(objects)
    if format_name == "mistral list":
        return "[TOOL_CALLS] " + to_json([{"name": name, "arguments": arguments} for name, arguments in calls])
    return "".join(f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{to_json(arguments)}" for name, arguments in calls)


def _is_same_call(call, written, damaged_tag):
    """Compares two calls. A tag that is cut before its DSML token is ordinary text, which may end a value."""
    name, arguments = call
    written_name, written_arguments = written
    if name != written_name or list(arguments) != list(written_arguments):
        return False
    for key, value in written_arguments.items():
        value_text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if arguments[key] != value and not (damaged_tag in ("<", "</") and arguments[key] == value_text + damaged_tag):
            return False
    return True


def _check_calls_can_be_sent_back(parts, text):
    """Checks every call that a stream would begin, whether or not it is completed."""
    for index, part in enumerate(parts):
        if part.kind != "name":
            continue
        assert is_valid_tool_name(part.text), text
        # Clients run a call that has no arguments at all with `{}`.
        assert parts[index + 1].kind == "arguments", text
        assert parts[index + 1].text.startswith("{"), text

    for _, arguments in collect_parts(parts).calls:
        assert isinstance(arguments, dict), text
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        assert _measure_depth(arguments) < 58, text  # A request may have 64 levels, and a call is 6 levels down.


def _measure_depth(value):
    if not isinstance(value, dict | list):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_measure_depth, children), default=0)


def _create_reply(harness, rng):
    """Returns a well-formed reply. Each value has a number of its own, so no two calls have the same arguments."""
    calls = []
    for call_idx, function in enumerate(rng.sample(FUNCTIONS, rng.randrange(4))):
        names = rng.sample(PARAMETER_NAMES, rng.randrange(4))
        arguments = {name: _create_value(rng, 10 * call_idx + i) for i, name in enumerate(names)}
        calls.append((function["name"], arguments))

    # Whitespace next to a call is not content, so this text ends in a letter.
    reasoning = rng.choice(["", _create_text(rng) + "r"])
    content = rng.choice(["", _create_text(rng) + "c"])
    return Reply(reasoning + THINK_END + content + harness.render(calls), reasoning, content, calls)


def _create_value(rng, number):
    text = f"{_create_text(rng)}{number}{_create_text(rng)}"
    return rng.choice([text, text, number, [text, None], {"path": text, "deep": {"lines": number}}])


def _create_text(rng):
    return "".join(rng.choices(TEXT_FRAGMENTS + SPELLED_MARKUP, k=rng.randrange(5)))


def _edit_randomly(text, rng):
    """Replaces a few spans of the text by fragments of markup, or by copies of other spans."""
    for _ in range(rng.randrange(6)):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 0, 1, 2, 8, 40, len(text)])
        copy_start = rng.randrange(len(text) + 1)
        fragments = rng.choices(MARKUP_FRAGMENTS + TEXT_FRAGMENTS, k=rng.randrange(4))
        inserted = rng.choice(["".join(fragments), text[copy_start : copy_start + rng.randrange(80)]])
        text = text[:start] + inserted + text[end:]
    return text


def _cut_randomly(text, rng):
    offsets = sorted(rng.randrange(len(text) + 1) for _ in range(rng.randrange(20)))
    return [text[start:end] for start, end in pairwise([0, *offsets, len(text)])]
