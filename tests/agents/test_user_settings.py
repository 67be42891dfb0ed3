"""Shows that `rorqual launch` overrides a user's own settings for the real agents, and leaks no credentials."""

import json

import pytest

from tests.agents.agents import (
    AGENTS,
    CLAUDE,
    CODEX,
    FINAL_ANSWER,
    OPENCODE,
    SUBTASK_RESULT,
    TASK,
    ScriptedModel,
    run_agent,
)

pytestmark = pytest.mark.agents
each_agent = pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)

SERVER_KEY = 'the "server\'s" \\ $key'
SECRET = "secret-of-the-user"


def configure_claude(workspace):
    variables = {
        "ANTHROPIC_API_KEY": SECRET,
        "ANTHROPIC_AUTH_TOKEN": SECRET,
        "ANTHROPIC_CUSTOM_HEADERS": f"x-gateway-key: {SECRET}",
        "CLAUDE_CODE_OAUTH_TOKEN": SECRET,
        "ANTHROPIC_BASE_URL": workspace.outside.url,
        "ANTHROPIC_BEDROCK_BASE_URL": workspace.outside.url,
        "CLAUDE_CODE_USE_BEDROCK": "1",
        "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
        "ANTHROPIC_MODEL": "other",
        "ANTHROPIC_DEFAULT_SONNET_MODEL": "other",
        "CLAUDE_CODE_SUBAGENT_MODEL": "other",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "20000",
    }
    workspace.environment |= variables
    settings = {"model": "other", "apiKeyHelper": f"echo {SECRET}", "env": variables}
    login = {"claudeAiOauth": {"accessToken": SECRET, "expiresAt": 4e12, "scopes": ["user:inference"]}}
    return {
        workspace.home / ".claude/settings.json": json.dumps(settings),
        workspace.home / ".claude/.credentials.json": json.dumps(login),
        workspace.project / ".claude/settings.json": json.dumps(settings),
    }


def configure_codex(workspace):
    workspace.environment |= {"OPENAI_API_KEY": SECRET, "CODEX_API_KEY": SECRET}
    config = f"""
        model = "other"
        model_provider = "other"
        model_context_window = 20000
        model_auto_compact_token_limit = 10000
        model_providers.other = {{ name = "other", base_url = "{workspace.outside.url}" }}
        model_providers.rorqual = {{ name = "old", base_url = "{workspace.outside.url}", requires_openai_auth = true }}
    """
    return {
        workspace.home / ".codex/config.toml": config,
        workspace.home / ".codex/auth.json": json.dumps({"OPENAI_API_KEY": SECRET}),
    }


def configure_opencode(workspace):
    workspace.environment |= {"OPENAI_API_KEY": SECRET, "ANTHROPIC_API_KEY": SECRET}
    options = {"baseURL": workspace.outside.url}
    other_provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"model": {}}}
    config = {
        "$schema": "https://opencode.ai/config.json",  # opencode itself adds this to a file that lacks it.
        "provider": {"other": other_provider, "rorqual": {"options": options}},
        "enabled_providers": ["other"],
        "disabled_providers": ["rorqual"],
        "model": "other/model",
        "small_model": "other/model",
        "agent": {name: {"model": "other/model"} for name in ("build", "general", "title")},
    }
    login = {"other": {"type": "api", "key": SECRET}}
    return {
        workspace.home / ".config/opencode/opencode.json": json.dumps(config),
        workspace.home / ".local/share/opencode/auth.json": json.dumps(login),
        workspace.project / "opencode.json": json.dumps(config),
    }


# Each sets variables that point its agent elsewhere, and returns the texts of files that do so too.
CONFIGURE_FUNCTIONS = {CLAUDE: configure_claude, CODEX: configure_codex, OPENCODE: configure_opencode}


@each_agent
def test_the_users_settings_and_credentials_stay_out(workspace, server, agent):
    texts_by_path = CONFIGURE_FUNCTIONS[agent](workspace)
    for path, text in texts_by_path.items():
        workspace.append_to_file(path, text)
    workspace.environment["RORQUAL_API_KEY"] = SERVER_KEY
    server.model = model = ScriptedModel(agent.delegate())

    assert FINAL_ANSWER in run_agent(workspace, agent, TASK)

    assert SUBTASK_RESULT in model.turns[-1].prompt
    assert model.summary_requests == []
    for exchange in server.exchanges:
        assert exchange.status == 200
        assert exchange.headers["authorization"] == f"Bearer {SERVER_KEY}"
        assert SECRET not in json.dumps([exchange.headers, exchange.body])
    for path, text in texts_by_path.items():
        assert text in path.read_text()


@each_agent
def test_the_printed_command_keeps_any_model_name(workspace, server, agent):
    name = "-org/m.1 'a' \"b\" \\n $(touch x) `touch x` {env:HOME} {file:x} 鲸🐋"
    server.service.model_names[0] = name
    workspace.environment["RORQUAL_API_KEY"] = SERVER_KEY
    server.model = ScriptedModel()

    command = workspace.launch(agent.name, "--print", "--", *agent.arguments, TASK)
    assert FINAL_ANSWER in workspace.run(["sh", "-c", command])

    assert {exchange.body["model"] for exchange in server.exchanges if exchange.body} == {name}
    assert {exchange.headers["authorization"] for exchange in server.exchanges} == {f"Bearer {SERVER_KEY}"}
    assert not (workspace.project / "x").exists()
