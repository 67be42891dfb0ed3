"""Checks that ranks which read their own copies of a checkpoint hold the same model."""

import hashlib
import os
import zlib
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from rorqual.checkpoint.manifest import TensorHeader
from rorqual.checkpoint.reader import CheckpointReader
from rorqual.errors import CheckpointError
from rorqual.parallel.mesh import Mesh

_SAMPLE_BYTES = 4096
_TOTAL_SAMPLES = 1 << 16  # shared equally by the tensors, so that a small checkpoint is compared whole
_MIN_SAMPLES = 3  # a tensor's start, middle and end
_NUM_THREADS = 16  # a cold disk or a network file system needs many reads in flight


def compute_tensor_fingerprints(shards: CheckpointReader) -> dict[str, str]:
    """Each tensor's type, shape and a checksum of samples. They do not depend on how the checkpoint is sharded."""
    samples = max(_TOTAL_SAMPLES // len(shards.headers), _MIN_SAMPLES)

    def of_file(file: str, names: list[str]) -> dict[str, str]:
        with (shards.folder / file).open("rb", buffering=0) as stream:
            return {name: _compute_fingerprint(stream.fileno(), shards.headers[name], samples) for name in names}

    files = shards.group_by_file()
    with ThreadPoolExecutor(_NUM_THREADS) as threads:
        return {name: value for part in threads.map(of_file, files, files.values()) for name, value in part.items()}


def _compute_fingerprint(descriptor: int, header: TensorHeader, samples: int) -> str:
    if header.num_bytes <= samples * _SAMPLE_BYTES:
        checksum = zlib.crc32(os.pread(descriptor, header.num_bytes, header.offset))
    else:
        checksum = 0
        for sample in range(samples):
            start = (header.num_bytes - _SAMPLE_BYTES) * sample // (samples - 1)
            checksum = zlib.crc32(os.pread(descriptor, _SAMPLE_BYTES, header.offset + start), checksum)
    return f"{header.dtype} {list(header.shape)} with checksum {checksum:08x}"


def require_agreement(mesh: Mesh, values: Mapping[str, Any], kind: str) -> None:
    """Every rank calls this, and every rank raises if their values differ.

    The error names the ranks that differ from the majority, or from rank 0 in a tie.
    """
    digests = mesh.all_gather_object(hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest())
    if len(set(digests)) == 1:
        return
    [(usual_digest, _)] = Counter(digests).most_common(1)
    usual = digests.index(usual_digest)
    odd, *others = (rank for rank, digest in enumerate(digests) if digest != usual_digest)
    held = mesh.all_gather_object(values if mesh.rendezvous.rank in (usual, odd) else None)
    keys = [key for key in held[usual] | held[odd] if held[usual].get(key) != held[odd].get(key)]
    first = keys[0]
    message = f"rank {odd} holds a different model from rank {usual}: its {kind} {first} is "
    message += f"{held[odd].get(first, 'absent')}, not {held[usual].get(first, 'absent')}"
    if len(keys) > 1:
        message += f" ({len(keys) - 1} more differ)"
    if others:
        message += f". Other ranks that differ: {', '.join(map(str, others))}"
    raise CheckpointError(f"{message}. Give every rank a copy of the same checkpoint")
