"""The log goes to standard error, unless the program that imports rorqual has set logging up itself."""

import logging


def show_log(level: int = logging.INFO) -> None:
    logger = logging.getLogger("rorqual")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(level)
