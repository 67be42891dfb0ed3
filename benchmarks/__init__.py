"""Developers' benchmarks, for what `rorqual bench` does not measure. Run them with `python -m benchmarks`."""
