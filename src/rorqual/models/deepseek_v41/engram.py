"""Engram: n-gram tables, far larger than any GPU, whose rows are added to the residual streams."""

import time
from concurrent.futures import ThreadPoolExecutor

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

_NUM_THREADS = 32  # each waits for one page at a time, and an SSD wants many reads in flight
_MIN_THREADED_ROWS = 16384
_MIN_SLICE_ROWS = 64
_MAX_SLICE_ROWS = 4096
_QUICK_SLICE_S = 0.1


class EngramTables:
    """The host's half. The tables stay in their files; the operating system keeps what it has room for."""

    def __init__(self, config: DeepseekV41Config, weights: WeightLoader) -> None:
        if weights.reader is None:
            token_map = np.arange(config.vocab_size) % config.engram_compressed_vocab_size
        else:
            token_map = read_token_map(weights.reader.folder / "tokenizer.json", config)
        self.hasher = NgramHasher(config, token_map)
        self.history_len, self.bytes_per_token = config.engram_max_ngram_size - 1, 0
        self.sections: dict[str, tuple[slice, torch.dtype]] = {}  # of a token's bytes, by tensor
        self._sources: list[tuple[int, np.ndarray, slice]] = []
        for rank, layer in enumerate(config.engram_layers):
            for name in (f"layers.{layer}.engram.embed.{part}" for part in ("weight", "scale")):
                if name in weights.manifest:
                    table, dtype = weights.map_table(name)
                    if weights.reader is not None:
                        self.hasher.check_table(rank, name, len(table))
                    section = slice(
                        self.bytes_per_token, self.bytes_per_token + config.engram_num_hashes * table.shape[1]
                    )
                    self.sections[name], self.bytes_per_token = (section, dtype), section.stop
                    self._sources.append((rank, table, section))
        self._thread_pool = ThreadPoolExecutor(_NUM_THREADS, "rorqual-engram")
        self._is_cold = False

    def __call__(self, grams: np.ndarray, out: np.ndarray) -> None:
        """Threads cost more than a few rows in memory, so a decode uses them only after one that read the disk."""
        rows, faults = self.hasher(grams), count_major_page_faults()
        if not self._is_cold and rows.size < _MIN_THREADED_ROWS:
            for rank, table, section in self._sources:
                _gather_in_slices(table, rows[:, rank], out[:, section])
        else:
            token_step, column_step = -(-len(rows) // _NUM_THREADS), -(-rows.shape[2] * len(rows) // _NUM_THREADS)
            jobs = []
            for rank, table, section in self._sources:
                for first in range(0, len(rows), token_step):
                    for column in range(0, rows.shape[2], column_step):
                        tokens, width = slice(first, first + token_step), table.shape[1]
                        target = out[tokens, section][:, column * width : (column + column_step) * width]
                        part = rows[tokens, rank, column : column + column_step]
                        jobs.append(self._thread_pool.submit(_gather_in_slices, table, part, target))
            for job in jobs:
                job.result()
        self._is_cold = count_major_page_faults() > faults

    def close(self) -> None:
        self._thread_pool.shutdown(cancel_futures=True)


def _gather_in_slices(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """rows [T, columns] -> out [T, columns * width]. Each slice counts as progress.

    Slices grow while they are quick, so a table in memory takes few calls, and one on a slow disk reports often.
    """
    first, slice_rows = 0, _MIN_SLICE_ROWS
    while first < len(rows):
        started = time.monotonic()
        tokens = slice(first, first + max(slice_rows // rows.shape[1], 1))
        _gather(table, rows[tokens], out[tokens])
        record_progress()
        first = tokens.stop
        is_quick = time.monotonic() - started < _QUICK_SLICE_S
        slice_rows = min(8 * slice_rows, _MAX_SLICE_ROWS) if is_quick else _MIN_SLICE_ROWS


def _gather(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    out[:] = table.take(rows % len(table), 0).reshape(out.shape)  # only a random table is shorter than its hash


class Engram:
    """The device's half, for one layer."""

    def __init__(self, config: DeepseekV41Config, weights: WeightLoader, tables: EngramTables, layer: int) -> None:
        prefix, self.eps = f"layers.{layer}.engram", config.rms_norm_eps
        self.values, self.scales = (
            tables.sections[f"{prefix}.embed.weight"],
            tables.sections.get(f"{prefix}.embed.scale"),
        )
        self.wkv = weights.load_linear(f"{prefix}.wkv")
        self.qk_weight = weights.load_tensor(f"{prefix}.q_weight") * weights.load_tensor(f"{prefix}.k_weight")

    def __call__(self, streams: Tensor, fetched: Tensor) -> Tensor:
        rows = fetched[:, self.values[0]].contiguous().view(self.values[1])
        if self.scales is not None:
            rows = dequantize_fp8(rows, fetched[:, self.scales[0]])
        memory = linear(rows.to(streams.dtype), self.wkv).view(len(streams), -1, streams.shape[2])
        return engram_gate(streams, memory, self.qk_weight, self.eps)
