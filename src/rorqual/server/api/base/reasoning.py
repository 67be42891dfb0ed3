"""Stores reasoning in the opaque fields that clients send back on the next turn.

These are Anthropic's `signature` and OpenAI's `encrypted_content`. The text is only Base64-encoded, not encrypted.
"""

import base64

_REASONING_PREFIX = "rorqual:"


def encode_reasoning(reasoning: str) -> str:
    return _REASONING_PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(encoded: str) -> str:
    """Returns the reasoning that `encode_reasoning` stored, or an empty string if another server wrote the value."""
    if not encoded.startswith(_REASONING_PREFIX):
        return ""
    try:
        return base64.b64decode(encoded.removeprefix(_REASONING_PREFIX)).decode()
    except ValueError:
        return ""
