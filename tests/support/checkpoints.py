"""Small checkpoints with random weights."""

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

# Every kind of layer, with a window and a top-k that short prompts outgrow. Enough indexer heads that scores, which
# are sums of ReLUs, do not tie at zero.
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

# The released number formats and record sizes.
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


# Sources of both ratios, reuse and reindex layers, a pool that short prompts outgrow, and Engram in both halves.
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
QUANTIZED_V41 = V41 | QUANTIZED | {"quantization_config": {"quant_method": "fp8"}, "hidden_size": 96, "o_lora_rank": 32}
QUANTIZED_V41 |= {"q_lora_rank": 160, "moe_intermediate_size": 96}
# A source of each ratio, and a reindex layer.
THREE_LAYERS = {"num_hidden_layers": 3, "compress_ratios": [2, 1, 1], "kv_source_layer_ids": [0, 1]}
THREE_LAYERS |= {"index_source_layer_ids": [0, 1, 2], "candidate_source_layer_id": 1}

ENGRAM_COMPRESSED_VOCAB_SIZE = 281  # what Engram makes of the tiny tokenizer of V4.1


MTP = {"num_nextn_predict_layers": 1}
DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 255, "dspark_markov_rank": 16}
DSPARK_V4 = DSPARK | {"dspark_target_layer_ids": [1, 2], "compress_ratios": [0, 4, 128, 0, 0]}
DSPARK_V41 = DSPARK | {"dspark_target_layer_ids": [3, 4], "num_nextn_predict_layers": 2}
DSPARK_V41 |= {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 1}


def speculative_options(method, drafts, **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": drafts, **more}}


def meta_tensor(spec):
    return torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="meta")


def write_config(folder, config):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_checkpoint(folder, config):
    folder = write_config(folder, config)
    specs = {
        name: spec
        for name, spec in read_architecture(config).build_manifest({}, with_drafter=True).items()
        if spec.is_loaded
    }
    tensors = {name: random_tensor(name, spec, 0, torch.device("cpu")) for name, spec in specs.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if "engram_layer_ids" in config:
        words = models.WordLevel({f"t{token}": token for token in range(config["vocab_size"])}, "t0")
        Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


def rewrite_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_llama(folder, **overrides):
    return write_checkpoint(folder, LLAMA | overrides)


def write_deepseek(folder, **overrides):
    return write_checkpoint(folder, DEEPSEEK | overrides)


def write_deepseek_chat(folder, version="v4", **overrides):
    """A tiny "v4" or "v4.1" that can chat: its tokenizer has DeepSeek's markers."""
    v41 = V41 | {"engram_compressed_vocab_size": ENGRAM_COMPRESSED_VOCAB_SIZE}
    config = (v41 if version == "v4.1" else DEEPSEEK) | {"vocab_size": VOCAB_SIZE} | overrides
    return write_deepseek_tokenizer(write_checkpoint(folder, config), version)
