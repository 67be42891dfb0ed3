"""The log goes to standard error, unless the program that imports rorqual has set logging up itself."""

import logging

from rorqual.escaping import escaped


class _Formatter(logging.Formatter):
    """An exception may quote a request. Only a record's first line starts at the margin, so none can be forged."""

    def format(self, record: logging.LogRecord) -> str:
        return escaped(super().format(record), keep="\n").replace("\n", "\n    ")


def configure_logging(level: int = logging.INFO) -> None:
    logger = logging.getLogger("rorqual")
    if logger.hasHandlers():
        return
    logger.addHandler(_handler())
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(level)


def configure_library_logging(*names: str) -> None:
    for logger in map(logging.getLogger, names):
        if not logger.hasHandlers():
            logger.addHandler(_handler())


def _handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    return handler
