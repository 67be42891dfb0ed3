"""Defines `rorqual check`, which tests whether a running server gives correct answers."""

import argparse

from rorqual.cli.connection import add_connection_flags, connect
from rorqual.cli.flags import number_in_range, parse_size_flag

SUMMARY = "test a running server that has trained weights, and exit with 1 if it fails"

_CHECK_KINDS = ("generation", "concurrency", "retrieval", "prefix", "tools")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_connection_flags(parser)
    parser.add_argument(
        "--max-length",
        type=parse_size_flag,
        default=131072,
        metavar="N",
        help="Maximum number of tokens in a request. Default: %(default)s.",
    )
    parser.add_argument(
        "--skip", nargs="+", action="extend", default=[], choices=_CHECK_KINDS, help="Leave these checks out."
    )
    parser.add_argument(
        "--timeout",
        type=number_in_range(float, 0.1, 10**6),
        default=1800,
        metavar="SECONDS",
        help="Fail if the server is silent for longer than this. Default: %(default)s.",
    )


def run(args: argparse.Namespace) -> int:
    from rorqual.client.check_runner import check_server  # Imported late, so that --help does not load aiohttp.

    client = connect(args, timeout_s=args.timeout)
    has_passed = check_server(client, args.max_length, skipped_kinds=args.skip)
    return 0 if has_passed else 1
