"""Renders and constrains tool calls in DSML, DeepSeek's markup for them. `dsml_parser` reads it.

`｜DSML｜` is one added token, and everything else is ordinary text. V4 writes a call like this:

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="get_weather">
    <｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>
    <｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls>

A value is raw text if `string="true"`, and otherwise JSON. V4.1 differs only in the names of the tags.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import Json, parse_call_arguments, to_json
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.dsml_lexer import DSML_TOKEN
from rorqual.text.tools.dsml_parser import DsmlParser
from rorqual.text.tools.schema_resolver import SchemaResolver
from rorqual.text.tools.tool_grammar import (
    ANY_TEXT,
    WHOLE_OBJECT_KEYWORDS,
    build_json_rule,
    get_parameters_schema,
    quote,
)

# Only llguidance's JSON grammar can enforce these keywords of a string's schema.
_JSON_ONLY_KEYWORDS = {"enum", "const", "allOf", "anyOf", "oneOf", "not", "$ref", "pattern"}


class _Parameter(NamedTuple):
    """One element in the sequence of parameters that a call's grammar allows."""

    name: str | None  # None stands for additional parameters, which may have any name.
    schema: Any
    quantifier: str  # This is Lark's suffix: "" if the parameter is required, "?" if optional, and "*" if repeated.


class DsmlToolFormat:
    """The `ToolFormat` of DeepSeek V4 and V4.1."""

    supports_auto_choice = True
    call_ends_reasoning = True

    def __init__(self, tokenizer: Tokenizer, is_v41: bool) -> None:
        self.added_tokens: dict[int, str] = {}
        if DSML_TOKEN in tokenizer.added_token_ids:
            self.added_tokens[tokenizer.added_token_ids[DSML_TOKEN]] = str(DSML_TOKEN)
        self._calls_tag = " calls" if is_v41 else "tool_calls"
        self._invoke_tag = " invoke" if is_v41 else "invoke"
        self._parameter_tag = " parameter" if is_v41 else "parameter"

    def create_parser(self, functions: Sequence[Json]) -> DsmlParser:
        return DsmlParser(functions)

    def render_calls(self, tool_calls: Sequence[Mapping[str, Any]]) -> list[str]:
        """Renders the tool calls of a past message as pieces of a prompt, for `Tokenizer.encode_pieces`."""
        if not tool_calls:
            return []

        pieces = ["\n\n<", DSML_TOKEN, f"{self._calls_tag}>"]
        for call in tool_calls:
            pieces += ["\n<", DSML_TOKEN, f'{self._invoke_tag} name="{call["function"]["name"]}">']
            arguments = parse_call_arguments(call)
            for name, value in arguments.items():
                string_attribute = "true" if isinstance(value, str) else "false"
                text = value if isinstance(value, str) else to_json(value)
                pieces += ["\n<", DSML_TOKEN, f'{self._parameter_tag} name="{name}" string="{string_attribute}">{text}']
                pieces += ["</", DSML_TOKEN, f"{self._parameter_tag}>"]
            # A call without arguments has a blank line between its tags.
            pieces += ["\n</" if arguments else "\n\n</", DSML_TOKEN, f"{self._invoke_tag}>"]
        pieces += ["\n</", DSML_TOKEN, f"{self._calls_tag}>"]
        return pieces

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterator[str]:
        [token_id] = self.added_tokens
        dsml = f"<[{token_id}]>"  # This is llguidance's syntax for a token id.
        call_rules = [f"call_{i}" for i in range(len(functions))]
        calls = "call+" if parallel else "call"

        if text_first:
            yield "start: TEXT? | LEAD block"
            yield "TEXT: /(?s:.+)/"
            yield f'LEAD: {ANY_TEXT} "<"'
        yield r'calls: "\n\n<" block'
        yield rf'block: {dsml} "{self._calls_tag}>" {calls} "\n</" {dsml} "{self._calls_tag}>"'
        yield rf'call: open ({" | ".join(call_rules)}) ("\n</" | "\n\n</") {dsml} "{self._invoke_tag}>"'
        yield rf'open: "\n<" {dsml}'
        yield f'close: {dsml} "{self._parameter_tag}>"'
        yield r'ANY_NAME: /"[^"<>\n]+"/'
        for call_rule, function in zip(call_rules, functions, strict=True):
            yield from self._build_call_rules(call_rule, function)

    def _build_call_rules(self, call_rule: str, function: Json) -> Iterator[str]:
        """Yields the rule `call_rule`, which matches one function's name and parameters, and the rules that it uses."""
        resolver = SchemaResolver(get_parameters_schema(function))
        strict = function.get("strict") is True
        schema = resolver.resolve(resolver.root)
        unsupported_keywords = WHOLE_OBJECT_KEYWORDS & schema.keys()
        if strict and unsupported_keywords:
            keyword = min(unsupported_keywords)
            raise RequestError(f"tools: a strict tool's parameters cannot use {keyword} at the top level", "tools")

        objects = [schema] if strict else resolver.split_objects(schema)
        body_rules = [f"{call_rule}_{i}" for i in range(len(objects))]
        name = quote(f'{self._invoke_tag} name="{function["name"]}">')
        yield f"{call_rule}: {name} ({' | '.join(body_rules)})"
        for body_rule, object_schema in zip(body_rules, objects, strict=True):
            yield from self._build_body_rules(body_rule, resolver, object_schema, strict)

    def _build_body_rules(self, body_rule: str, resolver: SchemaResolver, schema: Json, strict: bool) -> Iterator[str]:
        """Yields the rule `body_rule`, which matches the parameters that `schema` lists, and the rules that it uses."""
        elements = []
        listed_names: list[str] = []
        for parameter_idx, parameter in enumerate(_iter_parameters(schema, strict)):
            value_rules = []
            for alternative_idx, value_schema in enumerate(resolver.split_alternatives(parameter.schema)):
                value_rule = f"{body_rule}_{parameter_idx}_{alternative_idx}"
                value_rules.append(value_rule)
                yield _build_value_rules(value_rule, resolver, value_schema, strict)

            if parameter.name is None:
                # A listed parameter must not escape its own schema by passing for an additional one.
                other_name = f"ANY_NAME & ~({' | '.join(listed_names)})" if listed_names else "ANY_NAME"
                name = f"{body_rule.upper()}_NAME"
                yield f'{name}: "{self._parameter_tag} name=" ({other_name})'
            else:
                listed_names.append(quote(f'"{parameter.name}"'))
                name = quote(f'{self._parameter_tag} name="{parameter.name}"')
            elements.append(f"(open {name} ({' | '.join(value_rules)}) close){parameter.quantifier}")
        yield f"{body_rule}: {' '.join(elements)}"


def _iter_parameters(schema: Json, strict: bool) -> Iterator[_Parameter]:
    """Yields a function's parameters in the order of its schema.

    Additional parameters are allowed only if the schema has no `properties`, or allows them explicitly.
    """
    properties = schema.get("properties", {})
    required_names = schema.get("required", [])
    are_names_valid = isinstance(required_names, list) and all(isinstance(name, str) for name in required_names)
    if not isinstance(properties, dict) or not are_names_valid:
        raise RequestError("tools: properties must be an object, and required must be a list of names", "tools")

    additional_schema = schema.get("additionalProperties", "properties" not in schema)
    if schema.get("patternProperties") and not strict:
        additional_schema = True  # The patterns are not enforced, so the names that they allow must stay possible.
    required = dict.fromkeys(required_names)
    # A required name that `properties` does not list follows the listed names.
    for name in properties | required:
        parameter_schema = properties.get(name, additional_schema or {})
        if parameter_schema is not False:
            yield _Parameter(name, parameter_schema, quantifier="" if name in required else "?")

    # A grammar cannot keep an additional parameter from being repeated, so a strict tool has only those that it lists.
    if additional_schema is not False and not (strict and properties):
        yield _Parameter(None, additional_schema, quantifier="*")


def _build_value_rules(rule: str, resolver: SchemaResolver, schema: Json, strict: bool) -> str:
    """Returns two lines that define `rule`, which matches from the `string` attribute to the `</` after the value."""
    pattern = _build_raw_string_pattern(schema, strict)
    if pattern is not None:
        terminal = rule.upper()
        lines = [rf'{rule}: " string=\"true\">" {terminal}', f'{terminal}: ({pattern}) "</"']
    else:
        json_rule = build_json_rule(resolver.make_standalone(schema), strict)
        lines = [rf'{rule}: " string=\"false\">" {rule}_json "</"', f"{rule}_json: {json_rule}"]
    return "\n".join(lines)


def _build_raw_string_pattern(schema: Json, strict: bool) -> str | None:
    """Returns the Lark for a string value that is written as raw text, or None if the value is written as JSON.

    DSML allows a string to be written as JSON too, which is used where only the JSON grammar can enforce its schema.
    """
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and isinstance(choices, list) and all(isinstance(choice, str) for choice in choices):
        return " | ".join(map(quote, choices))

    if schema.get("type") != "string":
        return None
    if _JSON_ONLY_KEYWORDS & schema.keys() or (strict and "format" in schema):
        return None

    min_len = schema.get("minLength", 0)
    max_len = schema.get("maxLength")
    if type(min_len) is not int or type(max_len or 0) is not int:
        return None
    bounds = f"{min_len}," if max_len is None else f"{min_len},{max_len}"
    return f"/(?s:.{{{bounds}}})/"
