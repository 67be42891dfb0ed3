"""DeepSeek V4.1's forward pass.

Activations have the model's dtype unless a comment gives another. The residual holds `hc_mult` copies of each token's
hidden state, which hyper-connections (mHC) mix before and after every sublayer.

The layers from the last KV source on are the decoder. They need an earlier token's activations only while it is in a
sliding window, so a prefill drops most of its tokens before them.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rorqual.batch.batch import Batch, TokenSelection
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekBase, DeepseekLayerBase
from rorqual.models.deepseek_v41.attention import DeepseekV41Attention, IndexerResult, KVSource
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.deepseek_v41.engram import Engram, EngramPass
from rorqual.models.deepseek_v41.engram_tables import EngramTables
from rorqual.models.interface import ForwardPass, ModelOutput
from rorqual.models.layers.mhc import AuxHiddenStates, Residual
from rorqual.ops.common.formats import LinearInput


class DeepseekV41Layer(DeepseekLayerBase):
    """The parts of one layer. The model calls them, since it may drop tokens in the middle of a layer."""

    def __init__(self, config: DeepseekV41Config, weights: WeightLoader, layout: KVCacheLayout, layer_idx: int) -> None:
        super().__init__(config, weights, layer_idx)
        self.kv_source = None
        if layer_idx in config.kv_source_layer_ids:
            self.kv_source = KVSource(config, weights, layout, layer_idx)
        self.attn = DeepseekV41Attention(config, weights, layout, layer_idx)
        self.attn_fp8_group_size = self.attn.latent_attention.input_fp8_group_size


def _select_input(x: LinearInput, selection: TokenSelection) -> LinearInput:
    """Selects tokens in both forms, so that attention runs the kernels that the warm-up has compiled."""
    fp8 = x.fp8
    if fp8 is not None:
        values = selection.apply(fp8.values.view(torch.uint8)).view(fp8.values.dtype)
        fp8 = replace(fp8, values=values, scales=selection.apply_to_columns(fp8.scales))
    return LinearInput(selection.apply(x.values), fp8)


class DeepseekV41Model(DeepseekBase):
    """DeepSeek V4.1's text model without its drafter. It implements `Model`."""

    config: DeepseekV41Config

    def __init__(
        self, config: DeepseekV41Config, weights: WeightLoader, layout: KVCacheLayout, bounded_replay: bool
    ) -> None:
        super().__init__(config, weights)
        self.bounded_replay = bounded_replay
        self.host_embedding = EngramTables(config, weights) if config.engram_layers else None
        self.engrams: dict[int, Engram] = {}  # The key is the layer's index.
        if self.host_embedding:
            for layer_idx in sorted(config.engram_layers):
                self.engrams[layer_idx] = Engram(config, weights, self.host_embedding, layer_idx)
        self.layers = [
            DeepseekV41Layer(config, weights, layout, layer_idx) for layer_idx in range(config.num_hidden_layers)
        ]

        # [1, num_hc_gates] float32. A sublayer reads the residual with the mHC gates of the sublayer before it. The
        # first sublayer uses these gates, which select copy 0 alone.
        self.initial_gates = torch.eye(1, config.num_hc_gates, dtype=torch.float32).to(weights.device)

    def iter_forward(self, batch: Batch, aux_hidden_layers: Sequence[int] = ()) -> ForwardPass:
        """Runs all layers, and takes the auxiliary hidden states from the inputs of `aux_hidden_layers`.

        The hidden states are the LM head's normalized input, [num_tokens, hidden_size]. The rows of tokens that the
        decoder skipped hold arbitrary values.
        """
        self.prefetch_experts(batch)
        engram_pass = EngramPass(self.engrams, batch)
        num_unsharded_tokens = len(batch.unsharded.token_ids)
        first_decoder_layer = self.config.first_decoder_layer
        residual = Residual(self.embed_residual(batch.token_ids), self.initial_gates)
        aux_hidden_states = AuxHiddenStates(aux_hidden_layers, batch, residual.get_copies())
        cos_sin_by_ratio = self.rope(batch)
        indexer_result = IndexerResult()

        for layer_idx, layer in enumerate(self.layers):
            if layer_idx:
                yield
            if layer_idx in self.engrams:
                residual.set_copies(engram_pass.add_to(residual.get_copies().contiguous(), layer_idx, batch))
            x = layer.read_attn_input(residual)
            aux_hidden_states.record(layer_idx, residual, batch)

            # A KV source compresses every token, including those that are dropped below.
            kv_task = None
            if layer.kv_source is not None:
                cos_sin = cos_sin_by_ratio[layer.compress_ratio]
                kv_task = layer.kv_source.start(x.values, cos_sin, batch, self.bounded_replay)

            # Each decoder layer drops the tokens that can no longer affect a needed output.
            kept = None
            if layer_idx >= first_decoder_layer:
                lookback = self.config.compute_lookback(layer_idx, self.bounded_replay)
                batch, kept = batch.drop_unneeded(lookback)
            if kept is not None:
                residual.select_tokens(kept)
                if len(kept.indices) == 0:
                    if kv_task is not None:
                        kv_task.join()
                    zeros = x.values.new_zeros(num_unsharded_tokens, self.config.hidden_size)
                    return self._skip_decoder(zeros, len(aux_hidden_layers))
                x = _select_input(x, kept)
                cos_sin_by_ratio = self.rope(batch)
                indexer_result.select_tokens(kept)

            residual.write(layer.attn(x, indexer_result, cos_sin_by_ratio[layer.compress_ratio], batch, kv_task))
            layer.run_ffn(residual, batch)

        return ModelOutput(batch.restore_all_tokens(residual.collapse(self.norm)), aux_hidden_states.values)

    def _skip_decoder(self, zeros: Tensor, num_aux_layers: int) -> ModelOutput:
        """Ends a pass in which no token is needed any more. `zeros` is [num_tokens, hidden_size]."""
        for cached_layer in self.cached_layers:
            cached_layer.skip()
        return ModelOutput(zeros, zeros.repeat(1, num_aux_layers) if num_aux_layers else None)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.head(hidden_states)
