"""Defines `rorqual launch`, which starts a coding agent that is connected to a running server."""

import argparse
import logging
import shutil

from rorqual.cli.connection import add_connection_flags, connect, find_api_key
from rorqual.cli.keys import SERVER_KEY_VARIABLES
from rorqual.client.agents import claude, codex, opencode
from rorqual.client.agents.command import AgentSettings, ServedModel, bypass_proxy, exec_agent, format_shell_command
from rorqual.errors import ConfigError
from rorqual.escaping import escape

logger = logging.getLogger(__name__)

SUMMARY = "start a coding agent that uses a running server"

_AGENTS = {"claude": claude, "codex": codex, "opencode": opencode}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s {{{','.join(_AGENTS)}}} [options] [-- the agent's own arguments]"
    parser.add_argument("agent", choices=_AGENTS, help="The agent, which must be installed.")
    # $OPENAI_API_KEY is left out, because a user of these agents is likely to keep a real key there.
    add_connection_flags(parser, SERVER_KEY_VARIABLES)
    parser.add_argument("--print", action="store_true", help="Show the settings as a shell command, and start nothing.")


def run(args: argparse.Namespace) -> None:
    api_key, api_key_source = find_api_key(args)
    if args.print:
        settings = _build_settings(args)
        if api_key and api_key_source is None:
            api_key_source = SERVER_KEY_VARIABLES[0]
            logger.info("The API key is not shown. Put it in $%s before you run this command", api_key_source)
        print(format_shell_command(args.agent, settings, args.agent_arguments, api_key_source if api_key else None))
        return

    # This check comes first, because the wait for a server that is loading can be long.
    executable = shutil.which(args.agent)
    if executable is None:
        package = _AGENTS[args.agent].PACKAGE
        raise ConfigError(f"{args.agent} is not on the PATH: install it with `npm install -g {package}`")
    exec_agent(executable, _build_settings(args), args.agent_arguments, api_key)


def _build_settings(args: argparse.Namespace) -> AgentSettings:
    model = _read_served_model(args)
    settings = _AGENTS[args.agent].build_settings(model)
    return bypass_proxy(settings, model.base_url)


def _read_served_model(args: argparse.Namespace) -> ServedModel:
    client = connect(args, timeout_s=None)
    shown_name = escape(client.model, limit=200)
    if not client.model.isprintable():
        raise ConfigError(f"the model name '{shown_name}' is not printable: change the server's --served-model-name")
    if client.max_model_len is None or client.max_model_len < 1:
        raise ConfigError(f"{client.base_url}/models lists no model '{shown_name}' with a max_model_len")
    return ServedModel(client.base_url, client.model, client.max_model_len)
