"""The expert cache's replacement policy and copies, which run on the device so that a step never waits for the host."""

from rorqual.ops.expert_moves.reference import USAGE_DECAY_ASSIGNMENTS, ExpertResidency, move_experts, plan_expert_moves

__all__ = ["USAGE_DECAY_ASSIGNMENTS", "ExpertResidency", "move_experts", "plan_expert_moves"]
