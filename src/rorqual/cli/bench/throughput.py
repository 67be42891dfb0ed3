"""`rorqual bench throughput`."""

import argparse

from rorqual.bench import results
from rorqual.cli.bench.load_flags import add_dataset_flags, add_offline_flags, workload
from rorqual.cli.flags import engine_config
from rorqual.errors import BenchError
from rorqual.files import check_writable

SUMMARY = "time an engine over a whole set of prompts, with no server"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=["rorqual", "vllm"], help="no effect: either name means this engine")
    parser.add_argument("--async-engine", action="store_true", help="step in a second process, as the server does")
    add_dataset_flags(parser, multi_turn=False)
    add_offline_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    config = engine_config(arguments)
    load = workload(arguments, config.seed)
    if arguments.output_json:
        check_writable(arguments.output_json, BenchError)
    from rorqual.bench.offline import OfflineBench  # it imports torch, which --help does without

    bench = OfflineBench(config, load, arguments.n, not arguments.disable_detokenize, not arguments.disable_tqdm)
    result = bench.throughput(arguments.async_engine)
    print(
        f"Throughput: {result['requests_per_second']:.2f} requests/s, {result['tokens_per_second']:.2f} total tokens/s,"
        f" {result['total_output_tokens'] / result['elapsed_time']:.2f} output tokens/s\n"
        f"Total num prompt tokens:  {result['total_input_tokens']}\n"
        f"Total num output tokens:  {result['total_output_tokens']}"
    )
    if arguments.output_json:
        results.save(arguments.output_json, result)
