"""Checks that loading refuses damaged values by name, and accepts the zeros that real checkpoints have."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.checkpoint.damage import check_files, check_tensor
from rorqual.checkpoint.manifest import E8M0, FP4, FP8, TensorSpec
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

NAN = float("nan")
INF = float("inf")
# These are stored bytes.
E4M3_POSITIVE_NAN = 0x7F
E4M3_NEGATIVE_NAN = 0xFF
E8M0_NAN = 0xFF


@pytest.fixture(scope="module")
def intact_checkpoints(tmp_path_factory):
    return {name: write_checkpoint(tmp_path_factory.mktemp("intact"), config) for name, config in CONFIGS.items()}


@pytest.fixture
def copy_checkpoint(intact_checkpoints, tmp_path):
    """A function that returns a copy of the named checkpoint, for a test to damage."""
    return lambda model: shutil.copytree(intact_checkpoints[model], tmp_path / "copy")


def open_reader(folder):
    return CheckpointReader(folder, lambda name: True)


def set_last_value(folder, name, value):
    """Overwrites a tensor's last value, and returns the folder. An integer `value` is written as a raw byte."""

    def edit(tensors):
        tensor = tensors[name].view(torch.uint8) if isinstance(value, int) else tensors[name]
        tensor.view(-1)[-1] = value

    return rewrite_tensors(folder, edit)


def zero_bytes(path, start, end=None):
    contents = bytearray(path.read_bytes())
    contents[start:end] = bytes(len(contents[start:end]))
    path.write_bytes(contents)


def split_into_two_files(folder, goes_in_second):
    """Splits a checkpoint into `first.safetensors` and `second.safetensors` by tensor name, and returns the folder."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weight_map = {name: "second.safetensors" if goes_in_second(name) else "first.safetensors" for name in tensors}
    for filename in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == filename}, folder / filename)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def find_data_offset(path):
    """Returns the position in a safetensors file at which the header ends and the tensors start."""
    return min(header.offset for header in open_reader(path.parent).headers.values() if header.file == path.name)


def assert_loads_and_runs(folder, **options):
    assert compute_baseline_logprobs(folder, random_prompt(4), **options).isfinite().all()


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", NAN),
        ("llama", "model.layers.0.self_attn.q_proj.bias", -INF),
        ("v4", "norm.weight", NAN),
        ("v4", "layers.0.attn_norm.weight", INF),
        ("v4", "layers.0.hc_attn_base", NAN),
        ("v4", "layers.0.ffn.experts.5.w2.weight", INF),
        ("quantized", "layers.0.attn.wq_a.weight", E4M3_POSITIVE_NAN),
        ("quantized", "layers.0.attn.wq_a.weight", E4M3_NEGATIVE_NAN),
        ("quantized", "layers.0.attn.wq_a.scale", E8M0_NAN),
        ("quantized", "layers.0.ffn.experts.3.w1.scale", E8M0_NAN),
        ("v4.1", "layers.1.engram.embed.weight", E4M3_POSITIVE_NAN),
        ("v4.1", "layers.3.engram.embed.scale", E8M0_NAN),
    ],
)
def test_one_value_that_is_not_finite_is_refused_by_name(copy_checkpoint, model, name, value):
    folder = set_last_value(copy_checkpoint(model), name, value)
    with pytest.raises(CheckpointError, match=f"{name} in model.safetensors is not finite"):
        start_engine(folder)


def test_a_float32_scale_that_is_not_finite_is_refused(copy_checkpoint):
    name = "layers.0.attn.wo_b.scale"
    folder = rewrite_tensors(
        copy_checkpoint("quantized"), lambda tensors: tensors.update({name: tensors[name].float()})
    )
    set_last_value(folder, name, INF)
    with pytest.raises(CheckpointError, match=f"{name} .* holds infinity"):
        start_engine(folder)


def test_a_drafter_is_checked_only_if_it_is_used(copy_checkpoint):
    folder = set_last_value(copy_checkpoint("v4"), "mtp.0.e_proj.weight", NAN)
    assert_loads_and_runs(folder)
    with pytest.raises(CheckpointError, match=r"mtp\.0\.e_proj\.weight .* holds NaN"):
        start_engine(folder, **speculative_options("mtp", 1))


def test_offloaded_experts_are_checked(copy_checkpoint):
    folder = set_last_value(copy_checkpoint("v4.1"), "layers.4.ffn.experts.5.w3.scale", E8M0_NAN)
    options = expert_cache_options(folder, num_layers=2, float_bytes=2)
    with pytest.raises(CheckpointError, match=r"layers\.4\.ffn\.experts\.5\.w3\.scale"):
        start_engine(folder, **options)


def test_a_value_that_overflows_the_dtype_is_refused(copy_checkpoint):
    folder = set_last_value(copy_checkpoint("llama"), "lm_head.weight", -1e5)
    assert_loads_and_runs(folder, dtype="bfloat16")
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
def test_zeros_in_a_tensor_that_cannot_be_zero_are_refused_by_name(copy_checkpoint, model, name):
    def erase(tensors):
        if tensors[name].itemsize == 1:
            tensors[name].view(torch.uint8).zero_()
        else:
            tensors[name].mul_(0)  # Negative values become -0.0, which must count as zero too.

    folder = rewrite_tensors(copy_checkpoint(model), erase)
    with pytest.raises(CheckpointError, match=f"{name} in model.safetensors is all zeros"):
        start_engine(folder)


def test_a_file_of_zeros_is_refused_even_if_it_holds_only_one_expert(copy_checkpoint):
    folder = split_into_two_files(copy_checkpoint("quantized"), lambda name: ".experts.4." in name)
    path = folder / "second.safetensors"
    zero_bytes(path, find_data_offset(path))
    with pytest.raises(CheckpointError, match=r"second\.safetensors is all zeros"):
        start_engine(folder)


@pytest.mark.parametrize("downloaded_fraction", [0.0, 0.3, 0.6, 0.9, 0.99, 0.999])
def test_a_download_that_stopped_anywhere_is_refused(copy_checkpoint, downloaded_fraction):
    """The damaged file holds only experts, so no single tensor in it, such as a norm, is refused for being zero."""
    folder = split_into_two_files(copy_checkpoint("quantized"), lambda name: ".experts." in name)
    path = folder / "second.safetensors"
    data_offset = find_data_offset(path)
    stop_offset = data_offset + int(downloaded_fraction * (path.stat().st_size - data_offset))
    aligned_stop_offset = max(stop_offset // 64 * 64, data_offset)
    zero_bytes(path, aligned_stop_offset)
    with pytest.raises(CheckpointError, match=r"second\.safetensors .*unfinished download"):
        start_engine(folder)


def test_a_hole_that_a_parallel_download_left_is_refused(copy_checkpoint):
    folder = copy_checkpoint("quantized")
    row_bytes = 1024
    hole_start = open_reader(folder).headers["layers.0.attn.wo_a.weight"].offset + 10 * row_bytes + 300
    zero_bytes(folder / "model.safetensors", hole_start, hole_start + 8 * row_bytes)
    with pytest.raises(CheckpointError, match=r"wo_a\.weight .* zeros in the middle of row 10"):
        start_engine(folder)


def test_zeros_from_padding_and_pruning_are_accepted(copy_checkpoint):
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

    folder = rewrite_tensors(copy_checkpoint("llama"), pad_and_prune)
    split_into_two_files(folder, lambda name: name.endswith(".bias"))
    assert_loads_and_runs(folder)


def test_a_file_may_end_in_a_pruned_expert(copy_checkpoint):
    def prune_last_expert(tensors):
        for name, tensor in tensors.items():
            if ".experts.5." in name:
                tensor.view(torch.uint8).zero_()

    folder = rewrite_tensors(copy_checkpoint("quantized"), prune_last_expert)
    split_into_two_files(folder, lambda name: ".experts." in name)
    assert_loads_and_runs(folder)


def test_each_rank_checks_its_own_shard_which_may_be_all_padding(copy_checkpoint):
    def edit_shards_of_rank_1(tensors):
        tensors["lm_head.weight"][128:] = 0
        tensors["model.layers.0.mlp.down_proj.weight"][0, -1] = NAN

    folder = rewrite_tensors(copy_checkpoint("llama"), edit_shards_of_rank_1)
    reader = open_reader(folder)

    def check_shards(rank):
        loader = ModelLoader(EngineConfig(model=folder, tensor_parallel_size=2), folder, rank)
        for name, spec in loader.manifest.items():
            check_tensor(reader, name, spec, reader.read(name, spec), torch.float32)

    check_shards(rank=0)
    with pytest.raises(CheckpointError, match=r"down_proj\.weight .* holds NaN"):
        check_shards(rank=1)


@pytest.mark.slow
def test_damage_in_a_workers_shard_is_reported_with_its_rank(copy_checkpoint):
    folder = set_last_value(copy_checkpoint("llama"), "lm_head.weight", NAN)
    with pytest.raises(EngineError, match=r"rank 1 .*lm_head\.weight .* holds NaN"):
        start_engine(folder, tensor_parallel_size=2, device="cpu")


def test_a_large_table_is_only_sampled(tmp_path, monkeypatch):
    table_rows = 1 << 20
    row_bytes = 8
    path = tmp_path / "model.safetensors"
    save_file({"table": torch.ones(table_rows, row_bytes).to(torch.float8_e4m3fn)}, path)
    manifest = {"table": TensorSpec(FP8, (table_rows, row_bytes), is_mapped=True)}
    reader = open_reader(tmp_path)
    original_read_rows = reader.read_rows
    sample_lens = []

    def counted_read_rows(name, first_row, num_rows):
        sample_lens.append(num_rows)
        return original_read_rows(name, first_row, num_rows)

    monkeypatch.setattr(reader, "read_rows", counted_read_rows)
    check_files(reader, manifest)
    assert sum(sample_lens) == 1 << 16

    zero_bytes(path, row_bytes * (table_rows - 1000))
    with pytest.raises(CheckpointError, match=r"table in model\.safetensors is all zeros in rows"):
        check_files(reader, manifest)


@pytest.mark.external
def test_slices_of_the_real_weights_are_accepted(external_data):
    reader = open_reader(external_data / "deepseek-v4" / "real-slices")
    assert {FP8, E8M0, FP4, "F32"} <= {header.dtype for header in reader.headers.values()}
    for name, header in reader.headers.items():
        spec = TensorSpec(header.dtype, header.shape)
        check_tensor(reader, name, spec, reader.read(name, spec), torch.bfloat16)
