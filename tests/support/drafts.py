"""Random weights accept almost no drafts, so tests script them."""

import torch

from rorqual.runner import step
from tests.support.checkpoints import speculative_options
from tests.support.driving import DEVICE, EngineDriver, poison_cache, start_engine_with_graphs

MAX_SCRIPT_LEN = 400


class ScriptedDrafts:
    """Replaces what the real drafter proposes; that still runs, and writes its own state.

    `right(position)` says how many drafts are right when the token at `position` has just been sampled. A text is
    found by its seed.
    """

    def __init__(self, monkeypatch, drafts):
        self.table = torch.zeros(16, MAX_SCRIPT_LEN + 1, drafts, dtype=torch.int32, device=DEVICE)
        draft = step.Step.draft

        def scripted(own, states, rows):
            draft(own, states, rows)
            state = own.seq_states.sampler
            positions = state.lengths[rows].clamp(0, MAX_SCRIPT_LEN)
            allowed = own.seq_states.arange[1 : 1 + drafts] < (own.seq_states.max_lengths[rows] - positions)[:, None]
            state.next_input_ids[rows, 1:] = self.table[state.int_params[rows, 0], positions].where(allowed, -1)

        monkeypatch.setattr(step.Step, "draft", scripted)

    def write(self, seed, text, right):
        drafts, text = self.table.shape[2], text + [0] * (MAX_SCRIPT_LEN + 70)
        rows = [[text[at + 1 + j] ^ (j == right(at)) for j in range(drafts)] for at in range(MAX_SCRIPT_LEN + 1)]
        self.table[seed] = torch.tensor(rows)


def run_requests(core, requests):
    driver = EngineDriver(core)
    runs = [driver.add(prompt, seed=seed, **options) for seed, (prompt, options) in enumerate(requests)]
    driver.finish()
    return runs


def assert_same_generations(runs, expected):
    for run, plain in zip(runs, expected, strict=True):
        assert (run.tokens, run.finish_reason) == (plain.tokens, plain.finish_reason)
        torch.testing.assert_close(run.logprobs, plain.logprobs, atol=1e-3, rtol=0)


def start_engine_with_scripted_drafts(monkeypatch, folder, method, drafts, requests, expected, rules, **options):
    script = ScriptedDrafts(monkeypatch, drafts)
    for seed, ((prompt, _), run, right) in enumerate(zip(requests, expected, rules, strict=True)):
        script.write(seed, prompt + run.tokens, right)
    greedy = {} if method == "ngram" else {"draft_sample_method": "greedy"}
    return poison_cache(start_engine_with_graphs(folder, **speculative_options(method, drafts, **greedy), **options))
