"""Real processes sum through torch's symmetric memory and through NCCL, in CUDA graphs.

The processes share one GPU, which takes turns between them. That shows the mapping, the order of the terms and the
capture, but neither the speed nor the ordering of writes between GPUs.
"""

import pytest
import torch

from tests.support import checkpoints
from tests.support.driving import SHARED_DEVICE, generate, random_prompt, start_engine
from tests.support.nccl_ranks import assert_uses_symmetric_memory, run_rank, share_gpu_with_workers

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# Steps of more than 512 tokens are eager, and context parallelism shards only those.
ENGINE_OPTIONS = {
    "tensor_parallel_size": 2,
    "prefill_context_parallel_size": 2,
    "dtype": "bfloat16",
    "enable_prefix_caching": False,
    "max_cudagraph_capture_size": 2,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 2,
}


@pytest.mark.parametrize(("tp_size", "cp_size"), [(2, 1), (3, 1), (2, 2)])
def test_every_path_gives_the_sum_in_rank_order(tmp_path, tp_size, cp_size):
    torch.multiprocessing.spawn(run_rank, args=(tmp_path / "store", tp_size, cp_size), nprocs=tp_size * cp_size)


@pytest.mark.parametrize("config", [checkpoints.DEEPSEEK, checkpoints.LLAMA], ids=["v4", "llama"])
def test_an_engine_of_four_ranks_gives_a_request_the_same_bits_in_any_batch(tmp_path, monkeypatch, config):
    share_gpu_with_workers(monkeypatch)
    folder = checkpoints.write_checkpoint(tmp_path, config)
    core = start_engine(folder, device=SHARED_DEVICE, **ENGINE_OPTIONS)
    try:
        prompt = random_prompt(600)
        [alone] = generate(core, [prompt], max_tokens=4)
        assert set(core.runner.num_steps_by_mode) == {"eager", "full"}
        _, in_a_batch = generate(core, [random_prompt(33, seed=1), prompt], max_tokens=4)
        [prefilled] = generate(core, [prompt + alone.tokens[:-1]])
        core.scheduler.max_num_batched_tokens = 250
        [chunked] = generate(core, [prompt], max_tokens=4)
        assert "piecewise" in core.runner.num_steps_by_mode
        assert_uses_symmetric_memory(core.executor.mesh)
    finally:
        core.close()

    assert torch.equal(in_a_batch.logprobs, alone.logprobs)
    assert torch.equal(prefilled.logprobs[0], alone.logprobs[-1])
    assert torch.equal(chunked.logprobs, alone.logprobs)
