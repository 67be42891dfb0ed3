"""Argument parsing, and the flags that derive from `EngineConfig`."""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NoReturn

from msgspec import inspect

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.sizes import parse_size

_ALIASES = {
    "tensor_parallel_size": ("-tp", "--tp", "--tp-size"),
    "prefill_context_parallel_size": ("-pcp",),
    "enable_expert_parallel": ("-ep",),
    "speculative_config": ("-sc",),
    # SGLang's names.
    "model": ("--model-path",),
    "max_model_len": ("--context-length",),
    "max_num_seqs": ("--max-running-requests",),
    "max_num_batched_tokens": ("--chunked-prefill-size",),
    "block_size": ("--page-size",),
}


class Parser(argparse.ArgumentParser):
    """A mistake is one line, like every other failure."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Names the unknown flags, but only counts the other words: the value of a misspelt flag may be a key."""
        arguments, extra = self.parse_known_args(args, namespace)
        if not extra:
            return arguments
        names = [word.partition("=")[0] for word in extra]
        shown = [name for name in names if re.fullmatch(r"--[a-zA-Z][\w.-]*|-[a-zA-Z]{1,4}|(-[a-z]+){2,}", name)]
        if others := len(extra) - len(shown):
            shown.append(f"{others} value{'s' if others > 1 else ''} that no flag takes")
        self.error(f"unrecognized arguments: {', '.join(shown)}")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see `{self.prog} --help`)")


def normalize_arguments(arguments: Sequence[str]) -> list[str]:
    """As in vLLM, `--max_model_len` means `--max-model-len`, and `--flag.key value` sets a key of a flag's JSON."""
    plain: list[str] = []
    objects: dict[str, Any] = {}
    for argument in (rest := iter(arguments)):
        name, sign, value = argument.partition("=")
        flag, *keys = name.split(".")
        if not re.fullmatch(r"--?[a-zA-Z][\w.-]*", name):
            plain.append(argument)
        elif not keys:
            plain.append(flag.replace("_", "-") + sign + value)
        else:
            holder, path = objects, [flag.replace("_", "-"), *keys]
            for key in path[:-1]:
                if not isinstance(holder := holder.setdefault(key, {}), dict):
                    raise ConfigError(f"{name} sets a key of something that already has a value")
            holder[path[-1]] = _json_or_text(value if sign else next(rest, ""))
    if both := objects.keys() & {argument.partition("=")[0] for argument in plain}:
        raise ConfigError(f"give {min(both)} either as JSON or key by key")
    return plain + [f"{flag}={json.dumps(keys)}" for flag, keys in objects.items()]


def number_in_range(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            what = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {least:,} to {most:,}")
        return value

    return read


def parse_size_flag(text: str) -> int:
    count = parse_size(text)
    if not isinstance(count, int) or count < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 80G")
    return count


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
        json.dumps(value, allow_nan=False)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="the same as --model")
    group = parser.add_argument_group("engine options")
    for option in fields(EngineConfig):
        default = "" if option.default in (None, False) else f"; default: {option.default}"
        group.add_argument(
            "--" + option.name.replace("_", "-"),
            *_ALIASES.get(option.name, ()),
            default=argparse.SUPPRESS,
            help=(option.metadata["help"] + default).replace("%", "%%"),
            **_how_to_read(inspect.type_info(option.type)),
        )
    sglang = parser.add_argument_group("SGLang's spelling, in which --tp-size counts all ranks")
    sglang.add_argument("--ep-size", type=int, metavar="N", help="1, or all ranks: --enable-expert-parallel")
    sglang.add_argument("--enable-prefill-cp", action="store_true", help="make the ranks context ranks")
    sglang.add_argument("--attn-cp-size", type=int, metavar="N", help="make only so many groups of them")


def build_engine_config(arguments: argparse.Namespace) -> EngineConfig:
    options = {
        option.name: getattr(arguments, option.name) for option in fields(EngineConfig) if option.name in arguments
    }
    if arguments.model_name is not None and options.setdefault("model", arguments.model_name) != arguments.model_name:
        raise ConfigError(f"two models are named: {arguments.model_name} and {options['model']}")
    return _with_sglang_flags(EngineConfig(**options), arguments)


def _with_sglang_flags(config: EngineConfig, arguments: argparse.Namespace) -> EngineConfig:
    ranks = config.world_size
    if arguments.enable_prefill_cp or arguments.attn_cp_size is not None:
        if config.prefill_context_parallel_size > 1:
            raise ConfigError("give either --prefill-context-parallel-size, or SGLang's --enable-prefill-cp")
        context = ranks if arguments.attn_cp_size is None else arguments.attn_cp_size
        if context < 1 or ranks % context:
            raise ConfigError(f"--attn-cp-size {context} must divide --tp-size {ranks}")
        config = replace(config, tensor_parallel_size=ranks // context, prefill_context_parallel_size=context)
    if arguments.ep_size not in (None, 1, ranks):
        raise ConfigError(f"--ep-size {arguments.ep_size} must be 1 or the number of ranks, {ranks}")
    if arguments.ep_size is None:
        return config
    return replace(config, enable_expert_parallel=arguments.ep_size > 1 or bool(config.enable_expert_parallel))


def _how_to_read(kind: inspect.Type) -> dict[str, Any]:
    """Only turns text into values. `EngineConfig` checks them."""
    match kind:
        case inspect.UnionType():
            return _how_to_read(kind.types[0])
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.LiteralType():
            return {"type": _or_text(int), "metavar": "{" + ",".join(map(str, kind.values)) + "}"}
        case inspect.IntType():
            return {"type": _or_text(int), "metavar": "N"}
        case inspect.FloatType():
            return {"type": _or_text(float), "metavar": "X"}
        case inspect.VarTupleType():
            return _how_to_read(kind.item_type) | {"nargs": "+"}
        case inspect.DictType():
            return {"type": _json, "metavar": "JSON"}
    return {}


def _or_text(number: Callable[[str], float]) -> Callable[[str], float | str]:
    def read(text: str) -> float | str:
        try:
            return number(text)
        except ValueError:
            return text  # perhaps a name, or a size such as 8G

    return read


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid JSON: {error}") from None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError:
        return text
    except ValueError as error:
        raise ConfigError(f"a flag's value is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is repeated")
        members[key] = value
    return members
