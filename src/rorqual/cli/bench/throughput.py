"""`rorqual bench throughput`."""

import argparse

from rorqual.bench import results
from rorqual.bench.saving import ResultFile
from rorqual.cli.bench.common_flags import add_dataset_flags, add_offline_flags, build_workload
from rorqual.cli.compat import apply_compat_flags
from rorqual.cli.flags import build_engine_config

SUMMARY = "time an engine over a whole set of prompts, with no server"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=["rorqual", "vllm"], help="no effect: either name means this engine")
    parser.add_argument("--async-engine", action="store_true", help="step in a second process, as the server does")
    add_dataset_flags(parser, multi_turn=False)
    add_offline_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    config = apply_compat_flags(build_engine_config(arguments), arguments)
    load = build_workload(arguments, config.seed)
    if arguments.output_json:
        ResultFile(arguments.output_json).check_writable()
    from rorqual.bench.offline import OfflineBenchmark  # it imports torch, which --help does without

    bench = OfflineBenchmark(config, load, arguments.n, not arguments.disable_detokenize, not arguments.disable_tqdm)
    result = bench.measure_throughput(arguments.async_engine)
    output_rate = result["total_output_tokens"] / result["elapsed_time"]
    try:
        print(
            f"Throughput: {result['requests_per_second']:.2f} requests/s, "
            f"{result['tokens_per_second']:.2f} total tokens/s, {output_rate:.2f} output tokens/s\n"
            f"Total num prompt tokens:  {result['total_input_tokens']}\n"
            f"Total num output tokens:  {result['total_output_tokens']}"
        )
    finally:  # a closed pipe does not cost the file
        if arguments.output_json:
            results.save_results(arguments.output_json, result)
