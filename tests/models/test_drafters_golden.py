"""MTP and DSpark against outputs of DeepSeek's reference code. On a GPU these run in graphs."""

import pytest
import torch
from safetensors.torch import load_file

from rorqual.models.deepseek_v41 import model as v41
from rorqual.models.drafters.dspark import DSparkDrafter
from rorqual.models.layers import moe as layers
from rorqual.runner import step
from tests.support.checkpoints import speculative_options
from tests.support.driving import DEVICE, generate, poison_cache, start_engine
from tests.support.recording import ActivationRecorder, relative_errors


class Teacher:
    """Makes the model say `ids`, and records the drafter by the last position that the model has run.

    It works on the device alone, so graphs can hold it. Padding lands in a last, spare place.
    """

    def __init__(self, monkeypatch, ids, vocab, drafts, given=None):
        """`given`, [positions, drafts], replaces the drafts that are not negative in it."""
        self.ids, places = ids.tolist(), len(ids) + 8
        said = torch.cat((ids, ids[:16])).int().to(DEVICE)
        self.logits = torch.full((places, drafts, vocab), torch.nan, device=DEVICE)
        self.tokens = torch.zeros(places, drafts, dtype=torch.int32, device=DEVICE)
        self.confidence = torch.zeros(places, drafts, device=DEVICE)
        forced = torch.full_like(self.tokens, -1)
        if given is not None:
            forced[: len(given)] = given
        draw, confidence = step.sample_drafts, DSparkDrafter.compute_confidence

        def sample_drafts(logits, rows, depth, state):
            self.at = (state.lengths[rows] - 1).clamp_min(-1) % places
            self.logits[self.at, depth], self.tokens[self.at, depth] = logits, (own := draw(logits, rows, depth, state))
            return own.where(forced[self.at, depth] < 0, forced[self.at, depth])

        def recorded(*args):
            self.confidence[self.at] = (logits := confidence(*args))
            return logits

        monkeypatch.setattr(
            step, "sample", lambda _, rows, depths, state: said[(state.lengths[rows] + depths).clamp_min(0)]
        )
        monkeypatch.setattr(step, "sample_drafts", sample_drafts)
        monkeypatch.setattr(DSparkDrafter, "compute_confidence", recorded)

    def decode(self, core, start, stop):
        generate(poison_cache(core), [self.ids[:start]], stop - start + 1, logprobs=None)

    def prefill(self, core, positions):
        """Each prompt extends the one before, so most of it is a hit."""
        for position in sorted(positions.tolist()):
            generate(core, [self.ids[: position + 1]], logprobs=None)


def load(folder):
    return load_file(folder / "expected.safetensors")


@pytest.mark.parametrize("mode", ["chunked prefill", "decode"])
@pytest.mark.parametrize("family", ["v4", "v4.1"])
def test_dspark_in_float32(golden_v4, golden_v41, monkeypatch, family, mode):
    folder, tolerance = (golden_v4 / "tiny-dspark", 1e-3) if family == "v4" else (golden_v41 / "tiny-float", 2e-4)
    expected = {
        key.replace(".", "_").replace("draft_ids", "draft_tokens"): value for key, value in load(folder).items()
    }
    positions, logits = expected["draft_positions"].long(), expected["draft_logits"]
    teacher = Teacher(monkeypatch, expected["input_ids"], logits.shape[2], 5)
    core = start_engine(
        folder, dtype="float32", max_num_batched_tokens=53, **speculative_options("dspark", 5, min_confidence=1e-30)
    )
    if mode == "decode":  # every step leaves five rejected drafts behind
        positions = positions[: len(positions) if DEVICE == "cuda" else 5]
        teacher.decode(core, int(positions.min()) + 1, int(positions.max()) + 2)
    else:
        teacher.prefill(poison_cache(core), positions)
    count = len(positions)
    print(f"max abs {(teacher.logits[positions].cpu() - logits[:count]).abs().max():.1e}")
    torch.testing.assert_close(teacher.logits[positions].cpu(), logits[:count], atol=tolerance, rtol=0)
    assert teacher.tokens[positions].tolist() == expected["draft_tokens"][:count, 1:].tolist()
    confidence = expected["draft_confidence"][:count]
    torch.testing.assert_close(teacher.confidence[positions].cpu(), confidence, atol=tolerance, rtol=0)


def test_quantised_dspark_given_picks_experts_and_drafts(golden_v41, monkeypatch):
    expected = load(golden_v41 / "tiny-quant")
    positions, logits = expected["draft.positions"].long(), expected["draft.logits"]
    given = torch.full((303, 5), -1).index_copy(0, positions, expected["draft.tokens"][:, 1:].long())
    teacher = Teacher(monkeypatch, expected["input_ids"], logits.shape[2], 5, given)
    core = start_engine(golden_v41 / "tiny-quant", enforce_eager=True, **speculative_options("dspark", 5))
    replacements = {f"layers.{layer}.expert_ids": experts for layer, experts in enumerate(expected["experts"])}
    recorder = ActivationRecorder(replacements | {f"layers.{n}.topk": expected[f"topk.{n}"] for n in (2, 4, 6, 8, 10)})
    recorder.seq_idx, route = 0, layers.route
    recorder.wrap_layers(core.runner.step.model.layers)
    monkeypatch.setattr(v41, "indexer_topk", recorder.wrap_output(v41.indexer_topk, "topk"))
    monkeypatch.setattr(
        layers, "route", lambda *a: (recorder.wrap_router(route) if a[-1] is recorder.batch else route)(*a)
    )
    teacher.prefill(core, positions)
    rms = (teacher.logits[positions].cpu() - logits).square().mean().sqrt()
    print(f"rms {rms:.3f}")
    assert rms <= 0.45


def mtp_logits(folder, monkeypatch, prompt, stride, **options):
    """At every position that ends a step, when the drafts are right as far as the next multiple of `stride`."""
    expected = load(folder)
    ids, places = expected["input_ids"], torch.arange(396)[:, None] + torch.arange(2, 5)
    teacher = Teacher(monkeypatch, ids, 256, 3, (ids[places] + (places % stride == 0)) % 256)
    teacher.decode(
        start_engine(folder, max_num_batched_tokens=37, **speculative_options("mtp", 3), **options), prompt, 399
    )
    logits = teacher.logits[:399, 0].cpu()
    seen = logits.isfinite().all(1)
    assert seen.sum() >= (399 - prompt) // min(stride, 4)
    return logits[seen], expected["mtp_logits"][seen]


@pytest.mark.parametrize(("prompt", "stride"), [(1, 7), (300, 1)])
def test_mtp_in_float32(golden_v4, monkeypatch, prompt, stride):
    logits, expected = mtp_logits(golden_v4 / "tiny-float", monkeypatch, prompt, stride, dtype="float32")
    print(f"max abs {(logits - expected).abs().max():.1e}")
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_quantised_mtp(golden_v4, monkeypatch):
    logits, expected = mtp_logits(golden_v4 / "tiny-quant", monkeypatch, 1, 1 if DEVICE == "cuda" else 4)
    error, same = relative_errors(logits, expected), (logits.argmax(1) == expected.argmax(1)).float().mean()
    print(f"median {error.median():.3f}, 90th percentile {error.quantile(0.9):.3f}, top-1 {same:.3f}")
    assert error.median() <= 0.16 and error.quantile(0.9) <= 0.35 and same >= 0.75
