"""The expert_moves package."""

from rorqual.ops.expert_moves.reference import USAGE_DECAY_ASSIGNMENTS, ExpertResidency, move_experts, plan_expert_moves

__all__ = ["USAGE_DECAY_ASSIGNMENTS", "ExpertResidency", "move_experts", "plan_expert_moves"]
