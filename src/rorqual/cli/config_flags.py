"""Checks the settings of a `--config` file against the command's flags, and parses them as those flags."""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path

from rorqual.cli.compat import setting_name
from rorqual.cli.config_file import Setting, is_safe_to_show, line_error, read_settings
from rorqual.cli.flags import normalize_arguments
from rorqual.cli.keys import KeySource
from rorqual.errors import ConfigError

_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class FileFlags:
    """API keys bypass argparse, which would quote them in errors and take one that starts with `-` for a flag."""

    path: Path
    arguments: argparse.Namespace
    api_keys: KeySource | None  # None if no line names the flag
    lines: dict[str, int]  # by the flags' names, spelled as keywords

    def add_line_number(self, error: ConfigError) -> ConfigError:
        """Adds the line's number to an error that begins with the name of one of this file's settings.

        `EngineConfig` quotes a value that it refuses, which is left out.
        """
        for name, line in self.lines.items():
            flag = "--" + name.replace("_", "-")
            if found := re.match(rf"{name}=.*?( is (invalid|not a size).*)", str(error)):
                return line_error(self.path, line, flag + found[1])
            if re.match(rf"({name}|{flag})[ :.]", str(error)):
                return line_error(self.path, line, str(error))
        return error


def parse_config_file(path: Path, parser: argparse.ArgumentParser) -> FileFlags:
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    flags: list[str] = []
    api_keys = None
    lines: dict[str, int] = {}
    seen: dict[tuple[str, ...], int] = {}  # A flag's name and the keys of its JSON that a line sets.
    for setting in read_settings(path):
        name, *json_keys = setting.name.split(".")
        flag = "--" + name.replace("_", "-")
        try:
            action = actions.get(flag) or actions.get(_opposite(flag))  # Some switches have only a `--no-` form.
            if action is None or not _can_be_set(action, flag, json_keys):
                shown = f"--{setting.name}" if is_safe_to_show(setting.name) else "the name on this line"
                raise ConfigError(f"{shown} is not a flag that this file can set")
            if action.dest == "config":
                raise ConfigError("--config cannot name another file: put its lines in this one")
            target = (setting_name(action.dest), *json_keys)
            _refuse_repeat(setting, target, seen)
            seen[target] = lines[target[0]] = setting.line
            if action.dest == "api_key":
                api_keys = KeySource(f"{path}, line {setting.line}", _values(setting))
            else:
                flags += _checked(_as_flags(setting, ".".join([flag, *json_keys]), action), setting, parser)
        except ConfigError as error:
            raise line_error(path, setting.line, str(error)) from None
    return FileFlags(path=path, arguments=parser.parse_args(normalize_arguments(flags)), api_keys=api_keys, lines=lines)


def _can_be_set(action: argparse.Action, flag: str, json_keys: list[str]) -> bool:
    if action.dest == "help" or (json_keys and action.dest == "api_key"):
        return False
    return flag in action.option_strings or (action.nargs == 0 and not flag.startswith("--no-"))


def _opposite(flag: str) -> str:
    return "--" + flag.removeprefix("--no-") if flag.startswith("--no-") else "--no-" + flag.removeprefix("--")


def _refuse_repeat(setting: Setting, target: tuple[str, ...], seen: dict[tuple[str, ...], int]) -> None:
    """Spellings and aliases of a flag share a name. A JSON value also overlaps each of its own keys."""
    for other, line in seen.items():
        shared = min(len(other), len(target))
        if other[:shared] == target[:shared]:
            name = setting.name if is_safe_to_show(setting.name) else setting.name.partition(".")[0]
            raise ConfigError(f"{name} is repeated: line {line} already sets --{target[0].replace('_', '-')}")


def _values(setting: Setting) -> list[str]:
    match setting.value:
        case None:
            return []
        case dict():
            return [json.dumps(setting.value)]
        case list():
            return setting.value
        case _:
            return [setting.value]


def _as_flags(setting: Setting, flag: str, action: argparse.Action) -> list[str]:
    values = _values(setting)
    if not values:
        return []
    if action.nargs == "+" and isinstance(setting.value, list):
        if any(value.startswith("-") for value in values):  # It would be read as a further flag.
            raise ConfigError(f"a value of {flag} starts with -")
        return [flag, *values]
    if len(values) > 1:
        raise ConfigError(f"{flag} takes one value, not a list")
    switch = _SWITCH_WORDS.get(values[0].strip().lower())
    if action.nargs == "?" and switch:
        return [flag]
    if action.nargs != 0 or "." in flag:
        return [f"{flag}={values[0]}"]
    if switch is None:
        raise ConfigError(f"{flag} must be true or false")
    if switch:
        return [flag]
    return [_opposite(flag)] if _opposite(flag) in action.option_strings else []


def _checked(flags: list[str], setting: Setting, parser: argparse.ArgumentParser) -> list[str]:
    """Parses one line's flags alone, so that an error has a line. The value is cut out of argparse's message."""
    try:
        parser.parse_args(normalize_arguments(flags))
    except ConfigError as error:
        message = str(error)
        for value in _values(setting) + [flag.partition("=")[2] for flag in normalize_arguments(flags)]:
            message = message.replace(f": {value!r} is", ": its value is").replace(f": {value!r}", "")
            message = message.replace(repr(value), "its value")
        raise ConfigError(message) from None
    return flags
