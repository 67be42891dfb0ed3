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


INTEGERS = [0, 1, 2, 8, 16, 17, 256, -1, -16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 16, 2**63 - 16, 2**63]


def list_arguments():
    """Returns arguments that differ in each way that Triton specializes on, and in ways that it might."""
    floats = torch.empty(64, 64)
    tensors = [floats.flatten()[offset:] for offset in (0, 1, 2, 4, 8)] + [floats.half(), floats.int(), floats[:0]]
    constants = [tl.constexpr(value) for value in (16, 17, "16", None, tl.float16, tl.float32)]
    descriptors = [
        TensorDescriptor(base, shape, [64, 1], [num_rows, 32], gl.NVMMASharedLayout(swizzle_bytes, 32, rank=2), padding)
        for base, padding in [(floats, "zero"), (floats, "nan"), (floats.int(), "zero")]
        for shape in ([64, 64], [1, 33])
        for num_rows in (8, 16)
        for swizzle_bytes in (64, 128)
    ]
    other_types = [triton.reinterpret(tensor, tl.int32) for tensor in tensors[:2]]
    fields = [None, True, False, 0.5, 1.0, *INTEGERS, *tensors, *constants, *other_types]
    tuples = [make(tensors[0], field) for field in fields for make in (Operand, lambda *both: (both[0], both[1:]))]
    return [*fields, *descriptors, *tuples, (tensors[0], 16), ()]


def launch_both_ways(kernel, grid, *args, pdl=True, **kwargs):
    launch(kernel, grid, *args, pdl=pdl, **kwargs)
    triton.JITFunction.run(kernel, *args, grid=grid, warmup=False, launch_pdl=pdl, enable_fp_fusion=True, **kwargs)


@pytest.mark.parametrize("position", ["x", "num_tokens"])
def test_every_kind_of_argument_selects_tritons_variant(kernel, launches, position):
    for argument in list_arguments() * 3:
        launch_both_ways(kernel, (1,), **({"x": None, "size": 2, "num_tokens": 2} | {position: argument}))
        assert launches[-2].variant is launches[-1].variant, argument


def test_every_form_of_call_matches_tritons_launch(kernel, driver, launches):
    rng = random.Random(0)
    arguments = [None, 17, Operand(torch.empty(4), tl.constexpr(3))]
    for _ in range(500):
        items = [(name, rng.choice(arguments)) for name in ("x", "size", "num_tokens")]
        items += rng.choice([[], [("BLOCK", 32)], [("BLOCK", 64)]])
        num_positional = rng.randint(2, len(items))
        keyword_items = items[num_positional:] + rng.choice([[], [("num_warps", 2)], [("num_warps", 8)]])
        rng.shuffle(keyword_items)
        args = [value for _, value in items[:num_positional]]
        driver.get_current_stream = lambda device: len(launches) // 2

        grid = (2, 3, 4)[: rng.randint(1, 3)]
        pdl = rng.choice([False, True])

        for _ in range(3):
            kernel.run.reset_mock()
            launch_both_ways(kernel, grid, *args, pdl=pdl, **dict(keyword_items))
            assert launches[-2] == launches[-1]
        assert not kernel.run.called


def test_triton_reports_a_missing_argument(kernel):
    for _ in range(2):
        with pytest.raises(TypeError, match="num_tokens"):
            launch(kernel, (1,), None, 2)


def launch_until_direct(kernel):
    for _ in range(3):
        kernel.run.reset_mock()
        launch(kernel, (1,), None, 2, 2)
    assert not kernel.run.called


def test_each_device_has_its_own_variants(kernel, driver, launches):
    launch_until_direct(kernel)
    driver.get_current_device = lambda: 1
    launch_until_direct(kernel)
    assert launches[0].variant is not launches[-1].variant


def test_a_changed_global_is_still_an_error(kernel, monkeypatch):
    launch_until_direct(kernel)
    monkeypatch.setitem(globals(), "LIMIT", tl.constexpr(8))
    with pytest.raises(RuntimeError, match="LIMIT has changed"):
        launch(kernel, (1,), None, 2, 2)


def test_a_profiler_sees_every_launch(kernel, monkeypatch):
    launch_until_direct(kernel)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [Mock()])
    launch(kernel, (1,), None, 2, 2)
    assert kernel.run.called


def test_a_descriptor_is_checked_before_its_variant_compiles(kernel):
    descriptor = TensorDescriptor.from_tensor(torch.empty(64, 64), [24, 32], gl.NVMMASharedLayout(128, 32, rank=2))
    with pytest.raises(ValueError, match="power of 2"):
        launch(kernel, (1,), descriptor, 2, 2)
