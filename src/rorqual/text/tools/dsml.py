"""DSML, DeepSeek's markup for tool calls: how it is written and enforced."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import Json, Message, parse_call_arguments, to_json
from rorqual.text.tokenizer import Tokenizer
from rorqual.text.tools.dsml_parser import DSML_TOKEN, DsmlParser
from rorqual.text.tools.tool_grammar import (
    ANY_TEXT,
    WHOLE_OBJECT_KEYWORDS,
    SchemaResolver,
    build_json_rule,
    get_parameters_schema,
)


class DsmlToolFormat:
    supports_auto_choice = call_ends_reasoning = True

    def __init__(self, tokenizer: Tokenizer, is_v41: bool) -> None:
        self.added_tokens = (
            {tokenizer.added_token_ids[DSML_TOKEN]: str(DSML_TOKEN)} if DSML_TOKEN in tokenizer.added_token_ids else {}
        )
        names = (" calls", " invoke", " parameter") if is_v41 else ("tool_calls", "invoke", "parameter")
        self._block, self._invoke, self._parameter = names

    def create_parser(self) -> DsmlParser:
        return DsmlParser()

    def render_calls(self, calls: Sequence[Message]) -> list[str]:
        """Past calls, as pieces of a prompt."""
        pieces: list[str] = []
        for call in calls:
            pieces += ["\n<", DSML_TOKEN, f'{self._invoke} name="{call["function"]["name"]}">']
            arguments = parse_call_arguments(call)
            for name, value in arguments.items():
                typed = f'"true">{value}' if isinstance(value, str) else f'"false">{to_json(value)}'
                pieces += ["\n<", DSML_TOKEN, f'{self._parameter} name="{name}" string={typed}</', DSML_TOKEN]
                pieces += [f"{self._parameter}>"]
            pieces += ["\n</" if arguments else "\n\n</", DSML_TOKEN, f"{self._invoke}>"]
        return pieces and ["\n\n<", DSML_TOKEN, f"{self._block}>", *pieces, "\n</", DSML_TOKEN, f"{self._block}>"]

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterator[str]:
        [id] = self.added_tokens
        names = [f"call_{n}" for n in range(len(functions))]
        if text_first:
            yield from ["start: TEXT? | LEAD block", "TEXT: /(?s:.+)/", f'LEAD: {ANY_TEXT} "<"']
        yield from [
            r'calls: "\n\n<" block',
            rf'block: <[{id}]> "{self._block}>" call{"+" * parallel} "\n</" <[{id}]> "{self._block}>"',
            rf'call: open ({" | ".join(names)}) ("\n</" | "\n\n</") <[{id}]> "{self._invoke}>"',
            rf'open: "\n<" <[{id}]>',
            f'close: <[{id}]> "{self._parameter}>"',
            rf'ANY_NAME: "{self._parameter} name=" /"[^"<>\n]+"/',
        ]
        for name, function in zip(names, functions, strict=True):
            schemas, strict = SchemaResolver(get_parameters_schema(function)), function.get("strict") is True
            steps = [_literal(f'{self._invoke} name="{function["name"]}">')]
            for n, (key, schema, how_often) in enumerate(_parameters(schemas, strict)):
                branches = {f"{name}_{n}_{m}": branch for m, branch in enumerate(schemas.split_alternatives(schema))}
                head = "ANY_NAME" if key is None else _literal(f'{self._parameter} name="{key}"')
                steps.append(f"(open {head} ({' | '.join(branches)}) close){how_often}")
                yield from (_value_rules(rule, schemas, branch, strict) for rule, branch in branches.items())
            yield f"{name}: {' '.join(steps)}"


def _parameters(schemas: SchemaResolver, strict: bool) -> Iterator[tuple[str | None, Any, str]]:
    """Each one's name, schema and quantifier, in order. Others follow only if the schema lists none, or says so."""
    schema = schemas.resolve(schemas.root)
    if strict and (joint := WHOLE_OBJECT_KEYWORDS & schema.keys()):
        raise RequestError(f"tools: a strict tool's parameters cannot use {min(joint)} at the top", "tools")
    listed, names = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(names, list) or not all(isinstance(it, str) for it in names):
        raise RequestError("tools: properties must be an object, and required a list of names", "tools")
    others = schema.get("additionalProperties", "properties" not in schema)
    required = dict.fromkeys(names)
    for name in listed | required:
        if (inner := listed.get(name, others or {})) is not False:
            yield name, inner, "" if name in required else "?"
    if others is not False and not (strict and listed):  # another could repeat a listed name
        yield None, others, "*"


def _value_rules(name: str, schemas: SchemaResolver, schema: Json, strict: bool) -> str:
    """From the `string` attribute to the `</` after the value."""
    if (text := _raw_text(schema, strict)) is not None:
        return rf'{name}: " string=\"true\">" {name.upper()}' + f'\n{name.upper()}: ({text}) "</"'
    json_value = build_json_rule(schemas.make_standalone(schema), strict)
    return rf'{name}: " string=\"false\">" {name}_json "</"' + f"\n{name}_json: {json_value}"


def _raw_text(schema: Json, strict: bool) -> str | None:
    """None unless it is a string. One that only JSON's grammar can check is written as JSON, which DSML allows."""
    options = [schema["const"]] if "const" in schema else schema.get("enum")
    if options and isinstance(options, list) and all(isinstance(option, str) for option in options):
        return " | ".join(map(_literal, options))
    checked = {"enum", "const", "allOf", "anyOf", "oneOf", "not", "$ref", "pattern", *["format"] * strict}
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if schema.get("type") != "string" or checked & schema.keys() or {type(least), type(most or 0)} != {int}:
        return None
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
