"""`plan` gives the engine's verdict on the machine and the files that are present, and states what it assumes."""

import json
import shutil

import pytest
import torch

from rorqual.cli.main import main
from rorqual.config import EngineConfig
from rorqual.engine.capacity import plan_capacity
from rorqual.engine.preflight import check_engine
from rorqual.errors import CheckpointError, ConfigError
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import Mesh
from rorqual.runner import resolved_config as settings
from rorqual.runner.startup import start_runner
from tests.support.driving import start_engine
from tests.support.fake_gpu import GIB, fake_gpus, make_gpu

# Four layers of V4-Flash take 14.9 GiB, and plan ten times faster than all of it.
FOUR_LAYERS = "--hf-overrides", '{"num_hidden_layers": 4}'


@pytest.fixture
def plan(capsys, monkeypatch):
    """Returns the JSON report, or the text one, having checked that the exit status matches it."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def plan(folder, *flags, text=False):
        status = main(["plan", str(folder), *flags, *([] if text else ["--json"])])
        out = capsys.readouterr().out
        report = out if text else json.loads(out)
        refused = "would not start" in report if text else report["missing"] is not None
        assert status == int(refused)
        return report

    return plan


def engine_refusal(folder, **options):
    config = EngineConfig(model=str(folder), load_format="dummy", **options)
    with pytest.raises(ConfigError) as caught:
        start_runner(config, ModelLoader(config, folder), Mesh())
    return str(caught.value)


def test_a_plan_that_would_not_start_still_has_its_report(plan, released):
    flags = "--gpu-memory=2G", *FOUR_LAYERS
    assert "too little memory" in plan(released / "v4-flash", *flags)["missing"]
    assert "bytes per token" in plan(released / "v4-flash", *flags, text=True)


def test_an_a100_is_refused_in_the_engines_words(plan, released, llama, monkeypatch):
    fake_gpus(monkeypatch, make_gpu("A100", (8, 0)))
    report = plan(released / "v4-flash", *FOUR_LAYERS)
    assert "A100 is too old: this model needs compute capability 8.9" in report["missing"]
    assert report["missing"] == engine_refusal(released / "v4-flash", hf_overrides={"num_hidden_layers": 4})
    assert (report["compute_capability"], report["compute_capability_assumed"]) == ("8.0", False)
    assert plan(llama)["missing"] is None


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ([make_gpu()], "2 ranks need a GPU each, and there are 1"),
        ([make_gpu(), make_gpu("T4", (7, 5))], "T4 is too old"),
        ([make_gpu(), make_gpu(free_bytes=1 << 20)], "too little memory"),
    ],
)
def test_the_gpu_of_every_rank_is_checked(plan, llama, monkeypatch, gpus, message):
    fake_gpus(monkeypatch, *gpus)
    assert plan(llama)["missing"] is None
    assert message in plan(llama, "--tensor-parallel-size=2")["missing"]


def test_the_vendor_and_the_toolchain_are_checked(plan, llama, monkeypatch):
    check_toolchain = settings.check_toolchain
    fake_gpus(monkeypatch, make_gpu())
    monkeypatch.setattr(settings, "check_toolchain", check_toolchain)
    monkeypatch.setenv("CC", "absent-compiler")
    assert "CC='absent-compiler'" in plan(llama)["missing"]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "need an NVIDIA GPU" in plan(llama)["missing"]


def test_ranks_that_share_a_gpu_halve_it_and_capture_no_graphs(plan, llama, monkeypatch):
    fake_gpus(monkeypatch, make_gpu(total_bytes=3 * GIB))
    alone = plan(llama, "--device=cuda:0", "--max-num-batched-tokens=64")
    shared = plan(llama, "--device=cuda:0", "--max-num-batched-tokens=64", "--tensor-parallel-size=2")
    assert alone["graph_bytes"] > 0
    assert shared["graph_bytes"] == 0
    assert shared["scratch_bytes"] + shared["kv_cache_bytes"] < 1.5 * GIB


def test_a_described_gpu_has_its_capability_stated_and_its_kernels_checked(plan, released, llama):
    flags = "--gpu-memory=80G", *FOUR_LAYERS
    report = plan(released / "v4-flash", *flags)
    assert (report["compute_capability"], report["compute_capability_assumed"]) == ("8.9", True)
    assert "assumes an NVIDIA GPU of compute capability 8.9" in plan(released / "v4-flash", *flags, text=True)
    assert plan(llama, "--gpu-memory=80G")["compute_capability"] == "8.0"
    wide = "--load-format=dummy", "--hf-overrides", '{"head_dim": 512}'
    assert "head_dim of at most 256" in plan(llama, "--gpu-memory=80G", *wide)["missing"]


def test_an_integrated_gpu_has_one_pool(plan, released, monkeypatch):
    fake_gpus(monkeypatch, make_gpu(total_bytes=16 * GIB), host_bytes=16 * GIB)
    assert plan(released / "v4-flash", *FOUR_LAYERS)["missing"] is None

    fake_gpus(monkeypatch, make_gpu("GB10", (12, 1), total_bytes=16 * GIB, integrated=True), host_bytes=16 * GIB)
    report = plan(released / "v4-flash", *FOUR_LAYERS)
    assert report["unified_memory"]
    assert report["expert_cache_bytes"] == 0
    refusal = engine_refusal(released / "v4-flash", hf_overrides={"num_hidden_layers": 4})
    assert report["missing"] == refusal.replace("cuda:0", "cuda")
    assert "too little memory" in plan(released / "v4-flash", *FOUR_LAYERS, "--expert-cache-bytes=4G")["missing"]


def test_the_page_cache_of_an_integrated_gpu_is_available(plan, released, monkeypatch):
    fake_gpus(
        monkeypatch,
        make_gpu("GB10", (12, 1), total_bytes=120 * GIB, free_bytes=GIB, integrated=True),
        host_bytes=100 * GIB,
    )
    report = plan(released / "v4-flash", *FOUR_LAYERS)
    used = report["weights_bytes"] + report["scratch_bytes"] + report["kv_cache_bytes"]
    assert report["missing"] is None
    assert 0 <= 96 * GIB - used < report["page_bytes"]


def test_host_memory_limits_a_cpu(plan, llama):
    assert "too little memory on cpu" in plan(llama, "--device=cpu", "--host-memory=100M")["missing"]


def test_a_local_checkpoints_headers_are_checked(plan, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "cut")
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(CheckpointError) as caught:
        start_engine(folder)
    assert plan(folder)["missing"] == str(caught.value)
    assert plan(folder, "--load-format=dummy")["missing"] is None


def test_a_resumed_download_is_not_refused_for_the_shards_that_it_lacks(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "partial")
    config = EngineConfig(model=str(folder), device="cpu", skip_tokenizer_init=True)
    first, *others = ModelLoader(config, folder).manifest
    weight_map = {first: "model.safetensors"} | dict.fromkeys(others, "model-2.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert plan_capacity(config, None).missing
    check_engine(config, folder)


@pytest.mark.parametrize(
    ("model", "flags", "length", "snapshots"),
    [
        ("deepseek", ["--max-model-len=1000"], 1000, True),
        ("v41", ["--max-model-len=1000", "--swa-bounded-replay"], 1000, False),
        ("llama", ["--max-model-len=100"], 100, False),
    ],
)
def test_reusable_tokens_are_whole_documents_beside_a_running_one(plan, request, model, flags, length, snapshots):
    folder = request.getfixturevalue(model)
    geometry = plan(folder, "--kv-cache-memory-bytes=1G", *flags)
    rings = geometry["bytes_per_sequence"]
    document = -(-length // geometry["block_size"]) * geometry["page_bytes"] + rings * snapshots
    just_enough = 7 * document + rings

    def reusable(cache, *more):
        return plan(folder, f"--kv-cache-memory-bytes={cache}", *flags, *more)["reusable_prefix_tokens"]

    assert reusable(just_enough) == 7 * length
    assert reusable(just_enough - 1) == 6 * length
    assert reusable(just_enough, "--no-enable-prefix-caching") == 0


def test_long_documents_reuse_most_of_flashs_cache(plan, released):
    report = plan(released / "v4-flash", "--kv-cache-memory-bytes=8G", text=True)
    assert "2,200,000 tokens, in documents of 100,000" in report
