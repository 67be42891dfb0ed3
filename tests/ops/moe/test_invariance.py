"""Tests that a token's routing and its experts' outputs have the same bits in any batch."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from rorqual.device.target import Target, current_target, use_target
from rorqual.offload.experts.cache import _view_slots_as_weights
from rorqual.ops.moe import Router, route
from tests.support.driving import DEVICE
from tests.support.random_experts import Experts, random_experts, run_experts, run_launcher

TOP_K = 2


class Shape(NamedTuple):
    weight_format: str
    hidden_size: int
    intermediate_size: int
    dtype: torch.dtype = torch.bfloat16
    is_portable: bool = False  # This selects the portable kernels even on Hopper.


def on_gpu(name, *args, **kwargs):
    return pytest.param(Shape(*args, **kwargs), id=name, marks=pytest.mark.gpu)


SHAPES = [
    pytest.param(Shape("fp4", 256, 128), id="small"),
    on_gpu("v4", "fp4", 4096, 2048),
    on_gpu("v4.1", "fp4", 5120, 2304),
    on_gpu("odd k-steps", "fp4", 896, 384),
    on_gpu("tensor parallel", "fp4", 4096, 256),
    on_gpu("narrow", "fp4", 128, 128),
    on_gpu("padded", "fp4", 512, 288),
    on_gpu("portable", "fp4", 4096, 2048, is_portable=True),
    on_gpu("wide scales", "wide fp4", 512, 256),
    on_gpu("fp4, float16", "fp4", 512, 256, torch.float16),
    on_gpu("fp8", "fp8", 512, 256),
    on_gpu("bfloat16", "float", 512, 256),
    on_gpu("float32", "float", 64, 48, torch.float32),
]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=SHAPES)
def shape(request, kernels):
    with use_target(Target((8, 9))) if request.param.is_portable else nullcontext():
        yield request.param


def build_inputs(shape, num_experts, num_tokens):
    """Returns random experts and a batch for them. The routing is uneven, so that tiles of many sizes occur."""
    experts = random_experts(shape.weight_format, num_experts, shape.hidden_size, shape.intermediate_size, shape.dtype)
    x = torch.randn(num_tokens, shape.hidden_size) * torch.rand(num_tokens, 1) * 4
    router_scores = torch.rand(num_tokens, num_experts) * torch.linspace(1, 3, num_experts)
    topk_indices = router_scores.topk(TOP_K).indices.int()
    topk_weights = torch.rand(num_tokens, TOP_K)
    return experts, (x.to(DEVICE, shape.dtype), topk_indices.to(DEVICE), topk_weights.to(DEVICE))


def test_an_experts_output_is_the_same_in_every_batch(shape):
    # Launchers round the number of tokens up to a power of two, so these lie on both sides of every threshold.
    is_small = DEVICE == "cpu"
    num_experts = 3 if is_small else 24
    max_tokens = 24 if is_small else 4500
    sizes = [1, 9] if is_small else [size for power in range(13) for size in (2**power, 2**power + 1)]
    experts, inputs = build_inputs(shape, num_experts, max_tokens)
    expected = run_experts(experts, *inputs)
    assert expected.isfinite().all()

    for num_tokens in sizes:
        tokens = torch.randperm(max_tokens, device=DEVICE)[:num_tokens]
        actual = run_experts(experts, *(tensor[tokens] for tensor in inputs))
        assert torch.equal(actual, expected[tokens]), f"{num_tokens} tokens"


@pytest.mark.parametrize("num_tokens", [5, pytest.param(700, marks=pytest.mark.gpu)])
def test_an_experts_output_is_the_same_from_any_slot_in_either_pass(shape, num_tokens):
    num_experts = 4
    experts, inputs = build_inputs(shape, num_experts, num_tokens)
    slot_map = torch.tensor([5, 0, 3, 1], dtype=torch.int32, device=DEVICE)

    # A slot has room to align each of an expert's tensors.
    first_expert = [stack.select(0) for stack in experts]
    slot_bytes = sum(tensor.nbytes // 128 * 128 + 128 for weight in first_expert for tensor in weight.tensors)
    slots = torch.zeros(6, slot_bytes, dtype=torch.uint8, device=DEVICE)
    cached_stacks = []
    for stack, cached_stack in zip(experts, _view_slots_as_weights(slots, first_expert), strict=True):
        for tensor, cached_tensor in zip(stack.tensors, cached_stack.tensors, strict=True):
            cached_tensor[slot_map] = tensor
        cached_stacks.append(cached_stack._replace(has_wide_scales=stack.has_wide_scales))

    is_hit = torch.arange(num_experts, device=DEVICE) % 2 == 0
    slot_maps = [slot_map.where(is_hit, -1), slot_map.where(~is_hit, -1)]
    assert torch.equal(run_experts(Experts(*cached_stacks), *inputs, slot_maps), run_experts(experts, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [7, 300])
def test_an_experts_output_does_not_depend_on_the_number_of_sms(num_tokens):
    experts, inputs = build_inputs(Shape("fp4", 512, 256), num_experts=5, num_tokens=num_tokens)
    expected = run_experts(experts, *inputs)
    with use_target(replace(current_target(), num_sms=1)):
        assert torch.equal(run_experts(experts, *inputs), expected)


@pytest.mark.parametrize("is_hash_routed", [False, True])
@pytest.mark.parametrize(("num_experts", "top_k"), [(6, 2), pytest.param(384, 6, marks=pytest.mark.gpu)])
def test_a_tokens_routing_is_the_same_in_every_batch(kernels, num_experts, top_k, is_hash_routed):
    max_tokens = 7
    logits = torch.randn(max_tokens, num_experts, device=DEVICE) * 3
    router = Router(
        num_experts=num_experts,
        top_k=top_k,
        local_experts=range(num_experts),
        routed_scaling_factor=1.5,
        bias=None if is_hash_routed else torch.randn(num_experts, device=DEVICE),
        hash_table=torch.randn_like(logits).topk(top_k).indices.int() if is_hash_routed else None,
    )

    def route_tokens(tokens):
        return run_launcher(route, logits[tokens], router, SimpleNamespace(token_ids=tokens, positions=tokens))

    expected = route_tokens(torch.arange(max_tokens, dtype=torch.int32, device=DEVICE))
    for num_tokens in (1, 2, 4, 5):
        tokens = torch.randperm(max_tokens, dtype=torch.int32, device=DEVICE)[:num_tokens]
        actual = route_tokens(tokens)
        assert torch.equal(actual.topk_indices, expected.topk_indices[tokens])
        assert torch.equal(actual.topk_weights, expected.topk_weights[tokens])
