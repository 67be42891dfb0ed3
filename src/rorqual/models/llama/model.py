"""Llama's forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.interface import ModelOutput
from rorqual.models.layers.embedding import embed, head_logits
from rorqual.models.llama.config import LlamaConfig
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.linear import LinearWeight, linear
from rorqual.ops.moe import swiglu
from rorqual.ops.norm import rms_norm
from rorqual.ops.paged_attention import paged_attention, rope_and_cache
from rorqual.ops.rope import rope_cos_sin


class Linear:
    def __init__(self, weights: WeightLoader, *names: str) -> None:
        self.weight, bias = weights.load_prepacked_linear(*names), weights.manifest.get(f"{names[0]}.bias")
        biases = (
            [weights.load_tensor(f"{name}.bias", weights.dtype) for name in names] if bias and bias.is_loaded else []
        )
        self.bias = torch.cat(biases) if biases else None

    def __call__(self, x: Tensor | Fp8Activations) -> Tensor:
        y = linear(x, self.weight)
        return y if self.bias is None else y.add_(self.bias)


class LlamaLayer:
    def __init__(self, config: LlamaConfig, weights: WeightLoader, layout: KVCacheLayout, index: int) -> None:
        prefix = f"model.layers.{index}"
        self.num_heads, self.head_dim, self.sliding_window = (
            config.num_attention_heads,
            config.head_dim,
            config.attention_window,
        )
        self.kv_region, self.tp_group = layout.regions[f"{index}.kv"], weights.mesh.tp_group
        self.input_layernorm = weights.load_norm(f"{prefix}.input_layernorm", config.rms_norm_eps)
        self.qkv_proj = Linear(weights, *(f"{prefix}.self_attn.{part}_proj" for part in "qkv"))
        self.o_proj = Linear(weights, f"{prefix}.self_attn.o_proj")
        self.post_attention_layernorm = weights.load_norm(f"{prefix}.post_attention_layernorm", config.rms_norm_eps)
        self.gate_up_proj = Linear(weights, f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj")
        self.down_proj = Linear(weights, f"{prefix}.mlp.down_proj")

    def __call__(self, x: Tensor, turn: Tensor, batch: Batch) -> Tensor:
        qkv = batch.cp_all_gather(self.qkv_proj(rms_norm(x, self.input_layernorm))).unflatten(1, (-1, self.head_dim))
        rope_and_cache(qkv, self.num_heads, turn, self.kv_region, batch.unsharded)
        attended = paged_attention(
            batch.cp_select(qkv)[:, : self.num_heads], self.sliding_window, self.kv_region, batch
        )
        x = x.add_(self.tp_group.all_reduce(self.o_proj(attended.flatten(1))))
        return x.add_(
            self.tp_group.all_reduce(
                self.down_proj(swiglu(self.gate_up_proj(rms_norm(x, self.post_attention_layernorm))))
            )
        )


class LlamaModel:
    host_embedding = None

    def __init__(self, config: LlamaConfig, weights: WeightLoader, layout: KVCacheLayout) -> None:
        tables = [name for name in ("model.embed_tokens", "lm_head") if f"{name}.weight" in weights.manifest]
        self.embedding = weights.load_tensor(f"{tables[0]}.weight", weights.dtype)
        self.tp_group = weights.mesh.tp_group
        self.frequencies = config.rope.compute_frequencies(config.head_dim).to(weights.device)
        self.magnitude = torch.full((), config.rope.magnitude, dtype=torch.float32, device=weights.device)
        self.layers = [LlamaLayer(config, weights, layout, index) for index in range(config.num_hidden_layers)]
        self.norm = weights.load_norm("model.norm", config.rms_norm_eps)
        shared = len(tables) == 1 and weights.device.type != "cpu"  # on a CPU, a copy in the faster layout pays
        self.head = LinearWeight(self.embedding) if shared else weights.load_prepacked_linear(tables[-1])

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> ModelOutput:
        x = embed(self.embedding, batch.token_ids, self.tp_group)
        turn = rope_cos_sin(batch.unsharded.positions, self.frequencies, self.magnitude)
        for layer in self.layers:
            x = layer(x, turn, batch)
        return ModelOutput(batch.restore_all_tokens(x))

    def compute_logits(self, states: Tensor) -> Tensor:
        return head_logits(rms_norm(states, self.norm), self.head, self.tp_group)
