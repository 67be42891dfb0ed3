"""DeepSeek V4's forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.cache.layout import Layout
from rorqual.checkpoint.weights import Weights
from rorqual.models.deepseek_v4.config import INDEXED_RATIO, DeepseekV4Config
from rorqual.ops.batch import Batch
from rorqual.ops.compressor import Compressor, compress
from rorqual.ops.experts import Router, expert_linear, group_by_expert, route, sum_experts, swiglu
from rorqual.ops.indexer import Indexer, pick_entries
from rorqual.ops.latents import window_records
from rorqual.ops.linear import grouped_linear, linear, round_to_fp8
from rorqual.ops.norm import rms_norm
from rorqual.ops.pages import save_recent
from rorqual.ops.rope import base_frequencies, turns, yarn_frequencies
from rorqual.ops.sparse_attention import SparseAttention, sparse_attention
from rorqual.ops.streams import Mixer, in_pieces, read_streams, write_streams


class Turns(NamedTuple):
    own: Tensor  # of each token's position
    run: Tensor  # of the first position of the run that it would end


class Rope:
    """Layers with compressed entries use YaRN and a larger base for everything; the others use neither."""

    def __init__(self, config: DeepseekV4Config, device: torch.device) -> None:
        width, theta, yarn = config.qk_rope_head_dim, config.compress_rope_theta, config.rope_scaling
        plain, stretched = base_frequencies(width, config.rope_theta), base_frequencies(width, theta)
        if yarn is not None:
            original = yarn.original_max_position_embeddings
            stretched = yarn_frequencies(width, theta, yarn.factor, original, yarn.beta_fast, yarn.beta_slow)
        self.frequencies = torch.stack((plain, stretched, stretched, stretched))[:, None].to(device)
        self.offsets = torch.tensor([[0], [0], [4 - 1], [128 - 1]], dtype=torch.int32).to(device)
        self.magnitude = torch.ones((), device=device)

    def __call__(self, positions: Tensor) -> dict[int, Turns]:
        """By a layer's ratio."""
        plain, own, short_run, long_run = turns(positions - self.offsets, self.frequencies, self.magnitude)
        return {0: Turns(plain, plain), 4: Turns(own, short_run), 128: Turns(own, long_run)}


class Attention:
    def __init__(self, config: DeepseekV4Config, weights: Weights, layout: Layout, index: int) -> None:
        prefix, eps, regions = f"layers.{index}.attn", config.rms_norm_eps, layout.regions
        self.config, self.ratio = config, config.ratios[index]
        indexed = self.ratio == INDEXED_RATIO
        self.down = weights.matrix(f"{prefix}.wq_a", f"{prefix}.wkv")
        self.query_norm = weights.norm(f"{prefix}.q_norm", eps)
        self.latent_norm = weights.norm(f"{prefix}.kv_norm", eps)
        self.up = weights.matrix(f"{prefix}.wq_b")
        self.output_groups = weights.matrix(f"{prefix}.wo_a").split(config.o_groups)
        self.output = weights.matrix(f"{prefix}.wo_b")
        sinks, entries = weights.tensor(f"{prefix}.attn_sink"), regions.get(f"{index}.entries")
        self.sparse = SparseAttention(
            sinks, eps, config.sliding_window, regions[f"{index}.window"], self.ratio, entries
        )
        if indexed:
            self.indexer = Indexer(regions[f"{index}.keys"], self.ratio, config.index_topk)
            self.indexer_up = weights.matrix(f"{prefix}.indexer.wq_b")
        if not self.ratio:
            return

        # One float32 product feeds both compressors and the indexer's head weights.
        self.carry = regions[f"{index}.carry"]
        names: list[str] = []
        self.compressors, column = [], 0
        for name, target in [("compressor", "entries"), ("indexer.compressor", "keys")][: 1 + indexed]:
            norm = weights.norm(f"{prefix}.{name}.norm", eps)
            bias = weights.tensor(f"{prefix}.{name}.ape").view(self.ratio, -1, len(norm.weight))
            region = regions[f"{index}.{target}"]
            self.compressors.append(Compressor(column, bias, norm, region, target == "keys", weights.dtype))
            names += f"{prefix}.{name}.wkv", f"{prefix}.{name}.wgate"
            column += 2 * bias[0].numel()
        self.side = weights.matrix(*names, *[f"{prefix}.indexer.weights_proj"] * indexed)

    def __call__(self, x: Tensor, turn: Turns, batch: Batch) -> Tensor:
        config, rank, picks = self.config, self.config.q_lora_rank, None
        down = linear(x, self.down, precise=True)
        low_rank = rms_norm(down[:, :rank], self.query_norm)
        fresh = window_records(down[:, rank:], self.latent_norm, turn.own, self.sparse.window)
        if self.ratio:
            side = linear(x, self.side, torch.float32)
            for compressor in self.compressors:
                compress(side, self.carry, compressor, turn.run, batch)
            save_recent(side.view(torch.uint8), self.carry, batch)
        if self.ratio == INDEXED_RATIO:
            queries = linear(low_rank, self.indexer_up, precise=True).view(len(x), config.index_n_heads, -1)
            picks = pick_entries(queries, side[:, -config.index_n_heads :], turn.own, self.indexer, batch)
        queries = linear(low_rank, self.up).view(len(x), config.num_attention_heads, -1)
        attended = sparse_attention(queries, fresh, picks, turn.own, self.sparse, batch)
        save_recent(fresh, self.sparse.window, batch)
        return linear(grouped_linear(attended.view(len(x), config.o_groups, -1), self.output_groups), self.output)


class MoE:
    def __init__(self, config: DeepseekV4Config, weights: Weights, index: int) -> None:
        prefix, hashed = f"layers.{index}.ffn", index < config.num_hash_layers
        self.limit, self.count = config.swiglu_limit, config.n_routed_experts
        self.gate = weights.matrix(f"{prefix}.gate")
        bias = None if hashed else weights.tensor(f"{prefix}.gate.bias")
        table = weights.indices(f"{prefix}.gate.tid2eid") if hashed else None
        self.router = Router(config.num_experts_per_tok, config.routed_scaling_factor, bias, table)
        experts = [f"{prefix}.experts.{expert}" for expert in range(self.count)]
        self.gate_up = weights.stack([(f"{expert}.w1", f"{expert}.w3") for expert in experts])
        self.down = weights.stack([(f"{expert}.w2",) for expert in experts])
        self.shared_gate_up = weights.matrix(f"{prefix}.shared_experts.w1", f"{prefix}.shared_experts.w3")
        self.shared_down = weights.matrix(f"{prefix}.shared_experts.w2")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        experts, weights = route(linear(x, self.gate, torch.float32), self.router, batch)
        groups = group_by_expert(experts, self.count)
        gate_up = expert_linear(x if self.gate_up.scales is None else round_to_fp8(x), self.gate_up, groups)
        hidden = swiglu(gate_up, self.limit, weights, to_fp8=self.down.scales is not None)
        shared = linear(swiglu(linear(x, self.shared_gate_up), self.limit), self.shared_down)
        return sum_experts(expert_linear(hidden, self.down, groups), shared, experts)


class Layer:
    def __init__(self, config: DeepseekV4Config, weights: Weights, layout: Layout, index: int) -> None:
        self.ratio = config.ratios[index]
        self.attention_mixer = _mixer(config, weights, f"layers.{index}.hc_attn", f"layers.{index}.attn_norm")
        self.attention = Attention(config, weights, layout, index)
        self.moe_mixer = _mixer(config, weights, f"layers.{index}.hc_ffn", f"layers.{index}.ffn_norm")
        self.moe = MoE(config, weights, index)

    def __call__(self, streams: Tensor, turn: dict[int, Turns], batch: Batch) -> Tensor:
        x, gates = read_streams(streams, self.attention_mixer)
        streams = write_streams(streams, self.attention(x, turn[self.ratio], batch), gates)
        x, gates = read_streams(streams, self.moe_mixer)
        return write_streams(streams, self.moe(x, batch), gates)


class DeepseekV4Model:
    def __init__(self, config: DeepseekV4Config, weights: Weights, layout: Layout) -> None:
        self.streams = config.hc_mult
        self.embedding = weights.tensor("embed.weight", weights.dtype)
        self.rope = Rope(config, weights.device)
        self.layers = [Layer(config, weights, layout, index) for index in range(config.num_hidden_layers)]
        self.fold = _mixer(config, weights, "hc_head", "norm")
        self.head = weights.fastest_matrix("head")

    def forward(self, batch: Batch) -> Tensor:
        """Returns the streams before they are folded, which is what a drafter reads."""
        streams = self.embedding.index_select(0, batch.token_ids)[:, None].repeat(1, self.streams, 1)
        turn = self.rope(batch.positions)
        for layer in self.layers:
            streams = layer(streams, turn, batch)
        return streams

    def logits(self, states: Tensor) -> Tensor:
        return linear(read_streams(states, self.fold)[0], self.head, torch.float32)


def _mixer(config: DeepseekV4Config, weights: Weights, prefix: str, norm: str) -> Mixer:
    return Mixer(
        in_pieces(weights.tensor(f"{prefix}_fn"), weights.dtype),
        weights.tensor(f"{prefix}_base"),
        weights.tensor(f"{prefix}_scale"),
        config.hc_eps,
        config.hc_sinkhorn_iters,
        weights.norm(norm, config.rms_norm_eps),
    )
