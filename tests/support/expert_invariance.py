"""Asserts that the routed experts' outputs have the same bits in any batch and from any slot of the expert cache."""

from typing import NamedTuple

import torch

from rorqual.offload.experts.cache import _view_slots_as_weights
from tests.support.driving import DEVICE
from tests.support.random_experts import Experts, random_experts, run_experts


class Shape(NamedTuple):
    weight_format: str
    hidden_size: int
    intermediate_size: int
    dtype: torch.dtype = torch.bfloat16
    num_experts: int = 24
    top_k: int = 6


# Launchers round the number of tokens up to a power of two, so these lie on both sides of every threshold.
BATCH_SIZES = [size for power in range(11) for size in (2**power, 2**power + 1)]


def build_inputs(shape, num_tokens):
    """Returns random experts and a batch for them. The routing is uneven, so that tiles of many sizes occur."""
    torch.manual_seed(0)
    weight_format, hidden_size, intermediate_size, dtype, num_experts, top_k = shape
    experts = random_experts(weight_format, num_experts, hidden_size, intermediate_size, dtype)
    x = torch.randn(num_tokens, hidden_size) * torch.rand(num_tokens, 1) * 4
    router_scores = torch.rand(num_tokens, num_experts) * torch.linspace(1, 3, num_experts)
    topk_indices = router_scores.topk(top_k).indices.int()
    topk_weights = torch.rand(num_tokens, top_k)
    return experts, (x.to(DEVICE, dtype), topk_indices.to(DEVICE), topk_weights.to(DEVICE))


def assert_same_in_every_batch(shape, batch_sizes=BATCH_SIZES):
    """Runs random samples of one large batch's tokens, in random order."""
    max_tokens = max(batch_sizes) + 8
    experts, inputs = build_inputs(shape, max_tokens)
    expected = run_experts(experts, *inputs)
    assert expected.isfinite().all()

    for num_tokens in batch_sizes:
        tokens = torch.randperm(max_tokens, device=DEVICE)[:num_tokens]
        actual = run_experts(experts, *(tensor[tokens] for tensor in inputs))
        assert torch.equal(actual, expected[tokens]), f"{num_tokens} tokens"


def assert_same_from_any_slot(shape, num_tokens):
    """Shuffles the experts among the slots of a cache, and runs half of them in each of two passes."""
    experts, inputs = build_inputs(shape, num_tokens)
    num_slots = shape.num_experts + 2
    slot_map = torch.randperm(num_slots, dtype=torch.int32, device=DEVICE)[: shape.num_experts]

    # A slot has room to align each of an expert's tensors.
    first_expert = [stack.select(0) for stack in experts]
    slot_bytes = sum(tensor.nbytes // 128 * 128 + 128 for weight in first_expert for tensor in weight.tensors)
    slots = torch.zeros(num_slots, slot_bytes, dtype=torch.uint8, device=DEVICE)
    cached_stacks = []
    for stack, cached_stack in zip(experts, _view_slots_as_weights(slots, first_expert), strict=True):
        for tensor, cached_tensor in zip(stack.tensors, cached_stack.tensors, strict=True):
            for expert, slot in enumerate(slot_map.tolist()):
                cached_tensor[slot] = tensor[expert]
        cached_stacks.append(cached_stack._replace(has_wide_scales=stack.has_wide_scales))

    is_hit = torch.arange(shape.num_experts, device=DEVICE) % 2 == 0
    slot_maps = [slot_map.where(is_hit, -1), slot_map.where(~is_hit, -1)]
    assert torch.equal(run_experts(Experts(*cached_stacks), *inputs, slot_maps), run_experts(experts, *inputs))
