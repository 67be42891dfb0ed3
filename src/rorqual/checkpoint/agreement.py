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
_TOTAL_SAMPLES = 1 << 16  # The tensors get equal numbers of these, so a small checkpoint is compared in full.
_MIN_SAMPLES = 3  # Every tensor is sampled at least at its start, middle and end.
_NUM_THREADS = 16  # A cold disk or a network file system needs many reads in flight.


def compute_tensor_fingerprints(reader: CheckpointReader) -> dict[str, str]:
    """Describes each tensor by its dtype, its shape and a checksum of evenly spaced samples of its bytes.

    The fingerprints do not depend on how the tensors are divided among files.
    """
    num_samples = max(_TOTAL_SAMPLES // len(reader.headers), _MIN_SAMPLES)

    def fingerprint_file(filename: str, names: list[str]) -> dict[str, str]:
        with (reader.folder / filename).open("rb", buffering=0) as file:
            return {name: _compute_fingerprint(file.fileno(), reader.headers[name], num_samples) for name in names}

    names_by_file = reader.group_by_file()
    fingerprints: dict[str, str] = {}
    with ThreadPoolExecutor(_NUM_THREADS) as thread_pool:
        for file_fingerprints in thread_pool.map(fingerprint_file, names_by_file.keys(), names_by_file.values()):
            fingerprints |= file_fingerprints
    return fingerprints


def _compute_fingerprint(fd: int, header: TensorHeader, num_samples: int) -> str:
    if header.num_bytes <= num_samples * _SAMPLE_BYTES:
        checksum = zlib.crc32(os.pread(fd, header.num_bytes, header.offset))
    else:
        checksum = 0
        for sample_idx in range(num_samples):
            start = (header.num_bytes - _SAMPLE_BYTES) * sample_idx // (num_samples - 1)
            checksum = zlib.crc32(os.pread(fd, _SAMPLE_BYTES, header.offset + start), checksum)
    return f"{header.dtype} {list(header.shape)} with checksum {checksum:08x}"


def require_agreement(mesh: Mesh, values: Mapping[str, Any], kind: str) -> None:
    """Raises CheckpointError on every rank unless all ranks pass equal `values`. Every rank must call it.

    The error names the ranks that differ from the majority, or from rank 0 in a tie. `kind` is its word for what the
    keys of `values` name, such as "tensor".
    """
    local_digest = hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()
    digests = mesh.all_gather_object(local_digest)
    if len(set(digests)) == 1:
        return

    # Only one rank of the majority and the first rank that differs send their values.
    [(majority_digest, _)] = Counter(digests).most_common(1)
    majority_rank = digests.index(majority_digest)
    outlier_rank, *other_outliers = [rank for rank, digest in enumerate(digests) if digest != majority_digest]
    is_compared = mesh.rendezvous.rank in (majority_rank, outlier_rank)
    values_by_rank = mesh.all_gather_object(values if is_compared else None)
    expected = values_by_rank[majority_rank]
    actual = values_by_rank[outlier_rank]

    first_key, *other_keys = [key for key in expected | actual if expected.get(key) != actual.get(key)]
    message = (
        f"rank {outlier_rank} holds a different model from rank {majority_rank}: "
        f"its {kind} {first_key} is {actual.get(first_key, 'absent')}, not {expected.get(first_key, 'absent')}"
    )
    if other_keys:
        message += f" ({len(other_keys)} more differ)"
    if other_outliers:
        message += f". Other ranks that differ: {', '.join(map(str, other_outliers))}"
    raise CheckpointError(f"{message}. Give every rank a copy of the same checkpoint")
