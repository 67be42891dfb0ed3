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

    The IR is used instead of the PTX because its control flow is structured. A wait covers the rest of its region, such
    as a branch, a loop's body or a warp-specialized partition, and the regions nested there.
    """
    wait_indent = None  # The indentation of the wait that covers this line, if any does.
    is_wait_in_entry_block = False
    in_entry_block = True
    for line in ttgir.splitlines():
        text = line.lstrip()
        indent = len(line) - len(text)
        if text.startswith("^bb"):
            # An early return makes such blocks. Only the entry block runs before all of them.
            if indent < _FUNCTION_BODY_INDENT:
                in_entry_block = False
                if not is_wait_in_entry_block:
                    wait_indent = None
            continue

        if wait_indent is not None and indent < wait_indent:
            wait_indent = None
        if wait_indent is None and _WAIT.search(line):
            wait_indent = indent
            is_wait_in_entry_block = in_entry_block
        if wait_indent is None and _GLOBAL_STORE.search(line):
            return True
    return False
