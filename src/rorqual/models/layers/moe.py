"""The mixture-of-experts layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.device.side_streams import Branch
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.ops.common.formats import Fp8
from rorqual.ops.linear import linear, quantize
from rorqual.ops.moe import Router, expert_linear, group_by_expert, route, sum_experts, swiglu

_FEW_TOKENS = 4  # whose experts all start at once, and so must find the whole GPU free


class MoE:
    """Every rank runs all the tokens through its share of the experts."""

    def __init__(self, config: DeepseekConfig, weights: Weights, index: int) -> None:
        prefix, (count, choices) = f"{config.prefix(index)}.ffn", config.experts(index)
        self.limit, self.group, self.mesh = config.swiglu_limit, config.fp8_block, weights.mesh
        self.gate = weights.matrix(f"{prefix}.gate")
        hashed = f"{prefix}.gate.tid2eid" in weights.manifest
        bias = None if hashed else weights.tensor(f"{prefix}.gate.bias")
        table = weights.indices(f"{prefix}.gate.tid2eid") if hashed else None
        held = config.held_experts(index, self.mesh.place)
        self.router = Router(count, choices, held, config.routed_scaling_factor, bias, table)
        self.spy: Callable[[Tensor], None] | None = None  # sees each step's choices, for benchmarks
        (self.gate_up, self.down), self.cached = weights.experts(prefix, held, ("w1", "w3"), ("w2",))
        if self.cached:
            self.cached.router = self.router
        self.shared, shared = None, f"{prefix}.shared_experts"
        if weights.manifest[f"{shared}.w1.weight"].loaded:
            self.shared = weights.matrix(f"{shared}.w1", f"{shared}.w3"), weights.matrix(f"{shared}.w2")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        share = self._share(batch.gather(x), batch.whole)
        if batch.split is None:
            return self.mesh.world.sum(share)
        return self.mesh.tensor.sum(self.mesh.context.sum_own(share.index_select(0, batch.split.dealing.dealt)))

    def _share(self, x: Tensor, batch: Batch) -> Tensor:
        packed = x if self.gate_up.scales is None else quantize(x, self.group)
        shared = Branch(lambda: self._shared(x, packed), len(x))
        experts, weights = route(linear(x, self.gate, torch.float32), self.router, batch)
        if self.spy:
            self.spy(experts)
        held = len(self.router.held)
        groups = group_by_expert(experts, held)._replace(ranks=self.router.experts // held)
        if len(x) <= _FEW_TOKENS:
            shared.join()
        routed, group = None, 0 if self.down.scales is None else self.group
        for part in self.cached.passes(groups, batch) if self.cached else [groups]:
            hidden = swiglu(expert_linear(packed, self.gate_up, part), self.limit, weights, fp8_group=group)
            routed = expert_linear(hidden, self.down, part, routed)
        assert routed is not None
        return sum_experts(routed, shared.join(), experts)

    def _shared(self, x: Tensor, packed: Tensor | Fp8) -> Tensor:
        if self.shared is None:
            return torch.zeros_like(x)
        up, down = self.shared
        return linear(swiglu(linear(x if up.scales is None else packed, up), self.limit, fp8_group=down.block), down)
