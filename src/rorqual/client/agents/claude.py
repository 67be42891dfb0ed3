"""Connects Claude Code to the Messages API."""

import json

from rorqual.client.agents.command import AgentSettings, ServedModel
from rorqual.errors import ConfigError

PACKAGE = "@anthropic-ai/claude-code"

# These choose the models of the conversation, of each alias, of background tasks and of sub-agents.
_MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
# Claude Code would send these to the server, in addition to the server's own key.
_CREDENTIAL_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN")
# Each of these takes precedence over $ANTHROPIC_BASE_URL.
_PROVIDER_VARIABLES = (
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)


def build_settings(model: ServedModel) -> AgentSettings:
    if not model.base_url.endswith("/v1"):
        raise ConfigError("--url must end in /v1, because Claude Code adds that to every path")

    limits = {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.max_model_len),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.max_output_tokens),
    }
    environment = {
        "ANTHROPIC_BASE_URL": model.base_url.removesuffix("/v1"),
        **dict.fromkeys(_MODEL_VARIABLES, model.name),
        **limits,
        # Settings files override the environment. This makes Claude Code ignore their URLs, credentials and models.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
    }
    return AgentSettings(
        # Settings files could still override the limits, and only this flag overrides those files.
        arguments=[f"--settings={json.dumps({'env': limits})}"],
        environment=environment,
        # With $ANTHROPIC_API_KEY, Claude Code would ask whether to use the key.
        api_key_variable="ANTHROPIC_AUTH_TOKEN",
        removed_variables=_CREDENTIAL_VARIABLES + _PROVIDER_VARIABLES,
    )
