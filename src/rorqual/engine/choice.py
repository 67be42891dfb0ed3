"""Follows one sequence's updates and makes a reply of them."""

from dataclasses import dataclass, field

from rorqual.engine.sampling_params import SamplingParams
from rorqual.scheduler.messages import FinishReason, NewSequence, TokenLogprobs, Update
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.stop_strings import StopStrings
from rorqual.text.tokenizer import Tokenizer


@dataclass
class Reply:
    """A choice's whole output, or the part that one update added."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the whole text
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # empty unless asked for
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


class Choice:
    """One of a request's `n` replies. It takes tokens one by one, so how a step groups them changes nothing."""

    def __init__(
        self, sequence: NewSequence, params: SamplingParams, tokenizer: Tokenizer | None, max_tokens: int
    ) -> None:
        self.sequence = sequence
        self.reply = Reply()
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self._params = params
        self._max_tokens = max_tokens
        self._detokenizer = Detokenizer(tokenizer, sequence.prompt, params.skip_special_tokens) if tokenizer else None
        self._stop_strings = StopStrings(params.stop_strings, params.include_stop_str_in_output)
        self._characters = 0  # decoded so far, held back or not

    def advance(self, update: Update) -> Reply:
        """Returns what is new. If that has a finish reason and the update has none, the caller aborts the sequence."""
        whole, new = self.reply, Reply()
        if not whole.token_ids:
            self.num_cached_tokens, self.prompt_logprobs = update.num_cached_tokens, update.prompt_logprobs
        for token in update.tokens[: self._max_tokens - len(whole.token_ids)]:
            self._take(token, new)
            if new.finish_reason:
                break
        if not new.finish_reason:
            new.finish_reason = "length" if len(whole.token_ids) == self._max_tokens else update.finish_reason
        if new.finish_reason and not isinstance(new.stop_reason, str) and self._detokenizer:
            new.text += self._stop_strings.flush() + self._detokenizer.flush()
        new.logprobs = (update.logprobs or [])[: len(new.token_ids)]

        whole.text += new.text
        whole.offsets += new.offsets
        whole.logprobs += new.logprobs
        whole.finish_reason, whole.stop_reason = new.finish_reason, new.stop_reason
        return new

    def _take(self, token: int, new: Reply) -> None:
        self.reply.token_ids.append(token)
        new.token_ids.append(token)
        new.offsets.append(self._characters)
        if token in self.sequence.sampling.stop_token_ids:
            new.finish_reason = "stop"
            new.stop_reason = token if token in (self._params.stop_token_ids or ()) else None
            if not self._params.include_stop_str_in_output:
                return
        if self._detokenizer:
            text = self._detokenizer.push(token)
            self._characters += len(text)
            text, stop = self._stop_strings.push(text, may_stop=len(self.reply.token_ids) > self._params.min_tokens)
            new.text += text
            if stop is not None:
                new.finish_reason, new.stop_reason = "stop", stop
