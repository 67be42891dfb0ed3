"""Generated checkpoints, in float32, against an implementation that needs no reference data."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import DEEPSEEK, LLAMA, write_checkpoint
from tests.support.driving import generate, random_prompt, start_engine

SHORT_CONTEXT = {"factor": 8.0, "original_max_position_embeddings": 256}
CONFIGS = {
    "deepseek": DEEPSEEK,
    "deepseek, compressed from the start as Pro is": DEEPSEEK | {"compress_ratios": [128, 128, 4], "hidden_size": 56},
    "llama": LLAMA,
    "llama, tied and biased": LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama, wide heads and no sharing": LLAMA | {"head_dim": 40, "num_key_value_heads": 4},
    "llama 3": LLAMA
    | {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT_CONTEXT}},
    "llama, linear RoPE": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama, YaRN": LLAMA | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **SHORT_CONTEXT}},
    "llama, YaRN's original length at the top level": LLAMA
    | {"rope_scaling": {"rope_type": "yarn", "factor": 8.0}, "original_max_position_embeddings": 128},
    "mistral": LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 50},
    "qwen2": LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "sliding_window": 50},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_prefill_and_decode(tmp_path, name):
    folder, prompt = write_checkpoint(tmp_path, CONFIGS[name]), random_prompt(250)
    [run] = generate(start_engine(folder, max_num_batched_tokens=97), [prompt], 20, score_prompt=True)
    peer, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    with torch.no_grad():
        expected = peer(torch.tensor([prompt + run.tokens[:-1]])).logits[0].log_softmax(1)
    torch.testing.assert_close(run.logprobs, expected, atol=1e-4, rtol=0)
    assert run.tokens == expected[-20:].argmax(1).tolist()
