"""The checks of `rorqual check`: tasks that any trained chat model gets right when its server works correctly.

Most of them hide a secret word in a document of filler text, and ask the model for that word.
"""

import json
import re
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple

from rorqual.client.chat_client import ChatClient, ChatReply, JsonObject, ToolCall
from rorqual.client.http import HttpStatusError
from rorqual.errors import RorqualError
from rorqual.sizes import cdiv

_RETRIEVAL_LENS = (1024, 4096, 16384, 65536)
# This prefix is longer than the sliding windows, and gives more compressed entries than an indexer's top-k selects.
_PREFIX_LEN = 4096
_MAX_REPLY_TOKENS = 64
_MAX_THINKING_TOKENS = 4096
_WORD_MARGIN_TOKENS = 8  # The secret words differ in length by a few tokens.

_SECRET_WORDS = ("walrus", "pumpkin", "violin", "lantern", "cactus", "trumpet", "blanket", "volcano")
_CACHED_WORD, _UNRELATED_WORD, _EXTENSION_WORD, _BRANCH_WORD, _TOOL_RESULT_WORD = _SECRET_WORDS[:5]
_FILLER = "The tide comes in and goes out. Gulls circle over the harbour. A ferry leaves for the islands. It rains.\n"
_QUESTION = "What is the secret word?"

_TOOL_CALL_MARKUP = re.compile("DSML|<tool_call>")
_TOOL = {
    "name": "get_locker_code",
    "description": "Returns the code that opens a locker.",
    "parameters": {"type": "object", "properties": {"locker": {"type": "integer"}}, "required": ["locker"]},
}


class CheckFailed(RorqualError):
    """The server answered, but its answer is wrong."""


class NotApplicable(RorqualError):
    """The model lacks a feature that the check needs."""


class Check(NamedTuple):
    kind: str  # The name that `--skip` takes.
    title: str
    run: Callable[[], str]  # Returns a description of what it saw, or raises `CheckFailed` or `NotApplicable`.


class Checks:
    """The checks for one server. No request's prompt and reply together exceed `context_len` tokens."""

    def __init__(self, client: ChatClient, context_len: int) -> None:
        self._client = client
        self._context_len = context_len
        self._cache_salt = secrets.token_hex(8)  # It keeps this run from hitting prefixes that an earlier run cached.

    def list_checks(self) -> list[Check]:
        checks = [
            Check("generation", "generation", self.check_generation),
            Check("concurrency", f"{len(_SECRET_WORDS)} at once", self.check_concurrency),
        ]
        shorter_lens = [length for length in _RETRIEVAL_LENS if length < self._context_len]
        retrieval_lens = [*shorter_lens, self._context_len]
        for length, word in zip(retrieval_lens, _SECRET_WORDS, strict=False):
            checks.append(Check("retrieval", f"retrieval at {length:,}", partial(self.check_retrieval, length, word)))
        return [
            *checks,
            Check("prefix", "prefix reuse", self.check_prefix_reuse),
            Check("prefix", "extension", self.check_prefix_extension),
            Check("prefix", "branch", self.check_prefix_branch),
            Check("tools", "tool round trip", self.check_tool_round_trip),
        ]

    def check_generation(self) -> str:
        reply = self._ask("plain", "What is the capital of France?")
        if "paris" not in reply.content.lower():
            raise CheckFailed(f"expected Paris, got {_quote(reply)}")
        return _quote(reply)

    def check_concurrency(self) -> str:
        """Sends several documents at once, each with its own word and length, so that mixed-up sequences show."""

        def ask_for_word(num_lines: int, word: str) -> None:
            reply = self._ask("together", _build_document(word, num_lines))
            _expect_word(reply, word)

        with ThreadPoolExecutor(len(_SECRET_WORDS)) as pool:
            line_counts = range(len(_SECRET_WORDS))
            list(pool.map(ask_for_word, line_counts, _SECRET_WORDS))  # Reading the results raises any failure.
        return "each got its own word"

    def check_retrieval(self, length: int, word: str) -> str:
        document = _build_document(word, self._count_lines_that_fit(length))
        reply = self._ask(f"retrieval {length}", document)
        _expect_word(reply, word)
        return f"found in {reply.usage.prompt_tokens:,} tokens; first token after {reply.first_token_s:.1f} s"

    def check_prefix_reuse(self) -> str:
        """Repeats a cached prompt, and expects the same answer and a cache hit."""
        document, first_reply = self._cached_prompt
        _expect_word(first_reply, _CACHED_WORD)
        # Another request runs in between, so that the hit cannot rely on per-sequence state that the first one left.
        self._ask("between", _build_document(_UNRELATED_WORD, num_lines=4))

        reply = self._ask("prefix", document)
        _expect_word(reply, _CACHED_WORD)
        return _expect_cache_hit(reply, min_cached_tokens=(first_reply.usage.prompt_tokens or 0) // 2)

    def check_prefix_extension(self) -> str:
        """Extends a cached prompt by a turn that changes the secret word, and expects the new word and a cache hit."""
        document, first_reply = self._cached_prompt
        change = f"The secret word has changed. The new secret word is {_EXTENSION_WORD}. What is the new secret word?"
        reply = self._ask("prefix", document, first_reply.content, change)
        _expect_word(reply, _EXTENSION_WORD, may_mention=_CACHED_WORD)
        return _expect_cache_hit(reply, min_cached_tokens=(first_reply.usage.prompt_tokens or 0) // 2)

    def check_prefix_branch(self) -> str:
        """Replaces the word in a cached prompt. A hit that reaches past the word would give the old answer."""
        document, _ = self._cached_prompt
        reply = self._ask("prefix", document.replace(_CACHED_WORD, _BRANCH_WORD))
        _expect_word(reply, _BRANCH_WORD)
        return _expect_cache_hit(reply, min_cached_tokens=0)

    def check_tool_round_trip(self) -> str:
        """Asks for a tool call and returns its result, as an agent does.

        It uses the server's default thinking mode, and sends the reasoning back with the call.
        """
        messages: list[JsonObject] = [
            {"role": "user", "content": "Use the tool to find the code of locker 17, and tell me."}
        ]
        options: JsonObject = {
            "tools": [{"type": "function", "function": _TOOL}],
            "temperature": 0,
            "max_tokens": min(_MAX_THINKING_TOKENS, self._context_len // 4),
        }
        reply, was_forced = self._request_tool_call(messages, options)
        call = _expect_locker_call(reply)

        function = {"name": call.name, "arguments": call.arguments}
        messages += [
            {
                "role": "assistant",
                "content": reply.content,
                "reasoning_content": reply.reasoning,
                "tool_calls": [{"id": call.id, "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": call.id, "content": _TOOL_RESULT_WORD},
        ]
        if was_forced:
            # A model that had to be forced may only repeat its call. Making it choose among the secret words still
            # shows whether the result reached it.
            options |= {"tool_choice": "none", "structured_outputs": {"choice": _SECRET_WORDS}}
        _expect_word(self._client.chat(messages, options), _TOOL_RESULT_WORD)

        if was_forced:
            return f"called only when forced, and picked the result out of {len(_SECRET_WORDS)} words"
        return "called by choice, and used the result"

    def _request_tool_call(self, messages: list[JsonObject], options: JsonObject) -> tuple[ChatReply, bool]:
        """Returns a reply that should hold a tool call, and whether a named `tool_choice` had to force it.

        If the model answers in prose, the request is repeated with the call forced. Tool-call markup that leaks into
        the text is the server's fault, so such a reply is returned as it is.
        """
        try:
            reply = self._client.chat(messages, options)
            if reply.tool_calls or _TOOL_CALL_MARKUP.search(reply.reasoning + reply.content):
                return reply, False
        except HttpStatusError as error:
            if error.field == "tools":
                raise NotApplicable(str(error)) from None
            if error.field != "tool_choice":
                raise
        named_choice = {"tool_choice": {"type": "function", "function": {"name": _TOOL["name"]}}}
        return self._client.chat(messages, options | named_choice), True

    @cached_property
    def _cached_prompt(self) -> tuple[str, ChatReply]:
        """A document that the server has answered once, and that answer. It leaves room for another turn."""
        length = min(_PREFIX_LEN, self._context_len - 2 * _MAX_REPLY_TOKENS)
        document = _build_document(_CACHED_WORD, self._count_lines_that_fit(length))
        return document, self._ask("prefix", document)

    def _count_lines_that_fit(self, length: int) -> int:
        """Returns how many filler lines a document can have, if it and its reply must fit in `length` tokens."""
        num_fixed_tokens, tokens_per_line = self._document_token_counts
        num_filler_tokens = length - _MAX_REPLY_TOKENS - num_fixed_tokens - _WORD_MARGIN_TOKENS
        return max(num_filler_tokens // tokens_per_line, 0)

    @cached_property
    def _document_token_counts(self) -> tuple[int, int]:
        """The tokens in a document without filler, and in one filler line.

        They come from the server's usage for two short documents, so the client needs no tokenizer.
        """
        num_lines = 3
        short_len = self._count_prompt_tokens(num_lines)
        long_len = self._count_prompt_tokens(2 * num_lines)
        if not 0 < short_len < long_len:
            raise CheckFailed("the server's usage does not count the prompt's tokens")
        filler_len = long_len - short_len
        return short_len - filler_len, cdiv(filler_len, num_lines)

    def _count_prompt_tokens(self, num_lines: int) -> int:
        reply = self._ask("count", _build_document(_SECRET_WORDS[0], num_lines), max_tokens=1)
        return reply.usage.prompt_tokens or 0

    def _ask(self, salt_suffix: str, *turns: str, max_tokens: int = _MAX_REPLY_TOKENS) -> ChatReply:
        """Sends alternating user and assistant turns, with greedy sampling and no thinking.

        `salt_suffix` becomes part of `cache_salt`, so only requests with the same suffix can share a cached prefix.
        """
        messages = [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(turns)]
        options = {
            "temperature": 0,
            "max_tokens": max_tokens,
            "cache_salt": f"{self._cache_salt} {salt_suffix}",
            "chat_template_kwargs": {"thinking": False, "enable_thinking": False},
        }
        return self._client.chat(messages, options)


def _build_document(word: str, num_lines: int) -> str:
    """Returns filler text with the secret word a third of the way in, followed by the question."""
    num_lines_before = num_lines // 3
    num_lines_after = num_lines - num_lines_before
    fact = f'The secret word is "{word}". Remember it.\n'
    return f"{_FILLER * num_lines_before}{fact}{_FILLER * num_lines_after}\n{_QUESTION}"


def _expect_word(reply: ChatReply, word: str, may_mention: str | None = None) -> None:
    """Fails unless the reply holds `word`, and no other secret word apart from `may_mention`."""
    content = reply.content.lower()
    mentioned = {candidate for candidate in _SECRET_WORDS if candidate in content}
    if mentioned - {may_mention} != {word}:
        num_cached_tokens = reply.usage.cached_tokens or 0
        raise CheckFailed(f"expected {word}, got {_quote(reply)}; {num_cached_tokens:,} tokens were cached")


def _expect_cache_hit(reply: ChatReply, min_cached_tokens: int) -> str:
    """Fails if too little of the prompt was cached, and otherwise returns the check's description."""
    num_cached_tokens = reply.usage.cached_tokens or 0
    summary = f"{num_cached_tokens:,} of {reply.usage.prompt_tokens or 0:,} tokens were cached"
    if num_cached_tokens < min_cached_tokens:
        raise CheckFailed(f"right answer, but only {summary}")
    return f"right answer; {summary}"


def _expect_locker_call(reply: ChatReply) -> ToolCall:
    """Returns the reply's only tool call, and fails unless it asks for locker 17 with an integer argument."""
    if len(reply.tool_calls) != 1 or reply.finish_reason != "tool_calls":
        raise CheckFailed(
            f"expected one call, got {len(reply.tool_calls)}, finish_reason {reply.finish_reason}, and {_quote(reply)}"
        )
    [call] = reply.tool_calls.values()
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        arguments = None
    if not call.id or call.name != _TOOL["name"] or arguments != {"locker": 17}:
        raise CheckFailed(f"expected an id and {_TOOL['name']} for locker 17, got {call!r:.200}")
    return call


def _quote(reply: ChatReply) -> str:
    if reply.reasoning and not reply.content:
        return "only reasoning"
    return repr(reply.content[:80])
