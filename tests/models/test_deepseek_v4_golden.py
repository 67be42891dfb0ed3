"""DeepSeek V4's trunk against outputs of DeepSeek's reference code, at the tolerances that come with them.

On a GPU these run the kernels, with graphs for decode wherever nothing is recorded.
"""

from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file

from rorqual.models.deepseek_v4 import model as v4
from tests.support.driving import Driver, random_prompt, start

CHUNKS = {"one pass": 512, "chunks of 37": 37, "chunks of 129": 129, "decode": 512, "mixed": 61}


def expected(golden, name):
    return load_file(golden / name / "expected.safetensors")


def errors(actual, reference):
    return (actual.float() - reference.float()).norm(dim=-1) / reference.float().norm(dim=-1)


def feed(core, ids, mode, on_start=lambda row: None):
    """Runs the golden tokens and returns their logits. In decode, each sampled token is replaced by the golden one."""
    driver, logits = Driver(core), {}
    if mode == "mixed":
        for seed, length in enumerate((3, 150, 70)):
            driver.add(random_prompt(length, seed), 25, logprobs=None)
        driver.step()
    given = {"decode": 1, "mixed": len(ids) - 30}.get(mode, len(ids))
    run = driver.add(ids[:given], len(ids) - given + 1, logprobs=None)
    sequence, runner = core.scheduler.sequences[run.id], core.runner
    launch, eager, graphs = runner.launch, runner._run_eagerly, runner.graphs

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
        on_start(sequence.row)
        for chunk in plan.chunks:
            if chunk.row == sequence.row and chunk.tokens is None:
                runner.step.rows.last_tokens[chunk.row] = ids[chunk.end - 1]
        return launch(plan)

    runner.launch, runner._run_eagerly = forced, lambda chunks: keep(chunks, eager(chunks))
    if graphs:
        replay = graphs.replay
        graphs.replay = lambda chunks: keep(chunks, replay(chunks))
    driver.finish()
    return torch.stack([logits[position] for position in range(len(ids))])


class Recorder:
    """Collects one row's activations under the golden keys. `replacements` are fed to sublayers as their inputs."""

    def __init__(self, core, monkeypatch, replacements=None):
        self.row, self.seen, self.replacements = -1, defaultdict(dict), replacements or {}
        model = core.runner.step.model
        for index, layer in enumerate(model.layers):
            layer.attention = self.sublayer(layer.attention, f"layers.{index}", "attn")
            layer.moe = self.sublayer(layer.moe, f"layers.{index}", "ffn")
            model.layers[index] = self.output_of(layer, lambda out: ("hidden", out))
        monkeypatch.setattr(v4, "pick_entries", self.output_of(v4.pick_entries, lambda out: ("index_topk", out)))
        monkeypatch.setattr(v4, "route", self.output_of(v4.route, lambda out: ("expert_ids", out[0].sort().values)))

    def __getitem__(self, key):
        return torch.stack([self.seen[key][position] for position in sorted(self.seen[key])])

    def own(self, batch):
        tokens = (batch.rows == self.row).nonzero()[:, 0]
        return tokens, batch.positions[tokens].tolist()

    def keep(self, key, values, batch):
        tokens, positions = self.own(batch)
        self.seen[f"{self.layer}.{key}"].update(zip(positions, values[tokens].cpu(), strict=True))

    def output_of(self, function, select):
        def recorded(*args):
            out = function(*args)
            self.keep(*select(out), args[-1])
            return out

        return recorded

    def sublayer(self, function, layer, kind):
        def recorded(x, *args):
            self.layer, batch = layer, args[-1]
            if f"{layer}.{kind}_in" in self.replacements:
                tokens, positions = self.own(batch)
                x[tokens] = self.replacements[f"{layer}.{kind}_in"][positions].to(x)
            out = function(x, *args)
            self.keep(f"{kind}_in", x, batch)
            self.keep(f"{kind}_out", out, batch)
            return out

        return recorded


def record(golden, name, mode, monkeypatch, replacements=None, **options):
    core = start(golden / name, max_num_batched_tokens=CHUNKS[mode], enforce_eager=True, **options)
    recorder = Recorder(core, monkeypatch, replacements)
    ids = expected(golden, name)["input_ids"].tolist()
    return recorder, feed(core, ids, mode, lambda row: setattr(recorder, "row", row))


def logits_of(golden, name, mode, **options):
    core = start(golden / name, max_num_batched_tokens=CHUNKS[mode], **options)
    reference = expected(golden, name)
    return feed(core, reference["input_ids"].tolist(), mode), reference["logits"]


@pytest.mark.parametrize("mode", CHUNKS)
def test_float32_matches_every_key(golden, monkeypatch, mode):
    reference = expected(golden, "tiny-float")
    recorder, logits = record(golden, "tiny-float", mode, monkeypatch, dtype="float32")
    print(f"max abs {(logits - reference['logits']).abs().max():.1e}")
    torch.testing.assert_close(logits, reference["logits"], atol=1e-3, rtol=0)
    keys = [key for key in reference if key.startswith("layers.")]
    assert len(keys) == 26
    for key in keys:
        if reference[key].is_floating_point():
            torch.testing.assert_close(recorder[key][reference["positions"]], reference[key], atol=1e-3, rtol=0)
        else:
            assert recorder[key].tolist() == reference[key].tolist(), key


@pytest.mark.parametrize("mode", ["one pass", "mixed"])
def test_float32_trunk_of_the_dspark_release(golden, mode):
    torch.testing.assert_close(*logits_of(golden, "tiny-dspark", mode, dtype="float32"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", CHUNKS)
@pytest.mark.parametrize(
    ("name", "median", "ninetieth", "agreement"), [("tiny-float", 0.04, 0.15, 0.9), ("tiny-quant", 0.14, 0.32, 0.77)]
)
def test_bfloat16_logits(golden, mode, name, median, ninetieth, agreement):
    logits, reference = logits_of(golden, name, mode, dtype="bfloat16")
    error, same = errors(logits, reference), (logits.argmax(1) == reference.argmax(1)).float().mean()
    print(f"median {error.median():.3f}, 90th percentile {error.quantile(0.9):.3f}, top-1 {same:.3f}")
    assert error.median() <= median and error.quantile(0.9) <= ninetieth and same >= agreement


@pytest.mark.parametrize("mode", CHUNKS)
def test_quantised_sublayers(golden, monkeypatch, mode):
    """Each sublayer gets the reference's input, since one flipped rounding spreads through a whole run."""
    reference = expected(golden, "tiny-quant")
    positions, inputs = reference["positions"], {}
    for layer in range(3):
        attention = inputs[f"layers.{layer}.attn_in"] = reference[f"layers.{layer}.attn_in"]
        inputs[f"layers.{layer}.ffn_in"] = attention.index_copy(
            0, positions.long(), reference[f"layers.{layer}.ffn_in"]
        )
    recorder, _ = record(golden, "tiny-quant", mode, monkeypatch, inputs)
    for layer in range(3):
        attention, moe = (
            errors(recorder[key][positions], reference[key])
            for key in (f"layers.{layer}.{k}_out" for k in ("attn", "ffn"))
        )
        print(f"layer {layer}: attention mean {attention.mean():.4f}, MoE median {moe.median():.4f}")
        assert attention.mean() <= 0.025 and moe.median() <= 0.01
