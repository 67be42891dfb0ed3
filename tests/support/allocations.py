"""Measures work in bytes, which unlike time is the same on every run."""

import tracemalloc


def measure_peak_bytes(work):
    """The most memory that `work` had allocated at one time. A step that copies all the text so far shows here."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
