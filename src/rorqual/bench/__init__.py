"""Benchmarks, with vLLM's case grammar, flags and result files."""
