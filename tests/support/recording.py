"""Runs an engine on fixed tokens, and records or replaces the activations inside a DeepSeek model."""

import dataclasses
from collections import defaultdict

import pytest
import torch

from rorqual.batch.batch import Batch
from rorqual.models.layers.mhc import Residual
from rorqual.ops.mhc import ExpertOutputs, hc_post
from rorqual.ops.moe import moe_combine
from tests.support.driving import EngineDriver, random_prompt

# Each mode is a way to split one sequence into steps, and maps to the `max_num_batched_tokens` that it needs.
# - "decode" prefills one token, and decodes all the others.
# - "mixed" shares its steps with three other sequences, and decodes its last tokens.
TOKEN_BUDGETS = {"one pass": 512, "chunks of 37": 37, "chunks of 129": 129, "decode": 512, "mixed": 61}

_MIXED_PROMPT_LENS = (3, 150, 70)
_MIXED_NUM_DECODES = 30


def parametrize_modes(default):
    """Runs a test in every mode, and marks the modes that are not in `default` as slow."""
    params = [pytest.param(mode, marks=() if mode in default else pytest.mark.slow) for mode in TOKEN_BUDGETS]
    return pytest.mark.parametrize("mode", params)


def relative_errors(actual, expected):
    """Returns the L2 norm of each row's error, divided by that of the expected row."""
    return (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


def run_teacher_forced(core, token_ids, mode="one pass", recorder=None, prompt_len=None, allow_decoder_skip=False):
    """Runs a fixed sequence through the engine, and returns its logits as [len(token_ids), vocab_size] float32.

    The first `prompt_len` tokens are the prompt. Each decode then gets the next of `token_ids`, whatever was sampled.
    A position that never ran has NaN logits. With `allow_decoder_skip`, one that V4.1's decoder skipped has arbitrary
    logits.
    """
    driver = EngineDriver(core)
    if not allow_decoder_skip:
        core.scheduler.decoder_reach = 0
    if mode == "mixed":
        for seed, other_prompt_len in enumerate(_MIXED_PROMPT_LENS):
            driver.add(random_prompt(other_prompt_len, seed), 25, logprobs=None)
        driver.step()

    if prompt_len is None:
        prompt_len_by_mode = {"decode": 1, "mixed": len(token_ids) - _MIXED_NUM_DECODES}
        prompt_len = prompt_len_by_mode.get(mode, len(token_ids))
    max_tokens = len(token_ids) - prompt_len + 1
    generation = driver.add(token_ids[:prompt_len], max_tokens, logprobs=None)
    sequence = core.scheduler.sequences[generation.id]

    runner = core.runner
    original_launch = runner.launch
    original_run = runner.run
    logits_by_position = {}

    def launch_with_forced_token(scheduler_output, *args):
        if recorder:
            recorder.seq_idx = sequence.seq_idx
        for chunk in scheduler_output.chunks:
            is_decode = chunk.token_ids is None
            if chunk.seq_idx == sequence.seq_idx and is_decode:
                _force_next_token(runner, chunk.seq_idx, token_ids[chunk.end - 1])
        return original_launch(scheduler_output, *args)

    def run_and_keep_logits(chunks, *args):
        outputs = original_run(chunks, *args)
        first_token_idx = 0
        for chunk_idx, chunk in enumerate(chunks):
            if chunk.seq_idx == sequence.seq_idx:
                if outputs.hidden_states is None:  # A decode's CUDA graph keeps only the logits.
                    logits = outputs.logits[chunk_idx : chunk_idx + 1]
                else:
                    hidden_states = outputs.hidden_states[first_token_idx : first_token_idx + chunk.num_tokens]
                    logits = runner.step.model.compute_logits(hidden_states)
                positions = range(chunk.end - chunk.num_tokens, chunk.end)
                logits_by_position.update(zip(positions, logits.cpu(), strict=True))
            first_token_idx += chunk.num_tokens
        return outputs

    runner.launch = launch_with_forced_token
    runner.run = run_and_keep_logits
    driver.finish()

    nan_logits = torch.full_like(logits_by_position[len(token_ids) - 1], torch.nan)
    return torch.stack([logits_by_position.get(position, nan_logits) for position in range(len(token_ids))])


def collect_v41_selections(expected):
    """Returns the top-k entries and experts in a golden V4.1 file, as replacements for an `ActivationRecorder`."""
    selections = {}
    for layer_idx, expert_ids in enumerate(expected["experts"]):
        selections[f"layers.{layer_idx}.expert_ids"] = expert_ids
        if f"topk.{layer_idx}" in expected:  # Only index sources select entries.
            selections[f"layers.{layer_idx}.topk"] = expected[f"topk.{layer_idx}"]
    return selections


def collect_v41_sublayer_inputs(expected):
    """Returns every sublayer's input in the quantized golden V4.1 file, as replacements for an `ActivationRecorder`."""
    inputs = {}
    for layer_idx, (attn_in, ffn_in) in enumerate(zip(expected["sub.attn_in"], expected["sub.ffn_in"], strict=True)):
        inputs[f"layers.{layer_idx}.attn_in"] = attn_in
        # The file has the MoE's input only for the last rows. The others are not compared, so any values will do.
        inputs[f"layers.{layer_idx}.ffn_in"] = torch.cat((attn_in[: -len(ffn_in)], ffn_in))
    return inputs


def _force_next_token(runner, seq_idx, token_id):
    """Overwrites the token that a sequence has sampled, on the device and in the Engram prefetcher's copy."""
    runner.step.seq_states.sampler.next_input_ids[seq_idx, 0] = token_id
    if runner.prefetcher:
        runner.prefetcher.read_pending_steps()
        runner.prefetcher.next_input_ids[seq_idx, 0] = token_id


class ActivationRecorder:
    """Collects the activations of the sequence `seq_idx`, under keys of the form `layers.LAYER_IDX.NAME`.

    `replacements` maps some keys to [seq_len, ...] tensors. The model continues with those values in place of the ones
    that it computed, and the recorder keeps the computed ones.
    """

    def __init__(self, replacements=None):
        self.replacements = replacements or {}
        self.activations = defaultdict(dict)  # It is indexed by key, and then by position.
        self.seq_idx = -1
        # These belong to the sublayer that started last.
        self.layer_idx = None
        self.batch = None

    def __getitem__(self, key):
        """Returns the recorded values as one tensor, in the order of their positions."""
        values_by_position = self.activations[key]
        return torch.stack([values_by_position[position] for position in sorted(values_by_position)])

    def record(self, name, values):
        """Records the sequence's rows of `values`, [num_tokens, ...], and then replaces them in place if asked to."""
        key = f"layers.{self.layer_idx}.{name}"
        token_indices = (self.batch.seq_indices == self.seq_idx).nonzero()[:, 0]
        positions = self.batch.positions[token_indices].tolist()
        self.activations[key].update(zip(positions, values[token_indices].cpu(), strict=True))
        if key in self.replacements:
            values[token_indices] = self.replacements[key][positions].to(values)
        return values

    def wrap_output(self, function, name):
        """Returns `function` with its result recorded."""
        return lambda *args: self.record(name, function(*args))

    def wrap_sublayer(self, sublayer, layer_idx, name):
        """Returns the sublayer with its input recorded as `NAME_in`, and its output as `NAME_out`."""

        def recorded_sublayer(x, *args):
            self.layer_idx = layer_idx
            self.batch = next(arg for arg in args if isinstance(arg, Batch))
            output = sublayer(self._record_input(f"{name}_in", x), *args)
            self.record(f"{name}_out", moe_combine(*output) if isinstance(output, ExpertOutputs) else output)
            return output

        return recorded_sublayer

    def _record_input(self, name, x):
        self.record(name, x.values)
        # Without its FP8 form, a sublayer quantizes the replaced values.
        return x._replace(fp8=None) if f"layers.{self.layer_idx}.{name}" in self.replacements else x

    def patch_residual(self, monkeypatch, copies_name, pre_gates_name="pre_gates"):
        """Records the residual and the pre gates after each sublayer. The MoE's overwrite those of attention."""
        original_write = Residual.write

        def recorded_write(residual, output):
            copies = residual.get_copies()
            gates = residual.get_gates()
            self.record(pre_gates_name, gates[:, : copies.shape[1]])
            self.record(copies_name, hc_post(copies, output, gates))
            original_write(residual, output)

        monkeypatch.setattr(Residual, "write", recorded_write)

    def wrap_router(self, route):
        """Returns `route` with each token's experts recorded as `expert_ids`, in ascending order."""

        def recorded_route(logits, router, batch):
            routing = route(logits, router, batch)
            expert_ids = self.record("expert_ids", routing.topk_indices.sort().values)
            if f"layers.{self.layer_idx}.expert_ids" not in self.replacements:
                return routing

            # The replaced experts need their own weights. Hash routing gives them, if a token's id is its index.
            token_indices = torch.arange(len(expert_ids), dtype=torch.int32, device=expert_ids.device)
            hash_router = router._replace(bias=None, hash_table=expert_ids)
            return route(logits, hash_router, dataclasses.replace(batch, token_ids=token_indices))

        return recorded_route

    def wrap_layers(self, layers):
        """Records the input and output of each layer's attention and MoE."""
        for layer_idx, layer in enumerate(layers):
            layer.attn = self.wrap_sublayer(layer.attn, layer_idx, "attn")
            layer.ffn = self.wrap_sublayer(layer.ffn, layer_idx, "ffn")

    def wrap_kv_sources(self, layers):
        """Gives each of V4.1's KV sources the same replaced input as its layer's attention, which runs after it."""
        for layer_idx, layer in enumerate(layers):
            if layer.kv_source is not None:
                layer.kv_source.start = self._wrap_kv_source(layer.kv_source.start, layer_idx)

    def _wrap_kv_source(self, start, layer_idx):
        def recorded_start(x, cos_sin, batch, bounded_replay):
            self.layer_idx = layer_idx
            self.batch = batch
            return start(self.record("attn_in", x), cos_sin, batch, bounded_replay)

        return recorded_start
