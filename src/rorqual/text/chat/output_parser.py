"""Splits a chat's reply, as its tokens arrive, into reasoning, content and tool calls."""

import copy
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol, Self

from rorqual.text.chat.conversation import Json, ToolChoice
from rorqual.text.tokenizer import Tokenizer


class OutputPart(NamedTuple):
    """A call is its `name`, then pieces of its `arguments`, and then, only if they make a JSON object, its `end`."""

    kind: Literal["reasoning", "content", "name", "arguments", "end"]
    text: str = ""


def merge_parts(parts: list[OutputPart]) -> list[OutputPart]:
    """Makes one part of each run of reasoning, content or arguments."""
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
    def push(self, text: str) -> list[OutputPart]: ...

    def push_added_token(self, spelling: str) -> list[OutputPart]: ...

    def finish(self, is_truncated: bool) -> list[OutputPart]: ...


class ToolFormat(Protocol):
    """How a model writes tool calls."""

    added_tokens: dict[int, str]  # the added tokens in that markup
    supports_auto_choice: bool  # whether the model uses it without a grammar
    call_ends_reasoning: bool  # whether a call may begin inside the reasoning

    def create_parser(self) -> ToolCallParser: ...

    def build_rules(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterable[str]:
        """Lines of Lark that define `calls`. With `text_first`, `start` too: any text, and then perhaps calls."""


class OutputParser:
    """Markers count only as tokens of their own, so a reply can spell one out."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        tool_format: ToolFormat | None,
        tool_choice: ToolChoice,
        has_grammar: bool,
    ) -> None:
        self.in_reasoning = tokenizer.ends_in_reasoning(prompt)
        self.is_done = False  # it has made the only call that it may
        self._open, self._close = tokenizer.think_token_ids or (-1, -1)
        self._syntax, self._choice = tool_format, tool_choice
        self._parser = tool_format.create_parser() if tool_format else None
        # A grammar starts after the closing marker, and could not vouch for a call before it.
        self._calls_in_reasoning = tool_format is not None and tool_format.call_ends_reasoning and not has_grammar
        self._first = True

    def clone(self) -> Self:
        """A parser for another choice, made without searching the prompt again. This one must be unused."""
        other = copy.copy(self)
        other._parser = self._syntax.create_parser() if self._syntax else None
        return other

    def push(self, token: int, text: str) -> list[OutputPart]:
        """`text` is what the token added to the decoded reply."""
        first, self._first = self._first, False
        if first and token == self._open:
            self.in_reasoning = True
            return []
        if self.in_reasoning and token == self._close:
            parts = self._read(None, text.removesuffix("</think>")) + self.finish(is_truncated=False)
            self.in_reasoning, self._parser = False, self._syntax.create_parser() if self._syntax else None
            return parts
        return self._read(token, text)

    def finish(self, is_truncated: bool, text: str = "") -> list[OutputPart]:
        """Releases what was held back."""
        return self._read(None, text) + (self._label(self._parser.finish(is_truncated)) if self._parser else [])

    def _read(self, token: int | None, text: str) -> list[OutputPart]:
        if not (self._parser and self._syntax) or (self.in_reasoning and not self._calls_in_reasoning):
            return self._label([OutputPart("content", text)])
        if token is not None and (spelling := self._syntax.added_tokens.get(token)):
            return self._label(self._parser.push(text.removesuffix(spelling)) + self._parser.push_added_token(spelling))
        return self._label(self._parser.push(text))

    def _label(self, parts: list[OutputPart]) -> list[OutputPart]:
        labelled = []
        for part in parts:
            kind, text = part
            # Where a call is required, what looks like content is the start of a tag that was cut off.
            if self.is_done or (
                kind == "content" and not (text and (self.in_reasoning or self._choice.mode != "required"))
            ):
                continue
            self.in_reasoning &= kind == "content"
            self.is_done = kind == "end" and not self._choice.parallel
            labelled.append(OutputPart("reasoning", text) if self.in_reasoning else part)
        return labelled
