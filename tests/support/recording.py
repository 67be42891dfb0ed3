"""Feeds fixed tokens through an engine, and records or replaces what passes between a DeepSeek model's parts."""

import dataclasses
from collections import defaultdict

import torch

from tests.support.driving import EngineDriver, random_prompt

TOKEN_BUDGETS = {"one pass": 512, "chunks of 37": 37, "chunks of 129": 129, "decode": 512, "mixed": 61}


def relative_errors(actual, reference):
    return (actual.float() - reference.float()).norm(dim=-1) / reference.float().norm(dim=-1)


def run_teacher_forced(core, ids, mode="one pass", recorder=None, prompt_len=None, allow_decoder_skip=False):
    """Returns logits by position. After the first `given` tokens, it decodes the others in place of what it samples.

    Unless the decoder may `skip`, every position has its logits.
    """
    driver, logits = EngineDriver(core), {}
    if not allow_decoder_skip:
        core.scheduler.decoder_reach = 0
    if mode == "mixed":
        for seed, length in enumerate((3, 150, 70)):
            driver.add(random_prompt(length, seed), 25, logprobs=None)
        driver.step()
    prompt_len = prompt_len or {"decode": 1, "mixed": len(ids) - 30}.get(mode, len(ids))
    run = driver.add(ids[:prompt_len], len(ids) - prompt_len + 1, logprobs=None)
    sequence, runner = core.scheduler.sequences[run.id], core.runner
    launch, step = runner.launch, runner.run

    def keep(chunks, outputs):
        offset = 0
        for index, chunk in enumerate(chunks):
            if chunk.seq_idx == sequence.seq_idx:
                states = (
                    None if outputs.hidden_states is None else outputs.hidden_states[offset : offset + chunk.num_tokens]
                )
                rows = (
                    outputs.compute_logits[index : index + 1]
                    if states is None
                    else runner.step.model.compute_logits(states)
                )
                logits.update(zip(range(chunk.end - chunk.num_tokens, chunk.end), rows.cpu(), strict=True))
            offset += chunk.num_tokens
        return outputs

    def forced(plan):
        if recorder:
            recorder.seq_idx = sequence.seq_idx
        for chunk in plan.chunks:
            if chunk.seq_idx == sequence.seq_idx and chunk.token_ids is None:
                runner.step.seq_states.sampler.next_input_ids[chunk.seq_idx, 0] = ids[chunk.end - 1]
                if runner.prefetcher:
                    runner.prefetcher.read_pending_steps()
                    runner.prefetcher.next_input_ids[chunk.seq_idx, 0] = ids[chunk.end - 1]
        return launch(plan)

    runner.launch, runner.run = forced, lambda chunks, mode: keep(chunks, step(chunks, mode))
    driver.finish()
    unseen = torch.full_like(logits[len(ids) - 1], torch.nan)
    return torch.stack([logits.get(position, unseen) for position in range(len(ids))])


class ActivationRecorder:
    """Collects one row's activations as `layers.L.KEY`. `replacements`, by position, take the place of some."""

    def __init__(self, replacements=None):
        self.seq_idx, self.activations, self.replacements = -1, defaultdict(dict), replacements or {}
        self.layer_idx = self.batch = None

    def __getitem__(self, key):
        return torch.stack([self.activations[key][position] for position in sorted(self.activations[key])])

    def record(self, key, values):
        """Records `values`, [T, ...], and then overwrites them if there is a replacement."""
        key, tokens = f"layers.{self.layer_idx}.{key}", (self.batch.seq_indices == self.seq_idx).nonzero()[:, 0]
        positions = self.batch.positions[tokens].tolist()
        self.activations[key].update(zip(positions, values[tokens].cpu(), strict=True))
        if key in self.replacements:
            values[tokens] = self.replacements[key][positions].to(values)
        return values

    def wrap_output(self, function, key):
        return lambda *args: self.record(key, function(*args))

    def wrap_sublayer(self, function, layer, kind):
        def recorded(x, *args):
            self.layer_idx, self.batch = layer, args[-1]
            return self.record(f"{kind}_out", function(self.record(f"{kind}_in", x), *args))

        return recorded

    def wrap_router(self, route):
        """Replaced experts get their own weights, through a table that has a row for each token."""

        def recorded(logits, router, batch):
            experts, weights = route(logits, router, batch)
            given = self.record("expert_ids", experts.sort().values)
            if f"layers.{self.layer_idx}.expert_ids" not in self.replacements:
                return experts, weights
            by_index = dataclasses.replace(batch, token_ids=torch.arange(len(given), device=given.device).int())
            return route(logits, router._replace(bias=None, hash_table=given), by_index)

        return recorded

    def wrap_layers(self, layers):
        for index, layer in enumerate(layers):
            layer.attn = self.wrap_sublayer(layer.attn, index, "attn")
            layer.ffn = self.wrap_sublayer(layer.ffn, index, "ffn")
