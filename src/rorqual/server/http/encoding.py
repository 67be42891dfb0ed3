"""Encodes JSON and server-sent events as bytes."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from rorqual.text.chat.conversation import Json


def encode_json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        # The value echoes an unpaired surrogate from the request, which only the standard library can escape.
        return json.dumps(value, default=_to_builtins).encode()


def encode_raw(value: Any) -> msgspec.Raw:
    """Encodes `value` ahead of time. The result is far smaller than the objects, and `encode_json` only copies it."""
    return msgspec.Raw(encode_json(value))


def encode_array_items(items: Iterable[Any]) -> bytes:
    """Encodes a JSON array without its brackets. With a generator, only one item at a time exists as objects."""
    return b",".join(map(encode_json, items))


def join_array(*encoded_items: bytes) -> msgspec.Raw:
    """Concatenates results of `encode_array_items` into one JSON array."""
    return msgspec.Raw(b"[%b]" % b",".join(filter(None, encoded_items)))


def encode_events(events: list[Json]) -> bytes:
    """Encodes server-sent events. If an event has a `type` field, that is also its name."""
    lines = []
    for event in events:
        if "type" in event:
            lines.append(b"event: %b\n" % event["type"].encode())
        lines.append(b"data: %b\n\n" % encode_json(event))
    return b"".join(lines)


def _to_builtins(value: Any) -> Any:
    """Converts a value that only msgspec can encode to one that the standard library can."""
    if isinstance(value, msgspec.Raw):
        return json.loads(bytes(value))
    return msgspec.to_builtins(value)
