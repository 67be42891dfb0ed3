"""The expert_moves package."""

from rorqual.ops.expert_moves.reference import MEMORY, Residency, move_experts, place_experts

__all__ = ["MEMORY", "Residency", "move_experts", "place_experts"]
