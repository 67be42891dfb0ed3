"""Runs the `rorqual` command, or only its parser, in the test's own process."""

import json
import shlex
import signal
from functools import cache
from unittest.mock import patch

from rorqual.cli.main import build_parser, main, parse_command_line
from rorqual.cli.serve import resolve_settings

_get_parser = cache(build_parser)  # Building it takes far longer than parsing with it.


def run_cli(*argv):
    """Returns the command's exit status, and restores the SIGTERM handler that the command replaces."""
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        with patch("rorqual.cli.main.build_parser", _get_parser):
            return main([str(argument) for argument in argv])
    finally:
        signal.signal(signal.SIGTERM, sigterm_handler)


def parse_command(*argv):
    """Returns the namespace that `main` would pass to the command."""
    with patch("rorqual.cli.main.build_parser", _get_parser):
        return parse_command_line(argv)


def parse_serve_flags(flags):
    """Returns the `EngineConfig` and the `ServerOptions` for a string of `rorqual serve` flags."""
    return resolve_settings(parse_command("serve", *shlex.split(flags)))


def run_plan(capsys, folder, *flags, **options):
    """Runs `rorqual plan`, and returns its exit status, standard output and standard error.

    Each keyword becomes a flag. A dict is passed as JSON.
    """
    for name, value in options.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        flags += (f"--{name}={text}",)
    status = run_cli("plan", folder, *flags)
    stdout, stderr = capsys.readouterr()
    return status, stdout, stderr
