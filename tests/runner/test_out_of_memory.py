"""Checks that a failed allocation names its purpose and gives advice, and that the memory plan respects ulimits."""

import errno
import mmap
import resource
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch

from rorqual.config import EngineConfig
from rorqual.device.host_memory import available_ulimit_bytes
from rorqual.device.pinned import allocate_pinned
from rorqual.engine.capacity import plan_capacity
from rorqual.errors import CheckpointError, ConfigError, OutOfMemoryError, describe_error, explain_oom
from rorqual.scheduler.messages import EngineSamplingParams, NewSequence
from tests.support.driving import DEVICE, start_engine

IMPOSSIBLE_BYTES = 1 << 60
GIB = 1 << 30
on_cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="CUDA's own mappings do not fit under a ulimit")


def allocate_too_much(*_, **__):
    torch.empty(IMPOSSIBLE_BYTES, dtype=torch.uint8)


def fail_with(error):
    """Returns a function that raises `error`."""

    def fail():
        raise error

    return fail


def fail_during_cleanup():
    """Runs out of memory, and then raises another error while cleaning up, as a failed graph capture does."""
    try:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    finally:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


@contextmanager
def ulimit(flag, headroom_bytes):
    """Sets `ulimit -d` or `ulimit -v` to `headroom_bytes` more than this process uses."""
    memory_info = psutil.Process().memory_info()
    kind = resource.RLIMIT_DATA if flag == "-d" else resource.RLIMIT_AS
    used_bytes = memory_info.data if flag == "-d" else memory_info.vms
    soft_limit, hard_limit = resource.getrlimit(kind)
    resource.setrlimit(kind, (used_bytes + headroom_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(kind, (soft_limit, hard_limit))


@pytest.mark.parametrize(
    ("allocate", "memory_kind"),
    [
        (allocate_too_much, "host"),
        (lambda: bytearray(IMPOSSIBLE_BYTES), "host"),
        (lambda: np.empty(IMPOSSIBLE_BYTES, np.uint8), "host"),
        (lambda: mmap.mmap(-1, IMPOSSIBLE_BYTES), "host"),
        (fail_with(RuntimeError("std::bad_alloc")), "host"),
        (fail_with(RuntimeError("can't start new thread")), "host"),
        (fail_with(torch.OutOfMemoryError("Tried to allocate 2.00 GiB")), "GPU"),
        (fail_with(RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later")), "GPU"),
        (fail_with(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")), "GPU"),
        (fail_with(RuntimeError("Triton Error [CUDA]: out of memory")), "GPU"),
        (fail_with(RuntimeError("NCCL error\nLast error:\nCuda failure 2 'out of memory'")), "GPU"),
        (fail_during_cleanup, "GPU"),
    ],
)
def test_the_failure_of_every_allocator_is_explained(allocate, memory_kind):
    """The innermost `explain_oom` gives the explanation."""
    with (
        pytest.raises(OutOfMemoryError) as caught,
        explain_oom("everything", "no"),
        explain_oom("a table", "lower rows"),
    ):
        allocate()
    assert str(caught.value).startswith(f"out of {memory_kind} memory")
    assert " while allocating a table: lower rows" in str(caught.value)
    assert "lower kv_cache_memory_bytes" in describe_error(caught.value.__cause__)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        OSError(errno.ENOSPC, "No space left on device"),
        ValueError("unknown value 'CUDA out of memory'"),
        CheckpointError("the tensor bad_alloc is missing"),
    ],
)
def test_other_failures_pass_through(error):
    with pytest.raises(type(error)) as caught, explain_oom("a table", "lower rows"):
        raise error
    assert caught.value is error


def test_an_import_that_runs_out_of_memory_blames_no_setting(tmp_path, monkeypatch):
    (tmp_path / "huge_library.py").write_text(f"bytearray({IMPOSSIBLE_BYTES})")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MemoryError) as caught:
        __import__("huge_library")
    assert "while importing libraries, which no setting shrinks" in describe_error(caught.value)


@on_cpu_only
def test_any_failed_import_under_a_ulimit_mentions_the_limit(tmp_path, monkeypatch):
    (tmp_path / "odd_library.py").write_text("raise SystemError('error return without exception set')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemError) as caught:
        __import__("odd_library")
    assert describe_error(caught.value) == "SystemError: error return without exception set"
    with ulimit("-d", GIB):
        assert "raise `ulimit -d`" in describe_error(caught.value)


@pytest.mark.parametrize(
    ("allocating_function", "message"),
    [
        ("rorqual.checkpoint.reader.CheckpointReader.read", r"the weights, which take \S+ \w+: .*dtype='bfloat16'"),
        ("rorqual.runner.model_runner.SequenceStates", "the sampler's tables: lower max_num_seqs"),
    ],
)
def test_running_out_of_memory_at_start_up_names_the_allocation(llama, monkeypatch, allocating_function, message):
    monkeypatch.setattr(allocating_function, allocate_too_much)
    with pytest.raises(OutOfMemoryError, match=message):
        start_engine(llama, device="cpu")


def test_a_planned_cache_that_the_operating_system_refuses_is_explained(llama, monkeypatch):
    monkeypatch.setattr("rorqual.runner.memory.available_host_bytes", lambda: IMPOSSIBLE_BYTES)
    with ulimit("-d", GIB), monkeypatch.context() as patch:
        patch.setattr("rorqual.runner.memory.available_ulimit_bytes", lambda _: IMPOSSIBLE_BYTES)
        with pytest.raises(OutOfMemoryError, match=r"KV cache of 2\.00 GiB: lower kv_cache_memory_bytes.*ulimit -d"):
            start_engine(llama, device="cpu", kv_cache_memory_bytes="2G")


def test_running_out_of_pinned_memory_names_the_expert_cache():
    with pytest.raises(OutOfMemoryError, match=r"pinned memory for experts: .*expert_cache_bytes"):
        allocate_pinned(IMPOSSIBLE_BYTES, torch.device("cpu"))


@on_cpu_only
@pytest.mark.parametrize("flag", ["-d", "-v"])
def test_the_default_cache_fits_under_a_ulimit_as_planned(llama, flag):
    options = {"kv_cache_memory_bytes": None, "max_num_seqs": 512, "max_num_batched_tokens": 512, "max_model_len": 1024}
    config = EngineConfig(model=str(llama), device="cpu", **options)
    assert plan_capacity(config, None).kv_cache_bytes > GIB
    with ulimit(flag, GIB):
        capacity = plan_capacity(config, None)
        pages = start_engine(llama, **options).runner.step.kv_cache.pages
        with pytest.raises(ConfigError, match=f"shrinks with kv_cache_memory_bytes.*`ulimit {flag}`"):
            start_engine(llama, kv_cache_memory_bytes="2G")
    assert capacity.missing is None
    assert pages.nbytes < GIB // 2
    assert abs(pages.nbytes - capacity.kv_cache_bytes) < 16 << 20


@on_cpu_only
@pytest.mark.parametrize(("flag", "expected_bytes"), [("-d", 8 * GIB), ("-v", 5 * GIB)])
def test_mapped_files_count_only_against_the_address_space_limit(flag, expected_bytes):
    with ulimit(flag, 8 * GIB):
        available_ulimit_bytes(0)  # This may start threads, which take some of the headroom.
    with ulimit(flag, 8 * GIB):
        assert abs(available_ulimit_bytes(3 * GIB) - expected_bytes) < 16 << 20


@pytest.mark.parametrize(
    ("allocating_function", "message"),
    [
        ("rorqual.runner.step.Step.forward", "a step's activations: lower max_num_batched_tokens"),
        ("rorqual.runner.logprobs.compute_logprobs", "logprobs: .*max_logprobs"),
    ],
)
def test_running_out_of_memory_in_a_step_names_the_allocation(llama, monkeypatch, allocating_function, message):
    core = start_engine(llama, device="cpu")
    monkeypatch.setattr(allocating_function, allocate_too_much)
    core.add_sequence(NewSequence(0, [1, 2, 3], EngineSamplingParams(max_tokens=1, logprobs=1)))
    with pytest.raises(OutOfMemoryError, match=message):
        core.step()
