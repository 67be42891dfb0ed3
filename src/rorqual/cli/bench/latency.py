"""Defines `rorqual bench latency`, which times one batch again and again. Its flags are those of vLLM's command."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from rorqual.bench.results import save_results
from rorqual.bench.saving import ResultFile
from rorqual.cli.bench.common_flags import (
    NON_NEGATIVE_COUNT,
    POSITIVE_COUNT,
    POSITIVE_LENGTH,
    add_offline_flags,
    parse_path,
)
from rorqual.cli.compat import apply_compat_flags
from rorqual.cli.flags import build_engine_config

SUMMARY = "time one batch from start to finish, with no server; prefix caching is off unless asked for"

_TRACE_NAME = "latency.trace.json.gz"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input-len", type=POSITIVE_LENGTH, default=32, metavar="N", help="Tokens per prompt. Default: %(default)s.")
    add("--output-len", type=POSITIVE_LENGTH, default=128, metavar="N", help="Tokens per output. Default: %(default)s.")
    add("--batch-size", type=POSITIVE_COUNT, default=8, metavar="N", help="Prompts per batch. Default: %(default)s.")
    add("--num-iters-warmup", type=NON_NEGATIVE_COUNT, default=10, metavar="N", help="Default: %(default)s.")
    add("--num-iters", type=POSITIVE_COUNT, default=30, metavar="N", help="Timed iterations. Default: %(default)s.")
    add("--profile", action="store_true", help=f"Trace one more iteration into {_TRACE_NAME}.")
    add("--profile-dir", type=parse_path, metavar="FOLDER", help="Put the trace here. It implies --profile.")
    add_offline_flags(parser)
    parser.set_defaults(enable_prefix_caching=False)  # Every iteration sends the same prompts.


def run(args: argparse.Namespace) -> None:
    config = apply_compat_flags(build_engine_config(args), args)
    trace_path = None
    if args.profile or args.profile_dir:
        trace_path = (args.profile_dir or Path()) / _TRACE_NAME
    for path in (args.output_json, trace_path):
        if path:
            ResultFile(path).check_writable()

    # These are imported late, so that neither --help nor a bad flag waits for torch to load.
    from rorqual.bench.offline import OfflineBenchmark
    from rorqual.bench.workloads import Workload

    workload = Workload(
        num_prompts=args.batch_size, seed=config.seed, input_len=args.input_len, output_len=args.output_len
    )
    benchmark = OfflineBenchmark(
        config, workload, n=args.n, detokenize=not args.disable_detokenize, show_progress=not args.disable_tqdm
    )
    benchmark.measure_latency(
        num_warmup_iters=args.num_iters_warmup,
        num_iters=args.num_iters,
        trace_path=trace_path,
        on_result=partial(_print_and_save, args.output_json),
    )


def _print_and_save(output_path: Path | None, result: dict[str, Any]) -> None:
    try:
        print(f"Avg latency: {result['avg_latency']:.6f} seconds")
        for percentile, latency_s in result["percentiles"].items():
            print(f"{percentile}% percentile latency: {latency_s:.6f} seconds")
    finally:  # A closed pipe must not lose the file.
        if output_path:
            save_results(output_path, result)
