"""Sparse attention: 64 heads over 128 window keys and 512 picked ones.

Ours reads the packed cache, and its time includes the queries' norm and both rotations. FlashMLA does none of those,
and its prefill gets the same keys already in bfloat16. The rotation is by zero, so that both have one reference.
"""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.kv_records import decode_records, encode_records
from rorqual.ops.kv_records.reference import record_stride
from rorqual.ops.sparse_attention import SparseAttentionParams, sparse_attention
from rorqual.sizes import round_up

from .inputs import PAGE, PICKS, PROMPT, SETS, WINDOW, WORKSPACE_FLOATS, checked_rows, paged, step, worst_row
from .timing import BF16_FLOPS, BYTES_PER_S, Case, Entrant

HEADS, WIDTH, ROTARY, RATIO, LIMIT = 64, 512, 64, 4, 0.01
RECORD = CacheRegion(0, 0, PAGE, 0, 576, 0, 8, RecordFormat.FP8_BF16_ROPE)


class Scene:
    """Each request has `pool` entries, and its tokens' own window rows follow 128 cached ones."""

    def __init__(self, requests: int, size: int, pool: int) -> None:
        tokens, self.pool, self.size = requests * size, pool, size
        records = encode_records(torch.randn(requests * (pool + WINDOW + size), WIDTH).bfloat16(), ROTARY, RECORD)
        self.values = decode_records(records, ROTARY, RECORD, torch.bfloat16).bfloat16()
        self.records = records.view(requests, pool + WINDOW + size, -1)
        self.queries, self.sinks = rms_norm(torch.randn(tokens, HEADS, WIDTH), (WIDTH,)).bfloat16(), torch.randn(HEADS)
        self.picks = torch.rand(tokens, pool).topk(PICKS).indices.sort().values.int()
        token = torch.arange(tokens)[:, None]
        window = pool + 1 + token % size + torch.arange(WINDOW)
        self.indices = (torch.cat((self.picks, window), 1) + token // size * self.records.shape[1]).int()

        entries, pages, table = paged(self.records[:, : pool + WINDOW].contiguous(), RECORD.data_bytes, RECORD.format)
        self.layer = SparseAttentionParams(
            self.sinks, 1e-6, WINDOW, entries._replace(first_record=pool, ring_len=WINDOW), RATIO, entries
        )
        workspace = torch.empty(WORKSPACE_FLOATS) if size > 1 else None
        self.batch = step(requests, size, RATIO * pool + size, pages, table, workspace)
        self.fresh = pad(self.records[:, -size:].flatten(0, 1), (0, record_stride(RECORD) - records.shape[1]))
        self.turn = torch.tensor([1.0, 0.0]).repeat(tokens, ROTARY // 2, 1)

    def ours(self) -> Tensor:
        return sparse_attention(self.queries, self.fresh, self.picks, self.turn, self.layer, self.batch)

    def error(self, out: Tensor) -> float:
        rows = checked_rows(len(self.queries))
        keys = self.values[self.indices[rows]].float()
        logits = self.queries[rows].float() @ keys.mT * WIDTH**-0.5
        weights = torch.cat((logits, self.sinks.expand(len(rows), -1)[..., None]), 2).softmax(2)
        return worst_row(out[rows], weights[..., :-1] @ keys)

    def floor_s(self, key_bytes: int) -> float:
        return max(
            4 * self.indices.numel() * HEADS * WIDTH / BF16_FLOPS, (key_bytes + 2 * self.queries.nbytes) / BYTES_PER_S
        )


def prefill(peers: SimpleNamespace) -> Iterator[Case]:
    for pool in 8 << 10, 32 << 10, 128 << 10:
        scene = Scene(1, PROMPT, pool)
        inputs = scene.queries, scene.values[:, None], scene.indices[:, None], WIDTH**-0.5, WIDTH, scene.sinks
        call = partial(peers.flashmla.sparse_prefill_fwd, *inputs, None, None)
        peer = Entrant([call], lambda out, scene=scene: scene.error(out[0]), LIMIT)
        ours = Entrant([scene.ours], scene.error, LIMIT)
        yield Case(
            "attention prefill", f"pool {pool >> 10}K", scene.floor_s(scene.records.nbytes), [{"FlashMLA": peer}], ours
        )


def _flashmla_decode(peers: SimpleNamespace, scene: Scene) -> partial:
    def cache(records: Tensor) -> Tensor:
        by_page = records.reshape(-1, PAGE, records.shape[2])
        pages = torch.cat((by_page[..., :576].flatten(1), by_page[..., 576:].flatten(1)), 1)
        return pad(pages, (0, round_up(pages.shape[1], 576) - pages.shape[1]))[:, : pages.shape[1]].view(
            -1, PAGE, 1, 584
        )

    request = torch.arange(len(scene.picks), dtype=torch.int32)[:, None, None]
    window = cache(scene.records[:, -WINDOW:]), request * WINDOW + torch.arange(WINDOW, dtype=torch.int32), None
    entries = cache(scene.records[:, : scene.pool]), request * scene.pool + scene.picks[:, None], None
    call = partial(peers.flashmla.sparse_decode_fwd, scene.queries[:, None], *window, scene.sinks)
    plan = call(None, None, *entries, WIDTH, WIDTH**-0.5)[2:]
    return partial(call, *plan, *entries, WIDTH, WIDTH**-0.5)


def decode(peers: SimpleNamespace) -> Iterator[Case]:
    for requests in 1, 32, 128:
        first, *_ = scenes = [Scene(requests, 1, 2048) for _ in range(SETS)]
        calls = [_flashmla_decode(peers, scene) for scene in scenes]
        peer = Entrant(calls, lambda out, first=first: first.error(out[0][:, 0]), LIMIT)
        ours = Entrant([scene.ours for scene in scenes], first.error, LIMIT)
        yield Case(
            "attention decode",
            f"batch {requests}",
            first.floor_s(first.indices.numel() * 584),
            [{"FlashMLA": peer}],
            ours,
        )
