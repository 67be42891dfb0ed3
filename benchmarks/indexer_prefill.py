"""Times one indexer layer's prefill on a GPU, on the paged and the gathered path, and rates the choice of `auto`.

A time covers the scores and the top-k. Keys and queries are random, at the released models' widths.
"""

import argparse
import sys
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.batches import build_batch
from benchmarks.results import Results
from benchmarks.timing import time_cuda_graph_us
from rorqual.batch.batch import Batch
from rorqual.config import EngineConfig
from rorqual.device.target import query_target
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.indexer import IndexerParams, indexer_topk, prepare_indexer_queries
from rorqual.parallel.group import Group
from rorqual.runner.indexer_plan import IndexerPlan


class IndexerShape(NamedTuple):
    compress_ratio: int
    num_heads: int
    use_hadamard: bool


MODELS = {
    "V4": IndexerShape(compress_ratio=4, num_heads=64, use_hadamard=True),
    "V4.1": IndexerShape(compress_ratio=1, num_heads=32, use_hadamard=False),
}
NUM_SEQS = (1, 4, 16)
NUM_TOKENS = (512, 2048, 8192)  # The sequences of a step share these tokens equally.
SEQ_LENS = (8 << 10, 32 << 10, 128 << 10, 1 << 20)
CP_SIZES = (1, 4)

BLOCK_SIZE = 256
HEAD_DIM = 128
ROPE_DIM = 64
TOP_K = 512
KEY_DATA_BYTES = 64  # A key is 128 FP4 values, with a scale for each 32 of them.
KEY_SCALE_BYTES = 4
DEVICE = torch.device("cuda")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))


def run(args: argparse.Namespace, results: Results) -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    for model in args.models:
        measure_model(model, results)
    worst = max(row["auto_over_best"] for row in results.rows)
    print(f"{query_target(0).name}: auto takes at most {worst:.3f} times as long as the faster path")


def measure_model(model: str, results: Results) -> None:
    shape = MODELS[model]
    region, pages, page_table = build_random_cache(shape.compress_ratio)
    plan = IndexerPlan.from_config(EngineConfig(), shape.compress_ratio, HEAD_DIM)
    workspace = torch.empty(plan.count_workspace_floats(max(NUM_TOKENS), max(SEQ_LENS)), device=DEVICE)
    indexer = IndexerParams(
        key_region=region, compress_ratio=shape.compress_ratio, top_k=TOP_K, use_hadamard=shape.use_hadamard
    )

    for num_seqs, num_tokens, seq_len, cp_size in product(NUM_SEQS, NUM_TOKENS, SEQ_LENS, CP_SIZES):
        query_len = num_tokens // num_seqs
        times_us = {}
        topk_indices = {}
        for path in ("paged", "gathered"):
            batch = build_batch(
                num_seqs=num_seqs,
                query_len=query_len,
                seq_len=seq_len,
                pages=pages,
                page_table=page_table,
                workspace=workspace,
                use_gathered_indexer=path == "gathered",
                cp_size=cp_size,
            )
            first_rank_batch = batch.cp_shard(Group(0, cp_size))
            times_us[path], topk_indices[path] = time_indexer(indexer, shape.num_heads, first_rank_batch)
        assert torch.equal(topk_indices["paged"], topk_indices["gathered"]), "the two paths select different entries"

        gathers = plan.should_gather_keys(np.full(num_seqs, query_len / cp_size), np.full(num_seqs, seq_len))
        auto_path = "gathered" if gathers else "paged"
        results.add(
            model=model,
            num_seqs=num_seqs,
            num_tokens=num_tokens,
            seq_len=seq_len,
            cp_size=cp_size,
            paged_us=times_us["paged"],
            gathered_us=times_us["gathered"],
            auto=auto_path,
            auto_over_best=times_us[auto_path] / min(times_us.values()),
        )


def build_random_cache(compress_ratio: int) -> tuple[CacheRegion, Tensor, Tensor]:
    """Returns a region of random keys, its [num_pages, page_bytes] uint8 pages, and their shuffled int32 page table."""
    keys_per_page = BLOCK_SIZE // compress_ratio
    region = CacheRegion(
        first_record=0,
        ring_len=0,
        records_per_page=keys_per_page,
        data_offset=0,
        data_bytes=KEY_DATA_BYTES,
        scale_offset=keys_per_page * KEY_DATA_BYTES,
        scale_bytes=KEY_SCALE_BYTES,
        format=RecordFormat.MXFP4,
    )

    # Any byte is a valid pair of FP4 codes. The scales' exponents are 126 or 127, which mean 0.5 and 1.
    num_pages = max(NUM_SEQS) * max(SEQ_LENS) // BLOCK_SIZE
    page_bytes = keys_per_page * (KEY_DATA_BYTES + KEY_SCALE_BYTES)
    pages = torch.randint(256, (num_pages, page_bytes), dtype=torch.uint8, device=DEVICE)
    pages[:, region.scale_offset :] = pages[:, region.scale_offset :] % 2 + 126
    page_table = torch.randperm(num_pages, device=DEVICE).int().view(max(NUM_SEQS), -1)
    return region, pages, page_table


def time_indexer(indexer: IndexerParams, num_heads: int, batch: Batch) -> tuple[float, Tensor]:
    """Returns the time in microseconds, and the [num_tokens, TOP_K] int32 indices of the selected entries."""
    torch.manual_seed(0)
    num_tokens = len(batch.seq_indices)
    queries = torch.randn(num_tokens, num_heads, HEAD_DIM, device=DEVICE).bfloat16()
    head_weights = torch.randn(num_tokens, num_heads, device=DEVICE)
    cos_sin = torch.randn(num_tokens, ROPE_DIM // 2, 2, device=DEVICE)
    queries, head_weights = prepare_indexer_queries(queries, head_weights, cos_sin, indexer)

    def select_entries() -> Tensor:
        return indexer_topk(queries, head_weights, indexer, batch)

    return time_cuda_graph_us([select_entries], num_replays=5), select_entries()
