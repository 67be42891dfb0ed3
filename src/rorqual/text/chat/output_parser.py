"""Splits a chat's output into reasoning, content and tool calls, as its tokens arrive."""

import copy
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol, Self

from rorqual.text.chat.conversation import Json, ToolChoice
from rorqual.text.tokenizer import Tokenizer

_NO_TOKEN_ID = -1


class OutputPart(NamedTuple):
    """A piece of an output's text, labeled with its kind.

    A tool call is one "name" part and any number of "arguments" parts. An "end" part follows only if the arguments
    form a complete JSON object. A call without one must not be delivered, although other parts may follow it.

    Two kinds have no text, and go no further than the `OutputProcessor`. "unreadable" stands for a call that could not
    be read, and "markup" for a tag that was consumed.
    """

    kind: Literal["reasoning", "content", "name", "arguments", "end", "unreadable", "markup"]
    text: str = ""


UNREADABLE = OutputPart("unreadable")


def merge_parts(parts: list[OutputPart]) -> list[OutputPart]:
    """Joins each run of reasoning, content or arguments into one part."""
    if len(parts) < 2:
        return parts
    merged: list[OutputPart] = []
    for kind, run in groupby(parts, attrgetter("kind")):
        if kind in ("name", "end"):
            merged += run
        else:
            merged.append(OutputPart(kind, "".join([part.text for part in run])))
    return merged


class ToolCallParser(Protocol):
    """Splits one output's text into content and tool calls. It may hold back text that could be the start of a call."""

    @property
    def in_call(self) -> bool:
        """True while a call that may still be delivered is open."""

    def push(self, text: str) -> list[OutputPart]:
        """Reads ordinary text, and returns the parts that it completes."""

    def push_added_token(self, spelling: str) -> list[OutputPart]:
        """Reads one of the format's `added_tokens` or, while `in_call`, `<think>` or `</think>`."""

    def finish(self, is_truncated: bool) -> list[OutputPart]:
        """Returns the remaining parts. `is_truncated` means that the finish reason is not "stop"."""


class ToolFormat(Protocol):
    """The markup in which a model writes tool calls."""

    added_tokens: dict[int, str]  # The added tokens that the markup uses, by id.
    supports_auto_choice: bool  # True if the model writes this markup without being forced to by a grammar.
    call_ends_reasoning: bool  # True if a call may begin before `</think>`, and then ends the reasoning.

    def create_parser(self, functions: Sequence[Json]) -> ToolCallParser:
        """Returns a parser for one output. `functions` defines the tools that may be called."""

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterable[str]:
        """Returns lines of Lark that define the rule `calls`, which matches one call, or several if `parallel`.

        With `text_first`, the lines also define `start` as any text, optionally followed by calls.
        """


class OutputParser:
    """Separates the reasoning of one choice from the rest, and passes the rest to a `ToolCallParser`.

    `<think>`, `</think>` and the tool format's added tokens are recognized by their ids. An output can therefore spell
    them with ordinary tokens, which stay text. The tokens `<think>` and `</think>` never become content.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: list[int],
        tool_format: ToolFormat | None,
        tool_choice: ToolChoice,
        has_grammar: bool,
        functions: Sequence[Json] = (),
    ) -> None:
        """`tool_format` is None if no tool can be called, and `functions` defines the tools that can."""
        self.in_reasoning = tokenizer.ends_in_reasoning(prompt_token_ids)
        self.is_done = False  # This is set after the first complete call, if parallel calls are not allowed.
        self._think_start_id, self._think_end_id = tokenizer.think_token_ids or (_NO_TOKEN_ID, _NO_TOKEN_ID)
        self._tool_format = tool_format
        self._functions = functions
        self._tool_choice = tool_choice
        self._tool_parser = self._create_tool_parser()
        # A grammar applies only after `</think>`, so it could not guarantee that an earlier call is valid.
        self._allows_calls_in_reasoning = (
            tool_format is not None and tool_format.call_ends_reasoning and not has_grammar
        )

        # Only the first token can start the reasoning, and not if the prompt has turned thinking off by closing it.
        self._may_start_reasoning = tokenizer.find_last_added_id(prompt_token_ids) != self._think_end_id
        self._has_unread_markup = False  # True if the reasoning has a call's markup, but may not hold calls.
        self._has_content = False
        self._has_markup = False  # True if the tool parser has consumed any markup since the reasoning ended.

    def clone(self) -> Self:
        """Returns a parser for another choice, without searching the prompt again. This parser must still be unused."""
        other = copy.copy(self)
        other._tool_parser = self._create_tool_parser()
        return other

    def push(self, token_id: int, text: str) -> list[OutputPart]:
        """Reads one token, whose `text` comes from the detokenizer, and returns the parts that it completes."""
        starts_reasoning = self._may_start_reasoning and token_id == self._think_start_id
        self._may_start_reasoning = False
        if starts_reasoning:
            self.in_reasoning = True
            return []

        if token_id == self._think_end_id:
            return self._parse_think_token("</think>", text)
        if token_id == self._think_start_id and not self.in_reasoning:
            return self._parse_think_token("<think>", text)
        return self._parse(token_id, text)

    def finish(self, is_truncated: bool, text: str = "") -> list[OutputPart]:
        """Reads the last `text` of the output, and returns the parts that were still held back."""
        parts = self._parse(None, text) + self._finish_tool_parser(is_truncated)
        if self.in_reasoning and self._has_unread_markup:
            parts.append(UNREADABLE)  # The model has stopped to wait for the result of a call that nobody got.
        return parts

    def _finish_tool_parser(self, is_truncated: bool) -> list[OutputPart]:
        return self._label_parts(self._tool_parser.finish(is_truncated)) if self._tool_parser else []

    def _create_tool_parser(self) -> ToolCallParser | None:
        return self._tool_format.create_parser(self._functions) if self._tool_format else None

    def _parse_think_token(self, spelling: str, text: str) -> list[OutputPart]:
        """Reads `</think>`, or a `<think>` that starts nothing. Only a call's arguments can keep either as text."""
        # The detokenizer may release the end of an earlier character along with this token.
        parts = self._parse(None, text.removesuffix(spelling))
        if self._tool_parser and self._tool_parser.in_call:
            self.in_reasoning = False
            return parts + self._label_parts(self._tool_parser.push_added_token(spelling))

        if self.in_reasoning:
            parts += self._finish_tool_parser(is_truncated=False)
            self.in_reasoning = False
            self._has_markup = False
            self._tool_parser = self._create_tool_parser()
        return parts

    def _parse(self, token_id: int | None, text: str) -> list[OutputPart]:
        if self._tool_parser is None or self._tool_format is None:
            return self._label_parts([OutputPart("content", text)])

        spelling = None if token_id is None else self._tool_format.added_tokens.get(token_id)
        if self.in_reasoning and not self._allows_calls_in_reasoning:
            self._has_unread_markup |= spelling is not None
            return self._label_parts([OutputPart("content", text)])
        if not spelling:
            return self._label_parts(self._tool_parser.push(text))
        parts = self._tool_parser.push(text.removesuffix(spelling))
        return self._label_parts(parts + self._tool_parser.push_added_token(spelling))

    def _label_parts(self, parts: list[OutputPart]) -> list[OutputPart]:
        """Relabels content as reasoning while the model is reasoning, and drops the parts that must not be emitted."""
        labeled = []
        for part in parts:
            if self.is_done:
                break
            kind, text = part
            if kind != "content":
                self._has_markup = True
                if kind == "name":
                    self.in_reasoning = False
                self.is_done = kind == "end" and not self._tool_choice.parallel
                labeled.append(part)
            elif text and self.in_reasoning:
                labeled.append(OutputPart("reasoning", text))
            elif self._tool_choice.mode != "required":
                # If a call is required, anything that looks like content is the start of a tag that was truncated.
                labeled += self._trim_content(part)
        return labeled

    def _trim_content(self, part: OutputPart) -> list[OutputPart]:
        """Drops the whitespace between markup and the first content. Later, it separates two pieces of content."""
        if self._has_markup and not self._has_content:
            part = OutputPart("content", part.text.lstrip())
        if not part.text:
            return []
        self._has_content = True
        return [part]
