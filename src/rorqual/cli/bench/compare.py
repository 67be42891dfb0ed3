"""`rorqual bench compare`."""

import argparse
from contextlib import suppress
from pathlib import Path

from rorqual.bench.compare.changes import compare_files
from rorqual.bench.compare.report import format_report
from rorqual.bench.quoting import quote
from rorqual.escaping import escape

SUMMARY = "compare two result files, ours or vLLM's; exits with 2 if the second is too much slower"
REGRESSION = 2  # an error exits with 1


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="the baseline: a result file, or a *.kernels.json profile")
    parser.add_argument("b", type=Path, metavar="B", help="the new result, of the same kind")
    for name, default, what in ("mean", 5, "the geometric mean of speed (1 / time)"), ("case", 10, "any case's speed"):
        text = f"fail if {what} falls by this many percent or more; default: %(default)s"
        parser.add_argument(f"--max-{name}-drop", type=_percent, default=default, metavar="PERCENT", help=text)
    parser.add_argument(
        "--top", type=_count, default=10, metavar="N", help="kernels to show for each profile; default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> int:
    comparison = compare_files(arguments.a, arguments.b)
    regressions = comparison.find_regressions(arguments.max_mean_drop, arguments.max_case_drop)
    text = f"A: {escape(str(arguments.a), 200)}\nB: {escape(str(arguments.b), 200)}\n\n"
    text += format_report(comparison, regressions, arguments.top)
    print(text)
    return REGRESSION if regressions else 0


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(text.removesuffix("%"))) <= 100:
            return percent
    raise argparse.ArgumentTypeError(f"{quote(text)} is not a percentage from 0 to 100")


def _count(text: str) -> int:
    with suppress(ValueError):
        if (count := int(text)) >= 0:
            return count
    raise argparse.ArgumentTypeError(f"{quote(text)} is not a count, such as 10")
