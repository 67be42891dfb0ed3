"""Reads a folder of safetensors files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from rorqual.checkpoint.manifest import Header
from rorqual.checkpoint.source import read_json
from rorqual.errors import CheckpointError

_INDEX = "model.safetensors.index.json"


class Shards:
    """Reads every header at once, so that a damaged file is found before anything is loaded."""

    def __init__(self, folder: Path, wanted: Callable[[str], bool]) -> None:
        self.headers: dict[str, Header] = {}
        self._files: dict[str, Any] = {}
        for path in _shard_paths(folder, wanted):
            file = self._files[path.name] = _open(path)
            for name in filter(wanted, file.keys()):
                if name in self.headers:
                    raise CheckpointError(f"{name} is in both {self.headers[name].file} and {path.name}")
                stored = file.get_slice(name)
                self.headers[name] = Header(stored.get_dtype(), tuple(stored.get_shape()), path.name)

    def read(self, name: str) -> Tensor:
        """May be a view of the mapped file."""
        tensor: Tensor = self._files[self.headers[name].file].get_tensor(name)
        return tensor


def _shard_paths(folder: Path, wanted: Callable[[str], bool]) -> list[Path]:
    if (folder / _INDEX).exists():
        files = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
            raise CheckpointError(f"{folder / _INDEX} needs a weight_map from tensor names to files beside it")
        return [folder / file for file in sorted({file for name, file in files.items() if wanted(name)})]
    # A dot starts the files of metadata that macOS leaves beside copies.
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".safetensors" and path.name[0] != ".")
    if not paths:
        pickled = any(path.suffix.lower() in (".bin", ".pt", ".pth") for path in folder.iterdir())
        hint = "pickled weights are never loaded" if pickled else "load format 'dummy' needs none"
        raise CheckpointError(f"{folder} has no safetensors files ({hint})")
    return [path for path in paths if path.stem.lower().startswith("model")] or paths


def _open(path: Path) -> Any:
    if not path.exists():
        raise CheckpointError(f"the shard {path} is missing")
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise CheckpointError(f"{path} is only a Git LFS pointer: run `git lfs pull` in that folder")
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}): download it again") from None
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None
