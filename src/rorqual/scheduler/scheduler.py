"""Decides which tokens each step runs. It counts tokens and pages, and never waits for the device."""

from bisect import insort
from collections import deque
from itertools import count
from operator import attrgetter

from rorqual.heartbeat import beat
from rorqual.scheduler.admission import AdmissionPolicy
from rorqual.scheduler.kv_cache_manager import Allocator
from rorqual.scheduler.messages import Acceptance, FinishReason, Load, NewSequence, Update
from rorqual.scheduler.output import Admission, Chunk, Plan, Result
from rorqual.scheduler.sequence import Sequence
from rorqual.scheduler.waiting import LOOKAHEAD, WaitingQueue, by_arrival

# Every rank is sent each admitted sequence's tokens and logit_bias. A step admits no more once it has this many tokens,
# so that the choices of a large request are not all copied at once. An entry of logit_bias weighs as three tokens.
_ADMITTED_TOKENS = 2 << 20
_NOT_FINITE = "the model's logits are not finite: its weights may be damaged, or may overflow this dtype"


class Scheduler:
    """Every `schedule` that returns a plan is followed, in the same order, by one `commit`.

    `decoder_reach` is for a model whose last layers skip all but that many tokens before each place where their state
    is needed: a prompt's end, or a snapshot.
    """

    def __init__(
        self, allocator: Allocator, max_sequences: int, max_tokens: int, decoder_reach: int = 0, drafts: int = 0
    ) -> None:
        assert max_sequences * (1 + drafts) <= max_tokens  # every decode fits in every step
        self.drafts = drafts
        self.speculation = Acceptance(accepted=[0] * drafts)
        self.allocator = allocator
        self.max_tokens = max_tokens
        self.decoder_reach = decoder_reach
        self.sequences: dict[int, Sequence] = {}
        self.running: list[Sequence] = []  # both by arrival
        self._queue = WaitingQueue(allocator, decoder_reach)
        self.waiting = self._queue.sequences
        self._policy = AdmissionPolicy(allocator, self._queue, self.running)
        self.admitted: list[tuple[int, int]] = []  # id and hit of those that the last plan gave their first row
        self.prefilled = self.stepped = 0  # tokens
        self._free_rows = list(reversed(range(max_sequences)))
        self._in_flight: deque[list[tuple[Sequence, int, Chunk]]] = deque()  # with the sequence's epoch then
        self._arrivals = count()
        self._preemptions = self._steps = 0

    def add(self, new: NewSequence) -> None:
        assert new.prompt and new.sampling.max_tokens > 0  # it could never finish
        first_choice = None if new.first_choice is None else self.sequences.get(new.first_choice)
        sequence = Sequence.start(new, next(self._arrivals), first_choice.prompt if first_choice else None)
        self.sequences[new.id] = sequence
        self._queue.add(sequence, self._prefilling())

    def abort(self, sequence_id: int) -> None:
        sequence = self.sequences.pop(sequence_id, None)
        if sequence is not None and sequence.row < 0:
            self._queue.remove(sequence)
        elif sequence is not None:
            self.allocator.release(sequence)
            self._vacate(sequence)

    def candidates(self) -> list[Sequence]:
        """Returns the waiting sequences that admission will consider next, paused or not: at most 2 * LOOKAHEAD."""
        if len(self.waiting) <= LOOKAHEAD:
            return self.waiting[:]
        fitting = self._queue.fitting(self.allocator.pool.available, with_paused=True)
        return list(dict.fromkeys(self.waiting[:LOOKAHEAD] + fitting))

    def reset_prefix_cache(self, preempt: bool) -> bool:
        while preempt and self.running:
            self._preempt(self.running[-1])
        if self.running:
            return False
        self.allocator.reset()
        for sequence in self.waiting:
            sequence.backdated_to = None
            self._queue.look_up(sequence)
        return True

    def load(self) -> Load:
        pool = self.allocator.pool
        return Load(len(self.running), len(self.waiting), len(pool.holders), pool.size, self._preemptions, self._steps)

    def schedule(self) -> Plan | None:
        plan, self.admitted = Plan(), []
        if self.running and self.allocator.keeps_snapshots:
            self._queue.pin_hits()
        displaced = self._policy.limit_overtaking(self._steps, self._preempt)
        preemptions = self._preemptions
        stepped = self._schedule_decodes(plan)
        prefills = self._schedule_prefills(plan, displaced, admit=preemptions == self._preemptions)
        stepped += prefills
        self.allocator.seal(stepped)
        for leader in prefills:
            if leader.followers:
                self._queue.wake_followers(leader, self._prefilling())
        if not stepped:
            return None
        self._in_flight.append([(each, each.epoch, chunk) for each, chunk in zip(stepped, plan.chunks, strict=True)])
        self._steps += 1
        self.stepped += sum(chunk.size for chunk in plan.chunks)
        return plan

    def commit(self, results: list[Result]) -> list[Update]:
        updates = []
        for (sequence, epoch, chunk), result in zip(self._in_flight.popleft(), results, strict=True):
            if epoch != sequence.epoch:
                continue
            if result.not_finite:
                updates.append(self._fail(sequence))
                continue
            sequence.prompt_logprobs += result.prompt_logprobs
            if result.tokens:
                self.speculation.count(result.drafted, len(result.tokens) - 1)
                updates.append(self._extend(sequence, result))
            else:  # after late masks, `scheduled` stays: its rings have been written that far
                sequence.pending -= chunk.samples
        return updates

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.scheduled < sequence.prefill_end]

    def _schedule_decodes(self, plan: Plan) -> list[Sequence]:
        """Oldest first. Only the youngest is ever preempted, so the oldest always finishes."""
        stepped = []
        for sequence in list(self.running):
            ending = sequence.generated + sequence.pending >= sequence.sampling.max_tokens
            if sequence.prefill_left or ending or sequence.paused:
                continue
            end = min(sequence.scheduled + 1 + self.drafts, sequence.limit)
            while sequence.row >= 0 and not self.allocator.grow(sequence, end, plan):
                youngest = self.running[-1]
                pinned = self.allocator.longest_pinned
                if pinned and (len(self.running) == 1 or youngest.length - youngest.hit > pinned):
                    self.allocator.unpin()  # The waiters have less to recompute than the youngest would.
                else:
                    self._preempt(youngest)
            if sequence.row >= 0:
                sequence.scheduled, sequence.pending = end, sequence.pending + 1
                plan.chunks.append(Chunk(sequence.row, end, logprobs=sequence.sampling.logprobs, drafts=self.drafts))
                stepped.append(sequence)
        for sequence in stepped:  # only now, so that no snapshot takes a page that a decode needs
            if sequence.scheduled > self.allocator.next_snapshot(sequence):
                self.allocator.snapshot(sequence, plan)
        return stepped

    def _schedule_prefills(self, plan: Plan, displaced: Sequence | None, admit: bool) -> list[Sequence]:
        """Half the budget goes to the oldest prompt, so none starves, and the rest to those nearest their end."""
        budget = self.max_tokens - len(plan.chunks) * (1 + self.drafts)
        prefilling = self._prefilling()
        queued = self._queue.fitting(self._policy.room_beside(displaced)) if admit and self._free_rows else []
        candidates = prefilling + queued
        if displaced and admit and self._free_rows and displaced.pages_needed <= self.allocator.pool.available:
            first = displaced
        elif candidates:
            first = self._policy.oldest_prompt(candidates, self._steps)
        else:
            return []

        shares: dict[Sequence, int] = {}
        admitted: list[Sequence] = []
        admitted_tokens = 0
        for turn, sequence in enumerate([first, *sorted(candidates, key=attrgetter("prefill_left"))]):
            if not budget:
                break
            if sequence.row < 0:
                may_admit = self._free_rows and admitted_tokens < _ADMITTED_TOKENS
                if not (may_admit and self._admit(sequence, plan, prefilling, displaced)):
                    continue
                prefilling.append(sequence)
                admitted.append(sequence)
                admitted_tokens += sequence.length + 3 * len(sequence.sampling.logit_bias)
            left = self._next_stop(sequence) - sequence.scheduled - shares.get(sequence, 0)
            share = min(left, budget if turn else -(-budget // 2))
            shares[sequence] = shares.get(sequence, 0) + share
            budget -= share
        self.allocator.release_sources()
        self._queue.notice(admitted, prefilling)  # Followers may ask for snapshots, so chunks are cut after this.
        for sequence, share in shares.items():
            self._prefill(sequence, min(share, self._next_stop(sequence) - sequence.scheduled), plan)
        return list(shares)

    def _next_stop(self, sequence: Sequence) -> int:
        """A length at which a chunk must end, because a token is sampled or a snapshot taken there."""
        branches = (length for length in sequence.branches if length > sequence.scheduled)
        return min(sequence.prefill_end, self.allocator.next_snapshot(sequence), *branches)

    def _admit(self, sequence: Sequence, plan: Plan, prefilling: list[Sequence], displaced: Sequence | None) -> bool:
        room = self._policy.room_beside(None if sequence is displaced else displaced)
        if sequence.pages_needed > room or self._policy.holds_back(sequence):
            return False
        hit = self._queue.look_up(sequence)
        if self._queue.follow(sequence, prefilling) or sequence.pages_needed > room:
            return False
        fits = self.allocator.admit(sequence, self._free_rows.pop(), plan, hit)
        assert fits
        beat()
        self._queue.remove(sequence)
        self._policy.note_admission(sequence)
        insort(self.running, sequence, key=by_arrival)
        if not sequence.epoch:
            self.admitted.append((sequence.id, sequence.cached_tokens))
        admission = Admission(
            row=sequence.row,
            length=sequence.scheduled,
            tokens=sequence.tokens(0, sequence.length) if sequence.output else sequence.prompt.tokens,
            prompt_length=sequence.prompt_length,
            sampling=sequence.sampling,
        )
        plan.admissions.append(admission)
        return True

    def _prefill(self, sequence: Sequence, size: int, plan: Plan) -> None:
        start, end = sequence.scheduled, sequence.scheduled + size
        allocator, stop = self.allocator, self._next_stop(sequence)
        rewind = max(allocator.layout.rewind if allocator.keeps_snapshots else 0, 1)
        # Where a periodic snapshot would cut the next chunk short, it is taken now, if this chunk can stand alone.
        stands_alone = not self.decoder_reach or size >= self.decoder_reach + rewind
        if stop == allocator.next_snapshot(sequence) < min(end + size, sequence.prefill_end) and stands_alone:
            stop = end
        # After a replayed hit, a short tail runs whole: that costs little, and one approximation is better than two.
        short_tail = sequence.hit and sequence.prefill_end - sequence.hit <= allocator.replay
        skips = self.decoder_reach and not sequence.scores_prompt and not short_tail
        sequence.scheduled, sequence.whole = end, end == stop or not skips
        sampling, last = sequence.sampling, end == sequence.prefill_end
        sequence.pending += last
        self.prefilled += size
        plan.chunks.append(
            Chunk(
                sequence.row,
                end,
                sequence.tokens(start, end).tolist(),
                samples=last,
                needed_from=max(stop - rewind, 0) if skips else 0,
                replay=(max(sequence.hit - allocator.replay, 0), sequence.hit) if allocator.replay else (0, 0),
                logprobs=sampling.logprobs if last else None,
                prompt_logprobs=sampling.prompt_logprobs,
                prompt_targets=sequence.tokens(start + 1, end + 1).tolist() if sequence.scores_prompt else [],
                next_token=0 if last else sequence.tokens(end, end + 1)[0],
            )
        )
        if end == stop:
            allocator.snapshot(sequence, plan)

    def _extend(self, sequence: Sequence, result: Result) -> Update:
        prompt_logprobs = sequence.prompt_logprobs if sequence.scores_prompt else None
        reason: FinishReason | None = None
        sequence.pending, sequence.drafts = sequence.pending - 1, result.drafts
        fed = sequence.length + len(result.tokens) - 1
        sequence.scheduled = min(fed + sequence.pending * (1 + self.drafts), sequence.limit)
        tokens = []
        for token in result.tokens:
            tokens.append(token)
            sequence.output.append(token)
            if sequence.sampling.stops_at(token) and sequence.generated > sequence.sampling.min_tokens:
                reason = "stop"
            elif sequence.generated == sequence.sampling.max_tokens:
                reason = "length"
            if reason:
                self.abort(sequence.id)
                break
        logprobs = result.logprobs and result.logprobs[: len(tokens)]
        return Update(sequence.id, tokens, reason, sequence.cached_tokens, logprobs, prompt_logprobs)

    def _fail(self, sequence: Sequence) -> Update:
        """Ends a sequence whose logits were not finite. What it has computed may be spoilt, so none of it is cached."""
        del self.sequences[sequence.id]
        self.allocator.discard(sequence)
        self._vacate(sequence)
        return Update(sequence.id, [], "error", sequence.cached_tokens, error=_NOT_FINITE, model_fault=True)

    def _preempt(self, sequence: Sequence) -> None:
        self.allocator.release(sequence)
        self._vacate(sequence)
        sequence.prompt_logprobs = []
        self._queue.add(sequence, self._prefilling())
        self._preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        """Frees the row of a sequence whose pages have been released."""
        self.running.remove(sequence)
        self._policy.note_exit(sequence)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.pending = -1, 0
        sequence.epoch += 1
        if sequence.followers:
            self._queue.wake_followers(sequence, self._prefilling())
