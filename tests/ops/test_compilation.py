import gc
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

from rorqual.ops.common import dispatch
from tests.support.checkpoints import (
    DEEPSEEK,
    DSPARK,
    LLAMA,
    QUANTIZED,
    QUANTIZED_V41,
    THREE_LAYERS,
    speculative_options,
    write_config,
)
from tests.support.driving import EXHAUSTIVE, start_engine
from tests.support.kernels import HOPPER_KERNELS

SHARED_BYTES = {89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # that a program may have, by compute capability
# Tiles, and so shared memory, depend on these sizes. Matrices are small and alike, so that few variants compile.
FLASH = QUANTIZED | {"num_attention_heads": 64, "index_n_heads": 64, "index_topk": 512, "sliding_window": 128}
FLASH |= {"hidden_size": 512, "q_lora_rank": 512, "o_groups": 8, "o_lora_rank": 128, "moe_intermediate_size": 256}
FLASH |= {"n_routed_experts": 24}
V4 = DEEPSEEK | FLASH | DSPARK | {"num_hidden_layers": 1, "compress_ratios": [4, 0], "dspark_target_layer_ids": [0]}
V41 = QUANTIZED_V41 | FLASH | THREE_LAYERS | {"quantization_config": {"quant_method": "fp8"}, "index_n_heads": 32}
V41 |= {"candidate_topk_blocks": 2048, "candidate_block_size": 8, "max_position_embeddings": 32768}


def compiled_for(capability, engines):
    python = [sys.executable, "-W", "error::UserWarning"]  # Users would see Triton's warnings at each start.
    command = [*python, "-m", "tests.support.offline", str(capability), json.dumps(engines)]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    compiled = [json.loads(line) for line in output.splitlines()]
    assert [kernel for kernel in compiled if kernel["shared"] > SHARED_BYTES[capability]] == []
    assert [kernel for kernel in compiled if kernel["waits"] != (capability >= 90)] == []
    return {kernel["name"] for kernel in compiled}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(kernels, tmp_path, capability):
    options = {"dtype": "bfloat16", "max_num_batched_tokens": 1024, "max_num_seqs": 4}
    models = (
        (V4, speculative_options("dspark", 3) | {"expert_cache_bytes": "6M"}),
        (V41, {}),
        (LLAMA | {"head_dim": 128}, speculative_options("ngram", 3)),
    )
    engines = [
        options | more | {"model": str(write_config(tmp_path / str(n), config))}
        for n, (config, more) in enumerate(models)
    ]
    sources = Path(dispatch.__file__).parents[1].rglob("*.py")
    launched = {name for file in sources for name in re.findall(r"\blaunch\(\s*(_\w+)", file.read_text())}
    absent = {"_sparse_attention_kernel", "_score_decode_kernel"} if capability == 90 else HOPPER_KERNELS
    assert compiled_for(capability, engines) == launched - absent


@pytest.mark.skipif(not EXHAUSTIVE, reason="takes minutes; set RORQUAL_EXHAUSTIVE=1")
@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize("model", ["v4-flash", "v4-pro", "v4.1-flash"])
def test_so_does_every_kernel_of_the_released_models(kernels, tmp_path, released, capability, model):
    (tmp_path / "config.json").write_bytes((released / model / "config.json").read_bytes())
    layers = (
        THREE_LAYERS
        if "v4.1" in model
        else {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
    )
    options = {"dtype": "bfloat16", "max_num_batched_tokens": 8192, "max_num_seqs": 256, "hf_overrides": layers}
    assert "_topk_kernel" in compiled_for(capability, [options | {"model": str(tmp_path)}])


def test_a_compilation_that_has_finished_may_have_no_future(kernels):
    """Triton 3.9 can hand one back for a later launch."""
    from rorqual.ops.common.launch import compile_only, launch

    finished = Mock(future=None)
    with patch("triton.runtime.driver", Mock()), compile_only() as compiled:
        launch(Mock(run=Mock(return_value=finished)), (1,), pdl=False)
    assert compiled == [finished.result()]


def test_threads_can_parse_kernels_at_once(kernels):
    """A collection's callback lets another thread in halfway through, as any finaliser may while kernels compile."""
    import triton

    import_module("rorqual.ops.common.launch")
    function, threshold = triton.runtime.jit.JITCallable(compiled_for), gc.get_threshold()

    def parsed(depth):
        return parsed(depth - 1) if depth else function.parse().body[0].name

    gc.callbacks.append(lambda *_: time.sleep(1e-4))
    gc.set_threshold(50, 1 << 20)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(parsed, range(40))) == {"compiled_for"}
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.pop()


@pytest.mark.parametrize("name", ["llama-ngram", "v4-mtp", "v4-dspark", "v41-dspark"])
def test_a_rehearsal_survives_kernels_that_write_nothing(kernels, monkeypatch, drafted, name):
    """While kernels only compile, torch's own operations get uninitialised tensors: here, the largest integers."""
    from rorqual.ops.common.launch import compile_only

    folder, method = drafted[name]
    runner = start_engine(folder, enforce_eager=True, **speculative_options(method, 2)).runner
    monkeypatch.setattr(dispatch, "select_implementation", lambda twin, first: dispatch.find_launcher(twin))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.inference_mode(), compile_only():
            runner.warm_up()
    finally:
        torch.use_deterministic_algorithms(False)
    assert runner.step.seq_states.sampler.lengths.tolist() == [-1] * 9
