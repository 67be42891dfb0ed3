"""Measures the device's peak memory bandwidth and matmul throughput, which the roofline divides by."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from rorqual.device.target import query_target

_NUM_ATTEMPTS = 4  # Each rate is the best of this many measurements.
# Every buffer is larger than its device's caches. On a fast GPU, only a large one hides the gaps between launches.
_CPU_BUFFER_BYTES = 64 << 20
_SMALL_GPU_BUFFER_BYTES = 128 << 20
_LARGE_GPU_BUFFER_BYTES = 1 << 30


class PeakRates(NamedTuple):
    """The device's measured peak rates. The field names are keys of the result file."""

    bytes_per_s: float
    flops_per_s: float  # This is measured in the model's dtype.
    fp8_flops_per_s: float  # It equals `flops_per_s` on a device without FP8 tensor cores.


def measure_peak_rates(device: torch.device, dtype: torch.dtype) -> PeakRates:
    on_gpu = device.type == "cuda"
    measure_rate = partial(_measure_rate, on_gpu=on_gpu)

    num_values = _choose_buffer_bytes(device) // torch.float32.itemsize
    source, destination = torch.rand(2, num_values, device=device)
    copy_rate = measure_rate(2 * source.nbytes, partial(destination.copy_, source))  # A copy both reads and writes.
    read_rate = measure_rate(source.nbytes, source.sum)
    bytes_per_s = max(copy_rate, read_rate)

    # The reference implementations multiply in float32 whatever the model's dtype, so the faster of the two counts.
    size = 512
    if on_gpu:
        size = 8192 if num_values * torch.float32.itemsize == _LARGE_GPU_BUFFER_BYTES else 4096
    flops = 2 * size**3
    fp32_matrix = source[: size * size].view(size, size) - 0.5
    # A GPU's 16-bit rate is always the higher one.
    matrices = [fp32_matrix.to(dtype)] if on_gpu else [fp32_matrix, fp32_matrix.to(dtype)]
    flops_per_s = max(measure_rate(flops, partial(torch.mm, matrix, matrix.T)) for matrix in matrices)

    fp8_flops_per_s = flops_per_s
    if on_gpu and query_target(device).has_fp8:
        fp8_matrix = fp32_matrix.to(torch.float8_e4m3fn)
        scale = torch.ones((), device=device)
        fp8_matmul = partial(torch._scaled_mm, fp8_matrix, fp8_matrix.T, scale, scale, out_dtype=torch.bfloat16)
        fp8_flops_per_s = max(measure_rate(flops, fp8_matmul), flops_per_s)
    return PeakRates(bytes_per_s, flops_per_s, fp8_flops_per_s)


def _choose_buffer_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_BUFFER_BYTES
    free_bytes, _ = torch.cuda.mem_get_info(device)
    # There are two buffers, and the matrices need less than a third. The fourth is a margin.
    return _LARGE_GPU_BUFFER_BYTES if free_bytes >= 4 * _LARGE_GPU_BUFFER_BYTES else _SMALL_GPU_BUFFER_BYTES


def _measure_rate(amount: int, call: Callable[[], object], on_gpu: bool) -> float:
    """Returns `amount`, the bytes or FLOPs of one call, divided by the call's best time in seconds."""
    num_calls = 10 if on_gpu else 1
    best_s = math.inf
    for _ in range(_NUM_ATTEMPTS):
        start = time.perf_counter()
        for _ in range(num_calls):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        best_s = min(best_s, (time.perf_counter() - start) / num_calls)
    return amount / best_s
