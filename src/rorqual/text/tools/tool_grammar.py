"""Decides whether a chat's tool calls need a grammar, and builds it in Lark from the tool format's rules."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import chain, repeat

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import Json, ToolChoice
from rorqual.text.chat.output_parser import ToolFormat
from rorqual.text.grammar.validator import MAX_GRAMMAR_BYTES, GrammarValidator

logger = logging.getLogger(__name__)

ANY_TEXT = "/(?s:.*)/"
# Keywords of JSON Schema that constrain an object in ways that its list of properties does not show.
WHOLE_OBJECT_KEYWORDS = {
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "enum",
    "const",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
}

_NO_PARAMETERS_SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_ARGUMENTS_SCHEMA = {"type": "object"}
# The only whitespace that a call's JSON may have is one optional space after each comma and colon.
_WHITESPACE_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def build_tool_grammar(
    tool_format: ToolFormat,
    functions: list[Json],
    tool_choice: ToolChoice,
    response_schema: Json | None,
    validator: GrammarValidator | None = None,
) -> str | None:
    """Returns the grammar of a chat's output, or None if its tools do not constrain it.

    `response_schema` is the JSON schema that an output must satisfy if it calls no tool. `validator` finds out what
    can be enforced of the tools that are not strict. It is None if the model cannot have a grammar at all.
    """
    allowed = _select_functions(functions, tool_choice)
    if tool_choice.mode == "required":
        return _build_required_grammar(tool_format, allowed, tool_choice.parallel, validator)
    if not allowed:
        return None
    if not tool_format.supports_auto_choice:
        advice = 'use "required" or name a tool, or give a --chat-template with <tool_call> tags'
        message = f'tool_choice "auto" cannot read the calls of this model\'s template: {advice}'
        raise RequestError(message, "tool_choice")

    excludes_tools = len(allowed) < len(functions)
    has_strict_tool = any(function.get("strict") for function in allowed)
    if response_schema is None and not excludes_tools and not has_strict_tool:
        return None

    # A tool that is not strict may have any arguments, as it could without a grammar.
    allowed = _replace_non_strict_schemas(allowed, repeat(_ANY_ARGUMENTS_SCHEMA))
    start_rules = []
    if response_schema is not None:
        start_rules = ["start: answer | calls", f"answer: {build_json_rule(response_schema, strict=True)}"]
    call_rules = tool_format.build_rules(allowed, tool_choice.parallel, text_first=response_schema is None)
    return _join_rules(start_rules, call_rules)


def get_parameters_schema(function: Json) -> Json:
    """Returns the JSON schema of a function's parameters. A function without one takes no arguments."""
    return function.get("parameters") or _NO_PARAMETERS_SCHEMA


def build_json_rule(schema: Json, strict: bool) -> str:
    """Returns the Lark for JSON that satisfies `schema`. Unless `strict`, llguidance skips what it cannot enforce."""
    options = _WHITESPACE_OPTIONS | {"lenient": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def quote(text: str) -> str:
    """Returns `text` as a string literal of Lark."""
    return json.dumps(text, ensure_ascii=False)


def _build_required_grammar(
    tool_format: ToolFormat, functions: list[Json], parallel: bool, validator: GrammarValidator | None
) -> str:
    """Returns the grammar of an output that must call a tool. Only a strict tool's schema can make it invalid."""

    def build(non_strict_schemas: Iterable[Json]) -> str:
        enforced = _replace_non_strict_schemas(functions, non_strict_schemas)
        return _join_rules(["start: calls"], tool_format.build_rules(enforced, parallel, text_first=False))

    schemas = [get_parameters_schema(function) for function in functions if not function.get("strict")]
    if not schemas or validator is None:
        return build(repeat(_ANY_ARGUMENTS_SCHEMA))

    try:
        grammar = build(validator.loosen_tool_schemas(schemas))
        validator.validate("grammar", grammar)
    except RequestError as error:
        # The schemas are too large or too costly, or a strict tool is at fault and fails again.
        grammar = build(repeat(_ANY_ARGUMENTS_SCHEMA))
        with suppress(RequestError):
            validator.validate("grammar", grammar)
            _warn_of_unenforced_schemas(str(error))
    return grammar


@lru_cache(maxsize=64)
def _warn_of_unenforced_schemas(cause: str) -> None:
    """Logs each cause once, since an agent sends the same tools with every request."""
    logger.warning("A required call may have any arguments unless its tool is strict, as the grammar failed: %s", cause)


def _replace_non_strict_schemas(functions: list[Json], schemas: Iterable[Json]) -> list[Json]:
    """Gives each function that is not strict the next of `schemas` as its parameters."""
    remaining_schemas = iter(schemas)
    return [
        function if function.get("strict") else {"name": function["name"], "parameters": next(remaining_schemas)}
        for function in functions
    ]


def _select_functions(functions: list[Json], tool_choice: ToolChoice) -> list[Json]:
    """Returns the functions that `tool_choice` allows, or raises `RequestError` if it cannot be satisfied."""
    known_names = {function["name"] for function in functions}
    for name in tool_choice.names or ():
        if name not in known_names:
            raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")

    allowed_names = known_names if tool_choice.names is None else set(tool_choice.names)
    allowed = [function for function in functions if function["name"] in allowed_names]
    if not allowed and (tool_choice.mode == "required" or tool_choice.names is not None):
        raise RequestError("tool_choice needs at least one tool", "tool_choice")
    return allowed


def _join_rules(start_rules: list[str], call_rules: Iterable[str]) -> str:
    """Joins lazily built rules, and stops at the size limit: `$ref`s can make a grammar far larger than its schemas."""
    rules = []
    grammar_len = 0
    for rule in chain(start_rules, call_rules):
        rules.append(rule)
        grammar_len += len(rule)
        if grammar_len > MAX_GRAMMAR_BYTES:
            raise RequestError(f"tools cannot be enforced: their grammar has over {MAX_GRAMMAR_BYTES} bytes", "tools")
    return "\n".join(rules)
