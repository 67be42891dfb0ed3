"""Tests the scanner that limits the depth and size of a JSON body before it is parsed."""

import asyncio
import json

import pytest
from hypothesis import given, settings, strategies
from starlette.exceptions import HTTPException

from rorqual.server.http import json_limits
from rorqual.server.http.json_limits import MAX_STRINGS_AND_CONTAINERS, MAX_VALUES, check_json_limits

# These strings consist of the characters that could confuse the scanner.
STRINGS = strategies.text('\\"[]{},a', max_size=6)
JSON_VALUES = strategies.recursive(
    STRINGS, lambda children: strategies.lists(children) | strategies.dictionaries(STRINGS, children), max_leaves=12
)


def compute_depth(value):
    if not isinstance(value, list | dict):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(compute_depth, children), default=0)


@settings(derandomize=True, deadline=None, database=None)
@given(value=JSON_VALUES, slice_bytes=strategies.integers(1, 9))
def test_measured_depth_is_exact_wherever_the_slices_end(value, slice_bytes):
    body = json.dumps(value).encode()
    depth = compute_depth(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE_BYTES", slice_bytes)
        patch.setattr(json_limits, "MAX_DEPTH", depth)
        asyncio.run(check_json_limits(body))

        patch.setattr(json_limits, "MAX_DEPTH", depth - 1)
        with pytest.raises(HTTPException):
            asyncio.run(check_json_limits(body))


# The outer list is a container too.
@pytest.mark.parametrize(("item", "max_items"), [(b"1", MAX_VALUES), (b"[]", MAX_STRINGS_AND_CONTAINERS - 1)])
def test_number_of_values_is_limited(item, max_items):
    def build_list(num_items):
        return b"[" + b",".join([item] * num_items) + b"]"

    asyncio.run(check_json_limits(build_list(max_items)))
    with pytest.raises(HTTPException, match="413"):
        asyncio.run(check_json_limits(build_list(max_items + 1)))
