"""Reads a folder of safetensors files."""

import json
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rorqual.checkpoint.manifest import TORCH_DTYPES, TensorHeader, TensorSpec
from rorqual.checkpoint.source import SAFETENSORS_INDEX, read_json
from rorqual.errors import CheckpointError


class CheckpointReader:
    """Reads every header at once, so that a damaged file is found before anything is loaded."""

    def __init__(self, folder: Path, wanted: Callable[[str], bool]) -> None:
        self.folder = folder
        self.headers: dict[str, TensorHeader] = {}
        for path in _find_weight_files(folder, wanted):
            entries, start = _read_header(path)
            for name in filter(wanted, entries):
                if name in self.headers:
                    raise CheckpointError(f"{name} is in both {self.headers[name].file} and {path.name}")
                entry = entries[name]
                first, end = entry["data_offsets"]
                self.headers[name] = TensorHeader(
                    dtype=entry["dtype"],
                    shape=tuple(entry["shape"]),
                    file=path.name,
                    offset=start + first,
                    num_bytes=end - first,
                )

    def group_by_file(self) -> dict[str, list[str]]:
        """The names of each file's tensors, in the order in which they are stored."""
        files: dict[str, list[str]] = {}
        for name, header in sorted(self.headers.items(), key=lambda item: (item[1].file, item[1].offset)):
            files.setdefault(header.file, []).append(name)
        return files

    def read(self, name: str, spec: TensorSpec) -> Tensor:
        """Only the part that the spec holds."""
        header, (axis, part) = self.headers[name], spec.shard
        tensor = torch.empty(spec.local_shape, dtype=TORCH_DTYPES[header.dtype])
        if axis and part.num_ranks > 1:
            tensor.view(torch.uint8).numpy()[:] = np.split(self.map_bytes(name, sequential=True), part.num_ranks, 1)[
                part.rank
            ]
            return tensor
        return self._read_into(tensor, header, part.rank * tensor.nbytes)

    def read_rows(self, name: str, first: int, count: int) -> Tensor:
        header = self.headers[name]
        rows = torch.empty(count, *header.shape[1:], dtype=TORCH_DTYPES[header.dtype])
        return self._read_into(rows, header, first * (header.num_bytes // header.shape[0]))

    def _read_into(self, tensor: Tensor, header: TensorHeader, skipped_bytes: int) -> Tensor:
        with (self.folder / header.file).open("rb") as file:
            file.seek(header.offset + skipped_bytes)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise CheckpointError(f"{header.file} was truncated while it was being read")
        return tensor

    def map_bytes(self, name: str, sequential: bool = False) -> np.ndarray:
        """A matrix as read-only uint8 [rows, bytes]. Its pages are read when touched, by default with no read-ahead."""
        header = self.headers[name]
        lead = header.offset % mmap.ALLOCATIONGRANULARITY  # a mapping must start at a page
        with (self.folder / header.file).open("rb") as file:
            mapped = mmap.mmap(
                file.fileno(), lead + header.num_bytes, access=mmap.ACCESS_READ, offset=header.offset - lead
            )
        mapped.madvise(mmap.MADV_NORMAL if sequential else mmap.MADV_RANDOM)
        return np.frombuffer(mapped, np.uint8, header.num_bytes, lead).reshape(*header.shape[:1], -1)


def read_headers_from_index(folder: Path, wanted: Callable[[str], bool]) -> dict[str, TensorHeader]:
    """What the index tells of the headers before any shard is here. It gives no shapes, and only hints at types.

    A weight with no scale beside it can only be unquantised. Every other type is left empty.
    """
    files = _read_weight_map(folder)
    headers = {}
    for name in filter(wanted, files):
        unquantized = name.endswith(".weight") and name.removesuffix("weight") + "scale" not in files
        headers[name] = TensorHeader("BF16" if unquantized else "", (), files[name])
    return headers


def _read_weight_map(folder: Path) -> dict[str, str]:
    files = read_json(folder / SAFETENSORS_INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) and Path(f).name == f for f in files.values()):
        raise CheckpointError(f"{folder / SAFETENSORS_INDEX} needs a weight_map from tensor names to files beside it")
    return files


def _find_weight_files(folder: Path, wanted: Callable[[str], bool]) -> list[Path]:
    if (folder / SAFETENSORS_INDEX).exists():
        files = _read_weight_map(folder)
        return [folder / file for file in sorted({file for name, file in files.items() if wanted(name)})]
    # A dot starts the files of metadata that macOS leaves beside copies.
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".safetensors" and path.name[0] != ".")
    if not paths:
        pickled = any(path.suffix.lower() in (".bin", ".pt", ".pth") for path in folder.iterdir())
        hint = "pickled weights are never loaded" if pickled else "load format 'dummy' needs none"
        raise CheckpointError(f"{folder} has no safetensors files ({hint})")
    return [path for path in paths if path.stem.lower().startswith("model")] or paths


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The tensors, and where their data starts.

    The library checks the file, but does not read it for us: for torch it maps the whole file writable, which Linux
    refuses for a shard larger than memory, and it does not tell offsets.
    """
    if not path.exists():
        raise CheckpointError(f"the shard {path} is missing")
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise CheckpointError(f"{path} is only a Git LFS pointer: run `git lfs pull` in that folder")
            safe_open(path, framework="np")
            file.seek(0)
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries.pop("__metadata__", None)
            return entries, file.tell()
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}): download it again") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None
