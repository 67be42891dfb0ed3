"""Checks the kernels that bring Engram's rows to the device, and that a token's bits do not depend on its batch."""

import time

import pytest
import torch

from rorqual.device.host_signal import HOST_WAIT_TIMEOUT_S
from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.engram import engram_gate, unpack_embeddings, wait_for_host
from tests.support.driving import DEVICE

pytestmark = pytest.mark.usefixtures("kernels")


def launch(operation, *args):
    return find_launcher(operation.__wrapped__)(*args)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [96, 6144])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_unpacking_is_exact(is_quantized, width, out_dtype):
    """The values and exponents are columns of one buffer, which on a GPU is in pinned memory."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(3, width, generator=generator).to(torch.float8_e4m3fn if is_quantized else torch.bfloat16)
    exponents = torch.randint(100, 140, (3, width // 32), dtype=torch.uint8, generator=generator)
    expected = unpack_embeddings(torch.empty(3, width, dtype=out_dtype), values, exponents if is_quantized else None)

    value_bytes = values.view(torch.uint8)
    rows = torch.zeros(3, 3 * width, dtype=torch.uint8, pin_memory=DEVICE == "cuda")
    row_values = rows[:, : value_bytes.shape[1]].copy_(value_bytes).view(values.dtype)
    row_exponents = rows[:, -exponents.shape[1] :].copy_(exponents) if is_quantized else None
    out = launch(unpack_embeddings, torch.empty_like(expected, device=DEVICE), row_values, row_exponents)
    assert torch.equal(out.cpu(), expected)


@pytest.mark.parametrize(("num_tokens", "hidden_size"), [(5, 96), pytest.param(3000, 5120, marks=pytest.mark.gpu)])
def test_the_gate_gives_a_token_the_same_bits_in_any_batch(num_tokens, hidden_size):
    generator = torch.Generator(DEVICE).manual_seed(0)
    residual = torch.randn(num_tokens, 4, hidden_size, generator=generator, device=DEVICE).bfloat16()
    keys_and_value = torch.randn(num_tokens, 5, hidden_size, generator=generator, device=DEVICE).bfloat16()
    weight = torch.randn(4, hidden_size, generator=generator, device=DEVICE)

    expected = launch(engram_gate, residual, keys_and_value, weight, 1e-6)
    for tokens in (slice(0, 1), slice(1, 3), slice(-1, None)):
        out = launch(engram_gate, residual[tokens].clone(), keys_and_value[tokens].clone(), weight, 1e-6)
        assert torch.equal(out, expected[tokens])


@pytest.fixture
def signal():
    """Awaits step 2, for which the host has published only part 0. The kernel has been compiled and loaded."""
    awaited = torch.tensor([2], device=DEVICE)
    published = torch.tensor([2, 1]).pin_memory()
    wait_for_host(awaited, published, 0)
    torch.cuda.synchronize()
    return awaited, published


@pytest.mark.gpu
def test_a_stream_sees_what_the_host_writes_before_it_publishes(signal):
    awaited, published = signal
    rows = torch.zeros(1, 64).pin_memory()
    out = unpack_embeddings(torch.empty(1, 64, device=DEVICE), rows, None)
    torch.cuda.synchronize()

    wait_for_host(awaited, published, 1)
    unpack_embeddings(out, rows, None)
    time.sleep(0.05)
    assert not torch.cuda.current_stream().query()
    rows += 1
    published[1] = 2
    assert (out == 1).all()


@pytest.mark.gpu
def test_the_wait_ends_if_the_host_never_publishes(signal):
    start_s = time.monotonic()
    wait_for_host(*signal, 1)
    torch.cuda.synchronize()
    assert time.monotonic() - start_s > 0.9 * HOST_WAIT_TIMEOUT_S
