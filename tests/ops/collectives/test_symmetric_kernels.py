"""The protocol of the all-reduce through symmetric memory. The ranks are streams on a GPU, and threads without one."""

import threading
from datetime import timedelta

import pytest
import torch

from rorqual.device.target import current_target
from rorqual.errors import EngineError
from rorqual.ops.collectives.sums import MAX_ONE_SHOT_BYTES
from rorqual.parallel import symmetric_memory
from rorqual.parallel.symmetric_memory import BUFFER_BYTES, FLAG_BYTES, MAX_SUM_BYTES, SymmetricBuffers
from tests.support.driving import DEVICE
from tests.support.ranks import let_interpreted_ranks_run_in_threads, random_terms, run_in_threads, sum_in_order

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def symmetric_kernels(kernels, monkeypatch):
    from rorqual.ops.collectives import symmetric_kernels

    let_interpreted_ranks_run_in_threads(monkeypatch)
    return symmetric_kernels


def create_ranks(num_ranks, timeout_s=60):
    """Returns each rank's `SymmetricBuffers`, over ordinary memory."""
    memory = [torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=DEVICE) for _ in range(num_ranks)]
    for buffer in memory:
        buffer[:FLAG_BYTES] = 0
    return [SymmetricBuffers(memory, rank, timedelta(seconds=timeout_s)) for rank in range(num_ranks)]


def run_sums(symmetric_kernels, ranks, all_terms):
    """Runs a sum in place for each [num_ranks, ...] tensor. Only the protocol keeps the ranks in step."""

    def run_rank(buffers):
        for terms in all_terms:
            symmetric_kernels.all_reduce_in_place(terms[buffers.rank], buffers)

    if DEVICE == "cpu":
        run_in_threads(run_rank, ranks)
        return

    # Loading a kernel can wait for the GPU, so each sum is launched for all ranks before the next.
    streams = [torch.cuda.Stream() for _ in ranks]
    torch.cuda.synchronize()
    for terms in all_terms:
        for buffers, stream in zip(ranks, streams, strict=True):
            with torch.cuda.stream(stream):
                symmetric_kernels.all_reduce_in_place(terms[buffers.rank], buffers)
    torch.cuda.synchronize()


def assert_sums_are_right(symmetric_kernels, ranks, numels, dtype):
    all_terms = [
        random_terms(len(ranks), numel, dtype=dtype, device=DEVICE, seed=seed) for seed, numel in enumerate(numels)
    ]
    all_expected = [sum_in_order(terms) for terms in all_terms]
    run_sums(symmetric_kernels, ranks, all_terms)
    for results, expected in zip(all_terms, all_expected, strict=True):
        assert torch.equal(results, expected.expand_as(results))


@pytest.mark.parametrize(("num_ranks", "dtype"), list(zip([2, 3, 4], DTYPES, strict=True)))
def test_sums_of_changing_sizes_are_in_rank_order(symmetric_kernels, monkeypatch, num_ranks, dtype):
    """The sizes change the variant and the number of programs, which share the buffers and the epoch."""
    monkeypatch.setattr(symmetric_kernels, "MAX_ONE_SHOT_BYTES", 10_000 * num_ranks * dtype.itemsize)
    numels = [16, 10_000, 10_016, 16, 20_000, 20_000, 4096]
    assert_sums_are_right(symmetric_kernels, create_ranks(num_ranks), numels, dtype)


def test_the_epoch_may_exceed_32_bits(symmetric_kernels):
    ranks = create_ranks(2)
    for buffers in ranks:
        buffers.epochs.fill_(2**32 - 2)
    assert_sums_are_right(symmetric_kernels, ranks, [16] * 3, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(("num_ranks", "dtype"), [(2, torch.bfloat16), (3, torch.float16), (4, torch.float32)])
def test_both_sides_of_each_threshold_are_in_rank_order(symmetric_kernels, monkeypatch, num_ranks, dtype):
    ranks = create_ranks(num_ranks)
    # The programs of all ranks must fit on this one GPU together, with those of their next sums.
    monkeypatch.setattr(symmetric_memory, "MAX_PROGRAMS", max(current_target().num_sms // (2 * num_ranks), 1))
    max_one_shot_numel = MAX_ONE_SHOT_BYTES // (num_ranks * dtype.itemsize) // 16 * 16
    numels = [4096, max_one_shot_numel, max_one_shot_numel + 16, MAX_SUM_BYTES // dtype.itemsize]
    assert_sums_are_right(symmetric_kernels, ranks, numels * 3, dtype)


@pytest.mark.parametrize("max_one_shot_bytes", [0, MAX_ONE_SHOT_BYTES])
def test_a_sum_without_a_rank_fails_at_its_deadline(symmetric_kernels, monkeypatch, max_one_shot_bytes):
    monkeypatch.setattr(symmetric_kernels, "MAX_ONE_SHOT_BYTES", max_one_shot_bytes)
    ranks = create_ranks(3, timeout_s=0.05)
    terms = torch.ones(3, 64, device=DEVICE)
    run_sums(symmetric_kernels, ranks[:2], [terms])
    assert terms[:2].isnan().all()
    with pytest.raises(EngineError, match=r"waited 0\.05 s for another rank"):
        ranks[0].check_health()


def test_a_rank_that_has_failed_neither_waits_nor_overwrites_what_a_late_rank_needs(symmetric_kernels):
    early_rank, late_rank = create_ranks(2, timeout_s=0.05)
    all_terms = [torch.full((2, 64), value, device=DEVICE) for value in (1.0, 10.0, 100.0)]
    run_sums(symmetric_kernels, [early_rank], all_terms[:1])
    early_rank.set_timeout(timedelta(days=1))
    run_sums(symmetric_kernels, [early_rank], all_terms[1:])
    assert all(terms[0].isnan().all() for terms in all_terms)

    run_sums(symmetric_kernels, [late_rank], all_terms)
    assert all_terms[0][1].eq(2).all()
    assert all(terms[1].isnan().all() for terms in all_terms[1:])


def test_the_host_can_abort_a_wait(symmetric_kernels):
    waiting_rank, _ = create_ranks(2)
    terms = torch.ones(2, 64, device=DEVICE)
    threading.Timer(0.1, waiting_rank.abort).start()
    run_sums(symmetric_kernels, [waiting_rank], [terms])
    assert terms[0].isnan().all()
    with pytest.raises(EngineError, match="aborted"):
        waiting_rank.check_health()
