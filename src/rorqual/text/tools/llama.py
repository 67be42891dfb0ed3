"""Tool calls in the format of Llama 3.x. A call is a reply that is bare JSON, which `<|python_tag|>` may precede:

    {"name": "get_weather", "parameters": {"city": "Oslo"}}

Any other JSON is content.
"""

import re
from collections.abc import Iterator, Sequence

from rorqual.text.chat.conversation import Json, to_json
from rorqual.text.chat.output_parser import UNREADABLE, OutputPart
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.arguments import find_function
from rorqual.text.tools.json_calls import (
    ARGUMENTS_KEYS,
    CALL_KEYS,
    CallObject,
    ContentReader,
    JsonObjectReader,
    build_arguments_rule,
    build_marker_rule,
    find_marker_tokens,
    iter_text_first_rules,
)
from rorqual.text.tools.tool_grammar import ANY_TEXT, quote

PYTHON_TAG = "<|python_tag|>"

_WHITESPACE = " \t\r\n"
# Only an object that starts with one of these keys can be a call, so other JSON is streamed as it arrives.
_FIRST_KEYS = ("name", "type", *ARGUMENTS_KEYS)
_OPENINGS = tuple(f'{{"{key}"' for key in _FIRST_KEYS)
# This is the Lark for any text that the parser could take for a call.
_OPENING_RULE = rf'/[ \t\r\n]*\{{[ \t\r\n]*"({"|".join(_FIRST_KEYS)})"/ {ANY_TEXT}'
_CALL_START_PATTERN = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]*)"(?P<key>\s*,\s*"(?:parameters|arguments)")?'
)


class LlamaToolFormat:
    """The `ToolFormat` for calls that are bare JSON."""

    supports_auto_choice = True
    call_ends_reasoning = False

    def __init__(self, tokenizer: Tokenizer, arguments_key: str = "parameters") -> None:
        """`arguments_key` is the key under which the model's template writes a call's arguments."""
        self.added_tokens = find_marker_tokens(tokenizer, [PYTHON_TAG])
        self._arguments_key = arguments_key

    def create_parser(self, functions: Sequence[Json]) -> "LlamaParser":
        return LlamaParser(functions, is_tag_a_token=bool(self.added_tokens))

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterator[str]:
        call_rules = [f"call_{i}" for i in range(len(functions))]
        # The model is trained to make one call in a turn, so `parallel` changes nothing.
        yield f"calls: {build_marker_rule(PYTHON_TAG, self.added_tokens)}? block"
        yield f'block: opening /: ?/ ({" | ".join(call_rules)}) "}}"'
        yield rf'arguments_key: /, ?/ "\"{self._arguments_key}\"" /: ?/'

        # llguidance's lexer is greedy and cannot backtrack. A call must therefore start with a lexeme that outlasts
        # free text, or else with the same lexemes as the JSON of a response schema.
        if text_first:
            yield r'opening: "{\"name\""'
            yield "start: text_first | block"
            yield from iter_text_first_rules(PYTHON_TAG, self.added_tokens, f"{ANY_TEXT} & ~({_OPENING_RULE})")
        else:
            yield r'opening: "{" "\"name\""'

        for call_rule, function in zip(call_rules, functions, strict=True):
            yield f"{call_rule}: {quote(to_json(function['name']))} arguments_key {call_rule}_arguments"
            yield f"{call_rule}_arguments: {build_arguments_rule(function)}"


class LlamaParser:
    """The `ToolCallParser` for bare JSON. A call is emitted in one piece, when its object closes.

    A call can start at the beginning of the output, after `<|python_tag|>`, and after another call.
    """

    def __init__(self, functions: Sequence[Json], is_tag_a_token: bool) -> None:
        self._functions = functions
        self._content = ContentReader(None if is_tag_a_token else PYTHON_TAG)
        self._may_start_call = True
        self._ends_with_tag = False  # True while only whitespace has followed the last `<|python_tag|>`.
        # These hold the start of an object until its first key is known: as it was written, and without whitespace.
        self._opening_chars: list[str] = []
        self._opening = ""
        self._object: JsonObjectReader | None = None

    @property
    def in_call(self) -> bool:
        return self._object is not None

    def push(self, text: str) -> list[OutputPart]:
        parts: list[OutputPart] = []
        while text:
            if self._object is not None:
                text = self._read_object(self._object, text, parts)
            elif self._may_start_call:
                text = self._read_opening(text, parts)
            else:
                text_after_tag = self._content.read(text, parts)
                self._may_start_call = text_after_tag is not None
                self._ends_with_tag = text_after_tag is not None
                text = text_after_tag or ""
        return parts

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        if self.in_call:
            return self.push(spelling)
        parts: list[OutputPart] = []
        self._content.add(self._take_opening(), parts)
        self._may_start_call = True
        self._ends_with_tag = True
        return parts

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        if self._ends_with_tag:
            return [UNREADABLE]  # The tag announces a call, so the reply must not look finished.
        parts: list[OutputPart] = []
        if self._object is not None:
            self._close_object(self._object, parts)
        elif not (is_truncated and self._content.is_after_call):
            self._content.add(self._take_opening(), parts)
        return parts + self._content.finish(is_truncated)

    def _read_opening(self, text: str, parts: list[OutputPart]) -> str:
        """Reads until it is clear whether an object that could be a call starts here. Returns the text to read next."""
        for offset, char in enumerate(text):
            if not self._opening and char in _WHITESPACE:
                self._content.add(char, parts)
                continue
            if not self._opening and char in ";," and self._content.is_after_call:
                continue  # The model sometimes writes several calls, with one of these between them.

            self._ends_with_tag = False
            self._opening_chars.append(char)
            if self._opening != "{" or char not in _WHITESPACE:
                self._opening += char
            if self._opening in _OPENINGS:
                self._object = JsonObjectReader()
            elif any(opening.startswith(self._opening) for opening in _OPENINGS):
                continue
            self._may_start_call = False
            return self._take_opening() + text[offset + 1 :]
        return ""

    def _take_opening(self) -> str:
        text = "".join(self._opening_chars)
        self._opening_chars = []
        self._opening = ""
        return text

    def _read_object(self, reader: JsonObjectReader, text: str, parts: list[OutputPart]) -> str:
        remaining_text = reader.read(text)
        if remaining_text is not None:
            self._close_object(reader, parts)
        return remaining_text or ""

    def _close_object(self, reader: JsonObjectReader, parts: list[OutputPart]) -> None:
        text = reader.text
        call_parts = self._parse_call(text)
        if call_parts:
            parts += call_parts
            self._content.end_call()
        else:
            self._content.add(text, parts)
        self._object = None
        self._may_start_call = bool(call_parts)

    def _parse_call(self, text: str) -> list[OutputPart]:
        """Returns the parts of the call that `text` is meant to be, or no parts if it is content."""
        try:
            call = CallObject(text)
        except ValueError:
            start = _CALL_START_PATTERN.match(text)
            is_damaged_call = start and (start["key"] or find_function(start["name"], self._functions))
            return [UNREADABLE] if is_damaged_call else []

        arguments = [bytes(call.members[key]) for key in ARGUMENTS_KEYS if key in call.members]
        if not arguments:
            return []
        has_shape_of_call = call.members.keys() <= CALL_KEYS and arguments[0].startswith(b"{")
        is_call = has_shape_of_call or find_function(call.name, self._functions)
        return call.to_parts(self._functions) if is_call else []
