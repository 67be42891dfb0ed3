"""Sends the log to standard error, unless the program that imports rorqual has configured logging itself."""

import logging

from rorqual.escaping import escape


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, and indents every line of a record after its first.

    An exception may quote a request, which could otherwise forge a log record or control the terminal.
    """

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).split("\n")
        return "\n    ".join(escape(line) for line in lines)


def configure_logging(level: int = logging.INFO) -> None:
    """Gives the `rorqual` logger a handler and a level, unless it already has a handler."""
    logger = logging.getLogger("rorqual")
    if logger.hasHandlers():
        return
    logger.addHandler(build_handler())
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(level)


def configure_library_logging(*logger_names: str) -> None:
    """Shows other libraries' records in the same format, for those loggers that have no handler yet."""
    for name in logger_names:
        logger = logging.getLogger(name)
        if not logger.hasHandlers():
            logger.addHandler(build_handler())


def build_handler() -> logging.Handler:
    """Returns a handler that writes escaped records to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    return handler
