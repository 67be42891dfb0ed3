"""Llama's forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import Weights
from rorqual.kv_cache.layout import Layout
from rorqual.models.interface import Hidden
from rorqual.models.layers.embedding import embed, head_logits
from rorqual.models.llama.config import LlamaConfig
from rorqual.ops.common.formats import Fp8
from rorqual.ops.linear import Matrix, linear
from rorqual.ops.moe import swiglu
from rorqual.ops.norm import rms_norm
from rorqual.ops.paged_attention import paged_attention, rotate_and_cache
from rorqual.ops.rope import turns


class Projection:
    def __init__(self, weights: Weights, *names: str) -> None:
        self.weight, bias = weights.fastest_matrix(*names), weights.manifest.get(f"{names[0]}.bias")
        biases = [weights.tensor(f"{name}.bias", weights.dtype) for name in names] if bias and bias.loaded else []
        self.bias = torch.cat(biases) if biases else None

    def __call__(self, x: Tensor | Fp8) -> Tensor:
        y = linear(x, self.weight)
        return y if self.bias is None else y.add_(self.bias)


class Layer:
    def __init__(self, config: LlamaConfig, weights: Weights, layout: Layout, index: int) -> None:
        prefix = f"model.layers.{index}"
        self.heads, self.head_dim, self.window = config.num_attention_heads, config.head_dim, config.window
        self.cache, self.group = layout.regions[f"{index}.kv"], weights.mesh.tensor
        self.attention_norm = weights.norm(f"{prefix}.input_layernorm", config.rms_norm_eps)
        self.qkv = Projection(weights, *(f"{prefix}.self_attn.{part}_proj" for part in "qkv"))
        self.output = Projection(weights, f"{prefix}.self_attn.o_proj")
        self.mlp_norm = weights.norm(f"{prefix}.post_attention_layernorm", config.rms_norm_eps)
        self.gate_up = Projection(weights, f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj")
        self.down = Projection(weights, f"{prefix}.mlp.down_proj")

    def __call__(self, x: Tensor, turn: Tensor, batch: Batch) -> Tensor:
        qkv = batch.gather(self.qkv(rms_norm(x, self.attention_norm))).unflatten(1, (-1, self.head_dim))
        rotate_and_cache(qkv, self.heads, turn, self.cache, batch.whole)
        attended = paged_attention(batch.own(qkv)[:, : self.heads], self.window, self.cache, batch)
        x = x.add_(self.group.sum(self.output(attended.flatten(1))))
        return x.add_(self.group.sum(self.down(swiglu(self.gate_up(rms_norm(x, self.mlp_norm))))))


class LlamaModel:
    lookup = None

    def __init__(self, config: LlamaConfig, weights: Weights, layout: Layout) -> None:
        tables = [name for name in ("model.embed_tokens", "lm_head") if f"{name}.weight" in weights.manifest]
        self.embedding = weights.tensor(f"{tables[0]}.weight", weights.dtype)
        self.group = weights.mesh.tensor
        self.frequencies = config.rope.frequencies(config.head_dim).to(weights.device)
        self.magnitude = torch.full((), config.rope.magnitude, dtype=torch.float32, device=weights.device)
        self.layers = [Layer(config, weights, layout, index) for index in range(config.num_hidden_layers)]
        self.norm = weights.norm("model.norm", config.rms_norm_eps)
        shared = len(tables) == 1 and weights.device.type != "cpu"  # on a CPU, a copy in the faster layout pays
        self.head = Matrix(self.embedding) if shared else weights.fastest_matrix(tables[-1])

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> Hidden:
        x = embed(self.embedding, batch.token_ids, self.group)
        turn = turns(batch.whole.positions, self.frequencies, self.magnitude)
        for layer in self.layers:
            x = layer(x, turn, batch)
        return Hidden(batch.restore(x))

    def logits(self, states: Tensor) -> Tensor:
        return head_logits(rms_norm(states, self.norm), self.head, self.group)
