"""The flags that `bench serve`, `throughput` and `latency` share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rorqual.cli.compat import add_compat_flags
from rorqual.cli.flags import add_engine_flags, number_in_range
from rorqual.errors import BenchError

if TYPE_CHECKING:
    from rorqual.bench.workloads import Workload


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


POSITIVE_COUNT, NON_NEGATIVE_COUNT = number_in_range(int, 1, 10**6), number_in_range(int, 0, 10**6)
POSITIVE_LENGTH, _LENGTH_OR_0 = number_in_range(int, 1, 2**24), number_in_range(int, 0, 2**24)

_RANDOM = "random", "multi_turn"
_FILES = "sharegpt", "custom"
_REPETITION = ("prefix_repetition",)

# Flag: the datasets that take it, the field of `Workload` that it sets, its type, and its help.
_DATASET_FLAGS: dict[str, tuple[tuple[str, ...], str, Callable[[str], Any], str]] = {
    "--dataset-path": (_FILES, "path", parse_path, "a JSON or JSON lines file"),
    "--input-len": (_RANDOM + _REPETITION, "input_len", POSITIVE_LENGTH, "the dataset's own input length flag"),
    "--output-len": (
        _RANDOM + _REPETITION + _FILES,
        "output_len",
        POSITIVE_LENGTH,
        "the dataset's own output length flag",
    ),
    "--prefix-len": (_RANDOM + _REPETITION, "prefix_len", _LENGTH_OR_0, "the dataset's own prefix length flag"),
    "--random-input-len": (_RANDOM, "input_len", POSITIVE_LENGTH, "new tokens in each prompt or turn; default: 1024"),
    "--random-output-len": (_RANDOM, "output_len", POSITIVE_LENGTH, "default: 128"),
    "--random-prefix-len": (_RANDOM, "prefix_len", _LENGTH_OR_0, "further tokens that all prompts start with"),
    "--random-range-ratio": (
        _RANDOM,
        "range_ratio",
        number_in_range(float, 0, 0.9999),
        "lengths vary by this share, up or down",
    ),
    "--num-turns": (
        ("multi_turn",),
        "num_turns",
        number_in_range(int, 1, 10**4),
        "requests in a conversation; default: 4",
    ),
    "--prefix-repetition-prefix-len": (_REPETITION, "prefix_len", _LENGTH_OR_0, "default: 256"),
    "--prefix-repetition-suffix-len": (_REPETITION, "input_len", POSITIVE_LENGTH, "default: 256"),
    "--prefix-repetition-num-prefixes": (_REPETITION, "num_prefixes", POSITIVE_COUNT, "default: 10"),
    "--prefix-repetition-output-len": (_REPETITION, "output_len", POSITIVE_LENGTH, "default: 128"),
    "--sharegpt-output-len": (
        ("sharegpt",),
        "output_len",
        POSITIVE_LENGTH,
        "default: the length of each recorded reply",
    ),
    "--custom-output-len": (
        ("custom",),
        "output_len",
        lambda text: -1 if text == "-1" else POSITIVE_LENGTH(text),
        "-1 reads each line's output_tokens; default: 256",
    ),
}
_DATASETS: dict[str, dict[str, Any]] = {
    "random": {},
    "prefix_repetition": {"prefix_len": 256, "input_len": 256, "num_prefixes": 10},
    "multi_turn": {"num_turns": 4},
    "sharegpt": {"output_len": -1},
    "custom": {"output_len": 256},
}


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--disable-tqdm", action="store_true", help="show no progress bar")


def add_offline_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--n", type=number_in_range(int, 1, 16384), default=1, help="replies to each prompt; default: 1"
    )
    parser.add_argument("--disable-detokenize", action="store_true", help="leave the making of text out of the time")
    parser.add_argument("--output-json", type=parse_path, metavar="FILE", help="save the results")
    add_common_flags(parser)
    add_engine_flags(parser)
    add_compat_flags(parser)


def add_dataset_flags(parser: argparse.ArgumentParser, multi_turn: bool) -> None:
    group = parser.add_argument_group("dataset")
    names = [name for name in _DATASETS if multi_turn or name != "multi_turn"]
    group.add_argument(
        "--dataset-name",
        type=lambda text: text.replace("-", "_"),
        choices=names,
        help="default: random, or sharegpt if --dataset-path is given",
    )
    group.add_argument("--num-prompts", type=POSITIVE_COUNT, default=1000, metavar="N", help="requests; default: 1000")
    group.add_argument(
        "--num-warmups", type=NON_NEGATIVE_COUNT, default=0, metavar="N", help="untimed requests before them"
    )
    for flag, (datasets, field, read, description) in _DATASET_FLAGS.items():
        if set(datasets) & set(names):
            metavar = {"path": "FILE", "range_ratio": "X"}.get(field, "N")
            group.add_argument(flag, type=read, metavar=metavar, help=description)
    group.add_argument("--disable-shuffle", action="store_true", help="keep a file's order, or prefixes together")
    group.add_argument("--no-oversample", action="store_true", help="fail rather than repeat a file's prompts")
    group.add_argument("--skip-chat-template", action="store_true", help="send a custom file's prompts as they are")


def build_workload(arguments: argparse.Namespace, seed: int, chat: bool = False) -> "Workload":
    from rorqual.bench.workloads import Workload  # it imports NumPy, which --help does without

    name = arguments.dataset_name or ("sharegpt" if arguments.dataset_path else "random")
    if name in _FILES and not arguments.dataset_path:
        raise BenchError(f"--dataset-name {name} needs --dataset-path")
    options, setters = dict(_DATASETS[name]), dict[str, str]()
    for flag, (datasets, field, _, _) in _DATASET_FLAGS.items():
        if (value := getattr(arguments, flag[2:].replace("-", "_"), None)) is None:
            continue
        if name not in datasets:
            raise BenchError(f"{flag} does not apply to the {name} dataset: it is for {' or '.join(datasets)}")
        if field in setters and options[field] != value:
            raise BenchError(f"{setters[field]} {options[field]} and {flag} {value} disagree")
        options[field], setters[field] = value, flag
    options |= {"shuffle": not arguments.disable_shuffle, "oversample": not arguments.no_oversample}
    options |= {"chat_template": not (arguments.skip_chat_template or chat)}  # a chat endpoint applies its own
    return Workload(name, arguments.num_prompts, arguments.num_warmups, seed, **options)
