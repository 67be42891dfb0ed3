"""Takes the real coding agents through their tools and through compaction, with a scripted V4 model."""

import base64
from itertools import pairwise

import pytest

from tests.agents.agents import (
    AGENTS,
    CLAUDE,
    CODEX,
    FINAL_ANSWER,
    OPENCODE,
    SUBTASK,
    SUBTASK_RESULT,
    SUMMARY,
    TASK,
    ScriptedModel,
    call,
    run_agent,
)
from tests.agents.hits import is_continuation
from tests.agents.server import REASONING, Reply

pytestmark = pytest.mark.agents
each_agent = pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)

BLACK_PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAADElEQVR4nGNgoA4AAABIAAEuuDx+AAAAAElFTkSuQmCC"
)
LOG_TOKENS = 9000


def assert_client_only_appends(turns):
    """Shows that `check_hits` holds each of these turns to the whole prompt of the one before."""
    for previous, turn in pairwise(turns):
        assert is_continuation(previous.body, turn.body)


def assert_nothing_refused(server):
    assert [exchange for exchange in server.exchanges if exchange.status != 200] == []
    assert [exchange for exchange in server.exchanges if exchange.exceeds_context] == []


def build_log_reader(workspace, agent):
    """Returns a function whose `Reply` reads some new logs at once, each of which has `LOG_TOKENS` tokens.

    Each character of a log is three tokens, which is far more than the agents estimate.
    """
    paths = []

    def read_logs(num_logs):
        calls = []
        for _ in range(num_logs):
            path = workspace.project / f"{len(paths)}.log"
            path.write_text(f"{chr(ord('鲸') + len(paths)) * 333}\n" * (LOG_TOKENS // 1000))
            paths.append(path)
            calls += agent.run_shell(f"cat {path.name}").calls
        return Reply(calls=calls)

    return read_logs


@each_agent
def test_tools(workspace, server, finish, agent):
    settings = workspace.project / "settings.txt"
    settings.write_text("color = red\nsize = 71\n")
    image = workspace.project / "screenshot.png"
    image.write_bytes(BLACK_PNG)
    steps = [
        agent.read(settings),
        agent.edit(settings, "color = red", "color = <blue> & 蓝"),
        agent.run_shell("echo $((1234 * 5678)) | tee product.txt"),
        *agent.delegate(),
        agent.view_image(image),
    ]
    server.model = model = ScriptedModel(steps)

    assert FINAL_ANSWER in run_agent(workspace, agent, TASK)

    assert len(model.turns) == len(steps) + 1
    assert "size = 71" in model.turns[1].prompt
    assert settings.read_text() == "color = <blue> & 蓝\nsize = 71\n"
    assert (workspace.project / "product.txt").read_text() == "7006652\n"
    assert "7006652" in model.turns[3].prompt
    assert SUBTASK_RESULT in model.turns[-2].prompt
    assert agent.image_placeholder in model.turns[-1].prompt
    assert model.turns[-1].prompt.count(f"<think>{REASONING}</think>") == len(steps)
    assert_nothing_refused(server)
    assert_client_only_appends(model.turns)
    finish(f"{agent.name}-tools")


def test_claude_code_finds_and_calls_a_deferred_tool(workspace, server, finish):
    notebook = workspace.project / "notes.ipynb"
    notebook.write_text('{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}')
    edit = call("NotebookEdit", notebook_path=str(notebook), new_source="whales", cell_type="code", edit_mode="insert")
    server.model = model = ScriptedModel([call("ToolSearch", query="select:NotebookEdit"), CLAUDE.read(notebook), edit])

    assert FINAL_ANSWER in run_agent(workspace, CLAUDE, TASK)

    assert "new_source" not in model.turns[0].prompt
    assert "new_source" in model.turns[1].prompt
    assert "whales" in notebook.read_text()
    assert_nothing_refused(server)
    assert_client_only_appends(model.turns)
    finish("claude-tool-search")


def test_claude_code_goes_on_after_what_the_server_must_refuse(workspace, server, finish):
    """Auto mode asks for `safeguards`, and WebSearch for a server tool. Claude Code then runs its own check."""
    steps = [CLAUDE.run_shell("chmod 600 notes.txt"), call("ToolSearch", query="select:WebSearch")]
    model = ScriptedModel([*steps, call("WebSearch", query="whales")])
    server.model = lambda exchange: Reply("<block>no</block>") if "stop_sequences" in exchange.body else model(exchange)
    notes = workspace.project / "notes.txt"
    notes.touch(0o644)

    assert FINAL_ANSWER in workspace.launch("claude", "--", "--permission-mode=auto", "--print", TASK)

    first_refusal, *other_refusals = [exchange.response for exchange in server.exchanges if exchange.status != 200]
    assert b"safeguards" in first_refusal
    assert {b"web_search" in refusal for refusal in other_refusals} == {True}
    assert any("stop_sequences" in exchange.body for exchange in server.exchanges if exchange.body)
    assert notes.stat().st_mode & 0o777 == 0o600
    assert_client_only_appends(model.turns)
    finish("claude-refusals")


def test_claude_code_counts_tokens_and_knows_the_window(workspace, server, finish):
    assert f"/ {server.service.max_model_len // 1000}k" in run_agent(workspace, CLAUDE, "/context")

    assert "/v1/messages/count_tokens?beta=true" in [exchange.path for exchange in server.exchanges]
    assert_nothing_refused(server)
    finish("claude-token-counts")


def test_codex_agents_exchange_messages(workspace, server, finish):
    spawn = call("collaboration::spawn_agent", task_name="count", message=SUBTASK, fork_turns="none")
    server.model = model = ScriptedModel([spawn, call("collaboration::wait_agent")])

    assert FINAL_ANSWER in run_agent(workspace, CODEX, "--enable=multi_agent_v2", TASK)

    assert "agent_message" in [item["type"] for item in model.turns[-1].body["input"]]
    assert SUBTASK_RESULT in model.turns[-1].prompt
    assert_nothing_refused(server)
    assert_client_only_appends(model.turns)
    finish("codex-agent-messages")


@each_agent
def test_an_agent_compacts_before_the_context_is_full(workspace, server, finish, agent):
    # The model's own text fills the context, because an agent knows its length from the usage.
    steps = (Reply("0123456789" * 800, agent.run_shell(f"echo {index}").calls) for index in range(30))
    server.model = model = ScriptedModel(steps)

    assert FINAL_ANSWER in run_agent(workspace, agent, TASK)

    *earlier_turns, last_turn = model.turns
    assert len(model.summary_requests) == 1
    assert len(earlier_turns[-1].prompt_token_ids) > 0.7 * server.service.max_model_len
    assert SUMMARY in last_turn.prompt
    assert len(last_turn.prompt_token_ids) < len(earlier_turns[-1].prompt_token_ids)
    assert_nothing_refused(server)
    assert_client_only_appends(earlier_turns)
    finish(f"{agent.name}-compaction")


@each_agent
def test_an_agent_compacts_after_the_context_error(workspace, server, finish, agent):
    read_logs = build_log_reader(workspace, agent)

    def overflow(exchange):
        num_free_tokens = server.service.max_model_len - len(exchange.prompt_token_ids)
        return read_logs(num_free_tokens // LOG_TOKENS + 1)

    # Claude Code keeps the last step beside its summary, so that step must not fill the context alone.
    first_steps = [read_logs(2), read_logs(2), read_logs(2)] if agent is CLAUDE else []
    server.model = model = ScriptedModel([*first_steps, overflow])

    if agent is CODEX:
        # Codex ends its turn at the error, and compacts at the start of the next one. Once the usage of all its
        # requests adds up to more than the window, it no longer does, and the user must type /compact.
        run_agent(workspace, agent, TASK, expected_status=1)
        output = run_agent(workspace, agent, "resume", "--last", "Go on.")
    else:
        # opencode recovers, but its exit status still reports the error.
        output = run_agent(workspace, agent, TASK, expected_status=1 if agent is OPENCODE else 0)

    assert FINAL_ANSWER in output
    first_error_idx = [exchange.exceeds_context for exchange in server.exchanges].index(True)
    assert model.summary_requests[0] in server.exchanges[first_error_idx:]
    assert SUMMARY in model.turns[-1].prompt
    assert all(exchange.exceeds_context for exchange in server.exchanges if exchange.status != 200)
    finish(f"{agent.name}-context-error")
