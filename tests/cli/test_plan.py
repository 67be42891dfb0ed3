import json
from itertools import pairwise, product

import pytest
import torch

from rorqual.cli.main import main
from rorqual.config import EngineConfig
from rorqual.models.loader import ModelLoader
from rorqual.runner.resolved_config import resolve_config
from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.messages import EngineSamplingParams, NewSequence
from rorqual.scheduler.output import SchedulerOutput
from rorqual.scheduler.sequence import Sequence
from tests.support.driving import start_engine

CONTEXT = 1 << 20
TARGET = {"kv_cache_memory_bytes": "8G", "max_model_len": CONTEXT, "max_num_seqs": 8, "max_num_batched_tokens": 8192}


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(folder, *flags, **options):
        values = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in options.items()}
        status = main(["plan", str(folder), *flags, *(f"--{name}={value}" for name, value in values.items())])
        out, error = capsys.readouterr()
        if not out:
            assert status == 1
            return error
        report = json.loads(out) if "--json" in flags else out
        would_not_start = report["missing"] if "--json" in flags else "would not start" in report
        assert status == (1 if would_not_start else 0)
        return report

    return run


def admit_until_full(folder, pages, **options):
    """Tokens that the real allocator takes: whole contexts, and then the longest that still fits."""
    config = EngineConfig(model=str(folder), load_format="dummy", **options)
    settings = resolve_config(config, ModelLoader(config, folder).architecture, "bfloat16", torch.device("cuda"))
    allocator, total, length = KVCacheManager(settings.layout, pages, 0), 0, CONTEXT
    while length > 0:
        sequence = Sequence.from_new_sequence(NewSequence(0, [0] * length, EngineSamplingParams(max_tokens=1)), 0)
        if allocator.admit(sequence, 0, SchedulerOutput()):
            total += length
        else:
            rest = allocator.pool.num_available_pages - settings.layout.num_ring_pages
            length = min(length - 1, rest * settings.layout.block_size)
    return total


@pytest.mark.parametrize(("block_size", "swa_block_size"), list(product((64, 128, 256), (32, 64, 128))))
def test_v41_holds_nine_and_a_half_million_tokens_in_8_gib(run, released, block_size, swa_block_size):
    options = TARGET | {"block_size": block_size, "swa_block_size": swa_block_size, "prefix_match_unit": 32}
    options["speculative_config"] = {"method": "dspark", "num_speculative_tokens": 3}
    plan = run(released / "v4.1-flash", "--json", **options)
    admitted = admit_until_full(released / "v4.1-flash", plan["pages"], **options)
    print(plan["kv_capacity_tokens"], admitted)
    assert plan["bytes_per_token"] == 890 and plan["bytes_per_sequence"] > 43 * 528 * (128 + 3)
    assert 9_500_000 <= admitted <= plan["kv_capacity_tokens"] < 9_651_611


@pytest.mark.parametrize(("block_size", "swa_block_size"), list(product((128, 256), (32, 128))))
def test_v4_holds_2_3_million(run, released, block_size, swa_block_size):
    options = TARGET | {"block_size": block_size, "swa_block_size": swa_block_size}
    options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 3}
    plan = run(released / "v4-flash", "--json", **options)
    admitted = admit_until_full(released / "v4-flash", plan["pages"], **options)
    print(plan["kv_capacity_tokens"], admitted)
    assert 2_300_000 <= admitted <= plan["kv_capacity_tokens"]


def test_it_agrees_with_the_engine(run, family):
    options = {"kv_cache_memory_bytes": 3_000_000, "max_model_len": 1000, "device": "cpu"}
    plan, core = run(family, "--json", **options), start_engine(family, **options)
    assert (plan["pages"], plan["page_bytes"]) == core.runner.step.kv_cache.pages.shape
    assert plan["config_hash"] == core.resolved_config.config_hash
    assert f"{plan['kv_capacity_tokens']:,} tokens" in run(family, **options)


def test_a_gpu_of_a_given_size(run, released):
    plan = run(released / "v4-flash", "--json", gpu_memory="80G", hf_overrides={"num_hidden_layers": 12})
    used = plan["weights_bytes"] + plan["scratch_bytes"] + plan["kv_cache_bytes"]
    assert 0 <= 0.92 * 80 * 2**30 - used < plan["page_bytes"] and plan["max_num_batched_tokens"] == 8192
    assert plan["expert_cache_bytes"] == 0
    dspark = {"method": "dspark", "num_speculative_tokens": 3}
    assert "no dspark drafter; use mtp or ngram; its mtp" in run(
        released / "v4-flash", speculative_config=dspark, **TARGET
    )


@pytest.mark.parametrize(("gpu", "least_share"), [(139, 0.84), (79, 0.38)])
def test_all_of_flash_fits_one_gpu_and_128_gib(run, released, gpu, least_share):
    plan = run(released / "v4-flash", "--json", gpu_memory=f"{gpu}G", host_memory="120G")
    used = sum(plan[f"{part}_bytes"] for part in ("other_weights", "expert_cache", "scratch", "kv_cache"))
    assert plan["missing"] is None and 0.98 < used / (gpu << 30) <= 0.99 and plan["max_model_len"] == CONTEXT
    assert plan["total_experts"] == 43 * 256 and plan["cached_experts"] > least_share * 43 * 256
    # No expert is held twice, but for those that are staged.
    assert (
        0
        < plan["other_weights_bytes"] + plan["expert_cache_bytes"] + plan["host_expert_bytes"] - plan["weights_bytes"]
        < 5 << 30
    )


def test_more_memory_never_gives_less_and_a_planned_size_can_be_passed_back(run, released):
    def plan(gpu, **options):
        return run(
            released / "v4-flash", "--json", gpu_memory=f"{gpu}G", hf_overrides={"num_hidden_layers": 8}, **options
        )

    resident = [plan(gpu) for gpu in (36, 37, 38, 39, 40, 42)]
    sizes = [each["kv_cache_bytes"] for each in resident]
    assert all(more > 0.99 * less for less, more in pairwise(sizes)) and not resident[0]["expert_cache_bytes"]
    auto = plan(30, max_model_len=8192)
    assert plan(30, max_model_len=8192, expert_cache_bytes=auto["expert_cache_bytes"]) == auto and not auto["missing"]
    for kv_shrinks in True, False:  # if it cannot, a staging buffer goes
        fixed = {} if kv_shrinks else {"kv_cache_memory_bytes": "1G"}
        roomy = plan(30, max_model_len=8192, **fixed)
        tight = plan(30, max_model_len=8192, host_memory=roomy["host_expert_bytes"] + (4 << 30) - 1, **fixed)
        assert not tight["missing"] and tight["cached_experts"] > roomy["cached_experts"]
        assert roomy["fetches_experts_ahead"] and tight["fetches_experts_ahead"] == kv_shrinks


def test_a_short_context_leaves_room_for_every_sequence(run, released):
    plan = run(released / "v4-flash", "--json", gpu_memory="139gib", max_model_len=8192)
    assert plan["expert_cache_bytes"] and 0 <= plan["max_concurrency"] - plan["max_num_seqs"] < 1


def test_the_host_memory_that_is_missing_is_that_of_all_ranks(run, released):
    def fault(host):
        flags = "--tensor-parallel-size=4", "--enable-expert-parallel", "--gpu-memory=12G", f"--host-memory={host:.2f}G"
        return run(released / "v4-flash", "--json", *flags, hf_overrides={"num_hidden_layers": 8})["missing"]

    missing = float(fault(20).split()[-4])
    assert "but 20.00 GiB is available" in fault(20) and fault(20 + missing - 0.1) and not fault(20 + missing + 0.01)


@pytest.mark.slow
def test_the_split_can_be_chosen_and_says_what_is_missing(run, released):
    def plan(**options):
        return run(released / "v4-flash", "--json", **{"gpu_memory": "80G", "max_num_seqs": 8} | options)

    chosen, careful = plan(expert_cache_bytes="30G"), plan(gpu_memory_utilization=0.8)
    assert 0 <= (30 << 30) - chosen["expert_cache_bytes"] < 14e6 and chosen["kv_cache_bytes"] > 25 << 30
    assert 0 <= plan()["expert_cache_bytes"] - careful["expert_cache_bytes"] - 0.19 * (80 << 30) + 14e6 < 28e6
    host = plan(host_memory="64G")
    missing = (host["host_expert_bytes"] - (60 << 30)) / 2**30
    assert host["missing"].startswith("too little host memory") and host["missing"].endswith(
        f"{missing:.2f} GiB is missing"
    )
    small = plan(gpu_memory="12G")
    needed = sum(small[f"{part}_bytes"] for part in ("other_weights", "expert_cache", "scratch", "page"))
    missing = (needed + small["bytes_per_sequence"] - 0.99 * (12 << 30)) / 2**30
    assert f"is available, so {missing:.2f} GiB is missing" in small["missing"] and not small["pages"]
    ranks = "--tensor-parallel-size=4", "--enable-expert-parallel", "--gpu-memory=60G"
    for flags, experts in (["--gpu-memory=80G"], 384), (ranks, 96):
        v41 = run(released / "v4.1-flash", "--json", *flags)
        assert v41["missing"] is None and 0 < v41["cached_experts"] < v41["total_experts"] == 40 * experts
    assert "experts on the host" in run(released / "v4-flash", gpu_memory="80G")


def test_the_hash_has_the_resolved_geometry_and_not_the_memory(run, v41):
    def digest(**options):
        return run(v41, "--json", **{"kv_cache_memory_bytes": "1G"} | options)["config_hash"]

    same = {digest(), digest(swa_block_size=None), digest(swa_block_size=64, block_size=256)}
    same |= {digest(kv_cache_memory_bytes="2G", prefix_match_unit=16)}
    assert len(same) == 1 and len(same | {digest(swa_block_size=32), digest(block_size=128)}) == 3


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("v41", {"swa_block_size": 48}, "expected 32, 64, 128 or None"),
        ("v41", {"swa_block_size": "big"}, "expected 32, 64, 128 or None"),
        ("v41", {"block_size": 63}, "multiple of 2, the compression ratio, such as 64, 128, 256"),
        ("v41", {"prefix_match_unit": 1}, "these would: 2, 4, 8, 16, 32, 64"),
        ("v41", {"prefix_match_unit": 64, "swa_block_size": 32}, "these would: 2, 4, 8, 16, 32\n"),
        ("llama", {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}, "no mtp drafter"),
        ("v41", {"kv_cache_memory_bytes": "1M", "max_model_len": 16384}, "would fit"),
        ("v41", {"speculative_config": {"method": "ngram"}}, "num_speculative_tokens"),
        ("v41", {"gpu_memory": "lots"}, "not a size"),
        ("v41", {"expert_cache_bytes": "1e11"}, "'1e11' is not a size, such as 80G"),
        ("deepseek", {"block_size": 64}, "such as 128, 256"),
        ("deepseek", {"swa_bounded_replay": None}, "is for DeepSeek V4.1"),
        ("llama", {"swa_block_size": 64}, "is for DeepSeek V4 and V4.1"),
    ],
)
def test_what_does_not_fit_is_refused_with_what_would(run, request, model, options, message):
    flags = ["--swa-bounded-replay"] * ("swa_bounded_replay" in options)
    error = run(request.getfixturevalue(model), *flags, **{} if flags else options)
    assert message in error and error.count("\n") == 1
