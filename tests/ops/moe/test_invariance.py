"""Tests that a token's routing and its experts' outputs have the same bits in any batch, at the released widths."""

from types import SimpleNamespace

import pytest
import torch

from rorqual.ops.moe import Router, route
from tests.support.driving import DEVICE
from tests.support.expert_invariance import Shape, assert_same_from_any_slot, assert_same_in_every_batch
from tests.support.random_experts import run_launcher

V4 = Shape("fp4", hidden_size=4096, intermediate_size=2048)
V41 = Shape("fp4", hidden_size=5120, intermediate_size=2304)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [V4, V41], ids=["v4", "v4.1"])
def test_an_experts_output_is_the_same_in_every_batch(shape):
    assert_same_in_every_batch(shape)


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [3, 700])
def test_an_experts_output_is_the_same_from_any_slot_in_either_pass(num_tokens):
    assert_same_from_any_slot(V4, num_tokens)


@pytest.mark.parametrize("is_hash_routed", [False, True])
@pytest.mark.parametrize(("num_experts", "top_k"), [(6, 2), pytest.param(384, 6, marks=pytest.mark.gpu)])
def test_a_tokens_routing_is_the_same_in_every_batch(kernels, num_experts, top_k, is_hash_routed):
    torch.manual_seed(0)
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
