"""The flags that `chat` and `check` share. They are those of `vllm chat`."""

import argparse
import os
from contextlib import closing
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rorqual.client.connection import Connection

_KEY_VARIABLES = "RORQUAL_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY"


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", "--base-url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    parser.add_argument("--model-name", "--model", metavar="NAME", help="default: the first that the server lists")
    parser.add_argument("--api-key", metavar="KEY", help=f"default: ${', $'.join(_KEY_VARIABLES)}")


def connect(arguments: argparse.Namespace, timeout: float | None) -> "closing[Connection]":
    from rorqual.client.connection import Connection  # --help does without httpx

    key = next(filter(None, [arguments.api_key, *map(os.environ.get, _KEY_VARIABLES)]), "")
    return closing(Connection(arguments.url, key.strip(), arguments.model_name, timeout))
