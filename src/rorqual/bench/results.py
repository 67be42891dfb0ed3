"""What every result file says of its run, beside vLLM's keys."""

import json
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rorqual.bench.saving import ResultFile
from rorqual.version import __version__

FORMAT_VERSION = 1  # a new key does not change it; a key that goes or changes its meaning does


def build_provenance(benchmark: str, model: str, gpu: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """`gpu` is None on a CPU, and where the benchmark cannot know it. `options` must hold no secret."""
    versions = {"rorqual": __version__, "python": platform.python_version()}
    for package in "torch", "triton":
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    facts = {"model": model, "gpu": gpu, "versions": versions, "options": options}
    return {"format_version": FORMAT_VERSION, "benchmark": benchmark} | facts


def encode_results(results: Any) -> bytes:
    return json.dumps(results, indent=2, allow_nan=False).encode() + b"\n"


def save_results(path: Path, results: Any) -> None:
    ResultFile(path).write(encode_results(results))
