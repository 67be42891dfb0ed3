"""The sampling values that apply where a request gives none."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from rorqual.errors import ConfigError, RequestError
from rorqual.frontend.input_processor import read_sampling_defaults
from rorqual.frontend.sampling_params import SamplingParams

_OVERRIDABLE_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def resolve_sampling_defaults(
    folder: Path, source: str | PathLike[str], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """`source` is "auto" for the model's own `folder`, "vllm" for no file, or another folder."""
    if source not in ("auto", "vllm"):
        folder = Path(source)
        if not (folder / "generation_config.json").is_file():
            expected = "auto, vllm or a folder with a generation_config.json"
            raise ConfigError(f"--generation-config {source} is not {expected}")
    if unknown := overrides.keys() - set(_OVERRIDABLE_FIELDS):
        raise ConfigError(
            f"--override-generation-config cannot set {min(unknown)}, only {', '.join(_OVERRIDABLE_FIELDS)}"
        )
    try:
        SamplingParams(**overrides)
    except RequestError as error:
        raise ConfigError(f"--override-generation-config: {error}") from None
    return {**({} if source == "vllm" else read_sampling_defaults(folder)), **overrides}
