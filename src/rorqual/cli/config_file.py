"""Reads the YAML file of `rorqual serve --config` into a list of settings.

Any line may hold an API key, even one that is misspelled or misplaced. Errors therefore give a line's number and
perhaps a flag's name, and never a value or the YAML parser's own message.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rorqual.cli.keys import is_placeholder
from rorqual.errors import ConfigError
from rorqual.files import read_text

_NULL_TAG = "tag:yaml.org,2002:null"
_BOOL_TAG = "tag:yaml.org,2002:bool"
_INT_TAG = "tag:yaml.org,2002:int"
_FLOAT_TAG = "tag:yaml.org,2002:float"
_MERGE_TAG = "tag:yaml.org,2002:merge"

# YAML would read the braces in `[${A}, ${B}]` as mappings, so each variable's name is first put between two characters
# from Unicode's private use area. The values are substituted after parsing, and so can never be taken for YAML.
_VARIABLE = re.compile(r"(?<!\$)\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
_MARKED_VARIABLE_TEMPLATE = "\ue000\\1\ue001"
_MARKED_VARIABLE = re.compile("\ue000([A-Za-z0-9_]+)\ue001")
_UNESCAPED_VARIABLE_START = re.compile(r"(?<!\$)\$\{")

# This matches lower-case words with separators, unless they start with `sk-`, or with `api-key` and then go on.
_PLAUSIBLE_FLAG_NAME = re.compile(r"(?!sk[-_]|api[-_]key.)[a-z]+([-_.][a-z]+)*")
_NUMBER_WITH_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")  # PyYAML takes 1e-6 for text.
_CURLY_QUOTED = re.compile("[\u2018\u201c].*[\u2019\u201d]")
# If one of these flags ended up inside another flag's value, the server would start without its protection.
_SECURITY_FLAG_PATTERN = r"api[-_]key|ssl[-_]certfile"

# These causes of syntax errors are hard to see in an editor. Each is keyed by a pattern that its line matches.
_SYNTAX_ADVICE = {
    r"^\s*```": "remove the Markdown fence",
    r"^ *\t|:\t": "replace its tab with spaces",
    r"\u00a0": "replace its non-breaking space with a plain one",
}
_GENERAL_SYNTAX_ADVICE = "check its quotes, brackets and indentation, and that a colon and a space follow the name"
_MAX_NODES = 100_000  # Aliases of aliases multiply, so a short file can describe a huge value.


@dataclass(frozen=True)
class Setting:
    """One top-level `name: value` of the file.

    Scalars stay as they are written, because YAML would turn the API key 0123 into 83, and the name 1.10 into 1.1.
    """

    line: int
    name: str
    value: str | list[str] | dict[str, Any] | None


def read_settings(path: Path) -> list[Setting]:
    return _ConfigReader(path).read_settings()


def build_line_error(path: Path, line: int, problem: str) -> ConfigError:
    return ConfigError(f"{path}, line {line}: {problem}")


def is_safe_to_show(name: str) -> bool:
    """Returns whether an error may quote a name. One that does not look like a flag may be a misplaced API key."""
    return _PLAUSIBLE_FLAG_NAME.fullmatch(name) is not None


class _ConfigReader:
    """Walks the file's YAML nodes, which keep the line numbers, spellings and duplicate keys that loading discards."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = _VARIABLE.sub(_MARKED_VARIABLE_TEMPLATE, read_text(path, ConfigError))
        self._scalar_loader = yaml.SafeLoader("")
        self._num_nodes = 0

    def read_settings(self) -> list[Setting]:
        settings = []
        try:
            for document in self._compose_documents():
                for key, value in self._iter_pairs(document):
                    settings.append(self._read_setting(key, value))
        except RecursionError:
            raise ConfigError(f"{self._path} is nested too deeply, or has an alias that contains itself") from None
        return settings

    def _compose_documents(self) -> list[yaml.Node]:
        """Returns the root node of each YAML document that is not empty."""
        try:
            return [node for node in yaml.compose_all(self._text, yaml.SafeLoader) if node.tag != _NULL_TAG]
        except yaml.reader.ReaderError as error:
            line = self._text.count("\n", 0, error.position) + 1
            advice = "it holds a control character"
        except yaml.MarkedYAMLError as error:
            line = self._find_faulty_line(error)
            advice = self._choose_syntax_advice(line)
        raise build_line_error(self._path, line, f"this is not a YAML setting: {advice}")

    def _find_faulty_line(self, error: yaml.MarkedYAMLError) -> int:
        """Returns the line to fix. The parser notices an unclosed quote or bracket only on a later line."""
        mark = error.problem_mark
        if error.context_mark and "block" not in (error.context or ""):
            mark = error.context_mark  # This is where the quote or bracket opens.
        line_idx = mark.line if mark else 0

        # A quote that was left open ends at the quote that opens the next value.
        with suppress(yaml.YAMLError):
            for token in yaml.scan(self._text, yaml.SafeLoader):
                if isinstance(token, yaml.ScalarToken) and not token.plain and token.end_mark.line == line_idx:
                    return int(token.start_mark.line) + 1
        return line_idx + 1

    def _choose_syntax_advice(self, line: int) -> str:
        lines = self._text.splitlines()
        line_text = lines[line - 1] if line <= len(lines) else ""
        for pattern, advice in _SYNTAX_ADVICE.items():
            if re.search(pattern, line_text):
                return advice
        return _GENERAL_SYNTAX_ADVICE

    def _iter_pairs(self, mapping: yaml.Node) -> Iterator[tuple[yaml.ScalarNode, yaml.Node]]:
        """Yields a mapping's keys and values, including those that `<<` merges in. No pair overrides another."""
        if not isinstance(mapping, yaml.MappingNode):
            raise self._build_error(mapping, "expected lines such as `max-model-len: 8192`")
        for key, value in mapping.value:
            self._count_node(key)
            if key.tag == _MERGE_TAG:
                for merged_mapping in _as_list(value):
                    yield from self._iter_pairs(merged_mapping)
            elif isinstance(key, yaml.ScalarNode):
                yield key, value
            else:
                raise self._build_error(key, "expected a name before the colon")

    def _read_setting(self, key: yaml.ScalarNode, node: yaml.Node) -> Setting:
        line = key.start_mark.line + 1
        name = key.value
        is_api_key = name.replace("_", "-") == "api-key"
        if is_api_key:
            for item in _as_list(node):
                self._check_api_key(item)

        if isinstance(node, yaml.MappingNode):
            return Setting(line, name, self._read_json(node))

        # A dotted name sets one key of a JSON value, so a list, a boolean or an explicit null is respelled as JSON.
        is_list = isinstance(node, yaml.SequenceNode)
        needs_json_spelling = is_list or node.tag in (_BOOL_TAG, _NULL_TAG)
        if "." in name and needs_json_spelling and node.value != "":
            return Setting(line, name, json.dumps(self._read_json(node)))

        if not is_list:
            return Setting(line, name, None if node.tag == _NULL_TAG else self._read_text(node))
        if not is_api_key and any(item.tag == _NULL_TAG for item in node.value):
            raise self._build_error(node, "this list has an empty or null item: remove it, or put it in quotes")
        # An empty API key is kept, and refused once all the sources of keys are known.
        return Setting(line, name, ["" if item.tag == _NULL_TAG else self._read_text(item) for item in node.value])

    def _check_api_key(self, node: yaml.Node) -> None:
        """Refuses a value that would become a key that its author did not intend, and that others might guess."""
        if not isinstance(node, yaml.ScalarNode) or node.tag == _BOOL_TAG:
            raise self._build_error(node, "--api-key must be text or a list of texts: put each key in quotes")
        if is_placeholder(node.value):
            raise self._build_error(node, "--api-key is a placeholder: write ${NAME} to use an environment variable")
        if _CURLY_QUOTED.fullmatch(node.value):
            raise self._build_error(
                node, "--api-key is in curly quotes, which would be part of the key: use straight ones"
            )

    def _read_text(self, node: yaml.Node) -> str:
        """Returns a scalar as it is written, with its environment variables substituted."""
        if not isinstance(node, yaml.ScalarNode):
            raise self._build_error(node, "a flag's list can hold only plain values")
        if node.tag.startswith("!"):
            raise self._build_error(node, "YAML tags are not supported: put a value that starts with ! in quotes")
        spans_lines = node.end_mark.line > node.start_mark.line
        if spans_lines and re.search(rf"(^|\s)({_SECURITY_FLAG_PATTERN}):", node.value):
            raise self._build_error(
                node, "this value takes in a later line's flag: check its quotes and the indentation"
            )
        if _UNESCAPED_VARIABLE_START.search(node.value):  # Every well-formed variable is already marked.
            raise self._build_error(node, "a variable must be written as ${NAME}, and a literal ${ as $${")

        text = node.value.replace("$${", "${")
        return _MARKED_VARIABLE.sub(lambda match: self._read_variable(match[1], node), text)

    def _read_variable(self, name: str, node: yaml.Node) -> str:
        value = os.environ.get(name, "")
        if not value.strip():
            state = "empty" if name in os.environ else "not set"
            raise self._build_error(node, f"the environment variable {name} is {state}")
        return value

    def _read_json(self, node: yaml.Node) -> Any:
        """Converts the value of a flag that takes JSON into dicts, lists and typed scalars."""
        self._count_node(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._read_json(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return self._read_typed_scalar(node)

        mapping = {}
        for key, value in self._iter_pairs(node):
            name = self._read_text(key)
            if name in mapping:
                shown = name if is_safe_to_show(name) else "this name"
                raise self._build_error(key, f"{shown} is repeated")
            if re.fullmatch(_SECURITY_FLAG_PATTERN, name):
                raise self._build_error(key, f"{name} is inside another flag's value: remove its indentation")
            mapping[name] = self._read_json(value)
        return mapping

    def _read_typed_scalar(self, node: yaml.ScalarNode) -> Any:
        text = self._read_text(node)
        is_unquoted = node.style is None
        if is_unquoted and _NUMBER_WITH_EXPONENT.fullmatch(text):
            return float(text)

        tag = node.tag
        if is_unquoted and _MARKED_VARIABLE.search(node.value):
            # The variable may stand for a number or a boolean, so the type is resolved again as for a plain scalar.
            tag = self._scalar_loader.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
        if tag not in (_NULL_TAG, _BOOL_TAG, _INT_TAG, _FLOAT_TAG):
            return text
        try:
            return self._scalar_loader.construct_object(yaml.ScalarNode(tag, text))
        except (ValueError, LookupError):
            problem = "this value is not of the type that YAML takes it for: put it in quotes"
            raise self._build_error(node, problem) from None

    def _count_node(self, node: yaml.Node) -> None:
        self._num_nodes += 1
        if self._num_nodes > _MAX_NODES:
            raise self._build_error(node, f"the file has more than {_MAX_NODES:,} names and values")

    def _build_error(self, node: yaml.Node, problem: str) -> ConfigError:
        return build_line_error(self._path, node.start_mark.line + 1, problem)


def _as_list(node: yaml.Node) -> list[yaml.Node]:
    """Returns the items of a sequence, or any other node as the only item."""
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]
