"""Says which tokens each guided sequence may draw: the closer at its thinking budget, and then what its grammar allows.

A reply that has a grammar cannot end inside its reasoning, which would leave it without the answer that was asked for.

Masks depend on the tokens and drafts of the step before. Threads compute them during the next step's forward pass.

Both gates fail closed. A guided sequence is paused from `add` until its first masks exist, and a watched row draws only
if its job has finished. Only a finished job that returns no masks means that every token is allowed.
"""

import math
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rorqual.engine.grammar_cache import CachedGrammar, CompiledGrammar, GrammarCache
from rorqual.errors import summarize_error
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, OutputConstraints
from rorqual.scheduler.output import GrammarBitmasks, SchedulerOutput
from rorqual.scheduler.scheduler import Scheduler
from rorqual.scheduler.sequence import Sequence
from rorqual.text.grammar.threads import GrammarThreadPool

if TYPE_CHECKING:
    from llguidance import LLMatcher

SERVER_MASK_TIMEOUT_S = 0.003  # how long a server's step waits for masks, once its forward pass is launched
MAX_MASK_TIME_S = 30.0  # that a sequence's masks may take before it fails
_MASK_TIMEOUT_PER_SEQ_S = 0.0002  # a step waits this much longer for each guided sequence
_IDLE_WAIT_S = 0.02  # with nothing else to do, the loop waits this long before it looks for new requests
# The pools are separate, so that no quick job queues behind a slow one.
_NUM_MASK_THREADS = 16
_NUM_SLOW_MASK_THREADS = 4


class GrammarState:
    """Of one sequence. It has one job at a time, which alone touches the matcher."""

    def __init__(self, guidance: OutputConstraints, grammar: CachedGrammar | None, vocab_size: int) -> None:
        self.grammar = grammar  # stands for `guidance.grammar`, whose copy of the text is not kept
        self.think_start_id = guidance.think_start_id
        self.think_end_id = guidance.think_end_id
        self.thinking_token_budget = guidance.thinking_token_budget
        self._mask_bytes = -(-vocab_size // 32) * 4
        self._compiled: CompiledGrammar | None = None
        self._matcher: LLMatcher | None = None  # copied at the answer's first token, so a waiting sequence has none
        self._num_output_tokens = 0  # of the reply
        self.is_reasoning = guidance.think_end_id is not None
        self.job: Future[list[bytes]] | None = None  # for its next step; None until its grammar is compiled
        self.is_ready = False  # `job` is known to have succeeded
        self.busy_since: float | None = None
        self.last_job_cpu_s = 0.0  # that its last job took; more than any patience once a job is late

    def accept_tokens(self, tokens: list[int]) -> list[int]:
        """Returns those that belong to the answer."""
        answer = []
        if tokens and not self._num_output_tokens and self.think_start_id not in (None, tokens[0]):
            self.is_reasoning = False
        for token in tokens:
            answer += [] if self.is_reasoning else [token]
            self.is_reasoning &= token != self.think_end_id
        self._num_output_tokens += len(tokens)
        return answer

    def needs_matcher(self, drafts: list[int]) -> bool:
        """Whether its next step may reach its grammar. Otherwise its masks cost too little to be worth a thread."""
        return self.grammar is not None and (not self.is_reasoning or self.think_end_id in drafts)

    def compute_first_bitmasks(self, compiled: CompiledGrammar | None) -> list[bytes]:
        """The masks of its first step, which cost no work on the grammar."""
        self._compiled = compiled
        return self.compute_bitmasks([], [])

    def compute_bitmasks(self, answer: list[int], drafts: list[int]) -> list[bytes]:
        """A mask for each draw, up to the last that has any ban and that the drafts before it can reach."""
        self.busy_since, started = time.monotonic(), time.thread_time()
        masks: list[bytes] = []
        reasons = self.is_reasoning
        free = _build_bitmask_without((), self._mask_bytes)
        reasoning = (
            _build_bitmask_without(tuple(self._compiled.eos_token_ids), self._mask_bytes) if self._compiled else free
        )
        ahead: list[int | None] = [*drafts, None]
        while reasons and ahead:
            draft, closer = ahead.pop(0), self.think_end_id
            assert closer is not None
            forced = (
                self.thinking_token_budget is not None
                and self._num_output_tokens + len(masks) >= self.thinking_token_budget
            )
            masks.append((1 << closer).to_bytes(self._mask_bytes, "little") if forced else reasoning)
            if (reasons := draft != closer) and forced:
                break
        if self.grammar is not None and not reasons:
            masks += self._compute_grammar_bitmasks(answer, ahead)
        while masks and masks[-1] is free:
            masks.pop()
        self.busy_since, self.last_job_cpu_s = None, time.thread_time() - started
        return masks

    def get_pending_job(self) -> Future[Any] | None:
        """The job that stands between the sequence and its next masks."""
        return self.job or (self.grammar.job if self.grammar else None)

    def describe_failure(self) -> str | None:
        job = self.get_pending_job()
        if job is not None and job.done() and (error := job.exception()):
            when = "in mid-reply" if self._num_output_tokens else "at the reply's first token"
            return f"the grammar of structured_outputs failed {when}: {summarize_error(error)}"
        since = self.busy_since or (self.grammar.busy_since if self.grammar else None)
        if since and time.monotonic() - since > MAX_MASK_TIME_S:
            return f"the grammar of structured_outputs is too costly: one step of it took over {MAX_MASK_TIME_S:g} s"
        return None

    def _compute_grammar_bitmasks(self, answer: list[int], ahead: list[int | None]) -> list[bytes]:
        from rorqual.text.grammar.matcher import check_matcher, is_token_allowed

        assert self._compiled is not None
        if self._matcher is None:
            if not answer and ahead == [None]:
                return [self._compiled.first_bitmask[: self._mask_bytes]]
            self._matcher = self._compiled.matcher.deep_copy()
        matcher = self._matcher
        masks = []
        if answer:
            matcher.consume_tokens(answer)
        for draft in ahead:
            masks.append(matcher.compute_bitmask()[: self._mask_bytes])
            if draft is None or draft in self._compiled.eos_token_ids or not is_token_allowed(masks[-1], draft):
                break
            matcher.consume_token(draft)
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        check_matcher(matcher)
        return masks


class StructuredOutputManager:
    """A sequence whose masks are late sits a step out. With no `patience`, steps wait, and so every run is the same."""

    def __init__(self, scheduler: Scheduler, limits: EngineLimits, folder: Path, patience: float | None) -> None:
        self._scheduler = scheduler
        self._vocab_size = limits.vocab_size
        self._mask_timeout_s = patience
        self._slow_threshold_s = patience or MAX_MASK_TIME_S
        self._states: dict[int, GrammarState] = {}
        self._unready_seq_ids: set[int] = set()  # ids whose latest job is not yet known to have succeeded
        self._grammar_cache = GrammarCache(limits, folder)
        self._mask_threads = GrammarThreadPool(_NUM_MASK_THREADS)
        self._slow_mask_threads = GrammarThreadPool(_NUM_SLOW_MASK_THREADS)

    def add(self, sequence_id: int, guidance: OutputConstraints) -> None:
        """Call it as soon as the scheduler has the sequence."""
        grammar = None if guidance.grammar is None else self._grammar_cache.acquire(guidance.grammar)
        self._states[sequence_id] = GrammarState(guidance, grammar, self._vocab_size)
        self._scheduler.sequences[sequence_id].is_paused = True

    def remove(self, sequence_id: int) -> None:
        guide = self._states.pop(sequence_id, None)
        if guide is None:
            return
        self._unready_seq_ids.discard(sequence_id)
        if guide.job:
            guide.job.cancel()
        if guide.grammar:
            self._grammar_cache.release(guide.grammar)

    def warm_up(self) -> None:
        self._grammar_cache.warm_up()

    def prepare_step(self) -> list[EngineCoreOutput]:
        """Before a step is planned: starts the grammars near the head of the queue, and ends those that failed."""
        if not self._states:
            return []
        failures = []
        for sequence, error in self._update_paused_seqs():
            failures.append(EngineCoreOutput(sequence.seq_id, [], "error", sequence.num_cached_tokens, error=error))
            self._scheduler.abort(sequence.seq_id)
            self.remove(sequence.seq_id)
        if failures:
            self._update_paused_seqs()  # others have moved up; any of them that fails stays paused, and ends in the next step
        return failures

    def find_constrained_seqs(self, plan: SchedulerOutput) -> dict[int, int]:
        """By row, the sequences that may need masks in this step, or in their next, which needs this one's drafts."""
        if not self._states:
            return {}
        watched, ends = {}, {chunk.seq_idx: chunk.end for chunk in plan.chunks if chunk.needs_sampling}
        for sequence in self._scheduler.running:
            if sequence.seq_idx in ends and (guide := self._states.get(sequence.seq_id)):
                reach = ends[sequence.seq_idx] + 1 + self._scheduler.num_speculative_tokens - sequence.prompt_len
                if guide.grammar is not None or reach >= (guide.thinking_token_budget or 0):
                    watched[sequence.seq_idx] = sequence.seq_id
        return watched

    def collect_bitmasks(self, watched: dict[int, int]) -> GrammarBitmasks:
        """Call it when every earlier step is committed."""
        guides = {row: self._states[id] for row, id in watched.items() if id in self._states}
        jobs = [guide.job for guide in guides.values() if guide.job]
        wait(
            jobs,
            MAX_MASK_TIME_S
            if self._mask_timeout_s is None
            else self._mask_timeout_s + _MASK_TIMEOUT_PER_SEQ_S * len(jobs),
        )
        masks = GrammarBitmasks()
        owners: dict[tuple[int, ...], int] = {}  # the first row that has these very objects as its masks
        for row, guide in guides.items():
            if guide.job is None or not _has_succeeded(guide.job):
                masks.late_seq_indices.append(row)
                guide.last_job_cpu_s = math.inf
            elif bits := guide.job.result():
                owner = owners.setdefault(tuple(map(id, bits)), row)
                if owner == row:
                    masks.by_seq_idx[row] = bits
                else:
                    masks.shared_with[row] = owner
        return masks

    def advance(self, updates: list[EngineCoreOutput]) -> None:
        for update in updates if self._states else ():
            if (guide := self._states.get(update.seq_id)) is None:
                continue
            answer = guide.accept_tokens(update.new_token_ids)
            if update.finish_reason:
                self.remove(update.seq_id)
                continue
            sequence = self._scheduler.sequences[update.seq_id]
            if guide.grammar is None and not guide.is_reasoning:  # the rest of its reply is free
                self.remove(update.seq_id)
                sequence.is_paused = False
                continue
            drafts = sequence.draft_token_ids
            guide.is_ready = False
            self._unready_seq_ids.add(update.seq_id)
            if guide.needs_matcher(drafts):
                threads = (
                    self._slow_mask_threads if guide.last_job_cpu_s > self._slow_threshold_s else self._mask_threads
                )
                guide.job = threads.submit(guide.compute_bitmasks, answer, drafts)
            else:
                guide.job = _make_finished_job(guide.compute_bitmasks(answer, drafts))

    def wait_for_any_job(self) -> None:
        """For when nothing can run: waits briefly for a job that may change that."""
        jobs = {guide.get_pending_job() for _, guide in self._get_upcoming_states() if not guide.is_ready}
        wait([job for job in jobs if job], _IDLE_WAIT_S, FIRST_COMPLETED)

    def close(self) -> None:
        self._states.clear()
        self._mask_threads.close()
        self._slow_mask_threads.close()
        self._grammar_cache.close()

    def _get_upcoming_states(self) -> list[tuple[Sequence, GrammarState]]:
        """The guided sequences that the next step may run. Their number does not grow with the queue.

        One that was preempted while its job ran is among them wherever it waits, since it has yet to be paused.
        """
        ids = [sequence.seq_id for sequence in (*self._scheduler.running, *self._scheduler.get_admission_candidates())]
        near = dict.fromkeys(id for id in (*ids, *self._unready_seq_ids) if id in self._states)
        return [(self._scheduler.sequences[id], self._states[id]) for id in near]

    def _update_paused_seqs(self) -> list[tuple[Sequence, str]]:
        """Pauses or resumes each sequence that the next step may run. Returns those that failed, with the causes."""
        near = self._get_upcoming_states()
        for _, guide in near:  # all are started before any is awaited
            if guide.job is None and guide.grammar is not None:
                self._grammar_cache.compile(guide.grammar)
        failures = []
        for sequence, guide in near:
            waiting = sequence.seq_idx < 0
            if not guide.is_ready and (error := self._poll(guide, block=waiting and self._mask_timeout_s is None)):
                failures.append((sequence, error))
                sequence.is_paused = True
            elif waiting:
                sequence.is_paused = not guide.is_ready
            else:
                # A slow one runs only with its masks in hand, so that no step waits for it a second time.
                slow = guide.last_job_cpu_s > self._slow_threshold_s
                sequence.is_paused = slow and bool(sequence.num_pending_steps or not guide.is_ready)
            if guide.is_ready:
                self._unready_seq_ids.discard(sequence.seq_id)
        return failures

    def _poll(self, guide: GrammarState, block: bool) -> str | None:
        """Updates `guide.ready`, and returns the cause if the guide has failed."""
        job = guide.get_pending_job()
        while block and job is not None and not job.done() and not guide.describe_failure():
            wait([job], _IDLE_WAIT_S)
        if guide.job is None and (job is None or _has_succeeded(job)):
            guide.job = _make_finished_job(guide.compute_first_bitmasks(job.result() if job else None))
        guide.is_ready = guide.job is not None and _has_succeeded(guide.job)
        return None if guide.is_ready else guide.describe_failure()


def _make_finished_job(masks: list[bytes]) -> Future[list[bytes]]:
    job: Future[list[bytes]] = Future()
    job.set_result(masks)
    return job


@cache
def _build_bitmask_without(banned: tuple[int, ...], size: int) -> bytes:
    mask = bytearray(b"\xff" * size)
    for token in banned:
        mask[token // 8] &= ~(1 << token % 8)
    return bytes(mask)


def _has_succeeded(job: Future[Any]) -> bool:
    return job.done() and not job.cancelled() and job.exception() is None
