"""The warm-up compiles every kernel variant that a step can need, since a late compilation stalls all requests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import LLAMA, THREE_LAYERS, speculative_options, write_config
from tests.support.released import RELEASED_CONFIGS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("kernels")]

V4_LAYERS = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "n_routed_experts": 16}
V41_LAYERS = THREE_LAYERS | {"n_routed_experts": 16}
CONTEXT_PARALLEL = {"prefill_context_parallel_size": 2, "enable_expert_parallel": True}
# The vocabulary is odd, and the hidden size is not a multiple of 128.
ODD_LLAMA = LLAMA | {
    "vocab_size": 49153,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 32768,
}
# Each engine has a config, its overrides and its options.
ENGINES = {
    "v4-flash": (RELEASED_CONFIGS["v4-flash"], V4_LAYERS, speculative_options("mtp", 3)),
    "v4-pro-sliced": (RELEASED_CONFIGS["v4-pro"], V4_LAYERS, {"tensor_parallel_size": 8}),
    "v4-flash-sharded": (RELEASED_CONFIGS["v4-flash"], V4_LAYERS, CONTEXT_PARALLEL),
    "v4.1-flash": (RELEASED_CONFIGS["v4.1-flash"], V41_LAYERS, {}),
    "v4.1-flash-sharded": (RELEASED_CONFIGS["v4.1-flash"], V41_LAYERS, CONTEXT_PARALLEL),
    "llama": (ODD_LLAMA, {}, speculative_options("ngram", 3)),
}


@pytest.mark.parametrize("arch", [89, 90])
def test_no_step_needs_a_variant_that_the_warm_up_has_missed(tmp_path, arch):
    sizes = {"dtype": "bfloat16", "max_num_batched_tokens": 3000, "max_num_seqs": 40}
    engines = [
        {"model": str(write_config(tmp_path / name, config)), "hf_overrides": overrides, **sizes, **options}
        for name, (config, overrides, options) in ENGINES.items()
    ]
    command = [sys.executable, "-m", "tests.support.late_variants", str(arch), json.dumps(engines)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    assert output.splitlines() == []
