"""What `LLM` returns. Names are vLLM's."""

from dataclasses import dataclass

from rorqual.scheduler.messages import FinishReason, TokenLogprobs
from rorqual.text.tokenizer import Tokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # a stop token is included
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None  # the caller's stop token or stop string that ended it


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # nothing predicts the first token, so entry 0 is None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def build_logprob_dict(position: TokenLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The actual token first, then the likeliest others."""
    scores = {position.token_id: (position.logprob, position.rank)}
    for rank, (token, logprob) in enumerate(zip(position.top_token_ids, position.top_logprobs, strict=True), 1):
        scores.setdefault(token, (logprob, rank))
    return {
        token: Logprob(logprob, rank, tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else None)
        for token, (logprob, rank) in scores.items()
    }
