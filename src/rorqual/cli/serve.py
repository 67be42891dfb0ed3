"""`rorqual serve`."""

import argparse
import os
from pathlib import Path

from rorqual.cli.flags import add_engine_flags, engine_config
from rorqual.errors import ConfigError

SUMMARY = "serve a model through an OpenAI-compatible API"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on; default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one; default: %(default)s")
    parser.add_argument(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="require one of these keys; default: $RORQUAL_API_KEY or $VLLM_API_KEY",
    )
    parser.add_argument(
        "--served-model-name", nargs="+", default=[], metavar="NAME", help="the model's names in the API"
    )
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="use this Jinja template for chats")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from rorqual.server.launch import serve  # --help does without it

    inherited = os.environ.get("RORQUAL_API_KEY") or os.environ.get("VLLM_API_KEY")
    keys = arguments.api_key or ([inherited] if inherited else [])
    if not all(keys):
        raise ConfigError("--api-key is empty")
    config = engine_config(arguments)
    if config.ranks > 1:
        from rorqual.engine.follower import follow_if_not_first

        follow_if_not_first(config)
    serve(config, arguments.host, arguments.port, arguments.served_model_name, keys, arguments.chat_template)
