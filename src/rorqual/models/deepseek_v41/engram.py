"""Engram, which looks up each token's n-grams in hashed embedding tables and adds the result to the residual.

The tables are far larger than a GPU's memory. The host gathers a step's rows from them, and the device does the rest.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.checkpoint.weights import WeightLoader
from rorqual.heartbeat import count_major_page_faults, record_progress
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.deepseek_v41.hashing import NgramHasher, read_token_map
from rorqual.ops.common.formats import dequantize_fp8
from rorqual.ops.engram import engram_gate
from rorqual.ops.linear import linear
from rorqual.sizes import cdiv

_NUM_THREADS = 32  # Each thread waits for one page fault at a time, and an SSD needs many reads in flight.
_MIN_THREADED_ROWS = 16384  # For fewer rows that are already in memory, threads cost more than they save.

# A gather reports progress to the watchdog after each slice of rows. Slices grow while they are quick.
_MIN_SLICE_ROWS = 64
_MAX_SLICE_ROWS = 4096
_SLICE_GROWTH = 8
_QUICK_SLICE_S = 0.1


class MappedTable(NamedTuple):
    """The values or the scales of one Engram layer's table, memory-mapped from the checkpoint."""

    data: np.ndarray  # [num_rows, row_bytes] uint8
    dtype: torch.dtype
    engram_idx: int  # The layer's index in `engram_layers`.
    byte_range: slice  # Where a token's rows of this table go among all the bytes that are gathered for it.


class EngramTables:
    """The host's part of Engram, for all layers. It implements `HostEmbedding`.

    The tables stay in their files, and the operating system keeps as much of them in memory as it has room for.
    """

    def __init__(self, config: DeepseekV41Config, weights: WeightLoader) -> None:
        if weights.reader is None:  # Random weights come without a tokenizer.
            token_map = np.arange(config.vocab_size) % config.engram_compressed_vocab_size
        else:
            token_map = read_token_map(weights.reader.folder / "tokenizer.json", config)
        self.hasher = NgramHasher(config, token_map)
        self.history_len = config.engram_max_ngram_size - 1

        self.tables: dict[str, MappedTable] = {}  # The keys are tensor names.
        self.bytes_per_token = 0
        for engram_idx, layer_idx in enumerate(config.engram_layers):
            for suffix in ("weight", "scale"):
                name = f"layers.{layer_idx}.engram.embed.{suffix}"
                if name not in weights.manifest:  # An unquantized table has no scales.
                    continue
                data, dtype = weights.map_table(name)
                if weights.reader is not None:
                    self.hasher.check_table(engram_idx, name, len(data))
                start = self.bytes_per_token
                self.bytes_per_token += config.engram_num_hashes * data.shape[1]
                self.tables[name] = MappedTable(
                    data=data, dtype=dtype, engram_idx=engram_idx, byte_range=slice(start, self.bytes_per_token)
                )

        self._thread_pool = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="rorqual-engram")
        self._is_cold = False  # Whether the last gather had to read the disk.

    def __call__(self, ngrams: np.ndarray, out: np.ndarray) -> None:
        """Gathers every token's rows into `out`. A small batch uses threads only if the last gather read the disk."""
        row_indices = self.hasher(ngrams)  # [num_tokens, num_engram_layers, num_hashes]
        page_faults_before = count_major_page_faults()
        if self._is_cold or row_indices.size >= _MIN_THREADED_ROWS:
            self._gather_on_threads(row_indices, out)
        else:
            for table in self.tables.values():
                _gather_in_slices(table.data, row_indices[:, table.engram_idx], out[:, table.byte_range])
        self._is_cold = count_major_page_faults() > page_faults_before

    def _gather_on_threads(self, row_indices: np.ndarray, out: np.ndarray) -> None:
        """Divides each table's gather among the threads by token and, if there are few tokens, also by hash."""
        num_tokens, _, num_hashes = row_indices.shape
        tokens_per_job = cdiv(num_tokens, _NUM_THREADS)
        hashes_per_job = cdiv(num_tokens * num_hashes, _NUM_THREADS)

        jobs = []
        for table in self.tables.values():
            row_bytes = table.data.shape[1]
            table_indices = row_indices[:, table.engram_idx]
            table_out = out[:, table.byte_range]
            for first_token in range(0, num_tokens, tokens_per_job):
                tokens = slice(first_token, first_token + tokens_per_job)
                for first_hash in range(0, num_hashes, hashes_per_job):
                    end_hash = first_hash + hashes_per_job
                    job_indices = table_indices[tokens, first_hash:end_hash]
                    job_out = table_out[tokens, first_hash * row_bytes : end_hash * row_bytes]
                    jobs.append(self._thread_pool.submit(_gather_in_slices, table.data, job_indices, job_out))
        for job in jobs:
            job.result()

    def close(self) -> None:
        self._thread_pool.shutdown(cancel_futures=True)


def _gather_in_slices(table: np.ndarray, row_indices: np.ndarray, out: np.ndarray) -> None:
    """Runs `_gather` on a few tokens at a time, and reports progress to the watchdog after each slice.

    Slices grow while they are quick, so a table in memory takes few calls, and a table on a slow disk reports often.
    """
    num_tokens, num_hashes = row_indices.shape
    start = 0
    slice_rows = _MIN_SLICE_ROWS
    while start < num_tokens:
        start_s = time.monotonic()
        end = start + max(slice_rows // num_hashes, 1)
        _gather(table, row_indices[start:end], out[start:end])
        record_progress()
        start = end

        is_quick = time.monotonic() - start_s < _QUICK_SLICE_S
        slice_rows = min(_SLICE_GROWTH * slice_rows, _MAX_SLICE_ROWS) if is_quick else _MIN_SLICE_ROWS


def _gather(table: np.ndarray, row_indices: np.ndarray, out: np.ndarray) -> None:
    """Copies the table's rows at [num_tokens, num_hashes] indices into `out`, [num_tokens, num_hashes * row_bytes]."""
    # Only a random table is shorter than the hash's range, so real indices never wrap around.
    out[:] = table.take(row_indices % len(table), axis=0).reshape(out.shape)


class Engram:
    """The device's part of Engram, for one layer."""

    def __init__(
        self, config: DeepseekV41Config, weights: WeightLoader, engram_tables: EngramTables, layer_idx: int
    ) -> None:
        prefix = f"layers.{layer_idx}.engram"
        self.eps = config.rms_norm_eps
        self.value_table = engram_tables.tables[f"{prefix}.embed.weight"]
        self.scale_table = engram_tables.tables.get(f"{prefix}.embed.scale")
        self.wkv = weights.load_linear(f"{prefix}.wkv")
        # The two weights, each [hc_mult, hidden_size] float32, are only ever used as their elementwise product.
        self.qk_weight = weights.load_tensor(f"{prefix}.q_weight") * weights.load_tensor(f"{prefix}.k_weight")

    def __call__(self, residual: Tensor, engram_rows: Tensor) -> Tensor:
        """Returns the [num_tokens, hc_mult, hidden_size] residual with the gated embeddings added.

        `engram_rows` is [num_tokens, bytes_per_token] uint8, as `EngramTables` gathered it for all layers.
        """
        num_tokens, _, hidden_size = residual.shape
        embeddings = engram_rows[:, self.value_table.byte_range].contiguous().view(self.value_table.dtype)
        if self.scale_table is not None:
            embeddings = dequantize_fp8(embeddings, engram_rows[:, self.scale_table.byte_range])

        # The projection gives a key for each copy of the residual, and then one value for all of them.
        keys_and_value = linear(embeddings.to(residual.dtype), self.wkv).view(num_tokens, -1, hidden_size)
        return engram_gate(residual, keys_and_value, self.qk_weight, self.eps)
