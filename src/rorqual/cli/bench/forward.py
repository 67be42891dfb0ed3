"""`rorqual bench forward`."""

import argparse
from dataclasses import fields

from rorqual.bench.saving import ResultFile
from rorqual.cli.bench.common_flags import POSITIVE_COUNT, parse_path
from rorqual.cli.compat import add_compat_flags, apply_compat_flags
from rorqual.cli.flags import add_engine_flags, build_engine_config, number_in_range
from rorqual.errors import BenchError

SUMMARY = "time one step on an exactly specified batch; weights are random unless --load-format says otherwise"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--case", action="append", default=[], help="NAME=[N*]Q[@K][c][:D],... such as decode=8*1@1024; repeatable")
    add("--shapes", action="append", default=[], type=parse_path, metavar="FILE", help="cases, as JSON or YAML")
    add("--sweep", action="append", default=[], help="a case with a range in it, such as 'decode={1..100}*1@8192'")
    add(
        "--served",
        action="store_true",
        help="run it as a server would: padded graph or eager, with the runner's host time",
    )
    jitter = "scale each prefix by up to this much either way; default: %(default)s"
    add("--kv-len-jitter", type=number_in_range(float, 0, 1), default=0.5, metavar="X", help=jitter)
    add("--kv-init", choices=["random", "zeros"], default="random", help="what the cache holds; default: %(default)s")
    routing = "how tokens choose experts; auto is zipf for random weights, and otherwise real"
    add("--routing", choices=["auto", "real", "balanced", "zipf"], default="auto", help=routing)
    add("--exclude-drafter", action="store_true", help="leave a configured drafter out")
    add("--exclude-sampler", action="store_true", help="leave the head and sampling out")
    add("--iters", type=POSITIVE_COUNT, default=20, metavar="N", help="replays in a sample; default: %(default)s")
    add("--samples", type=POSITIVE_COUNT, default=5, metavar="N", help="default: %(default)s")
    add("--output-json", type=parse_path, metavar="FILE", help="save the results here after every case")
    add("--profile-dir", type=parse_path, metavar="FOLDER", help="save a trace and each kernel's time here")
    add("--plot", type=parse_path, metavar="FILE", help="draw the sweeps, as PNG, SVG or PDF")
    add_engine_flags(parser)
    add_compat_flags(parser)
    parser.set_defaults(load_format="dummy")


def run(arguments: argparse.Namespace) -> None:
    from rorqual.bench.forward.options import Options  # --help does without NumPy
    from rorqual.bench.plot import check_plot_path
    from rorqual.bench.shapes import load_cases, parse_case
    from rorqual.bench.sweep import parse_sweep

    cases = [*map(parse_case, arguments.case), *(case for path in arguments.shapes for case in load_cases(path))]
    sweeps = list(map(parse_sweep, arguments.sweep))
    if not cases and not sweeps:
        raise BenchError("there is no case to run: give --case, --shapes or --sweep, such as --case decode=8*1@1024")
    options = Options(**{option.name: getattr(arguments, option.name) for option in fields(Options)})
    config = apply_compat_flags(build_engine_config(arguments), arguments)
    if arguments.plot:
        if not sweeps:
            raise BenchError("--plot draws a sweep: give --sweep")
        check_plot_path(arguments.plot)
    for path in filter(None, (arguments.output_json, options.profile_dir and options.profile_dir / "*.kernels.json")):
        ResultFile(path).check_writable()
    from rorqual.bench.forward.run import run_forward  # it imports torch, so only now

    run_forward(config, cases, sweeps, options, arguments.output_json, arguments.plot, arguments.command)
