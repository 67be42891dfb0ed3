"""DSpark, the drafter of DeepSeek V4.1 and of V4's later releases, which drafts all its tokens in one pass."""

import logging

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import SpeculativeConfig
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.deepseek.base import DeepseekBase
from rorqual.models.deepseek.sizes import build_attention_sizes
from rorqual.models.drafters.context import DraftContext
from rorqual.models.drafters.draft_layer import DraftLayer
from rorqual.models.interface import ModelOutput
from rorqual.models.layers.mhc import Residual, load_hyper_connection
from rorqual.ops.linear import linear
from rorqual.ops.norm import rms_norm
from rorqual.ops.sampling import NO_TOKEN, MarkovHead, sample_markov_drafts

logger = logging.getLogger(__name__)


class DSparkDrafter:
    """Drafts from one pass over a chunk of `dspark_block_size` tokens: the last sampled token, then noise tokens.

    Each row of that chunk gives the base logits of one draft. A low-rank Markov head then adds a term that depends on
    the token before the draft, so only that head and sampling run once per draft.
    """

    needs_next_token = False

    def __init__(
        self,
        target: DeepseekBase,
        weights: WeightLoader,
        layout: KVCacheLayout,
        speculation: SpeculativeConfig,
        initial_gates: Tensor | None = None,
    ) -> None:
        """Loads the drafter of the `target` model.

        V4.1 passes its `initial_gates`, [1, num_hc_gates] float32. Its sublayers and its LM head all read the residual
        with the gates of the sublayer before, so it has no `hc_head`.
        """
        config = target.config
        self.config = config
        self.target = target
        self.initial_gates = initial_gates
        self.min_confidence = speculation.min_confidence

        # An override of `num_hidden_layers` may have dropped some of the layers that DSpark reads.
        last_target_layer_idx = config.num_hidden_layers - 1
        self.aux_hidden_layers = [min(layer_idx, last_target_layer_idx) for layer_idx in config.dspark_target_layer_ids]
        if self.aux_hidden_layers != config.dspark_target_layer_ids:
            logger.warning(
                "DSpark reads layers that this model lacks. The last layer replaces them, so drafts are poor"
            )

        self.main_proj = weights.load_linear("mtp.0.main_proj")
        self.main_norm = weights.load_norm("mtp.0.main_norm", config.rms_norm_eps)

        # Every row of the chunk attends to the same keys: the window before the chunk, and the whole chunk.
        attention_sizes = build_attention_sizes(config, config.num_hidden_layers)._replace(
            sliding_window=config.sliding_window + config.dspark_block_size,
            is_causal=False,
        )
        self.layers = [
            DraftLayer(config, weights, layout, attention_sizes, draft_layer_idx)
            for draft_layer_idx in range(config.num_draft_layers)
        ]

        # The checkpoint stores the heads with the last layer.
        prefix = f"mtp.{config.num_draft_layers - 1}"
        self.hc_head = None
        if initial_gates is None:
            self.hc_head = load_hyper_connection(weights, f"{prefix}.hc_head", config.hc_eps, config.hc_sinkhorn_iters)
        self.norm = weights.load_norm(f"{prefix}.norm", config.rms_norm_eps)
        embed_name, head_name = config.markov_weight_names
        self.markov_head = MarkovHead(
            embeddings=weights.load_tensor(f"{prefix}.markov_head.{embed_name}.weight", weights.dtype),
            projection=weights.load_tensor(f"{prefix}.markov_head.{head_name}.weight", weights.dtype),
        )
        # [hidden_size + dspark_markov_rank] float32
        self.confidence_head = weights.load_tensor(f"{prefix}.confidence_head.proj.weight")[0]

    def observe(self, output: ModelOutput, batch: Batch) -> None:
        """Writes every layer's sliding window from the target model's auxiliary hidden states. No layer runs."""
        assert output.aux_hidden_states is not None
        aux_hidden_states, batch = self.layers[0].select_cached_tokens(output.aux_hidden_states, batch)
        context = linear(aux_hidden_states, self.main_proj)
        context = rms_norm(context, self.main_norm)
        cos_sin = self.target.rope.compute_window_cos_sin(batch.positions)
        for layer in self.layers:
            layer.attn.write_window(context, cos_sin, batch)

    def propose(self, hidden_states: Tensor, context: DraftContext) -> Tensor:
        """Drafts for each sequence, and replaces the drafts that fall below `min_confidence` with `NO_TOKEN`."""
        num_seqs = len(hidden_states)
        block_size = self.config.dspark_block_size
        batch = context.build_batch(block_size, filler_id=self.config.dspark_noise_token_id)
        residual = self._run_layers(batch)
        x = residual.collapse(self.norm) if self.hc_head is None else residual.read(self.hc_head, self.norm).values
        gates = residual.get_gates()

        x = x.view(num_seqs, block_size, -1)[:, : context.num_drafts].flatten(0, 1).contiguous()
        base_logits = self.target.head(x).view(num_seqs, context.num_drafts, -1)
        sampled_ids = batch.token_ids[::block_size]
        draft_ids = sample_markov_drafts(
            base_logits, context.seq_indices, sampled_ids, self.markov_head, context.sampler
        )
        if not self.min_confidence:
            return draft_ids

        # A draft's confidence depends only on earlier tokens, so dropping drafts by it keeps sampling exact.
        previous_ids = torch.cat((sampled_ids[:, None], draft_ids[:, :-1]), dim=1)
        confidence_logits = self.compute_confidence(residual.get_copies(), gates, previous_ids)
        acceptance_probs = confidence_logits.sigmoid().cumprod(dim=1)
        return draft_ids.where(acceptance_probs >= self.min_confidence, NO_TOKEN)

    def _run_layers(self, batch: Batch) -> Residual:
        """Returns the final residual, for a batch of one chunk per sequence."""
        residual = Residual(self.target.embed_residual(batch.token_ids), self.initial_gates)
        cos_sin = self.target.rope.compute_window_cos_sin(batch.positions)
        for layer in self.layers:
            layer(residual, cos_sin, batch)
        return residual

    def compute_confidence(self, residual: Tensor, gates: Tensor, previous_ids: Tensor) -> Tensor:
        """Returns the logit of the probability that each draft is accepted, given that those before it are.

        Args:
            residual: [num_seqs * dspark_block_size, hc_mult, hidden_size], after the last layer.
            gates: [num_seqs * dspark_block_size, at least hc_mult] float32, with which the LM head reads the residual.
            previous_ids: [num_seqs, num_drafts] int32, the token before each draft.

        Returns:
            [num_seqs, num_drafts] float32.
        """
        # This is the LM head's input before its norm.
        pre_gates = gates[:, : self.config.hc_mult, None]
        x = (pre_gates * residual).sum(dim=1).to(residual.dtype)
        x = x.view(len(previous_ids), -1, self.config.hidden_size)[:, : previous_ids.shape[1]]
        features = torch.cat((x, self.markov_head.embeddings[previous_ids]), dim=2)
        return (features.float() * self.confidence_head).sum(dim=2)
