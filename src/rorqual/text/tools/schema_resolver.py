"""Takes a tool's JSON schema apart, for a format such as DSML that writes each parameter separately."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from rorqual.errors import RequestError
from rorqual.text.chat.conversation import Json

# These keywords do not constrain a value.
_ANNOTATION_KEYWORDS = {"title", "description", "default", "examples", "$comment", "$schema", "$defs", "definitions"}
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_MAX_REFERENCE_CHAIN_LEN = 64
_MAX_ALTERNATIVES = 64
_MAX_SPLIT_STEPS = 256


class SchemaResolver:
    """Resolves the `$ref`s within one JSON schema, and extracts subschemas from it."""

    def __init__(self, root: Json) -> None:
        self.root = root

    def resolve(self, schema: Any) -> Json:
        """Follows `$ref` for as long as it is the schema's only constraint. A boolean schema becomes an empty one."""
        for _ in range(_MAX_REFERENCE_CHAIN_LEN):
            if not isinstance(schema, dict):
                return {}
            if _get_constraint_keywords(schema) != {"$ref"}:
                return schema
            schema = self.look_up(schema["$ref"])
        raise RequestError("tools: a $ref leads back to itself", "tools")

    def find_properties(self) -> Json:
        """Returns the schema of each property that the root names, directly or through `$ref`s and combinators.

        Whatever is invalid in the root is passed over.
        """
        properties: Json = {}
        pending: list[Any] = [self.root]
        visited_ids = set()
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in visited_ids:
                continue
            visited_ids.add(id(schema))

            if isinstance(schema.get("properties"), dict):
                properties |= schema["properties"]
            for name in _get_list(schema, "required"):
                if isinstance(name, str):
                    properties.setdefault(name, {})
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += _get_list(schema, keyword)
            if "$ref" in schema:
                with suppress(RequestError):
                    pending.append(self.look_up(schema["$ref"]))
        return properties

    def split_alternatives(self, schema: Any) -> list[Json]:
        """Splits a union into its alternatives, so that a string among them can be written as raw text.

        A schema with too many alternatives is returned whole.
        """
        alternatives: list[Json] = []
        pending = [schema]
        for _ in range(_MAX_ALTERNATIVES):
            current = self.resolve(pending.pop(0))
            members = current.get("anyOf")
            if _get_constraint_keywords(current) == {"anyOf"} and isinstance(members, list) and members:
                pending += members
            else:
                alternatives += _split_off_strings(current)
            if not pending:
                return alternatives
        return [schema]

    def split_objects(self, schema: Json) -> list[Json]:
        """Returns schemas without `$ref`, `allOf` or `anyOf` at the top, such that an object must satisfy one of them.

        `schema` must have been loosened. If it has too many alternatives, only its own properties are kept.
        """
        objects: list[Json] = []
        # Each alternative is the keywords that have been merged so far, and the subschemas that remain.
        alternatives: list[tuple[Json, list[Any]]] = [({}, [schema])]
        for _ in range(_MAX_SPLIT_STEPS):
            merged, remaining = alternatives.pop()
            if not remaining:
                objects.append(merged)
            elif _may_be_object(remaining[0]):
                current = remaining[0] if isinstance(remaining[0], dict) else {}
                merged = _merge_objects(merged, current)
                remaining = [*_get_list(current, "allOf"), *remaining[1:]]
                if "$ref" in current:
                    remaining.insert(0, self.look_up(current["$ref"]))
                for branch in reversed(_get_list(current, "anyOf")):
                    alternatives.append((merged, [branch, *remaining]))
                if "anyOf" not in current:
                    alternatives.append((merged, remaining))
            if not alternatives:
                break
        if alternatives or not objects:
            return [_merge_objects({}, schema) | {"additionalProperties": True}]
        return objects

    def make_standalone(self, schema: Json) -> Json:
        """Returns a copy of a subschema whose `$defs` hold everything that it references, directly or indirectly."""
        index_by_reference: dict[str, int] = {}
        targets: list[Any] = []

        def rewrite_references(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(rewrite_references, value))
            if not isinstance(value, dict):
                return value

            # An `$id` would change the base against which the rewritten references resolve.
            rewritten = {
                key: rewrite_references(item)
                for key, item in value.items()
                if not (key == "$id" and isinstance(item, str))
            }
            reference = value.get("$ref")
            if isinstance(reference, str):
                if reference not in index_by_reference:
                    index_by_reference[reference] = len(targets)
                    targets.append(self.look_up(reference))
                rewritten["$ref"] = f"#/$defs/{index_by_reference[reference]}"
            return rewritten

        standalone: Json = rewrite_references(schema)
        # Rewriting a target can append further targets, which this loop then reaches too.
        definitions = {}
        for index, target in enumerate(targets):
            definitions[str(index)] = rewrite_references(target)
        if definitions:
            standalone["$defs"] = definitions
        return standalone

    def look_up(self, reference: Any) -> Any:
        """Returns the part of the root schema at a JSON pointer such as `#/$defs/name`."""
        target: Any = self.root
        try:
            document, *segments = unquote(reference).split("/")
            for segment in segments:
                key = segment.replace("~1", "/").replace("~0", "~")  # These are the escapes of JSON Pointer.
                target = target[int(segment)] if isinstance(target, list) else target[key]
            is_found = document == "#"
        except (LookupError, TypeError, ValueError, AttributeError):
            is_found = False
        if not is_found:
            raise RequestError(f"tools: the $ref {reference!r:.80} was not found in its schema", "tools")
        return target


def _get_list(schema: Json, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _get_constraint_keywords(schema: Json) -> set[str]:
    return schema.keys() - _ANNOTATION_KEYWORDS


def _may_be_object(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return schema is not False
    return schema.get("type", "object") == "object" or "object" in _get_list(schema, "type")


def _merge_objects(first: Json, second: Json) -> Json:
    """Returns a schema with the properties of two schemas of objects. If both set a keyword, the second one's holds."""
    merged = first | {key: second[key] for key in ("additionalProperties", "patternProperties") if key in second}
    merged["required"] = _get_list(first, "required") + _get_list(second, "required")
    if "properties" in second:
        properties = dict(first.get("properties", {}))
        for name, schema in second["properties"].items():
            earlier = properties.get(name)
            properties[name] = earlier | schema if isinstance(earlier, dict) and isinstance(schema, dict) else schema
        merged["properties"] = properties
    return merged


def _split_off_strings(schema: Json) -> list[Json]:
    """Splits a schema that allows several types into one schema for strings and one for the other types."""
    types = schema.get("type") if _get_constraint_keywords(schema) else _ALL_TYPES
    if not isinstance(types, list) or "string" not in types:
        return [schema]
    if schema.keys() & {"const", "$ref", "allOf", "anyOf", "oneOf"}:
        return [schema]  # These may rule out one of the types, and llguidance refuses a schema that allows nothing.

    values = schema.get("enum")
    if isinstance(values, list) and values:
        strings = [value for value in values if isinstance(value, str)]
        other_values = [value for value in values if not isinstance(value, str)]
        return [schema | {"enum": group} for group in (strings, other_values) if group]

    alternatives = [schema | {"type": "string"}]
    other_types = [name for name in types if name != "string"]
    if other_types:
        alternatives.append(schema | {"type": other_types})
    return alternatives
