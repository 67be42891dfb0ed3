"""Compiling kernels in the background, without running them.

Triton is imported inside each test, after the `kernels` fixture has skipped the test on a machine without it.
"""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from unittest.mock import Mock, patch

import pytest
import torch

from rorqual.ops.common import dispatch
from tests.support.checkpoints import speculative_options
from tests.support.driving import start_engine


def test_a_finished_compilation_may_have_no_future(kernels):
    """Triton 3.9 can return such an object for a later launch of the same kernel."""
    from rorqual.ops.common.launch import compile_only, launch

    finished = Mock(future=None)
    kernel = Mock(run=Mock(return_value=finished))
    with patch("triton.runtime.driver", Mock()), compile_only() as compiled_kernels:
        launch(kernel, (1,), pdl=False)
    assert compiled_kernels == [finished.result()]


def test_threads_can_parse_kernels_at_once(kernels):
    """A garbage collector's callback switches threads in the middle of a parse, as any finalizer can."""
    import triton

    import_module("rorqual.ops.common.launch")  # Importing it serializes the parsing.
    function = triton.runtime.jit.JITCallable(test_threads_can_parse_kernels_at_once)

    def parse_at_depth(depth):
        """CPython's fault appears only if the threads parse at different depths of recursion."""
        if depth:
            return parse_at_depth(depth - 1)
        return function.parse().body[0].name

    threshold = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(1e-4))
    gc.set_threshold(50, 1 << 20)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(parse_at_depth, range(40))) == {function.__name__}
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.pop()


@pytest.mark.parametrize("name", ["llama-ngram", "v4-mtp", "v4-dspark", "v41-dspark"])
def test_warm_up_survives_kernels_that_write_nothing(kernels, monkeypatch, drafted, name):
    """While kernels only compile, torch's own operations receive their uninitialized outputs."""
    from rorqual.ops.common.launch import compile_only

    folder, method = drafted[name]
    max_num_seqs = 8
    runner = start_engine(
        folder, enforce_eager=True, max_num_seqs=max_num_seqs, **speculative_options(method, 2)
    ).runner
    monkeypatch.setattr(dispatch, "select_implementation", lambda reference, _: dispatch.find_launcher(reference))

    torch.use_deterministic_algorithms(True, warn_only=True)  # This fills uninitialized integers with their maximum.
    try:
        with torch.inference_mode(), compile_only():
            runner.warm_up()
    finally:
        torch.use_deterministic_algorithms(False)

    # No sequence has been started, and neither has the extra one for padding.
    assert runner.step.seq_states.sampler.lengths.tolist() == [-1] * (max_num_seqs + 1)
