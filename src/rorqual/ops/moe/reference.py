"""A mixture of experts. An assignment is one of a token's k choices; assignment `a` belongs to token `a // k`."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from rorqual.batch.batch import Batch
from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.linear import LinearWeight


class Router(NamedTuple):
    num_experts: int
    top_k: int
    local_experts: range  # the experts on this rank, which it numbers from 0
    routed_scaling_factor: float
    bias: Tensor | None  # float32 [experts]; steers the choice but not the weights
    hash_table: Tensor | None  # int32 [vocabulary, choices]; replaces the choice
    forced: Tensor | None = None  # int32 [at least T, choices]; overrules the choice, for benchmarks


class ExpertAssignments(NamedTuple):
    sorted_ids: Tensor  # int32 [assignments], by expert; those of padding are left out, so the end is arbitrary
    expert_offsets: Tensor  # int32 [experts + 1], into `order`
    num_tokens: int
    ep_size: int = 1  # that the assignments are spread over
    slot_map: Tensor | None = None  # int32, by expert: its index in the weights, if not its own; -1 leaves it out


@operation
def route(logits: Tensor, router: Router, batch: Batch) -> tuple[Tensor, Tensor]:
    """float32 [T, experts] -> int32 experts and float32 weights, each [T, k]. Padding, and a choice of
    another rank's expert, goes to expert -1."""
    scores = softplus(logits).sqrt()
    if router.hash_table is None:
        assert router.bias is not None
        experts = (scores + router.bias).argsort(dim=1, descending=True, stable=True)[:, : router.top_k]
    else:
        experts = router.hash_table[batch.token_ids].long()
    if router.forced is not None:
        experts = router.forced[: len(logits)].long()
    weights = scores.gather(1, experts)
    weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-30) * router.routed_scaling_factor
    own = experts.int() - router.local_experts.start
    return own.where((batch.positions[:, None] >= 0) & (own >= 0) & (own < len(router.local_experts)), -1), weights


@operation
def group_by_expert(experts: Tensor, count: int) -> ExpertAssignments:
    keys, order = experts.flatten().where(experts.flatten() >= 0, count).sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(count + 1, device=keys.device))
    return ExpertAssignments(order.int(), starts.int(), len(experts))


@operation
def moe_matmul(
    x: Tensor | Fp8Activations, weights: LinearWeight, groups: ExpertAssignments, out: Tensor | None = None
) -> Tensor:
    """x has a row per token or per assignment; the result has one per assignment. Rows of padding, and of experts that
    are left out, stay as they are in `out`, or are arbitrary."""
    inputs, members = (
        x.float(),
        range(len(groups.expert_offsets)) if groups.slot_map is None else groups.slot_map.tolist(),
    )
    out = inputs.new_zeros(len(groups.sorted_ids), weights.out_features, dtype=x.dtype) if out is None else out
    for member, (start, stop) in zip(members, pairwise(groups.expert_offsets.tolist()), strict=False):
        if stop > start and member >= 0:
            assignments = groups.sorted_ids[start:stop]
            out[assignments] = (
                weights.select(member).matmul(inputs[assignments // (len(out) // len(inputs))]).to(x.dtype)
            )
    return out


@operation
def swiglu(
    gate_up: Tensor, limit: float = 0.0, weights: Tensor | None = None, fp8_group_size: int = 0
) -> Tensor | Fp8Activations:
    """[rows, 2 I] -> [rows, I]. A limit of 0 is none. Each row is scaled by its weight before it is rounded."""
    gate, up = gate_up.float().chunk(2, 1)
    if limit:
        gate, up = gate.clamp_max(limit), up.clamp(-limit, limit)
    hidden = silu(gate).mul_(up)
    hidden = (hidden if weights is None else hidden.mul_(weights.view(-1, 1))).to(gate_up.dtype)
    return Fp8Activations.quantize(hidden, fp8_group_size) if fp8_group_size else hidden


@operation
def moe_combine(routed: Tensor, shared: Tensor, experts: Tensor) -> Tensor:
    """[assignments, D] and [T, D] -> [T, D]."""
    outputs = routed.view(*experts.shape, -1).float().where(experts[..., None] >= 0, 0)
    return (outputs.sum(1) + shared).to(shared.dtype)
