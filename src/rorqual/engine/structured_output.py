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

from rorqual.engine.grammar_cache import Compiled, Grammar, Grammars
from rorqual.errors import one_line
from rorqual.scheduler.messages import Guidance, Limits, Update
from rorqual.scheduler.output import Masks, Plan
from rorqual.scheduler.scheduler import Scheduler
from rorqual.scheduler.sequence import Sequence
from rorqual.text.grammar.threads import Threads

if TYPE_CHECKING:
    from llguidance import LLMatcher

PATIENCE_S = 0.003  # how long a server's step waits for masks, once its forward pass is launched
LONGEST_S = 30.0  # that a sequence's masks may take before it fails
_USUAL_S = 0.0002  # a step waits this much longer for each guided sequence
_IDLE_S = 0.02  # with nothing else to do, the loop waits this long before it looks for new requests
# The pools are separate, so that no quick job queues behind a slow one.
_MASK_THREADS = 16
_SLOW_THREADS = 4


class Guide:
    """Of one sequence. It has one job at a time, which alone touches the matcher."""

    def __init__(self, guidance: Guidance, grammar: Grammar | None, vocab_size: int) -> None:
        self.grammar = grammar  # stands for `guidance.grammar`, whose copy of the text is not kept
        self.opener = guidance.opener
        self.closer = guidance.closer
        self.budget = guidance.budget
        self._mask_bytes = -(-vocab_size // 32) * 4
        self._compiled: Compiled | None = None
        self._matcher: LLMatcher | None = None  # copied at the answer's first token, so a waiting sequence has none
        self._length = 0  # of the reply
        self.reasons = guidance.closer is not None
        self.job: Future[list[bytes]] | None = None  # for its next step; None until its grammar is compiled
        self.ready = False  # `job` is known to have succeeded
        self.busy_since: float | None = None
        self.cpu_s = 0.0  # that its last job took; more than any patience once a job is late

    def take(self, tokens: list[int]) -> list[int]:
        """Returns those that belong to the answer."""
        answer = []
        if tokens and not self._length and self.opener not in (None, tokens[0]):
            self.reasons = False
        for token in tokens:
            answer += [] if self.reasons else [token]
            self.reasons &= token != self.closer
        self._length += len(tokens)
        return answer

    def needs_matcher(self, drafts: list[int]) -> bool:
        """Whether its next step may reach its grammar. Otherwise its masks cost too little to be worth a thread."""
        return self.grammar is not None and (not self.reasons or self.closer in drafts)

    def begin(self, compiled: Compiled | None) -> list[bytes]:
        """The masks of its first step, which cost no work on the grammar."""
        self._compiled = compiled
        return self.follow([], [])

    def follow(self, answer: list[int], drafts: list[int]) -> list[bytes]:
        """A mask for each draw, up to the last that has any ban and that the drafts before it can reach."""
        self.busy_since, started = time.monotonic(), time.thread_time()
        masks: list[bytes] = []
        reasons = self.reasons
        free = _mask_without((), self._mask_bytes)
        reasoning = _mask_without(tuple(self._compiled.eos_tokens), self._mask_bytes) if self._compiled else free
        ahead: list[int | None] = [*drafts, None]
        while reasons and ahead:
            draft, closer = ahead.pop(0), self.closer
            assert closer is not None
            forced = self.budget is not None and self._length + len(masks) >= self.budget
            masks.append((1 << closer).to_bytes(self._mask_bytes, "little") if forced else reasoning)
            if (reasons := draft != closer) and forced:
                break
        if self.grammar is not None and not reasons:
            masks += self._match(answer, ahead)
        while masks and masks[-1] is free:
            masks.pop()
        self.busy_since, self.cpu_s = None, time.thread_time() - started
        return masks

    def awaited(self) -> Future[Any] | None:
        """The job that stands between the sequence and its next masks."""
        return self.job or (self.grammar.job if self.grammar else None)

    def failure(self) -> str | None:
        job = self.awaited()
        if job is not None and job.done() and (error := job.exception()):
            when = "in mid-reply" if self._length else "at the reply's first token"
            return f"the grammar of structured_outputs failed {when}: {one_line(error)}"
        since = self.busy_since or (self.grammar.busy_since if self.grammar else None)
        if since and time.monotonic() - since > LONGEST_S:
            return f"the grammar of structured_outputs is too costly: one step of it took over {LONGEST_S:g} s"
        return None

    def _match(self, answer: list[int], ahead: list[int | None]) -> list[bytes]:
        from rorqual.text.grammar.matcher import allows, check

        assert self._compiled is not None
        if self._matcher is None:
            if not answer and ahead == [None]:
                return [self._compiled.first_mask[: self._mask_bytes]]
            self._matcher = self._compiled.matcher.deep_copy()
        matcher = self._matcher
        masks = []
        if answer:
            matcher.consume_tokens(answer)
        for draft in ahead:
            masks.append(matcher.compute_bitmask()[: self._mask_bytes])
            if draft is None or draft in self._compiled.eos_tokens or not allows(masks[-1], draft):
                break
            matcher.consume_token(draft)
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        check(matcher)
        return masks


class Guides:
    """A sequence whose masks are late sits a step out. With no `patience`, steps wait, and so every run is the same."""

    def __init__(self, scheduler: Scheduler, limits: Limits, folder: Path, patience: float | None) -> None:
        self._scheduler = scheduler
        self._vocab_size = limits.vocab_size
        self._patience = patience
        self._slow_above = patience or LONGEST_S
        self._guides: dict[int, Guide] = {}
        self._unready: set[int] = set()  # ids whose latest job is not yet known to have succeeded
        self._grammars = Grammars(limits, folder)
        self._masking = Threads(_MASK_THREADS)
        self._slow = Threads(_SLOW_THREADS)

    def add(self, sequence_id: int, guidance: Guidance) -> None:
        """Call it as soon as the scheduler has the sequence."""
        grammar = None if guidance.grammar is None else self._grammars.acquire(guidance.grammar)
        self._guides[sequence_id] = Guide(guidance, grammar, self._vocab_size)
        self._scheduler.sequences[sequence_id].paused = True

    def remove(self, sequence_id: int) -> None:
        guide = self._guides.pop(sequence_id, None)
        if guide is None:
            return
        self._unready.discard(sequence_id)
        if guide.job:
            guide.job.cancel()
        if guide.grammar:
            self._grammars.release(guide.grammar)

    def warm_up(self) -> None:
        self._grammars.warm_up()

    def prepare(self) -> list[Update]:
        """Before a step is planned: starts the grammars near the head of the queue, and ends those that failed."""
        if not self._guides:
            return []
        failures = []
        for sequence, error in self._review():
            failures.append(Update(sequence.id, [], "error", sequence.cached_tokens, error=error))
            self._scheduler.abort(sequence.id)
            self.remove(sequence.id)
        if failures:
            self._review()  # others have moved up; any of them that fails stays paused, and ends in the next step
        return failures

    def watched(self, plan: Plan) -> dict[int, int]:
        """By row, the sequences that may need masks in this step, or in their next, which needs this one's drafts."""
        if not self._guides:
            return {}
        watched, ends = {}, {chunk.row: chunk.end for chunk in plan.chunks if chunk.samples}
        for sequence in self._scheduler.running:
            if sequence.row in ends and (guide := self._guides.get(sequence.id)):
                reach = ends[sequence.row] + 1 + self._scheduler.drafts - sequence.prompt_length
                if guide.grammar is not None or reach >= (guide.budget or 0):
                    watched[sequence.row] = sequence.id
        return watched

    def masks(self, watched: dict[int, int]) -> Masks:
        """Call it when every earlier step is committed."""
        guides = {row: self._guides[id] for row, id in watched.items() if id in self._guides}
        jobs = [guide.job for guide in guides.values() if guide.job]
        wait(jobs, LONGEST_S if self._patience is None else self._patience + _USUAL_S * len(jobs))
        masks = Masks()
        owners: dict[tuple[int, ...], int] = {}  # the first row that has these very objects as its masks
        for row, guide in guides.items():
            if guide.job is None or not _succeeded(guide.job):
                masks.late.append(row)
                guide.cpu_s = math.inf
            elif bits := guide.job.result():
                owner = owners.setdefault(tuple(map(id, bits)), row)
                if owner == row:
                    masks.by_row[row] = bits
                else:
                    masks.same_as[row] = owner
        return masks

    def advance(self, updates: list[Update]) -> None:
        for update in updates if self._guides else ():
            if (guide := self._guides.get(update.id)) is None:
                continue
            answer = guide.take(update.tokens)
            if update.finish_reason:
                self.remove(update.id)
                continue
            sequence = self._scheduler.sequences[update.id]
            if guide.grammar is None and not guide.reasons:  # the rest of its reply is free
                self.remove(update.id)
                sequence.paused = False
                continue
            drafts = sequence.drafts
            guide.ready = False
            self._unready.add(update.id)
            if guide.needs_matcher(drafts):
                threads = self._slow if guide.cpu_s > self._slow_above else self._masking
                guide.job = threads.submit(guide.follow, answer, drafts)
            else:
                guide.job = _finished(guide.follow(answer, drafts))

    def rest(self) -> None:
        """For when nothing can run: waits briefly for a job that may change that."""
        jobs = {guide.awaited() for _, guide in self._near() if not guide.ready}
        wait([job for job in jobs if job], _IDLE_S, FIRST_COMPLETED)

    def close(self) -> None:
        self._guides.clear()
        self._masking.close()
        self._slow.close()
        self._grammars.close()

    def _near(self) -> list[tuple[Sequence, Guide]]:
        """The guided sequences that the next step may run. Their number does not grow with the queue.

        One that was preempted while its job ran is among them wherever it waits, since it has yet to be paused.
        """
        ids = [sequence.id for sequence in (*self._scheduler.running, *self._scheduler.candidates())]
        near = dict.fromkeys(id for id in (*ids, *self._unready) if id in self._guides)
        return [(self._scheduler.sequences[id], self._guides[id]) for id in near]

    def _review(self) -> list[tuple[Sequence, str]]:
        """Pauses or resumes each sequence that the next step may run. Returns those that failed, with the causes."""
        near = self._near()
        for _, guide in near:  # all are started before any is awaited
            if guide.job is None and guide.grammar is not None:
                self._grammars.compile(guide.grammar)
        failures = []
        for sequence, guide in near:
            waiting = sequence.row < 0
            if not guide.ready and (error := self._poll(guide, block=waiting and self._patience is None)):
                failures.append((sequence, error))
                sequence.paused = True
            elif waiting:
                sequence.paused = not guide.ready
            else:
                # A slow one runs only with its masks in hand, so that no step waits for it a second time.
                slow = guide.cpu_s > self._slow_above
                sequence.paused = slow and bool(sequence.pending or not guide.ready)
            if guide.ready:
                self._unready.discard(sequence.id)
        return failures

    def _poll(self, guide: Guide, block: bool) -> str | None:
        """Updates `guide.ready`, and returns the cause if the guide has failed."""
        job = guide.awaited()
        while block and job is not None and not job.done() and not guide.failure():
            wait([job], _IDLE_S)
        if guide.job is None and (job is None or _succeeded(job)):
            guide.job = _finished(guide.begin(job.result() if job else None))
        guide.ready = guide.job is not None and _succeeded(guide.job)
        return None if guide.ready else guide.failure()


def _finished(masks: list[bytes]) -> Future[list[bytes]]:
    job: Future[list[bytes]] = Future()
    job.set_result(masks)
    return job


@cache
def _mask_without(banned: tuple[int, ...], size: int) -> bytes:
    mask = bytearray(b"\xff" * size)
    for token in banned:
        mask[token // 8] &= ~(1 << token % 8)
    return bytes(mask)


def _succeeded(job: Future[Any]) -> bool:
    return job.done() and not job.cancelled() and job.exception() is None
