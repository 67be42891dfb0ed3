"""The benchmark's options, and the engine limits that its cases need."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rorqual.bench.quoting import quote
from rorqual.bench.shapes import BenchCase, BenchRequest
from rorqual.config import EngineConfig
from rorqual.errors import BenchError


@dataclass(frozen=True)
class ForwardOptions:
    """The options of `bench forward`. Each field has the name of its flag, and is saved in the result file."""

    kv_len_jitter: float = 0.5
    kv_init: Literal["random", "zeros"] = "random"
    routing: Literal["auto", "real", "balanced", "zipf"] = "auto"
    reshuffle_routing: bool = False
    disable_decoder_skip: bool = False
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
class CaseSizer:
    """Counts the tokens that a case's step runs, and compares cases with an engine's limits."""

    num_speculative_tokens: int
    bounded_replay_len: int  # A prefix hit runs this many of its cached tokens again. It is 0 without bounded replay.
    served: bool

    def count_request_tokens(self, request: BenchRequest) -> int:
        if request.is_decode and self.served:
            # A server pads every decode to the configured number of drafts.
            return 1 + self.num_speculative_tokens
        if request.prefix_hit:
            return request.query_len + min(self.bounded_replay_len, request.prefix_len)
        return request.query_len

    def count_step_tokens(self, case: BenchCase) -> int:
        return sum(self.count_request_tokens(request) for request in case.requests)

    def check_limits(
        self, case: BenchCase, max_model_len: int, max_num_seqs: int | None, max_num_batched_tokens: int | None
    ) -> None:
        """Raises `BenchError` if the case exceeds a limit. A limit of None can still grow to fit the case."""
        kv_len = max(request.kv_len for request in case.requests)
        num_draft_tokens = max(request.num_draft_tokens for request in case.requests)
        num_seqs = len(case.requests)
        num_tokens = self.count_step_tokens(case)

        if kv_len > max_model_len:
            problem = f"kv_len {kv_len} exceeds max_model_len {max_model_len}"
        elif num_draft_tokens > self.num_speculative_tokens:
            problem = (
                f"num_draft_tokens {num_draft_tokens} exceeds the {self.num_speculative_tokens} drafts "
                "that --speculative-config gives"
            )
        elif max_num_seqs is not None and num_seqs > max_num_seqs:
            problem = f"its {num_seqs} requests exceed the {max_num_seqs} that can run at once (max_num_seqs)"
        elif max_num_batched_tokens is not None and num_tokens > max_num_batched_tokens:
            problem = f"its {num_tokens} tokens exceed max_num_batched_tokens {max_num_batched_tokens}"
        else:
            return
        raise BenchError(f"case {quote(case.name)}: {problem}")

    def fit_engine_config(
        self, config: EngineConfig, cases: list[BenchCase], default_max_num_seqs: int, default_max_num_tokens: int
    ) -> EngineConfig:
        """Raises the limits that the user did not set until every case fits. The defaults are those of a server."""
        num_seqs = max(len(case.requests) for case in cases)
        if self.served:
            num_seqs = max(num_seqs, default_max_num_seqs)
        max_num_seqs = config.max_num_seqs or num_seqs

        num_decode_tokens = max_num_seqs * (1 + self.num_speculative_tokens)
        num_case_tokens = max(self.count_step_tokens(case) for case in cases)
        num_tokens = max(default_max_num_tokens, num_decode_tokens, num_case_tokens)
        return replace(
            config,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens or num_tokens,
            # Without --served, the benchmark captures its own graph for each case.
            enforce_eager=config.enforce_eager or not self.served,
        )
