"""Checks that a compiled kernel waits for the previous one before it writes, as programmatic dependent launch needs."""

import re

# Triton 3.9 has an operation for the wait. Earlier versions use inline assembly.
_WAIT = re.compile(r"tt\.grid_dependency_wait|griddepcontrol\.wait")
_GLOBAL_STORE = re.compile(
    r"\btt\.(store|atomic_|descriptor_(store|scatter|reduce))|\bttng\.async_tma_(copy_local|scatter|reduce)"
)
_FUNCTION_BODY_INDENT = 4


def stores_before_pdl_wait(ttgir):
    """Returns whether a kernel may write global memory before it has waited, given its TritonGPU IR.

    The IR is used instead of the PTX because its control flow is structured: if the wait is in no branch or loop, then
    everything that follows it in the text also runs after it. A wait in a branch or a loop may be skipped, and does not
    count.
    """
    in_entry_block = True
    for line in ttgir.splitlines():
        if _GLOBAL_STORE.search(line):
            return True
        indent = len(line) - len(line.lstrip())
        if indent < _FUNCTION_BODY_INDENT and line.lstrip().startswith("^bb"):  # An early return makes such blocks.
            in_entry_block = False
        if _WAIT.search(line) and indent == _FUNCTION_BODY_INDENT and in_entry_block:
            return False
    return False
