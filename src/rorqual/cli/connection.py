"""The connection flags that the commands for a running server share. They are the same as those of `vllm chat`."""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rorqual.cli.keys import SERVER_KEY_VARIABLES

if TYPE_CHECKING:
    from rorqual.client.chat_client import ChatClient

_CLIENT_KEY_VARIABLES = (*SERVER_KEY_VARIABLES, "OPENAI_API_KEY")


def add_connection_flags(parser: argparse.ArgumentParser, key_variables: Sequence[str] = _CLIENT_KEY_VARIABLES) -> None:
    """Adds the flags. Without --api-key, the key comes from the first of `key_variables` that is not empty."""
    parser.add_argument("--url", "--base-url", default="http://127.0.0.1:8000/v1", help="Default: %(default)s.")
    parser.add_argument("--model-name", "--model", metavar="NAME", help="Default: the first that the server lists.")
    variables = ", ".join(f"${name}" for name in key_variables)
    parser.add_argument("--api-key", metavar="KEY", help=f"Default: {variables}.")
    parser.set_defaults(key_variables=key_variables)


def find_api_key(args: argparse.Namespace) -> tuple[str, str | None]:
    """Returns the API key, which may be empty, and the environment variable that it comes from, if any."""
    if args.api_key:
        return args.api_key.strip(), None
    for name in args.key_variables:
        if os.environ.get(name):
            return os.environ[name].strip(), name
    return "", None


def connect(args: argparse.Namespace, timeout_s: float | None) -> "ChatClient":
    """Returns a client for the server that the flags name, once that server has loaded its model."""
    from rorqual.client.chat_client import ChatClient  # Imported late, so that --help does not load aiohttp.

    api_key, _ = find_api_key(args)
    return ChatClient(args.url, api_key=api_key, model=args.model_name, timeout_s=timeout_s)
