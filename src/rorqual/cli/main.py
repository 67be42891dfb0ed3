"""Picks the command, and reports a failure in one line."""

import io
import logging
import signal
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType

from rorqual.cli import bench, chat, check, plan, serve
from rorqual.cli.flags import Parser, normalize_arguments
from rorqual.errors import describe_error
from rorqual.escaping import escape
from rorqual.logs import configure_logging
from rorqual.version import __version__

logger = logging.getLogger(__name__)

_COMMANDS = {"serve": serve, "chat": chat, "check": check, "plan": plan, "bench": bench}


def build_parser() -> Parser:
    parser = Parser(prog="rorqual", description="A serving engine for DeepSeek V4, V4.1 and Llama-family models.")
    parser.add_argument("--version", action="version", version=f"rorqual {__version__}")
    _add_commands(parser, _COMMANDS)
    return parser


def _add_commands(parser: Parser, modules: Mapping[str, ModuleType]) -> None:
    """A module has a SUMMARY, and either further COMMANDS or `add_flags` and `run`, which may return an exit status."""
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        if hasattr(module, "COMMANDS"):
            _add_commands(command, module.COMMANDS)
            continue
        module.add_flags(command)
        command.set_defaults(run=module.run)
        command.add_argument(
            "--log-level",
            type=str.lower,
            choices=["debug", "info", "warning", "error"],
            default="info",
            help="debug adds a traceback to a failure; default: %(default)s",
        )


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a character.
    try:
        command = normalize_arguments(sys.argv[1:] if argv is None else argv)
        arguments = build_parser().parse_args(command)
        arguments.command = command
        configure_logging(logging.getLevelNamesMapping()[arguments.log_level.upper()])
        return int(arguments.run(arguments) or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        logger.debug("The command failed", exc_info=True)
        print(f"rorqual: error: {escape(describe_error(error))}", file=sys.stderr)
        return 1
