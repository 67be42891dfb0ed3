"""Chooses the server's API keys. If keys are configured but all empty, the server refuses to start."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from rorqual.errors import ConfigError

SERVER_KEY_VARIABLES = ("RORQUAL_API_KEY", "VLLM_API_KEY")
# This is what shells, Kubernetes, Windows and template engines leave behind when they fail to substitute a value.
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|\$[A-Z_][A-Z0-9_]*|\$[a-z]+(_[a-z]+)+|%[A-Z_][A-Z0-9_]*%")
_FORBIDDEN_IN_HEADER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class KeySource(NamedTuple):
    """The API keys that the command line, the config file or an environment variable gives."""

    origin: str  # How errors name the source, such as "the command line".
    keys: Sequence[str]


def is_placeholder(key: str) -> bool:
    return _PLACEHOLDER.fullmatch(key.strip()) is not None


def choose_api_keys(command_line_keys: Sequence[str] | None, file_source: KeySource | None) -> list[str]:
    """Returns the keys of the first source that has any: the command line, the config file, then the environment.

    An argument is None if that source does not mention keys. The result is empty only if no source does.
    """
    sources = []
    if command_line_keys is not None:
        sources.append(KeySource("the command line", command_line_keys))
    if file_source is not None:
        sources.append(file_source)
    sources += [KeySource(f"${name}", [os.environ[name]]) for name in SERVER_KEY_VARIABLES if name in os.environ]

    for source in sources:
        keys = [key.strip() for key in source.keys]  # A key that was read from a file often ends in a line break.
        if not any(keys):
            continue
        if not all(keys):
            raise ConfigError(f"{source.origin}: --api-key is empty for one of its keys")
        if any(_FORBIDDEN_IN_HEADER.search(key) for key in keys):
            raise ConfigError(f"{source.origin}: --api-key holds a line break or another character that HTTP forbids")
        # The config file's keys were checked for placeholders before their variables were substituted.
        if source is not file_source and any(is_placeholder(key) for key in keys):
            raise ConfigError(f"{source.origin}: --api-key is a placeholder that was never filled in")
        return keys

    if sources:
        advice = "give a key (in YAML, put it in quotes), or remove that setting to serve without one"
        raise ConfigError(f"{sources[0].origin}: --api-key is empty: {advice}")
    return []
