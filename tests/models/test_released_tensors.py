"""The loader against the names, types and shapes of DeepSeek's released checkpoints."""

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

DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 128799}


def released_headers(size, dspark):
    """The config, and the headers that tensors.json describes."""
    config = dict(RELEASED_CONFIGS[f"v4-{size}"])
    groups, layers = (
        json.loads((DATA / "deepseek-v4" / "tensors.json").read_text())["groups"],
        config["num_hidden_layers"],
    )
    places = [("", "top")]
    for layer in range(layers):
        kinds = "block", "hash_routed" if layer < config["num_hash_layers"] else "score_routed"
        ratio = config["compress_ratios"][layer]
        places += [(f"layers.{layer}.", kind) for kind in (*kinds, *[f"ratio_{ratio}"] * bool(ratio))]
    places += [(f"mtp.{stage}.", kind) for stage in range(3 if dspark else 1) for kind in ("block", "score_routed")]
    places += [("mtp.0.", "dspark_first"), ("mtp.2.", "dspark_last")] if dspark else [("mtp.0.", "mtp")]
    if dspark:
        config |= DSPARK | {"compress_ratios": config["compress_ratios"] + [0, 0]}
        config["dspark_target_layer_ids"] = list(range(layers - 3, layers))
        config["dspark_markov_rank"] = {"flash": 256, "pro": 512}[size]
    return config, {
        prefix + name.replace("{E}", str(expert)): TensorHeader(tensor["dtype"], tuple(tensor[size]), "shard")
        for prefix, group in places
        for name, tensor in groups[group].items()
        for expert in range(config["n_routed_experts"] if "{E}" in name else 1)
    }


@pytest.mark.parametrize("dspark", [False, True])
@pytest.mark.parametrize("size", ["flash", "pro"])
def test_every_tensor_is_accounted_for(size, dspark):
    config, headers = released_headers(size, dspark)
    architecture = read_architecture(config)
    manifest = architecture.build_manifest({})
    assert {name: spec[:2] for name, spec in manifest.items()} == {name: header[:2] for name, header in headers.items()}
    assert {name for name, spec in manifest.items() if not spec.is_loaded} == {
        n for n in headers if n.startswith("mtp.")
    }
    check_headers(architecture.build_manifest(headers), headers)
    totals = json.loads((DATA / "deepseek-v4" / "tensors.json").read_text())["totals"].get(size + "_0731" * dspark)
    assert totals in (None, {"tensors": len(manifest), "bytes": sum(spec.local_bytes for spec in manifest.values())})


@pytest.mark.parametrize(("size", "bytes_per_token"), [("flash", 3514), ("pro", 5031)])
def test_the_model_reads_each_tensor_once_and_keeps_it_packed(size, bytes_per_token):
    config, _ = released_headers(size, dspark=False)
    assert build_layout(read_architecture(config).cache_specs(2, 64), 256, 32).page_bytes // 256 == bytes_per_token
    architecture = read_architecture(config | {"num_hidden_layers": 4, "n_routed_experts": 8})
    manifest, names = architecture.build_manifest({}), []

    def read(name):
        names.append(name)
        return meta_tensor(manifest[name])

    weights = WeightLoader(manifest, read, torch.device("meta"), torch.bfloat16)
    layer = architecture.build_model(weights, build_layout(architecture.cache_specs(2, 64), 256, 32)).layers[2]
    assert sorted(names) == sorted(name for name, spec in manifest.items() if spec.is_loaded)
    assert layer.ffn.w2.values.nbytes == 8 * manifest["layers.2.ffn.experts.0.w2.weight"].local_bytes
    assert layer.attn.latent_attention.wo_a.values.nbytes == manifest["layers.2.attn.wo_a.weight"].local_bytes


def test_every_tensor_of_v41_is_accounted_for():
    listing = json.loads((DATA / "deepseek-v4.1" / "tensors.json").read_text())
    headers = {
        name.format(i=layer, e=expert): TensorHeader(tensor["dtype"], tuple(tensor["shape"]), "shard")
        for name, tensor in listing["tensors"].items()
        for layer in tensor.get("i", range(tensor.get("i_count", 1)))
        for expert in range(tensor.get("e_count", 1))
    }
    architecture = read_architecture(RELEASED_CONFIGS["v4.1-flash"])
    manifest = architecture.build_manifest(headers)
    check_headers(manifest, headers)
    assert (len(manifest), sum(s.local_bytes for s in manifest.values())) == (
        listing["tensor_count"],
        listing["total_bytes"],
    )
    text = {name: header[:2] for name, header in headers.items() if not re.search("vision|aligner|image|_vl", name)}
    assert {name: spec[:2] for name, spec in architecture.build_manifest({}).items()} == text
    assert {name for name, spec in manifest.items() if spec.is_loaded} == {n for n in text if not n.startswith("mtp.")}
    assert sum(spec.local_bytes for spec in manifest.values() if spec.is_mapped) == (384006168 + 384016682) * 264
