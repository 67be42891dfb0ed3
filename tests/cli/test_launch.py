"""Tests `rorqual launch` with stand-ins for the agents. tests/agents has the tests with the real ones."""

import json
import os
import signal
import subprocess
import sys
import tomllib

import pytest

from tests.support.cli import run_cli
from tests.support.mock_openai import MockServer, reserve_port

AGENTS = ["claude", "codex", "opencode"]
KEY_VARIABLES = {
    "claude": "ANTHROPIC_AUTH_TOKEN",
    "codex": "RORQUAL_AGENT_API_KEY",
    "opencode": "RORQUAL_AGENT_API_KEY",
}
ODD_NAME = "-org/m.1 'a' \"b\" \\n $(touch x) `touch x` {env:HOME} {file:x} {} 鲸🐋"
# `rorqual`'s own parser would rewrite or refuse these.
ODD_ARGUMENTS = ["--snake_case", "-c.d", "--url", "--", "", "it's $HOME"]
REPORT_PROGRAM = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


class Executed(BaseException):
    """Ends a test's `rorqual launch` where the agent would take over."""


@pytest.fixture
def server():
    with reserve_port() as port, MockServer(port).run() as server:
        server.model_list = {"data": [{"id": "deepseek", "max_model_len": 200_000}, {"id": "b", "max_model_len": 8000}]}
        yield server


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """A folder on the PATH with a program for each agent, which prints its arguments and environment."""
    for agent in AGENTS:
        (tmp_path / agent).write_text(f"#!/bin/sh\nexec '{sys.executable}' -ISc '{REPORT_PROGRAM}' \"$@\"\n")
        (tmp_path / agent).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    for name in ("RORQUAL_API_KEY", "VLLM_API_KEY", "NO_PROXY", "no_proxy", "OPENCODE_CONFIG_CONTENT"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def launch(server, monkeypatch):
    """Returns a function that runs the command, and gives the agent's arguments and environment."""

    def execve(path, argv, environment):
        raise Executed(argv[1:], environment)

    def run(*arguments):
        with monkeypatch.context() as patch, pytest.raises(Executed) as executed:
            patch.setattr(os, "execve", execve)
            patch.setattr(signal, "signal", lambda signum, handler: None)
            run_cli("launch", "--url", server.url, *arguments)
        return executed.value.args

    return run


@pytest.fixture
def launch_error(server, capsys):
    """Returns a function that expects the command to fail, and gives its error."""

    def run(*arguments):
        assert run_cli("launch", "--url", server.url, *arguments) == 1
        stdout, stderr = capsys.readouterr()
        assert stdout == ""
        return stderr

    return run


def parse_codex_config(arguments):
    return tomllib.loads("\n".join(argument.removeprefix("--config=") for argument in arguments))


def test_claude_code_gets_the_model_and_its_limits(server, launch):
    server.model_list["data"][0]["id"] = ODD_NAME
    [settings_flag], environment = launch("claude")

    assert environment["ANTHROPIC_BASE_URL"] == server.url
    for name in ("ANTHROPIC_MODEL", "ANTHROPIC_DEFAULT_HAIKU_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"):
        assert environment[name] == ODD_NAME
    limits = {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "200000", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "32000"}
    assert limits.items() <= environment.items()
    assert json.loads(settings_flag.removeprefix("--settings=")) == {"env": limits}


def test_codex_gets_the_model_and_its_limits(server, launch):
    server.model_list["data"][0]["id"] = ODD_NAME
    arguments, _ = launch("codex")
    config = parse_codex_config(arguments)

    assert config["model"] == ODD_NAME
    assert config["model_providers"][config["model_provider"]]["base_url"] == f"{server.url}/v1"
    assert config["model_context_window"] == 200_000
    assert config["model_auto_compact_token_limit"] == 168_000


def test_opencode_gets_the_model_and_its_limits(server, launch):
    server.model_list["data"][0]["id"] = ODD_NAME
    _, environment = launch("opencode")
    config_text = environment["OPENCODE_CONFIG_CONTENT"]
    config = json.loads(config_text)

    assert config["model"] == f"rorqual/{ODD_NAME}"
    assert config["provider"]["rorqual"]["options"]["baseURL"] == f"{server.url}/v1"
    assert config["provider"]["rorqual"]["models"][ODD_NAME]["limit"] == {"context": 200_000, "output": 32_000}
    assert "{env:" not in config_text
    assert "{file:" not in config_text


def test_a_small_context_keeps_a_quarter_for_the_reply(launch):
    arguments, _ = launch("codex", "--model-name", "b")
    assert parse_codex_config(arguments)["model_auto_compact_token_limit"] == 6000


@pytest.mark.parametrize("agent", AGENTS)
def test_the_printed_command_does_the_same_without_showing_the_key(
    server, launch, programs, monkeypatch, capsys, agent
):
    server.model_list["data"][0]["id"] = ODD_NAME
    monkeypatch.setenv("VLLM_API_KEY", "the 'key'")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "real")
    arguments, environment = launch(agent, "--", *ODD_ARGUMENTS)

    assert run_cli("launch", agent, "--url", server.url, "--print", "--", *ODD_ARGUMENTS) == 0
    command = capsys.readouterr().out
    shell = subprocess.run(["sh", "-c", command], cwd=programs, capture_output=True, check=True)
    printed_arguments, printed_environment = json.loads(shell.stdout)

    assert "'key'" not in command
    assert "'key'" not in str(arguments)
    assert environment[KEY_VARIABLES[agent]] == "the 'key'"
    assert arguments[-len(ODD_ARGUMENTS) :] == ODD_ARGUMENTS
    assert printed_arguments == arguments
    changed_variables = {name: value for name, value in environment.items() if os.environ.get(name) != value}
    assert changed_variables.items() <= printed_environment.items()
    assert printed_environment.get("ANTHROPIC_API_KEY") == environment.get("ANTHROPIC_API_KEY")


def test_the_printed_command_asks_for_a_key_that_came_from_the_flag(server, capsys):
    assert run_cli("launch", "codex", "--url", server.url, "--print", "--api-key", "sesame") == 0
    command, log = capsys.readouterr()
    shell = subprocess.run(["sh", "-c", command], capture_output=True, text=True)

    assert "sesame" not in command + log
    assert shell.stdout == ""
    assert "RORQUAL_API_KEY" in shell.stderr


def test_the_users_own_credentials_and_provider_are_not_used(launch, monkeypatch):
    names = ["ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK"]
    for name in [*names, "ANTHROPIC_AUTH_TOKEN"]:
        monkeypatch.setenv(name, "real")
    # The command would refuse this key if it read it.
    monkeypatch.setenv("OPENAI_API_KEY", "real\x01")
    _, environment = launch("claude")

    assert environment["ANTHROPIC_AUTH_TOKEN"] == "none"
    assert environment.keys().isdisjoint(names)


@pytest.mark.parametrize(("before", "after"), [("", "127.0.0.1"), ("a, b", "a,b,127.0.0.1"), ("*", "*")])
def test_the_agent_reaches_the_server_through_no_proxy(launch, monkeypatch, before, after):
    monkeypatch.setenv("no_proxy", before)
    _, environment = launch("codex")

    assert environment["NO_PROXY"] == after
    assert environment["no_proxy"] == after


def test_it_waits_for_a_server_that_is_loading(server, launch):
    server.initial_503_headers = [{"Retry-After": "1"}]
    launch("claude")
    assert server.paths == ["/v1/models"] * 2


def test_a_missing_agent_is_reported_before_the_server_is_asked(server, launch_error, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "codex is not on the PATH: install it with `npm install -g @openai/codex`" in launch_error("codex")
    assert server.paths == []


def test_an_unreachable_server_is_reported(launch_error):
    with reserve_port() as port:
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        assert f"no answer from {url}/v1/models" in launch_error("claude", "--url", url)


@pytest.mark.parametrize(
    ("card", "flags", "message"),
    [
        ({"id": "a"}, [], "lists no model 'a' with a max_model_len"),
        ({"id": "a", "max_model_len": 0}, [], "lists no model 'a' with a max_model_len"),
        ({"id": "a", "max_model_len": 9}, ["--model-name", "b"], "lists no model 'b'"),
        ({"id": "a\x1b[2J\n", "max_model_len": 9}, [], r"the model name 'a\x1b[2J\n' is not printable"),
    ],
)
def test_an_unusable_model_is_reported(server, launch_error, card, flags, message):
    server.model_list = {"data": [card]}
    assert message in launch_error("claude", "--print", *flags)


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -PIPE $$; exit 7", -signal.SIGPIPE)])
def test_the_agent_takes_over_the_process(server, programs, script, status):
    (programs / "claude").write_text(f"#!/bin/sh\necho $$; {script}\n")
    command = [sys.executable, "-m", "rorqual", "launch", "claude", "--url", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        stdout, _ = process.communicate()

    assert int(stdout) == process.pid
    assert process.returncode == status
