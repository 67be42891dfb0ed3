"""`rorqual check`."""

import argparse

from rorqual.cli.connection import add_connection_flags, connect
from rorqual.cli.flags import number_in_range, parse_size_flag

SUMMARY = "try a running server that has trained weights, and exit with 1 if it fails"

_KINDS = "generation", "concurrency", "retrieval", "prefix", "tools"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_connection_flags(parser)
    add = parser.add_argument
    add(
        "--max-length",
        type=parse_size_flag,
        default=131072,
        metavar="N",
        help="most tokens in a request; default: %(default)s",
    )
    add("--skip", nargs="+", action="extend", default=[], choices=_KINDS, help="leave these trials out")
    add(
        "--timeout",
        type=number_in_range(float, 0.1, 10**6),
        default=1800,
        metavar="SECONDS",
        help="a longer silence of the server is a failure; default: %(default)s",
    )


def run(arguments: argparse.Namespace) -> int:
    from rorqual.client.check import check_server

    with connect(arguments, arguments.timeout) as connection:
        return 0 if check_server(connection, arguments.max_length, arguments.skip) else 1
