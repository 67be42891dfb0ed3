"""The names of the kernels, grouped by the GPUs and the models that launch them."""

import re
from pathlib import Path

from rorqual import ops

# Only Hopper launches these. The first three are for large batches alone.
HOPPER_PREFILL_KERNELS = {"_fill_key_table_sm90_kernel", "_moe_matmul_sm90_kernel", "_list_tiles_kernel"}
HOPPER_KERNELS = HOPPER_PREFILL_KERNELS | {
    "_sparse_attention_sm90_kernel",
    "_score_decode_sm90_kernel",
    "_gemv_sm90_kernel",
}
# Other GPUs launch these instead. At the released head sizes, Hopper never launches the first two.
REPLACED_ON_HOPPER = {"_sparse_attention_kernel", "_score_decode_kernel"}
PORTABLE_KERNELS = REPLACED_ON_HOPPER | {"_moe_matmul_kernel", "_grouped_matmul_kernel"}

LLAMA_ONLY_KERNELS = {"_rope_and_cache_kernel", "_paged_attention_kernel"}
V41_ONLY_KERNELS = {"_engram_gate_kernel", "_score_blocks_kernel"}
DRAFTER_KERNELS = {"_ngram_propose_kernel", "_draft_argmax_kernel", "_draft_gumbel_sample_kernel"}
EXPERT_CACHE_KERNELS = {"_plan_expert_moves_kernel", "_move_experts_kernel"}


def find_kernels(target):
    """Returns the name of every kernel that the source launches, except those that `target` never does."""
    names = set()
    for file in Path(ops.__file__).parent.rglob("*.py"):
        names.update(re.findall(r"\blaunch\(\s*(_\w+)", file.read_text()))
    return names - (REPLACED_ON_HOPPER if target.is_hopper else HOPPER_KERNELS)
