"""The comparison behind `rorqual bench compare`. It reads two result files, ours or vLLM's: a baseline A, and B."""
