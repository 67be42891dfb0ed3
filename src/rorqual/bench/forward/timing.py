"""The two ways to run and time a synthetic batch: exactly as specified, or as a server would launch it."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rorqual.bench.forward.options import ForwardOptions
from rorqual.bench.forward.synthetic_batch import ReplayInputs, SyntheticBatch
from rorqual.runner.graph_capture import graph_capture
from rorqual.runner.inputs import count_next_drafts, is_decode_only
from rorqual.runner.pending_output import PendingOutput


class StepResult(NamedTuple):
    """A copy of what one run of a step computed."""

    # [num_samples, ...] hidden states in the model's dtype from `ExactStep`, and [num_samples, vocab_size] float32
    # logits from `ServedStep`.
    values: Tensor
    token_ids: Tensor | None  # [num_samples] int32. It is None if the sampler is excluded.
    draft_token_ids: Tensor | None  # [num_seqs, num_speculative_tokens] int32. It is None without a drafter.


class TimedStep(Protocol):
    """A step that can be run, checked and timed."""

    timer: str  # This names the clock in the result file.
    graph_mode: str  # This is "full", "piecewise" or "eager".
    num_padded_tokens: int

    def run(self) -> None:
        """Runs the step once, from the current state."""

    def compute_result(self, eager: bool) -> StepResult:
        """Runs the step once from the batch's first state. With `eager`, the same work runs without CUDA graphs."""

    def time_replays(self, replays: Sequence[ReplayInputs]) -> list[float]:
        """Runs the step on each of the inputs, and returns the times in microseconds."""


class ExactStep:
    """Runs the step function on exactly this batch, with no padding.

    On a GPU it is captured as one CUDA graph, so that the times exclude the host. On a CPU it runs eagerly.
    """

    def __init__(self, batch: SyntheticBatch, options: ForwardOptions) -> None:
        runner = batch.runner
        self._batch = batch
        self._step = replace(runner.step, drafter=None) if options.exclude_drafter else runner.step
        self._runs_sampler = not options.exclude_sampler
        self._inputs, self._sampling_inputs, self._descriptor, self._engram_rows = runner.prepare_inputs(batch.chunks)
        self._outputs: tuple[Tensor, Tensor | None] | None = None  # These are the hidden states and the token ids.

        # Of the backends for collectives, only NCCL can be captured in a graph.
        self._on_gpu = runner.device.type == "cuda"
        self._uses_graph = self._on_gpu and (runner.mesh.world_group.size == 1 or runner.mesh.uses_nccl)
        self.timer = "graph_events" if self._uses_graph else "wall_clock"
        self.graph_mode = "full" if self._uses_graph else "eager"
        self.num_padded_tokens = batch.num_tokens
        self.run = self._run_eagerly
        if self._on_gpu:
            self._compile_and_capture()

    def compute_result(self, eager: bool) -> StepResult:
        self._batch.restore()
        if self._uses_graph and not eager:
            self.run()
            outputs = self._graph_outputs
        else:
            self._run_eagerly()
            outputs = self._outputs
        assert outputs is not None
        hidden_states, token_ids = outputs
        return StepResult(
            values=hidden_states.index_select(0, self._sampling_inputs.logits_indices),
            token_ids=None if token_ids is None else token_ids.clone(),
            draft_token_ids=_copy_drafts(self._batch) if self._step.drafter else None,
        )

    def time_replays(self, replays: Sequence[ReplayInputs]) -> list[float]:
        if not self._uses_graph:
            return [self._time_by_wall_clock(inputs) for inputs in replays]

        # An extra first replay keeps the GPU busy while the host gets ahead of it. Its time is not reported.
        replays = [self._batch.sample_replay_inputs(), *replays]
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in replays]
        for inputs, (start, end) in zip(replays, events, strict=True):
            self._batch.rewind(inputs)
            start.record()
            self.run()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events[1:]]

    def _compile_and_capture(self) -> None:
        from rorqual.ops.common.launch import compile_only  # It imports Triton, which a CPU run does not need.

        runner = self._batch.runner
        if is_decode_only(self._batch.chunks):
            # A server's decode graph must serve every context length, so its kernels are sized for max_model_len.
            self._descriptor = self._descriptor._replace(max_seq_len=runner.resolved_config.max_model_len)
        with compile_only():
            self._run_eagerly()
        runner.mesh.barrier()

        if self._uses_graph:
            self._batch.restore()
            with graph_capture() as capture:
                self.run = capture(self._run_eagerly)
            self._graph_outputs = self._outputs  # Every replay writes to these tensors.

    def _run_eagerly(self) -> None:
        self._outputs = None  # This frees the previous run's outputs before the new ones are allocated.
        sampling_inputs = self._sampling_inputs
        step = self._step
        num_drafts = count_next_drafts(self._batch.chunks)
        if self._runs_sampler and self._descriptor.is_decode:
            # This is what a server's decode graphs run.
            predictions = step.forward_decodes(self._inputs, self._descriptor, self._engram_rows)
            samples = step.sample(predictions, sampling_inputs)
            if step.drafter:
                last_hidden_states = samples.hidden_states.index_select(0, samples.last_indices)
                step.draft(last_hidden_states, sampling_inputs.chunk_seq_indices, num_drafts)
            self._outputs = (samples.hidden_states, samples.token_ids)
            return

        hidden_states = step.forward(self._inputs, self._descriptor, self._engram_rows)
        token_ids = None
        if self._runs_sampler:
            token_ids = step.sample_and_draft(hidden_states, sampling_inputs, num_drafts).token_ids
        elif step.drafter:
            # Without the sampler, the drafter starts from each chunk's last token, as if every draft were accepted.
            last_sample_indices = sampling_inputs.sample_starts[1:] - 1
            last_token_indices = sampling_inputs.logits_indices.index_select(0, last_sample_indices)
            step.draft(hidden_states.index_select(0, last_token_indices), sampling_inputs.chunk_seq_indices, num_drafts)
        self._outputs = (hidden_states, token_ids)

    def _time_by_wall_clock(self, inputs: ReplayInputs) -> float:
        self._batch.rewind(inputs)
        start = time.perf_counter()
        self.run()
        if self._on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6


class ServedStep:
    """Launches the step and reads it back as the engine's loop does, but without the scheduler.

    A step's time runs from one output to the next, so it includes the model runner's work on the host.
    """

    timer = "wall_clock"

    def __init__(self, batch: SyntheticBatch) -> None:
        self._batch = batch
        self._runner = batch.runner
        graphs = self._runner.graphs
        if graphs:
            self.graph_mode = graphs.select_mode(batch.chunks)
            self.num_padded_tokens = graphs.count_padded_tokens(batch.chunks)
        else:
            self.graph_mode = "eager"
            self.num_padded_tokens = sum(chunk.num_tokens for chunk in self._runner.trim_absent_drafts(batch.chunks))

        # A decode with fewer drafts than the configured number has padding among its samples.
        is_real_sample = []
        for chunk, decode_len in zip(batch.chunks, batch.decode_lens, strict=True):
            is_real_sample += [sample_idx < max(decode_len, 1) for sample_idx in range(chunk.num_samples)]
        self._is_real_sample = torch.tensor(is_real_sample)  # [num_samples] bool

    def run(self) -> None:
        self._runner.launch(self._batch.scheduler_output).get_outputs()

    def compute_result(self, eager: bool) -> StepResult:
        self._batch.restore()
        chunks = self._batch.chunks
        graphs = self._runner.graphs
        outputs = self._runner.run(chunks, self.graph_mode)
        if eager and graphs and self.graph_mode != "eager":
            # The functions that the graphs captured run on the same padded inputs, and on the Engram rows that the
            # replay above has left in place.
            self._batch.restore()
            outputs = graphs.replay(chunks, eager=True)
        return StepResult(
            values=outputs.logits[self._is_real_sample],
            token_ids=outputs.token_ids[self._is_real_sample],
            draft_token_ids=_copy_drafts(self._batch) if self._runner.step.drafter else None,
        )

    def time_replays(self, replays: Sequence[ReplayInputs]) -> list[float]:
        # An extra first step gives the first timestamp. With async scheduling, an extra last step keeps the queue as
        # full as it is in a server.
        queue_depth = 1 if self._runner.resolved_config.async_scheduling else 0
        replays = [self._batch.sample_replay_inputs(), *replays]
        replays += [self._batch.sample_replay_inputs() for _ in range(queue_depth)]

        pending: deque[PendingOutput] = deque()
        output_times = []
        for inputs in replays:
            self._batch.rewind(inputs)
            pending.append(self._runner.launch(self._batch.scheduler_output))
            if len(pending) > queue_depth:
                pending.popleft().get_outputs()
                output_times.append(time.perf_counter())
        for output in pending:
            output.get_outputs()
        return [(end - start) * 1e6 for start, end in pairwise(output_times)]


def _copy_drafts(batch: SyntheticBatch) -> Tensor:
    """Returns the [num_seqs, num_speculative_tokens] int32 drafts that the last step proposed."""
    return batch.runner.step.seq_states.sampler.next_input_ids[: batch.num_seqs, 1:].clone()
