"""Runs ranks as real processes, and checks them against DeepSeek's reference outputs and against a single rank.

With a GPU, the ranks share it and communicate through gloo.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import psutil
import pytest
import torch
from safetensors.torch import load_file

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.loader import ModelLoader
from rorqual.ops.collectives import reduce_scatter
from rorqual.parallel.mesh import Mesh, create_nccl_group
from rorqual.runner.startup import load_runner
from tests.support.checkpoints import speculative_options, write_llama
from tests.support.drafts import assert_same_generations, cycle_draft_lengths
from tests.support.driving import SHARED_DEVICE, EngineDriver, generate, random_prompt, start_engine


class Layout(NamedTuple):
    """One way to divide a model between ranks."""

    tp_size: int = 1
    cp_size: int = 1
    expert_parallel: bool = False
    cp_strategy: str = "interleave"

    def __str__(self):
        experts = "ep" if self.expert_parallel else "sliced"
        return f"tp{self.tp_size}-cp{self.cp_size}-{experts}-{self.cp_strategy}"

    @property
    def options(self):
        return {
            "tensor_parallel_size": self.tp_size,
            "prefill_context_parallel_size": self.cp_size,
            "enable_expert_parallel": self.expert_parallel,
            "cp_strategy": self.cp_strategy,
            "device": SHARED_DEVICE,
        }


def list_all_layouts():
    """Lists every layout of two or four ranks."""
    layouts = []
    for tp_size, cp_size in [(2, 1), (4, 1), (1, 2), (1, 4), (2, 2)]:
        cp_strategies = ["interleave", "zigzag"] if cp_size > 1 else ["interleave"]
        layouts += [
            Layout(tp_size=tp_size, cp_size=cp_size, expert_parallel=expert_parallel, cp_strategy=cp_strategy)
            for expert_parallel in (False, True)
            for cp_strategy in cp_strategies
        ]
    return layouts


# Each rank is a process, so the default run has only these cases. Tensor and context parallelism each run both models,
# and run with and without expert parallelism. Both values of `cp_strategy` occur. The Llama test combines TP and CP.
DEFAULT_CASES = [
    ("v4", Layout(tp_size=2)),
    ("v4", Layout(cp_size=2, cp_strategy="zigzag")),
    ("v4.1", Layout(tp_size=2, expert_parallel=True)),
    ("v4.1", Layout(cp_size=2, expert_parallel=True)),
]
ALL_CASES = [
    pytest.param(*case, marks=() if case in DEFAULT_CASES else pytest.mark.slow)
    for case in product(["v4", "v4.1"], list_all_layouts())
]

CHUNK_LEN = 127
# The lengths of the prompts in `run_workload`, all of which are prefixes of the golden sequence.
PROMPT_LENS = (1, 2, 131, 3, 201, 260, 257)


class GoldenModel(NamedTuple):
    """The values in which the golden checks of V4 and V4.1 differ."""

    fixture: str
    draft_method: str
    tolerance: float
    indexer_compress_ratio: int
    num_gathered_steps: int  # The steps of the golden prompt in which the indexer gathers its keys.


GOLDEN_MODELS = {
    "v4": GoldenModel(
        fixture="golden_v4", draft_method="mtp", tolerance=1e-3, indexer_compress_ratio=4, num_gathered_steps=2
    ),
    "v4.1": GoldenModel(
        fixture="golden_v41", draft_method="dspark", tolerance=2e-4, indexer_compress_ratio=1, num_gathered_steps=1
    ),
}


class WorkloadResult(NamedTuple):
    greedy_generations: list
    sampled_token_ids: list
    spec_decode_stats: object


def start_golden_engine(folder, draft_method, vocab_size, **options):
    return start_engine(
        folder,
        dtype="float32",
        max_logprobs=vocab_size,
        max_num_batched_tokens=CHUNK_LEN,
        async_scheduling=True,
        **speculative_options(draft_method, 2),
        **options,
    )


def run_workload(core, token_ids, vocab_size):
    """Runs greedy prompts of `PROMPT_LENS`, the last two as prefix hits, and then one request with a temperature.

    Prompts of 1, 2 and 3 tokens leave some ranks without a token, and the first step has fewer tokens than ranks.
    """
    driver = EngineDriver(core)
    generations = [driver.add(token_ids[: PROMPT_LENS[0]], max_tokens=6, logprobs=vocab_size)]
    driver.step()
    for prompt_len in PROMPT_LENS[1:-2]:
        prompt = token_ids[:prompt_len]
        generations.append(driver.add(prompt, max_tokens=3, cache_salt=str(prompt_len), logprobs=vocab_size))
    driver.finish()

    # This salt makes the prompts extend the one of 201 tokens.
    prompts = [token_ids[:prompt_len] for prompt_len in PROMPT_LENS[-2:]]
    generations += generate(core, prompts, max_tokens=4, cache_salt="201", logprobs=vocab_size)
    assert generations[-1].num_cached_tokens >= 192

    [sampled] = generate(core, [token_ids[:9]], max_tokens=16, temperature=3.0, logprobs=None)
    return WorkloadResult(generations, sampled.tokens, core.stats().speculation)


@cache
def run_workload_on_one_rank(folder, draft_method, token_ids, vocab_size):
    core = start_golden_engine(folder, draft_method, vocab_size, enforce_eager=True)
    result = run_workload(core, token_ids, vocab_size)
    core.close()
    return result


def list_worker_processes():
    return [child for child in psutil.Process().children() if "engine.executor.worker" in " ".join(child.cmdline())]


@pytest.mark.parametrize(("model_name", "layout"), ALL_CASES, ids=str)
def test_ranks_match_the_golden_logits_and_a_single_rank(request, model_name, layout):
    model = GOLDEN_MODELS[model_name]
    folder = request.getfixturevalue(model.fixture) / "tiny-float"
    golden = load_file(folder / "expected.safetensors")
    token_ids = tuple(golden["input_ids"].tolist())
    golden_logprobs = golden["logits"].log_softmax(1)
    vocab_size = golden_logprobs.shape[1]
    expected = run_workload_on_one_rank(folder, model.draft_method, token_ids, vocab_size)

    # The second chunk has exactly this many query-key pairs on a rank, on average. Its tokens do not divide evenly
    # between the ranks, so ranks that counted their own pairs would choose different paths.
    gather_work = CHUNK_LEN * (2 * CHUNK_LEN // model.indexer_compress_ratio) // layout.cp_size
    core = start_golden_engine(
        folder, model.draft_method, vocab_size, indexer_gather_work=gather_work, **layout.options
    )
    try:
        assert len(list_worker_processes()) == layout.tp_size * layout.cp_size - 1
        [generation] = generate(core, [token_ids], logprobs=vocab_size, prompt_logprobs=vocab_size)
        torch.testing.assert_close(generation.logprobs, golden_logprobs, atol=model.tolerance, rtol=0)
        assert core.stats().indexed == {"paged": 2, "gathered": model.num_gathered_steps}
        actual = run_workload(core, token_ids, vocab_size)
    finally:
        core.close()
    assert not list_worker_processes()

    for prompt_len, generation, single_rank in zip(
        PROMPT_LENS, actual.greedy_generations, expected.greedy_generations, strict=True
    ):
        first_logprobs = generation.logprobs[0]
        torch.testing.assert_close(first_logprobs, golden_logprobs[prompt_len - 1], atol=model.tolerance, rtol=0)
        torch.testing.assert_close(generation.logprobs, single_rank.logprobs, atol=model.tolerance, rtol=0)
        assert generation.tokens == single_rank.tokens
    assert actual.sampled_token_ids == expected.sampled_token_ids
    assert actual.spec_decode_stats == expected.spec_decode_stats
    # In some step, both drafts were accepted.
    assert actual.spec_decode_stats.accepted[1]


def test_ranks_follow_the_number_of_drafts_that_rank_0_chooses(drafted, monkeypatch):
    """The workers are other processes, so the patched choice reaches them only through the scheduler's outputs."""
    folder, method = drafted["v4-mtp"]
    prompts = [random_prompt(20), random_prompt(9, seed=1)]
    expected_generations = generate(start_engine(folder), prompts, max_tokens=10)

    cycle_draft_lengths(monkeypatch, [2, 0, 0, 1])
    options = speculative_options(method, 2, enable_adaptive_verification=True)
    core = start_engine(folder, **options, **Layout(tp_size=2).options)
    generations = generate(core, prompts, max_tokens=10)
    num_drafted = core.stats().speculation.drafted
    core.close()
    assert_same_generations(generations, expected_generations)
    assert num_drafted > 0


def test_a_llama_with_biases_and_fewer_kv_heads_than_ranks(tmp_path):
    folder = write_llama(tmp_path, attention_bias=True, mlp_bias=True, num_key_value_heads=1, tie_word_embeddings=True)
    prompts = [random_prompt(150), [3, 4] * 9]
    options = speculative_options("ngram", 2) | {"max_num_batched_tokens": 90}
    core = start_engine(folder, **options, **Layout(tp_size=2, cp_size=2, cp_strategy="zigzag").options)
    generations = generate(core, prompts, max_tokens=5, score_prompt=True)
    core.close()

    expected_generations = generate(start_engine(folder, **options), prompts, max_tokens=5, score_prompt=True)
    for generation, expected in zip(generations, expected_generations, strict=True):
        torch.testing.assert_close(generation.logprobs, expected.logprobs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_eight_ranks_each_load_about_an_eighth_of_v4_flash(released, expert_parallel):
    folder = released / "v4-flash"

    def count_loaded_bytes(layout, rank):
        config = EngineConfig(
            model=str(folder), load_format="dummy", hf_overrides={"num_hidden_layers": 4}, **layout.options
        )
        manifest = ModelLoader(config, folder, rank).manifest
        return sum(spec.local_bytes for spec in manifest.values() if spec.is_loaded)

    total_bytes = count_loaded_bytes(Layout(), rank=0)
    for rank in (0, 7):
        fraction = count_loaded_bytes(Layout(tp_size=8, expert_parallel=expert_parallel), rank) / total_bytes
        assert 1 / 8 < fraction < 1.1 / 8


@pytest.mark.parametrize(
    ("model", "layout", "message"),
    [
        ("deepseek", Layout(tp_size=4), "tensor_parallel_size is 4, which does not divide the model's o_groups of 2"),
        (
            "deepseek",
            Layout(tp_size=2, cp_size=2, expert_parallel=True),
            "ranks is 4, which does not divide the model's n_routed_experts of 6",
        ),
        (
            "quantized",
            Layout(tp_size=2),
            "moe_intermediate_size of 128 into multiples of 128; try enable_expert_parallel",
        ),
        ("llama", Layout(tp_size=3), "num_attention_heads of 4"),
        ("llama", Layout(tp_size=2, expert_parallel=True), "needs a model with experts"),
    ],
)
def test_a_layout_that_does_not_divide_the_model_is_refused(request, model, layout, message):
    with pytest.raises(ConfigError, match=message):
        start_engine(request.getfixturevalue(model), **layout.options)


@pytest.mark.gpu
def test_cuda_graphs_capture_nccl_collectives(drafted, monkeypatch):
    """With one GPU, the NCCL group has a single rank. Its collectives are still called and captured."""
    folder, _ = drafted["v4-dspark"]
    speculation = speculative_options("dspark", 2)
    prompts = [random_prompt(40), random_prompt(9, seed=1)]
    expected_generations = generate(start_engine(folder, **speculation), prompts, max_tokens=8)

    store = torch.distributed.HashStore()
    group = create_nccl_group(store, rank=0, size=1, device=torch.device("cuda:0"), is_single_node=True)
    mesh = Mesh(tp_group=group, cp_group=group, world_group=group)
    monkeypatch.setattr("rorqual.engine.core.load_runner", lambda config, loader, _: load_runner(config, loader, mesh))
    core = start_engine(folder, **speculation)
    for generation, expected in zip(generate(core, prompts, max_tokens=8), expected_generations, strict=True):
        assert torch.equal(generation.logprobs, expected.logprobs)
    assert set(core.runner.num_steps_by_mode) == {"full", "piecewise"}

    x = torch.arange(6.0, device="cuda").view(3, 2)
    assert torch.equal(reduce_scatter(x, mesh), x)
    core.close()
    mesh.abort()
