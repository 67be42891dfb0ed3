"""Runs structured output for the step loop: starts the jobs that compute bitmasks, and collects them for each step.

A *constrained* sequence has a grammar or a thinking budget. Its bitmasks depend on the tokens and drafts of the
previous step, so threads compute them during the next step's forward pass. They are *late* if they are not ready when
that step samples.

No token is ever sampled without its bitmask. A constrained sequence is paused from `add` until its first bitmasks
exist, and in each step it samples only if its job has finished. Only a finished job that returns no bitmasks allows
every token.
"""

import math
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

from rorqual.engine.grammar_cache import GrammarCache
from rorqual.engine.grammar_state import MAX_MASK_TIME_S, GrammarState
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, OutputConstraints
from rorqual.scheduler.output import GrammarBitmasks, SchedulerOutput
from rorqual.scheduler.scheduler import Scheduler
from rorqual.scheduler.sequence import Sequence
from rorqual.text.grammar.threads import GrammarThreadPool

# How long a server's step waits for bitmasks once its forward pass has been launched.
SERVER_MASK_TIMEOUT_S = 0.003
# A step waits this much longer for each constrained sequence in it.
_MASK_TIMEOUT_PER_SEQ_S = 0.0002
# When nothing can run, the step loop waits this long for a job before it looks for new requests.
_IDLE_WAIT_S = 0.02
# Slow jobs have a thread pool of their own, so that a quick job never queues behind one.
_NUM_MASK_THREADS = 16
_NUM_SLOW_MASK_THREADS = 4


class StructuredOutputManager:
    """Holds the `GrammarState` of each constrained sequence, and pauses the sequences whose bitmasks are not ready.

    A sequence whose grammar bitmask is not ready within `mask_timeout_s` samples nothing and repeats the step. If
    `mask_timeout_s` is None, steps wait for every bitmask, so that runs are repeatable.

    In each step, the engine core calls `prepare_step`, `find_constrained_seqs` and, if that found any,
    `collect_bitmasks`. It passes the outputs of each committed step to `advance`.
    """

    def __init__(self, scheduler: Scheduler, limits: EngineLimits, folder: Path, mask_timeout_s: float | None) -> None:
        self._scheduler = scheduler
        self._vocab_size = limits.vocab_size
        self._mask_timeout_s = mask_timeout_s
        self._slow_threshold_s = mask_timeout_s or MAX_MASK_TIME_S
        self._states: dict[int, GrammarState] = {}  # The key is the sequence id.
        self._unready_seq_ids: set[int] = set()  # The sequences whose latest job is not yet known to have succeeded.
        self._grammar_cache = GrammarCache(limits, folder)
        self._mask_threads = GrammarThreadPool(_NUM_MASK_THREADS)
        self._slow_mask_threads = GrammarThreadPool(_NUM_SLOW_MASK_THREADS)

    def add(self, seq_id: int, constraints: OutputConstraints) -> None:
        """Registers a constrained sequence and pauses it. Call it right after adding the sequence to the scheduler."""
        grammar = None if constraints.grammar is None else self._grammar_cache.acquire(constraints.grammar)
        self._states[seq_id] = GrammarState(constraints, grammar, self._vocab_size)
        self._scheduler.sequences[seq_id].is_paused = True

    def remove(self, seq_id: int) -> None:
        """Drops a sequence's state, if it has any, and cancels its job."""
        state = self._states.pop(seq_id, None)
        if state is None:
            return
        self._unready_seq_ids.discard(seq_id)
        if state.job:
            state.job.cancel()
        if state.grammar:
            self._grammar_cache.release(state.grammar)

    def warm_up(self) -> None:
        """Loads the vocabulary now, so that the first request with a grammar does not stall the step loop."""
        self._grammar_cache.warm_up()

    def prepare_step(self) -> list[EngineCoreOutput]:
        """Pauses or resumes sequences before a step is scheduled, and starts compiling the grammars needed next.

        Sequences whose grammar has failed are aborted. Returns their error outputs.
        """
        if not self._states:
            return []
        error_outputs = []
        for seq, error in self._update_paused_seqs():
            error_output = EngineCoreOutput(
                seq_id=seq.seq_id,
                new_token_ids=[],
                finish_reason="error",
                num_cached_tokens=seq.num_cached_tokens,
                error=error,
            )
            error_outputs.append(error_output)
            self._scheduler.abort(seq.seq_id)
            self.remove(seq.seq_id)

        if error_outputs:
            # Other sequences have moved up the queue. Any of them that fails stays paused, and ends in the next step.
            self._update_paused_seqs()
        return error_outputs

    def find_constrained_seqs(self, scheduler_output: SchedulerOutput) -> dict[int, int]:
        """Maps `seq_idx` to sequence id for the sequences of this step that may need bitmasks.

        A sequence that may need them only in its next step is included, because those depend on this step's drafts.
        """
        if not self._states:
            return {}
        end_by_seq_idx = {chunk.seq_idx: chunk.end for chunk in scheduler_output.chunks if chunk.needs_sampling}
        max_tokens_per_step = 1 + self._scheduler.num_speculative_tokens

        constrained_seqs = {}
        for seq in self._scheduler.running:
            state = self._states.get(seq.seq_id)
            if state is None or seq.seq_idx not in end_by_seq_idx:
                continue
            max_output_len_in_next_step = end_by_seq_idx[seq.seq_idx] + max_tokens_per_step - seq.prompt_len
            if state.grammar is not None or max_output_len_in_next_step >= (state.thinking_token_budget or 0):
                constrained_seqs[seq.seq_idx] = seq.seq_id
        return constrained_seqs

    def collect_bitmasks(self, constrained_seqs: dict[int, int]) -> GrammarBitmasks:
        """Waits for the bitmasks of the sequences that `find_constrained_seqs` returned, up to the timeout.

        Every earlier step must have been committed.
        """
        states = {
            seq_idx: self._states[seq_id] for seq_idx, seq_id in constrained_seqs.items() if seq_id in self._states
        }
        jobs = [state.job for state in states.values() if state.job]
        if self._mask_timeout_s is None:
            wait(jobs, MAX_MASK_TIME_S)
        else:
            wait(jobs, self._mask_timeout_s + _MASK_TIMEOUT_PER_SEQ_S * len(jobs))

        result = GrammarBitmasks()
        # Sequences that have the very same bitmask objects share one copy, which belongs to the first of them.
        owner_by_object_ids: dict[tuple[int, ...], int] = {}
        for seq_idx, state in states.items():
            if state.job is None or not _has_succeeded(state.job):
                result.late_seq_indices.append(seq_idx)
                state.last_job_cpu_s = math.inf
                continue
            bitmasks = state.job.result()
            if not bitmasks:
                continue
            owner_idx = owner_by_object_ids.setdefault(tuple(map(id, bitmasks)), seq_idx)
            if owner_idx == seq_idx:
                result.by_seq_idx[seq_idx] = bitmasks
            else:
                result.shared_with[seq_idx] = owner_idx
        return result

    def advance(self, outputs: list[EngineCoreOutput]) -> None:
        """Gives each constrained sequence its committed tokens, and starts the job for its next bitmasks."""
        if not self._states:
            return
        for output in outputs:
            state = self._states.get(output.seq_id)
            if state is None:
                continue
            answer_token_ids = state.accept_tokens(output.new_token_ids)
            if output.finish_reason:
                self.remove(output.seq_id)
                continue
            seq = self._scheduler.sequences[output.seq_id]
            if state.grammar is None and not state.is_reasoning:  # The rest of the reply is unconstrained.
                self.remove(output.seq_id)
                seq.is_paused = False
                continue

            state.is_ready = False
            self._unready_seq_ids.add(output.seq_id)
            if state.needs_matcher(seq.draft_token_ids):
                threads = self._slow_mask_threads if self._is_slow(state) else self._mask_threads
                state.job = threads.submit(state.compute_bitmasks, answer_token_ids, seq.draft_token_ids)
            else:
                state.job = _make_finished_job(state.compute_bitmasks(answer_token_ids, seq.draft_token_ids))

    def wait_for_any_job(self) -> None:
        """Waits briefly for a job that may unpause a sequence. The step loop calls it when nothing can run."""
        jobs = {state.get_pending_job() for _, state in self._get_upcoming_states() if not state.is_ready}
        wait([job for job in jobs if job], _IDLE_WAIT_S, FIRST_COMPLETED)

    def close(self) -> None:
        self._states.clear()
        self._mask_threads.close()
        self._slow_mask_threads.close()
        self._grammar_cache.close()

    def _is_slow(self, state: GrammarState) -> bool:
        """Returns whether the sequence's last job took longer than a step waits."""
        return state.last_job_cpu_s > self._slow_threshold_s

    def _get_upcoming_states(self) -> list[tuple[Sequence, GrammarState]]:
        """Returns the constrained sequences that the next step may run. Their number does not grow with the queue.

        A sequence that was preempted while its job ran is included wherever it waits, because it has yet to be paused.
        """
        seqs = self._scheduler.running + self._scheduler.get_admission_candidates()
        seq_ids = [seq.seq_id for seq in seqs]
        seq_ids.extend(self._unready_seq_ids)
        unique_seq_ids = dict.fromkeys(seq_id for seq_id in seq_ids if seq_id in self._states)
        return [(self._scheduler.sequences[seq_id], self._states[seq_id]) for seq_id in unique_seq_ids]

    def _update_paused_seqs(self) -> list[tuple[Sequence, str]]:
        """Pauses or resumes each sequence that the next step may run. Returns the failed ones, with their errors."""
        upcoming = self._get_upcoming_states()
        # Every compilation is started before any is awaited, so that they run in parallel.
        for _, state in upcoming:
            if state.job is None and state.grammar is not None:
                self._grammar_cache.compile(state.grammar)

        failures = []
        for seq, state in upcoming:
            is_waiting = not seq.is_running
            error = None
            if not state.is_ready:
                error = self._poll(state, block=is_waiting and self._mask_timeout_s is None)

            if error:
                failures.append((seq, error))
                seq.is_paused = True
            elif is_waiting:
                seq.is_paused = not state.is_ready
            else:
                # A slow sequence runs only once its bitmasks are ready, so that no step waits for it a second time.
                has_next_bitmasks = state.is_ready and seq.num_pending_steps == 0
                seq.is_paused = self._is_slow(state) and not has_next_bitmasks
            if state.is_ready:
                self._unready_seq_ids.discard(seq.seq_id)
        return failures

    def _poll(self, state: GrammarState, block: bool) -> str | None:
        """Updates `state.is_ready`, and returns an error message if the sequence has failed.

        With `block`, it first waits until the pending job has finished or has run for too long.
        """
        job = state.get_pending_job()
        if block and job is not None:
            while not job.done() and not state.describe_failure():
                wait([job], _IDLE_WAIT_S)

        # Until a sequence has a job of its own, the pending job is its grammar's compilation, if it has a grammar.
        if state.job is None and (job is None or _has_succeeded(job)):
            compiled = job.result() if job else None
            state.job = _make_finished_job(state.compute_first_bitmasks(compiled))
        state.is_ready = state.job is not None and _has_succeeded(state.job)
        return None if state.is_ready else state.describe_failure()


def _make_finished_job(bitmasks: list[bytes]) -> Future[list[bytes]]:
    job: Future[list[bytes]] = Future()
    job.set_result(bitmasks)
    return job


def _has_succeeded(job: Future[Any]) -> bool:
    return job.done() and not job.cancelled() and job.exception() is None
