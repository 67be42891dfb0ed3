"""`rorqual bench latency`."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from rorqual.bench import results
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


def add_flags(parser: argparse.ArgumentParser) -> None:
    for flag, read, default, meaning in (
        ("--input-len", POSITIVE_LENGTH, 32, "tokens in each prompt"),
        ("--output-len", POSITIVE_LENGTH, 128, "tokens in each reply"),
        ("--batch-size", POSITIVE_COUNT, 8, "prompts"),
        ("--num-iters-warmup", NON_NEGATIVE_COUNT, 10, "untimed runs"),
        ("--num-iters", POSITIVE_COUNT, 30, "timed runs"),
    ):
        parser.add_argument(flag, type=read, default=default, metavar="N", help=f"{meaning}; default: {default}")
    parser.add_argument("--profile", action="store_true", help="trace one more run into latency.trace.json.gz")
    parser.add_argument(
        "--profile-dir", type=parse_path, metavar="FOLDER", help="put the trace here; implies --profile"
    )
    add_offline_flags(parser)
    parser.set_defaults(enable_prefix_caching=False)  # every run sends the same prompts


def run(arguments: argparse.Namespace) -> None:
    config = apply_compat_flags(build_engine_config(arguments), arguments)
    folder = arguments.profile_dir or (parse_path(".") if arguments.profile else None)
    trace = folder and folder / "latency.trace.json.gz"
    for path in filter(None, (arguments.output_json, trace)):
        ResultFile(path).check_writable()
    from rorqual.bench.offline import OfflineBenchmark  # it imports torch, which --help does without
    from rorqual.bench.workloads import Workload

    lengths = {"input_len": arguments.input_len, "output_len": arguments.output_len}
    load = Workload(num_prompts=arguments.batch_size, seed=config.seed, **lengths)
    bench = OfflineBenchmark(config, load, arguments.n, not arguments.disable_detokenize, not arguments.disable_tqdm)
    bench.measure_latency(
        arguments.num_iters_warmup, arguments.num_iters, trace, partial(_report, arguments.output_json)
    )


def _report(output: Path | None, result: dict[str, Any]) -> None:
    try:
        print(f"Avg latency: {result['avg_latency']:.6f} seconds")
        for rank, seconds in result["percentiles"].items():
            print(f"{rank}% percentile latency: {seconds:.6f} seconds")
    finally:  # a closed pipe does not cost the file
        if output:
            results.save_results(output, result)
