"""Picks the command, and reports a failure in one line."""

import logging
import signal
import sys
from collections.abc import Sequence

from rorqual.cli import plan, serve
from rorqual.cli.flags import Parser, with_hyphens
from rorqual.errors import describe
from rorqual.logs import show_log
from rorqual.version import __version__

logger = logging.getLogger(__name__)

_COMMANDS = {"serve": serve, "plan": plan}


def build_parser() -> Parser:
    parser = Parser(prog="rorqual", description="A serving engine for DeepSeek V4, V4.1 and Llama-family models.")
    parser.add_argument("--version", action="version", version=f"rorqual {__version__}")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        module.add_flags(command)
        command.add_argument(
            "--log-level",
            type=str.lower,
            choices=["debug", "info", "warning", "error"],
            default="info",
            help="debug adds a traceback to a failure; default: %(default)s",
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = build_parser().parse_args(with_hyphens(sys.argv[1:] if argv is None else argv))
        show_log(logging.getLevelNamesMapping()[arguments.log_level.upper()])
        _COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        logger.debug("The command failed", exc_info=True)
        print(f"rorqual: error: {describe(error)}", file=sys.stderr)
        return 1
    return 0
