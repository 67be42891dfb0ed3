"""Reads the JSON arguments of a tool call, whatever the markup around them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import msgspec

from rorqual.text.chat.conversation import Json
from rorqual.text.tools.json_strings import JsonStringMasker
from rorqual.text.tools.schema_resolver import SchemaResolver

# Models sometimes put all of a call's arguments into one parameter with one of these names.
_WRAPPER_NAMES = ("arguments", "input")
# A client sends a call back inside a request, whose own nesting is limited to 64 levels.
_MAX_DEPTH = 50
_BRACKET_PATTERN = re.compile(r"[][{}]")


def is_json(text: str) -> bool:
    """Returns whether `text` is a JSON value that a client can parse and send back in its next request.

    That excludes lone surrogates, numbers that overflow a float, and very deep nesting.
    """
    brackets = _BRACKET_PATTERN.findall(JsonStringMasker().mask(text))
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if max(depths, default=0) > _MAX_DEPTH:
        return False
    try:
        msgspec.json.decode(text)
    except ValueError:
        return False
    return True


def read_arguments(text: str, function: Json | None) -> str | None:
    """Returns the JSON object that `text` means as the arguments of `function`, or None if it means none.

    `text` is an object, or a JSON string that spells one. `function` is None if the tool is unknown.
    """
    arguments = _read_object(text)
    return None if arguments is None else unwrap_arguments(arguments, function)


def unwrap_arguments(arguments: str, function: Json | None) -> str:
    """Replaces a JSON object by the object inside it, for as long as its only member is a wrapper."""
    while True:
        # The values stay as text, so that numbers keep their spelling.
        members = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
        if len(members) != 1:
            return arguments
        [(name, value)] = members.items()
        inner = _read_object(bytes(value).decode()) if may_be_wrapper(name, function) else None
        if inner is None:
            return arguments
        arguments = inner


def may_be_wrapper(name: str, function: Json | None) -> bool:
    """Returns whether a parameter of this name may hold all the arguments, rather than be one of them."""
    return name in _WRAPPER_NAMES and name not in find_parameters(function)


def find_function(name: str, functions: Sequence[Json]) -> Json | None:
    return next((function for function in functions if function["name"] == name), None)


def find_parameters(function: Json | None) -> Json:
    """Returns the schema of each parameter that a function names. The function's schema need not be valid."""
    schema = function.get("parameters") if function else None
    return SchemaResolver(schema).find_properties() if isinstance(schema, dict) else {}


def _read_object(text: str) -> str | None:
    """Returns the text of the JSON object that `text` is or spells as a string, or None if there is none."""
    with suppress(ValueError):
        text = msgspec.json.decode(text, type=str)
    text = text.strip()
    return text if text.startswith("{") and is_json(text) else None
