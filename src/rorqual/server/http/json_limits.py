"""Measures JSON without parsing it. A parser recurses, and holds the interpreter's lock for as long as it runs."""

import asyncio
import json
from itertools import accumulate

from starlette.exceptions import HTTPException

MAX_DEPTH = 64
MAX_STRINGS_AND_CONTAINERS = 1 << 18  # strings, keys, lists and objects
MAX_VALUES = 1 << 21  # numbers too: twice the longest context, as token ids

_SLICE_BYTES = 1 << 16
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)


async def check_json_limits(body: bytes) -> None:
    """What is not JSON at all may pass, since the parser stops at its first fault."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        body = body.decode(encoding, "replace").encode()
    depth = quotes = containers = commas = 0
    escape = b""  # a backslash that ended the slice before
    for start in range(0, len(body), _SLICE_BYTES):
        unescaped = (escape + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if unescaped.endswith(b"\\") else b""
        pieces = unescaped.translate(None, _NON_STRUCTURAL_BYTES).split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2])
        brackets = outside.replace(b",", b"")
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth, quotes, commas = depths[-1], quotes + len(pieces) - 1, commas + len(outside) - len(brackets)
        containers += brackets.count(b"[") + brackets.count(b"{")
        if max(depths) > MAX_DEPTH:
            raise HTTPException(400, f"the body is nested too deeply: the limit is {MAX_DEPTH} levels")
        if quotes // 2 + containers > MAX_STRINGS_AND_CONTAINERS:
            raise HTTPException(413, f"the body has more than {MAX_STRINGS_AND_CONTAINERS} strings, lists and objects")
        if commas >= MAX_VALUES:
            raise HTTPException(413, f"the body has more than {MAX_VALUES} values")
        await asyncio.sleep(0)
