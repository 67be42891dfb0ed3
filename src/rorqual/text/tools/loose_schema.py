"""Reduces a tool's JSON schema to the keywords that llguidance can enforce.

Schemas come from third parties, so a tool that is not strict may have any fault in its schema. Which keywords
llguidance refuses depends on their values and on each other, so this asks llguidance rather than keeping a list.
"""

import json
from collections.abc import Callable
from typing import Any

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import Json
from rorqual.text.tools.schema_resolver import SchemaResolver

# These are the keywords that llguidance knows. If two of them contradict each other, the earlier one is kept.
_KEYWORDS = (
    *("type", "$ref", "const", "enum", "anyOf", "allOf"),
    *("properties", "required", "patternProperties", "additionalProperties", "minProperties", "maxProperties"),
    *("prefixItems", "items", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_SIZE_BOUNDS = (("minLength", "maxLength"), ("minItems", "maxItems"), ("minProperties", "maxProperties"))
# The second keyword of each pair covers what the first leaves over, so it would forbid too much without the first.
_REMAINDER_KEYWORDS = (
    ("properties", "additionalProperties"),
    ("patternProperties", "additionalProperties"),
    ("prefixItems", "items"),
)
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_STRUCTURE_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items"}
_MAX_PLAIN_PROPERTIES = 100  # llguidance's limits allow about 500 optional properties in one object.

_DEFINITIONS_PATH = "#/$defs/"


class SchemaLoosener:
    """Loosens one schema of a function's parameters, from the innermost subschemas outward."""

    def __init__(self, root: Json, can_enforce: Callable[[Json], bool]) -> None:
        """`can_enforce` tells whether llguidance accepts a schema."""
        self._resolver = SchemaResolver(root)
        self._can_enforce = can_enforce
        # Every `$ref` is rewritten to point into `_definitions`, whose keys are numbers.
        self._definitions: Json = {}
        self._key_by_reference: dict[str, str] = {}
        self._unfinished_keys: set[str] = set()
        self._recursive_keys: set[str] = set()  # The definitions that were referenced while they were unfinished.

    def loosen(self) -> Json:
        """Returns the schema of an object, without annotations and without the keywords that cannot be enforced."""
        schema = self._loosen(self._inline_root_reference() | {"type": "object"})
        assert isinstance(schema, dict)
        return schema | {"$defs": self._definitions} if self._definitions else schema

    def _inline_root_reference(self) -> Json:
        """Returns the root, merged with the target of its `$ref`, so that the parameters are listed at the top."""
        root = _drop_nulls(self._resolver.root)
        visited_references = set()
        while isinstance(reference := root.pop("$ref", None), str) and reference not in visited_references:
            visited_references.add(reference)
            target = self._look_up(reference)
            if not isinstance(target, dict):
                break
            if "properties" in root:
                return root | {"$ref": reference}  # Both may list properties, which only llguidance can merge.
            root = _drop_nulls(target) | root
        return root

    def _loosen(self, schema: Any, own_key: str | None = None) -> Json | bool:
        """Loosens a subschema. `own_key` is its key in `_definitions`, if it is the target of a `$ref`."""
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}

        given = _normalize(schema)
        keywords = {}
        for keyword in _KEYWORDS:
            value = self._loosen_value(keyword, given[keyword]) if keyword in given else None
            if value is not None:
                keywords[keyword] = value
        target_key = keywords.get("$ref", "").removeprefix(_DEFINITIONS_PATH)
        if target_key in self._unfinished_keys:
            self._recursive_keys.add(target_key)
            keywords = {"$ref": keywords["$ref"]}  # llguidance allows no keyword beside a recursive `$ref`.

        if not self._is_enforceable(keywords, own_key):
            keywords = self._select_enforceable(keywords, own_key)
        for keyword, remainder_keyword in _REMAINDER_KEYWORDS:
            if given.get(keyword) and keyword not in keywords:
                keywords[remainder_keyword] = True
        return keywords

    def _loosen_value(self, keyword: str, value: Any) -> Any:
        """Returns a keyword's value with its subschemas loosened, or None if the value has the wrong shape."""
        match keyword:
            case "properties" | "patternProperties":
                return {name: self._loosen(item) for name, item in value.items()} if isinstance(value, dict) else None
            case "anyOf" | "allOf" | "prefixItems":
                return [self._loosen(item) for item in value] if isinstance(value, list) and value else None
            case "items" | "additionalProperties":
                return self._loosen(value) if isinstance(value, dict | bool) else None
            case "required":
                return [name for name in value if isinstance(name, str)] if isinstance(value, list) else None
            case "$ref":
                return self._define(value) if isinstance(value, str) else None
        return value

    def _define(self, reference: str) -> str | None:
        """Adds the loosened target of a `$ref` to the definitions. Returns the new `$ref`, or None without a target."""
        if reference not in self._key_by_reference:
            target = self._look_up(reference)
            if not isinstance(target, dict):
                return None
            key = str(len(self._definitions))
            self._key_by_reference[reference] = key
            self._definitions[key] = {}  # References from inside the target allow any value until it is finished.
            self._unfinished_keys.add(key)
            self._definitions[key] = self._loosen(target, own_key=key)
            self._unfinished_keys.remove(key)
        return _DEFINITIONS_PATH + self._key_by_reference[reference]

    def _look_up(self, reference: str) -> Any:
        try:
            return self._resolver.look_up(reference)
        except RequestError:
            return None

    def _select_enforceable(self, keywords: Json, own_key: str | None) -> Json:
        """Keeps each keyword that can be enforced together with those that were kept before it."""
        selected: Json = {}
        for keyword, value in keywords.items():
            if self._is_enforceable(selected | {keyword: value}, own_key):
                selected[keyword] = value
        return selected

    def _is_enforceable(self, schema: Json, own_key: str | None) -> bool:
        if own_key in self._recursive_keys:
            definitions = self._definitions | {own_key: schema}
            return self._can_enforce({"$ref": f"{_DEFINITIONS_PATH}{own_key}", "$defs": definitions})
        if _is_plain(schema):
            return True
        has_references = '"$ref"' in json.dumps(schema)
        return self._can_enforce(schema | {"$defs": self._definitions} if has_references else schema)


def _is_plain(schema: Json) -> bool:
    """Returns whether a schema is certain to be enforceable if its subschemas are.

    Most are, which saves a trial of about a millisecond for each. An agent's tools can have thousands of subschemas.
    """
    if schema.keys() == {"$ref"} or (schema.keys() == {"anyOf"} and False not in schema["anyOf"]):
        return True
    if schema.keys() == {"type", "enum"} and schema["type"] == "string" and isinstance(schema["enum"], list):
        return {type(choice) for choice in schema["enum"]} == {str}

    properties = schema.get("properties", {})
    return (
        schema.keys() <= _STRUCTURE_KEYWORDS
        and schema.get("type", "object") in _TYPES
        and len(properties) <= _MAX_PLAIN_PROPERTIES
        and all(properties.get(name, False) is not False for name in schema.get("required", ()))
    )


def _drop_nulls(schema: Json) -> Json:
    return {keyword: value for keyword, value in schema.items() if value is not None}


def _normalize(schema: Json) -> Json:
    """Returns a copy of one subschema without null keywords, and with other spellings rewritten for llguidance."""
    schema = _drop_nulls(schema)
    # A grammar cannot tell whether a value fits only one case.
    if "oneOf" in schema:
        schema.setdefault("anyOf", schema["oneOf"])
    # This is how older drafts describe a tuple.
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)

    for bounds in _SIZE_BOUNDS:
        for keyword in bounds:
            if isinstance(schema.get(keyword), float) and schema[keyword].is_integer():
                schema[keyword] = int(schema[keyword])
    # Nothing shows which of two contradictory bounds is the wrong one.
    for lower, upper in (*_SIZE_BOUNDS, ("minimum", "maximum")):
        are_numbers = all(isinstance(schema.get(keyword), int | float) for keyword in (lower, upper))
        if are_numbers and schema[lower] > schema[upper]:
            del schema[lower], schema[upper]
    return schema
