"""When a reply's tool calls need a grammar, and the parts of one that every markup shares. Grammars are in Lark."""

import json
from collections.abc import Iterable
from itertools import chain
from typing import Any
from urllib.parse import unquote

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import Json, ToolChoice
from rorqual.text.chat.output_parser import ToolFormat
from rorqual.text.grammar.validator import MAX_GRAMMAR_BYTES

ANY_TEXT = "/(?s:.*)/"
# Keywords of an object that say more than its list of properties can.
WHOLE_OBJECT_KEYWORDS = {"anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"}
WHOLE_OBJECT_KEYWORDS |= {"patternProperties", "propertyNames", "dependentRequired", "dependentSchemas", "dependencies"}

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NOTES = {"title", "description", "default", "examples", "$comment", "$schema", "$defs", "definitions"}
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_MOST_BRANCHES = 64


def build_tool_grammar(
    tool_format: ToolFormat, functions: list[Json], tool_choice: ToolChoice, response_schema: Json | None
) -> str | None:
    """None if the model may write what it likes. `answer` is the schema of a reply that calls nothing."""
    known = {function["name"] for function in functions}
    chosen = known if tool_choice.names is None else set(tool_choice.names)
    for name in chosen - known:
        raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")
    allowed = [function for function in functions if function["name"] in chosen]
    if not allowed and (tool_choice.mode == "required" or tool_choice.names is not None):
        raise RequestError("tool_choice needs at least one tool", "tool_choice")
    if tool_choice.mode == "required":
        return _joined(["start: calls"], tool_format.build_rules(allowed, tool_choice.parallel, text_first=False))
    if allowed and not tool_format.supports_auto_choice:
        advice = 'use "required" or name a tool, or give a --chat-template with <tool_call> tags'
        raise RequestError(
            f'tool_choice "auto" cannot read the calls of this model\'s template: {advice}', "tool_choice"
        )
    if not allowed or (
        response_schema is None and len(allowed) == len(functions) and not any(f.get("strict") for f in allowed)
    ):
        return None
    # A tool that is not strict stays as free as it would be without a grammar.
    allowed = [f if f.get("strict") else {"name": f["name"], "parameters": {"type": "object"}} for f in allowed]
    start = (
        []
        if response_schema is None
        else ["start: answer | calls", f"answer: {build_json_rule(response_schema, strict=True)}"]
    )
    return _joined(start, tool_format.build_rules(allowed, tool_choice.parallel, text_first=response_schema is None))


def _joined(start: list[str], rules: Iterable[str]) -> str:
    """References can make a grammar far larger than its schemas, so this stops at the limit."""
    lines, size = [], 0
    for rule in chain(start, rules):
        lines.append(rule)
        if (size := size + len(rule)) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"tools cannot be enforced: their grammar has over {MAX_GRAMMAR_BYTES} bytes", "tools")
    return "\n".join(lines)


def get_parameters_schema(function: Json) -> Json:
    return function.get("parameters") or _NO_PARAMETERS


def build_json_rule(schema: Json, strict: bool) -> str:
    """Unless it is `strict`, keywords that llguidance cannot enforce are passed over."""
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": not strict}}, ensure_ascii=False)


class SchemaResolver:
    """The parts of one JSON schema, for a markup that writes each parameter by itself."""

    def __init__(self, root: Json) -> None:
        self.root = root

    def resolve(self, schema: Any) -> Json:
        """What a chain of plain references leads to."""
        for _ in range(_MOST_BRANCHES):
            if not isinstance(schema, dict) or schema.keys() - _NOTES != {"$ref"}:
                return schema if isinstance(schema, dict) else {}
            schema = self._target(schema["$ref"])
        raise RequestError("tools: a $ref leads back to itself", "tools")

    def split_alternatives(self, schema: Any) -> list[Json]:
        """Its alternatives, so that a string among them can be written as plain text."""
        found: list[Json] = []
        waiting = [schema]
        for _ in range(_MOST_BRANCHES):
            branch = self.resolve(waiting.pop(0))
            if branch.keys() - _NOTES == {"anyOf"} and isinstance(branch["anyOf"], list) and branch["anyOf"]:
                waiting += branch["anyOf"]
            else:
                found += _string_apart(branch)
            if not waiting:
                return found
        return [schema]

    def make_standalone(self, schema: Json) -> Json:
        """A part that can stand by itself: it takes along what its references lead to."""
        places: dict[str, int] = {}
        targets: list[Any] = []

        def moved(value: Any) -> Any:
            if not isinstance(value, dict):
                return [*map(moved, value)] if isinstance(value, list) else value
            copy = {key: moved(item) for key, item in value.items() if not (key == "$id" and isinstance(item, str))}
            if isinstance(reference := value.get("$ref"), str):
                if places.setdefault(reference, len(targets)) == len(targets):
                    targets.append(self._target(reference))
                copy["$ref"] = f"#/$defs/{places[reference]}"
            return copy

        part = moved(schema)
        definitions = {str(place): moved(target) for place, target in enumerate(targets)}  # which grows meanwhile
        return dict(part | {"$defs": definitions} if targets else part)

    def _target(self, reference: Any) -> Any:
        target: Any = self.root
        try:
            start, *steps = unquote(reference).split("/")
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError, AttributeError):
            start = None
        if start != "#":
            raise RequestError(f"tools: the $ref {reference!r:.80} leads to nothing in its schema", "tools")
        return target


def _string_apart(schema: Json) -> list[Json]:
    kinds, options = schema.get("type") if schema.keys() - _NOTES else _ALL_TYPES, schema.get("enum")
    if not isinstance(kinds, list) or "string" not in kinds or "const" in schema:
        return [schema]
    if isinstance(options, list) and options:
        groups = [[option for option in options if isinstance(option, str) == text] for text in (True, False)]
        return [schema | {"enum": group} for group in groups if group]
    return [schema | {"type": kind} for kind in ("string", [kind for kind in kinds if kind != "string"]) if kind]
