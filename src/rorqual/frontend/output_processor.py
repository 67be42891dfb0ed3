"""Follows one sequence's updates and makes a reply of them."""

from dataclasses import dataclass

import msgspec

from rorqual.frontend.sampling_params import SamplingParams
from rorqual.scheduler.messages import FinishReason, NewSequence, TokenLogprobs, Update
from rorqual.text.chat.output_parser import Part, ReplyParser, merge_parts
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.stop_strings import StopIndex, StopStrings
from rorqual.text.tokenizer import Tokenizer

_LOOSE_PARTS = 256  # a whole reply merges its parts this often, or the garbage collector would walk one for each token


class Reply(msgspec.Struct):
    """A choice's whole output, or the part that some consecutive updates added."""

    token_ids: list[int] = []
    offsets: list[int] = []  # with `logprobs`: where each token starts in the whole text
    logprobs: list[TokenLogprobs] = []  # empty unless asked for
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    error: str | None = None  # with the reason "error"
    model_fault: bool = False  # the error is the model's, such as logits that are not finite, and not the request's
    parts: list[Part] = []
    reasoning_tokens: int = 0
    # `logprobs` without reasoning and calls, each with the number of calls that began before its text.
    content_logprobs: list[tuple[int, TokenLogprobs]] = []

    @property
    def text(self) -> str:
        """The content. It is joined anew each time, so do not ask a whole reply for it after every token."""
        return "".join([text for kind, text in self.parts if kind == "content"])

    @property
    def has_calls(self) -> bool:
        return Part("end") in self.parts

    def extend(self, later: "Reply", with_logprobs: bool = True) -> None:
        self.token_ids += later.token_ids
        self.parts += later.parts
        self.reasoning_tokens += later.reasoning_tokens
        if later.logprobs and with_logprobs:
            self.offsets += later.offsets
            self.logprobs += later.logprobs
            self.content_logprobs += later.content_logprobs
        if later.finish_reason:
            self.finish_reason = later.finish_reason
            self.stop_reason = later.stop_reason
            self.error = later.error
            self.model_fault = later.model_fault


@dataclass(frozen=True)
class Stops:
    """What ends a reply early. It is built once, for all the prompts and choices that have the same parameters."""

    strings: StopIndex
    token_ids: frozenset[int]  # with the end-of-sequence ids, unless they are ignored
    callers_ids: frozenset[int]  # only these are reported as a `stop_reason`


class Choice:
    """One of a request's `n` replies. It takes tokens one by one, so how a step groups them changes nothing."""

    def __init__(
        self, sequence: NewSequence, params: SamplingParams, stops: Stops, tokenizer: Tokenizer | None, max_tokens: int
    ) -> None:
        self.sequence = sequence
        self.reply = Reply()
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # only a request's first choice gets them
        self.parser: ReplyParser | None = None  # for a chat; without one, the whole reply is content
        self.keeps_logprobs = True  # in `reply`; a stream has no use for them once they are sent
        self._params = params
        self._stops = stops
        self._max_tokens = max_tokens
        self._detokenizer = Detokenizer(tokenizer, sequence.prompt, params.skip_special_tokens) if tokenizer else None
        self._stop_strings = StopStrings(stops.strings, params.include_stop_str_in_output)
        self._has_stop_strings = bool(params.stop)
        self._generated = 0  # tokens taken so far
        self._characters = 0  # decoded so far, held back or not
        self._merged_parts = 0  # at the start of `reply.parts`
        self._in_call = False
        self._calls = 0  # that have begun; counted only with `logprobs`
        self._unplaced: list[TokenLogprobs] = []  # of tokens whose text is held back

    def advance(self, update: Update) -> Reply:
        """Returns what is new. If that has a finish reason and the update has none, the caller aborts the sequence."""
        new = Reply()
        if not self._generated:
            self.num_cached_tokens = update.num_cached_tokens
            self.prompt_logprobs = update.prompt_logprobs
        for token in update.tokens:
            if new.finish_reason or self._generated == self._max_tokens:
                break
            if update.logprobs:
                self._take_scored(update.logprobs[len(new.token_ids)], token, new)
            else:
                self._take(token, new)
        if update.error and not new.finish_reason:
            new.finish_reason = "error"
            new.error = update.error
            new.model_fault = update.model_fault
        elif not new.finish_reason:
            new.finish_reason = "length" if self._generated == self._max_tokens else update.finish_reason
        if new.finish_reason and not isinstance(new.stop_reason, str) and self._detokenizer:
            self._finish(self._detokenizer.flush(), new)

        self.reply.extend(new, self.keeps_logprobs)
        parts = self.reply.parts
        if len(parts) > self._merged_parts + _LOOSE_PARTS:
            parts[self._merged_parts :] = merge_parts(parts[self._merged_parts :])
            self._merged_parts = len(parts)
        return new

    def _take(self, token: int, new: Reply) -> None:
        self._generated += 1
        new.token_ids.append(token)
        if token in self._stops.token_ids:
            new.finish_reason = "stop"
            new.stop_reason = token if token in self._stops.callers_ids else None
            if not self._params.include_stop_str_in_output:
                return
        if self._detokenizer:
            text = self._detokenizer.push(token)
            self._characters += len(text)
            self._release(self.parser.push(token, text) if self.parser else [Part("content", text)], new)
            if self.parser:
                new.reasoning_tokens += self.parser.thinking
                new.finish_reason = "stop" if self.parser.done else new.finish_reason

    def _take_scored(self, score: TokenLogprobs, token: int, new: Reply) -> None:
        before = len(new.parts)
        in_answer = self.parser is not None and not self.parser.thinking
        new.offsets.append(self._characters)
        new.logprobs.append(score)
        self._take(token, new)
        if in_answer:
            if token not in self._stops.token_ids:
                self._unplaced.append(score)
            self._place(new.parts[before:], new)

    def _place(self, released: list[Part], new: Reply) -> None:
        """The scores of tokens that were held back go with the parts that they became."""
        if not released:
            return
        if released[0].kind == "content":
            new.content_logprobs += [(self._calls, each) for each in self._unplaced]
        self._calls += sum(part.kind == "name" for part in released)
        self._unplaced = []

    def _finish(self, rest: str, new: Reply) -> None:
        before = len(new.parts)
        if self.parser:
            self._release(self.parser.finish(new.finish_reason != "stop", rest), new)
        if not isinstance(new.stop_reason, str):
            _add_content(self._stop_strings.flush() + ("" if self.parser else rest), new)
        if self._unplaced:
            self._place(new.parts[before:], new)
        if self._in_call and new.finish_reason == "stop":
            new.finish_reason = "length"  # the one sign by which clients know that a call is unfinished

    def _release(self, parts: list[Part], new: Reply) -> None:
        """Stop strings act on the content alone."""
        for part in parts:
            if part.kind != "content":
                self._in_call = part.kind in ("name", "arguments")
                if self._has_stop_strings:
                    _add_content(self._stop_strings.flush(), new)
                new.parts.append(part)
            elif self._has_stop_strings:
                text, stop = self._stop_strings.push(part.text, self._generated > self._params.min_tokens)
                _add_content(text, new)
                if stop is not None:
                    new.finish_reason, new.stop_reason = "stop", stop
                    return
            elif part.text:
                new.parts.append(part)


def _add_content(text: str, reply: Reply) -> None:
    if text:
        reply.parts.append(Part("content", text))
