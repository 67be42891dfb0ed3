"""Reads a hand-written JSON or YAML case file, without either format's silent surprises.

A duplicate key does not override the first, an integer is never read as octal or sexagesimal, and a name is text.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rorqual.errors import BenchError, summarize_error
from rorqual.files import read_text

# A key that is written twice gets this value. The caller raises the error, because it can best say where the key is.
DUPLICATE_KEY = object()

_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_INT_TAG = _STANDARD_TAG_PREFIX + "int"
_STR_TAG = _STANDARD_TAG_PREFIX + "str"
_MERGE_TAG = _STANDARD_TAG_PREFIX + "merge"
_DUPLICATE_KEY_TAG = "!repeated"
_MAX_INT_LEN = 100  # Longer text is not parsed, since no field could accept its value.


def read_document(path: Path) -> Any:
    """Parses the file as YAML if its name ends in `.yaml` or `.yml`, and otherwise as JSON."""
    text = read_text(path, BenchError)
    is_yaml = path.name.lower().endswith((".yaml", ".yml"))
    try:
        if is_yaml:
            return yaml.load(text, _CaseFileLoader)
        return json.loads(text, object_pairs_hook=_build_dict_marking_duplicates, parse_int=parse_int_or_keep_text)
    except RecursionError:
        reason = "it is nested too deeply"
    except yaml.MarkedYAMLError as error:
        reason = ", ".join(part for part in (error.context, error.problem) if part)
        if error.problem_mark:
            reason += f": line {error.problem_mark.line + 1} column {error.problem_mark.column + 1}"
    except Exception as error:  # On a bad date or tag, PyYAML lets through whatever its constructors raise.
        reason = summarize_error(error)
        if not is_yaml and "cases:" in text:
            reason += " (a YAML file's name must end in .yaml or .yml)"
    raise BenchError(f"{path} is not valid {'YAML' if is_yaml else 'JSON'}: {reason}")


def parse_int_or_keep_text(text: str) -> int | str:
    """Parses a decimal, `0x` or `0b` integer. Anything else stays text, and so fails the caller's check of its field.

    YAML 1.1 would read 0100 as 64, and 64:3 as 3843.
    """
    if len(text) <= _MAX_INT_LEN:
        base = 0 if text.startswith(("0x", "0b")) else 10
        with suppress(ValueError):
            return int(text, base)
    return text


def _build_dict_marking_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        mapping[key] = DUPLICATE_KEY if key in mapping else value
    return mapping


class _CaseFileLoader(yaml.SafeLoader):
    """A YAML loader that follows this module's rules for keys, integers and names."""

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        return parse_int_or_keep_text(self.construct_scalar(node))

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Marks duplicate keys and makes names text, and then resolves `<<`, whose keys a mapping may override."""
        seen_keys: set[object] = set()
        for pair_idx, (key, value) in enumerate(node.value):
            is_standard_scalar = isinstance(value, yaml.ScalarNode) and value.tag.startswith(_STANDARD_TAG_PREFIX)
            if _get_key_identity(key) in seen_keys and key.tag != _MERGE_TAG:
                node.value[pair_idx] = (key, yaml.ScalarNode(_DUPLICATE_KEY_TAG, ""))
            elif key.value == "name" and is_standard_scalar:  # 8192, 1.10 and `no` are all valid names.
                node.value[pair_idx] = (key, yaml.ScalarNode(_STR_TAG, value.value))
            seen_keys.add(_get_key_identity(key))

        super().flatten_mapping(node)
        # PyYAML keeps the pairs that are overridden, so merges of merges would grow exponentially.
        last_pair_by_key = {_get_key_identity(key): (key, value) for key, value in node.value}
        node.value = list(last_pair_by_key.values())


def _get_key_identity(key: yaml.Node) -> object:
    """Returns a hashable value that is equal for two occurrences of the same key."""
    return key.value if isinstance(key, yaml.ScalarNode) else key


_CaseFileLoader.add_constructor(_INT_TAG, _CaseFileLoader.construct_yaml_int)
_CaseFileLoader.add_constructor(_DUPLICATE_KEY_TAG, lambda loader, node: DUPLICATE_KEY)
