"""Defines `rorqual chat`, which talks to a running server from the terminal."""

import argparse
import os
import signal
import sys

from rorqual.cli.connection import add_connection_flags, connect
from rorqual.cli.flags import number_in_range, parse_json_object

SUMMARY = "chat with a running server"

_REQUEST_FIELDS = ("temperature", "max_tokens", "reasoning_effort")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_connection_flags(parser)
    parser.add_argument("--system-prompt", metavar="TEXT")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Send only this message. With -, send standard input.")
    parser.add_argument(
        "--stats", action=argparse.BooleanOptionalAction, default=True, help="Show each reply's tokens per second."
    )
    parser.add_argument("--temperature", type=number_in_range(float, 0, 100), metavar="X")
    parser.add_argument("--max-tokens", type=number_in_range(int, 1, 2**31 - 1), metavar="N")
    parser.add_argument("--reasoning-effort", metavar="LEVEL", help="The effort, such as none, low, high or max.")
    parser.add_argument(
        "--extra-body", type=parse_json_object, default={}, metavar="JSON", help="Extra fields for each request."
    )


def run(args: argparse.Namespace) -> int:
    from rorqual.client.chat import TerminalChat, open_piped_input  # Imported late, so that --help is fast.

    options = {name: getattr(args, name) for name in _REQUEST_FIELDS if getattr(args, name) is not None}
    options |= args.extra_body
    client = connect(args, timeout_s=None)
    chat = TerminalChat(client, args.system_prompt, options, show_stats=args.stats)
    try:
        if args.quick is None:
            chat.run()
        elif args.quick == "-":
            chat.send(open_piped_input().read())
        else:
            chat.send(args.quick)
    except BrokenPipeError:
        # The reader of standard output has left, as `head` does. Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
