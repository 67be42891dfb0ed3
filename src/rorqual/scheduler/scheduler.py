"""Decides which tokens each step runs. It counts tokens and pages, and never waits for the device."""

from bisect import insort
from collections import deque
from itertools import count
from operator import attrgetter

from rorqual.heartbeat import record_progress
from rorqual.scheduler.admission import AdmissionPolicy
from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.messages import EngineCoreOutput, FinishReason, NewSequence, SchedulerStats, SpecDecodeStats
from rorqual.scheduler.output import AdmittedSequence, ChunkOutput, ScheduledChunk, SchedulerOutput
from rorqual.scheduler.sequence import Sequence
from rorqual.scheduler.waiting import MAX_ADMISSION_CANDIDATES, WaitingQueue, by_arrival

# Every rank is sent each admitted sequence's tokens and logit_bias. A step admits no more once it has this many tokens,
# so that the choices of a large request are not all copied at once. An entry of logit_bias weighs as three tokens.
_MAX_ADMITTED_TOKENS_PER_STEP = 2 << 20
_NONFINITE_LOGITS_ERROR = "the model's logits are not finite: its weights may be damaged, or may overflow this dtype"


class Scheduler:
    """Every `schedule` that returns a plan is followed, in the same order, by one `commit`.

    `decoder_reach` is for a model whose last layers skip all but that many tokens before each place where their state
    is needed: a prompt's end, or a snapshot.
    """

    def __init__(
        self, allocator: KVCacheManager, max_sequences: int, max_tokens: int, decoder_reach: int = 0, drafts: int = 0
    ) -> None:
        assert max_sequences * (1 + drafts) <= max_tokens  # every decode fits in every step
        self.num_speculative_tokens = drafts
        self.spec_decode_stats = SpecDecodeStats(accepted=[0] * drafts)
        self.kv_cache_manager = allocator
        self.max_num_batched_tokens = max_tokens
        self.decoder_reach = decoder_reach
        self.sequences: dict[int, Sequence] = {}
        self.running: list[Sequence] = []  # both by arrival
        self._waiting_queue = WaitingQueue(allocator, decoder_reach)
        self.waiting = self._waiting_queue.sequences
        self._admission_policy = AdmissionPolicy(allocator, self._waiting_queue, self.running)
        self.newly_admitted: list[tuple[int, int]] = []  # id and hit of those that the last plan gave their first row
        self.total_prefill_tokens = self.total_scheduled_tokens = 0  # tokens
        self._free_seq_indices = list(reversed(range(max_sequences)))
        self._steps_in_flight: deque[list[tuple[Sequence, int, ScheduledChunk]]] = (
            deque()
        )  # with the sequence's epoch then
        self._arrival_counter = count()
        self._num_preemptions = self._num_steps = 0

    def add_sequence(self, new: NewSequence) -> None:
        assert new.prompt_token_ids and new.sampling_params.max_tokens > 0  # it could never finish
        first_choice = None if new.first_choice_id is None else self.sequences.get(new.first_choice_id)
        sequence = Sequence.from_new_sequence(
            new, next(self._arrival_counter), first_choice.prompt if first_choice else None
        )
        self.sequences[new.seq_id] = sequence
        self._waiting_queue.add(sequence, self._get_prefilling())

    def abort(self, sequence_id: int) -> None:
        sequence = self.sequences.pop(sequence_id, None)
        if sequence is not None and sequence.seq_idx < 0:
            self._waiting_queue.remove(sequence)
        elif sequence is not None:
            self.kv_cache_manager.free(sequence)
            self._remove_from_running(sequence)

    def get_admission_candidates(self) -> list[Sequence]:
        """Returns the waiting sequences that admission will consider next, paused or not: at most 2 * LOOKAHEAD."""
        if len(self.waiting) <= MAX_ADMISSION_CANDIDATES:
            return self.waiting[:]
        fitting = self._waiting_queue.find_fitting(self.kv_cache_manager.pool.num_available_pages, with_paused=True)
        return list(dict.fromkeys(self.waiting[:MAX_ADMISSION_CANDIDATES] + fitting))

    def reset_prefix_cache(self, preempt: bool) -> bool:
        while preempt and self.running:
            self._preempt(self.running[-1])
        if self.running:
            return False
        self.kv_cache_manager.reset_prefix_cache()
        for sequence in self.waiting:
            sequence.backdated_to = None
            self._waiting_queue.refresh_estimates(sequence)
        return True

    def make_stats(self) -> SchedulerStats:
        pool = self.kv_cache_manager.pool
        return SchedulerStats(
            len(self.running),
            len(self.waiting),
            len(pool.ref_counts),
            pool.num_pages,
            self._num_preemptions,
            self._num_steps,
        )

    def schedule(self) -> SchedulerOutput | None:
        plan, self.newly_admitted = SchedulerOutput(), []
        if self.running and self.kv_cache_manager.keeps_snapshots:
            self._waiting_queue.pin_hits()
        displaced = self._admission_policy.limit_overtaking(self._num_steps, self._preempt)
        preemptions = self._num_preemptions
        stepped = self._schedule_decodes(plan)
        prefills = self._schedule_prefills(plan, displaced, admit=preemptions == self._num_preemptions)
        stepped += prefills
        self.kv_cache_manager.finish_step(stepped)
        for leader in prefills:
            if leader.followers:
                self._waiting_queue.release_followers(leader, self._get_prefilling())
        if not stepped:
            return None
        self._steps_in_flight.append(
            [(each, each.epoch, chunk) for each, chunk in zip(stepped, plan.chunks, strict=True)]
        )
        self._num_steps += 1
        self.total_scheduled_tokens += sum(chunk.num_tokens for chunk in plan.chunks)
        return plan

    def commit(self, results: list[ChunkOutput]) -> list[EngineCoreOutput]:
        updates = []
        for (sequence, epoch, chunk), result in zip(self._steps_in_flight.popleft(), results, strict=True):
            if epoch != sequence.epoch:
                continue
            if result.has_nonfinite_logits:
                updates.append(self._fail_nonfinite(sequence))
                continue
            sequence.prompt_logprobs += result.prompt_logprobs
            if result.token_ids:
                self.spec_decode_stats.observe_draft(result.num_verified_drafts, len(result.token_ids) - 1)
                updates.append(self._append_tokens(sequence, result))
            else:  # after late masks, `scheduled` stays: its rings have been written that far
                sequence.num_pending_steps -= chunk.needs_sampling
        return updates

    def _get_prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.num_scheduled_tokens < sequence.prefill_end]

    def _schedule_decodes(self, plan: SchedulerOutput) -> list[Sequence]:
        """Oldest first. Only the youngest is ever preempted, so the oldest always finishes."""
        stepped = []
        for sequence in list(self.running):
            ending = sequence.num_output_tokens + sequence.num_pending_steps >= sequence.sampling_params.max_tokens
            if sequence.num_prefill_tokens_left or ending or sequence.is_paused:
                continue
            end = min(sequence.num_scheduled_tokens + 1 + self.num_speculative_tokens, sequence.max_computed_len)
            while sequence.seq_idx >= 0 and not self.kv_cache_manager.allocate_slots(sequence, end, plan):
                youngest = self.running[-1]
                pinned = self.kv_cache_manager.max_pinned_len
                if pinned and (len(self.running) == 1 or youngest.num_tokens - youngest.prefix_hit_len > pinned):
                    self.kv_cache_manager.unpin_snapshots()  # The waiters have less to recompute than the youngest would.
                else:
                    self._preempt(youngest)
            if sequence.seq_idx >= 0:
                sequence.num_scheduled_tokens, sequence.num_pending_steps = end, sequence.num_pending_steps + 1
                plan.chunks.append(
                    ScheduledChunk(
                        sequence.seq_idx,
                        end,
                        num_logprobs=sequence.sampling_params.logprobs,
                        max_num_drafts=self.num_speculative_tokens,
                    )
                )
                stepped.append(sequence)
        for sequence in stepped:  # only now, so that no snapshot takes a page that a decode needs
            if sequence.num_scheduled_tokens > self.kv_cache_manager.next_snapshot_len(sequence):
                self.kv_cache_manager.take_snapshot(sequence, plan)
        return stepped

    def _schedule_prefills(self, plan: SchedulerOutput, displaced: Sequence | None, admit: bool) -> list[Sequence]:
        """Half the budget goes to the oldest prompt, so none starves, and the rest to those nearest their end."""
        budget = self.max_num_batched_tokens - len(plan.chunks) * (1 + self.num_speculative_tokens)
        prefilling = self._get_prefilling()
        queued = (
            self._waiting_queue.find_fitting(self._admission_policy.count_admissible_pages(displaced))
            if admit and self._free_seq_indices
            else []
        )
        candidates = prefilling + queued
        if (
            displaced
            and admit
            and self._free_seq_indices
            and displaced.num_pages_needed <= self.kv_cache_manager.pool.num_available_pages
        ):
            first = displaced
        elif candidates:
            first = self._admission_policy.select_priority_prompt(candidates, self._num_steps)
        else:
            return []

        shares: dict[Sequence, int] = {}
        admitted: list[Sequence] = []
        admitted_tokens = 0
        for turn, sequence in enumerate([first, *sorted(candidates, key=attrgetter("num_prefill_tokens_left"))]):
            if not budget:
                break
            if sequence.seq_idx < 0:
                may_admit = self._free_seq_indices and admitted_tokens < _MAX_ADMITTED_TOKENS_PER_STEP
                if not (may_admit and self._try_admit(sequence, plan, prefilling, displaced)):
                    continue
                prefilling.append(sequence)
                admitted.append(sequence)
                admitted_tokens += sequence.num_tokens + 3 * len(sequence.sampling_params.logit_bias)
            left = self._find_chunk_boundary(sequence) - sequence.num_scheduled_tokens - shares.get(sequence, 0)
            share = min(left, budget if turn else -(-budget // 2))
            shares[sequence] = shares.get(sequence, 0) + share
            budget -= share
        self.kv_cache_manager.release_copy_sources()
        self._waiting_queue.update_after_admissions(
            admitted, prefilling
        )  # Followers may ask for snapshots, so chunks are cut after this.
        for sequence, share in shares.items():
            self._schedule_prefill_chunk(
                sequence, min(share, self._find_chunk_boundary(sequence) - sequence.num_scheduled_tokens), plan
            )
        return list(shares)

    def _find_chunk_boundary(self, sequence: Sequence) -> int:
        """A length at which a chunk must end, because a token is sampled or a snapshot taken there."""
        branches = (length for length in sequence.fork_points if length > sequence.num_scheduled_tokens)
        return min(sequence.prefill_end, self.kv_cache_manager.next_snapshot_len(sequence), *branches)

    def _try_admit(
        self, sequence: Sequence, plan: SchedulerOutput, prefilling: list[Sequence], displaced: Sequence | None
    ) -> bool:
        room = self._admission_policy.count_admissible_pages(None if sequence is displaced else displaced)
        if sequence.num_pages_needed > room or self._admission_policy.should_delay_short_seq(sequence):
            return False
        hit = self._waiting_queue.refresh_estimates(sequence)
        if self._waiting_queue.try_follow_leader(sequence, prefilling) or sequence.num_pages_needed > room:
            return False
        fits = self.kv_cache_manager.admit(sequence, self._free_seq_indices.pop(), plan, hit)
        assert fits
        record_progress()
        self._waiting_queue.remove(sequence)
        self._admission_policy.record_admission(sequence)
        insort(self.running, sequence, key=by_arrival)
        if not sequence.epoch:
            self.newly_admitted.append((sequence.seq_id, sequence.num_cached_tokens))
        admission = AdmittedSequence(
            seq_idx=sequence.seq_idx,
            num_computed_tokens=sequence.num_scheduled_tokens,
            token_ids=sequence.get_token_ids(0, sequence.num_tokens)
            if sequence.output_token_ids
            else sequence.prompt.token_ids,
            prompt_len=sequence.prompt_len,
            sampling_params=sequence.sampling_params,
        )
        plan.admitted_seqs.append(admission)
        return True

    def _schedule_prefill_chunk(self, sequence: Sequence, size: int, plan: SchedulerOutput) -> None:
        start, end = sequence.num_scheduled_tokens, sequence.num_scheduled_tokens + size
        allocator, stop = self.kv_cache_manager, self._find_chunk_boundary(sequence)
        rewind = max(allocator.layout.max_rewind if allocator.keeps_snapshots else 0, 1)
        # Where a periodic snapshot would cut the next chunk short, it is taken now, if this chunk can stand alone.
        stands_alone = not self.decoder_reach or size >= self.decoder_reach + rewind
        if stop == allocator.next_snapshot_len(sequence) < min(end + size, sequence.prefill_end) and stands_alone:
            stop = end
        # After a replayed hit, a short tail runs whole: that costs little, and one approximation is better than two.
        short_tail = (
            sequence.prefix_hit_len and sequence.prefill_end - sequence.prefix_hit_len <= allocator.bounded_replay_len
        )
        skips = self.decoder_reach and not sequence.needs_prompt_logprobs and not short_tail
        sequence.num_scheduled_tokens, sequence.rings_complete = end, end == stop or not skips
        sampling, last = sequence.sampling_params, end == sequence.prefill_end
        sequence.num_pending_steps += last
        self.total_prefill_tokens += size
        plan.chunks.append(
            ScheduledChunk(
                sequence.seq_idx,
                end,
                sequence.get_token_ids(start, end).tolist(),
                needs_sampling=last,
                needed_from=max(stop - rewind, 0) if skips else 0,
                bounded_replay_range=(
                    max(sequence.prefix_hit_len - allocator.bounded_replay_len, 0),
                    sequence.prefix_hit_len,
                )
                if allocator.bounded_replay_len
                else (0, 0),
                num_logprobs=sampling.logprobs if last else None,
                num_prompt_logprobs=sampling.prompt_logprobs,
                prompt_target_ids=sequence.get_token_ids(start + 1, end + 1).tolist()
                if sequence.needs_prompt_logprobs
                else [],
                next_prompt_token_id=0 if last else sequence.get_token_ids(end, end + 1)[0],
            )
        )
        if end == stop:
            allocator.take_snapshot(sequence, plan)

    def _append_tokens(self, sequence: Sequence, result: ChunkOutput) -> EngineCoreOutput:
        prompt_logprobs = sequence.prompt_logprobs if sequence.needs_prompt_logprobs else None
        reason: FinishReason | None = None
        sequence.num_pending_steps, sequence.draft_token_ids = sequence.num_pending_steps - 1, result.draft_token_ids
        fed = sequence.num_tokens + len(result.token_ids) - 1
        sequence.num_scheduled_tokens = min(
            fed + sequence.num_pending_steps * (1 + self.num_speculative_tokens), sequence.max_computed_len
        )
        tokens = []
        for token in result.token_ids:
            tokens.append(token)
            sequence.output_token_ids.append(token)
            if (
                sequence.sampling_params.is_stop_token(token)
                and sequence.num_output_tokens > sequence.sampling_params.min_tokens
            ):
                reason = "stop"
            elif sequence.num_output_tokens == sequence.sampling_params.max_tokens:
                reason = "length"
            if reason:
                self.abort(sequence.seq_id)
                break
        logprobs = result.logprobs and result.logprobs[: len(tokens)]
        return EngineCoreOutput(sequence.seq_id, tokens, reason, sequence.num_cached_tokens, logprobs, prompt_logprobs)

    def _fail_nonfinite(self, sequence: Sequence) -> EngineCoreOutput:
        """Ends a sequence whose logits were not finite. What it has computed may be spoilt, so none of it is cached."""
        del self.sequences[sequence.seq_id]
        self.kv_cache_manager.discard(sequence)
        self._remove_from_running(sequence)
        return EngineCoreOutput(
            sequence.seq_id, [], "error", sequence.num_cached_tokens, error=_NONFINITE_LOGITS_ERROR, is_model_error=True
        )

    def _preempt(self, sequence: Sequence) -> None:
        self.kv_cache_manager.free(sequence)
        self._remove_from_running(sequence)
        sequence.prompt_logprobs = []
        self._waiting_queue.add(sequence, self._get_prefilling())
        self._num_preemptions += 1

    def _remove_from_running(self, sequence: Sequence) -> None:
        """Frees the row of a sequence whose pages have been released."""
        self.running.remove(sequence)
        self._admission_policy.record_exit(sequence)
        self._free_seq_indices.append(sequence.seq_idx)
        sequence.seq_idx, sequence.num_pending_steps = -1, 0
        sequence.epoch += 1
        if sequence.followers:
            self._waiting_queue.release_followers(sequence, self._get_prefilling())
