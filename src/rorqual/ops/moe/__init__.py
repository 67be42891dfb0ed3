"""The moe package."""

from rorqual.ops.moe.reference import Groups, Router, expert_linear, group_by_expert, route, sum_experts, swiglu

__all__ = ["Groups", "Router", "expert_linear", "group_by_expert", "route", "sum_experts", "swiglu"]
