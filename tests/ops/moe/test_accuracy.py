"""Tests what one activation scale for each row costs the FP4 experts, with real weights and large outliers.

DeepSeek quantizes in groups of 128 channels and adds the groups' products in float32. With one scale, small values
beside an outlier round more coarsely, and Hopper's tensor cores add a whole row with about 14 bits.
"""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import silu

from rorqual.ops.common.formats import FP4_GROUP_SIZE, Fp8Activations
from rorqual.ops.linear import repack_fp4_weight, stack_weights
from rorqual.ops.moe import swiglu
from tests.support.driving import DEVICE
from tests.support.random_experts import SWIGLU_LIMIT, Experts, run_experts

pytestmark = [pytest.mark.external, pytest.mark.gpu]

HIDDEN_SIZE = 4096
INTERMEDIATE_SIZE = 2048
NUM_TOKENS = 64
NUM_OUTLIER_CHANNELS = 4
MAX_ERROR_RATIO = 1.1


def build_expert(slices):
    """Builds an expert from the few real rows and the one whole matrix of real scales that the slices hold."""
    real_groups = slices["fp4.weight"].view(torch.uint8).view(-1, FP4_GROUP_SIZE // 2)
    real_exponents = slices["fp4.scale"].view(torch.uint8).flatten()
    w1_exponents = slices["fp4_scales.w1"].view(torch.uint8)

    w13_groups = torch.randint(len(real_groups), (2 * INTERMEDIATE_SIZE, HIDDEN_SIZE // FP4_GROUP_SIZE))
    w13 = repack_fp4_weight(real_groups[w13_groups].flatten(1), torch.cat((w1_exponents, w1_exponents.flip(0))))
    w2_groups = torch.randint(len(real_groups), (HIDDEN_SIZE, INTERMEDIATE_SIZE // FP4_GROUP_SIZE))
    w2 = repack_fp4_weight(real_groups[w2_groups].flatten(1), real_exponents[w2_groups])
    return Experts(stack_weights([w13], 1), stack_weights([w2], 1))


def measure_errors(slices, typical_value, outlier_ratio):
    """Returns the expert's relative errors against float64: that of the kernels, and that of groups of 128."""
    torch.manual_seed(0)
    experts = build_expert(slices)
    w13, w2 = (stack.select(0).dequantize().double() for stack in experts)
    x = torch.randn(NUM_TOKENS, HIDDEN_SIZE) * typical_value
    x[:, torch.randperm(HIDDEN_SIZE)[:NUM_OUTLIER_CHANNELS]] *= outlier_ratio
    x = x.to(DEVICE, torch.bfloat16)
    topk_weights = torch.full((NUM_TOKENS, 1), 0.25, device=DEVICE)

    gate, up = (x.double() @ w13.T).chunk(2, 1)
    hidden = silu(gate.clamp_max(SWIGLU_LIMIT)) * up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) * topk_weights
    exact = hidden @ w2.T

    gate_up = (Fp8Activations.quantize(x, 128).float().double() @ w13.T).bfloat16()
    grouped_hidden = swiglu.__wrapped__(gate_up, SWIGLU_LIMIT, topk_weights, fp8_group_size=128)
    grouped = (grouped_hidden.float().double() @ w2.T).bfloat16()

    topk_indices = torch.zeros(NUM_TOKENS, 1, dtype=torch.int32, device=DEVICE)
    actual = run_experts(experts, x, topk_indices, topk_weights)[:, 0]
    return [float(((output - exact).norm(dim=1) / exact.norm(dim=1)).mean()) for output in (actual, grouped)]


# With the larger typical value, the outliers drive SwiGLU into its limit.
@pytest.mark.parametrize("typical_value", [0.01, 1])
@pytest.mark.parametrize("outlier_ratio", [1, 100, 3000, 100_000])
def test_one_scale_for_each_row_adds_little_to_an_experts_error(external_data, typical_value, outlier_ratio):
    slices = load_file(external_data / "deepseek-v4" / "real-slices" / "slices.safetensors", device=DEVICE)
    error, grouped_error = measure_errors(slices, typical_value, outlier_ratio)
    assert error <= MAX_ERROR_RATIO * grouped_error
