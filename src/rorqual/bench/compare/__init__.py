"""Compares two result files, ours or vLLM's."""
