"""The dimensions of DeepSeek's released models, for tests that use them with random weights or with no weights.

DeepSeek's own config.json files are not in this repository. `tests/models/test_released_configs.py` checks these
dictionaries against them.
"""

_YARN = {"factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}

_COMMON = {
    "vocab_size": 129280,
    "max_position_embeddings": 1048576,
    "tie_word_embeddings": False,
    # Attention
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_head_dim": 128,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    # Experts
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    # Hyper-connections
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}

_V4 = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "quantization_config": _FP8 | {"fmt": "e4m3", "weight_block_size": [128, 128]},
    "expert_dtype": "fp4",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "rms_norm_eps": 1e-6,
    "rope_scaling": _YARN | {"type": "yarn"},
    "index_n_heads": 64,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
}

# In each list of compress ratios, the zeros after the last layer belong to the drafter's layers.
V4_FLASH = _V4 | {
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, 4, *[128, 4] * 20, 0],
    "num_attention_heads": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "index_topk": 512,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 1.5,
}

V4_PRO = _V4 | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "compress_ratios": [128, *[128, 4] * 30, 0],
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}

_V41_FLASH_TEXT = _COMMON | {
    "model_type": "deepseek_v41_text",
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "rms_norm_eps": 1e-20,
    # Attention
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0],
    "kv_source_layer_ids": [2, 8, 14, 20],
    "num_attention_heads": 64,
    "q_lora_rank": 1280,
    "o_groups": 8,
    "rope_scaling": _YARN | {"rope_type": "yarn"},
    # Indexer
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "index_n_heads": 32,
    "index_topk": 512,
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    # Experts
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "routed_scaling_factor": 1.5,
    # Engram
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16000000,
    "engram_compressed_vocab_size": 99092,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    # The DSpark drafter
    "num_nextn_predict_layers": 3,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}

V41_FLASH = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "quantization_config": _FP8 | {"weight_block_size": [32, 32], "expert_dtype": "fp4"},
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "image_token_id": 129264,
    "text_config": _V41_FLASH_TEXT,
}

RELEASED_CONFIGS = {"v4-flash": V4_FLASH, "v4-pro": V4_PRO, "v4.1-flash": V41_FLASH}
