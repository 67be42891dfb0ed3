"""The mixture-of-experts layer: a router, the routed experts and one shared expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.ops.common.formats import Fp8Activations, LinearInput
from rorqual.ops.linear import LinearWeight, linear, quantize_activations
from rorqual.ops.mhc import ExpertOutputs
from rorqual.ops.moe import Router, group_by_expert, moe_combine, moe_matmul, route, swiglu

# Up to this many tokens, the routed experts all start at once and need the whole GPU, so they wait for the shared
# expert to finish.
_MAX_TOKENS_WITHOUT_OVERLAP = 4


class MoESizes(NamedTuple):
    """The sizes and options of one MoE layer, on one rank."""

    num_experts: int  # The routed experts on all ranks together.
    top_k: int
    local_experts: range  # The routed experts that this rank holds, whole or as a slice of each.
    routed_scaling_factor: float
    swiglu_limit: float  # SwiGLU's inputs are clamped to this magnitude, unless it is 0.
    fp8_block_size: int  # Channels per scale when activations are quantized for FP8 or FP4 weights.


class SharedExpert(NamedTuple):
    """The weights of the expert that every token passes through."""

    w13: LinearWeight  # [2 * intermediate_size, hidden_size]: the gate projection `w1`, then the up projection `w3`.
    w2: LinearWeight  # [hidden_size, intermediate_size]: the down projection.


class MoE:
    """A mixture of experts. Every rank runs all the tokens through its shard of the experts."""

    def __init__(self, sizes: MoESizes, weights: WeightLoader, prefix: str) -> None:
        self.swiglu_limit = sizes.swiglu_limit
        self.fp8_block_size = sizes.fp8_block_size
        self.mesh = weights.mesh

        # A hash-routed layer looks up its experts by token id, and uses the gate only for their weights.
        self.gate = weights.load_linear(f"{prefix}.gate")
        is_hash_routed = f"{prefix}.gate.tid2eid" in weights.manifest
        self.router = Router(
            num_experts=sizes.num_experts,
            top_k=sizes.top_k,
            local_experts=sizes.local_experts,
            routed_scaling_factor=sizes.routed_scaling_factor,
            bias=None if is_hash_routed else weights.load_tensor(f"{prefix}.gate.bias"),
            hash_table=weights.load_indices(f"{prefix}.gate.tid2eid") if is_hash_routed else None,
        )

        stacks, self.cached_layer = weights.load_experts(prefix, sizes.local_experts, ("w1", "w3"), ("w2",))
        self.w13, self.w2 = stacks  # They are shaped as in `SharedExpert`, with a leading axis of experts or slots.
        self.input_fp8_group_size = 0 if self.w13.scales is None else sizes.fp8_block_size
        if self.cached_layer:
            self.cached_layer.router = self.router

        # A shared expert that cannot be sliced is loaded by rank 0 alone.
        self.shared_expert = None
        shared_prefix = f"{prefix}.shared_experts"
        if weights.manifest[f"{shared_prefix}.w1.weight"].is_loaded:
            self.shared_expert = SharedExpert(
                w13=weights.load_linear(f"{shared_prefix}.w1", f"{shared_prefix}.w3"),
                w2=weights.load_linear(f"{shared_prefix}.w2"),
            )

    def __call__(self, x: LinearInput, batch: Batch) -> Tensor | ExpertOutputs:
        """Returns the weighted sum of each token's experts. `x` and the result are [num_tokens, hidden_size].

        A single rank leaves the sum to the kernel that adds it to the residual.
        """
        if batch.cp_info is not None:
            x = LinearInput(batch.cp_all_gather(x.values), fp8=None)
        outputs = self._run_local_experts(x.values, x.fp8, batch.unsharded)
        if self.mesh.world_group.size == 1:
            return outputs

        assert outputs.shared is not None
        partial_sums = moe_combine(outputs.routed, outputs.shared, outputs.topk_indices)
        if batch.cp_info is None:
            return self.mesh.world_group.all_reduce(partial_sums)

        # Under context parallelism, a rank needs the sums for its own tokens only.
        sums_in_rank_order = partial_sums.index_select(0, batch.cp_info.indices.gathered_to_token)
        partial_sums = self.mesh.cp_group.reduce_scatter(sums_in_rank_order)
        return self.mesh.tp_group.all_reduce(partial_sums)

    def _run_local_experts(self, x: Tensor, x_fp8: Fp8Activations | None, batch: Batch) -> ExpertOutputs:
        """Returns this rank's terms of the output, for all tokens of the unsharded batch."""
        num_tokens = len(x)
        if x_fp8 is None and self.input_fp8_group_size:
            x_fp8 = quantize_activations(x, self.input_fp8_group_size)
        expert_input = x if x_fp8 is None else x_fp8
        shared_task = SideStreamTask(lambda: self._run_shared_expert(x, expert_input), num_tokens)

        topk_indices, topk_weights = route(linear(x, self.gate, torch.float32), self.router, batch)
        num_local_experts = len(self.router.local_experts)
        ep_size = self.router.num_experts // num_local_experts
        assignments = group_by_expert(topk_indices, num_local_experts)._replace(ep_size=ep_size)
        if num_tokens <= _MAX_TOKENS_WITHOUT_OVERLAP:
            shared_task.join()

        # With an expert cache, the experts on the GPU can run in a first pass while the others are copied there.
        passes = self.cached_layer.iter_passes(assignments, batch) if self.cached_layer else [assignments]
        w2_fp8_group_size = 0 if self.w2.scales is None else self.fp8_block_size
        routed_output = None  # [num_tokens * top_k, hidden_size]
        for pass_assignments in passes:
            intermediate = swiglu(
                moe_matmul(expert_input, self.w13, pass_assignments),
                self.swiglu_limit,
                topk_weights,
                fp8_group_size=w2_fp8_group_size,
            )
            routed_output = moe_matmul(intermediate, self.w2, pass_assignments, routed_output)
        assert routed_output is not None
        return ExpertOutputs(routed_output, shared_task.join(), topk_indices)

    def _run_shared_expert(self, x: Tensor, quantized_x: Tensor | Fp8Activations) -> Tensor:
        """Runs the shared expert. If its weights are quantized, it reuses the routed experts' input."""
        if self.shared_expert is None:
            return torch.zeros_like(x)
        w13, w2 = self.shared_expert
        expert_input = x if w13.scales is None else quantized_x
        intermediate = swiglu(linear(expert_input, w13), self.swiglu_limit, fp8_group_size=w2.block_size)
        return linear(intermediate, w2)
