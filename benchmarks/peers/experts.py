"""The routed FP4 experts: sorting, both products, SwiGLU and the weighted sum. Routing is uniform, and not timed."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu

from rorqual.ops.common.formats import dequantize_fp4, unpack_nibbles
from rorqual.ops.linear import LinearWeight, quantize_activations, repack_fp4_weight, stack_weights
from rorqual.ops.moe import group_by_expert, moe_combine, moe_matmul, swiglu

from .inputs import PROMPT, SETS, checked_rows, worst_row
from .timing import BYTES_PER_S, FP8_FLOPS, Case, Entrant

MODELS = {"V4": (256, 4096, 2048), "V4.1": (384, 5120, 2304)}  # experts, hidden size, inner size
CHOICES = 6
FP8_LIMIT, BF16_LIMIT = 0.07, 0.01  # the reference does not round its activations
HUMMING_INPUTS = {
    "Humming, FP8 per 128": {"dtype": "float8e4m3", "group_size": 128},
    "Humming, FP8 per token": {"dtype": "float8e4m3"},
    "Humming, bfloat16": {},
}

Stored = tuple[Tensor, Tensor]  # a checkpoint's codes and exponents, stacked


def random_stack(experts: int, rows: int, columns: int) -> Stored:
    codes = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8)
    return codes, torch.randint(118, 121, (experts, rows, columns // 32), dtype=torch.uint8)


def ours(up: LinearWeight, down: LinearWeight, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """The input stands in for the shared expert's output, so it is read and added."""
    groups = group_by_expert(experts, len(up.values))
    hidden = swiglu(moe_matmul(quantize_activations(x, 128), up, groups), 0.0, weights, fp8_group_size=128)
    return moe_combine(moe_matmul(hidden, down, groups), x, experts)


@triton.jit
def _mix(outputs: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.constexpr, choices: tl.constexpr) -> None:
    token, channel = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for choice in tl.static_range(choices):
        total += tl.load(outputs + (token * choices + choice) * width + channel) * tl.load(
            weights + token * choices + choice
        )
    tl.store(out + token * width + channel, total)


class Humming:
    """In its indexed mode, with vLLM's sort, as vLLM drives it."""

    def __init__(self, peers: SimpleNamespace, up: Stored, down: Stored, inputs: dict[str, object]) -> None:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        self.align, self.count, self.layers = peers.vllm_moe.moe_align_block_size, len(up[0]), []
        for codes, exponents in up, down:
            shape, formats = (codes.shape[1], 2 * codes.shape[2]), ({"quant_method": "mxfp4"}, dict(inputs))
            layer = HummingLayer(*shape, *formats, num_experts=self.count, torch_dtype=torch.bfloat16)
            layer.load_from_tensors({"weight": codes, "weight_scale": exponents})
            layer.transform()
            with torch.device("cpu"):
                self.layers.append((layer, get_heuristics_config(layer.humming_config, gemm_type="indexed")))

    def __call__(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        orders: dict[int, list[Tensor]] = {}
        gate_up = self._product(0, x, experts, orders, CHOICES)
        activation = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}
        outputs, out = self._product(1, gate_up, experts, orders, 1, **activation), torch.empty_like(x)
        _mix[len(x), x.shape[1] // 1024](outputs, weights, out, x.shape[1], CHOICES)
        return out

    def _product(self, index: int, x: Tensor, experts: Tensor, orders: dict, fan: int, **activation: str) -> Tensor:
        from humming.forward import may_process_input

        (layer, table), size = self.layers[index], experts.numel()
        tuning = next(config for low, high, config in table if low < size <= high)
        if (block := tuning["block_shape"][0]) not in orders:
            padded = min(size + self.count * (block - 1), size * block)
            orders[block] = [experts.new_empty(length) for length in (padded, -(-padded // block), 1)]
            self.align(experts, self.count, block, *orders[block], None)
        values, by_group, by_token = may_process_input(layer.humming_config, x, **activation)
        options = {
            "top_k": fan,
            "valid_shape_m": size,
            "compute_config": {"gemm_type": "indexed"},
            "tuning_config": tuning,
        }
        scales = by_token if by_group is None else by_group
        return layer(values, x.new_empty(size, layer.shape_n), scales, None, *orders[block], **options)


def checker(up: Stored, down: Stored, x: Tensor, experts: Tensor, weights: Tensor) -> Callable[[Tensor], float]:
    def times(stored: Stored, expert: int, vector: Tensor) -> Tensor:
        return dequantize_fp4(unpack_nibbles(stored[0][expert]), stored[1][expert]) @ vector

    rows = checked_rows(len(x))[::4]
    expected = torch.zeros(len(rows), x.shape[1])
    for total, row in zip(expected, rows, strict=True):
        for expert, weight in zip(experts[row].tolist(), weights[row], strict=True):
            gate, linear = times(up, expert, x[row].float()).chunk(2)
            total += weight * times(down, expert, silu(gate) * linear)
    return lambda out: worst_row(out[rows], expected)


def layers(peers: SimpleNamespace, model: str) -> Iterator[Case]:
    """A prefill's one peer is Humming with FP8 per 128, which rounds as the model does."""
    count, hidden, inner = MODELS[model]
    stored = random_stack(count, 2 * inner, hidden), random_stack(count, hidden, inner)
    run = partial(ours, *(stack_weights(map(repack_fp4_weight, *parts), count) for parts in stored))
    others = {name: Humming(peers, *stored, inputs) for name, inputs in HUMMING_INPUTS.items()}
    for tokens in 1, 32, PROMPT:
        sets = [
            (
                torch.randn(tokens, hidden).bfloat16(),
                torch.rand(tokens, count).topk(CHOICES).indices.int(),
                torch.rand(tokens, CHOICES),
            )
            for _ in range(1 if tokens == PROMPT else SETS)
        ]
        error, touched = checker(*stored, *sets[0]), mean(len(experts.unique()) for _, experts, _ in sets)
        floor = 3 * hidden * inner * max(2 * CHOICES * tokens / FP8_FLOPS, touched * 17 / 32 / BYTES_PER_S)
        entrants = {
            name: Entrant(
                [partial(other, *inputs) for inputs in sets], error, FP8_LIMIT if "FP8" in name else BF16_LIMIT
            )
            for name, other in list(others.items())[: 1 if tokens == PROMPT else None]
        }
        calls, added = [partial(run, *inputs) for inputs in sets], sets[0][0].float()
        own = Entrant(calls, lambda out, error=error, added=added: error(out - added), FP8_LIMIT)
        yield Case(
            f"experts {'prefill' if tokens == PROMPT else 'decode'}",
            f"{model}, {tokens} tokens",
            floor,
            [entrants],
            own,
        )
