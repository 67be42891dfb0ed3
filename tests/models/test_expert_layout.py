"""Checks the default for expert parallelism, which is on where slices of experts would not divide or need padding."""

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
from tests.support.released import RELEASED_CONFIGS


@pytest.mark.parametrize(
    ("model", "tp_size", "cp_size", "options", "expect_expert_parallel"),
    [
        ("v4.1-flash", 1, 1, {}, False),
        ("v4.1-flash", 2, 1, {}, False),
        ("v4.1-flash", 4, 1, {}, True),
        ("v4.1-flash", 8, 1, {}, True),
        ("v4.1-flash", 2, 4, {}, True),
        ("v4.1-flash", 8, 2, {}, True),  # Slices of 144 channels would split FP8 quantization blocks.
        ("v4.1-flash", 8, 1, {"enable_expert_parallel": False}, False),
        ("v4.1-flash", 2, 1, {"enable_expert_parallel": True}, True),
        ("v4.1-flash", 4, 3, {}, True),
        ("v4.1-flash", 4, 3, speculative_options("dspark", 5), False),  # 12 ranks do not divide DSpark's 128 experts.
        ("v4-flash", 8, 1, {}, False),
        ("v4-flash", 8, 4, {}, True),
        ("v4-pro", 8, 1, {}, False),
        ("v4-pro", 16, 1, {}, True),
    ],
)
def test_the_default_for_the_released_models(model, tp_size, cp_size, options, expect_expert_parallel):
    architecture = read_architecture(RELEASED_CONFIGS[model])
    config = EngineConfig(tensor_parallel_size=tp_size, prefill_context_parallel_size=cp_size, **options)
    parallel_rank = architecture.build_parallel_rank(config, rank=0)

    assert parallel_rank.enable_expert_parallel == expect_expert_parallel
    assert architecture.shard_config(parallel_rank).build_parallel_rank(config, rank=0) == parallel_rank


def test_experts_that_cannot_be_sliced_stay_whole_if_the_ranks_divide_their_number(tmp_path):
    folder = write_config(tmp_path, DEEPSEEK | QUANTIZED)

    loader = ModelLoader(EngineConfig(load_format="dummy", tensor_parallel_size=2), folder)
    assert loader.parallel_rank.enable_expert_parallel

    with pytest.raises(ConfigError, match=r"4 ranks divide neither .*moe_intermediate_size.* nor its 6 experts"):
        ModelLoader(EngineConfig(load_format="dummy", prefill_context_parallel_size=4), folder)


@pytest.mark.parametrize("in_features", [32, 128, 288])
def test_resident_bytes_include_the_padding_of_fp4_weights(in_features):
    specs = linear_specs("w2", 64, in_features, FP4, block_size=32)
    stored_values = torch.ones(specs["w2.weight"].shape, dtype=torch.uint8)
    stored_scales = torch.ones(specs["w2.scale"].shape, dtype=torch.uint8)
    weight = repack_fp4_weight(stored_values, stored_scales)
    assert count_resident_bytes(specs, float_bytes=2) == weight.values.nbytes + weight.scales.nbytes


def test_the_plan_includes_the_padding_if_the_user_asks_for_slices(released):
    def plan_weight_bytes(enable_expert_parallel):
        config = EngineConfig(
            model=released / "v4.1-flash",
            tensor_parallel_size=8,
            enable_expert_parallel=enable_expert_parallel,
            hf_overrides={"num_hidden_layers": 1},
        )
        return plan_capacity(config, 141 << 30).weights_bytes

    # Each rank's slice of `w2` has 288 input channels, which are padded to 384.
    num_experts = 384
    hidden_size = 5120
    num_padding_channels = 384 - 288
    padding_bytes_per_row = num_padding_channels // 2 + num_padding_channels // 32
    assert plan_weight_bytes(False) - plan_weight_bytes(None) == num_experts * hidden_size * padding_bytes_per_row
