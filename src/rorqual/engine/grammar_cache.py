"""Compiles each grammar once, on a background thread, for all the sequences that use it."""

import time
from collections import OrderedDict
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from rorqual.scheduler.messages import EngineLimits
from rorqual.text.grammar.threads import GrammarThreadPool
from rorqual.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NUM_COMPILE_THREADS = 8
# This many compiled grammars are kept after their last sequence has finished.
_MAX_UNUSED_GRAMMARS = 32


class CompiledGrammar(NamedTuple):
    """A grammar in its state at the start of an answer. Sequences copy the matcher, and never advance this one."""

    matcher: "LLMatcher"
    first_bitmask: bytes  # One bit for each token id, set if an answer may start with that token.
    eos_token_ids: list[int]


@dataclass(eq=False)
class CachedGrammar:
    """A grammar's text and its compilation, shared by all the sequences that use it."""

    lark: str  # The grammar in llguidance's Lark syntax.
    ref_count: int = 0
    # The compilation. It starts only when one of the grammar's sequences nears the head of the waiting queue.
    job: Future[CompiledGrammar] | None = None
    # The time at which computing the first bitmask began. It is None before and after that work.
    busy_since: float | None = None


class GrammarCache:
    """Holds the grammars that sequences use, and the most recently used others. Only the step loop may call it."""

    def __init__(self, limits: EngineLimits, folder: Path) -> None:
        self._limits = limits
        self._folder = folder
        # Both are keyed by the grammar's text. The least recently used of the unused grammars comes first.
        self._used: dict[str, CachedGrammar] = {}
        self._unused: OrderedDict[str, CachedGrammar] = OrderedDict()
        self._threads = GrammarThreadPool(_NUM_COMPILE_THREADS)
        self._vocabulary_lock = Lock()
        self._vocabulary: LLTokenizer | None = None

    def acquire(self, lark: str) -> CachedGrammar:
        """Returns the one object for this text, so that a long grammar is stored once. Pair it with `release`."""
        grammar = self._used.get(lark) or self._unused.pop(lark, None) or CachedGrammar(lark)
        self._used[grammar.lark] = grammar
        grammar.ref_count += 1
        return grammar

    def release(self, grammar: CachedGrammar) -> None:
        """Drops one reference. After the last one, the grammar stays cached only if it has compiled successfully."""
        grammar.ref_count -= 1
        if grammar.ref_count > 0:
            return
        del self._used[grammar.lark]

        job = grammar.job
        if job is None:
            return
        was_cancelled = job.cancel()
        if was_cancelled or not job.done() or job.exception():
            return
        self._unused[grammar.lark] = grammar
        if len(self._unused) > _MAX_UNUSED_GRAMMARS:
            self._unused.popitem(last=False)

    def compile(self, grammar: CachedGrammar) -> Future[CompiledGrammar]:
        """Returns the grammar's compilation job, which the first call starts."""
        if grammar.job is None:
            grammar.job = self._threads.submit(self._compile, grammar)
        return grammar.job

    def warm_up(self) -> None:
        """Loads the vocabulary now, because that holds the GIL for up to half a second.

        An error is not raised here. Each grammar tries again, and fails with that error.
        """
        wait([self._threads.submit(self._load_vocabulary)])

    def close(self) -> None:
        self._threads.close()
        self._unused.clear()
        self._vocabulary = None

    def _compile(self, grammar: CachedGrammar) -> CompiledGrammar:
        from rorqual.text.grammar.matcher import check_matcher, create_matcher

        vocabulary = self._load_vocabulary()
        matcher = create_matcher(vocabulary, grammar.lark)
        grammar.busy_since = time.monotonic()
        first_bitmask = matcher.compute_bitmask()
        grammar.busy_since = None
        check_matcher(matcher)
        return CompiledGrammar(matcher, first_bitmask, vocabulary.eos_tokens)

    def _load_vocabulary(self) -> "LLTokenizer":
        """Returns llguidance's view of the tokenizer, which the first call builds."""
        from rorqual.text.grammar.matcher import build_llguidance_tokenizer

        with self._vocabulary_lock:
            if self._vocabulary is None:
                tokenizer = Tokenizer(self._folder)
                vocab_size = self._limits.vocab_size
                token_bytes = [tokenizer.token_bytes(token_id) for token_id in range(vocab_size)]
                added_token_ids = [token_id for token_id in tokenizer.added_tokens if token_id < vocab_size]
                eos_token_ids = self._limits.merge_eos_token_ids(tokenizer.eos_token_id)
                self._vocabulary = build_llguidance_tokenizer(token_bytes, added_token_ids, eos_token_ids)
            return self._vocabulary
