"""One indexer layer's prefill on a GPU, scores and top-k: paged, gathered, and whichever `auto` takes.

Keys and queries are random, at the real widths. Each time is the median of replays of a CUDA graph.
"""

import argparse
import json
import statistics
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import torch

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.batch.host_metadata import HostMetadata
from rorqual.bench.saving import ResultFile
from rorqual.config import EngineConfig
from rorqual.device.transfer import upload_packed
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.indexer import IndexerParams, indexer_topk, prepare_indexer_queries
from rorqual.parallel.group import Group
from rorqual.parallel.rank import assign_cp_ranks
from rorqual.runner.graphs import graph_capture
from rorqual.runner.indexer_plan import IndexerPlan
from rorqual.runner.inputs import ForwardInputs, prepare_forward_inputs
from rorqual.scheduler.output import ScheduledChunk

MODELS = {"V4": (4, 64), "V4.1": (1, 32)}  # tokens to a key, and heads
REQUESTS, ROWS, CONTEXTS, RANKS = (1, 4, 16), (512, 2048, 8192), (8 << 10, 32 << 10, 128 << 10, 1 << 20), (1, 4)
BLOCK, WIDTH, PICKS = 256, 128, 512
DEVICE = torch.device("cuda")


def random_cache(ratio: int) -> tuple[CacheRegion, torch.Tensor, torch.Tensor]:
    """Every FP4 code is valid, and scales are near 1."""
    keys, count = BLOCK // ratio, max(REQUESTS) * max(CONTEXTS) // BLOCK
    pages = torch.randint(256, (count, keys * 68), dtype=torch.uint8, device=DEVICE)
    pages[:, keys * 64 :] = pages[:, keys * 64 :] % 2 + 126
    table = torch.randperm(count, device=DEVICE).int().view(max(REQUESTS), -1)
    return CacheRegion(0, 0, keys, 0, 64, keys * 64, 4, RecordFormat.MXFP4), pages, table


def first_rank(cache: list[torch.Tensor], requests: int, rows: int, context: int, ranks: int, gathers: bool) -> Batch:
    """The requests share `rows`, which end at `context`."""
    size = rows // requests
    sizes, ends = np.full(requests, size), np.full(requests, context)
    spans = HostMetadata(
        np.arange(requests),
        ends,
        sizes,
        0 * ends,
        0,
        assign_cp_ranks(sizes, ranks, "interleave") if ranks > 1 else None,
    )
    feed = ForwardInputs(
        *upload_packed(
            prepare_forward_inputs([ScheduledChunk(row, context, [0] * size) for row in range(requests)], -1, 1), DEVICE
        )
    )
    outline = BatchDescriptor(context, size, False, spans, gathers)
    return Batch(feed.token_ids, context - 1 - feed.tokens_after, *feed[3:], None, outline, *cache).cp_shard(
        Group(0, ranks)
    )


def measure(indexer: IndexerParams, heads: int, batch: Batch) -> tuple[float, torch.Tensor]:
    """Microseconds, and the picks."""
    torch.manual_seed(0)
    count, picks = len(batch.seq_indices), []
    queries, weights = (
        torch.randn(count, heads, WIDTH, device=DEVICE).bfloat16(),
        torch.randn(count, heads, device=DEVICE),
    )
    prepared = prepare_indexer_queries(queries, weights, torch.randn(count, 32, 2, device=DEVICE), indexer)
    with graph_capture() as capture:
        replay = capture(lambda: picks.append(indexer_topk(*prepared, indexer, batch)))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(7)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events[1:])) * 1e3, picks[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-json", type=Path)
    path = parser.parse_args().output_json
    output = ResultFile(path) if path else None
    results = []
    print("model requests rows context ranks | paged us, gathered us, auto takes, auto over the better")
    for model, (ratio, heads) in MODELS.items():
        (region, *cache), indexing = random_cache(ratio), IndexerPlan.from_config(EngineConfig(), ratio, WIDTH)
        cache.append(torch.empty(indexing.count_workspace_floats(max(ROWS), max(CONTEXTS)), device=DEVICE))
        indexer = IndexerParams(region, ratio, PICKS, use_hadamard=model == "V4")
        for shape in product(REQUESTS, ROWS, CONTEXTS, RANKS):
            requests, rows, context, ranks = shape
            (paged, picks), (gathered, others) = (
                measure(indexer, heads, first_rank(cache, *shape, gathers)) for gathers in (False, True)
            )
            assert torch.equal(picks, others), shape
            gathers = indexing.should_gather_keys(
                np.full(requests, rows / requests / ranks), np.full(requests, context)
            )
            loss = (gathered if gathers else paged) / min(paged, gathered)
            results.append({"model": model, "shape": shape, "paged": paged, "gathered": gathered, "auto": loss})
            print(model, *shape, f"| {paged:.0f} {gathered:.0f} {'gathered' if gathers else 'paged'} {loss:.3f}")
            if output:
                output.write(json.dumps(results).encode())
    print(f"{torch.cuda.get_device_name()}: auto takes at most {max(row['auto'] for row in results):.3f} of the better")


if __name__ == "__main__":
    main()
