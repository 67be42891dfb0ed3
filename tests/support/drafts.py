"""Scripts the drafts of speculative decoding, since a model with random weights accepts almost none."""

from itertools import cycle

import torch

from rorqual.ops.sampling import IntParams
from rorqual.runner import step
from rorqual.scheduler.draft_length import DraftLengthPolicy
from tests.support.checkpoints import speculative_options
from tests.support.driving import DEVICE, EngineDriver, poison_cache, start_engine_with_graphs

MAX_SCRIPT_LEN = 400
_MAX_NUM_SCRIPTS = 16
_SEED_COLUMN = IntParams._fields.index("seed")


class ScriptedDrafts:
    """Overwrites the drafter's proposals with those of a script. The drafter still runs, and updates its own state.

    A sequence's seed selects its script. The lookup happens on the device, so a CUDA graph can capture it.
    """

    def __init__(self, monkeypatch, num_speculative_tokens, max_len=MAX_SCRIPT_LEN):
        # The drafts for each seed and for each position of the token that has just been sampled.
        self.draft_ids = torch.zeros(
            _MAX_NUM_SCRIPTS, max_len + 1, num_speculative_tokens, dtype=torch.int32, device=DEVICE
        )
        original_store_drafts = step.store_drafts

        def store_scripted_drafts(draft_ids, seq_indices, sampler):
            seeds = sampler.int_params[seq_indices, _SEED_COLUMN]
            positions = sampler.lengths[seq_indices].clamp(0, max_len)
            num_drafts = draft_ids.shape[1]
            original_store_drafts(self.draft_ids[seeds, positions, :num_drafts], seq_indices, sampler)

        monkeypatch.setattr(step, "store_drafts", store_scripted_drafts)

    def write(self, seed, token_ids, count_correct):
        """Scripts a sequence whose prompt and output are `token_ids`.

        `count_correct(position)` is the number of correct drafts that follow the token at `position`.
        """
        _, num_positions, num_speculative_tokens = self.draft_ids.shape
        padded_ids = token_ids + [0] * (num_positions + num_speculative_tokens)
        script = []
        for position in range(num_positions):
            draft_ids = padded_ids[position + 1 : position + 1 + num_speculative_tokens]
            # Flipping the lowest bit makes one draft wrong.
            script.append(
                [
                    draft_id ^ 1 if depth == count_correct(position) else draft_id
                    for depth, draft_id in enumerate(draft_ids)
                ]
            )
        self.draft_ids[seed] = torch.tensor(script)


def cycle_draft_lengths(monkeypatch, lengths):
    """Makes adaptive engines take these numbers of drafts in turn, one for each step, whatever the clock says."""
    next_lengths = cycle(lengths)

    def choose(policy, num_seqs):
        policy._num_drafts = next(next_lengths)

    monkeypatch.setattr(DraftLengthPolicy, "_choose", choose)


def run_requests(core, requests):
    """Runs (prompt, options) pairs together to their end. Each request's seed is its index."""
    driver = EngineDriver(core)
    generations = [driver.add(prompt, seed=seed, **options) for seed, (prompt, options) in enumerate(requests)]
    driver.finish()
    return generations


def assert_same_generations(generations, expected_generations):
    for generation, expected in zip(generations, expected_generations, strict=True):
        assert generation.tokens == expected.tokens
        assert generation.finish_reason == expected.finish_reason
        torch.testing.assert_close(generation.logprobs, expected.logprobs, atol=1e-3, rtol=0)


def start_engine_with_scripted_drafts(
    monkeypatch, folder, method, num_speculative_tokens, requests, expected, rules, is_adaptive=False, **options
):
    """Starts an engine with graphs, whose drafts for the `requests` come from their `expected` generations.

    `rules` has each request's `count_correct` function, as `ScriptedDrafts.write` takes it.
    """
    scripted_drafts = ScriptedDrafts(monkeypatch, num_speculative_tokens)
    for seed, ((prompt, _), generation, count_correct) in enumerate(zip(requests, expected, rules, strict=True)):
        scripted_drafts.write(seed, prompt + generation.tokens, count_correct)

    # Scripted drafts do not follow the drafter's distribution, so they must be verified as greedy drafts.
    draft_settings = {} if method == "ngram" else {"draft_sample_method": "greedy"}
    speculation = speculative_options(
        method, num_speculative_tokens, enable_adaptive_verification=is_adaptive, **draft_settings
    )
    return poison_cache(start_engine_with_graphs(folder, **speculation, **options))
