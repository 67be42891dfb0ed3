"""Checks the properties of the output parsers on a fixed set of random replies. `fuzz` checks them on many more."""

import random

import pytest

from tests.text.tools.properties import FORMAT_NAMES, PROPERTIES, Harness

NUM_REPLIES = 200


@pytest.fixture(scope="module", params=FORMAT_NAMES)
def harness(request, tmp_path_factory):
    return Harness(tmp_path_factory.mktemp("tokenizer"), request.param)


@pytest.mark.parametrize("check", PROPERTIES, ids=lambda check: check.__name__.removeprefix("check_"))
def test_property(harness, check):
    for seed in range(NUM_REPLIES):
        check(harness, random.Random(seed))
