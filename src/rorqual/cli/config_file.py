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

_NULL, _BOOL, _INT, _FLOAT, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float", "merge"))
# YAML would read the braces in `[${A}, ${B}]` as mappings, so references are first respelled with characters from
# Unicode's private use area. Their values go in after parsing, and so can never be taken for YAML.
_REFERENCE = re.compile(r"(?<!\$)\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
_MARKED_REFERENCE = re.compile("\ue000([A-Za-z0-9_]+)\ue001")
_FLAG_NAME = re.compile(r"(?!sk[-_]|api[-_]key.)[a-z]+([-_.][a-z]+)*")
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")  # PyYAML takes 1e-6 for text, and JSON does not.
_PROTECTING_NAME = r"api[-_]key|ssl[-_]certfile"
# Causes that are hard to see in an editor, by a pattern of the line.
_SYNTAX_ADVICE = {
    r"^\s*```": "remove the Markdown fence",
    r"^ *\t|:\t": "replace its tab with spaces",
    r"\u00a0": "replace its non-breaking space with a plain one",
}
_MOST_NODES = 100_000  # Aliases of aliases multiply, so a short file can describe a huge value.


@dataclass(frozen=True)
class Setting:
    """A top-level line. Scalars keep their spelling, since to YAML the key 0123 is 83 and the name 1.10 is 1.1."""

    line: int
    name: str
    value: str | list[str] | dict[str, Any] | None


def read_settings(path: Path) -> list[Setting]:
    return _Reader(path).settings()


def line_error(path: Path, line: int, problem: str) -> ConfigError:
    return ConfigError(f"{path}, line {line}: {problem}")


def is_safe_to_show(name: str) -> bool:
    """A name that does not look like a flag's may be an API key in the wrong place."""
    return _FLAG_NAME.fullmatch(name) is not None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = _REFERENCE.sub("\ue000\\1\ue001", read_text(path, ConfigError))
        self._resolver = yaml.SafeLoader("")
        self._nodes = 0

    def settings(self) -> list[Setting]:
        try:
            return [self._setting(key, node) for document in self._documents() for key, node in self._pairs(document)]
        except RecursionError:
            raise ConfigError(f"{self._path} is nested too deeply, or has an alias that contains itself") from None

    def _documents(self) -> list[yaml.Node]:
        try:
            return [node for node in yaml.compose_all(self._text, yaml.SafeLoader) if node.tag != _NULL]
        except yaml.reader.ReaderError as error:
            line = self._text.count("\n", 0, error.position) + 1
            raise line_error(self._path, line, "this is not a YAML setting: it holds a control character") from None
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(self._line_to_mend(error)) from None

    def _syntax_error(self, line: int) -> ConfigError:
        text = self._text.splitlines()[line - 1 : line]
        likely = (advice for pattern, advice in _SYNTAX_ADVICE.items() if re.search(pattern, "".join(text)))
        advice = next(
            likely, "check its quotes, brackets and indentation, and that a colon and a space follow the name"
        )
        return line_error(self._path, line, f"this is not a YAML setting: {advice}")

    def _line_to_mend(self, error: yaml.MarkedYAMLError) -> int:
        """An unclosed quote or bracket is noticed on a later line than the one where it opens."""
        opened = error.context_mark if "block" not in (error.context or "") else None
        mark = opened or error.problem_mark
        line = mark.line if mark else 0
        with suppress(yaml.YAMLError):
            for token in yaml.scan(self._text, yaml.SafeLoader):
                # A quote that was left open ends at the quote that opens the next value.
                if isinstance(token, yaml.ScalarToken) and not token.plain and token.end_mark.line == line:
                    return int(token.start_mark.line) + 1
        return line + 1

    def _pairs(self, mapping: yaml.Node) -> Iterator[tuple[yaml.ScalarNode, yaml.Node]]:
        """Yields merged pairs (`<<`) as well, without letting any replace another."""
        if not isinstance(mapping, yaml.MappingNode):
            raise self._error(mapping, "expected lines such as `max-model-len: 8192`")
        for key, node in mapping.value:
            self._count(key)
            if key.tag == _MERGE:
                for merged in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                    yield from self._pairs(merged)
            elif isinstance(key, yaml.ScalarNode):
                yield key, node
            else:
                raise self._error(key, "expected a name before the colon")

    def _setting(self, key: yaml.ScalarNode, node: yaml.Node) -> Setting:
        line = key.start_mark.line + 1
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        is_api_key = key.value.replace("_", "-") == "api-key"
        if is_api_key:
            for item in items:
                self._check_api_key(item)
        if isinstance(node, yaml.MappingNode):
            return Setting(line, key.value, self._json(node))
        is_json_key = "." in key.value
        if is_json_key and node.value != "" and (isinstance(node, yaml.SequenceNode) or node.tag in (_BOOL, _NULL)):
            return Setting(line, key.value, json.dumps(self._json(node)))
        if isinstance(node, yaml.SequenceNode):
            if not is_api_key and any(item.tag == _NULL for item in items):
                raise self._error(node, "this list has an empty or null item: remove it, or put it in quotes")
            return Setting(line, key.value, ["" if item.tag == _NULL else self._spelling(item) for item in items])
        return Setting(line, key.value, None if node.tag == _NULL else self._spelling(node))

    def _check_api_key(self, node: yaml.Node) -> None:
        """Refuses what would become a key that its author did not mean, and that others might guess."""
        if not isinstance(node, yaml.ScalarNode) or node.tag == _BOOL:
            raise self._error(node, "--api-key must be text or a list of texts: put each key in quotes")
        if is_placeholder(node.value):
            raise self._error(node, "--api-key is a placeholder: write ${NAME} to use an environment variable")
        if re.fullmatch("[\u2018\u201c].*[\u2019\u201d]", node.value):
            raise self._error(node, "--api-key is in curly quotes, which would be part of the key: use straight ones")

    def _spelling(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, "a flag's list can hold only plain values")
        if node.tag.startswith("!"):
            raise self._error(node, "YAML tags are not supported: put a value that starts with ! in quotes")
        if node.end_mark.line > node.start_mark.line and re.search(rf"(^|\s)({_PROTECTING_NAME}):", node.value):
            raise self._error(node, "this value takes in a later line's flag: check its quotes and the indentation")
        if re.search(r"(?<!\$)\$\{", node.value):
            raise self._error(node, "a variable must be written as ${NAME}, and a literal ${ as $${")
        text = node.value.replace("$${", "${")
        return _MARKED_REFERENCE.sub(lambda found: self._variable(found[1], node), text)

    def _variable(self, name: str, node: yaml.Node) -> str:
        value = os.environ.get(name, "")
        if not value.strip():
            state = "empty" if name in os.environ else "not set"
            raise self._error(node, f"the environment variable {name} is {state}")
        return value

    def _json(self, node: yaml.Node) -> Any:
        self._count(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._json(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return self._typed(node)
        members = {}
        for key, item in self._pairs(node):
            name = self._spelling(key)
            if name in members:
                raise self._error(key, f"{name if is_safe_to_show(name) else 'this name'} is repeated")
            if re.fullmatch(_PROTECTING_NAME, name):
                raise self._error(key, f"{name} is inside another flag's value: remove its indentation")
            members[name] = self._json(item)
        return members

    def _typed(self, node: yaml.ScalarNode) -> Any:
        text = self._spelling(node)
        tag = node.tag
        if node.style is None and _MARKED_REFERENCE.search(node.value):  # Unquoted, it may stand for a number.
            tag = self._resolver.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
        if node.style is None and _EXPONENT.fullmatch(text):
            return float(text)
        if tag not in (_NULL, _BOOL, _INT, _FLOAT):
            return text
        try:
            return self._resolver.construct_object(yaml.ScalarNode(tag, text))
        except (ValueError, LookupError):
            raise self._error(node, "this value is not of the type that YAML takes it for: put it in quotes") from None

    def _count(self, node: yaml.Node) -> None:
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            raise self._error(node, f"the file has more than {_MOST_NODES:,} names and values")

    def _error(self, node: yaml.Node, problem: str) -> ConfigError:
        return line_error(self._path, node.start_mark.line + 1, problem)
