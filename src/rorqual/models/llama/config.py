"""The keys of a Llama-family config.json."""

import math
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from rorqual.models.validation import NumLayers, PositiveFloat, Size, require
from rorqual.ops.rope import compute_inv_freq, compute_yarn_inv_freq

DEFAULT_MAX_POSITION_EMBEDDINGS = 2048
_UNLIMITED_WINDOW = 2**30  # No sequence is longer than this.


class RopeConfig(msgspec.Struct, kw_only=True):
    """The RoPE settings, collected from the top level of config.json and from `rope_scaling`."""

    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: Size
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None

    def compute_frequencies(self, head_dim: int) -> Tensor:
        """Returns the angle by which each pair of channels rotates per position, as [head_dim / 2] float32."""
        if self.rope_type == "yarn":
            return compute_yarn_inv_freq(
                head_dim,
                self.rope_theta,
                factor=self.factor,
                original_max_position_embeddings=self.original_max_position_embeddings,
                beta_fast=self.beta_fast,
                beta_slow=self.beta_slow,
            )

        inv_freq = compute_inv_freq(head_dim, self.rope_theta)
        if self.rope_type == "linear":
            return inv_freq / self.factor
        if self.rope_type == "llama3":
            # A pair that rotates many times within the original context keeps its frequency, one that rotates few times
            # is slowed by `factor`, and those in between are interpolated.
            num_rotations = self.original_max_position_embeddings * inv_freq / (2 * math.pi)
            ramp = (num_rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            return torch.lerp(inv_freq / self.factor, inv_freq, ramp.clamp(0, 1).nan_to_num(1))
        return inv_freq

    @property
    def magnitude(self) -> float:
        """The factor by which the cosines and sines are multiplied, which is YaRN's attention scaling."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        return 0.1 * math.log(max(self.factor, 1)) + 1


class LlamaConfig(msgspec.Struct, kw_only=True):
    """The config.json of Llama, Mistral or Qwen2."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: NumLayers
    num_attention_heads: Size
    rope: RopeConfig
    num_key_value_heads: Size = 0  # If it is absent, it equals `num_attention_heads`.
    head_dim: Size = 0  # If it is absent, it equals `hidden_size / num_attention_heads`.
    max_position_embeddings: Size = DEFAULT_MAX_POSITION_EMBEDDINGS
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
        require(not self.quantization_config, "it has a quantization_config, but a Llama must be unquantized")
        require(not self.use_sliding_window, "use_sliding_window must be false")
        require(self.num_attention_heads % self.num_key_value_heads == 0, "KV heads must divide the attention heads")
        require(self.head_dim > 0 and self.head_dim % 4 == 0, "head_dim must be a multiple of 4")

    @property
    def attention_window(self) -> int:
        """The number of tokens that a token attends to at most. Only Mistral applies `sliding_window`."""
        if self.model_type == "mistral" and self.sliding_window:
            return self.sliding_window
        return _UNLIMITED_WINDOW
