"""Parses command lines as vLLM does, and defines the flag types and the engine flags that the commands share."""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NoReturn

from msgspec import inspect

from rorqual.compat import FLAG_ALIASES
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.sizes import parse_size

_FLAG = re.compile(r"--?[a-zA-Z][\w.-]*")
# An unknown argument is quoted only if it is a long flag, a short one, or a long one with a single leading hyphen.
_QUOTABLE_FLAG = re.compile(r"--[a-zA-Z][\w.-]*|-[a-zA-Z]{1,4}|(-[a-z]+){2,}")


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `ConfigError`, so that a bad flag is reported in one line like any failure."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Names unknown flags, but only counts other unknown words, since a misspelled flag's value may be secret."""
        parsed, unknown = self.parse_known_args(args, namespace)
        if not unknown:
            return parsed
        names = [argument.partition("=")[0] for argument in unknown]
        shown = [name for name in names if _QUOTABLE_FLAG.fullmatch(name)]
        num_hidden = len(unknown) - len(shown)
        if num_hidden:
            noun = "value" if num_hidden == 1 else "values"
            shown.append(f"{num_hidden} {noun} that no flag takes")
        self.error(f"unrecognized arguments: {', '.join(shown)}")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see `{self.prog} --help`)")


def format_flag(name: str) -> str:
    """Spells an option's name as a flag: `max_model_len` becomes `--max-model-len`."""
    return "--" + name.replace("_", "-")


def normalize_arguments(argv: Sequence[str]) -> list[str]:
    """Rewrites vLLM's alternative spellings into ones that argparse knows.

    `--max_model_len` becomes `--max-model-len`, and `--flag.key value` becomes `--flag={"key": value}`.
    """
    normalized: list[str] = []
    json_values: dict[str, Any] = {}  # The objects that dotted flags build up, by flag.
    remaining = iter(argv)
    for argument in remaining:
        name, separator, value = argument.partition("=")
        if not _FLAG.fullmatch(name):
            normalized.append(argument)
            continue
        flag, *json_keys = name.split(".")
        flag = flag.replace("_", "-")
        if not json_keys:
            normalized.append(flag + separator + value)
            continue

        *parent_keys, last_key = [flag, *json_keys]
        parent = json_values
        for key in parent_keys:
            parent = parent.setdefault(key, {})
            if not isinstance(parent, dict):
                raise ConfigError(f"{name} sets a key of something that already has a value")
        if not separator:
            value = next(remaining, "")
        parent[last_key] = _parse_json_or_keep_text(value)

    conflicts = json_values.keys() & {argument.partition("=")[0] for argument in normalized}
    if conflicts:
        raise ConfigError(f"give {min(conflicts)} either as JSON or key by key")
    return normalized + [f"{flag}={json.dumps(value)}" for flag, value in json_values.items()]


def number_in_range(number_type: type[float], min_value: float, max_value: float) -> Callable[[str], float]:
    """Returns an argparse type that accepts an `int` or a `float` from `min_value` to `max_value`, inclusive."""

    def parse_number(text: str) -> float:
        try:
            value = number_type(text)
        except ValueError:
            value = math.nan
        if not min_value <= value <= max_value:
            expected = "a whole number" if number_type is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected} from {min_value:,} to {max_value:,}")
        return value

    return parse_number


def parse_size_flag(text: str) -> int:
    """Parses a positive number of bytes or tokens, which may have a suffix such as `K` or `G`."""
    size = parse_size(text)
    if not isinstance(size, int) or size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 80G")
    return size


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_build_dict_without_duplicates)
        json.dumps(value, allow_nan=False)  # This refuses NaN and infinities, which `loads` accepts.
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the MODEL argument, a flag for each field of `EngineConfig`, and SGLang's flags for parallelism."""
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="The same as --model.")

    group = parser.add_argument_group("engine options")
    for option in fields(EngineConfig):
        help_text = option.metadata["help"]
        if option.default is not None and option.default is not False:
            help_text += f" Default: {option.default}."
        group.add_argument(
            format_flag(option.name),
            *FLAG_ALIASES.get(option.name, ()),
            default=argparse.SUPPRESS,
            help=help_text.replace("%", "%%"),
            **_get_argparse_kwargs(inspect.type_info(option.type)),
        )

    add = parser.add_argument_group("SGLang's parallelism flags, with which --tp-size counts all ranks").add_argument
    add("--ep-size", type=int, metavar="N", help="Either 1, or the number of ranks for --enable-expert-parallel.")
    add("--enable-prefill-cp", action="store_true", help="Use the ranks for context parallelism.")
    add("--attn-cp-size", type=int, metavar="N", help="Split the ranks into this many context-parallel groups.")


def build_engine_config(args: argparse.Namespace) -> EngineConfig:
    """Builds the configuration from the flags of `add_engine_flags`."""
    options = {option.name: getattr(args, option.name) for option in fields(EngineConfig) if option.name in args}
    if args.model_name is not None:
        options.setdefault("model", args.model_name)
        if options["model"] != args.model_name:
            raise ConfigError(f"two models are named: {args.model_name} and {options['model']}")
    return _apply_sglang_parallel_flags(EngineConfig(**options), args)


def _apply_sglang_parallel_flags(config: EngineConfig, args: argparse.Namespace) -> EngineConfig:
    """Translates SGLang's flags, which divide the ranks of `--tp-size` where vLLM's multiply them."""
    world_size = config.world_size
    if args.enable_prefill_cp or args.attn_cp_size is not None:
        if config.prefill_context_parallel_size > 1:
            raise ConfigError("give either --prefill-context-parallel-size, or SGLang's --enable-prefill-cp")
        cp_size = world_size if args.attn_cp_size is None else args.attn_cp_size
        if cp_size < 1 or world_size % cp_size:
            raise ConfigError(f"--attn-cp-size {cp_size} must divide --tp-size {world_size}")
        config = replace(config, tensor_parallel_size=world_size // cp_size, prefill_context_parallel_size=cp_size)

    if args.ep_size is None:
        return config
    if args.ep_size not in (1, world_size):
        raise ConfigError(f"--ep-size {args.ep_size} must be 1 or the number of ranks, {world_size}")
    return replace(config, enable_expert_parallel=args.ep_size > 1 or bool(config.enable_expert_parallel))


def _get_argparse_kwargs(field_type: inspect.Type) -> dict[str, Any]:
    """Returns the `add_argument` keywords for a field's type. They only convert text, and `EngineConfig` validates."""
    match field_type:
        case inspect.UnionType():
            return _get_argparse_kwargs(field_type.types[0])
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.LiteralType():
            choices = ",".join(str(value) for value in field_type.values)
            return {"type": _number_or_text(int), "metavar": "{" + choices + "}"}
        case inspect.IntType():
            return {"type": _number_or_text(int), "metavar": "N"}
        case inspect.FloatType():
            return {"type": _number_or_text(float), "metavar": "X"}
        case inspect.VarTupleType():
            return _get_argparse_kwargs(field_type.item_type) | {"nargs": "+"}
        case inspect.DictType():
            return {"type": _parse_json, "metavar": "JSON"}
    return {}


def _number_or_text(number_type: Callable[[str], float]) -> Callable[[str], float | str]:
    """Returns an argparse type that converts a number and keeps other text, such as `auto` or the size `8G`."""

    def parse(text: str) -> float | str:
        try:
            return number_type(text)
        except ValueError:
            return text

    return parse


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_build_dict_without_duplicates)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid JSON: {error}") from None


def _parse_json_or_keep_text(text: str) -> Any:
    """Parses the value of a dotted flag, which may be JSON, Python's `True` or `False`, or unquoted text."""
    json_text = text.lower() if text in ("True", "False") else text
    try:
        return json.loads(json_text, object_pairs_hook=_build_dict_without_duplicates)
    except json.JSONDecodeError:
        return text
    except ValueError as error:
        raise ConfigError(f"a flag's value is not valid JSON: {error}") from None


def _build_dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is repeated")
        result[key] = value
    return result
