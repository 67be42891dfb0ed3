"""The results that `LLM` returns. The classes and their fields have vLLM's names."""

from dataclasses import dataclass

from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import ChoiceOutput
from rorqual.scheduler.messages import FinishReason, TokenLogprobs
from rorqual.text.tokenizer import Tokenizer


@dataclass
class Logprob:
    """The log-probability of one token at one position, before penalties, logit bias and temperature.

    Attributes:
        logprob: The natural logarithm of the token's probability.
        rank: The token's rank in the vocabulary at this position. The likeliest token has rank 1.
        decoded_token: The token's text, or None without a tokenizer or with `detokenize=False`.
    """

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class CompletionOutput:
    """One of the `n` completions of a prompt.

    Attributes:
        index: The position of this completion among the `n`.
        text: The generated text. It is empty without a tokenizer or with `detokenize=False`.
        token_ids: The generated tokens, including the stop token if one ended the completion.
        cumulative_logprob: The sum of the generated tokens' log-probabilities, if `logprobs` was requested.
        logprobs: If requested, one dict for each generated token. It maps that token's id, and the ids of the
            likeliest tokens, to their `Logprob`.
        finish_reason: "stop" for a stop token or stop string, "length" for `max_tokens` or a full context, and "error"
            if the grammar failed or the model's logits were not finite.
        stop_reason: The stop string or the member of `stop_token_ids` that ended the completion, or the message of its
            error. Otherwise it is None, as it is after an end-of-sequence token.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None


@dataclass
class RequestOutput:
    """The result of one prompt.

    Attributes:
        request_id: An id that is unique among the requests of one `LLM`.
        prompt: The prompt's text, or None if it was given as token ids. For a chat, this is the rendered conversation.
        prompt_token_ids: The prompt's tokens.
        prompt_logprobs: If requested, one dict for each prompt token, as in `CompletionOutput.logprobs`. Entry 0 is
            None, because the model does not predict the first token.
        outputs: The `n` completions.
        num_cached_tokens: The number of prompt tokens that were found in the prefix cache.
        finished: Always True, because `LLM` returns only finished requests.
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def build_request_output(request: Request, tokenizer: Tokenizer | None) -> RequestOutput:
    """Converts a finished request to its public result."""
    if not request.params.detokenize:
        tokenizer = None

    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    if request.params.prompt_logprobs is not None:
        prompt_logprobs = [None]
        prompt_logprobs += [build_logprob_dict(position, tokenizer) for position in request.prompt_logprobs or ()]

    first_choice = request.choices[0]
    outputs = [_build_completion(index, choice.output, tokenizer) for index, choice in enumerate(request.choices)]
    return RequestOutput(
        request_id=str(first_choice.sequence.seq_id),
        prompt=request.prompt.text,
        prompt_token_ids=request.prompt.token_ids,
        prompt_logprobs=prompt_logprobs,
        outputs=outputs,
        num_cached_tokens=first_choice.num_cached_tokens,
    )


def build_logprob_dict(position: TokenLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """Returns the logprobs of one position by token id, with the actual token first and then the likeliest others."""

    def build_logprob(token_id: int, logprob: float, rank: int) -> Logprob:
        decoded_token = tokenizer.token_bytes(token_id).decode(errors="replace") if tokenizer else None
        return Logprob(logprob, rank, decoded_token)

    logprobs = {position.token_id: build_logprob(position.token_id, position.logprob, position.rank)}
    top_tokens = zip(position.top_token_ids, position.top_logprobs, strict=True)
    for rank, (token_id, logprob) in enumerate(top_tokens, start=1):
        if token_id not in logprobs:
            logprobs[token_id] = build_logprob(token_id, logprob, rank)
    return logprobs


def _build_completion(index: int, output: ChoiceOutput, tokenizer: Tokenizer | None) -> CompletionOutput:
    return CompletionOutput(
        index=index,
        text=output.text,
        token_ids=output.token_ids,
        cumulative_logprob=sum(position.logprob for position in output.logprobs) if output.logprobs else None,
        logprobs=[build_logprob_dict(position, tokenizer) for position in output.logprobs] or None,
        finish_reason=output.finish_reason,
        stop_reason=output.error or output.stop_reason,
    )
