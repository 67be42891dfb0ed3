"""Overrides the routers' choices of experts, because gates with random weights say nothing about real traffic."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.errors import BenchError
from rorqual.models.layers import moe
from rorqual.models.layers.moe import MoE
from rorqual.ops.expert_moves import USAGE_DECAY_ASSIGNMENTS
from rorqual.ops.moe import Router, Routing, route
from rorqual.runner.model_runner import ModelRunner
from rorqual.sizes import round_up

_ZIPF_EXPONENT = 1.25
# The expert cache's usage counts decay. After this many decay periods, its first contents no longer matter.
_NUM_WARM_UP_DECAY_PERIODS = 3


def find_moe_layers(runner: ModelRunner) -> list[MoE]:
    """Returns the target model's MoE layers, followed by the drafter's."""
    layers = [*getattr(runner.step.model, "layers", ()), *getattr(runner.step.drafter, "layers", ())]
    return [layer.ffn for layer in layers if hasattr(layer, "ffn")]


@contextmanager
def record_routing(layers: list[MoE]) -> Iterator[list[list[Tensor]]]:
    """Yields a list for each layer, which receives its [num_tokens, top_k] int32 expert ids in every eager step."""
    recorded: list[list[Tensor]] = [[] for _ in layers]
    recorded_by_router = {id(layer.router): choices for layer, choices in zip(layers, recorded, strict=True)}

    def route_and_record(logits: Tensor, router: Router, batch: Batch) -> Routing:
        routing = route(logits, router, batch)
        recorded_by_router[id(router)].append(routing.topk_indices)
        return routing

    # The layers call `route` through their module, so replacing it there needs no hook in the model.
    vars(moe)["route"] = route_and_record
    try:
        yield recorded
    finally:
        vars(moe)["route"] = route


class SyntheticRouting:
    """Samples each token's experts, and makes the routers use them.

    The gates still run, so their time is measured. Hash-routed layers keep their tables, over which random token ids
    spread evenly. Create this object before any CUDA graph is captured, because the graphs must read its buffer.
    """

    def __init__(self, runner: ModelRunner, mode: str, has_random_weights: bool, seed: int) -> None:
        moe_layers = find_moe_layers(runner)
        if mode in ("balanced", "zipf") and not moe_layers:
            raise BenchError(f"--routing {mode} needs a model with experts")
        score_routed_layers = [layer for layer in moe_layers if layer.router.hash_table is None]
        if mode == "auto":
            mode = "zipf" if has_random_weights and score_routed_layers else "real"
        self.mode = mode
        self.layers = [] if mode == "real" else score_routed_layers

        config = runner.resolved_config
        self._seed = seed
        self._generator = torch.Generator(runner.device).manual_seed(seed)
        self._drafter_tokens_per_seq = config.drafter_shape.tokens_per_pass if config.drafter_shape else 1
        self._max_top_k = max((layer.router.top_k for layer in self.layers), default=0)

        # Each row is one layer's flattened [max_num_tokens, top_k] expert ids, and starts on a 16-byte boundary.
        max_num_tokens = max(config.max_num_batched_tokens, config.max_num_seqs * self._drafter_tokens_per_seq)
        row_len = round_up(max_num_tokens, 4) * self._max_top_k  # Four int32 values take 16 bytes.
        self._expert_ids = torch.zeros(len(self.layers), row_len, dtype=torch.int32, device=runner.device)
        for layer, row in zip(self.layers, self._expert_ids, strict=True):
            forced = row[: max_num_tokens * layer.router.top_k].view(max_num_tokens, -1)
            layer.router = layer.router._replace(forced=forced)
        self.shuffle_popularity()

    def shuffle_popularity(self) -> None:
        """Gives every layer's experts a new order of popularity, which Zipf routing follows."""
        # Each tensor is [num_experts] float32. An expert's Zipf weight is the reciprocal of its value.
        self._inverse_weights: list[Tensor] = []
        for layer in self.layers:
            popularity_ranks = self._sample_uniform(layer.router.num_experts).argsort() + 1
            self._inverse_weights.append(popularity_ranks**_ZIPF_EXPONENT)

    def warm_up_expert_cache(self) -> None:
        """Sends Zipf traffic through the expert cache, without running the model, until it is in steady state."""
        if self.mode != "zipf":
            return
        for layer_idx, layer in enumerate(self.layers):
            if not layer.cached_layer:
                continue
            router = layer.router
            tokens_per_step = max(router.num_experts // 4, 1)
            num_assignments = _NUM_WARM_UP_DECAY_PERIODS * USAGE_DECAY_ASSIGNMENTS * router.num_experts
            for _ in range(0, num_assignments, tokens_per_step * router.top_k):
                local_ids = self._sample_zipf(layer_idx, tokens_per_step).int() - router.local_experts.start
                is_local = (local_ids >= 0) & (local_ids < len(router.local_experts))
                layer.cached_layer.fetch(local_ids.where(is_local, -1))

    def start_case(self, name: str) -> None:
        """Seeds the routing from the case's name, so that it does not depend on the cases that ran before."""
        self._generator.manual_seed(self._seed ^ zlib.crc32(name.encode()))

    def sample(self, num_tokens: int, num_seqs: int) -> Tensor:
        """Returns one step's routing for `apply`, as [num_layers, num_tokens * top_k] int32 expert ids."""
        num_tokens = max(num_tokens, num_seqs * self._drafter_tokens_per_seq)
        expert_ids = self._expert_ids.new_zeros(len(self.layers), num_tokens * self._max_top_k)
        sample_layer = self._sample_zipf if self.mode == "zipf" else self._sample_balanced
        for layer_idx, row in enumerate(expert_ids):
            layer_ids = sample_layer(layer_idx, num_tokens).flatten()
            row[: len(layer_ids)] = layer_ids
        return expert_ids

    def apply(self, expert_ids: Tensor) -> None:
        """Makes the following steps use a routing that `sample` returned."""
        self._expert_ids[:, : expert_ids.shape[1]] = expert_ids

    def _sample_zipf(self, layer_idx: int, num_tokens: int) -> Tensor:
        """Returns [num_tokens, top_k] int64 expert ids, sampled by their Zipf weights without replacement."""
        router = self.layers[layer_idx].router
        # Taking the smallest of exponential variates, each divided by its weight, samples without replacement.
        variates = -self._sample_uniform(num_tokens, router.num_experts).log() * self._inverse_weights[layer_idx]
        return variates.topk(router.top_k, largest=False).indices

    def _sample_balanced(self, layer_idx: int, num_tokens: int) -> Tensor:
        """Returns [num_tokens, top_k] int64 expert ids that load every expert-parallel rank equally.

        Assignments go to the ranks in round-robin order. On each rank, a token takes consecutive experts from a random
        start.
        """
        router = self.layers[layer_idx].router
        experts_per_rank = len(router.local_experts)
        ep_size = router.num_experts // experts_per_rank
        assignments = torch.arange(num_tokens * router.top_k, device=self._expert_ids.device).view(num_tokens, -1)
        ep_ranks = assignments % ep_size  # [num_tokens, top_k]

        # [num_tokens, ep_size]. This is the first local expert that each token takes on each rank.
        starts_by_rank = (self._sample_uniform(num_tokens, ep_size) * experts_per_rank).long()
        offsets = (assignments % router.top_k) // ep_size  # This counts the token's earlier assignments to that rank.
        local_ids = (starts_by_rank.gather(1, ep_ranks) + offsets) % experts_per_rank
        return ep_ranks * experts_per_rank + local_ids

    def _sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._expert_ids.device)
