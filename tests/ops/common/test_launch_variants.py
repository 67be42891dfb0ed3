"""A direct launch runs the variant that Triton would have chosen, with the same arguments.

Nothing is compiled or run here. A stand-in for the compiler makes variants that record their launches.
"""

import random
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock, patch

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402

from rorqual.device.target import Target, use_target  # noqa: E402
from rorqual.ops.common.descriptors import TensorDescriptor  # noqa: E402
from rorqual.ops.common.launch import launch  # noqa: E402
from tests.support.offline import OfflineDriver  # noqa: E402

LIMIT = tl.constexpr(7)


class Operand(NamedTuple):
    values_ptr: object
    width: object


class Launch(NamedTuple):
    variant: object
    grid: tuple
    stream: int
    args: tuple


def kernel_source(x, size, num_tokens, BLOCK: tl.constexpr = 16):
    return LIMIT


@pytest.fixture
def driver():
    driver = OfflineDriver(90)
    with patch.object(triton.runtime.driver, "_active", driver), use_target(Target((9, 0))):
        yield driver


@pytest.fixture
def launches():
    return []


@pytest.fixture
def kernel(driver, launches):
    """A kernel whose variants append to `launches`. Its `run` counts the launches that go through Triton."""

    def compile_variant(source, **_):
        def run(grid_x, grid_y, grid_z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *args):
            launches.append(Launch(variant=function, grid=(grid_x, grid_y, grid_z), stream=stream, args=args))

        source.hash()  # This finds the globals that the kernel uses.
        return SimpleNamespace(run=run, function=object(), packed_metadata=(), launch_metadata=Mock())

    kernel = triton.JITFunction(kernel_source, do_not_specialize=["num_tokens"])
    kernel.run = Mock(wraps=kernel.run)
    with patch("triton.compiler.compile", compile_variant):
        yield kernel


def list_operands():
    """Returns arguments that differ in each way that Triton specializes on."""
    floats = torch.empty(64, 64)
    tensors = [floats, floats.flatten()[1:], floats.half()]
    tuples = [
        Operand(tensor, width) for tensor in tensors[:2] for width in (16, 17, tl.constexpr(16), tl.constexpr(17))
    ]
    descriptors = [
        TensorDescriptor.from_tensor(floats, [num_rows, 32], gl.NVMMASharedLayout(swizzle_bytes, 32, rank=2))
        for num_rows in (8, 16)
        for swizzle_bytes in (64, 128)
    ]
    return [None, *tensors, *tuples, *descriptors]


def test_every_launch_matches_tritons_own(kernel, driver, launches):
    rng = random.Random(0)
    operands = list_operands()
    num_launches = 2000
    for _ in range(num_launches):
        args = (rng.choice(operands), rng.choice([1, 16, 17, 1 << 31, 0.5]))
        kwargs = {"num_tokens": rng.choice([1, 16, 17]), **rng.choice([{}, {"BLOCK": 32}, {"num_warps": 8}])}
        grid = (2, 3, 4)[: rng.randint(1, 3)]
        pdl = rng.choice([False, True])
        driver.get_current_stream = Mock(return_value=rng.randrange(3))

        launch(kernel, grid, *args, pdl=pdl, **kwargs)
        triton.JITFunction.run(kernel, *args, grid=grid, warmup=False, launch_pdl=pdl, enable_fp_fusion=True, **kwargs)
        assert launches[-2] == launches[-1]

    # Only each variant's first launch went through Triton.
    assert kernel.run.call_count == len({entry.variant for entry in launches}) < num_launches / 2


def test_each_device_has_its_own_variants(kernel, driver, launches):
    for device in (0, 1, 0):
        driver.get_current_device = Mock(return_value=device)
        launch(kernel, (1,), None, 2, 2)
    assert launches[0].variant is launches[2].variant
    assert launches[0].variant is not launches[1].variant


def test_a_changed_global_is_still_an_error(kernel, monkeypatch):
    launch(kernel, (1,), None, 2, 2)
    monkeypatch.setitem(globals(), "LIMIT", tl.constexpr(8))
    with pytest.raises(RuntimeError, match="LIMIT has changed"):
        launch(kernel, (1,), None, 2, 2)


def test_a_profiler_sees_every_launch(kernel, monkeypatch):
    launch(kernel, (1,), None, 2, 2)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [Mock()])
    launch(kernel, (1,), None, 2, 2)
    assert kernel.run.call_count == 2


def test_a_descriptor_is_checked_before_its_variant_compiles(kernel):
    descriptor = TensorDescriptor.from_tensor(torch.empty(64, 64), [24, 32], gl.NVMMASharedLayout(128, 32, rank=2))
    with pytest.raises(ValueError, match="power of 2"):
        launch(kernel, (1,), descriptor, 2, 2)
