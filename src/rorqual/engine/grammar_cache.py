"""Compiles each grammar once, for all the sequences that use it."""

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
_MAX_UNUSED_GRAMMARS = 32  # compiled grammars that no sequence uses


class CompiledGrammar(NamedTuple):
    """A grammar at the start of an answer. Sequences copy the matcher, and never advance it."""

    matcher: "LLMatcher"
    first_bitmask: bytes
    eos_token_ids: list[int]


@dataclass(eq=False)
class CachedGrammar:
    lark: str
    ref_count: int = 0
    job: Future[CompiledGrammar] | None = None  # None until one of its users nears the head of the queue
    busy_since: float | None = None  # set while its first mask is computed


class GrammarCache:
    """Call it from the step loop's thread only."""

    def __init__(self, limits: EngineLimits, folder: Path) -> None:
        self._limits = limits
        self._folder = folder
        self._used: dict[str, CachedGrammar] = {}
        self._unused: OrderedDict[str, CachedGrammar] = OrderedDict()  # least recently used first
        self._threads = GrammarThreadPool(_NUM_COMPILE_THREADS)
        self._vocabulary_lock = Lock()
        self._vocabulary: LLTokenizer | None = None

    def acquire(self, lark: str) -> CachedGrammar:
        """Equal texts give the same object, so a long grammar is held once. Pair each call with a `release`."""
        grammar = self._used.get(lark) or self._unused.pop(lark, None) or CachedGrammar(lark)
        self._used[grammar.lark] = grammar
        grammar.ref_count += 1
        return grammar

    def release(self, grammar: CachedGrammar) -> None:
        grammar.ref_count -= 1
        if grammar.ref_count:
            return
        del self._used[grammar.lark]
        job = grammar.job
        if job is None or job.cancel() or not job.done() or job.exception():
            return
        self._unused[grammar.lark] = grammar
        if len(self._unused) > _MAX_UNUSED_GRAMMARS:
            self._unused.popitem(last=False)

    def compile(self, grammar: CachedGrammar) -> Future[CompiledGrammar]:
        """Only the first call starts a job."""
        if grammar.job is None:
            grammar.job = self._threads.submit(self._compile, grammar)
        return grammar.job

    def warm_up(self) -> None:
        """Loading the vocabulary holds the interpreter for up to half a second. If it fails, so will each grammar."""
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
        first_mask = matcher.compute_bitmask()
        grammar.busy_since = None
        check_matcher(matcher)
        return CompiledGrammar(matcher, first_mask, vocabulary.eos_tokens)

    def _load_vocabulary(self) -> "LLTokenizer":
        from rorqual.text.grammar.matcher import build_llguidance_tokenizer

        with self._vocabulary_lock:
            if self._vocabulary is None:
                tokenizer = Tokenizer(self._folder)
                size = self._limits.vocab_size
                spellings = [tokenizer.token_bytes(token) for token in range(size)]
                added = [token for token in tokenizer.added_tokens if token < size]
                self._vocabulary = build_llguidance_tokenizer(
                    spellings, added, self._limits.merge_eos_token_ids(tokenizer.eos_token_id)
                )
            return self._vocabulary
