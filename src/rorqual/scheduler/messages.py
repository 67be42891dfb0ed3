"""What enters and leaves the step loop. All of it can cross a process boundary through msgspec."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

FinishReason = Literal["stop", "length", "error"]


class EngineSamplingParams(msgspec.Struct, frozen=True, kw_only=True):
    """How one sequence draws tokens and when it ends. The sender has checked every value."""

    max_tokens: int  # at least 1; prompt plus max_tokens is within max_model_len
    seed: int = 0  # in [0, 2**63). A token's noise depends on this and its position alone
    is_draft_invariant: bool = False  # its tokens must not depend on drafts, at the cost of accepting fewer
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; at most the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()  # sorted; holds the end-of-sequence ids too, unless they are ignored
    min_tokens: int = 0  # stop tokens cannot be drawn until this many others have been
    logprobs: int | None = None  # alternatives to report at each position
    prompt_logprobs: int | None = None

    def is_stop_token(self, token: int) -> bool:
        index = bisect_left(self.stop_token_ids, token)
        return index < len(self.stop_token_ids) and self.stop_token_ids[index] == token


class OutputConstraints(msgspec.Struct, frozen=True):
    """Which tokens a reply may hold."""

    grammar: str | None = None  # of the answer, in llguidance's Lark
    think_end_id: int | None = None  # the token that ends the reasoning; None if the reply has none
    thinking_token_budget: int | None = None  # tokens before the closer, at most
    think_start_id: int | None = None  # if given, the reply reasons only if this is its first token


class NewSequence(msgspec.Struct, frozen=True):
    seq_id: int  # never reused
    prompt_token_ids: list[int]  # not empty; every id is in the vocabulary
    sampling_params: EngineSamplingParams
    cache_salt: str | None = None
    constraints: OutputConstraints | None = None
    first_choice_id: int | None = None  # the id of the request's first sequence, whose prompt it shares


class NewRequest(msgspec.Struct, frozen=True):
    """The `n` choices of one prompt. They differ only in id and seed, so everything else is sent and held once."""

    prompt_token_ids: list[int]
    sampling_params: EngineSamplingParams  # each choice replaces its seed
    seeds: dict[int, int]  # by sequence id, in the order of the choices
    cache_salt: str | None = None
    constraints: OutputConstraints | None = None

    @classmethod
    def from_sequences(cls, choices: Sequence[NewSequence]) -> "NewRequest":
        first = choices[0]
        seeds = {choice.seq_id: choice.sampling_params.seed for choice in choices}
        return cls(first.prompt_token_ids, first.sampling_params, seeds, first.cache_salt, first.constraints)

    def iter_sequences(self) -> Iterator[NewSequence]:
        """Yields one sequence for each choice. Only the first scores the prompt, as the scores are the same for all."""
        first_choice = next(iter(self.seeds))
        for id, seed in self.seeds.items():
            prompt_logprobs = self.sampling_params.prompt_logprobs if id == first_choice else None
            yield NewSequence(
                seq_id=id,
                prompt_token_ids=self.prompt_token_ids,
                sampling_params=replace(self.sampling_params, seed=seed, prompt_logprobs=prompt_logprobs),
                cache_salt=self.cache_salt,
                constraints=self.constraints,
                first_choice_id=first_choice,
            )


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own distribution at one position, before penalties, bias and temperature."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest
    top_token_ids: list[int]  # likeliest first
    top_logprobs: list[float]


class EngineCoreOutput(msgspec.Struct, frozen=True, array_like=True):
    """What one step added to one sequence. The first update comes with the first token."""

    seq_id: int
    new_token_ids: list[int]  # one or more, unless it failed; a stop token is included
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    logprobs: list[TokenLogprobs] | None = None  # one for each of `tokens`
    prompt_logprobs: list[TokenLogprobs] | None = None  # first update only; for prompt[1:]
    error: str | None = None  # with the reason "error": why it failed
    is_model_error: bool = False  # the error is the model's, such as logits that are not finite, and not the request's


class EngineLimits(msgspec.Struct, frozen=True):
    """What a sender needs in order to check requests."""

    vocab_size: int
    max_model_len: int
    max_logprobs: int
    eos_token_ids: tuple[int, ...]
    block_size: int = 0
    prefix_match_unit: int = 0  # 0: no prefix caching

    def merge_eos_token_ids(self, tokenizers_own: int | None) -> list[int]:
        return sorted({id for id in (*self.eos_token_ids, tokenizers_own) if id is not None and id < self.vocab_size})


class SchedulerStats(msgspec.Struct, frozen=True):
    running: int
    waiting: int
    used_pages: int  # neither free nor evictable
    total_pages: int
    preemptions: int  # since start-up
    steps: int  # since start-up


class SpecDecodeStats(msgspec.Struct):
    """Of drafts, since start-up."""

    verifications: int = 0  # of one sequence's drafts in one step
    drafted: int = 0
    accepted: list[int] = []  # by position among the drafts

    def observe_draft(self, drafted: int, accepted: int) -> None:
        self.verifications += drafted > 0
        self.drafted += drafted
        for position in range(accepted):
            self.accepted[position] += 1


class ExpertCacheStats(msgspec.Struct, frozen=True):
    """Of the cache of experts. The first three count from start-up."""

    hits: int
    misses: int
    fetched_bytes: int
    cached: int  # experts that fit in GPU memory
    total: int


class EngineStats(msgspec.Struct, frozen=True):
    load: SchedulerStats
    steps: dict[str, int]  # by mode, since start-up
    indexed: dict[str, int]  # steps that held a prompt, by the indexer's path
    speculation: SpecDecodeStats
    experts: ExpertCacheStats | None = None
    prefilled: int = 0  # tokens of prompts that were run since start-up, again after a preemption too
    stepped: int = 0  # those, and the tokens and drafts of decodes
