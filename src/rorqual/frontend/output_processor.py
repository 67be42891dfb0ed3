"""Turns one sequence's tokens into its output: detokenizes them, parses reasoning and tool calls, and finds stops."""

from dataclasses import dataclass

import msgspec

from rorqual.frontend.sampling_params import SamplingParams
from rorqual.scheduler.messages import EngineCoreOutput, FinishReason, NewSequence, TokenLogprobs
from rorqual.text.chat.output_parser import OutputParser, OutputPart, merge_parts
from rorqual.text.detokenizer import Detokenizer
from rorqual.text.stop_strings import StopStringIndex, StopStringMatcher
from rorqual.text.tokenizer import Tokenizer

# An accumulated output merges its parts after this many, or the garbage collector would scan an object for each token.
_MAX_UNMERGED_PARTS = 256


class ChoiceOutput(msgspec.Struct):
    """The whole output of one choice so far, or a delta: what one or more consecutive steps added to it."""

    token_ids: list[int] = []
    # The offset at which each token starts in the whole decoded text. It is filled only along with `logprobs`.
    text_offsets: list[int] = []
    logprobs: list[TokenLogprobs] = []  # This is empty unless the request asks for logprobs.
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # The request's stop token or stop string that ended the choice.
    error: str | None = None  # The cause, if `finish_reason` is "error".
    is_model_error: bool = False  # True if the model is at fault, as with non-finite logits, rather than the request.
    parts: list[OutputPart] = []  # The text, split into reasoning, content and tool calls.
    num_reasoning_tokens: int = 0
    # The entries of `logprobs` that belong to content, each paired with the number of tool calls that began before it.
    content_logprobs: list[tuple[int, TokenLogprobs]] = []

    @property
    def text(self) -> str:
        """The content. Every access joins all the parts, so avoid reading it from a whole output after each token."""
        return "".join([text for kind, text in self.parts if kind == "content"])

    @property
    def has_tool_calls(self) -> bool:
        """True if at least one tool call is complete."""
        return OutputPart("end") in self.parts

    def extend(self, delta: "ChoiceOutput", with_logprobs: bool = True) -> None:
        """Appends the delta that follows this output."""
        self.token_ids += delta.token_ids
        self.parts += delta.parts
        self.num_reasoning_tokens += delta.num_reasoning_tokens
        if delta.logprobs and with_logprobs:
            self.text_offsets += delta.text_offsets
            self.logprobs += delta.logprobs
            self.content_logprobs += delta.content_logprobs
        if delta.finish_reason:
            self.finish_reason = delta.finish_reason
            self.stop_reason = delta.stop_reason
            self.error = delta.error
            self.is_model_error = delta.is_model_error


@dataclass(frozen=True)
class StopConditions:
    """The strings and tokens that end an output. All prompts and choices with the same parameters share one object."""

    strings: StopStringIndex
    token_ids: frozenset[int]  # This includes the end-of-sequence tokens, unless the request ignores them.
    requested_token_ids: frozenset[int]  # The request's `stop_token_ids`. Only these are reported as a `stop_reason`.


class OutputProcessor:
    """Builds the output of one of a request's `n` choices.

    Tokens are processed one at a time, so the result does not depend on how many of them each step produces.
    """

    def __init__(
        self,
        sequence: NewSequence,
        params: SamplingParams,
        stop_conditions: StopConditions,
        tokenizer: Tokenizer | None,
        max_tokens: int,
    ) -> None:
        self.sequence = sequence
        self.output = ChoiceOutput()
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # Only a request's first choice receives these.
        # The server sets a parser for a chat. Without one, all the text is content.
        self.parser: OutputParser | None = None
        # A streamed request turns this off, because `output` need not keep logprobs that have been sent.
        self.keeps_logprobs = True

        self._params = params
        self._stop_conditions = stop_conditions
        self._max_tokens = max_tokens
        self._detokenizer: Detokenizer | None = None
        if tokenizer:
            self._detokenizer = Detokenizer(tokenizer, sequence.prompt_token_ids, params.skip_special_tokens)
        self._think_token_ids = (tokenizer.think_token_ids if tokenizer else None) or ()
        self._stop_matcher = StopStringMatcher(stop_conditions.strings, params.include_stop_str_in_output)
        self._has_stop_strings = bool(params.stop)

        self._num_output_tokens = 0
        self._text_len = 0  # The number of characters decoded so far, including any that are held back.
        self._num_merged_parts = 0  # This many leading parts of `output` are already merged.
        self._in_tool_call = False
        self._has_unreadable_call = False
        self._num_tool_calls = 0  # The number of tool calls that have begun. It is counted only with logprobs.
        self._pending_logprobs: list[TokenLogprobs] = []  # The logprobs of tokens whose text is held back.

    def process(self, core_output: EngineCoreOutput) -> ChoiceOutput:
        """Adds one step's tokens to `output`, and returns the delta.

        If the delta has a finish reason and `core_output` has none, the caller must abort the sequence in the engine.
        """
        delta = ChoiceOutput()
        if not self._num_output_tokens:
            self.num_cached_tokens = core_output.num_cached_tokens
            self.prompt_logprobs = core_output.prompt_logprobs

        for token_id in core_output.new_token_ids:
            if delta.finish_reason or self._num_output_tokens == self._max_tokens:
                break
            if core_output.logprobs:
                self._add_token_with_logprobs(token_id, core_output.logprobs[len(delta.token_ids)], delta)
            else:
                self._add_token(token_id, delta)

        if not delta.finish_reason:
            if core_output.error:
                delta.finish_reason = "error"
                delta.error = core_output.error
                delta.is_model_error = core_output.is_model_error
            elif self._num_output_tokens == self._max_tokens:
                delta.finish_reason = "length"
            else:
                delta.finish_reason = core_output.finish_reason
        # Text that is still held back is released at the end, unless it follows a stop string.
        if delta.finish_reason and not _ended_at_stop_string(delta) and self._detokenizer:
            self._finish(self._detokenizer.flush(), delta)
        if delta.finish_reason == "stop" and (self._in_tool_call or self._has_unreadable_call):
            # This finish reason is the only sign by which a client can tell that a tool call is missing or incomplete.
            delta.finish_reason = "length"

        self.output.extend(delta, self.keeps_logprobs)
        parts = self.output.parts
        if len(parts) > self._num_merged_parts + _MAX_UNMERGED_PARTS:
            parts[self._num_merged_parts :] = merge_parts(parts[self._num_merged_parts :])
            self._num_merged_parts = len(parts)
        return delta

    def _add_token(self, token_id: int, delta: ChoiceOutput) -> None:
        self._num_output_tokens += 1
        delta.token_ids.append(token_id)
        if token_id in self._stop_conditions.token_ids:
            delta.finish_reason = "stop"
            delta.stop_reason = token_id if token_id in self._stop_conditions.requested_token_ids else None
            if not self._params.include_stop_str_in_output:
                return
        if not self._detokenizer:
            return

        text = self._detokenizer.push(token_id)
        self._text_len += len(text)
        if not self.parser:
            self._add_parts([OutputPart("content", text)], delta)
            return

        self._add_parts(self.parser.push(token_id, text), delta)
        if self.parser.in_reasoning:
            delta.num_reasoning_tokens += 1
        if self.parser.is_done:
            delta.finish_reason = "stop"

    def _add_token_with_logprobs(self, token_id: int, logprobs: TokenLogprobs, delta: ChoiceOutput) -> None:
        first_new_part = len(delta.parts)
        is_after_reasoning = self.parser is not None and not self.parser.in_reasoning
        delta.text_offsets.append(self._text_len)
        delta.logprobs.append(logprobs)
        may_be_content = token_id not in self._stop_conditions.token_ids and token_id not in self._think_token_ids
        if is_after_reasoning and may_be_content:
            self._pending_logprobs.append(logprobs)
        self._add_token(token_id, delta)

        if is_after_reasoning:
            self._assign_pending_logprobs(delta.parts[first_new_part:], delta)

    def _assign_pending_logprobs(self, new_parts: list[OutputPart], delta: ChoiceOutput) -> None:
        """Moves the pending logprobs to `content_logprobs` if their tokens became content, and otherwise drops them."""
        if not new_parts:
            return
        if new_parts[0].kind == "content":
            delta.content_logprobs += [(self._num_tool_calls, logprobs) for logprobs in self._pending_logprobs]
        self._num_tool_calls += sum(1 for part in new_parts if part.kind == "name")
        self._pending_logprobs = []

    def _finish(self, remaining_text: str, delta: ChoiceOutput) -> None:
        """Releases the detokenizer's `remaining_text`, and whatever the parser and the stop matcher hold back."""
        first_new_part = len(delta.parts)
        if self.parser:
            is_truncated = delta.finish_reason != "stop"
            self._add_parts(self.parser.finish(is_truncated, remaining_text), delta)
            remaining_text = ""
        if not _ended_at_stop_string(delta):
            _add_content(self._stop_matcher.flush() + remaining_text, delta)

        if self._pending_logprobs:
            self._assign_pending_logprobs(delta.parts[first_new_part:], delta)

    def _add_parts(self, parts: list[OutputPart], delta: ChoiceOutput) -> None:
        """Appends parts to the delta, up to the first stop string. Stop strings are matched only in content."""
        for part in parts:
            if part.kind != "content":
                self._add_other_part(part, delta)
            elif self._has_stop_strings:
                may_stop = self._num_output_tokens > self._params.min_tokens
                text, stop_string = self._stop_matcher.push(part.text, may_stop)
                _add_content(text, delta)
                if stop_string is not None:
                    delta.finish_reason = "stop"
                    delta.stop_reason = stop_string
                    return
            elif part.text:
                delta.parts.append(part)

    def _add_other_part(self, part: OutputPart, delta: ChoiceOutput) -> None:
        """Handles a part that is not content. No stop string can span it, so the stop matcher releases its text."""
        held_content = self._stop_matcher.flush() if self._has_stop_strings else ""
        _add_content(held_content, delta)

        if part.kind == "unreadable":
            self._has_unreadable_call = True
        elif part.kind != "markup":
            self._in_tool_call = part.kind in ("name", "arguments")
            delta.parts.append(part)
        elif not held_content:
            self._pending_logprobs = []  # These tokens were a tag, and must not count for any content after it.


def _ended_at_stop_string(output: ChoiceOutput) -> bool:
    return isinstance(output.stop_reason, str)


def _add_content(text: str, output: ChoiceOutput) -> None:
    if text:
        output.parts.append(OutputPart("content", text))
