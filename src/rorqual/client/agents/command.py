"""An agent's command line and environment, which can be run or shown as a shell command."""

import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn
from urllib.parse import urlsplit

from rorqual.errors import ConfigError

# An agent without a key would ask the user to log in, or would send the user's own credentials.
_PLACEHOLDER_API_KEY = "none"
# Codex and opencode read the key from this variable. A server that they start would use $RORQUAL_API_KEY.
AGENT_API_KEY_VARIABLE = "RORQUAL_AGENT_API_KEY"

_NO_PROXY_VARIABLES = ("NO_PROXY", "no_proxy")
_MAX_OUTPUT_TOKENS = 32_000  # This is the default of Claude Code and opencode.


@dataclass(frozen=True)
class ServedModel:
    """What an agent must know about a server. The name comes from that server, so it may be any printable text."""

    base_url: str  # The routes of the APIs lie under this URL, which usually ends in /v1.
    name: str
    max_model_len: int

    @property
    def max_output_tokens(self) -> int:
        """The room to keep for a reply. Agents compact when less is left, so it must not take up a small context."""
        return min(_MAX_OUTPUT_TOKENS, self.max_model_len // 4)


@dataclass(frozen=True)
class AgentSettings:
    """The arguments and environment variables that connect an agent. They never hold the API key."""

    arguments: Sequence[str]
    environment: Mapping[str, str]
    api_key_variable: str  # The agent reads the API key from this variable.
    removed_variables: Sequence[str] = ()


def bypass_proxy(settings: AgentSettings, base_url: str) -> AgentSettings:
    """Adds the server to $NO_PROXY. Agents would send even a request for 127.0.0.1 to the proxy in $HTTP_PROXY."""
    hosts = []
    for name in _NO_PROXY_VARIABLES:
        hosts += [host.strip() for host in os.environ.get(name, "").split(",")]
    hosts.append(urlsplit(base_url).hostname or "")
    # Some clients understand "*" only as the whole list.
    no_proxy = "*" if "*" in hosts else ",".join(dict.fromkeys(filter(None, hosts)))
    return replace(settings, environment={**settings.environment, **dict.fromkeys(_NO_PROXY_VARIABLES, no_proxy)})


def exec_agent(executable: str, settings: AgentSettings, arguments: Sequence[str], api_key: str) -> NoReturn:
    """Replaces this process with the agent, so that signals, the terminal and the exit status are the agent's own."""
    environment = {name: value for name, value in os.environ.items() if name not in settings.removed_variables}
    environment.update(settings.environment)
    environment[settings.api_key_variable] = api_key or _PLACEHOLDER_API_KEY

    # Python ignores these signals, and a signal stays ignored in the new program and all of its children.
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signum, signal.SIG_DFL)
    try:
        os.execve(executable, [executable, *settings.arguments, *arguments], environment)
    except OSError as error:
        raise ConfigError(f"{executable} cannot be started: {error.strerror}") from None


def format_shell_command(
    program: str, settings: AgentSettings, arguments: Sequence[str], api_key_source: str | None
) -> str:
    """Returns a POSIX shell command that does what `exec_agent` does, and leaves the shell's variables as they are.

    The command takes the API key from the variable `api_key_source`, and fails if that is empty.
    """
    # The variables are set by the shell and not by `env`, whose arguments other users can see.
    lines = [f"{name}={shlex.quote(value)}" for name, value in settings.environment.items()]
    api_key = f'"${{{api_key_source}:?}}"' if api_key_source else _PLACEHOLDER_API_KEY
    lines.append(f"{settings.api_key_variable}={api_key}")
    if settings.removed_variables:
        lines.append("env " + " ".join(f"-u {name}" for name in settings.removed_variables))

    lines.append(program)
    lines += [f"  {shlex.quote(argument)}" for argument in settings.arguments]
    if arguments:
        lines.append(f"  {shlex.join(arguments)}")
    return " \\\n".join(lines)
