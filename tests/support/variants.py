"""Builds lists of test parameters in which only some variants are in the default run, and the rest are `slow`."""

from itertools import product

import pytest

# The values of the `family` fixture, for tests that parametrize it indirectly.
FAMILIES = ("llama", "deepseek", "v41")
BOTH = (False, True)


def slow(*values):
    """Returns one set of parameters that is marked `slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def combine(*axes, default):
    """Returns every combination of the axes' values. Those that are not listed in `default` are marked `slow`."""
    combinations = list(product(*axes))
    assert set(default) <= set(combinations)
    return [values if values in default else slow(*values) for values in combinations]
