"""The moe package."""

from rorqual.ops.moe.reference import ExpertAssignments, Router, group_by_expert, moe_combine, moe_matmul, route, swiglu

__all__ = ["ExpertAssignments", "Router", "group_by_expert", "moe_combine", "moe_matmul", "route", "swiglu"]
