"""Drives an EngineCore with token ids, and records every position's whole distribution."""

import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, product
from unittest.mock import patch

import torch

from rorqual.config import EngineConfig
from rorqual.engine.core import EngineCore
from rorqual.runner import graphs
from rorqual.scheduler.messages import EngineSamplingParams, NewSequence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXHAUSTIVE = bool(os.environ.get("RORQUAL_EXHAUSTIVE"))  # every combination, where a few usually stand for all
GEOMETRIES = [*product((64, 128, 256), (32, 64, 128))][:: 1 if EXHAUSTIVE else 4]  # block and SWA block sizes
SLOW_GEOMETRIES = [pair for pair in product((64, 128, 256), (32, 64, 128)) if pair not in GEOMETRIES]
VOCAB_SIZE = 256
_ids = count()


def start_engine(folder, patience=None, **options):
    defaults = {"max_logprobs": VOCAB_SIZE, "kv_cache_memory_bytes": 64 << 20, "max_model_len": 1024, "max_num_seqs": 8}
    defaults |= {"device": DEVICE, "max_num_batched_tokens": 512}
    return EngineCore(EngineConfig(model=str(folder), **defaults | options), folder, patience)


def start_engine_with_graphs(folder, **options):
    """On a CPU, a graph's replay runs its work again on the same buffers, with every host decision as it was."""
    core = start_engine(folder, **options)
    if DEVICE == "cpu":
        with (
            patch.object(graphs, "graph_capture", lambda: nullcontext(lambda work: work() or work)),
            core.runner.inference_context(),
        ):
            core.runner.graphs = graphs.CudaGraphManager(core.runner.step, core.resolved_config.capture_sizes)
    return core


def poison_cache(core):
    """All ones are NaN in every float format."""
    arena = core.runner.step.kv_cache
    arena.pages.fill_(255)
    arena.workspace.fill_(torch.nan)
    return core


def random_prompt(length, seed=0):
    return torch.randint(2, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def build_bitmask(tokens, vocab_size):
    return sum(1 << token for token in tokens).to_bytes(-(-vocab_size // 32) * 4, "little")


@dataclass
class Generation:
    id: int
    tokens: list = field(default_factory=list)
    logprob_entries: list = field(default_factory=list)  # the prompt's, if asked for, then the output's
    num_cached_tokens: int = 0
    finish_reason: str | None = None
    error: str | None = None

    @property
    def logprobs(self):
        """[positions, vocabulary]."""
        order = torch.tensor([entry.top_token_ids for entry in self.logprob_entries]).argsort(1)
        return torch.tensor([entry.top_logprobs for entry in self.logprob_entries]).gather(1, order)


class EngineDriver:
    def __init__(self, core):
        self.core, self.generations = core, {}

    def add(self, prompt, max_tokens=1, score_prompt=False, cache_salt=None, guidance=None, **sampling):
        sampling = {"logprobs": VOCAB_SIZE, "prompt_logprobs": VOCAB_SIZE if score_prompt else None} | sampling
        run = Generation(next(_ids))
        self.generations[run.id] = run
        sampling = EngineSamplingParams(max_tokens=max_tokens, **sampling)
        self.core.add_sequence(NewSequence(run.id, list(prompt), sampling, cache_salt, guidance))
        return run

    def step(self):
        for update in self.core.step():
            run = self.generations[update.seq_id]
            assert run.finish_reason is None
            run.tokens += update.new_token_ids
            run.logprob_entries += (update.prompt_logprobs or []) + (update.logprobs or [])
            run.num_cached_tokens, run.finish_reason, run.error = (
                update.num_cached_tokens,
                update.finish_reason,
                update.error,
            )

    def finish(self):
        while self.core.has_work():
            self.step()


def generate(core, prompts, max_tokens=1, **options):
    driver = EngineDriver(core)
    runs = [driver.add(prompt, max_tokens, **options) for prompt in prompts]
    driver.finish()
    return runs


def compute_baseline_logprobs(folder, tokens, **options):
    """One request alone, in one pass, with no prefix cache and no graphs. Row t has seen tokens 0 to t."""
    options = {"enable_prefix_caching": False, "enforce_eager": True, "max_num_seqs": 1} | options
    core = start_engine(folder, max_num_batched_tokens=1024, **options)
    [run] = generate(core, [tokens], score_prompt=True)
    core.close()
    return run.logprobs


@lru_cache(maxsize=64)
def _remembered_plain_logprobs(folder, tokens):
    """A test's variants mostly share their prompts."""
    return compute_baseline_logprobs(folder, list(tokens))


def assert_matches_baseline(folder, prompt, run, tolerance=1e-3):
    expected = _remembered_plain_logprobs(folder, (*prompt, *run.tokens[:-1]))
    torch.testing.assert_close(run.logprobs, expected[-len(run.logprob_entries) :], atol=tolerance, rtol=0)
    assert run.tokens == expected[-len(run.tokens) :].argmax(1).tolist()
