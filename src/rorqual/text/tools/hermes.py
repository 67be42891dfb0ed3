"""Tool calls in the format of Hermes and Qwen, which models with a Jinja template use.

A call is a JSON object between two tags:

    <tool_call>
    {"name": "get_weather", "arguments": {"city": "Oslo"}}
    </tool_call>
"""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec

from rorqual.text.chat.conversation import Json, parse_call_arguments, to_json
from rorqual.text.chat.output_parser import OutputPart
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.json_strings import JsonStringMasker
from rorqual.text.tools.tool_grammar import ANY_TEXT, WHOLE_OBJECT_KEYWORDS, build_json_rule, get_parameters_schema

OPEN_TAG = "<tool_call>"
CLOSE_TAG = "</tool_call>"

_TOOLS_INSTRUCTION = f"""You can call these tools:
{{definitions}}
To call one, write {OPEN_TAG}, a JSON object with its "name" and its "arguments", and {CLOSE_TAG}."""


class HermesToolFormat:
    """The `ToolFormat` for JSON in `<tool_call>` tags, which may be added tokens or ordinary text."""

    call_ends_reasoning = False

    def __init__(self, tokenizer: Tokenizer, is_trained: bool, is_instructed: bool) -> None:
        """Unless the model is trained or instructed to write the tags, it writes them only under a grammar.

        Args:
            tokenizer: The model's tokenizer.
            is_trained: Whether the model's chat template contains the tags.
            is_instructed: Whether the prompt explains the tags, which `render_tools_as_text` makes it do.
        """
        token_ids = tokenizer.added_token_ids
        self.added_tokens = {token_ids[tag]: tag for tag in (OPEN_TAG, CLOSE_TAG) if tag in token_ids}
        self.supports_auto_choice = is_trained or is_instructed
        self._is_trained = is_trained

    def create_parser(self, functions: Sequence[Json] = ()) -> "HermesParser":
        return HermesParser()

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterator[str]:
        open_tag = self._format_tag(OPEN_TAG)
        close_tag = self._format_tag(CLOSE_TAG)
        call_rules = [f"call_{i}" for i in range(len(functions))]
        # A model that was not trained on this format would repeat a forced call forever.
        allows_several_calls = parallel and (self._is_trained or text_first)

        yield f"calls: {open_tag} block"
        yield rf'block: call ("\n" {open_tag} call)*' if allows_several_calls else "block: call"
        yield rf'call: ({" | ".join(call_rules)}) "}}\n" {close_tag}'

        if text_first and OPEN_TAG in self.added_tokens.values():
            yield "start: TEXT? calls?"
            yield "TEXT: /(?s:.+)/"
        elif text_first:
            # The opening tag is ordinary text, so the text before the calls must exclude it explicitly.
            yield "start: TEXT? | lead block"
            yield f"lead[lazy]: {ANY_TEXT} {open_tag}"
            yield f"TEXT: /(?s:.+)/ & ~({ANY_TEXT} {open_tag} {ANY_TEXT})"

        for call_rule, function in zip(call_rules, functions, strict=True):
            call_prefix = f'\n{{"name": {to_json(function["name"])}, "arguments": '
            schema = _build_arguments_schema(get_parameters_schema(function))
            arguments_rule = build_json_rule(schema, strict=function.get("strict") is True)
            yield f"{call_rule}: {json.dumps(call_prefix, ensure_ascii=False)} {call_rule}_arguments"
            yield f"{call_rule}_arguments: {arguments_rule}"

    def _format_tag(self, tag: str) -> str:
        """Returns the Lark for a tag: its token id if it is an added token, and otherwise a string literal."""
        for token_id, spelling in self.added_tokens.items():
            if spelling == tag:
                return f"<[{token_id}]>"
        return json.dumps(tag)


def _build_arguments_schema(schema: Json) -> Json:
    """Returns the schema of a call's arguments. As in DSML, only the listed parameters are allowed by default."""
    properties = schema.get("properties")
    required_names = schema.get("required", [])
    lists_all_parameters = (
        isinstance(properties, dict)
        and isinstance(required_names, list)
        and not WHOLE_OBJECT_KEYWORDS & schema.keys()
        and all(str(name) in properties for name in required_names)
    )
    defaults = {"additionalProperties": False} if lists_all_parameters else {}
    return defaults | schema | {"type": "object"}


def render_tools_as_text(messages: list[Json], functions: Sequence[Json]) -> list[Json]:
    """Rewrites a conversation for a template that ignores tools. It modifies the dicts in `messages`.

    The tools' definitions, the past calls and their results all become ordinary content.
    """
    for message in messages:
        lines = [message["content"]] if message["content"] else []
        lines += [_render_call(call) for call in message.pop("tool_calls", ())]
        message["content"] = "\n".join(lines)
        if message["role"] == "tool":
            message["role"] = "user"
            message["content"] = f"The tool returned: {message['content']}"
    messages = _merge_user_messages(messages)
    if not functions:
        return messages

    system_message = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
    instruction = _TOOLS_INSTRUCTION.format(definitions="\n".join(map(to_json, functions)))
    content = f"{system_message['content']}\n\n{instruction}".lstrip("\n")
    return [system_message | {"content": content}, *messages]


def _render_call(tool_call: Json) -> str:
    call_json = to_json({"name": tool_call["function"]["name"], "arguments": parse_call_arguments(tool_call)})
    return f"{OPEN_TAG}\n{call_json}\n{CLOSE_TAG}"


def _merge_user_messages(messages: list[Json]) -> list[Json]:
    """Joins consecutive user messages, because many templates require the roles to alternate."""
    merged: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "user":
            merged.append(run[0] | {"content": "\n".join(message["content"] for message in run)})
        else:
            merged += run
    return merged


class HermesParser:
    """The `ToolCallParser` for `<tool_call>` tags.

    A call is emitted in one piece, when its closing tag arrives. Tags that do not enclose a valid call are content.
    Text that is held back is kept in lists, and only its last few characters are ever searched again, so the cost of a
    token does not grow with the length of the output.
    """

    def __init__(self) -> None:
        # The whitespace after the last content, which is dropped if a call follows.
        self._whitespace: list[str] = []
        # The text since the opening tag, or None outside the tags.
        self._call_pieces: list[str] | None = None
        # A JSON string inside a call may contain the closing tag, so strings are masked before searching for it.
        self._masker = JsonStringMasker()
        # The last characters, which may be the start of the next tag. Outside the tags, they are held back. Inside,
        # they are a masked copy of the end of `_call_pieces`.
        self._tail = ""
        self._is_after_call = False  # True if no content has followed the last call.

    @property
    def in_call(self) -> bool:
        return self._call_pieces is not None

    def push(self, text: str) -> list[OutputPart]:
        parts: list[OutputPart] = []
        while text:
            text = self._read_content(text, parts) if self._call_pieces is None else self._read_call(text, parts)
        return parts

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        return self.push(spelling)

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        whitespace = "".join(self._whitespace)
        if self._call_pieces is not None:
            if is_truncated:
                return []
            # The model may stop without writing the closing tag.
            call_text = "".join(self._call_pieces)
            return _parse_call(call_text) or [OutputPart("content", whitespace + OPEN_TAG + call_text)]

        # After a call, neither trailing whitespace nor the truncated start of another call is content.
        if self._is_after_call and (is_truncated or not self._tail):
            return []
        return [OutputPart("content", whitespace + self._tail)]

    def _read_content(self, text: str, parts: list[OutputPart]) -> str:
        """Reads text outside the tags into `parts`. Returns the text after the opening tag, if one was found."""
        before, open_tag, remaining_text = (self._tail + text).partition(OPEN_TAG)
        self._tail = ""
        if open_tag:
            self._call_pieces = []
        else:
            tag_start = before.rfind("<")
            if tag_start >= 0 and OPEN_TAG.startswith(before[tag_start:]):
                self._tail = before[tag_start:]
                before = before[:tag_start]

        content = before.rstrip()
        if content:
            parts.append(OutputPart("content", "".join(self._whitespace) + content))
            self._whitespace = []
            self._is_after_call = False
        if len(content) < len(before):
            self._whitespace.append(before[len(content) :])
        return remaining_text

    def _read_call(self, text: str, parts: list[OutputPart]) -> str:
        """Reads text inside the tags into `parts`. Returns the text after the closing tag, if one was found."""
        assert self._call_pieces is not None
        masked = self._tail + self._masker.mask(text)
        tag_start = masked.find(CLOSE_TAG)
        if tag_start < 0:
            self._call_pieces.append(text)
            self._tail = masked[-len(CLOSE_TAG) :]
            return ""

        tag_end = tag_start + len(CLOSE_TAG) - len(self._tail)  # This is an offset into `text`.
        call_text = "".join(self._call_pieces) + text[:tag_end]
        call_parts = _parse_call(call_text.removesuffix(CLOSE_TAG))
        parts += call_parts or [OutputPart("content", "".join(self._whitespace) + OPEN_TAG + call_text)]

        self._whitespace = []
        self._call_pieces = None
        self._masker = JsonStringMasker()
        self._tail = ""
        self._is_after_call = bool(call_parts)
        return text[tag_end:]


class _ToolCall(msgspec.Struct):
    name: str
    arguments: dict[str, msgspec.Raw] = {}  # The values stay as text, so that numbers keep their spelling.


def _parse_call(text: str) -> list[OutputPart]:
    """Returns the parts of the call that `text` holds as JSON, or no parts if it is not a valid call."""
    try:
        call = msgspec.json.decode(text, type=_ToolCall)
    except (ValueError, RecursionError):
        return []
    arguments = msgspec.json.format(msgspec.json.encode(call.arguments), indent=0).decode()
    return [OutputPart("name", call.name), OutputPart("arguments", arguments), OutputPart("end")]
