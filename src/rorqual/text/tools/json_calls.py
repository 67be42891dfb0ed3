"""What the formats of Hermes, Llama and Mistral share. Each writes a call's arguments as one JSON object.

A marker is a fixed string of such a format, like `<tool_call>`. It is an added token in some tokenizers, and ordinary
text in others.
"""

import re
from collections.abc import Iterator, Sequence

import msgspec

from rorqual.text.chat.conversation import Json, is_valid_tool_name
from rorqual.text.chat.output_parser import UNREADABLE, OutputPart
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.arguments import find_function, read_arguments
from rorqual.text.tools.json_strings import JsonStringMasker
from rorqual.text.tools.tool_grammar import (
    ANY_TEXT,
    WHOLE_OBJECT_KEYWORDS,
    build_json_rule,
    get_parameters_schema,
    quote,
)

ARGUMENTS_KEYS = ("arguments", "parameters")
CALL_KEYS = {"name", "id", "type", *ARGUMENTS_KEYS}

_BRACE_PATTERN = re.compile("[{}]")


def find_marker_tokens(tokenizer: Tokenizer, markers: Sequence[str]) -> dict[int, str]:
    """Returns the markers that are added tokens, by id."""
    token_ids = tokenizer.added_token_ids
    return {token_ids[marker]: marker for marker in markers if marker in token_ids}


def build_marker_rule(marker: str, added_tokens: dict[int, str]) -> str:
    """Returns the Lark for a marker: its token id if it is an added token, and otherwise a string literal."""
    for token_id, spelling in added_tokens.items():
        if spelling == marker:
            return f"<[{token_id}]>"
    return quote(marker)


def iter_text_first_rules(marker: str, added_tokens: dict[int, str], text_pattern: str = ANY_TEXT) -> Iterator[str]:
    """Yields the rule `text_first`: text that matches `text_pattern`, then optionally `marker` and the rule `block`."""
    marker_rule = build_marker_rule(marker, added_tokens)
    if marker in added_tokens.values():
        yield f"text_first: TEXT? ({marker_rule} block)?"
        yield f"TEXT: /(?s:.+)/ & ({text_pattern})"
    else:
        # The marker is ordinary text, so the text before the calls must exclude it explicitly.
        yield "text_first: TEXT? | lead block"
        yield f"lead[lazy]: ({text_pattern}) {marker_rule}"
        yield f"TEXT: /(?s:.+)/ & ({text_pattern}) & ~({ANY_TEXT} {marker_rule} {ANY_TEXT})"


def build_arguments_rule(function: Json) -> str:
    """Returns the Lark for a call's arguments. As in DSML, only the listed parameters are allowed by default."""
    schema = get_parameters_schema(function)
    properties = schema.get("properties")
    required_names = schema.get("required", [])
    lists_all_parameters = (
        isinstance(properties, dict)
        and isinstance(required_names, list)
        and not WHOLE_OBJECT_KEYWORDS & schema.keys()
        and "$ref" not in schema
        and all(str(name) in properties for name in required_names)
    )
    defaults = {"additionalProperties": False} if lists_all_parameters else {}
    return build_json_rule(defaults | schema | {"type": "object"}, strict=function.get("strict") is True)


class CallObject:
    """A JSON object with a string under `name`, such as `{"name": "read", "arguments": {"path": "a.py"}}`."""

    def __init__(self, text: str) -> None:
        """Raises `ValueError` if `text` is not such an object."""
        try:
            # The values stay as text, so that numbers keep their spelling.
            self.members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        self.name = msgspec.json.decode(self.members.get("name", b"null"), type=str)

    def to_parts(self, functions: Sequence[Json]) -> list[OutputPart]:
        """Returns the parts of the call. It is unreadable if any member could be an argument that is out of place."""
        values = [bytes(self.members[key]).decode() for key in ARGUMENTS_KEYS if key in self.members]
        values = [value for value in values if value != "null"]
        if len(values) > 1 or self.members.keys() - CALL_KEYS:
            return [UNREADABLE]
        return build_call_parts(self.name, values[0] if values else "{}", functions)


def build_call_parts(name: str, arguments_text: str, functions: Sequence[Json]) -> list[OutputPart]:
    """Returns the parts of a complete call, or one part that marks it as unreadable."""
    arguments = read_arguments(arguments_text, find_function(name, functions))
    if arguments is None or not is_valid_tool_name(name):
        return [UNREADABLE]
    return [
        OutputPart("name", name),
        OutputPart("arguments", msgspec.json.format(arguments, indent=0)),
        OutputPart("end"),
    ]


class ContentReader:
    """Reads the text between calls. It holds back trailing whitespace, and what could be the start of the marker.

    Whitespace is kept in a list and never searched again, so the cost of a token does not grow with the output.
    """

    def __init__(self, marker: str | None) -> None:
        """`marker` is the text that starts a call, or None if only an added token does."""
        self.is_after_call = False  # True if no content has followed the last call.
        self._marker = marker
        self._whitespace: list[str] = []
        self._tail = ""

    def read(self, text: str, parts: list[OutputPart]) -> str | None:
        """Appends the content in `text` to `parts`. Returns the text after the marker, or None if none was found."""
        if self._marker is None:
            self.add(text, parts)
            return None

        before, marker, remaining_text = (self._tail + text).partition(self._marker)
        self._tail = ""
        marker_start = before.rfind(self._marker[0])
        if not marker and marker_start >= 0 and self._marker.startswith(before[marker_start:]):
            self._tail = before[marker_start:]
            before = before[:marker_start]
        self.add(before, parts)
        return remaining_text if marker else None

    def add(self, text: str, parts: list[OutputPart]) -> None:
        """Appends `text` to `parts` as content, without looking for the marker in it."""
        content = text.rstrip()
        if content:
            parts.append(OutputPart("content", "".join(self._whitespace) + content))
            self._whitespace = []
            self.is_after_call = False
        if len(content) < len(text):
            self._whitespace.append(text[len(content) :])

    def end_call(self) -> None:
        """Drops the whitespace that came before a call."""
        self._whitespace = []
        self.is_after_call = True

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        # After a call, neither trailing whitespace nor the truncated start of another call is content.
        if self.is_after_call and (is_truncated or not self._tail):
            return []
        return [OutputPart("content", "".join(self._whitespace) + self._tail)]


class JsonObjectReader:
    """Finds the end of a JSON object that arrives in pieces. It reads each character once, and validates nothing."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._masker = JsonStringMasker()
        self._depth = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def read(self, text: str) -> str | None:
        """Reads the next piece. Returns the text after the closing brace, or None if the object is still open."""
        for brace in _BRACE_PATTERN.finditer(self._masker.mask(text)):
            self._depth += 1 if brace[0] == "{" else -1
            if self._depth == 0:
                self._pieces.append(text[: brace.end()])
                return text[brace.end() :]
        self._pieces.append(text)
        return None
