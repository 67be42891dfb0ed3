"""`rorqual chat`."""

import argparse
import os
import signal
import sys

from rorqual.cli.connection import add_connection_flags, connect
from rorqual.cli.flags import number_in_range, parse_json_object

SUMMARY = "chat with a running server"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_connection_flags(parser)
    add = parser.add_argument
    add("--system-prompt", metavar="TEXT")
    add("-q", "--quick", metavar="MESSAGE", help="send only this, or with - all of standard input")
    add("--stats", action=argparse.BooleanOptionalAction, default=True, help="show each reply's tokens per second")
    add("--temperature", type=number_in_range(float, 0, 100), metavar="X")
    add("--max-tokens", type=number_in_range(int, 1, 2**31 - 1), metavar="N")
    add("--reasoning-effort", metavar="LEVEL", help="such as none, low, high or max")
    add("--extra-body", type=parse_json_object, default={}, metavar="JSON", help="further fields of each request")


def run(arguments: argparse.Namespace) -> int:
    from rorqual.client.chat import TerminalChat, piped_input

    given = {name: getattr(arguments, name) for name in ("temperature", "max_tokens", "reasoning_effort")}
    options = {name: value for name, value in given.items() if value is not None} | arguments.extra_body
    with connect(arguments, timeout=None) as connection:
        conversation = TerminalChat(connection, arguments.system_prompt, options, arguments.stats)
        try:
            if arguments.quick is None:
                conversation.run()
            else:
                conversation.say(piped_input().read() if arguments.quick == "-" else arguments.quick)
        except BrokenPipeError:  # the output's reader has seen enough, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
            return 128 + signal.SIGPIPE
    return 0
