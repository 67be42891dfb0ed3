"""Configs of tiny models, and functions that write them as checkpoints with random weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from rorqual.checkpoint.manifest import TORCH_DTYPES
from rorqual.checkpoint.random import random_tensor
from rorqual.models.config_file import read_architecture
from tests.support.tokenizers import VOCAB_SIZE, write_deepseek_tokenizer

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 1,
    "torch_dtype": "float32",
}

# This DeepSeek V4 has every kind of layer, and even short prompts exceed its sliding window and its top-k. It has
# enough indexer heads that the scores, which are sums of ReLUs, do not tie at zero.
DEEPSEEK = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "max_position_embeddings": 16384,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 24,
    "index_n_heads": 24,
    "index_head_dim": 32,
    "index_topk": 12,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "moe_intermediate_size": 48,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 2.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 1024,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
    "eos_token_id": 1,
    "torch_dtype": "float32",
}

# These overrides give a tiny V4 the released number formats and sizes of cached records.
QUANTIZED = {
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "torch_dtype": "bfloat16",
    "hidden_size": 256,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "index_head_dim": 128,
    "moe_intermediate_size": 128,
}


# This DeepSeek V4.1 has KV sources of ratios 2 and 1, a layer that reuses their top-k (3), and one that selects again
# among the candidate blocks (4). Even short prompts exceed those blocks. Engram comes before and inside the decoder.
V41 = DEEPSEEK | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "num_hidden_layers": 5,
    "compress_ratios": [0, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 4],
    "candidate_source_layer_id": 2,
    "candidate_topk_blocks": 5,
    "candidate_block_size": 4,
    "sliding_window": 12,
    "rms_norm_eps": 1e-20,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [660, 864],
    "engram_vocab_size": 100,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_compressed_vocab_size": 256,
}
QUANTIZED_V41 = {
    **V41,
    **QUANTIZED,
    "quantization_config": {"quant_method": "fp8"},
    "hidden_size": 96,
    "o_lora_rank": 32,
    "q_lora_rank": 160,
    "moe_intermediate_size": 96,
}

# These overrides shorten V4.1 to a KV source of each ratio, and one layer that selects among the candidate blocks.
THREE_LAYERS = {
    "num_hidden_layers": 3,
    "compress_ratios": [2, 1, 1],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1, 2],
    "candidate_source_layer_id": 1,
}

# Engram's normalization leaves this many distinct tokens in the tiny V4.1 tokenizer of `tests.support.tokenizers`.
ENGRAM_COMPRESSED_VOCAB_SIZE = 281

# These overrides add a drafter.
MTP = {"num_nextn_predict_layers": 1}
DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 255, "dspark_markov_rank": 16}
DSPARK_V4 = DSPARK | {"dspark_target_layer_ids": [1, 2], "compress_ratios": [0, 4, 128, 0, 0]}
DSPARK_V41 = DSPARK | {
    "dspark_target_layer_ids": [3, 4],
    "num_nextn_predict_layers": 2,
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 1,
}


def speculative_options(method, num_speculative_tokens, **settings):
    """Returns the engine options for speculative decoding. `settings` are further keys of `speculative_config`.

    By default every step has all its drafts, so that a test does not depend on the clock.
    """
    defaults = {"enable_adaptive_verification": False}
    speculative_config = {"method": method, "num_speculative_tokens": num_speculative_tokens} | defaults | settings
    return {"speculative_config": speculative_config}


def meta_tensor(spec):
    """Returns a tensor with the spec's dtype and unsharded shape, but no data."""
    return torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="meta")


def write_config(folder, config):
    """Writes config.json, and returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_checkpoint(folder, config):
    """Writes config.json and random weights, including any drafter's, and returns the folder."""
    folder = write_config(folder, config)
    manifest = read_architecture(config).build_manifest({}, with_drafter=True)
    tensors = {
        name: random_tensor(name, spec, seed=0, device=torch.device("cpu"))
        for name, spec in manifest.items()
        if spec.is_loaded
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    # Engram needs a tokenizer even for token ids. In this one, normalization leaves every token distinct.
    if "engram_layer_ids" in config:
        vocab = {f"t{token_id}": token_id for token_id in range(config["vocab_size"])}
        Tokenizer(models.WordLevel(vocab, "t0")).save(str(folder / "tokenizer.json"))
    return folder


def rewrite_tensors(folder, edit):
    """Calls `edit` on the dictionary of a checkpoint's tensors, saves them again, and returns the folder."""
    # The loaded tensors map the file, so they are copied before it is overwritten.
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_llama(folder, **overrides):
    return write_checkpoint(folder, LLAMA | overrides)


def write_deepseek(folder, **overrides):
    return write_checkpoint(folder, DEEPSEEK | overrides)


def write_deepseek_chat(folder, version="v4", **overrides):
    """Writes a tiny "v4" or "v4.1" checkpoint whose tokenizer has the special tokens of DeepSeek's chat format."""
    config = DEEPSEEK
    if version == "v4.1":
        config = V41 | {"engram_compressed_vocab_size": ENGRAM_COMPRESSED_VOCAB_SIZE}
    folder = write_checkpoint(folder, config | {"vocab_size": VOCAB_SIZE} | overrides)
    return write_deepseek_tokenizer(folder, version)
