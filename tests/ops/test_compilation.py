import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rorqual.ops import dispatch
from tests.support.checkpoints import DEEPSEEK, DSPARK, LLAMA, QUANTIZED, QUANTIZED_V41, drafting, write_config
from tests.support.driving import start

H100_SHARED_BYTES = 227 << 10
FLASH_HEADS = {"num_attention_heads": 64, "index_n_heads": 64, "index_topk": 512, "sliding_window": 128}
ONE_LAYER = {"num_hidden_layers": 1, "compress_ratios": [4, 0], "dspark_target_layer_ids": [0]}


@pytest.mark.parametrize(
    ("config", "method", "names"),
    [
        (DEEPSEEK | QUANTIZED | FLASH_HEADS | DSPARK | ONE_LAYER, "dspark", 21),
        (QUANTIZED_V41 | FLASH_HEADS | {"candidate_topk_blocks": 2048}, None, 21),
        (LLAMA | {"head_dim": 128}, "ngram", 9),
    ],
    ids=["v4", "v4.1", "llama"],
)
def test_every_kernel_compiles_for_an_h100(kernels, tmp_path, config, method, names):
    options = {"dtype": "bfloat16", "max_num_batched_tokens": 1024, "max_num_seqs": 4}
    options |= drafting(method, 3) if method else {}
    command = [sys.executable, "-m", "tests.support.offline", write_config(tmp_path, config), json.dumps(options)]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    compiled = [json.loads(line) for line in output.splitlines()]
    assert len({kernel["name"] for kernel in compiled}) >= names
    assert [kernel for kernel in compiled if kernel["shared"] > H100_SHARED_BYTES] == []


@pytest.mark.parametrize("name", ["llama-ngram", "v4-mtp", "v4-dspark", "v41-dspark"])
def test_a_rehearsal_survives_kernels_that_write_nothing(kernels, monkeypatch, drafted, name):
    """While kernels only compile, torch's own operations get uninitialised tensors: here, the largest integers."""
    from rorqual.ops.kernels.launch import compile_only

    folder, method = drafted[name]
    runner = start(folder, enforce_eager=True, **drafting(method, 2)).runner
    monkeypatch.setattr(dispatch, "implementation", lambda twin, first: dispatch.launcher(twin))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.inference_mode(), compile_only():
            runner.rehearse()
    finally:
        torch.use_deterministic_algorithms(False)
    assert runner.step.rows.sampler.lengths.tolist() == [-1] * 9
