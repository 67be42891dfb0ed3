"""Ranks as real processes, against DeepSeek's reference outputs. With a GPU they share it, through gloo.

RORQUAL_EXHAUSTIVE=1 runs every layout on both models; by default each runs on one.
"""

from itertools import product

import psutil
import pytest
import torch
from safetensors.torch import load_file

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import Mesh, create_nccl_group
from rorqual.runner import startup
from tests.support.checkpoints import speculative_options, write_llama
from tests.support.driving import DEVICE, EXHAUSTIVE, EngineDriver, generate, random_prompt, start_engine

SHARED = "cuda:0" if DEVICE == "cuda" else "cpu"


def layout(tensor, context, experts=False, strategy="interleave"):
    sizes = {"tensor_parallel_size": tensor, "prefill_context_parallel_size": context}
    return sizes | {"enable_expert_parallel": experts, "cp_strategy": strategy, "device": SHARED}


CASES = [
    ("v4", (4, 1, False)),
    ("v4", (1, 4, True)),
    ("v4", (1, 2, False, "zigzag")),
    ("v4.1", (2, 1, True)),
    ("v4.1", (1, 2, False)),
    ("v4.1", (2, 2, True, "zigzag")),
]
if EXHAUSTIVE:
    LAYOUTS = [(tensor, 1, experts) for tensor in (2, 4) for experts in (False, True)]
    LAYOUTS += [
        (*sizes, *rest)
        for sizes in ((1, 2), (1, 4), (2, 2))
        for rest in product((False, True), ("interleave", "zigzag"))
    ]
    CASES = [*product(("v4", "v4.1"), LAYOUTS)]


def traffic(core, ids, vocab):
    """Prompts of 1, 2 and 3 tokens give some ranks no row of them, and the first step fewer tokens than ranks."""
    driver, asked = EngineDriver(core), {"logprobs": vocab}
    runs = [driver.add(ids[:1], 6, **asked)]
    driver.step()
    runs += [driver.add(ids[:length], 3, cache_salt=str(length), **asked) for length in (2, 131, 3, 201)]
    driver.finish()
    runs += generate(core, [ids[:260], ids[:257]], 4, cache_salt="201", **asked)
    assert runs[-1].num_cached_tokens >= 192
    return runs


@pytest.mark.parametrize(("family", "sizes"), CASES, ids=str)
def test_golden_logits_and_speculation(golden_v4, golden_v41, family, sizes):
    folder, method, tolerance = (golden_v4, "mtp", 1e-3) if family == "v4" else (golden_v41, "dspark", 2e-4)
    reference = load_file(folder / "tiny-float" / "expected.safetensors")
    ids, expected = reference["input_ids"].tolist(), reference["logits"].log_softmax(1)
    vocab, context = expected.shape[1], sizes[1]
    options = {"dtype": "float32", "max_logprobs": vocab, "max_num_batched_tokens": 127, "async_scheduling": True}
    options |= speculative_options(method, 2)
    alone = start_engine(folder / "tiny-float", enforce_eager=True, **options)
    # The second chunk's rows times keys reach this exactly, though its rows do not divide among the ranks.
    threshold = 127 * (254 // (4 if family == "v4" else 1)) // context
    core = start_engine(folder / "tiny-float", **options, **layout(*sizes), indexer_gather_work=threshold)
    try:
        [run] = generate(core, [ids], logprobs=vocab, prompt_logprobs=vocab)
        torch.testing.assert_close(run.logprobs, expected, atol=tolerance, rtol=0)
        assert core.stats().indexed == {"paged": 2, "gathered": 2 if family == "v4" else 1}
        runs, plain = traffic(core, ids, vocab), traffic(alone, ids, vocab)
        for run, length, other in zip(runs, (1, 2, 131, 3, 201, 260, 257), plain, strict=True):
            torch.testing.assert_close(run.logprobs[0], expected[length - 1], atol=tolerance, rtol=0)
            torch.testing.assert_close(run.logprobs, other.logprobs, atol=tolerance, rtol=0)
            assert run.tokens == other.tokens
        sampled = [generate(each, [ids[:9]], 16, temperature=3.0, logprobs=None)[0].tokens for each in (core, alone)]
        assert sampled[0] == sampled[1] and core.stats().speculation == alone.stats().speculation
        assert core.stats().speculation.accepted[1]
    finally:
        core.close()
    assert not [child for child in psutil.Process().children() if "follower" in " ".join(child.cmdline())]


def test_a_llama_with_biases_and_fewer_kv_heads_than_ranks(tmp_path):
    folder = write_llama(tmp_path, attention_bias=True, mlp_bias=True, num_key_value_heads=1, tie_word_embeddings=True)
    prompts, options = (
        [random_prompt(150), [3, 4] * 9],
        speculative_options("ngram", 2) | {"max_num_batched_tokens": 90},
    )
    core = start_engine(folder, **options, **layout(2, 2, strategy="zigzag"))
    runs = generate(core, prompts, 5, score_prompt=True)
    core.close()
    for run, plain in zip(runs, generate(start_engine(folder, **options), prompts, 5, score_prompt=True), strict=True):
        torch.testing.assert_close(run.logprobs, plain.logprobs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["v4", "v4.1"])
def test_quantised_shares(golden_v4, golden_v41, family):
    """At the reference's tolerances. V4's shared expert is too narrow to slice, so it lies on one rank."""
    folder = (golden_v4 if family == "v4" else golden_v41) / "tiny-quant"
    reference = load_file(folder / "expected.safetensors")
    logits, vocab = reference["logits"], reference["logits"].shape[1]
    core = start_engine(folder, max_logprobs=vocab, **layout(2, 1, experts=family == "v4"))
    [run] = generate(core, [reference["input_ids"].tolist()], logprobs=vocab, prompt_logprobs=vocab)
    core.close()
    error = run.logprobs - logits
    error -= error.mean(1, keepdim=True)  # log-probabilities lack the logits' offset
    if family == "v4":
        assert (error.norm(dim=1) / logits.norm(dim=1)).median() <= 0.14
    else:
        assert error.square().mean().sqrt() <= 0.75


@pytest.mark.parametrize("experts", [False, True])
def test_eight_ranks_each_load_about_an_eighth_of_flash(released, experts):
    def loaded(rank, **options):
        config = EngineConfig(
            model=str(released / "v4-flash"), load_format="dummy", hf_overrides={"num_hidden_layers": 4}, **options
        )
        return sum(
            spec.local_bytes
            for spec in ModelLoader(config, released / "v4-flash", rank).manifest.values()
            if spec.is_loaded
        )

    assert all(1 / 8 < loaded(rank, **layout(8, 1, experts)) / loaded(0) < 1.1 / 8 for rank in (0, 7))


@pytest.mark.parametrize(
    ("model", "sizes", "message"),
    [
        ("deepseek", (4, 1), "tensor_parallel_size is 4, which does not divide the model's o_groups of 2"),
        ("deepseek", (2, 2, True), "ranks is 4, which does not divide the model's n_routed_experts of 6"),
        ("quantized", (2, 1), "moe_intermediate_size of 128 into multiples of 128; try enable_expert_parallel"),
        ("llama", (3, 1), "num_attention_heads of 4"),
        ("llama", (2, 1, True), "needs a model with experts"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(request, model, sizes, message):
    with pytest.raises(ConfigError, match=message):
        start_engine(request.getfixturevalue(model), **layout(*sizes))


@pytest.mark.gpu
def test_graphs_capture_nccl(drafted, monkeypatch):
    """With one GPU, a group has one rank. Its collectives are still called and captured."""
    folder, prompts = drafted["v4-dspark"][0], [random_prompt(40), random_prompt(9, 1)]
    expected = generate(start_engine(folder, **speculative_options("dspark", 2)), prompts, 8)
    group = create_nccl_group(torch.distributed.HashStore(), 0, 1, torch.device("cuda:0"), True)
    load, mesh = startup._load_runner, Mesh(tp_group=group, cp_group=group, world_group=group)
    monkeypatch.setattr(startup, "_load_runner", lambda config, loader, _: load(config, loader, mesh))
    core = start_engine(folder, **speculative_options("dspark", 2))
    for run, plain in zip(generate(core, prompts, 8), expected, strict=True):
        assert torch.equal(run.logprobs, plain.logprobs)
    x = torch.arange(6.0, device="cuda").view(3, 2)
    assert set(core.runner.num_steps_by_mode) == {"full", "piecewise"} and torch.equal(group.reduce_scatter(x), x)
    core.close()
    mesh.abort()
