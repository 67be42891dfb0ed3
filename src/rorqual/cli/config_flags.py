"""Checks the settings of a `--config` file against the command's flags, and parses them as those flags."""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path

from rorqual.cli.compat import get_option_name
from rorqual.cli.config_file import Setting, build_line_error, is_safe_to_show, read_settings
from rorqual.cli.flags import format_flag, normalize_arguments
from rorqual.cli.keys import KeySource
from rorqual.errors import ConfigError

_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# What one line sets: an option's name, followed by the keys within its JSON value if the line's name is dotted.
_OptionPath = tuple[str, ...]


@dataclass(frozen=True)
class FileFlags:
    """The parsed flags of a config file."""

    path: Path
    args: argparse.Namespace
    # API keys bypass argparse, which would quote them in errors and mistake a key that starts with `-` for a flag.
    # This is None if no line sets `api-key`.
    api_keys: KeySource | None
    line_numbers: dict[str, int]  # The line that sets each option, by the option's name with underscores.

    def add_line_number(self, error: ConfigError) -> ConfigError:
        """Adds the file and line to an error that begins with the name of an option that this file sets.

        `EngineConfig` quotes a value that it refuses. That value is removed, since it may be a misplaced API key.
        """
        message = str(error)
        for name, line in self.line_numbers.items():
            flag = format_flag(name)
            if match := re.match(rf"{name}=.*?(?P<reason> is (invalid|not a size).*)", message):
                return build_line_error(self.path, line, flag + match["reason"])
            if re.match(rf"({name}|{flag})[ :.]", message):
                return build_line_error(self.path, line, message)
        return error


def parse_config_file(path: Path, parser: argparse.ArgumentParser) -> FileFlags:
    """Parses each line of the file as one of `parser`'s flags. Every error names the line, and none quotes a value."""
    actions_by_flag = {flag: action for action in parser._actions for flag in action.option_strings}
    argv: list[str] = []
    api_keys = None
    line_numbers: dict[str, int] = {}
    line_by_option_path: dict[_OptionPath, int] = {}

    for setting in read_settings(path):
        name, *json_keys = setting.name.split(".")
        flag = format_flag(name)
        try:
            # Some switches have only a `--no-` form.
            action = actions_by_flag.get(flag) or actions_by_flag.get(_negate_flag(flag))
            if action is None or not _can_be_set_in_file(action, flag, json_keys):
                shown = f"--{setting.name}" if is_safe_to_show(setting.name) else "the name on this line"
                raise ConfigError(f"{shown} is not a flag that this file can set")
            if action.dest == "config":
                raise ConfigError("--config cannot name another file: put its lines in this one")

            option_name = get_option_name(action.dest)
            option_path = (option_name, *json_keys)
            _check_not_repeated(setting, option_path, line_by_option_path)
            line_by_option_path[option_path] = setting.line
            line_numbers[option_name] = setting.line

            if action.dest == "api_key":
                api_keys = KeySource(f"{path}, line {setting.line}", _list_values(setting))
            else:
                line_argv = _build_argv(setting, ".".join([flag, *json_keys]), action)
                _check_argv(line_argv, setting, parser)
                argv += line_argv
        except ConfigError as error:
            raise build_line_error(path, setting.line, str(error)) from None

    args = parser.parse_args(normalize_arguments(argv))
    return FileFlags(path=path, args=args, api_keys=api_keys, line_numbers=line_numbers)


def _can_be_set_in_file(action: argparse.Action, flag: str, json_keys: list[str]) -> bool:
    is_dotted_api_key = action.dest == "api_key" and bool(json_keys)
    if action.dest == "help" or is_dotted_api_key:
        return False
    if flag in action.option_strings:
        return True
    # `name: false` may stand for a switch that has only the form `--no-name`.
    is_switch = action.nargs == 0
    return is_switch and not flag.startswith("--no-")


def _negate_flag(flag: str) -> str:
    if flag.startswith("--no-"):
        return "--" + flag.removeprefix("--no-")
    return "--no-" + flag.removeprefix("--")


def _check_not_repeated(setting: Setting, option_path: _OptionPath, earlier_lines: dict[_OptionPath, int]) -> None:
    """Refuses a line that overlaps an earlier one, under any alias. A whole JSON value overlaps each of its keys."""
    for earlier_path, line in earlier_lines.items():
        common_len = min(len(earlier_path), len(option_path))
        if earlier_path[:common_len] == option_path[:common_len]:
            name = setting.name if is_safe_to_show(setting.name) else setting.name.partition(".")[0]
            raise ConfigError(f"{name} is repeated: line {line} already sets {format_flag(option_path[0])}")


def _list_values(setting: Setting) -> list[str]:
    """Returns a setting's value as the words that would follow its flag on a command line."""
    match setting.value:
        case None:
            return []
        case dict():
            return [json.dumps(setting.value)]
        case list():
            return setting.value
        case _:
            return [setting.value]


def _build_argv(setting: Setting, flag: str, action: argparse.Action) -> list[str]:
    """Returns the command-line arguments that mean the same as one line. An empty value leaves the default."""
    values = _list_values(setting)
    if not values:
        return []
    takes_several_values = action.nargs == "+"
    if takes_several_values and isinstance(setting.value, list):
        if any(value.startswith("-") for value in values):  # argparse would read it as another flag.
            raise ConfigError(f"a value of {flag} starts with -")
        return [flag, *values]
    if len(values) > 1:
        raise ConfigError(f"{flag} takes one value, not a list")

    [value] = values
    boolean = _BOOLEAN_WORDS.get(value.strip().lower())
    if action.nargs == "?" and boolean:  # A flag whose value is optional means true when it stands alone.
        return [flag]
    is_switch = action.nargs == 0 and "." not in flag
    if not is_switch:
        return [f"{flag}={value}"]

    if boolean is None:
        raise ConfigError(f"{flag} must be true or false")
    if boolean:
        return [flag]
    negated_flag = _negate_flag(flag)
    return [negated_flag] if negated_flag in action.option_strings else []


def _check_argv(argv: list[str], setting: Setting, parser: argparse.ArgumentParser) -> None:
    """Parses one line's arguments alone, so that an error can name that line. The error quotes none of the values."""
    try:
        parser.parse_args(normalize_arguments(argv))
    except ConfigError as error:
        message = str(error)
        normalized_values = [argument.partition("=")[2] for argument in normalize_arguments(argv)]
        for value in _list_values(setting) + normalized_values:
            message = message.replace(f": {value!r} is", ": its value is")
            message = message.replace(f": {value!r}", "")
            message = message.replace(repr(value), "its value")
        raise ConfigError(message) from None
