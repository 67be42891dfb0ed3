"""Connects opencode to the chat completions API, with an inline config that overrides the user's config files."""

import json
import logging
import os
import re

from rorqual.client.agents.command import AGENT_API_KEY_VARIABLE, AgentSettings, ServedModel

logger = logging.getLogger(__name__)

PACKAGE = "opencode-ai"

_CONFIG_VARIABLE = "OPENCODE_CONFIG_CONTENT"
_BUILT_IN_AGENTS = ("build", "plan", "general", "explore", "compaction", "summary", "title")
# opencode expands {env:NAME} and {file:PATH} in a config before it parses the JSON. This matches such a brace, and no
# brace that opens an object.
_BRACE_IN_STRING = re.compile(r'\{(?!["}])')


def build_settings(model: ServedModel) -> AgentSettings:
    limit = {"context": model.max_model_len, "output": model.max_output_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "env": [AGENT_API_KEY_VARIABLE],
        "options": {"baseURL": model.base_url},
        "models": {model.name: {"reasoning": True, "limit": limit}},
    }
    model_id = f"rorqual/{model.name}"
    config = {
        "provider": {"rorqual": provider},
        # A custom agent that names another provider's model then fails, and does not send the conversation there.
        "enabled_providers": ["rorqual"],
        "disabled_providers": [],
        "model": model_id,
        "small_model": model_id,
        "agent": {name: {"model": model_id} for name in _BUILT_IN_AGENTS},
    }
    config_text = _BRACE_IN_STRING.sub(r"\\u007b", json.dumps(config))

    if os.environ.get(_CONFIG_VARIABLE):
        logger.warning("Your $%s is replaced. To keep its settings, move them to a config file", _CONFIG_VARIABLE)
    environment = {_CONFIG_VARIABLE: config_text}
    return AgentSettings(arguments=[], environment=environment, api_key_variable=AGENT_API_KEY_VARIABLE)
