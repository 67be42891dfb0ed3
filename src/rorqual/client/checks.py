"""Tasks that any trained chat model gets right on a sound server. Each returns what it saw, or raises `Wrong`."""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

from rorqual.client.connection import Connection, ServerError, Turn
from rorqual.errors import RorqualError
from rorqual.text.chat.conversation import Json

_LENGTHS = 1024, 4096, 16384, 65536
_PREFIX_LENGTH = 4096  # beyond the windows, and with more entries than an indexer picks
_REPLY_TOKENS = 64
_THINKING_TOKENS = 4096
_WORDS = "walrus", "pumpkin", "violin", "lantern", "cactus", "trumpet", "blanket", "volcano"
_FILLER = "The tide comes in and goes out. Gulls circle over the harbour. A ferry leaves for the islands. It rains.\n"
_QUESTION = "What is the secret word?"
_CALL_MARKUP = re.compile("DSML|<tool_call>")
_TOOL = {
    "name": "get_locker_code",
    "description": "Returns the code that opens a locker.",
    "parameters": {"type": "object", "properties": {"locker": {"type": "integer"}}, "required": ["locker"]},
}


class CheckFailed(RorqualError):
    """The server answered, but not as a sound one would."""


class NotApplicable(RorqualError):
    """The model lacks what a trial needs."""


class Checks:
    """`longest` counts a prompt and its reply."""

    def __init__(self, connection: Connection, longest: int) -> None:
        self._connection, self._longest = connection, longest
        self._salt = secrets.token_hex(8)  # so that no earlier run has left a prefix

    def each(self) -> Iterator[tuple[str, str, Callable[[], str]]]:
        """Its kind, its title, and the trial."""
        yield "generation", "generation", self.generation
        yield "concurrency", f"{len(_WORDS)} at once", self.concurrency
        for index, length in enumerate([*(n for n in _LENGTHS if n < self._longest), self._longest]):
            yield "retrieval", f"retrieval at {length:,}", partial(self.retrieval, length, _WORDS[index])
        yield "prefix", "prefix reuse", self.reuse
        yield "prefix", "extension", self.extension
        yield "prefix", "branch", self.branch
        yield "tools", "tool round trip", self.tools

    def generation(self) -> str:
        turn = self._ask("plain", "What is the capital of France?")
        if "paris" not in turn.content.lower():
            raise CheckFailed(f"expected Paris, got {_quote(turn)}")
        return _quote(turn)

    def concurrency(self) -> str:
        def ask(index: int, word: str) -> None:
            _expect(self._ask("together", _document(word, index)), word)

        with ThreadPoolExecutor(len(_WORDS)) as pool:
            list(pool.map(ask, range(len(_WORDS)), _WORDS))
        return "each got its own word"

    def retrieval(self, length: int, word: str) -> str:
        turn = _expect(self._ask(f"retrieval {length}", _document(word, self._lines_within(length))), word)
        return f"found in {turn.usage.prompt_tokens:,} tokens; first token after {turn.first_s:.1f} s"

    def reuse(self) -> str:
        """Other work runs in between, so that a hit cannot rest on what the first request left in its row."""
        document, cold = self._stored
        _expect(cold, _WORDS[0])
        self._ask("between", _document(_WORDS[1], 4))
        return _reused(_expect(self._ask("prefix", document), _WORDS[0]), (cold.usage.prompt_tokens or 0) // 2)

    def extension(self) -> str:
        document, cold = self._stored
        change = f"The secret word has changed. The new secret word is {_WORDS[2]}. What is the new secret word?"
        turn = self._ask("prefix", document, cold.content, change)
        return _reused(_expect(turn, _WORDS[2], may_mention=_WORDS[0]), (cold.usage.prompt_tokens or 0) // 2)

    def branch(self) -> str:
        """The same prompt but for its word, so a hit must end there."""
        turn = _expect(self._ask("prefix", self._stored[0].replace(_WORDS[0], _WORDS[3])), _WORDS[3])
        return _reused(turn, 0)

    def tools(self) -> str:
        """In the server's default thinking mode, with the reasoning sent back, as agents do."""
        messages: list[Json] = [{"role": "user", "content": "Use the tool to find the code of locker 17, and tell me."}]
        options = {"tools": [{"type": "function", "function": _TOOL}], "temperature": 0}
        options["max_tokens"] = min(_THINKING_TOKENS, self._longest // 4)
        turn, forced = self._first_call(messages, options)
        if len(turn.calls) != 1 or turn.finish_reason != "tool_calls":
            raise CheckFailed(
                f"expected one call, got {len(turn.calls)}, the end {turn.finish_reason}, and {_quote(turn)}"
            )
        [call] = turn.calls.values()
        if not call.id or call.name != _TOOL["name"] or _parsed(call.arguments) != {"locker": 17}:
            raise CheckFailed(f"expected an id and {_TOOL['name']} for locker 17, got {call!r:.200}")
        made = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        messages += [
            {"role": "assistant", "content": turn.content, "reasoning_content": turn.reasoning, "tool_calls": [made]},
            {"role": "tool", "tool_call_id": call.id, "content": _WORDS[4]},
        ]
        if forced:  # such a model may only repeat its call, but its pick still shows whether the result reached it
            options |= {"tool_choice": "none", "structured_outputs": {"choice": _WORDS}}
        _expect(self._connection.chat(messages, options), _WORDS[4])
        if forced:
            return f"called only when forced, and picked the result out of {len(_WORDS)} words"
        return "called by choice, and used the result"

    def _first_call(self, messages: list[Json], options: Json) -> tuple[Turn, bool]:
        """And whether it was forced: a model may talk instead of calling. A call that leaks is not talk."""
        try:
            turn = self._connection.chat(messages, options)
            if turn.calls or _CALL_MARKUP.search(turn.reasoning + turn.content):
                return turn, False
        except ServerError as error:
            if error.field != "tool_choice":
                raise NotApplicable(str(error)) if error.field == "tools" else error from None
        named = {"tool_choice": {"type": "function", "function": {"name": _TOOL["name"]}}}
        return self._connection.chat(messages, options | named), True

    @cached_property
    def _stored(self) -> tuple[str, Turn]:
        """A prompt that the server has answered once, with room for another turn."""
        length = min(_PREFIX_LENGTH, self._longest - 2 * _REPLY_TOKENS)
        document = _document(_WORDS[0], self._lines_within(length))
        return document, self._ask("prefix", document)

    def _lines_within(self, length: int) -> int:
        fixed, per_line = self._token_counts
        return max((length - _REPLY_TOKENS - fixed - 8) // per_line, 0)  # words differ by a few tokens

    @cached_property
    def _token_counts(self) -> tuple[int, int]:
        """Of a document apart from its filler, and of one line. The server counts, so no tokenizer is needed."""
        few, more = (self._ask("count", _document(_WORDS[0], n), max_tokens=1).usage.prompt_tokens for n in (3, 6))
        if not (few and more and more > few):
            raise CheckFailed("the server's usage does not count the prompt's tokens")
        per_line = -(-(more - few) // 3)
        return few - (more - few), per_line

    def _ask(self, group: str, *texts: str, max_tokens: int = _REPLY_TOKENS) -> Turn:
        """The user's and the assistant's texts alternate. Only requests of one group can share a prefix."""
        messages = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(texts)]
        options = {"temperature": 0, "max_tokens": max_tokens, "cache_salt": f"{self._salt} {group}"}
        plain = {"chat_template_kwargs": {"thinking": False, "enable_thinking": False}}
        return self._connection.chat(messages, options | plain)


def _document(word: str, lines: int) -> str:
    before = lines // 3
    fact = f'The secret word is "{word}". Remember it.\n'
    return f"{_FILLER * before}{fact}{_FILLER * (lines - before)}\n{_QUESTION}"


def _expect(turn: Turn, word: str, may_mention: str | None = None) -> Turn:
    if {other for other in _WORDS if other in turn.content.lower()} - {may_mention} != {word}:
        raise CheckFailed(f"expected {word}, got {_quote(turn)}; {turn.usage.cached_tokens or 0:,} tokens were cached")
    return turn


def _reused(turn: Turn, least: int) -> str:
    cached = f"{turn.usage.cached_tokens or 0:,} of {turn.usage.prompt_tokens or 0:,} tokens were cached"
    if (turn.usage.cached_tokens or 0) < least:
        raise CheckFailed(f"right answer, but only {cached}")
    return f"right answer; {cached}"


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def _quote(turn: Turn) -> str:
    return repr(turn.content[:80]) if turn.content or not turn.reasoning else "only reasoning"
