"""The mixture-of-experts layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.device.side_streams import SideStreamTask
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.linear import linear, quantize_activations
from rorqual.ops.moe import Router, group_by_expert, moe_combine, moe_matmul, route, swiglu

_MAX_TOKENS_WITHOUT_OVERLAP = 4  # whose experts all start at once, and so must find the whole GPU free


class MoE:
    """Every rank runs all the tokens through its share of the experts."""

    def __init__(self, config: DeepseekConfig, weights: WeightLoader, index: int) -> None:
        prefix, (count, choices) = f"{config.get_layer_prefix(index)}.ffn", config.get_expert_counts(index)
        self.swiglu_limit, self.fp8_block_size, self.mesh = config.swiglu_limit, config.fp8_block_size, weights.mesh
        self.gate = weights.load_linear(f"{prefix}.gate")
        hashed = f"{prefix}.gate.tid2eid" in weights.manifest
        bias = None if hashed else weights.load_tensor(f"{prefix}.gate.bias")
        table = weights.load_indices(f"{prefix}.gate.tid2eid") if hashed else None
        held = config.get_local_experts(index, self.mesh.parallel_rank)
        self.router = Router(count, choices, held, config.routed_scaling_factor, bias, table)
        self.spy: Callable[[Tensor], None] | None = None  # sees each step's choices, for benchmarks
        (self.w13, self.w2), self.cached_layer = weights.load_experts(prefix, held, ("w1", "w3"), ("w2",))
        if self.cached_layer:
            self.cached_layer.router = self.router
        self.shared_expert, shared = None, f"{prefix}.shared_experts"
        if weights.manifest[f"{shared}.w1.weight"].is_loaded:
            self.shared_expert = (
                weights.load_linear(f"{shared}.w1", f"{shared}.w3"),
                weights.load_linear(f"{shared}.w2"),
            )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        share = self._run_local_experts(batch.cp_all_gather(x), batch.unsharded)
        if batch.cp_info is None:
            return self.mesh.world_group.all_reduce(share)
        return self.mesh.tp_group.all_reduce(
            self.mesh.cp_group.reduce_scatter(share.index_select(0, batch.cp_info.indices.gathered_to_token))
        )

    def _run_local_experts(self, x: Tensor, batch: Batch) -> Tensor:
        packed = x if self.w13.scales is None else quantize_activations(x, self.fp8_block_size)
        shared = SideStreamTask(lambda: self._run_shared_expert(x, packed), len(x))
        experts, weights = route(linear(x, self.gate, torch.float32), self.router, batch)
        if self.spy:
            self.spy(experts)
        held = len(self.router.local_experts)
        groups = group_by_expert(experts, held)._replace(ep_size=self.router.num_experts // held)
        if len(x) <= _MAX_TOKENS_WITHOUT_OVERLAP:
            shared.join()
        routed, group = None, 0 if self.w2.scales is None else self.fp8_block_size
        for part in self.cached_layer.iter_passes(groups, batch) if self.cached_layer else [groups]:
            hidden = swiglu(moe_matmul(packed, self.w13, part), self.swiglu_limit, weights, fp8_group_size=group)
            routed = moe_matmul(hidden, self.w2, part, routed)
        assert routed is not None
        return moe_combine(routed, shared.join(), experts)

    def _run_shared_expert(self, x: Tensor, packed: Tensor | Fp8Activations) -> Tensor:
        if self.shared_expert is None:
            return torch.zeros_like(x)
        up, down = self.shared_expert
        return linear(
            swiglu(linear(x if up.scales is None else packed, up), self.swiglu_limit, fp8_group_size=down.block_size),
            down,
        )
