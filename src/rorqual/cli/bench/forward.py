"""Defines `rorqual bench forward`, which times one step of the model runner on an exactly specified batch."""

import argparse
from dataclasses import fields

from rorqual.bench.saving import ResultFile
from rorqual.cli.bench.common_flags import POSITIVE_COUNT, parse_path
from rorqual.cli.compat import add_compat_flags, apply_compat_flags
from rorqual.cli.flags import add_engine_flags, build_engine_config, number_in_range
from rorqual.errors import BenchError

SUMMARY = "time one step on an exactly specified batch; weights are random unless --load-format says otherwise"


def add_flags(parser: argparse.ArgumentParser) -> None:
    _add_case_flags(parser)
    _add_step_flags(parser)
    _add_result_flags(parser)
    add_engine_flags(parser)
    add_compat_flags(parser)
    parser.set_defaults(load_format="dummy")


def run(args: argparse.Namespace) -> None:
    # These are imported late, so that --help does not load NumPy.
    from rorqual.bench.forward.options import ForwardOptions
    from rorqual.bench.plot import check_plot_path
    from rorqual.bench.shapes import load_cases, parse_case
    from rorqual.bench.sweep import parse_sweep

    cases = [parse_case(text) for text in args.case]
    for path in args.shapes:
        cases += load_cases(path)
    sweeps = [parse_sweep(text) for text in args.sweep]
    if not cases and not sweeps:
        raise BenchError("there is no case to run: give --case, --shapes or --sweep, such as --case decode=8*1@1024")

    options = ForwardOptions(**{field.name: getattr(args, field.name) for field in fields(ForwardOptions)})
    config = apply_compat_flags(build_engine_config(args), args)

    if args.plot:
        if not sweeps:
            raise BenchError("--plot draws a sweep: give --sweep")
        check_plot_path(args.plot)
    if args.output_json:
        ResultFile(args.output_json).check_writable()
    if options.profile_dir:
        ResultFile(options.profile_dir / "*.kernels.json").check_writable()

    # Imported late, so that neither --help nor a bad flag waits for torch to load.
    from rorqual.bench.forward.run import run_forward

    run_forward(
        config,
        cases=cases,
        sweeps=sweeps,
        options=options,
        output_path=args.output_json,
        plot_path=args.plot,
        command=args.command,
    )


def _add_case_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("cases").add_argument
    add(
        "--case",
        action="append",
        default=[],
        help="A case in the form NAME=[N*]Q[@K][c][:D],..., such as decode=8*1@1024. May be repeated.",
    )
    add("--shapes", type=parse_path, action="append", default=[], metavar="FILE", help="A JSON or YAML file of cases.")
    add("--sweep", action="append", default=[], help="A case with a range in it, such as 'decode={1..100}*1@8192'.")
    add(
        "--kv-len-jitter",
        type=number_in_range(float, 0, 1),
        default=0.5,
        metavar="X",
        help="Scale each prefix's length by a random factor between 1 - X and 1 + X. Default: %(default)s.",
    )


def _add_step_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("timed step").add_argument
    add(
        "--served",
        action="store_true",
        help="Run each step as a server would, in a padded graph or eagerly, and include the time on the host.",
    )
    add(
        "--kv-init",
        choices=["random", "zeros"],
        default="random",
        help="What the KV cache holds. Default: %(default)s.",
    )
    add(
        "--routing",
        choices=["auto", "real", "balanced", "zipf"],
        default="auto",
        help="How tokens choose experts. Default: auto, which is zipf for random weights, and otherwise real.",
    )
    add(
        "--reshuffle-routing",
        action="store_true",
        help="Make other experts popular just before each case is timed, to measure how the expert cache adapts.",
    )
    add(
        "--disable-decoder-skip",
        action="store_true",
        help="Run every prompt token through V4.1's decoder layers, as a request for prompt logprobs does.",
    )
    add("--exclude-drafter", action="store_true", help="Do not run the configured drafter.")
    add("--exclude-sampler", action="store_true", help="Do not run the LM head and the sampler.")
    add("--iters", type=POSITIVE_COUNT, default=20, metavar="N", help="Replays in each sample. Default: %(default)s.")
    add("--samples", type=POSITIVE_COUNT, default=5, metavar="N", help="Samples of each case. Default: %(default)s.")


def _add_result_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("results").add_argument
    add("--output-json", type=parse_path, metavar="FILE", help="Save the results here after every case.")
    add("--profile-dir", type=parse_path, metavar="FOLDER", help="Save a trace and each kernel's time here.")
    add("--plot", type=parse_path, metavar="FILE", help="Plot the sweeps, as PNG, SVG or PDF.")
