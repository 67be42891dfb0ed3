"""Compares the roofline with floors that were calculated separately."""

import pytest
import torch

from rorqual.bench.forward.peak_rates import PeakRates
from rorqual.bench.forward.roofline import Roofline, StepShape, TokenRange
from rorqual.config import EngineConfig
from rorqual.models.loader import ModelLoader
from rorqual.runner.resolved_config import resolve_config

H100_RATES = PeakRates(bytes_per_s=3e12, flops_per_s=800e12, fp8_flops_per_s=1500e12)
NUM_LAYERS = 12
DECODE = TokenRange(8191, 8192)
PREFILL = TokenRange(0, 8192)


@pytest.fixture(scope="module")
def roofline(released):
    folder = released / "v4-flash"
    config = EngineConfig(model=str(folder), load_format="dummy", hf_overrides={"num_hidden_layers": NUM_LAYERS})
    loader = ModelLoader(config, folder)
    resolved_config = resolve_config(config, loader.architecture, "bfloat16", torch.device("cuda"))
    return Roofline(loader.architecture, loader.manifest, resolved_config)


@pytest.mark.parametrize(
    ("token_ranges", "num_used_experts", "floor_ms"),
    [([DECODE], 6, 1.3), ([DECODE] * 32, 136, 8.2), ([DECODE] * 128, 244, 14), ([PREFILL], 256, 50)],
)
def test_the_floor_of_twelve_v4_flash_layers(roofline, token_ranges, num_used_experts, floor_ms):
    shape = StepShape(
        token_ranges=token_ranges,
        num_samples=len(token_ranges),
        runs_drafter=False,
        used_experts_by_layer=dict.fromkeys(range(NUM_LAYERS), num_used_experts),
    )
    floor = roofline.compute_cost(shape).compute_floor(H100_RATES)
    assert floor["us"] / 1e3 == pytest.approx(floor_ms, rel=0.1)
