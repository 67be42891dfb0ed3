"""Tracks one sequence's progress through its reasoning and grammar, and computes the bitmasks for its next step.

A reply is optional reasoning, ended by the think-end token, and then the answer. The thinking budget limits the
reasoning, by forcing the think-end token, and the grammar constrains the answer. A reply that has a grammar may not end
inside its reasoning, because it would then lack the answer that was asked for.

A bitmask has one bit for each token id, which is set if the token is allowed. A step needs a bitmask for each token
that it samples: one at the position of each draft, and one after the last draft. A *job* is a `Future` that computes
one step's bitmasks, usually on a background thread.
"""

import time
from concurrent.futures import Future
from functools import cache
from typing import TYPE_CHECKING, Any

from rorqual.engine.grammar_cache import CachedGrammar, CompiledGrammar
from rorqual.errors import summarize_error
from rorqual.scheduler.messages import OutputConstraints
from rorqual.sizes import round_up

if TYPE_CHECKING:
    from llguidance import LLMatcher

# A sequence fails if the bitmasks of one step take longer than this.
MAX_MASK_TIME_S = 30.0
# The sampler reads a bitmask as 32-bit words.
_BITS_PER_WORD = 32


class GrammarState:
    """The structured output state of one sequence, which has a grammar, a thinking budget or both.

    It has at most one job at a time, and only that job touches the matcher.
    """

    def __init__(self, constraints: OutputConstraints, grammar: CachedGrammar | None, vocab_size: int) -> None:
        # `constraints` itself is not kept, because it holds another copy of the grammar's text.
        self.grammar = grammar
        self.think_start_id = constraints.think_start_id
        self.think_end_id = constraints.think_end_id
        self.thinking_token_budget = constraints.thinking_token_budget
        self.is_reasoning = constraints.think_end_id is not None

        # The job that computes the next step's bitmasks. It is None until the grammar has been compiled.
        self.job: Future[list[bytes]] | None = None
        self.is_ready = False  # Whether `job` is known to have succeeded.
        self.busy_since: float | None = None  # The time at which the running job began.
        self.last_job_cpu_s = 0.0  # The last job's CPU time, or infinity while a job that missed its step still runs.

        self._bitmask_bytes = round_up(vocab_size, _BITS_PER_WORD) // 8
        self._num_output_tokens = 0
        self._compiled: CompiledGrammar | None = None
        # The matcher is copied at the answer's first token, so that a waiting sequence does not hold one.
        self._matcher: LLMatcher | None = None

    def accept_tokens(self, token_ids: list[int]) -> list[int]:
        """Records newly committed tokens, and returns the ones that belong to the answer."""
        is_first_output = bool(token_ids) and self._num_output_tokens == 0
        if is_first_output and self.think_start_id is not None and token_ids[0] != self.think_start_id:
            self.is_reasoning = False

        answer_token_ids = []
        for token_id in token_ids:
            if not self.is_reasoning:
                answer_token_ids.append(token_id)
            elif token_id == self.think_end_id:
                self.is_reasoning = False
        self._num_output_tokens += len(token_ids)
        return answer_token_ids

    def needs_matcher(self, draft_token_ids: list[int]) -> bool:
        """Returns whether the next step may reach the grammar. If not, its bitmasks are too cheap to need a thread."""
        return self.grammar is not None and (not self.is_reasoning or self.think_end_id in draft_token_ids)

    def compute_first_bitmasks(self, compiled: CompiledGrammar | None) -> list[bytes]:
        """Takes the compiled grammar, if there is one, and returns the first step's bitmasks without matching."""
        self._compiled = compiled
        return self.compute_bitmasks([], [])

    def compute_bitmasks(self, answer_token_ids: list[int], draft_token_ids: list[int]) -> list[bytes]:
        """Advances the grammar over the answer's new tokens, and returns the next step's bitmasks.

        The list stops at the first draft that is banned, because the step cannot get past it. Trailing bitmasks that
        ban nothing are left out too, so an empty list allows every token.
        """
        self.busy_since = time.monotonic()
        start_cpu_s = time.thread_time()

        allow_all = _build_bitmask_without((), self._bitmask_bytes)
        reasoning_bitmask = allow_all
        if self._compiled:
            reasoning_bitmask = _build_bitmask_without(tuple(self._compiled.eos_token_ids), self._bitmask_bytes)

        # There is one item for each position that still needs a bitmask. The last position has no draft.
        remaining_drafts: list[int | None] = [*draft_token_ids, None]
        bitmasks: list[bytes] = []
        is_reasoning = self.is_reasoning
        while is_reasoning and remaining_drafts:
            assert self.think_end_id is not None
            num_reasoning_tokens = self._num_output_tokens + len(bitmasks)
            must_end = self.thinking_token_budget is not None and num_reasoning_tokens >= self.thinking_token_budget
            if must_end:
                bitmasks.append(_build_bitmask_with_only(self.think_end_id, self._bitmask_bytes))
            else:
                bitmasks.append(reasoning_bitmask)
            is_reasoning = remaining_drafts.pop(0) != self.think_end_id
            if is_reasoning and must_end:
                break

        if self.grammar is not None and not is_reasoning:
            bitmasks += self._compute_grammar_bitmasks(answer_token_ids, remaining_drafts)
        while bitmasks and bitmasks[-1] is allow_all:
            bitmasks.pop()

        self.busy_since = None
        self.last_job_cpu_s = time.thread_time() - start_cpu_s
        return bitmasks

    def get_pending_job(self) -> Future[Any] | None:
        """Returns the job on which the next bitmasks depend: their own, or before that the grammar's compilation."""
        if self.job is None and self.grammar is not None:
            return self.grammar.job
        return self.job

    def describe_failure(self) -> str | None:
        """Returns an error message if the pending job has failed or has run for too long, and otherwise None."""
        job = self.get_pending_job()
        error = job.exception() if job is not None and job.done() else None
        if error:
            when = "in mid-reply" if self._num_output_tokens else "at the reply's first token"
            return f"the grammar of structured_outputs failed {when}: {summarize_error(error)}"

        busy_since = self.busy_since
        if busy_since is None and self.grammar is not None:
            busy_since = self.grammar.busy_since
        if busy_since is not None and time.monotonic() - busy_since > MAX_MASK_TIME_S:
            return f"the grammar of structured_outputs is too costly: one step of it took over {MAX_MASK_TIME_S:g} s"
        return None

    def _compute_grammar_bitmasks(self, answer_token_ids: list[int], drafts: list[int | None]) -> list[bytes]:
        """Returns the bitmasks for the positions of `drafts`, and leaves the matcher just after the answer."""
        from rorqual.text.grammar.matcher import check_matcher, is_token_allowed

        assert self._compiled is not None
        if self._matcher is None:
            if not answer_token_ids and drafts == [None]:
                return [self._compiled.first_bitmask[: self._bitmask_bytes]]
            self._matcher = self._compiled.matcher.deep_copy()
        matcher = self._matcher
        if answer_token_ids:
            matcher.consume_tokens(answer_token_ids)

        bitmasks = []
        for draft in drafts:
            bitmask = matcher.compute_bitmask()[: self._bitmask_bytes]
            bitmasks.append(bitmask)
            if draft is None or draft in self._compiled.eos_token_ids or not is_token_allowed(bitmask, draft):
                break
            matcher.consume_token(draft)

        num_consumed_drafts = len(bitmasks) - 1
        if num_consumed_drafts > 0:
            matcher.rollback(num_consumed_drafts)
        check_matcher(matcher)
        return bitmasks


@cache
def _build_bitmask_without(banned_token_ids: tuple[int, ...], num_bytes: int) -> bytes:
    """Returns a bitmask that allows all other tokens. Equal calls return the same object, which callers rely on."""
    bitmask = bytearray(b"\xff" * num_bytes)
    for token_id in banned_token_ids:
        byte_idx, bit_idx = divmod(token_id, 8)
        bitmask[byte_idx] &= ~(1 << bit_idx)
    return bytes(bitmask)


def _build_bitmask_with_only(token_id: int, num_bytes: int) -> bytes:
    return (1 << token_id).to_bytes(num_bytes, "little")
