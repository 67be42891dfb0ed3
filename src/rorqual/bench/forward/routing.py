"""Overrules the routers' choices, since random gates say nothing of real traffic."""

import zlib

import torch
from torch import Tensor

from rorqual.errors import BenchError
from rorqual.models.layers.moe import MoE
from rorqual.ops.expert_moves import USAGE_DECAY_ASSIGNMENTS
from rorqual.runner.model_runner import ModelRunner

_ZIPF_EXPONENT = 1.25
_WARM_MEMORIES = 3


def mixtures(runner: ModelRunner) -> list[MoE]:
    """The trunk's, then the drafter's."""
    blocks = [*getattr(runner.step.model, "layers", ()), *getattr(runner.step.drafter, "layers", ())]
    return [block.ffn for block in blocks if hasattr(block, "ffn")]


class Routing:
    """The gates still run. Hash-routed layers keep their tables, which random token ids spread evenly.

    Make it before any graph is captured: graphs read `table`, whose entries may then change.
    """

    def __init__(self, runner: ModelRunner, mode: str, random_weights: bool, seed: int) -> None:
        self.layers = [moe for moe in mixtures(runner) if moe.router.hash_table is None]
        if mode in ("balanced", "zipf") and not mixtures(runner):
            raise BenchError(f"--routing {mode} needs a model with experts")
        self.mode = mode if mode != "auto" else "zipf" if random_weights and self.layers else "real"
        self.layers = [] if self.mode == "real" else self.layers
        settings, self.seed = runner.resolved_config, seed
        self.rows = settings.drafter_shape.tokens_per_pass if settings.drafter_shape else 1
        tokens = max(settings.max_num_batched_tokens, settings.max_num_seqs * self.rows)
        self.choices = max((moe.router.top_k for moe in self.layers), default=0)
        # A layer's row is its flat [tokens, choices], on 16 bytes.
        self.table = torch.zeros(
            len(self.layers), 4 * -(-tokens // 4) * self.choices, dtype=torch.int32, device=runner.device
        )
        self.generator = torch.Generator(runner.device).manual_seed(seed)
        for moe, row in zip(self.layers, self.table, strict=True):
            moe.router = moe.router._replace(forced=row[: tokens * moe.router.top_k].view(tokens, -1))
        self.shuffle()

    def shuffle(self) -> None:
        """Makes other experts popular."""
        self.rarity = [(self._random(moe.router.num_experts).argsort() + 1) ** _ZIPF_EXPONENT for moe in self.layers]

    def warm_cache(self) -> None:
        """Sends this traffic through an expert cache alone, until what it keeps no longer depends on how it began."""
        for index, moe in enumerate(self.layers if self.mode == "zipf" else ()):
            if moe.cached_layer:
                tokens, held = max(moe.router.num_experts // 4, 1), moe.router.local_experts
                for _ in range(
                    0, _WARM_MEMORIES * USAGE_DECAY_ASSIGNMENTS * moe.router.num_experts, tokens * moe.router.top_k
                ):
                    own = self._popular(index, tokens).int() - held.start
                    moe.cached_layer.fetch(own.where((own >= 0) & (own < len(held)), -1))

    def start_case(self, name: str) -> None:
        """So that a case's draws do not depend on the cases before it."""
        self.generator.manual_seed(self.seed ^ zlib.crc32(name.encode()))

    def draw(self, tokens: int, sequences: int) -> Tensor:
        """For `apply`."""
        tokens = max(tokens, sequences * self.rows)
        drawn = self.table.new_zeros(len(self.layers), tokens * self.choices)
        for index, (moe, row) in enumerate(zip(self.layers, drawn, strict=True)):
            choices = moe.router.top_k
            if self.mode == "zipf":
                experts = self._popular(index, tokens)
            else:
                held = len(moe.router.local_experts)  # slots take turns among the ranks, and are consecutive within one
                ranks, slots = (
                    moe.router.num_experts // held,
                    torch.arange(tokens * choices, device=row.device).view(tokens, -1),
                )
                first = (self._random(tokens, ranks) * held).long().gather(1, slots % ranks)
                experts = slots % ranks * held + (first + slots % choices // ranks) % held
            row[: tokens * choices] = experts.flatten()
        return drawn

    def apply(self, drawn: Tensor) -> None:
        self.table[:, : drawn.shape[1]] = drawn

    def _popular(self, index: int, tokens: int) -> Tensor:
        """The first arrivals in an exponential race are a draw without replacement."""
        router = self.layers[index].router
        arrivals = -self._random(tokens, router.num_experts).log() * self.rarity[index]
        return arrivals.topk(router.top_k, largest=False).indices

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.table.device)
