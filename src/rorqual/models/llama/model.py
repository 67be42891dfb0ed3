"""The forward pass of Llama, Mistral and Qwen2. Activations have the model's dtype unless a comment gives another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.interface import ForwardPass, ModelOutput
from rorqual.models.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from rorqual.models.llama.config import LlamaConfig
from rorqual.ops.collectives import all_reduce
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.linear import LinearWeight, linear
from rorqual.ops.moe import swiglu
from rorqual.ops.norm import rms_norm
from rorqual.ops.paged_attention import paged_attention, rope_and_cache
from rorqual.ops.rope import rope_cos_sin


class Linear:
    """A linear layer with an optional bias. Given several names, it concatenates those layers' outputs."""

    def __init__(self, weights: WeightLoader, *names: str) -> None:
        self.weight = weights.load_prepacked_linear(*names)
        self.bias = None
        bias_spec = weights.manifest.get(f"{names[0]}.bias")
        if bias_spec is not None and bias_spec.is_loaded:
            self.bias = torch.cat([weights.load_tensor(f"{name}.bias", weights.dtype) for name in names])

    def __call__(self, x: Tensor | Fp8Activations) -> Tensor:
        """Maps [num_tokens, in_features] to [num_tokens, out_features]."""
        output = linear(x, self.weight)
        return output if self.bias is None else output.add_(self.bias)


class LlamaLayer:
    """Grouped-query attention followed by a SwiGLU MLP, each with an RMS norm before it."""

    def __init__(self, config: LlamaConfig, weights: WeightLoader, layout: KVCacheLayout, layer_idx: int) -> None:
        self.num_heads = config.num_attention_heads
        self.head_dim = config.head_dim
        self.sliding_window = config.attention_window
        self.kv_region = layout.regions[f"{layer_idx}.kv"]
        self.tp_group = weights.mesh.tp_group

        prefix = f"model.layers.{layer_idx}"
        attn_prefix = f"{prefix}.self_attn"
        self.input_layernorm = weights.load_norm(f"{prefix}.input_layernorm", config.rms_norm_eps)
        self.qkv_proj = Linear(weights, f"{attn_prefix}.q_proj", f"{attn_prefix}.k_proj", f"{attn_prefix}.v_proj")
        self.o_proj = Linear(weights, f"{attn_prefix}.o_proj")
        self.post_attention_layernorm = weights.load_norm(f"{prefix}.post_attention_layernorm", config.rms_norm_eps)
        self.gate_up_proj = Linear(weights, f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj")
        self.down_proj = Linear(weights, f"{prefix}.mlp.down_proj")

    def __call__(self, residual: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        """Updates the [num_tokens, hidden_size] residual in place, and returns it.

        `cos_sin` is [num_unsharded_tokens, head_dim / 2, 2] float32.
        """
        # Every context-parallel rank keeps the whole cache, so each writes the keys and values of all the tokens.
        x = rms_norm(residual, self.input_layernorm)
        qkv = batch.cp_all_gather(self.qkv_proj(x)).unflatten(1, (-1, self.head_dim))
        rope_and_cache(qkv, self.num_heads, cos_sin, self.kv_region, batch.unsharded)
        q = batch.cp_select(qkv)[:, : self.num_heads]
        x = paged_attention(q, self.sliding_window, self.kv_region, batch)
        x = self.o_proj(x.flatten(1))
        residual.add_(all_reduce(x, self.tp_group))

        x = rms_norm(residual, self.post_attention_layernorm)
        x = self.down_proj(swiglu(self.gate_up_proj(x)))
        return residual.add_(all_reduce(x, self.tp_group))


class LlamaModel:
    """A Llama-family model. It implements `Model`."""

    host_embedding = None

    def __init__(self, config: LlamaConfig, weights: WeightLoader, layout: KVCacheLayout) -> None:
        # A checkpoint with tied embeddings stores the table once, under either name.
        table_names = [name for name in ("model.embed_tokens", "lm_head") if f"{name}.weight" in weights.manifest]
        is_tied = len(table_names) == 1
        tp_group = weights.mesh.tp_group
        self.embed = VocabParallelEmbedding(weights.load_tensor(f"{table_names[0]}.weight", weights.dtype), tp_group)

        self.inv_freq = config.rope.compute_frequencies(config.head_dim).to(weights.device)  # [head_dim / 2] float32
        self.rope_magnitude = torch.full((), config.rope.magnitude, dtype=torch.float32, device=weights.device)
        self.layers = [LlamaLayer(config, weights, layout, layer_idx) for layer_idx in range(config.num_hidden_layers)]
        self.norm = weights.load_norm("model.norm", config.rms_norm_eps)

        # On a CPU, even a tied head gets its own copy, because the prepacked layout is faster.
        if is_tied and weights.device.type != "cpu":
            self.lm_head = ParallelLMHead(LinearWeight(self.embed.weight), tp_group)
        else:
            self.lm_head = ParallelLMHead(weights.load_prepacked_linear(table_names[-1]), tp_group)

    def iter_forward(self, batch: Batch, aux_hidden_layers: Sequence[int] = ()) -> ForwardPass:
        """Runs all layers. The hidden states are the residual before the final norm, [num_tokens, hidden_size]."""
        residual = self.embed(batch.token_ids)
        cos_sin = rope_cos_sin(batch.unsharded.positions, self.inv_freq, self.rope_magnitude)
        for layer_idx, layer in enumerate(self.layers):
            if layer_idx:
                yield
            residual = layer(residual, cos_sin, batch)
        return ModelOutput(batch.restore_all_tokens(residual))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(rms_norm(hidden_states, self.norm))
