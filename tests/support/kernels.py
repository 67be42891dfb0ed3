"""Finds the kernels and the operations in the source, so that tests can check that they have reached all of them."""

import re
from pathlib import Path

from rorqual import ops

_OPS_FOLDER = Path(ops.__file__).parent


def _find_names(file_pattern, name_pattern):
    return {name for file in _OPS_FOLDER.rglob(file_pattern) for name in re.findall(name_pattern, file.read_text())}


_KERNEL_DEFINITION = r"\bdef (_\w+_kernel)\("
ALL_KERNELS = _find_names("*.py", _KERNEL_DEFINITION)
HOPPER_KERNELS = _find_names("sm90*.py", _KERNEL_DEFINITION)

ALL_OPERATIONS = _find_names("*.py", r"@operation\ndef (\w+)\(")
