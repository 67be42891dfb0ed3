"""Defines `rorqual bench compare`, which reports how speed changed between two result files."""

import argparse
from contextlib import suppress
from pathlib import Path

from rorqual.bench.compare.changes import compare_files
from rorqual.bench.compare.report import format_report
from rorqual.bench.quoting import format_path, quote

SUMMARY = "compare two result files, ours or vLLM's; exits with 2 if the second is too much slower"

_REGRESSION_EXIT_STATUS = 2  # An error exits with 1.


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="The baseline: a result file, or a *.kernels.json profile.")
    parser.add_argument("b", type=Path, metavar="B", help="The new result, of the same kind.")
    parser.add_argument(
        "--max-mean-drop",
        type=_parse_percent,
        default=5,
        metavar="PERCENT",
        help="Fail if the geometric mean of speed (1 / time) falls by this much or more. Default: %(default)s.",
    )
    parser.add_argument(
        "--max-case-drop",
        type=_parse_percent,
        default=10,
        metavar="PERCENT",
        help="Fail if any case's speed falls by this much or more. Default: %(default)s.",
    )
    parser.add_argument(
        "--top",
        type=_parse_count,
        default=10,
        metavar="N",
        help="How many kernels to show for each profile. Default: %(default)s.",
    )


def run(args: argparse.Namespace) -> int:
    comparison = compare_files(args.a, args.b)
    regressions = comparison.find_regressions(args.max_mean_drop, args.max_case_drop)
    report = format_report(comparison, regressions, max_kernels=args.top)
    print(f"A: {format_path(args.a)}\nB: {format_path(args.b)}\n\n{report}")
    return _REGRESSION_EXIT_STATUS if regressions else 0


def _parse_percent(text: str) -> float:
    with suppress(ValueError):
        percent = float(text.removesuffix("%"))
        if 0 <= percent <= 100:
            return percent
    raise argparse.ArgumentTypeError(f"{quote(text)} is not a percentage from 0 to 100")


def _parse_count(text: str) -> int:
    with suppress(ValueError):
        count = int(text)
        if count >= 0:
            return count
    raise argparse.ArgumentTypeError(f"{quote(text)} is not a count, such as 10")
