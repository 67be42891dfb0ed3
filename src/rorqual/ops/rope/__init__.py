"""The rope package."""

from rorqual.ops.rope.reference import base_frequencies, rotate_tail, turns, yarn_frequencies

__all__ = ["base_frequencies", "rotate_tail", "turns", "yarn_frequencies"]
