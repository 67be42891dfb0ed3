"""Reasoning in opaque fields."""

import base64

_REASONING_PREFIX = "rorqual:"


def encode_reasoning(reasoning: str) -> str:
    """For the opaque fields in which clients send reasoning back. It is encoded, and not encrypted."""
    return _REASONING_PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(opaque: str) -> str:
    """Empty if another server wrote it."""
    try:
        return (
            base64.b64decode(opaque[len(_REASONING_PREFIX) :]).decode() if opaque.startswith(_REASONING_PREFIX) else ""
        )
    except ValueError:
        return ""
