"""The entry point of the `rorqual` command. It runs a subcommand, and reports any failure in one line."""

import argparse
import io
import logging
import signal
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType

from rorqual.cli import bench, chat, check, launch, plan, serve
from rorqual.cli.flags import Parser, normalize_arguments
from rorqual.errors import describe_error
from rorqual.escaping import escape
from rorqual.logs import configure_logging
from rorqual.version import __version__

logger = logging.getLogger(__name__)

_COMMANDS = {"serve": serve, "chat": chat, "launch": launch, "check": check, "plan": plan, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then cleans up as Ctrl-C does.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's reply or a case's name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        args = parse_command_line(sys.argv[1:] if argv is None else argv)
        configure_logging(logging.getLevelNamesMapping()[args.log_level.upper()])
        return int(args.run(args) or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        logger.debug("The command failed", exc_info=True)
        print(f"rorqual: error: {escape(describe_error(error))}", file=sys.stderr)
        return 1


def parse_command_line(argv: Sequence[str]) -> argparse.Namespace:
    # The agent's arguments are split off first, because normalizing would rewrite their flags.
    agent_arguments: Sequence[str] = []
    if argv and argv[0] == "launch" and "--" in argv:
        separator_idx = argv.index("--")
        agent_arguments = argv[separator_idx + 1 :]
        argv = argv[:separator_idx]

    command_line = normalize_arguments(argv)
    args: argparse.Namespace = build_parser().parse_args(command_line)
    args.command = command_line  # Some commands parse it again, or pass it on to other ranks.
    args.agent_arguments = agent_arguments
    return args


def build_parser() -> Parser:
    parser = Parser(prog="rorqual", description="A serving engine for DeepSeek V4, V4.1 and Llama-family models.")
    parser.add_argument("--version", action="version", version=f"rorqual {__version__}")
    _add_subcommands(parser, _COMMANDS)
    return parser


def _add_subcommands(parser: Parser, modules: Mapping[str, ModuleType]) -> None:
    """Adds a subcommand for each module.

    Every module has a `SUMMARY`. A group of commands has its own `COMMANDS`. Any other module has `add_flags(parser)`
    and `run(args)`, which may return an exit status.
    """
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in modules.items():
        subparser = subparsers.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        if hasattr(module, "COMMANDS"):
            _add_subcommands(subparser, module.COMMANDS)
            continue
        module.add_flags(subparser)
        subparser.set_defaults(run=module.run)
        subparser.add_argument(
            "--log-level",
            type=str.lower,
            choices=["debug", "info", "warning", "error"],
            default="info",
            help="With debug, a failure also shows its traceback. Default: %(default)s.",
        )
