"""JSON and server-sent events as bytes."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from rorqual.text.chat.conversation import Json


def encode_json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # it repeats text of the request's that is not valid Unicode
        return json.dumps(value, default=_to_builtins).encode()


def encode_raw(value: Any) -> msgspec.Raw:
    """Stands for `value` in later calls of `encode`, which only copy it. It is far smaller than Python's objects."""
    return msgspec.Raw(encode_json(value))


def encode_array_items(items: Iterable[Any]) -> bytes:
    """The inside of a JSON array. Only one item at a time needs to exist as objects."""
    return b",".join(map(encode_json, items))


def join_array(*insides: bytes) -> msgspec.Raw:
    """The JSON array that holds the items of each result of `encode_items` in turn."""
    return msgspec.Raw(b"[%b]" % b",".join(filter(None, insides)))


def encode_events(events: list[Json]) -> bytes:
    """An event that has a type is named after it."""
    frames = []
    for event in events:
        if "type" in event:
            frames.append(b"event: %b\n" % event["type"].encode())
        frames.append(b"data: %b\n\n" % encode_json(event))
    return b"".join(frames)


def _to_builtins(value: Any) -> Any:
    return json.loads(bytes(value)) if isinstance(value, msgspec.Raw) else msgspec.to_builtins(value)
