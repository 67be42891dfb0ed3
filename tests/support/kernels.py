"""Kernels that only Hopper runs, and those that stand in for them elsewhere."""

HOPPER_KERNELS = {
    "_attend_on_hopper",
    "_fill_table",
    "_experts_on_hopper",
    "_score_singly_on_hopper",
    "_vector_product",
    "_list_tiles",
}
PORTABLE_SIBLINGS = {"_attend", "_expert_matmul", "_score_singly", "_grouped_matmul"}
