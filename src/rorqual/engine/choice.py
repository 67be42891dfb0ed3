"""Follows one sequence's updates and makes a reply of them."""

from dataclasses import dataclass, field

from rorqual.engine.sampling_params import SamplingParams
from rorqual.scheduler.messages import FinishReason, NewSequence, TokenLogprobs, Update
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.replies import Part, ReplyParser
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
    error: str | None = None  # with the reason "error"
    model_fault: bool = False  # the error is the model's, such as logits that are not finite, and not the request's
    parts: list[Part] = field(default_factory=list)  # `text` is their content
    reasoning_tokens: int = 0
    content_logprobs: list[TokenLogprobs] = field(default_factory=list)  # `logprobs` without reasoning and calls

    @property
    def has_calls(self) -> bool:
        return Part("end") in self.parts


class Choice:
    """One of a request's `n` replies. It takes tokens one by one, so how a step groups them changes nothing."""

    def __init__(
        self, sequence: NewSequence, params: SamplingParams, tokenizer: Tokenizer | None, max_tokens: int
    ) -> None:
        self.sequence = sequence
        self.reply = Reply()
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # only a request's first choice gets them
        self.parser: ReplyParser | None = None  # for a chat; without one, the whole reply is content
        self._params = params
        self._max_tokens = max_tokens
        self._detokenizer = Detokenizer(tokenizer, sequence.prompt, params.skip_special_tokens) if tokenizer else None
        self._stop_strings = StopStrings(params.stop_strings, params.include_stop_str_in_output)
        self._characters = 0  # decoded so far, held back or not
        self._in_call = False
        self._unplaced: list[TokenLogprobs] = []  # of tokens whose text is held back

    def advance(self, update: Update) -> Reply:
        """Returns what is new. If that has a finish reason and the update has none, the caller aborts the sequence."""
        whole, new = self.reply, Reply()
        if not whole.token_ids:
            self.num_cached_tokens, self.prompt_logprobs = update.num_cached_tokens, update.prompt_logprobs
        for n, token in enumerate(update.tokens[: self._max_tokens - len(whole.token_ids)]):
            before, was_thinking = len(new.parts), self.parser and self.parser.thinking
            self._take(token, new)
            if update.logprobs and self.parser and not was_thinking:
                self._place(update.logprobs[n], new.parts[before:], new)
            if new.finish_reason:
                break
        if update.error and not new.finish_reason:
            new.finish_reason = "error"
            new.error = whole.error = update.error
            new.model_fault = whole.model_fault = update.model_fault
        elif not new.finish_reason:
            new.finish_reason = "length" if len(whole.token_ids) == self._max_tokens else update.finish_reason
        if new.finish_reason and not isinstance(new.stop_reason, str) and self._detokenizer:
            self._finish(self._detokenizer.flush(), new)
        new.logprobs = (update.logprobs or [])[: len(new.token_ids)]

        whole.text += new.text
        whole.parts += new.parts
        whole.reasoning_tokens += new.reasoning_tokens
        whole.content_logprobs += new.content_logprobs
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
            self._release(self.parser.push(token, text) if self.parser else [Part("content", text)], new)
            if self.parser:
                new.reasoning_tokens += self.parser.thinking
                new.finish_reason = "stop" if self.parser.done else new.finish_reason

    def _place(self, score: TokenLogprobs, released: list[Part], new: Reply) -> None:
        self._unplaced.append(score)
        if released:
            new.content_logprobs += self._unplaced if released[0].kind == "content" else []
            self._unplaced = []

    def _finish(self, rest: str, new: Reply) -> None:
        if self.parser:
            self._release(self.parser.finish(new.finish_reason != "stop", rest), new)
        if not isinstance(new.stop_reason, str):
            _add(Part("content", self._stop_strings.flush() + ("" if self.parser else rest)), new)
        if self._in_call and new.finish_reason == "stop":
            new.finish_reason = "length"  # the one sign by which clients know that a call is unfinished

    def _release(self, parts: list[Part], new: Reply) -> None:
        """Stop strings act on the content alone."""
        may_stop = len(self.reply.token_ids) > self._params.min_tokens
        for part in parts:
            if part.kind != "content":
                self._in_call = part.kind in ("name", "arguments")
                _add(Part("content", self._stop_strings.flush()), new)
                _add(part, new)
                continue
            text, stop = self._stop_strings.push(part.text, may_stop)
            _add(Part("content", text), new)
            if stop is not None:
                new.finish_reason, new.stop_reason = "stop", stop
                return


def _add(part: Part, reply: Reply) -> None:
    if part.kind == "content":
        reply.text += part.text
    if part != ("content", ""):
        reply.parts.append(part)
