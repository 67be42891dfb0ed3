"""The pairing of each reference implementation with its launcher."""

import inspect
from importlib import import_module
from pathlib import Path

import pytest

from rorqual import ops
from rorqual.ops.common.dispatch import find_launcher

OPERATION_FOLDERS = sorted(file.parent.name for file in Path(ops.__file__).parent.glob("*/kernels.py"))


def list_parameters(function):
    return [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("folder", OPERATION_FOLDERS)
def test_each_launcher_takes_the_arguments_of_its_reference(kernels, folder):
    """Otherwise a call with keywords would work on a CPU, and fail only on a GPU."""
    module = import_module(f"rorqual.ops.{folder}.reference")
    operations = [
        function
        for _, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and hasattr(function, "__wrapped__")
    ]
    assert operations
    for operation in operations:
        reference = operation.__wrapped__
        assert list_parameters(find_launcher(reference)) == list_parameters(reference), reference.__name__
