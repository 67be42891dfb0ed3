"""The keys of a Llama-family config.json."""

import math
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from rorqual.models.interface import NumLayers, PositiveFloat, Size, require
from rorqual.ops.rope import compute_inv_freq, compute_yarn_inv_freq


class RopeConfig(msgspec.Struct, kw_only=True):
    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: Size
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None

    def compute_frequencies(self, width: int) -> Tensor:
        original = self.original_max_position_embeddings
        if self.rope_type == "yarn":
            return compute_yarn_inv_freq(width, self.rope_theta, self.factor, original, self.beta_fast, self.beta_slow)
        base = compute_inv_freq(width, self.rope_theta)
        if self.rope_type == "llama3":  # by how often a pair turns in the original context
            times = original * base / (2 * math.pi)
            kept = ((times - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
            return torch.lerp(base / self.factor, base, kept.nan_to_num(1))
        return base / self.factor if self.rope_type == "linear" else base

    @property
    def magnitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        return self.attention_factor or 0.1 * math.log(max(self.factor, 1)) + 1


class LlamaConfig(msgspec.Struct, kw_only=True):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: NumLayers
    num_attention_heads: Size
    rope: RopeConfig
    num_key_value_heads: Size = 0  # 0: derived
    head_dim: Size = 0
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    quantization_config: Any = None

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        require(not self.quantization_config, "it has a quantization_config, and Llamas must be unquantised")
        require(not self.use_sliding_window, "use_sliding_window must be false")
        require(self.num_attention_heads % self.num_key_value_heads == 0, "KV heads must divide the attention heads")
        require(self.head_dim and self.head_dim % 4 == 0, "head_dim must be a multiple of 4")

    @property
    def attention_window(self) -> int:
        return self.sliding_window if self.model_type == "mistral" and self.sliding_window else 2**30
