"""Encodes result files, and builds the keys that every result has in addition to vLLM's."""

import json
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rorqual.bench.saving import ResultFile
from rorqual.version import __version__

# Increase this when a key is removed or changes its meaning. A new key does not need a new version.
FORMAT_VERSION = 1
MAX_TOP_KERNELS = 10  # A forward result lists at most this many kernels for each rank.

ResultEntry = dict[str, Any]  # One case's object in the result file of `bench forward`.


def build_provenance(benchmark: str, model: str, gpu: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that say how a result was produced.

    `gpu` is None on a CPU, and where the benchmark cannot know it. `options` must hold no secret.
    """
    versions = {"rorqual": __version__, "python": platform.python_version()}
    for package in ("torch", "triton"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": benchmark,
        "model": model,
        "gpu": gpu,
        "versions": versions,
        "options": options,
    }


def encode_results(results: Any) -> bytes:
    return json.dumps(results, indent=2, allow_nan=False).encode() + b"\n"


def save_results(path: Path, results: Any) -> None:
    ResultFile(path).write(encode_results(results))
