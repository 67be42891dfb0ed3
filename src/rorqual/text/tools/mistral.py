"""Tool calls in Mistral's formats. Earlier models write one JSON list, and later ones write each call by itself:

    [TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
    [TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}

The model's ids are optional, and are not passed on.
"""

import re
from collections.abc import Iterator, Sequence

from rorqual.text.chat.conversation import Json, to_json
from rorqual.text.chat.output_parser import UNREADABLE, OutputPart
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.arguments import find_function
from rorqual.text.tools.json_calls import (
    CallObject,
    ContentReader,
    JsonObjectReader,
    build_arguments_rule,
    build_call_parts,
    build_marker_rule,
    find_marker_tokens,
    iter_text_first_rules,
)
from rorqual.text.tools.tool_grammar import quote

TOOL_CALLS = "[TOOL_CALLS]"
ARGS = "[ARGS]"
CALL_ID = "[CALL_ID]"

_CALL_ID_RULE = "/[a-zA-Z0-9]{9}/"
_OBJECT_START_PATTERN = re.compile(r"\{")
_OBJECT_START_OR_LIST_END_PATTERN = re.compile(r"[{\]]")


class MistralToolFormat:
    """The `ToolFormat` for calls after `[TOOL_CALLS]`."""

    supports_auto_choice = True
    call_ends_reasoning = False

    def __init__(self, tokenizer: Tokenizer, writes_list: bool) -> None:
        """`writes_list` selects the form that a grammar enforces. The parser reads both."""
        self.added_tokens = find_marker_tokens(tokenizer, [TOOL_CALLS, ARGS, CALL_ID])
        self._writes_list = writes_list

    def create_parser(self, functions: Sequence[Json]) -> "MistralParser":
        return MistralParser(functions, is_marker_a_token=TOOL_CALLS in self.added_tokens.values())

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterator[str]:
        marker = build_marker_rule(TOOL_CALLS, self.added_tokens)
        call_rules = [f"call_{i}" for i in range(len(functions))]
        any_call = " | ".join(call_rules)

        yield f"calls: {marker} block"
        if text_first:
            yield "start: text_first"
            yield from iter_text_first_rules(TOOL_CALLS, self.added_tokens)
        if self._writes_list:
            yield r'block: / ?\[/ call (", " call)* "]"' if parallel else r'block: / ?\[/ call "]"'
            yield rf'call: ({any_call}) (", \"id\": \"" {_CALL_ID_RULE} "\"")? "}}"'
        else:
            call_id = f"{build_marker_rule(CALL_ID, self.added_tokens)} {_CALL_ID_RULE}"
            yield f"block: call ({marker} call)*" if parallel else "block: call"
            yield f"call: {any_call}"
            yield f"after_name: ({call_id})? {build_marker_rule(ARGS, self.added_tokens)}"

        for call_rule, function in zip(call_rules, functions, strict=True):
            if self._writes_list:
                call_prefix = quote(f'{{"name": {to_json(function["name"])}, "arguments": ')
            else:
                call_prefix = f"{quote(function['name'])} after_name"
            yield f"{call_rule}: {call_prefix} {call_rule}_arguments"
            yield f"{call_rule}_arguments: {build_arguments_rule(function)}"


class MistralParser:
    """The `ToolCallParser` for both of Mistral's forms. A call is emitted in one piece, when its object closes.

    A call's head is the text between `[TOOL_CALLS]`, or the previous element of the list, and the call's JSON object.
    """

    def __init__(self, functions: Sequence[Json], is_marker_a_token: bool) -> None:
        self._functions = functions
        self._content = ContentReader(None if is_marker_a_token else TOOL_CALLS)
        self._head_pieces: list[str] | None = None  # This is None in content.
        self._object: JsonObjectReader | None = None
        self._in_list = False  # True between the end of a list's first element and the end of the list.

    @property
    def in_call(self) -> bool:
        return self._head_pieces is not None

    def push(self, text: str) -> list[OutputPart]:
        parts: list[OutputPart] = []
        while text:
            if self._head_pieces is None:
                text = self._read_content(text, parts)
            elif self._object is None:
                text = self._read_head(self._head_pieces, text, parts)
            else:
                text = self._read_object(self._object, text, parts)
        return parts

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        if spelling != TOOL_CALLS:
            return self.push(spelling) if self.in_call else []
        parts = self._end_calls()
        self._head_pieces = []
        return parts

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        # Even a bare marker announces a call, so the reply must not look finished.
        is_bare_marker = self.in_call and not self._in_list and not self._head
        parts = self._end_calls()
        if is_bare_marker:
            parts = [UNREADABLE]
        return parts + self._content.finish(is_truncated)

    @property
    def _head(self) -> str:
        return "".join(self._head_pieces or ()).strip()

    def _read_content(self, text: str, parts: list[OutputPart]) -> str:
        text_after_marker = self._content.read(text, parts)
        if text_after_marker is not None:
            self._head_pieces = []
        return text_after_marker or ""

    def _read_head(self, head_pieces: list[str], text: str, parts: list[OutputPart]) -> str:
        end_pattern = _OBJECT_START_OR_LIST_END_PATTERN if self._in_list else _OBJECT_START_PATTERN
        end = end_pattern.search(text)
        if end is None:
            head_pieces.append(text)
            return ""

        head_pieces.append(text[: end.start()])
        if end[0] == "{":
            self._object = JsonObjectReader()
            return text[end.start() :]
        if self._head == ",":
            head_pieces.clear()  # A trailing comma loses nothing.
        parts += self._end_calls()
        return text[end.end() :]

    def _read_object(self, reader: JsonObjectReader, text: str, parts: list[OutputPart]) -> str:
        remaining_text = reader.read(text)
        if remaining_text is None:
            return ""

        head = self._head
        parts += self._parse_call(head, reader.text)
        self._in_list = self._in_list or (head.startswith("[") and ARGS not in head)
        self._head_pieces = [] if self._in_list else None
        self._object = None
        self._content.end_call()
        return remaining_text

    def _parse_call(self, head: str, object_text: str) -> list[OutputPart]:
        if head in ("", "[", ","):
            try:
                return CallObject(object_text).to_parts(self._functions)
            except ValueError:
                return [UNREADABLE]

        name_and_id, args_marker, text_after_marker = head.partition(ARGS)
        name = name_and_id.partition(CALL_ID)[0].strip()
        # Without `[ARGS]`, only a known tool's name can be told from prose.
        is_named_call = not text_after_marker if args_marker else find_function(name, self._functions)
        return build_call_parts(name, object_text, self._functions) if is_named_call else [UNREADABLE]

    def _end_calls(self) -> list[OutputPart]:
        """Returns to content. Whatever is still open is an unreadable call, unless it is nothing or an empty list."""
        if not self.in_call:
            return []
        is_empty = self._object is None and "".join(self._head.split()) in ("", "[]")
        self._head_pieces = None
        self._object = None
        self._in_list = False
        self._content.end_call()
        return [OutputPart("markup") if is_empty else UNREADABLE]
