"""Loading refuses damaged values by name, and accepts the zeros that real checkpoints have."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.checkpoint.damage import check_files, check_tensor
from rorqual.checkpoint.manifest import E8M0, FP8, TensorSpec
from rorqual.checkpoint.reader import CheckpointReader
from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError, EngineError
from rorqual.models.loader import ModelLoader
from tests.support.checkpoints import (
    DEEPSEEK,
    LLAMA,
    MTP,
    QUANTIZED,
    QUANTIZED_V41,
    rewrite_tensors,
    speculative_options,
    write_checkpoint,
)
from tests.support.driving import compute_baseline_logprobs, random_prompt, start_engine
from tests.support.experts import expert_cache_options

ONE_LAYER = {"num_hidden_layers": 1, "compress_ratios": [0]}
CONFIGS = {
    "llama": LLAMA | {"attention_bias": True},
    "v4": DEEPSEEK | MTP | ONE_LAYER,
    "quantized": DEEPSEEK | QUANTIZED | ONE_LAYER,
    "v4.1": QUANTIZED_V41,
}
NAN, INF = float("nan"), float("inf")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: write_checkpoint(tmp_path_factory.mktemp("sound"), config) for name, config in CONFIGS.items()}


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda model: shutil.copytree(originals[model], tmp_path / "copy")


def with_last_value(folder, name, value):
    """An integer is a stored byte."""

    def change(tensors):
        tensor = tensors[name].view(torch.uint8) if isinstance(value, int) else tensors[name]
        tensor.view(-1)[-1] = value

    return rewrite_tensors(folder, change)


def zero_bytes(path, first, end=None):
    data = bytearray(path.read_bytes())
    data[first:end] = bytes(len(data[first:end]))
    path.write_bytes(data)


def headers_of(folder):
    return CheckpointReader(folder, lambda name: True).headers


def shard(folder, in_second):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    files = {name: "second.safetensors" if in_second(name) else "first.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", NAN),
        ("llama", "model.layers.0.self_attn.q_proj.bias", -INF),
        ("v4", "norm.weight", NAN),
        ("v4", "layers.0.attn_norm.weight", INF),
        ("v4", "layers.0.hc_attn_base", NAN),
        ("v4", "layers.0.ffn.experts.5.w2.weight", INF),
        ("quantized", "layers.0.attn.wq_a.weight", 0x7F),
        ("quantized", "layers.0.attn.wq_a.weight", 0xFF),
        ("quantized", "layers.0.attn.wq_a.scale", 0xFF),
        ("quantized", "layers.0.ffn.experts.3.w1.scale", 0xFF),
        ("v4.1", "layers.1.engram.embed.weight", 0x7F),
        ("v4.1", "layers.3.engram.embed.scale", 0xFF),
    ],
)
def test_one_value_that_is_not_finite_is_refused_by_name(copy_of, model, name, value):
    with pytest.raises(CheckpointError, match=f"{name} in model.safetensors is not finite"):
        start_engine(with_last_value(copy_of(model), name, value))


def test_a_float32_scale_that_is_not_finite_is_refused(copy_of):
    name = "layers.0.attn.wo_b.scale"
    folder = rewrite_tensors(copy_of("quantized"), lambda tensors: tensors.update({name: tensors[name].float()}))
    with pytest.raises(CheckpointError, match=f"{name} .* holds infinity"):
        start_engine(with_last_value(folder, name, INF))


def test_a_drafter_is_checked_if_it_is_used(copy_of):
    folder = with_last_value(copy_of("v4"), "mtp.0.e_proj.weight", NAN)
    assert compute_baseline_logprobs(folder, random_prompt(4)).isfinite().all()
    with pytest.raises(CheckpointError, match=r"mtp\.0\.e_proj\.weight .* holds NaN"):
        start_engine(folder, **speculative_options("mtp", 1))


def test_experts_that_stay_on_the_host_are_checked(copy_of):
    folder = with_last_value(copy_of("v4.1"), "layers.4.ffn.experts.5.w3.scale", 0xFF)
    with pytest.raises(CheckpointError, match=r"layers\.4\.ffn\.experts\.5\.w3\.scale"):
        start_engine(folder, **expert_cache_options(folder, 2, 2))


def test_a_value_that_overflows_the_dtype_is_refused(copy_of):
    folder = with_last_value(copy_of("llama"), "lm_head.weight", -1e5)
    assert compute_baseline_logprobs(folder, random_prompt(4), dtype="bfloat16").isfinite().all()
    with pytest.raises(CheckpointError, match=r"lm_head\.weight .* overflows float16"):
        start_engine(folder, dtype="float16")


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama", "model.embed_tokens.weight"),
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.1.post_attention_layernorm.weight"),
        ("v4", "embed.weight"),
        ("v4", "head.weight"),
        ("v4", "layers.0.attn.kv_norm.weight"),
        ("v4", "layers.0.ffn.gate.tid2eid"),
        ("quantized", "layers.0.ffn.experts.2.w2.scale"),
        ("v4.1", "layers.1.engram.embed.weight"),
    ],
)
def test_a_tensor_that_cannot_be_zero_is_refused_by_name(copy_of, model, name):
    def erase(tensors):
        if tensors[name].itemsize == 1:
            tensors[name].view(torch.uint8).zero_()
        else:
            tensors[name].mul_(0)  # which leaves -0.0 too

    with pytest.raises(CheckpointError, match=f"{name} in model.safetensors is all zeros"):
        start_engine(rewrite_tensors(copy_of(model), erase))


def test_a_shard_of_zeros_is_refused_though_it_holds_only_one_expert(copy_of):
    folder = shard(copy_of("quantized"), lambda name: ".experts.4." in name)
    first = min(header.offset for header in headers_of(folder).values() if header.file == "second.safetensors")
    zero_bytes(folder / "second.safetensors", first)
    with pytest.raises(CheckpointError, match=r"second\.safetensors is all zeros"):
        start_engine(folder)


@pytest.mark.parametrize("share", [0.0, 0.3, 0.6, 0.9, 0.99, 0.999])
def test_a_download_that_stopped_anywhere_is_refused(copy_of, share):
    """The shard holds no norm, and nothing else that could not be zero by itself."""
    folder = shard(copy_of("quantized"), lambda name: ".experts." in name)
    path = folder / "second.safetensors"
    first = min(header.offset for header in headers_of(folder).values() if header.file == path.name)
    zero_bytes(path, (first + int(share * (path.stat().st_size - first))) // 64 * 64 if share else first)
    with pytest.raises(CheckpointError, match=r"second\.safetensors .*unfinished download"):
        start_engine(folder)


def test_a_hole_that_a_parallel_download_left_is_refused(copy_of):
    folder = copy_of("quantized")
    first = headers_of(folder)["layers.0.attn.wo_a.weight"].offset + 10 * 1024 + 300
    zero_bytes(folder / "model.safetensors", first, first + 8192)
    with pytest.raises(CheckpointError, match=r"wo_a\.weight .* zeros in the middle of row 10"):
        start_engine(folder)


def test_legitimate_zeros_load(copy_of):
    def pad_and_prune(tensors):
        for name, tensor in tensors.items():
            if name.endswith((".bias", "layers.1.self_attn.o_proj.weight")):
                tensor.zero_()
            elif name.endswith(("embed_tokens.weight", "lm_head.weight", "up_proj.weight", "gate_proj.weight")):
                tensor[len(tensor) // 2 :] = 0
            elif name.endswith("down_proj.weight"):
                tensor[:, 48:] = 0
                tensor[40:] = 0
            elif name.endswith("v_proj.weight"):
                tensor.copy_(torch.eye(*tensor.shape))
                tensor[20:] = 0

    folder = shard(rewrite_tensors(copy_of("llama"), pad_and_prune), lambda name: name.endswith(".bias"))
    assert compute_baseline_logprobs(folder, random_prompt(4)).isfinite().all()


def test_a_file_may_end_in_a_pruned_expert(copy_of):
    def prune(tensors):
        for name in filter(re.compile(r".*\.experts\.5\.").match, tensors):
            tensors[name].view(torch.uint8).zero_()

    folder = shard(rewrite_tensors(copy_of("quantized"), prune), lambda name: ".experts." in name)
    assert compute_baseline_logprobs(folder, random_prompt(4)).isfinite().all()


def test_each_rank_checks_its_own_part_and_may_hold_only_padding(copy_of):
    def damage(tensors):
        tensors["lm_head.weight"][128:] = 0
        tensors["model.layers.0.mlp.down_proj.weight"][0, -1] = NAN

    folder = rewrite_tensors(copy_of("llama"), damage)
    shards = CheckpointReader(folder, lambda name: True)

    def check(rank):
        loader = ModelLoader(EngineConfig(model=folder, tensor_parallel_size=2), folder, rank)
        for name, spec in loader.manifest.items():
            check_tensor(shards, name, spec, shards.read(name, spec), torch.float32)

    check(0)
    with pytest.raises(CheckpointError, match=r"down_proj\.weight .* holds NaN"):
        check(1)


@pytest.mark.slow
def test_damage_in_another_ranks_part_is_reported_with_that_rank(copy_of):
    folder = with_last_value(copy_of("llama"), "lm_head.weight", NAN)
    with pytest.raises(EngineError, match=r"rank 1 .*lm_head\.weight .* holds NaN"):
        start_engine(folder, tensor_parallel_size=2, device="cpu")


def test_a_large_table_is_only_sampled(tmp_path, monkeypatch):
    name, rows = "table", 1 << 20
    save_file({name: torch.ones(rows, 8).to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    shards = CheckpointReader(tmp_path, lambda name: True)
    manifest = {name: TensorSpec(FP8, (rows, 8), is_mapped=True)}
    counts, read_rows = [], shards.read_rows
    monkeypatch.setattr(shards, "read_rows", lambda *place: counts.append(place[2]) or read_rows(*place))
    check_files(shards, manifest)
    assert sum(counts) == 1 << 16
    zero_bytes(tmp_path / "model.safetensors", 8 * (rows - 1000))
    with pytest.raises(CheckpointError, match=r"table in model\.safetensors is all zeros in rows"):
        check_files(shards, manifest)


@pytest.mark.external
def test_slices_of_the_real_weights_pass(external_data):
    shards = CheckpointReader(external_data / "deepseek-v4" / "real-slices", lambda name: True)
    assert {FP8, E8M0, "I8", "F32"} <= {header.dtype for header in shards.headers.values()}
    for name, header in shards.headers.items():
        spec = TensorSpec(header.dtype, header.shape)
        check_tensor(shards, name, spec, shards.read(name, spec), torch.bfloat16)
