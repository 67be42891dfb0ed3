"""V4-Flash's two largest FP8 products, from activations that are already quantised."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch

from rorqual.ops.linear import LinearWeight, linear, quantize_activations

from .inputs import PROMPT, SETS, checked_rows, worst_row
from .timing import BYTES_PER_S, FP8_FLOPS, Case, Entrant

LIMIT = 0.01


def random_matrix(rows: int, columns: int, block: int = 128) -> LinearWeight:
    scales = torch.randint(-7, -4, (rows // block, columns // block)).float().exp2()
    return LinearWeight(torch.randn(rows, columns).to(torch.float8_e4m3fn), scales)


def products(peers: SimpleNamespace) -> Iterator[Case]:
    for rows, columns in (32768, 1024), (4096, 8192):
        for tokens in 1, 32, PROMPT:
            weights = [random_matrix(rows, columns) for _ in range(1 if tokens == PROMPT else SETS)]
            x, out = (
                quantize_activations(torch.randn(tokens, columns).bfloat16(), 128),
                torch.empty(tokens, rows, dtype=torch.bfloat16),
            )
            checked = checked_rows(tokens)
            expected = weights[0].matmul(x.float()[checked])

            def error(result: torch.Tensor | None, out=out, checked=checked, expected=expected) -> float:
                return worst_row((out if result is None else result)[checked], expected)

            inputs = x.values, peers.deep_gemm.get_mn_major_tma_aligned_tensor(x.scales.T.contiguous())
            peer = Entrant(
                [partial(peers.deep_gemm.fp8_gemm_nt, inputs, weight[:2], out) for weight in weights], error, LIMIT
            )
            ours = Entrant([partial(linear, x, weight) for weight in weights], error, LIMIT)
            floor = rows * columns * max(2 * tokens / FP8_FLOPS, 1 / BYTES_PER_S)
            yield Case("FP8 matrices", f"{rows} x {columns}, {tokens} tokens", floor, [{"DeepGEMM": peer}], ours)
