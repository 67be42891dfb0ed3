"""Splits a chat's reply, as its tokens arrive, into reasoning, content and tool calls."""

import copy
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol, Self

from rorqual.text.chat.conversation import Json, ToolChoice
from rorqual.text.tokenizer import Tokenizer


class Part(NamedTuple):
    """A call is its `name`, then pieces of its `arguments`, and then, only if they make a JSON object, its `end`."""

    kind: Literal["reasoning", "content", "name", "arguments", "end"]
    text: str = ""


def merge_parts(parts: list[Part]) -> list[Part]:
    """Makes one part of each run of reasoning, content or arguments."""
    if len(parts) < 2:
        return parts
    merged: list[Part] = []
    for kind, run in groupby(parts, attrgetter("kind")):
        if kind in ("name", "end"):
            merged += run
        else:
            merged.append(Part(kind, "".join([part.text for part in run])))
    return merged


class CallParser(Protocol):
    def push(self, text: str) -> list[Part]: ...

    def push_marker(self, spelling: str) -> list[Part]: ...

    def finish(self, cut_off: bool) -> list[Part]: ...


class CallSyntax(Protocol):
    """How a model writes tool calls."""

    markers: dict[int, str]  # the added tokens in that markup
    unprompted: bool  # whether the model uses it without a grammar
    ends_reasoning: bool  # whether a call may begin inside the reasoning

    def parser(self) -> CallParser: ...

    def grammar(self, functions: Sequence[Json], parallel: bool, text_first: bool) -> Iterable[str]:
        """Lines of Lark that define `calls`. With `text_first`, `start` too: any text, and then perhaps calls."""


class ReplyParser:
    """Markers count only as tokens of their own, so a reply can spell one out."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], calls: CallSyntax | None, choice: ToolChoice, constrained: bool
    ) -> None:
        self.thinking = tokenizer.ends_in_thinking(prompt)
        self.done = False  # it has made the only call that it may
        self._open, self._close = tokenizer.thinking_ids or (-1, -1)
        self._syntax, self._choice = calls, choice
        self._parser = calls.parser() if calls else None
        # A grammar starts after the closing marker, and could not vouch for a call before it.
        self._calls_in_reasoning = calls is not None and calls.ends_reasoning and not constrained
        self._first = True

    def clone(self) -> Self:
        """A parser for another choice, made without searching the prompt again. This one must be unused."""
        other = copy.copy(self)
        other._parser = self._syntax.parser() if self._syntax else None
        return other

    def push(self, token: int, text: str) -> list[Part]:
        """`text` is what the token added to the decoded reply."""
        first, self._first = self._first, False
        if first and token == self._open:
            self.thinking = True
            return []
        if self.thinking and token == self._close:
            parts = self._read(None, text.removesuffix("</think>")) + self.finish(cut_off=False)
            self.thinking, self._parser = False, self._syntax.parser() if self._syntax else None
            return parts
        return self._read(token, text)

    def finish(self, cut_off: bool, text: str = "") -> list[Part]:
        """Releases what was held back."""
        return self._read(None, text) + (self._label(self._parser.finish(cut_off)) if self._parser else [])

    def _read(self, token: int | None, text: str) -> list[Part]:
        if not (self._parser and self._syntax) or (self.thinking and not self._calls_in_reasoning):
            return self._label([Part("content", text)])
        if token is not None and (spelling := self._syntax.markers.get(token)):
            return self._label(self._parser.push(text.removesuffix(spelling)) + self._parser.push_marker(spelling))
        return self._label(self._parser.push(text))

    def _label(self, parts: list[Part]) -> list[Part]:
        labelled = []
        for part in parts:
            kind, text = part
            # Where a call is required, what looks like content is the start of a tag that was cut off.
            if self.done or (kind == "content" and not (text and (self.thinking or self._choice.mode != "required"))):
                continue
            self.thinking &= kind == "content"
            self.done = kind == "end" and not self._choice.parallel
            labelled.append(Part("reasoning", text) if self.thinking else part)
        return labelled
