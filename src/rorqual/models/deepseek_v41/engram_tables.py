"""The host's part of Engram, which gathers each token's rows from tables that are far larger than a GPU's memory."""

import ctypes
import mmap
import resource
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from rorqual.checkpoint.weights import WeightLoader
from rorqual.heartbeat import record_progress
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.deepseek_v41.hashing import NgramHasher, read_token_map
from rorqual.sizes import cdiv, round_up

_NUM_THREADS = 32  # Each thread waits for one page fault at a time, and an SSD needs many reads in flight.
_MIN_THREADED_ROWS = 16384  # For fewer rows, threads cost more than they save.
# Asking for a page that is in memory takes about a thirtieth of the time that it saves for one that is not. Tables are
# therefore *cold* if the disk was read for at least one row in this many.
_MAX_ROWS_PER_COLD_READ = 32
_BLOCKS_PER_PAGE = mmap.PAGESIZE // 512  # The operating system counts reads in blocks.
_ALIGNMENT_BYTES = 16  # Each table's part of a token's bytes starts at a multiple of this, for the kernel's loads.

# A gather reports progress to the watchdog after each slice of rows. Slices grow while they are quick.
_MIN_SLICE_ROWS = 64
_MAX_SLICE_ROWS = 4096
_SLICE_GROWTH = 8
_QUICK_SLICE_S = 0.1

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class MappedTable(NamedTuple):
    """The values or the scales of one Engram layer's table, memory-mapped from the checkpoint."""

    data: np.ndarray  # [num_rows, row_bytes] uint8
    dtype: torch.dtype
    byte_range: slice  # Where a token's rows of this table go among all the bytes that are gathered for it.


class EngramTables:
    """The tables of all Engram layers. It implements `HostEmbedding`.

    The tables stay in their files, and the operating system keeps as much of them in memory as it has room for.
    """

    def __init__(self, config: DeepseekV41Config, weights: WeightLoader) -> None:
        if weights.reader is None:  # Random weights come without a tokenizer.
            token_map = np.arange(config.vocab_size) % config.engram_compressed_vocab_size
        else:
            token_map = read_token_map(weights.reader.folder / "tokenizer.json", config)
        self.hasher = NgramHasher(config, token_map)
        self.history_len = config.engram_max_ngram_size - 1
        self.num_layers = len(config.engram_layers)

        # Each layer has a table of values and then, unless those are unquantized, a table of scales.
        self.tables_by_layer: list[list[MappedTable]] = [[] for _ in config.engram_layers]
        self.bytes_per_token = 0
        for engram_idx, layer_idx in enumerate(config.engram_layers):
            for suffix in ("weight", "scale"):
                name = f"layers.{layer_idx}.engram.embed.{suffix}"
                if name not in weights.manifest:
                    continue
                data, dtype = weights.map_table(name)
                if weights.reader is not None:
                    self.hasher.check_table(engram_idx, name, len(data))
                start = self.bytes_per_token
                end = start + config.engram_num_hashes * data.shape[1]
                self.tables_by_layer[engram_idx].append(MappedTable(data, dtype, byte_range=slice(start, end)))
                self.bytes_per_token = round_up(end, _ALIGNMENT_BYTES)

        self._thread_pool = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="rorqual-engram")
        self._thread_pool_lock = threading.Lock()
        self._num_disk_reads = _count_disk_reads()
        self.is_cold = False  # Whether the last gather found the tables cold.

    def iter_gather(self, ngrams: np.ndarray, out: np.ndarray) -> Iterator[int]:
        row_indices = self.hasher(ngrams)  # [num_tokens, num_engram_layers, num_hashes]
        for engram_idx, tables in enumerate(self.tables_by_layer):
            # Only a random table is shorter than the hash's range, so real indices never wrap around.
            layer_indices = row_indices[:, engram_idx] % len(tables[0].data)
            # A large batch of decodes must not queue behind a prompt, whose gather can take seconds.
            if row_indices.size >= _MIN_THREADED_ROWS and self._thread_pool_lock.acquire(blocking=False):
                try:
                    self._gather_on_threads(tables, layer_indices, out)
                finally:
                    self._thread_pool_lock.release()
            else:
                _gather_in_slices(tables, layer_indices, out, self.is_cold)
            yield engram_idx

        num_disk_reads = _count_disk_reads()
        self.is_cold = (num_disk_reads - self._num_disk_reads) * _MAX_ROWS_PER_COLD_READ >= row_indices.size
        self._num_disk_reads = num_disk_reads

    def close(self) -> None:
        self._thread_pool.shutdown(cancel_futures=True)

    def _gather_on_threads(self, tables: list[MappedTable], row_indices: np.ndarray, out: np.ndarray) -> None:
        """Divides one layer's gather among the threads by token."""
        num_tokens = len(row_indices)
        tokens_per_job = cdiv(num_tokens, _NUM_THREADS)
        jobs = []
        for first_token in range(0, num_tokens, tokens_per_job):
            tokens = slice(first_token, first_token + tokens_per_job)
            jobs.append(self._thread_pool.submit(_gather_in_slices, tables, row_indices[tokens], out[tokens], False))
        for job in jobs:
            job.result()


def _count_disk_reads() -> int:
    """Returns about the number of pages that this process has read. Those that it asked for cause no major fault."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock // _BLOCKS_PER_PAGE


def _gather_in_slices(tables: list[MappedTable], row_indices: np.ndarray, out: np.ndarray, is_cold: bool) -> None:
    """Gathers one layer's rows a few tokens at a time, and reports progress to the watchdog after each slice.

    Slices grow while they are quick, so a table in memory takes few calls, and a table on a slow disk reports often.
    """
    num_tokens, num_hashes = row_indices.shape
    start = 0
    slice_rows = _MIN_SLICE_ROWS
    while start < num_tokens:
        start_s = time.monotonic()
        end = start + max(slice_rows // num_hashes, 1)
        slice_indices = row_indices[start:end]
        if is_cold:
            for table in tables:
                _request_pages(table.data, slice_indices)
        for table in tables:
            _gather(table.data, slice_indices, out[start:end, table.byte_range])
        record_progress()
        start = end

        is_quick = time.monotonic() - start_s < _QUICK_SLICE_S
        slice_rows = min(_SLICE_GROWTH * slice_rows, _MAX_SLICE_ROWS) if is_quick else _MIN_SLICE_ROWS


def _request_pages(table: np.ndarray, row_indices: np.ndarray) -> None:
    """Starts reading the rows from the disk all at once. Page faults would read them one after another."""
    row_bytes = table.shape[1]
    row_starts = table.ctypes.data + row_indices.ravel() * row_bytes
    page_starts = row_starts - row_starts % mmap.PAGESIZE
    lengths = row_starts + row_bytes - page_starts
    for address, length in zip(page_starts.tolist(), lengths.tolist(), strict=True):
        _madvise(address, length, mmap.MADV_WILLNEED)  # This is only a hint, so it may fail.


def _gather(table: np.ndarray, row_indices: np.ndarray, out: np.ndarray) -> None:
    """Copies the table's rows at [num_tokens, num_hashes] indices into `out`, [num_tokens, num_hashes * row_bytes]."""
    out[:] = table.take(row_indices, axis=0).reshape(out.shape)
