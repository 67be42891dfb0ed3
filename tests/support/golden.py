"""Builds the golden checkpoints from the compact forms that are committed in `tests/data`.

Nothing here imports rorqual, so a fault in its number formats cannot reach the expected side of a test.
"""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

DATA = Path(__file__).parents[1] / "data"

_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP4_VALUES = torch.cat((_FP4_MAGNITUDES, -_FP4_MAGNITUDES))  # A 4-bit e2m1 code indexes this table.
_V41_SCALE_GROUP = 32  # In V4.1, this many input channels share a scale, in both FP8 and FP4 weights.


def write_v4_checkpoints(folder):
    """Fills `folder` with V4's `tiny-quant`, and with `tiny-float` and `tiny-dspark` widened to float32."""
    source = DATA / "deepseek-v4"
    (folder / "tiny-quant").symlink_to(source / "tiny-quant")
    for name in ("tiny-float", "tiny-dspark"):
        shutil.copytree(source / name, folder / name, ignore=shutil.ignore_patterns("model.safetensors"))
        weights = load_file(source / name / "model.safetensors")
        widened = {key: weight.float() if weight.is_floating_point() else weight for key, weight in weights.items()}
        save_file(widened, folder / name / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_v41_checkpoints(folder):
    """Fills `folder` with V4.1's `tiny-quant`, and with `tiny-float`, which has the same weights dequantized."""
    source = DATA / "deepseek-v4.1"
    (folder / "tiny-quant").symlink_to(source / "tiny-quant")
    shutil.copytree(source / "tiny-float", folder / "tiny-float")
    shutil.copy(source / "tiny-quant" / "tokenizer.json", folder / "tiny-float")

    weights = load_file(source / "tiny-quant" / "model.safetensors")
    scale_names = [name for name in weights if name.endswith(".scale")]
    for scale_name in scale_names:
        weight_name = scale_name.removesuffix("scale") + "weight"
        weights[weight_name] = _dequantize(weights[weight_name], weights.pop(scale_name))
    save_file(weights, folder / "tiny-float" / "model.safetensors", metadata={"format": "pt"})
    return folder


def _dequantize(weight, scales):
    """Returns the [out_features, in_features] bfloat16 values of an FP8 or FP4 weight. The conversion is exact."""
    if weight.dtype == torch.int8:
        # Each byte holds two FP4 codes, and the low one comes first.
        low_codes = weight.long() & 15
        high_codes = (weight.long() >> 4) & 15
        weight = _FP4_VALUES[torch.stack((low_codes, high_codes), dim=2).flatten(1)]
    rows_per_scale = len(weight) // len(scales)
    scales = scales.float().repeat_interleave(rows_per_scale, dim=0).repeat_interleave(_V41_SCALE_GROUP, dim=1)
    return (weight.float() * scales).bfloat16()
