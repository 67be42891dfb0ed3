"""Feeds fixed tokens through an engine, and records or replaces what passes between a DeepSeek model's parts."""

import dataclasses
from collections import defaultdict

import torch

from tests.support.driving import Driver, random_prompt

CHUNKS = {"one pass": 512, "chunks of 37": 37, "chunks of 129": 129, "decode": 512, "mixed": 61}


def errors(actual, reference):
    return (actual.float() - reference.float()).norm(dim=-1) / reference.float().norm(dim=-1)


def feed(core, ids, mode="one pass", recorder=None, given=None, skip=False):
    """Returns logits by position. After the first `given` tokens, it decodes the others in place of what it samples.

    Unless the decoder may `skip`, every position has its logits.
    """
    driver, logits = Driver(core), {}
    if not skip:
        core.scheduler.decoder_reach = 0
    if mode == "mixed":
        for seed, length in enumerate((3, 150, 70)):
            driver.add(random_prompt(length, seed), 25, logprobs=None)
        driver.step()
    given = given or {"decode": 1, "mixed": len(ids) - 30}.get(mode, len(ids))
    run = driver.add(ids[:given], len(ids) - given + 1, logprobs=None)
    sequence, runner = core.scheduler.sequences[run.id], core.runner
    launch, step = runner.launch, runner.run

    def keep(chunks, outputs):
        offset = 0
        for index, chunk in enumerate(chunks):
            if chunk.row == sequence.row:
                states = None if outputs.states is None else outputs.states[offset : offset + chunk.size]
                rows = outputs.logits[index : index + 1] if states is None else runner.step.model.logits(states)
                logits.update(zip(range(chunk.end - chunk.size, chunk.end), rows.cpu(), strict=True))
            offset += chunk.size
        return outputs

    def forced(plan):
        if recorder:
            recorder.row = sequence.row
        for chunk in plan.chunks:
            if chunk.row == sequence.row and chunk.tokens is None:
                runner.step.rows.sampler.upcoming[chunk.row, 0] = ids[chunk.end - 1]
                if runner.prefetcher:
                    runner.prefetcher.catch_up()
                    runner.prefetcher.upcoming[chunk.row, 0] = ids[chunk.end - 1]
        return launch(plan)

    runner.launch, runner.run = forced, lambda chunks, mode: keep(chunks, step(chunks, mode))
    driver.finish()
    unseen = torch.full_like(logits[len(ids) - 1], torch.nan)
    return torch.stack([logits.get(position, unseen) for position in range(len(ids))])


class Recorder:
    """Collects one row's activations as `layers.L.KEY`. `replacements`, by position, take the place of some."""

    def __init__(self, replacements=None):
        self.row, self.seen, self.replacements = -1, defaultdict(dict), replacements or {}
        self.layer = self.batch = None

    def __getitem__(self, key):
        return torch.stack([self.seen[key][position] for position in sorted(self.seen[key])])

    def exchange(self, key, values):
        """Records `values`, [T, ...], and then overwrites them if there is a replacement."""
        key, tokens = f"layers.{self.layer}.{key}", (self.batch.rows == self.row).nonzero()[:, 0]
        positions = self.batch.positions[tokens].tolist()
        self.seen[key].update(zip(positions, values[tokens].cpu(), strict=True))
        if key in self.replacements:
            values[tokens] = self.replacements[key][positions].to(values)
        return values

    def output(self, function, key):
        return lambda *args: self.exchange(key, function(*args))

    def sublayer(self, function, layer, kind):
        def recorded(x, *args):
            self.layer, self.batch = layer, args[-1]
            return self.exchange(f"{kind}_out", function(self.exchange(f"{kind}_in", x), *args))

        return recorded

    def router(self, route):
        """Replaced experts get their own weights, through a table that has a row for each token."""

        def recorded(logits, router, batch):
            experts, weights = route(logits, router, batch)
            given = self.exchange("expert_ids", experts.sort().values)
            if f"layers.{self.layer}.expert_ids" not in self.replacements:
                return experts, weights
            by_index = dataclasses.replace(batch, token_ids=torch.arange(len(given), device=given.device).int())
            return route(logits, router._replace(bias=None, table=given), by_index)

        return recorded

    def watch(self, layers):
        for index, layer in enumerate(layers):
            layer.attention = self.sublayer(layer.attention, index, "attn")
            layer.moe = self.sublayer(layer.moe, index, "ffn")
