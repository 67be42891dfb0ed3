"""Measures the cost of a call in allocated bytes, which unlike time is the same on every run."""

import tracemalloc


def measure_peak_bytes(function):
    """Returns the peak memory that `function` allocates. This exposes a step that copies all the text so far."""
    tracemalloc.start()
    try:
        function()
        _, peak_bytes = tracemalloc.get_traced_memory()
        return peak_bytes
    finally:
        tracemalloc.stop()
