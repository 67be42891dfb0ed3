"""Describes the served model, in the shapes of OpenAI's model list and of Codex's model catalog."""

from rorqual.text.chat.conversation import Json


def build_model_card(name: str, max_model_len: int, created: int) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": "rorqual", "max_model_len": max_model_len}


def build_codex_entry(name: str, max_model_len: int, priority: int) -> Json:
    """Returns an entry of Codex's catalog. Codex prefers the entry with the lowest `priority`.

    The entry has no `base_instructions` on purpose. Any value, even an empty one, replaces the whole of Codex's own
    system prompt. A release of Codex that requires the field passes over the catalog and keeps its prompt, so its user
    must set `model_context_window`.
    """
    return {
        "slug": name,
        "display_name": name,
        "priority": priority,
        "visibility": "list",
        "supported_in_api": True,
        "context_window": max_model_len,
        "max_context_window": max_model_len,
        "input_modalities": ["text"],
        # Codex requires the remaining fields. They have the values that it assumes for a model that it does not know.
        "supported_reasoning_levels": [],
        "shell_type": "default",
        "support_verbosity": False,
        "truncation_policy": {"mode": "bytes", "limit": 10_000},
        "experimental_supported_tools": [],
    }
