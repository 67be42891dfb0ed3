"""The connection flags that `rorqual chat` and `rorqual check` share. They are the same as those of `vllm chat`."""

import argparse
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rorqual.client.chat_client import ChatClient

_API_KEY_VARIABLES = ("RORQUAL_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", "--base-url", default="http://127.0.0.1:8000/v1", help="Default: %(default)s.")
    parser.add_argument("--model-name", "--model", metavar="NAME", help="Default: the first that the server lists.")
    variables = ", ".join(f"${name}" for name in _API_KEY_VARIABLES)
    parser.add_argument("--api-key", metavar="KEY", help=f"Default: {variables}.")


def connect(args: argparse.Namespace, timeout_s: float | None) -> "ChatClient":
    """Returns a client for the server that the flags name, once that server has loaded its model."""
    from rorqual.client.chat_client import ChatClient  # Imported late, so that --help does not load aiohttp.

    candidates = [args.api_key, *(os.environ.get(name) for name in _API_KEY_VARIABLES)]
    api_key = next((key for key in candidates if key), "")
    return ChatClient(args.url, api_key=api_key.strip(), model=args.model_name, timeout_s=timeout_s)
