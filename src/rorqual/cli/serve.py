"""`rorqual serve`."""

import argparse
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from rorqual.cli.compat import add_compat_flags, apply_compat_flags, setting_name
from rorqual.cli.flags import (
    Parser,
    add_engine_flags,
    build_engine_config,
    number_in_range,
    parse_json_object,
    parse_size_flag,
)
from rorqual.cli.keys import choose_api_keys
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.server.http.origins import normalize_origin
from rorqual.server.options import ServerOptions

SUMMARY = "serve a model through OpenAI's and Anthropic's APIs"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "vLLM's parser, tokenizer and kernel flags are accepted too, and are not needed."
    parser.add_argument(
        "--config", type=_file, action="append", metavar="FILE", help="YAML with further flags; the command line wins"
    )
    group = parser.add_argument_group("server options")

    def add(flag: str, metavar: str | None, meaning: str, **how: Any) -> None:
        default = getattr(ServerOptions(), flag.replace("-", "_"))
        meaning += f"; default: {default}" if default else ""
        if metavar:  # From Python 3.14, a switch refuses even None.
            how["metavar"] = metavar
        group.add_argument(f"--{flag}", help=meaning, default=argparse.SUPPRESS, **how)

    add("host", None, "address to listen on", type=_host)
    add("port", "N", "0 picks a free one", type=int)
    add("api-key", "KEY", "require one; default: $RORQUAL_API_KEY or $VLLM_API_KEY", nargs="+", action="extend")
    add("allowed-origins", "ORIGIN", "sites whose pages may call the server, or *", nargs="+")
    add("ssl-certfile", "FILE", "serve HTTPS with this certificate", type=_file)
    add("ssl-keyfile", "FILE", "its key, unless that is in the same file", type=_file)
    add("served-model-name", "NAME", "the model's names in the API", nargs="+")
    add("chat-template", "FILE", "use this Jinja template for chats", type=Path)
    add("default-chat-template-kwargs", "JSON", "apply where a request is silent", type=parse_json_object)
    add("generation-config", "FOLDER", "holds default sampling values; auto is the model's, and vllm is none")
    add("override-generation-config", "JSON", "replaces some of those values", type=parse_json_object)
    add("max-body-bytes", "SIZE", "a larger body gets a 413", type=parse_size_flag)
    add(
        "max-num-queued-reqs",
        "N",
        "most sequences that wait or run; more get a 429",
        type=number_in_range(int, 1, 10**9),
    )
    add("client-timeout", "SECONDS", "drop a client that stalls for so long", type=number_in_range(float, 0.1, 10**6))
    add("shutdown-timeout", "SECONDS", "for requests to finish after a signal", type=number_in_range(float, 0, 10**6))
    add("disable-log-stats", None, "log no status line", action=argparse.BooleanOptionalAction)
    add_engine_flags(parser)
    add_compat_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from rorqual.server.launch import serve  # --help does without it

    config, options = resolve_settings(arguments)
    if config.world_size > 1:
        from rorqual.engine.executor.worker import run_if_torchrun_worker

        run_if_torchrun_worker(config)
    serve(config, options)


def resolve_settings(arguments: argparse.Namespace) -> tuple[EngineConfig, ServerOptions]:
    """Combines the command line, the `--config` file and the environment, and checks the result."""
    arguments = merge_config_file(arguments)
    try:
        options = build_server_options(arguments)
        return apply_compat_flags(build_engine_config(arguments), arguments), options
    except ConfigError as error:
        raise (arguments.file.add_line_number(error) if arguments.config else error) from None


def build_server_options(arguments: argparse.Namespace) -> ServerOptions:
    given = {field.name: getattr(arguments, field.name) for field in fields(ServerOptions) if field.name in arguments}
    if arguments.model_name is None and "model" not in arguments:
        _refuse_swallowed_model(given)
    file_keys = arguments.file.api_keys if arguments.config else None
    given["api_key"] = choose_api_keys(given.get("api_key"), file_keys)
    origins = " ".join(given.get("allowed_origins", ()))
    if origins.startswith("["):  # vLLM takes a JSON list
        origins = origins[1:-1]
    given["allowed_origins"] = [normalize_origin(origin) for origin in re.findall(r"""[^\s,"']+""", origins)]
    return ServerOptions(**given)


def _host(text: str) -> str:
    if not text.strip():  # An unset shell variable gives this, and a socket takes it to mean every interface.
        raise argparse.ArgumentTypeError("it is empty: give an address, or 0.0.0.0 to listen on all of them")
    return text.strip()


def _file(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty: give a file")
    return Path(text)


def _refuse_swallowed_model(given: dict[str, Any]) -> None:
    """A flag of several values takes a MODEL that follows it, which would make a public name into a key."""
    for name in "api_key", "served_model_name", "allowed_origins":
        suspects = given.get(name, [])[1:]
        if name == "api_key":
            # After `--api-key $UNSET`, the model is the only value. A key in base64 may have a slash, but no - or dot.
            suspects += [key for key in given.get(name, [])[:1] if os.path.isdir(key) or re.search(r"[.-]", key)]
        if any(os.path.isdir(value) or re.fullmatch(r"[\w.-]+/[\w.-]+", value) for value in suspects):
            flag = "--" + name.replace("_", "-")
            raise ConfigError(f"no model is named, and a value of {flag} looks like one: put MODEL first")


def merge_config_file(arguments: argparse.Namespace) -> argparse.Namespace:
    """Adds the file's flags under the command line's. Its API keys stay apart, in `file`."""
    if arguments.config is None:
        return arguments
    from rorqual.cli.config_file import line_error  # Other starts do without the YAML parser.
    from rorqual.cli.config_flags import parse_config_file

    path, *others = arguments.config
    if others:
        raise ConfigError("--config is given more than once: put all the flags in one file")
    add_flags(parser := Parser(prog="rorqual serve"))
    file = parse_config_file(path, parser)
    if arguments.model_name:
        vars(file.arguments).pop("model", None)
    merged = parser.parse_known_args(arguments.command[1:], file.arguments)[0]
    for name in "ssl_certfile", "ssl_keyfile":
        if name in file.lines and name not in merged and "ssl_certfile" not in merged:
            flag = "--" + name.replace("_", "-")
            raise line_error(path, file.lines[name], f"{flag} is empty: give a file, or remove the line to serve HTTP")
    for dest in vars(arguments):  # An error in a flag of the command line is not the file's.
        file.lines.pop(setting_name(dest), None)
    merged.file = file
    return merged
