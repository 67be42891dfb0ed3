"""Reads headers and tensors from a folder of safetensors files."""

import json
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rorqual.checkpoint.manifest import TORCH_DTYPES, TensorHeader, TensorSpec, get_scale_name
from rorqual.checkpoint.source import SAFETENSORS_INDEX, read_json
from rorqual.errors import CheckpointError

_GIT_LFS_POINTER_START = b"version https://git-lfs"

# Takes a tensor's name, and returns false if the checkpoint is to be read as though it lacked that tensor.
TensorFilter = Callable[[str], bool]


class CheckpointReader:
    """Reads tensors from a checkpoint's files into CPU memory, in their stored dtypes.

    The constructor reads every file's header, so that a damaged file is found before anything is loaded.
    """

    def __init__(self, folder: Path, is_wanted: TensorFilter) -> None:
        self.folder = folder
        self.headers: dict[str, TensorHeader] = {}
        for path in _find_weight_files(folder, is_wanted):
            entries, data_offset = _read_header(path)
            for name in filter(is_wanted, entries):
                if name in self.headers:
                    raise CheckpointError(f"{name} is in both {self.headers[name].file} and {path.name}")
                entry = entries[name]
                start, end = entry["data_offsets"]
                self.headers[name] = TensorHeader(
                    dtype=entry["dtype"],
                    shape=tuple(entry["shape"]),
                    file=path.name,
                    offset=data_offset + start,
                    num_bytes=end - start,
                )

    def group_by_file(self) -> dict[str, list[str]]:
        """Maps each file's name to the names of its tensors, in their stored order."""
        names_by_file: dict[str, list[str]] = {}
        for name in sorted(self.headers, key=lambda name: (self.headers[name].file, self.headers[name].offset)):
            names_by_file.setdefault(self.headers[name].file, []).append(name)
        return names_by_file

    def read(self, name: str, spec: TensorSpec) -> Tensor:
        """Reads the shard of a tensor that `spec` gives this rank, with the shape `spec.local_shape`."""
        header = self.headers[name]
        shard = spec.shard
        tensor = torch.empty(spec.local_shape, dtype=TORCH_DTYPES[header.dtype])
        if spec.shard_dim == 0 or shard.num_ranks == 1:
            return self._read_into(tensor, header, start_byte=shard.rank * tensor.nbytes)

        # A range of columns is not contiguous in the file, so it is copied out of a memory map.
        column_ranges = np.split(self.map_bytes(name, sequential=True), shard.num_ranks, axis=1)
        tensor.view(torch.uint8).numpy()[:] = column_ranges[shard.rank]
        return tensor

    def read_rows(self, name: str, first_row: int, num_rows: int) -> Tensor:
        header = self.headers[name]
        rows = torch.empty(num_rows, *header.shape[1:], dtype=TORCH_DTYPES[header.dtype])
        row_bytes = header.num_bytes // header.shape[0]
        return self._read_into(rows, header, start_byte=first_row * row_bytes)

    def _read_into(self, out: Tensor, header: TensorHeader, start_byte: int) -> Tensor:
        """Fills `out` with a stored tensor's bytes from `start_byte` on, and returns it."""
        buffer = out.view(-1).view(torch.uint8).numpy().data
        with (self.folder / header.file).open("rb") as file:
            file.seek(header.offset + start_byte)
            if file.readinto(buffer) != out.nbytes:
                raise CheckpointError(f"{header.file} was truncated while it was being read")
        return out

    def map_bytes(self, name: str, sequential: bool = False) -> np.ndarray:
        """Memory-maps a tensor as a read-only [num_rows, row_bytes] uint8 array.

        The operating system reads the file as the array is accessed, and reads ahead only if `sequential` is set.
        """
        header = self.headers[name]
        leading_bytes = header.offset % mmap.ALLOCATIONGRANULARITY  # A mapping must start at an aligned offset.
        with (self.folder / header.file).open("rb") as file:
            mapping = mmap.mmap(
                file.fileno(),
                length=leading_bytes + header.num_bytes,
                access=mmap.ACCESS_READ,
                offset=header.offset - leading_bytes,
            )
        mapping.madvise(mmap.MADV_NORMAL if sequential else mmap.MADV_RANDOM)
        raw_bytes = np.frombuffer(mapping, np.uint8, count=header.num_bytes, offset=leading_bytes)
        return raw_bytes.reshape(*header.shape[:1], -1)


def read_headers_from_index(folder: Path, is_wanted: TensorFilter) -> dict[str, TensorHeader]:
    """Builds partial headers from the safetensors index, for checks that run before the weights are downloaded.

    The index has no shapes or dtypes, so both are left empty. The exception is a weight that has no scales, which must
    be unquantized and is given as BF16.
    """
    weight_map = _read_weight_map(folder)
    headers = {}
    for name in filter(is_wanted, weight_map):
        is_unquantized = name.endswith(".weight") and get_scale_name(name) not in weight_map
        headers[name] = TensorHeader(dtype="BF16" if is_unquantized else "", shape=(), file=weight_map[name])
    return headers


def _read_weight_map(folder: Path) -> dict[str, str]:
    """Returns the index's map from each tensor's name to the name of its file."""
    index_path = folder / SAFETENSORS_INDEX
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_is_bare_filename, weight_map.values())):
        raise CheckpointError(f"{index_path} needs a weight_map from tensor names to files beside it")
    return weight_map


def _is_bare_filename(value: object) -> bool:
    return isinstance(value, str) and Path(value).name == value


def _find_weight_files(folder: Path, is_wanted: TensorFilter) -> list[Path]:
    """Returns the files in which the index puts a wanted tensor or, without an index, the safetensors files.

    If some of the latter have names that start with "model", it returns only those.
    """
    if (folder / SAFETENSORS_INDEX).exists():
        filenames = {filename for name, filename in _read_weight_map(folder).items() if is_wanted(name)}
        return [folder / filename for filename in sorted(filenames)]

    # macOS leaves a hidden metadata file, with the same suffix, beside each file that it copies.
    visible_paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    paths = sorted(path for path in visible_paths if path.suffix.lower() == ".safetensors")
    if not paths:
        has_pickles = any(path.suffix.lower() in (".bin", ".pt", ".pth") for path in folder.iterdir())
        hint = "pickled weights are never loaded" if has_pickles else "load format 'dummy' needs none"
        raise CheckpointError(f"{folder} has no safetensors files ({hint})")
    model_paths = [path for path in paths if path.stem.lower().startswith("model")]
    return model_paths or paths


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Returns a safetensors file's header entries by tensor name, and the offset at which the tensors' data starts.

    The safetensors library only validates the file. It does not report offsets, and for torch it maps the whole file
    as writable, which Linux refuses for a file that is larger than memory.
    """
    if not path.exists():
        raise CheckpointError(f"the shard {path} is missing")
    try:
        with path.open("rb") as file:
            if file.read(len(_GIT_LFS_POINTER_START)) == _GIT_LFS_POINTER_START:
                raise CheckpointError(f"{path} is only a Git LFS pointer: run `git lfs pull` in that folder")
            safe_open(path, framework="np")

            file.seek(0)
            header_bytes = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(header_bytes))
            entries.pop("__metadata__", None)
            return entries, file.tell()
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}): download it again") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None
