"""The flags for the settings in `rorqual.compat`, which let vLLM's and SGLang's launch commands carry over."""

import argparse
import logging
from contextlib import suppress
from typing import Any

from rorqual import compat
from rorqual.cli.flags import number_in_range, parse_json_object
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError

logger = logging.getLogger(__name__)

_PREFIX = "carried_"  # keeps these apart from a command's own arguments
_SHORT = {
    "compilation_config": ["-cc"],
    "optimization_level": ["-O"],
    "attention_config": ["-ac"],
    "api_server_count": ["-asc"],
    "quantization": ["-q"],
    "pipeline_parallel_size": ["-pp"],
    "decode_context_parallel_size": ["-dcp"],
    "data_parallel_size": ["-dp"],
}
_READING: dict[str, dict[str, Any]] = {
    "served_model_name": {"nargs": "+"},
    "allowed_media_domains": {"nargs": "+"},
    "hf_token": {"nargs": "?", "const": True},
    "data_parallel_size": {"type": number_in_range(int, 1, 256)},
    "spec_tokens": {"type": int},
}
# Recipes have these flags, which `plan` and the benchmarks accept although they answer no requests.
_SERVER_FLAGS = (
    "host",
    "port",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
)


def add_compat_flags(parser: argparse.ArgumentParser) -> None:
    """Call it last: where the command has a flag of the same name, that one stays."""
    for name in [*sorted(compat.OPTION_NAMES), *_SERVER_FLAGS]:
        with suppress(argparse.ArgumentError):
            parser.add_argument(
                _flag(f"no_{name}" if _must_be_off(name) else name),
                *_SHORT.get(name, ()),
                dest=_PREFIX + name,
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
                **_how_to_read(name),
            )


def apply_compat_flags(config: EngineConfig, arguments: argparse.Namespace) -> EngineConfig:
    """Logs the notes, or raises `ConfigError`."""
    given = {name.removeprefix(_PREFIX): value for name, value in vars(arguments).items() if name.startswith(_PREFIX)}
    if arguments.model_name is None and "model" not in arguments:
        for name, value in given.items():
            if isinstance(value, list) and len(value) > 1:
                raise ConfigError(f"no model is named, and {_flag(name)} may have taken it: put MODEL first")
    if unused := [_flag(name) for name in _SERVER_FLAGS if name in given]:
        logger.info("Not needed, since no server is started: %s", ", ".join(unused))
    return compat.apply_compat_options(
        config, {name: given[name] for name in given.keys() & compat.OPTION_NAMES}, _flag
    )


def setting_name(dest: str) -> str:
    """The name of the setting that argparse stores under `dest`, whether it is one of these or a command's own."""
    return dest.removeprefix(_PREFIX)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _must_be_off(name: str) -> bool:
    """Only the `--no-` form of such a switch is a flag."""
    return name in compat.RESTRICTED_OPTIONS and [*map(type, compat.RESTRICTED_OPTIONS[name].allowed)] == [bool]


def _how_to_read(name: str) -> dict[str, Any]:
    allowed = compat.RESTRICTED_OPTIONS[name].allowed if name in compat.RESTRICTED_OPTIONS else []
    if isinstance(allowed, dict):
        return {"type": parse_json_object}
    if _must_be_off(name):
        return {"action": "store_false"}
    if name in compat.IGNORED_SWITCHES:
        return {"action": argparse.BooleanOptionalAction}
    return _READING.get(name, {})
