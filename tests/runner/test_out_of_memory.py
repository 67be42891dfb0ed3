"""A failed allocation says what it was for and which setting shrinks it, and the memory plan respects ulimits."""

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

TOO_MUCH = 1 << 60
GIB = 1 << 30
on_cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="CUDA's own mappings do not fit under a ulimit")


def exhaust(*_, **__):
    torch.empty(TOO_MUCH, dtype=torch.uint8)


def raising(error):
    def fail():
        raise error

    return fail


def fail_in_clean_up():
    try:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    finally:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


@contextmanager
def ulimit(flag, room):
    """Leaves this process `room` bytes more than it has."""
    kind, field = {"-d": (resource.RLIMIT_DATA, "data"), "-v": (resource.RLIMIT_AS, "vms")}[flag]
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + room, hard))
    try:
        yield
    finally:
        resource.setrlimit(kind, (soft, hard))


@pytest.mark.parametrize(
    ("fail", "memory"),
    [
        (exhaust, "host"),
        (lambda: bytearray(TOO_MUCH), "host"),
        (lambda: np.empty(TOO_MUCH, np.uint8), "host"),
        (lambda: mmap.mmap(-1, TOO_MUCH), "host"),
        (raising(RuntimeError("std::bad_alloc")), "host"),
        (raising(RuntimeError("can't start new thread")), "host"),
        (raising(torch.OutOfMemoryError("Tried to allocate 2.00 GiB")), "GPU"),
        (raising(RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later")), "GPU"),
        (raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")), "GPU"),
        (raising(RuntimeError("Triton Error [CUDA]: out of memory")), "GPU"),
        (raising(RuntimeError("NCCL error\nLast error:\nCuda failure 2 'out of memory'")), "GPU"),
        (fail_in_clean_up, "GPU"),
    ],
)
def test_every_allocators_failure_is_put_into_words(fail, memory):
    with (
        pytest.raises(OutOfMemoryError) as caught,
        explain_oom("everything", "no"),
        explain_oom("a table", "lower rows"),
    ):
        fail()
    assert str(caught.value).startswith(f"out of {memory} memory")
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


def test_an_import_that_fails_blames_no_setting(tmp_path, monkeypatch):
    (tmp_path / "huge_library.py").write_text(f"bytearray({TOO_MUCH})")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MemoryError) as caught:
        __import__("huge_library")
    assert "while importing libraries, which no setting shrinks" in describe_error(caught.value)


@on_cpu_only
def test_any_failed_import_under_a_ulimit_mentions_it(tmp_path, monkeypatch):
    (tmp_path / "odd_library.py").write_text("raise SystemError('error return without exception set')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemError) as caught:
        __import__("odd_library")
    assert describe_error(caught.value) == "SystemError: error return without exception set"
    with ulimit("-d", GIB):
        assert "raise `ulimit -d`" in describe_error(caught.value)


@pytest.mark.parametrize(
    ("allocator", "message"),
    [
        ("rorqual.checkpoint.reader.CheckpointReader.read", r"the weights, which take \S+ \w+: .*dtype='bfloat16'"),
        ("rorqual.runner.model_runner.SequenceStates", "the sampler's tables: lower max_num_seqs"),
    ],
)
def test_start_up_names_the_part(llama, monkeypatch, allocator, message):
    monkeypatch.setattr(allocator, exhaust)
    with pytest.raises(OutOfMemoryError, match=message):
        start_engine(llama, device="cpu")


def test_a_cache_that_the_kernel_refuses_after_all(llama, monkeypatch):
    monkeypatch.setattr("rorqual.runner.memory.available_host_bytes", lambda: TOO_MUCH)
    with ulimit("-d", GIB), monkeypatch.context() as patch:
        patch.setattr("rorqual.runner.memory.available_ulimit_bytes", lambda _: TOO_MUCH)
        with pytest.raises(OutOfMemoryError, match=r"KV cache of 2\.00 GiB: lower kv_cache_memory_bytes.*ulimit -d"):
            start_engine(llama, device="cpu", kv_cache_memory_bytes="2G")


def test_pinned_experts():
    with pytest.raises(OutOfMemoryError, match=r"pinned memory for experts: .*expert_cache_bytes"):
        allocate_pinned(TOO_MUCH, torch.device("cpu"))


@on_cpu_only
@pytest.mark.parametrize("flag", ["-d", "-v"])
def test_the_default_cache_fits_under_a_ulimit_as_planned(llama, flag):
    options = {"kv_cache_memory_bytes": None, "max_num_seqs": 512, "max_num_batched_tokens": 512, "max_model_len": 1024}
    config = EngineConfig(model=str(llama), device="cpu", **options)
    assert plan_capacity(config, None).kv_cache_bytes > GIB
    with ulimit(flag, GIB):
        planned = plan_capacity(config, None)
        pages = start_engine(llama, **options).runner.step.kv_cache.pages
        with pytest.raises(ConfigError, match=f"shrinks with kv_cache_memory_bytes.*`ulimit {flag}`"):
            start_engine(llama, kv_cache_memory_bytes="2G")
    assert planned.missing is None
    assert pages.nbytes < GIB // 2
    assert abs(pages.nbytes - planned.kv_cache_bytes) < 16 << 20


@on_cpu_only
@pytest.mark.parametrize(("flag", "room"), [("-d", 8 * GIB), ("-v", 5 * GIB)])
def test_only_the_address_space_counts_mapped_files(flag, room):
    with ulimit(flag, 8 * GIB):
        available_ulimit_bytes(0)  # This may start threads, which take some of the room.
    with ulimit(flag, 8 * GIB):
        assert abs(available_ulimit_bytes(3 * GIB) - room) < 16 << 20


@pytest.mark.parametrize(
    ("allocator", "message"),
    [
        ("rorqual.runner.step.Step.forward", "a step's activations: lower max_num_batched_tokens"),
        ("rorqual.runner.model_runner.compute_logprobs", "logprobs: .*max_logprobs"),
    ],
)
def test_a_step_names_the_part(llama, monkeypatch, allocator, message):
    core = start_engine(llama, device="cpu")
    monkeypatch.setattr(allocator, exhaust)
    core.add_sequence(NewSequence(0, [1, 2, 3], EngineSamplingParams(max_tokens=1, logprobs=1)))
    with pytest.raises(OutOfMemoryError, match=message):
        core.step()
