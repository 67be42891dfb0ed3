"""Follows one sequence's updates and makes a reply of them."""

from dataclasses import dataclass

import msgspec

from rorqual.frontend.sampling_params import SamplingParams
from rorqual.scheduler.messages import EngineCoreOutput, FinishReason, NewSequence, TokenLogprobs
from rorqual.text.chat.output_parser import OutputParser, OutputPart, merge_parts
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.stop_strings import StopStringIndex, StopStringMatcher
from rorqual.text.tokenizer import Tokenizer

_MAX_UNMERGED_PARTS = (
    256  # a whole reply merges its parts this often, or the garbage collector would walk one for each token
)


class ChoiceOutput(msgspec.Struct):
    """A choice's whole output, or the part that some consecutive updates added."""

    token_ids: list[int] = []
    text_offsets: list[int] = []  # with `logprobs`: where each token starts in the whole text
    logprobs: list[TokenLogprobs] = []  # empty unless asked for
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    error: str | None = None  # with the reason "error"
    is_model_error: bool = False  # the error is the model's, such as logits that are not finite, and not the request's
    parts: list[OutputPart] = []
    num_reasoning_tokens: int = 0
    # `logprobs` without reasoning and calls, each with the number of calls that began before its text.
    content_logprobs: list[tuple[int, TokenLogprobs]] = []

    @property
    def text(self) -> str:
        """The content. It is joined anew each time, so do not ask a whole reply for it after every token."""
        return "".join([text for kind, text in self.parts if kind == "content"])

    @property
    def has_tool_calls(self) -> bool:
        return OutputPart("end") in self.parts

    def extend(self, later: "ChoiceOutput", with_logprobs: bool = True) -> None:
        self.token_ids += later.token_ids
        self.parts += later.parts
        self.num_reasoning_tokens += later.num_reasoning_tokens
        if later.logprobs and with_logprobs:
            self.text_offsets += later.text_offsets
            self.logprobs += later.logprobs
            self.content_logprobs += later.content_logprobs
        if later.finish_reason:
            self.finish_reason = later.finish_reason
            self.stop_reason = later.stop_reason
            self.error = later.error
            self.is_model_error = later.is_model_error


@dataclass(frozen=True)
class StopConditions:
    """What ends a reply early. It is built once, for all the prompts and choices that have the same parameters."""

    strings: StopStringIndex
    token_ids: frozenset[int]  # with the end-of-sequence ids, unless they are ignored
    requested_token_ids: frozenset[int]  # only these are reported as a `stop_reason`


class OutputProcessor:
    """One of a request's `n` replies. It takes tokens one by one, so how a step groups them changes nothing."""

    def __init__(
        self,
        sequence: NewSequence,
        params: SamplingParams,
        stops: StopConditions,
        tokenizer: Tokenizer | None,
        max_tokens: int,
    ) -> None:
        self.sequence = sequence
        self.output = ChoiceOutput()
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # only a request's first choice gets them
        self.parser: OutputParser | None = None  # for a chat; without one, the whole reply is content
        self.keeps_logprobs = True  # in `reply`; a stream has no use for them once they are sent
        self._params = params
        self._stop_conditions = stops
        self._max_tokens = max_tokens
        self._detokenizer = (
            Detokenizer(tokenizer, sequence.prompt_token_ids, params.skip_special_tokens) if tokenizer else None
        )
        self._stop_matcher = StopStringMatcher(stops.strings, params.include_stop_str_in_output)
        self._has_stop_strings = bool(params.stop)
        self._num_output_tokens = 0  # tokens taken so far
        self._text_len = 0  # decoded so far, held back or not
        self._num_merged_parts = 0  # at the start of `reply.parts`
        self._in_tool_call = False
        self._num_tool_calls = 0  # that have begun; counted only with `logprobs`
        self._pending_logprobs: list[TokenLogprobs] = []  # of tokens whose text is held back

    def process(self, update: EngineCoreOutput) -> ChoiceOutput:
        """Returns what is new. If that has a finish reason and the update has none, the caller aborts the sequence."""
        new = ChoiceOutput()
        if not self._num_output_tokens:
            self.num_cached_tokens = update.num_cached_tokens
            self.prompt_logprobs = update.prompt_logprobs
        for token in update.new_token_ids:
            if new.finish_reason or self._num_output_tokens == self._max_tokens:
                break
            if update.logprobs:
                self._add_token_with_logprobs(update.logprobs[len(new.token_ids)], token, new)
            else:
                self._add_token(token, new)
        if update.error and not new.finish_reason:
            new.finish_reason = "error"
            new.error = update.error
            new.is_model_error = update.is_model_error
        elif not new.finish_reason:
            new.finish_reason = "length" if self._num_output_tokens == self._max_tokens else update.finish_reason
        if new.finish_reason and not isinstance(new.stop_reason, str) and self._detokenizer:
            self._finish(self._detokenizer.flush(), new)

        self.output.extend(new, self.keeps_logprobs)
        parts = self.output.parts
        if len(parts) > self._num_merged_parts + _MAX_UNMERGED_PARTS:
            parts[self._num_merged_parts :] = merge_parts(parts[self._num_merged_parts :])
            self._num_merged_parts = len(parts)
        return new

    def _add_token(self, token: int, new: ChoiceOutput) -> None:
        self._num_output_tokens += 1
        new.token_ids.append(token)
        if token in self._stop_conditions.token_ids:
            new.finish_reason = "stop"
            new.stop_reason = token if token in self._stop_conditions.requested_token_ids else None
            if not self._params.include_stop_str_in_output:
                return
        if self._detokenizer:
            text = self._detokenizer.push(token)
            self._text_len += len(text)
            self._add_parts(self.parser.push(token, text) if self.parser else [OutputPart("content", text)], new)
            if self.parser:
                new.num_reasoning_tokens += self.parser.in_reasoning
                new.finish_reason = "stop" if self.parser.is_done else new.finish_reason

    def _add_token_with_logprobs(self, score: TokenLogprobs, token: int, new: ChoiceOutput) -> None:
        before = len(new.parts)
        in_answer = self.parser is not None and not self.parser.in_reasoning
        new.text_offsets.append(self._text_len)
        new.logprobs.append(score)
        self._add_token(token, new)
        if in_answer:
            if token not in self._stop_conditions.token_ids:
                self._pending_logprobs.append(score)
            self._assign_pending_logprobs(new.parts[before:], new)

    def _assign_pending_logprobs(self, released: list[OutputPart], new: ChoiceOutput) -> None:
        """The scores of tokens that were held back go with the parts that they became."""
        if not released:
            return
        if released[0].kind == "content":
            new.content_logprobs += [(self._num_tool_calls, each) for each in self._pending_logprobs]
        self._num_tool_calls += sum(part.kind == "name" for part in released)
        self._pending_logprobs = []

    def _finish(self, rest: str, new: ChoiceOutput) -> None:
        before = len(new.parts)
        if self.parser:
            self._add_parts(self.parser.finish(new.finish_reason != "stop", rest), new)
        if not isinstance(new.stop_reason, str):
            _add_content(self._stop_matcher.flush() + ("" if self.parser else rest), new)
        if self._pending_logprobs:
            self._assign_pending_logprobs(new.parts[before:], new)
        if self._in_tool_call and new.finish_reason == "stop":
            new.finish_reason = "length"  # the one sign by which clients know that a call is unfinished

    def _add_parts(self, parts: list[OutputPart], new: ChoiceOutput) -> None:
        """Stop strings act on the content alone."""
        for part in parts:
            if part.kind != "content":
                self._in_tool_call = part.kind in ("name", "arguments")
                if self._has_stop_strings:
                    _add_content(self._stop_matcher.flush(), new)
                new.parts.append(part)
            elif self._has_stop_strings:
                text, stop = self._stop_matcher.push(part.text, self._num_output_tokens > self._params.min_tokens)
                _add_content(text, new)
                if stop is not None:
                    new.finish_reason, new.stop_reason = "stop", stop
                    return
            elif part.text:
                new.parts.append(part)


def _add_content(text: str, reply: ChoiceOutput) -> None:
    if text:
        reply.parts.append(OutputPart("content", text))
