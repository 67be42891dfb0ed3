"""Limits the depth and size of a JSON body without parsing it.

The check must come first, because the parser is recursive and holds the GIL for as long as it runs.
"""

import asyncio
import json
from itertools import accumulate

from starlette.exceptions import HTTPException

MAX_DEPTH = 64
MAX_STRINGS_AND_CONTAINERS = 1 << 18  # Keys count as strings. The containers are lists and objects.
MAX_VALUES = 1 << 21  # Numbers count too. A prompt of a million token ids takes half of this limit.

_SLICE_BYTES = 64 << 10
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


async def check_json_limits(body: bytes) -> None:
    """Raises `HTTPException` if the body is nested too deeply or has too many values.

    It scans one slice at a time, and yields to the event loop in between. A body that is not JSON may pass, which is
    harmless because the parser stops at the first syntax error.
    """
    # `json.loads` also accepts UTF-16 and UTF-32, which it detects with this same call.
    encoding = json.detect_encoding(body)
    if not encoding.startswith("utf-8"):
        body = body.decode(encoding, errors="replace").encode()

    depth = 0
    num_quotes = 0
    num_containers = 0
    num_commas = 0
    pending_backslash = b""  # A backslash at the end of a slice escapes the first byte of the next slice.

    for start in range(0, len(body), _SLICE_BYTES):
        # Once escaped backslashes and escaped quotes are gone, every remaining quote opens or closes a string.
        text = pending_backslash + body[start : start + _SLICE_BYTES]
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_backslash = b"\\" if text.endswith(b"\\") else b""

        # The segments lie alternately outside and inside strings. If the earlier slices had an odd number of quotes,
        # the first segment is inside a string.
        segments = text.translate(None, _NON_STRUCTURAL_BYTES).split(b'"')
        first_outside_idx = num_quotes % 2
        punctuation = b"".join(segments[first_outside_idx::2])
        brackets = punctuation.replace(b",", b"")

        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        depth = depths[-1]
        num_quotes += len(segments) - 1
        num_commas += len(punctuation) - len(brackets)
        num_containers += brackets.count(b"[") + brackets.count(b"{")

        if max(depths) > MAX_DEPTH:
            raise HTTPException(400, f"the body is nested too deeply: the limit is {MAX_DEPTH} levels")
        if num_quotes // 2 + num_containers > MAX_STRINGS_AND_CONTAINERS:
            raise HTTPException(413, f"the body has more than {MAX_STRINGS_AND_CONTAINERS} strings, lists and objects")
        if num_commas >= MAX_VALUES:
            raise HTTPException(413, f"the body has more than {MAX_VALUES} values")
        await asyncio.sleep(0)
