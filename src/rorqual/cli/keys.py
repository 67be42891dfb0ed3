"""Chooses the server's API keys. A source that was meant to give one, and gives none, never leaves the server open."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from rorqual.errors import ConfigError

_VARIABLES = "RORQUAL_API_KEY", "VLLM_API_KEY"
# What shells, Kubernetes, Windows and template engines leave behind when they do not fill a value in.
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|\$[A-Z_][A-Z0-9_]*|\$[a-z]+(_[a-z]+)+|%[A-Z_][A-Z0-9_]*%")


class KeySource(NamedTuple):
    origin: str  # for errors, as in "the command line"
    keys: Sequence[str]


def is_placeholder(key: str) -> bool:
    return _PLACEHOLDER.fullmatch(key.strip()) is not None


def choose_api_keys(command_line: Sequence[str] | None, file: KeySource | None) -> list[str]:
    """Returns the keys of the first source that has any: the command line, the file, and then the environment."""
    sources = [] if command_line is None else [KeySource("the command line", command_line)]
    sources += [file] if file else []
    sources += [KeySource(f"${name}", [os.environ[name]]) for name in _VARIABLES if name in os.environ]
    for source in sources:
        keys = [key.strip() for key in source.keys]  # A key from a file often ends in a line break.
        if not any(keys):
            continue
        if not all(keys):
            raise ConfigError(f"{source.origin}: --api-key is empty for one of its keys")
        if any(re.search(r"[\x00-\x08\x0a-\x1f\x7f]", key) for key in keys):
            raise ConfigError(f"{source.origin}: --api-key holds a line break or another character that HTTP forbids")
        if source is not file and any(map(is_placeholder, keys)):  # The file's were checked before substitution.
            raise ConfigError(f"{source.origin}: --api-key is a placeholder that was never filled in")
        return keys
    if sources:
        advice = "give a key (in YAML, put it in quotes), or remove that setting to serve without one"
        raise ConfigError(f"{sources[0].origin}: --api-key is empty: {advice}")
    return []
