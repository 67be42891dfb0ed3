"""Ranks, their process groups and collectives, and the division of a prefill between context-parallel ranks."""
