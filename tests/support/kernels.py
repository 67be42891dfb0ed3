"""Kernels that only Hopper runs, and those that stand in for them elsewhere."""

HOPPER_KERNELS = {
    "_sparse_attention_sm90_kernel",
    "_fill_key_table_sm90_kernel",
    "_moe_matmul_sm90_kernel",
    "_score_decode_sm90_kernel",
    "_gemv_sm90_kernel",
    "_list_tiles_kernel",
}
PORTABLE_KERNELS = {"_sparse_attention_kernel", "_moe_matmul_kernel", "_score_decode_kernel", "_grouped_matmul_kernel"}
