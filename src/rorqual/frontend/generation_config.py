"""Reads the default sampling parameters, which apply wherever a request sets none."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from rorqual.checkpoint.source import read_json
from rorqual.errors import CheckpointError, ConfigError, RequestError
from rorqual.frontend.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_GENERATION_CONFIG_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")
_OVERRIDABLE_FIELDS = (*_GENERATION_CONFIG_FIELDS, "presence_penalty", "frequency_penalty")


def resolve_sampling_defaults(
    folder: Path, source: str | PathLike[str], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the defaults as keywords of `SamplingParams`, with `overrides` taking precedence over `source`.

    `source` is "auto" for the generation_config.json in the model's `folder`, "vllm" for no file, or another folder.
    """
    if source not in ("auto", "vllm"):
        folder = Path(source)
        if not (folder / "generation_config.json").is_file():
            expected = "auto, vllm or a folder with a generation_config.json"
            raise ConfigError(f"--generation-config {source} is not {expected}")

    if unknown_names := overrides.keys() - set(_OVERRIDABLE_FIELDS):
        allowed = ", ".join(_OVERRIDABLE_FIELDS)
        raise ConfigError(f"--override-generation-config cannot set {min(unknown_names)}, only {allowed}")
    try:
        override_params = _to_sampling_kwargs(overrides)
    except RequestError as error:
        raise ConfigError(f"--override-generation-config: {error}") from None

    defaults = {} if source == "vllm" else read_sampling_defaults(folder)
    return defaults | override_params


def resolve_max_tokens_ceiling(overrides: Mapping[str, Any]) -> int | None:
    """Returns the limit on every request's `max_tokens`, given overrides that `resolve_sampling_defaults` has accepted.

    A checkpoint's own `max_new_tokens` is only a default. The operator's is also a ceiling.
    """
    return overrides.get("max_new_tokens")


def limit_max_tokens(params: SamplingParams, limit: int | None) -> SamplingParams:
    """Lowers `max_tokens`, and `min_tokens` with it, to `limit` if there is one."""
    if limit is None or (params.max_tokens is not None and params.max_tokens <= limit):
        return params
    return replace(params, max_tokens=limit, min_tokens=min(params.min_tokens, limit))


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """Returns the sampling parameters that the folder's generation_config.json recommends, if it has that file."""
    path = folder / "generation_config.json"
    generation_config = read_json(path) if path.is_file() else {}
    fields = {
        name: generation_config[name] for name in _GENERATION_CONFIG_FIELDS if generation_config.get(name) is not None
    }
    try:
        defaults = _to_sampling_kwargs(fields)
    except RequestError as error:
        raise CheckpointError(f"{path}: {error}") from None

    if defaults:
        logger.info("Default sampling, from %s: %s", path.name, defaults)
    return defaults


def _to_sampling_kwargs(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the fields of a generation config to keywords of `SamplingParams`, and validates them."""
    kwargs = dict(fields)
    max_new_tokens = kwargs.pop("max_new_tokens", None)
    if max_new_tokens is not None:
        if type(max_new_tokens) is not int or max_new_tokens < 1:
            raise RequestError(f"max_new_tokens={max_new_tokens!r:.80} is invalid: use an integer of at least 1")
        kwargs["max_tokens"] = max_new_tokens
    SamplingParams(**kwargs)
    return kwargs
