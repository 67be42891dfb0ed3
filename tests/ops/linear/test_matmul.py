"""Weights whose scales differ, which random checkpoints' do not."""

import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.common.formats import Fp8Activations, dequantize_fp4, unpack_nibbles
from rorqual.ops.linear import (
    FP4_MAX_SCALE_SHIFT,
    LinearWeight,
    grouped_linear,
    merge_fp8_blocks,
    quantize_activations,
    repack_fp4_weight,
    stack_weights,
)
from rorqual.ops.linear.reference import fp8_linear
from rorqual.ops.moe import group_by_expert, moe_matmul
from tests.support.checkpoints import QUANTIZED, write_deepseek
from tests.support.driving import DEVICE, start_engine
from tests.support.shadow import assert_rows_close

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fp8_matrix(rows, columns, block, spread=3):
    scales = torch.randint(-spread, 1, (rows // block, columns // block)).float().exp2()
    values = (torch.randn(rows, columns) * 80).clamp(-448, 448).to(torch.float8_e4m3fn)
    return LinearWeight(values.to(DEVICE), scales.to(DEVICE))


@pytest.mark.parametrize("depth", [FP4_MAX_SCALE_SHIFT, FP4_MAX_SCALE_SHIFT + 9])
@pytest.mark.parametrize("tokens", [3, pytest.param(700, marks=gpu)])
def test_fp4_scales_of_any_spread_are_exact(kernels, depth, tokens):
    """Only the deepest groups get any input, so an error in them cannot hide. A group of zeros has no say."""
    codes = torch.randint(256, (5, 128, 128), dtype=torch.uint8, device=DEVICE)
    exponents = torch.randint(100, 130, (5, 128, 1), dtype=torch.uint8, device=DEVICE).repeat(1, 1, 8)
    exponents[:, :, 1::2] -= depth
    exponents[:, :, 3] += 1
    codes[:, :, 32:48], exponents[:, :, 2] = 0x88, 0
    weights = stack_weights(map(repack_fp4_weight, codes, exponents), 5)
    assert weights.has_wide_scales == (depth > FP4_MAX_SCALE_SHIFT)
    assert torch.equal(weights.select(4).dequantize(), dequantize_fp4(unpack_nibbles(codes[4]), exponents[4]))
    x = torch.randn(tokens, 8, 32, device=DEVICE).bfloat16()
    x[:, 0::2] = 0
    x = find_launcher(quantize_activations.__wrapped__)(x.flatten(1), 128)
    # Uneven, so that tiles of every size occur.
    groups = group_by_expert((torch.rand(tokens, 5) * torch.arange(2, 7)).topk(2).indices.int().to(DEVICE), 5)
    twin = moe_matmul.__wrapped__
    assert_rows_close(find_launcher(twin)(x, weights, groups), twin(x, weights, groups))


@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("tokens", [1, *(pytest.param(size, marks=gpu) for size in (2, 7, 12, 100, 601))])
def test_fp8_products_use_each_blocks_scale(kernels, block, tokens):
    weights, x = fp8_matrix(256, 384, block), torch.randn(tokens, 2, 384, device=DEVICE).bfloat16()
    first = x[:, 0].contiguous()
    for operation, *arguments in (
        (fp8_linear, first, weights, False),
        (fp8_linear, first, weights, True),
        (fp8_linear, find_launcher(quantize_activations.__wrapped__)(first, block), weights, False),
        (grouped_linear, x, weights.split_rows(2)),
    ):
        assert_rows_close(find_launcher(operation.__wrapped__)(*arguments), operation.__wrapped__(*arguments))


def test_small_blocks_merge_only_if_no_row_suffers():
    usual, extreme = fp8_matrix(256, 256, 32), fp8_matrix(256, 256, 32)
    extreme.scales[5] *= 2.0**-12
    before, untouched, merged = usual.dequantize(), extreme.dequantize(), merge_fp8_blocks(usual)
    assert (
        merged.block_size == 128
        and merge_fp8_blocks(extreme) is extreme
        and torch.equal(extreme.dequantize(), untouched)
    )
    assert_rows_close(merged.dequantize(), before, (2**-16, 2**-18))
    assert (merged.dequantize() != before).float().mean() < 1e-3


def test_an_outlier_changes_only_values_far_below_it(kernels):
    x = torch.randn(4, 160, device=DEVICE).bfloat16()
    x[:, 5] = 3000
    wide, exact = find_launcher(quantize_activations.__wrapped__)(x, 32).float(), Fp8Activations.quantize(x, 32).float()
    assert torch.equal(wide[x.abs() > 3000 * 2**-14], exact[x.abs() > 3000 * 2**-14])
    assert 0 < (wide - exact).abs().max() <= 3000 * 2**-17


@gpu
def test_slower_experts_are_announced(tmp_path, caplog, monkeypatch):
    file = write_deepseek(tmp_path, **QUANTIZED, num_hidden_layers=1) / "model.safetensors"
    tensors = load_file(file)
    tensors["layers.0.ffn.experts.3.w2.scale"].view(torch.uint8)[7, 1] -= 20
    save_file(tensors, file)
    monkeypatch.setattr(logging.getLogger("rorqual"), "propagate", True)
    start_engine(tmp_path, enforce_eager=True, max_num_batched_tokens=8).close()
    assert "Slower experts: a row of layers.0.ffn.experts.0.w2" in caplog.text
