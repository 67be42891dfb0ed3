"""Cases for V4-Flash's two largest FP8 matmuls. The activations are already quantized."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.peers.cases import Case, Implementation, Work
from benchmarks.peers.inputs import NUM_INPUT_SETS, PREFILL_TOKENS, compute_max_row_error, select_checked_rows
from benchmarks.peers.libraries import Peers
from rorqual.ops.linear import LinearWeight, linear, quantize_activations

WEIGHT_SHAPES = ((32768, 1024), (4096, 8192))
SCALE_BLOCK_SIZE = 128
MAX_ERROR = 0.01


def cases(peers: Peers) -> Iterator[Case]:
    for out_features, in_features in WEIGHT_SHAPES:
        for num_tokens in (1, 32, PREFILL_TOKENS):
            yield _build_case(peers, out_features, in_features, num_tokens)


def _build_case(peers: Peers, out_features: int, in_features: int, num_tokens: int) -> Case:
    num_weights = 1 if num_tokens == PREFILL_TOKENS else NUM_INPUT_SETS
    weights = [_build_random_weight(out_features, in_features) for _ in range(num_weights)]
    x = quantize_activations(torch.randn(num_tokens, in_features).bfloat16(), SCALE_BLOCK_SIZE)
    checked_rows = select_checked_rows(num_tokens)
    expected = weights[0].matmul(x.float()[checked_rows])

    def compute_error(output: Tensor) -> float:
        return compute_max_row_error(output[checked_rows], expected)

    peer_x = (x.values, peers.deep_gemm.get_mn_major_tma_aligned_tensor(x.scales.T.contiguous()))
    peer_output = torch.empty(num_tokens, out_features, dtype=torch.bfloat16)

    def run_deep_gemm(weight: LinearWeight) -> Tensor:
        peers.deep_gemm.fp8_gemm_nt(peer_x, (weight.values, weight.scales), peer_output)
        return peer_output

    peer = Implementation([partial(run_deep_gemm, weight) for weight in weights], compute_error, MAX_ERROR)
    ours = Implementation([partial(linear, x, weight) for weight in weights], compute_error, MAX_ERROR)
    num_values = out_features * in_features
    return Case(
        operation="FP8 matmul",
        shape=f"{out_features} x {in_features}, {num_tokens} tokens",
        work=Work(moved_bytes=num_values, fp8_flops=2 * num_tokens * num_values),
        peer_stages=[{"DeepGEMM": peer}],
        ours=ours,
    )


def _build_random_weight(out_features: int, in_features: int) -> LinearWeight:
    scales_shape = (out_features // SCALE_BLOCK_SIZE, in_features // SCALE_BLOCK_SIZE)
    scales = torch.randint(-7, -4, scales_shape).float().exp2()
    values = torch.randn(out_features, in_features).to(torch.float8_e4m3fn)
    return LinearWeight(values, scales)
