"""Unless the user chose, ranks hold whole experts where slices would need padding or would not divide."""

import json

import pytest
import torch

from rorqual.checkpoint.manifest import FP4, count_resident_bytes, linear_specs
from rorqual.config import EngineConfig
from rorqual.engine.capacity import plan_capacity
from rorqual.errors import ConfigError
from rorqual.models.config_file import read_architecture
from rorqual.models.loader import ModelLoader
from rorqual.ops.linear import repack_fp4_weight
from tests.support.checkpoints import DEEPSEEK, QUANTIZED, speculative_options, write_config


@pytest.mark.parametrize(
    ("model", "tensor", "context", "options", "whole"),
    [
        ("v4.1", 1, 1, {}, False),
        ("v4.1", 2, 1, {}, False),
        ("v4.1", 4, 1, {}, True),
        ("v4.1", 8, 1, {}, True),
        ("v4.1", 2, 4, {}, True),
        ("v4.1", 8, 2, {}, True),  # slices of 144 channels would cut FP8 blocks
        ("v4.1", 8, 1, {"enable_expert_parallel": False}, False),
        ("v4.1", 2, 1, {"enable_expert_parallel": True}, True),
        ("v4.1", 4, 3, {}, True),
        ("v4.1", 4, 3, speculative_options("dspark", 5), False),  # 12 ranks do not divide the drafter's 128 experts
        ("flash", 8, 1, {}, False),
        ("flash", 8, 4, {}, True),
        ("pro", 8, 1, {}, False),
        ("pro", 16, 1, {}, True),
    ],
)
def test_the_default_for_the_released_models(released, model, tensor, context, options, whole):
    path = {
        "v4.1": released / "v4.1-flash" / "config.json",
        "flash": released / "v4-flash" / "config.json",
        "pro": released / "v4-pro" / "config.json",
    }[model]
    architecture = read_architecture(json.loads(path.read_text()))
    config = EngineConfig(tensor_parallel_size=tensor, prefill_context_parallel_size=context, **options)
    place = architecture.build_parallel_rank(config, 0)
    assert place.enable_expert_parallel == whole
    assert architecture.shard_config(place).build_parallel_rank(config, 0) == place


def test_slices_that_do_not_divide_give_way_to_whole_experts(tmp_path):
    def loader(**options):
        return ModelLoader(EngineConfig(load_format="dummy", **options), write_config(tmp_path, DEEPSEEK | QUANTIZED))

    assert loader(tensor_parallel_size=2).parallel_rank.enable_expert_parallel
    with pytest.raises(ConfigError, match=r"4 ranks divide neither .*moe_intermediate_size.* nor its 6 experts"):
        loader(prefill_context_parallel_size=4)


@pytest.mark.parametrize("columns", [32, 128, 288])
def test_resident_bytes_count_the_padding_of_fp4(columns):
    specs = linear_specs("w2", 64, columns, FP4, 32)
    matrix = repack_fp4_weight(*(torch.ones(spec.shape, dtype=torch.uint8) for spec in specs.values()))
    assert count_resident_bytes(specs, 2) == matrix.values.nbytes + matrix.scales.nbytes


def test_plan_counts_the_padding_of_chosen_slices(released):
    def weights(chosen):
        options = {"tensor_parallel_size": 8, "hf_overrides": {"num_hidden_layers": 1}}
        config = EngineConfig(model=released / "v4.1-flash", enable_expert_parallel=chosen, **options)
        return plan_capacity(config, 141 << 30).weights_bytes

    experts, rows, padding = 384, 5120, 384 - 288
    assert weights(False) - weights(None) == experts * rows * (padding // 2 + padding // 32)
