"""Checks the manifests against the names, dtypes and shapes of the tensors in DeepSeek's released checkpoints."""

import json
import re

import pytest
import torch

from rorqual.checkpoint.manifest import TensorHeader, check_headers
from rorqual.checkpoint.weights import WeightLoader
from rorqual.kv_cache.layout import build_layout
from rorqual.models.config_file import read_architecture
from tests.support.checkpoints import meta_tensor
from tests.support.golden import DATA
from tests.support.released import RELEASED_CONFIGS

VISION_TENSOR = re.compile("vision|aligner|image|_vl")


def read_listing(model):
    """Returns the description of a release's tensors."""
    return json.loads((DATA / model / "tensors.json").read_text())


def build_v4_config(size, is_dspark):
    """Returns the config of V4 "flash" or "pro", in the first release or in the DSpark release."""
    config = RELEASED_CONFIGS[f"v4-{size}"]
    if not is_dspark:
        return config

    num_layers = config["num_hidden_layers"]
    return config | {
        "compress_ratios": config["compress_ratios"] + [0, 0],
        "dspark_block_size": 5,
        "dspark_noise_token_id": 128799,
        "dspark_target_layer_ids": list(range(num_layers - 3, num_layers)),
        "dspark_markov_rank": {"flash": 256, "pro": 512}[size],
    }


def list_v4_groups(config, is_dspark):
    """Maps each prefix of V4's tensor names to the groups of the listing that are under it."""
    groups_by_prefix = {"": ["top"]}
    for layer_idx in range(config["num_hidden_layers"]):
        groups = ["block", "hash_routed" if layer_idx < config["num_hash_layers"] else "score_routed"]
        compress_ratio = config["compress_ratios"][layer_idx]
        if compress_ratio:
            groups.append(f"ratio_{compress_ratio}")
        groups_by_prefix[f"layers.{layer_idx}."] = groups

    if is_dspark:
        groups_by_prefix["mtp.0."] = ["block", "score_routed", "dspark_first"]
        groups_by_prefix["mtp.1."] = ["block", "score_routed"]
        groups_by_prefix["mtp.2."] = ["block", "score_routed", "dspark_last"]
    else:
        groups_by_prefix["mtp.0."] = ["block", "score_routed", "mtp"]
    return groups_by_prefix


def build_v4_headers(config, size, is_dspark):
    """Expands the listing into the headers of a release. In the listing, `{E}` stands for each expert's index."""
    tensors_by_group = read_listing("deepseek-v4")["groups"]
    headers = {}
    for prefix, groups in list_v4_groups(config, is_dspark).items():
        for group in groups:
            for name, tensor in tensors_by_group[group].items():
                header = TensorHeader(tensor["dtype"], tuple(tensor[size]), "model.safetensors")
                num_copies = config["n_routed_experts"] if "{E}" in name else 1
                for expert_idx in range(num_copies):
                    headers[prefix + name.replace("{E}", str(expert_idx))] = header
    return headers


def build_v41_headers(listing):
    """Expands the listing into headers. In the listing, `{i}` stands for a layer's index and `{e}` for an expert's."""
    headers = {}
    for name, tensor in listing["tensors"].items():
        header = TensorHeader(tensor["dtype"], tuple(tensor["shape"]), "model.safetensors")
        for layer_idx in tensor.get("i", range(tensor.get("i_count", 1))):
            for expert_idx in range(tensor.get("e_count", 1)):
                headers[name.format(i=layer_idx, e=expert_idx)] = header
    return headers


def get_dtypes_and_shapes(specs_or_headers):
    return {name: (item.dtype, item.shape) for name, item in specs_or_headers.items()}


def get_loaded_names(manifest):
    return {name for name, spec in manifest.items() if spec.is_loaded}


@pytest.mark.parametrize(
    ("size", "is_dspark"),
    [
        ("flash", False),
        ("flash", True),
        pytest.param("pro", False, marks=pytest.mark.slow),
        pytest.param("pro", True, marks=pytest.mark.slow),
    ],
)
def test_the_manifest_of_v4_lists_exactly_the_released_tensors(size, is_dspark):
    config = build_v4_config(size, is_dspark)
    headers = build_v4_headers(config, size, is_dspark)
    architecture = read_architecture(config)
    manifest = architecture.build_manifest({})

    assert get_dtypes_and_shapes(manifest) == get_dtypes_and_shapes(headers)
    assert get_loaded_names(manifest) == {name for name in headers if not name.startswith("mtp.")}
    check_headers(architecture.build_manifest(headers), headers)

    # The listing has the totals of only some releases.
    totals = read_listing("deepseek-v4")["totals"].get(f"{size}_0731" if is_dspark else size)
    if totals is not None:
        assert totals == {"tensors": len(manifest), "bytes": sum(spec.local_bytes for spec in manifest.values())}


def test_the_manifest_of_v41_lists_exactly_the_released_tensors():
    listing = read_listing("deepseek-v4.1")
    headers = build_v41_headers(listing)
    architecture = read_architecture(RELEASED_CONFIGS["v4.1-flash"])
    manifest = architecture.build_manifest(headers)

    check_headers(manifest, headers)
    assert len(manifest) == listing["tensor_count"]
    assert sum(spec.local_bytes for spec in manifest.values()) == listing["total_bytes"]

    text_headers = {name: header for name, header in headers.items() if not VISION_TENSOR.search(name)}
    assert get_dtypes_and_shapes(architecture.build_manifest({})) == get_dtypes_and_shapes(text_headers)
    assert get_loaded_names(manifest) == {name for name in text_headers if not name.startswith("mtp.")}

    # A row of Engram's two tables has 256 FP8 values and 8 scales.
    num_engram_rows = 384006168 + 384016682
    assert sum(spec.local_bytes for spec in manifest.values() if spec.is_mapped) == num_engram_rows * 264


def build_bfloat16_layout(architecture):
    cache_specs = architecture.cache_specs(float_bytes=2, window_multiple=64)
    return build_layout(cache_specs, block_size=256, max_rewind=32)


@pytest.mark.parametrize(("size", "bytes_per_token"), [("flash", 3514), ("pro", 5031)])
def test_the_cache_of_v4_has_its_packed_size(size, bytes_per_token):
    layout = build_bfloat16_layout(read_architecture(RELEASED_CONFIGS[f"v4-{size}"]))
    assert layout.page_bytes // layout.block_size == bytes_per_token


@pytest.mark.parametrize("size", ["flash", "pro"])
def test_v4_reads_each_tensor_once_and_keeps_it_packed(size):
    num_experts = 8
    overrides = {"num_hidden_layers": 4, "n_routed_experts": num_experts}
    architecture = read_architecture(RELEASED_CONFIGS[f"v4-{size}"] | overrides)
    manifest = architecture.build_manifest({})
    read_names = []

    def read_tensor(name):
        read_names.append(name)
        return meta_tensor(manifest[name])

    weights = WeightLoader(manifest, read_tensor, torch.device("meta"), torch.bfloat16)
    layer = architecture.build_model(weights, build_bfloat16_layout(architecture)).layers[2]

    assert sorted(read_names) == sorted(get_loaded_names(manifest))
    assert layer.ffn.w2.values.nbytes == num_experts * manifest["layers.2.ffn.experts.0.w2.weight"].local_bytes
    assert layer.attn.latent_attention.wo_a.values.nbytes == manifest["layers.2.attn.wo_a.weight"].local_bytes
