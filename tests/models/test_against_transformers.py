"""Compares float32 models with random weights against their implementations in transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import DEEPSEEK, LLAMA, write_checkpoint
from tests.support.driving import generate, random_prompt, start_engine

# The original context is so short that RoPE scaling affects the test's prompt.
SCALING = {"factor": 8.0, "original_max_position_embeddings": 256}
LLAMA3_SCALING = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALING}

CONFIGS = {
    "deepseek": DEEPSEEK,
    "deepseek with no window-only layer, like Pro": DEEPSEEK | {"compress_ratios": [128, 128, 4], "hidden_size": 56},
    "llama": LLAMA,
    "llama with a tied head and biases": {
        **LLAMA,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama with its own head_dim and a KV head for each head": LLAMA | {"head_dim": 40, "num_key_value_heads": 4},
    "llama with Llama 3's RoPE": LLAMA | {"rope_scaling": LLAMA3_SCALING},
    "llama with linear RoPE": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama with YaRN": LLAMA | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **SCALING}},
    "llama with YaRN's original length at the top level": {
        **LLAMA,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0},
        "original_max_position_embeddings": 128,
    },
    "mistral": LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 50},
    "qwen2": LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "sliding_window": 50},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_chunked_prefill_and_decode_match(tmp_path, name):
    folder = write_checkpoint(tmp_path, CONFIGS[name])
    prompt = random_prompt(250)
    max_tokens = 20
    core = start_engine(folder, max_num_batched_tokens=97)
    [generation] = generate(core, [prompt], max_tokens, score_prompt=True)

    hf_model, loading_info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading_info["missing_keys"]
    input_ids = torch.tensor([prompt + generation.tokens[:-1]])
    with torch.no_grad():
        expected_logprobs = hf_model(input_ids).logits[0].log_softmax(dim=1)

    torch.testing.assert_close(generation.logprobs, expected_logprobs, atol=1e-4, rtol=0)
    assert generation.tokens == expected_logprobs[-max_tokens:].argmax(dim=1).tolist()
