"""What to measure, and the engine that it takes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rorqual.bench.quoting import quote
from rorqual.bench.shapes import BenchCase, BenchRequest
from rorqual.config import EngineConfig
from rorqual.errors import BenchError


@dataclass(frozen=True)
class Options:
    """Named as the flags are."""

    kv_len_jitter: float = 0.5
    kv_init: Literal["random", "zeros"] = "random"
    routing: Literal["auto", "real", "balanced", "zipf"] = "auto"
    exclude_drafter: bool = False
    exclude_sampler: bool = False
    served: bool = False
    iters: int = 20
    samples: int = 5
    profile_dir: Path | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.kv_len_jitter < 1:
            raise BenchError(f"--kv-len-jitter must be at least 0 and below 1, not {self.kv_len_jitter}")
        if self.served and (self.exclude_drafter or self.exclude_sampler):
            raise BenchError("--served times the whole step, so it takes no --exclude-drafter or --exclude-sampler")


@dataclass(frozen=True)
class Sizing:
    """How cases turn into steps."""

    drafts: int  # that the engine is configured for
    replay: int  # tokens that a prefix hit runs again
    served: bool

    def tokens(self, request: BenchRequest) -> int:
        if request.is_decode:
            return 1 + self.drafts if self.served else request.query_len  # a server pads absent drafts
        return request.query_len + (min(self.replay, request.prefix_len) if request.prefix_hit else 0)

    def step_tokens(self, case: BenchCase) -> int:
        return sum(map(self.tokens, case.requests))

    def check(self, case: BenchCase, max_length: int, max_sequences: int | None, max_tokens: int | None) -> None:
        drafts = max(request.num_draft_tokens for request in case.requests)
        for amount, limit, complaint in (
            (max(request.kv_len for request in case.requests), max_length, "kv_len {} exceeds max_model_len {}"),
            (drafts, self.drafts, "num_draft_tokens {} exceeds the {} drafts that --speculative-config gives"),
            (len(case.requests), max_sequences, "its {} requests exceed the {} that can run at once (max_num_seqs)"),
            (self.step_tokens(case), max_tokens, "its {} tokens exceed max_num_batched_tokens {}"),
        ):
            if limit is not None and amount > limit:
                raise BenchError(f"case {quote(case.name)}: {complaint.format(amount, limit)}")

    def engine_for(self, cases: list[BenchCase], config: EngineConfig, server: tuple[int, int]) -> EngineConfig:
        """Limits that the user left open grow to fit the cases. `server` has a server's, for sequences and tokens."""
        sequences = max(len(case.requests) for case in cases)
        sequences = config.max_num_seqs or (max(sequences, server[0]) if self.served else sequences)
        tokens = max(server[1], sequences * (1 + self.drafts), *map(self.step_tokens, cases))
        tokens, eager = config.max_num_batched_tokens or tokens, config.enforce_eager or not self.served
        return replace(config, max_num_seqs=sequences, max_num_batched_tokens=tokens, enforce_eager=eager)
