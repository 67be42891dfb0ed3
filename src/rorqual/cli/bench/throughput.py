"""Defines `rorqual bench throughput`, which times a whole set of prompts. Its flags are those of vLLM's command."""

import argparse

from rorqual.bench.results import save_results
from rorqual.bench.saving import ResultFile
from rorqual.cli.bench.common_flags import add_dataset_flags, add_offline_flags, build_workload
from rorqual.cli.compat import apply_compat_flags
from rorqual.cli.flags import build_engine_config

SUMMARY = "time an engine over a whole set of prompts, with no server"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=["rorqual", "vllm"], help="No effect: either name means this engine.")
    parser.add_argument(
        "--async-engine", action="store_true", help="Run the engine core in a second process, as the server does."
    )
    add_dataset_flags(parser, allow_multi_turn=False)
    add_offline_flags(parser)


def run(args: argparse.Namespace) -> None:
    config = apply_compat_flags(build_engine_config(args), args)
    workload = build_workload(args, config.seed)
    if args.output_json:
        ResultFile(args.output_json).check_writable()

    # Imported late, so that neither --help nor a bad flag waits for torch to load.
    from rorqual.bench.offline import OfflineBenchmark

    benchmark = OfflineBenchmark(
        config, workload, n=args.n, detokenize=not args.disable_detokenize, show_progress=not args.disable_tqdm
    )
    result = benchmark.measure_throughput(use_async_engine=args.async_engine)
    output_tokens_per_s = result["total_output_tokens"] / result["elapsed_time"]
    try:
        print(
            f"Throughput: {result['requests_per_second']:.2f} requests/s, "
            f"{result['tokens_per_second']:.2f} total tokens/s, {output_tokens_per_s:.2f} output tokens/s\n"
            f"Total num prompt tokens:  {result['total_input_tokens']}\n"
            f"Total num output tokens:  {result['total_output_tokens']}"
        )
    finally:  # A closed pipe must not lose the file.
        if args.output_json:
            save_results(args.output_json, result)
