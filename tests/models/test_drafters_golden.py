"""Checks MTP and DSpark against outputs of DeepSeek's reference code. On a GPU, most of these run in CUDA graphs."""

import pytest
import torch
from safetensors.torch import load_file

from rorqual.models.deepseek_v41 import attention
from rorqual.models.drafters import dspark, mtp
from rorqual.models.drafters.dspark import DSparkDrafter
from rorqual.models.layers import moe
from rorqual.ops.sampling import sample_drafts, sample_markov_drafts
from rorqual.runner import step
from tests.support.checkpoints import speculative_options
from tests.support.driving import DEVICE, generate, poison_cache, start_engine
from tests.support.recording import ActivationRecorder, collect_v41_selections, relative_errors

NUM_DSPARK_DRAFTS = 5
NUM_MTP_DRAFTS = 3


class DraftRecorder:
    """Forces the model to sample a fixed sequence, and records what the drafter computes along the way.

    Each record is indexed by the last position that the model had run, and then by the draft's depth. Recording
    happens on the device, so that CUDA graphs can capture it. Padding writes to an extra row at the end.
    """

    def __init__(self, monkeypatch, token_ids, vocab_size, num_drafts, forced_drafts=None):
        """Patches the samplers. Each value of `forced_drafts` that is not negative replaces the sampled draft."""
        self.token_ids = token_ids.tolist()
        self.num_rows = len(token_ids) + 8
        self.logits = torch.full((self.num_rows, num_drafts, vocab_size), torch.nan, device=DEVICE)
        self.draft_ids = torch.zeros(self.num_rows, num_drafts, dtype=torch.int32, device=DEVICE)
        self.confidence = torch.zeros(self.num_rows, num_drafts, device=DEVICE)
        self._current_rows = None

        # The last steps verify drafts beyond the sequence's end, so it is extended with arbitrary tokens.
        self._forced_tokens = torch.cat((token_ids, token_ids[:16])).int().to(DEVICE)
        self._forced_drafts = torch.full_like(self.draft_ids, -1)
        if forced_drafts is not None:
            self._forced_drafts[: len(forced_drafts)] = forced_drafts

        original_compute_confidence = DSparkDrafter.compute_confidence

        def recorded_compute_confidence(*args):
            confidence = original_compute_confidence(*args)
            self.confidence[self._current_rows] = confidence
            return confidence

        monkeypatch.setattr(step, "sample", self._sample)
        monkeypatch.setattr(mtp, "sample_drafts", self._sample_drafts)
        monkeypatch.setattr(dspark, "sample_markov_drafts", self._sample_markov_drafts)
        monkeypatch.setattr(DSparkDrafter, "compute_confidence", recorded_compute_confidence)

    def _sample(self, logits, seq_indices, draft_depths, sampler):
        positions = sampler.lengths[seq_indices] + draft_depths
        return self._forced_tokens[positions.clamp_min(0)]

    def _sample_drafts(self, logits, seq_indices, depth, sampler):
        return self._record(logits, sample_drafts(logits, seq_indices, depth, sampler), seq_indices, depth, sampler)

    def _sample_markov_drafts(self, base_logits, seq_indices, first_ids, markov, sampler):
        """The operation returns only its drafts, so the logits that are recorded with them are computed here."""
        sampled_ids = sample_markov_drafts(base_logits, seq_indices, first_ids, markov, sampler)
        token_ids = [first_ids]
        for depth, logits in enumerate(base_logits.unbind(1)):
            logits = logits + markov.embeddings[token_ids[-1]].float() @ markov.projection.float().T
            token_ids.append(self._record(logits, sampled_ids[:, depth], seq_indices, depth, sampler))
        return torch.stack(token_ids[1:], dim=1)

    def _record(self, logits, draft_ids, seq_indices, depth, sampler):
        """Records the drafts at one depth, and returns them with the forced drafts in their place."""
        rows = (sampler.lengths[seq_indices] - 1).clamp_min(-1) % self.num_rows
        self._current_rows = rows
        self.logits[rows, depth] = logits
        self.draft_ids[rows, depth] = draft_ids

        forced_drafts = self._forced_drafts[rows, depth]
        return draft_ids.where(forced_drafts < 0, forced_drafts)

    def decode(self, core, prompt_len, end):
        """Prefills the first `prompt_len` tokens, and generates the others up to position `end`."""
        generate(poison_cache(core), [self.token_ids[:prompt_len]], end - prompt_len + 1, logprobs=None)

    def prefill(self, core, positions):
        """Runs a prompt that ends at each position. Each extends the one before, so most of it is a prefix hit."""
        for position in sorted(positions.tolist()):
            generate(core, [self.token_ids[: position + 1]], logprobs=None)


def load_expected(folder):
    return load_file(folder / "expected.safetensors")


def load_expected_with_v41_names(folder):
    """Loads V4's expected values, and gives those of DSpark the keys that they have in V4.1's file."""
    expected = load_expected(folder)
    return expected | {
        "draft.positions": expected["draft_positions"],
        "draft.tokens": expected["draft_ids"],
        "draft.logits": expected["draft_logits"],
        "draft.confidence": expected["draft_confidence"],
    }


@pytest.mark.parametrize(
    ("version", "mode"),
    [
        ("v4", "chunked prefill"),
        ("v4", "decode"),
        ("v4.1", "chunked prefill"),
        pytest.param("v4.1", "decode", marks=pytest.mark.slow),
    ],
)
def test_dspark_in_float32(golden_v4, golden_v41, monkeypatch, version, mode):
    if version == "v4":
        folder = golden_v4 / "tiny-dspark"
        expected = load_expected_with_v41_names(folder)
        tolerance = 1e-3
    else:
        folder = golden_v41 / "tiny-float"
        expected = load_expected(folder)
        tolerance = 2e-4
    positions = expected["draft.positions"].long()
    vocab_size = expected["draft.logits"].shape[2]
    recorder = DraftRecorder(monkeypatch, expected["input_ids"], vocab_size, NUM_DSPARK_DRAFTS)
    # The confidence head runs only if there is a threshold, and this one drops no draft.
    options = speculative_options("dspark", NUM_DSPARK_DRAFTS, min_confidence=1e-30)
    core = start_engine(folder, dtype="float32", max_num_batched_tokens=53, **options)

    if mode == "decode":
        # Every step leaves rejected drafts in the cache. A CPU decodes only as far as the fifth position.
        if DEVICE == "cpu":
            positions = positions[:5]
        recorder.decode(core, prompt_len=int(positions.min()) + 1, end=int(positions.max()) + 2)
    else:
        recorder.prefill(poison_cache(core), positions)

    num_positions = len(positions)
    logits = recorder.logits[positions].cpu()
    expected_logits = expected["draft.logits"][:num_positions]
    print(f"max abs error {(logits - expected_logits).abs().max():.1e}")
    torch.testing.assert_close(logits, expected_logits, atol=tolerance, rtol=0)
    # Each expected row starts with the token that the model sampled.
    assert recorder.draft_ids[positions].tolist() == expected["draft.tokens"][:num_positions, 1:].tolist()
    expected_confidence = expected["draft.confidence"][:num_positions]
    torch.testing.assert_close(recorder.confidence[positions].cpu(), expected_confidence, atol=tolerance, rtol=0)


def force_expected_selections(core, expected, monkeypatch):
    """Makes V4.1's own layers use the reference's top-k entries and experts. The drafter's layers choose their own."""
    recorder = ActivationRecorder(collect_v41_selections(expected))
    recorder.seq_idx = 0
    recorder.wrap_layers(core.runner.step.model.layers)

    original_route = moe.route
    recorded_route = recorder.wrap_router(original_route)

    def route(logits, router, batch):
        is_drafter = batch is not recorder.batch
        return original_route(logits, router, batch) if is_drafter else recorded_route(logits, router, batch)

    monkeypatch.setattr(attention, "indexer_topk", recorder.wrap_output(attention.indexer_topk, "topk"))
    monkeypatch.setattr(moe, "route", route)


def test_quantized_dspark_given_the_expected_topk_experts_and_drafts(golden_v41, monkeypatch):
    folder = golden_v41 / "tiny-quant"
    expected = load_expected(folder)
    positions = expected["draft.positions"].long()
    forced_drafts = torch.full((len(expected["input_ids"]), NUM_DSPARK_DRAFTS), -1)
    forced_drafts[positions] = expected["draft.tokens"][:, 1:].long()
    vocab_size = expected["draft.logits"].shape[2]
    recorder = DraftRecorder(monkeypatch, expected["input_ids"], vocab_size, NUM_DSPARK_DRAFTS, forced_drafts)
    core = start_engine(folder, enforce_eager=True, **speculative_options("dspark", NUM_DSPARK_DRAFTS))
    force_expected_selections(core, expected, monkeypatch)

    recorder.prefill(core, positions)

    rms_error = (recorder.logits[positions].cpu() - expected["draft.logits"]).square().mean().sqrt()
    print(f"rms error {rms_error:.3f}")
    assert rms_error <= 0.45


def run_mtp(folder, monkeypatch, prompt_len, wrong_draft_interval, **options):
    """Returns the actual and the expected logits of MTP's first draft, at every position where a step ended.

    The drafts are forced. They are wrong at each position that is a multiple of `wrong_draft_interval`, and right
    everywhere else, so the interval decides how many drafts a step accepts.
    """
    expected = load_expected(folder)
    token_ids = expected["input_ids"]
    num_positions, vocab_size = expected["mtp_logits"].shape

    # After position t, the model samples token t + 1, so the drafts start at t + 2.
    draft_offsets = torch.arange(2, 2 + NUM_MTP_DRAFTS)
    draft_positions = torch.arange(num_positions - NUM_MTP_DRAFTS)[:, None] + draft_offsets
    right_drafts = token_ids[draft_positions]
    wrong_drafts = (right_drafts + 1) % vocab_size
    forced_drafts = torch.where(draft_positions % wrong_draft_interval == 0, wrong_drafts, right_drafts)

    recorder = DraftRecorder(monkeypatch, token_ids, vocab_size, NUM_MTP_DRAFTS, forced_drafts)
    core = start_engine(folder, max_num_batched_tokens=37, **speculative_options("mtp", NUM_MTP_DRAFTS), **options)
    recorder.decode(core, prompt_len, end=num_positions)

    logits = recorder.logits[:num_positions, 0].cpu()
    is_recorded = logits.isfinite().all(dim=1)
    max_tokens_per_step = min(wrong_draft_interval, 1 + NUM_MTP_DRAFTS)
    assert is_recorded.sum() >= (num_positions - prompt_len) // max_tokens_per_step
    return logits[is_recorded], expected["mtp_logits"][is_recorded]


@pytest.mark.parametrize(
    ("prompt_len", "wrong_draft_interval"),
    [
        (300, 7),
        (380, 1),
        pytest.param(1, 7, marks=pytest.mark.slow),
        pytest.param(300, 1, marks=pytest.mark.slow),
    ],
)
def test_mtp_in_float32(golden_v4, monkeypatch, prompt_len, wrong_draft_interval):
    folder = golden_v4 / "tiny-float"
    logits, expected_logits = run_mtp(folder, monkeypatch, prompt_len, wrong_draft_interval, dtype="float32")
    print(f"max abs error {(logits - expected_logits).abs().max():.1e}")
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)


def test_quantized_mtp(golden_v4, monkeypatch):
    # A GPU is fast enough to end a step at every position. The bounds are on statistics, so they need many positions.
    wrong_draft_interval = 1 if DEVICE == "cuda" else 4
    logits, expected_logits = run_mtp(golden_v4 / "tiny-quant", monkeypatch, 1, wrong_draft_interval)

    errors = relative_errors(logits, expected_logits)
    top1_agreement = (logits.argmax(dim=1) == expected_logits.argmax(dim=1)).float().mean()
    print(f"median {errors.median():.3f}, 90th percentile {errors.quantile(0.9):.3f}, top-1 {top1_agreement:.3f}")
    assert errors.median() <= 0.16
    assert errors.quantile(0.9) <= 0.35
    assert top1_agreement >= 0.75
