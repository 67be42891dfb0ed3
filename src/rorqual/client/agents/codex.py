"""Connects Codex to the Responses API. Its `--config` flag overrides the user's and the project's config files."""

import json

from rorqual.client.agents.command import AGENT_API_KEY_VARIABLE, AgentSettings, ServedModel

PACKAGE = "@openai/codex"

# These choose the models of the conversation, of reviews and of background tasks. Sub-agents inherit theirs, and
# `agents.default_subagent_model` must stay unset, because it accepts only the models in Codex's own catalog.
_MODEL_KEYS = ("model", "review_model", "memories.extract_model", "memories.consolidation_model")


def build_settings(model: ServedModel) -> AgentSettings:
    config = {
        "model_provider": "rorqual",
        "model_providers.rorqual.name": "rorqual",
        "model_providers.rorqual.base_url": model.base_url,
        "model_providers.rorqual.wire_api": "responses",
        "model_providers.rorqual.env_key": AGENT_API_KEY_VARIABLE,
        "model_providers.rorqual.requires_openai_auth": False,
        **dict.fromkeys(_MODEL_KEYS, model.name),
        "model_context_window": model.max_model_len,
        # Codex's own limit is 90% of the window, which leaves a small context too little room for a reply.
        "model_auto_compact_token_limit": model.max_model_len - model.max_output_tokens,
    }
    # For printable text, JSON's syntax is also TOML's, as long as it has no escaped surrogate pairs.
    arguments = [f"--config={key}={json.dumps(value, ensure_ascii=False)}" for key, value in config.items()]
    return AgentSettings(arguments=arguments, environment={}, api_key_variable=AGENT_API_KEY_VARIABLE)
