"""Reads a JSON or YAML file that a person wrote, without the silent surprises of either format."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rorqual.errors import BenchError, summarize_error
from rorqual.files import read_text

DUPLICATE_KEY = object()  # the value of a key that is written twice; the caller knows best how to name the place
_TAG = "tag:yaml.org,2002:"


def read_document(path: Path) -> Any:
    text = read_text(path, BenchError)
    is_yaml = path.name.lower().endswith((".yaml", ".yml"))
    try:
        if is_yaml:
            return yaml.load(text, _Loader)
        return json.loads(text, object_pairs_hook=_mapping, parse_int=parse_int_or_keep_text)
    except RecursionError:
        reason = "it is nested too deeply"
    except yaml.MarkedYAMLError as error:
        reason = ", ".join(filter(None, [error.context, error.problem]))
        if error.problem_mark:
            reason += f": line {error.problem_mark.line + 1} column {error.problem_mark.column + 1}"
    except Exception as error:  # on a bad date or tag, PyYAML lets through whatever its constructors raise
        reason = summarize_error(error)
        if not is_yaml and "cases:" in text:
            reason += " (a YAML file's name must end in .yaml or .yml)"
    raise BenchError(f"{path} is not valid {'YAML' if is_yaml else 'JSON'}: {reason}")


def parse_int_or_keep_text(text: str) -> int | str:
    """What stays text fails the caller's check of its field. YAML 1.1 would read 0100 as 64, and 64:3 as 3843."""
    with suppress(ValueError):
        if len(text) <= 100:
            return int(text, 0 if text.startswith(("0x", "0b")) else 10)
    return text


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        mapping[key] = DUPLICATE_KEY if key in mapping else value
    return mapping


class _Loader(yaml.SafeLoader):
    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        return parse_int_or_keep_text(self.construct_scalar(node))

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Resolves `<<`, whose keys a mapping may override."""
        written: set[object] = set()
        for index, (key, value) in enumerate(node.value):
            if _identity(key) in written and key.tag != _TAG + "merge":
                node.value[index] = key, yaml.ScalarNode("!repeated", "")
            elif key.value == "name" and isinstance(value, yaml.ScalarNode) and value.tag.startswith(_TAG):
                node.value[index] = key, yaml.ScalarNode(_TAG + "str", value.value)  # 8192, 1.10 and `no` are names
            written.add(_identity(key))
        super().flatten_mapping(node)
        # PyYAML keeps overridden pairs, so merges of merges would grow exponentially.
        node.value = list({_identity(key): (key, value) for key, value in node.value}.values())


def _identity(key: yaml.Node) -> object:
    return key.value if isinstance(key, yaml.ScalarNode) else key


_Loader.add_constructor(_TAG + "int", _Loader.construct_yaml_int)
_Loader.add_constructor("!repeated", lambda loader, node: DUPLICATE_KEY)
