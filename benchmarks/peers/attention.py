"""Cases for sparse attention, with 64 heads over a sliding window of 128 keys and 512 selected entries.

rorqual reads the packed cache, and its time includes the queries' norm and RoPE on both the queries and the output.
FlashMLA does none of that, and its prefill gets the keys already in bfloat16. Every RoPE angle is zero, so that the
two have the same expected output.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from benchmarks.batches import build_batch
from benchmarks.peers.cases import Case, Implementation, Work
from benchmarks.peers.inputs import (
    NUM_INPUT_SETS,
    PREFILL_TOKENS,
    RECORDS_PER_PAGE,
    TOP_K,
    WORKSPACE_FLOATS,
    build_pages,
    compute_max_row_error,
    pack_pages,
    select_checked_rows,
)
from benchmarks.peers.libraries import Peers
from rorqual.kv_cache.region import CacheRegion, RecordFormat
from rorqual.ops.kv_records.reference import decode_records, encode_records, record_stride
from rorqual.ops.sparse_attention import SparseAttentionParams, sparse_attention
from rorqual.sizes import cdiv, round_up

NUM_HEADS = 64
HEAD_DIM = 512
ROPE_DIM = 64
SLIDING_WINDOW = 128
COMPRESS_RATIO = 4
SOFTMAX_SCALE = HEAD_DIM**-0.5
MAX_ERROR = 0.01

# A record is 448 FP8 values and 64 bfloat16 values, followed by its scales.
DATA_BYTES = 576
SCALE_BYTES = 8
RECORD_BYTES = DATA_BYTES + SCALE_BYTES
RECORD_REGION = CacheRegion(
    first_record=0,
    ring_len=0,
    records_per_page=RECORDS_PER_PAGE,
    data_offset=0,
    data_bytes=DATA_BYTES,
    scale_offset=0,
    scale_bytes=SCALE_BYTES,
    format=RecordFormat.FP8_BF16_ROPE,
)


class AttentionInputs:
    """Random inputs of one attention layer.

    A sequence's keys are its compressed entries, then its cached window, then the keys of the step's own tokens.
    """

    def __init__(self, num_seqs: int, query_len: int, num_entries: int) -> None:
        self.num_entries = num_entries
        num_tokens = num_seqs * query_len
        keys_per_seq = num_entries + SLIDING_WINDOW + query_len

        records = encode_records(torch.randn(num_seqs * keys_per_seq, HEAD_DIM).bfloat16(), ROPE_DIM, RECORD_REGION)
        self.records = records.view(num_seqs, keys_per_seq, RECORD_BYTES)  # uint8
        # [num_seqs * keys_per_seq, HEAD_DIM] bfloat16
        self.keys = decode_records(records, ROPE_DIM, RECORD_REGION, torch.bfloat16).bfloat16()
        self.queries = rms_norm(torch.randn(num_tokens, NUM_HEADS, HEAD_DIM), (HEAD_DIM,)).bfloat16()
        self.sinks = torch.randn(NUM_HEADS)
        # [num_tokens, TOP_K] int32
        self.topk_indices = torch.rand(num_tokens, num_entries).topk(TOP_K).indices.sort().values.int()

        token_indices = torch.arange(num_tokens)[:, None]
        window_indices = num_entries + 1 + token_indices % query_len + torch.arange(SLIDING_WINDOW)
        seq_offsets = token_indices // query_len * keys_per_seq
        # [num_tokens, TOP_K + SLIDING_WINDOW] int32. These are the rows of `keys` that each token attends to.
        self.key_indices = (torch.cat((self.topk_indices, window_indices), dim=1) + seq_offsets).int()

        cached_records = self.records[:, : num_entries + SLIDING_WINDOW].contiguous()
        entry_region, pages, page_table = build_pages(cached_records, DATA_BYTES, RECORD_REGION.format)
        self.params = SparseAttentionParams(
            sinks=self.sinks,
            q_norm_eps=1e-6,
            sliding_window=SLIDING_WINDOW,
            window_region=entry_region._replace(first_record=num_entries, ring_len=SLIDING_WINDOW),
            compress_ratio=COMPRESS_RATIO,
            entry_region=entry_region,
        )

        # The step's own tokens complete more entries. No token selects those, but a prefill unpacks every entry that
        # it can see, so the page table must cover them. They all map to page 0.
        seq_len = COMPRESS_RATIO * num_entries + query_len
        num_entry_pages = cdiv(seq_len // COMPRESS_RATIO, RECORDS_PER_PAGE)
        page_table = pad(page_table, (0, max(num_entry_pages - page_table.shape[1], 0)))
        self.batch = build_batch(
            num_seqs=num_seqs,
            query_len=query_len,
            seq_len=seq_len,
            pages=pages,
            page_table=page_table,
            workspace=torch.empty(WORKSPACE_FLOATS if query_len > 1 else 0),
        )
        new_records = self.records[:, -query_len:].flatten(0, 1)
        self.new_records = pad(new_records, (0, record_stride(RECORD_REGION) - RECORD_BYTES))
        self.cos_sin = torch.tensor([1.0, 0.0]).repeat(num_tokens, ROPE_DIM // 2, 1)

    def run_rorqual(self) -> Tensor:
        return sparse_attention(
            self.queries, self.new_records, self.topk_indices, self.cos_sin, self.params, self.batch
        )

    def compute_error(self, output: Tensor) -> float:
        """Compares an output, which has NUM_HEADS * HEAD_DIM values for each token, with attention in float32."""
        rows = select_checked_rows(len(self.queries))
        keys = self.keys[self.key_indices[rows]].float()
        logits = self.queries[rows].float() @ keys.mT * SOFTMAX_SCALE
        sink_logits = self.sinks.expand(len(rows), -1)[..., None]
        probabilities = torch.cat((logits, sink_logits), dim=2).softmax(dim=2)
        return compute_max_row_error(output[rows], probabilities[..., :-1] @ keys)

    def count_work(self, key_bytes: int) -> Work:
        flops = 4 * self.key_indices.numel() * NUM_HEADS * HEAD_DIM
        moved_bytes = key_bytes + 2 * self.queries.nbytes
        return Work(moved_bytes, bf16_flops=flops)


def prefill_cases(peers: Peers) -> Iterator[Case]:
    for num_entries in (8 << 10, 32 << 10, 128 << 10):
        inputs = AttentionInputs(num_seqs=1, query_len=PREFILL_TOKENS, num_entries=num_entries)
        peer = Implementation([partial(_run_flashmla_prefill, peers, inputs)], inputs.compute_error, MAX_ERROR)
        yield Case(
            operation="attention prefill",
            shape=f"{num_entries >> 10}K entries",
            work=inputs.count_work(inputs.records.nbytes),
            peer_stages=[{"FlashMLA": peer}],
            ours=Implementation([inputs.run_rorqual], inputs.compute_error, MAX_ERROR),
        )


def decode_cases(peers: Peers) -> Iterator[Case]:
    for num_seqs in (1, 32, 128):
        input_sets = [AttentionInputs(num_seqs, query_len=1, num_entries=2048) for _ in range(NUM_INPUT_SETS)]
        first = input_sets[0]
        peer_calls = [_prepare_flashmla_decode(peers, inputs) for inputs in input_sets]
        yield Case(
            operation="attention decode",
            shape=f"batch {num_seqs}",
            work=first.count_work(first.key_indices.numel() * RECORD_BYTES),
            peer_stages=[{"FlashMLA": Implementation(peer_calls, first.compute_error, MAX_ERROR)}],
            ours=Implementation([inputs.run_rorqual for inputs in input_sets], first.compute_error, MAX_ERROR),
        )


def _run_flashmla_prefill(peers: Peers, inputs: AttentionInputs) -> Tensor:
    keys = inputs.keys[:, None]
    key_indices = inputs.key_indices[:, None]
    output, *_ = peers.flashmla.sparse_prefill_fwd(
        inputs.queries, keys, key_indices, SOFTMAX_SCALE, HEAD_DIM, inputs.sinks, None, None
    )
    return output


def _prepare_flashmla_decode(peers: Peers, inputs: AttentionInputs) -> Callable[[], Tensor]:
    """Packs FlashMLA's caches and computes its tile schedule, neither of which is timed."""
    seq_indices = torch.arange(len(inputs.queries), dtype=torch.int32)[:, None, None]
    window_cache = _pack_flashmla_cache(inputs.records[:, -SLIDING_WINDOW:])
    window_indices = seq_indices * SLIDING_WINDOW + torch.arange(SLIDING_WINDOW, dtype=torch.int32)
    entry_cache = _pack_flashmla_cache(inputs.records[:, : inputs.num_entries])
    entry_indices = seq_indices * inputs.num_entries + inputs.topk_indices[:, None]

    def decode(tile_schedule: Tensor | None, num_splits: Tensor | None) -> tuple[Tensor, ...]:
        return peers.flashmla.sparse_decode_fwd(
            inputs.queries[:, None],
            window_cache,
            window_indices,
            None,  # Every window is full.
            inputs.sinks,
            tile_schedule,
            num_splits,
            entry_cache,
            entry_indices,
            None,  # Every token has TOP_K entries.
            HEAD_DIM,
            SOFTMAX_SCALE,
        )

    _, _, tile_schedule, num_splits = decode(None, None)

    def run() -> Tensor:
        output, *_ = decode(tile_schedule, num_splits)
        return output[:, 0]

    return run


def _pack_flashmla_cache(records: Tensor) -> Tensor:
    """Returns a [num_pages, RECORDS_PER_PAGE, 1, RECORD_BYTES] uint8 cache whose page stride divides by 576."""
    pages = pack_pages(records, DATA_BYTES)
    page_bytes = pages.shape[1]
    padded = pad(pages, (0, round_up(page_bytes, DATA_BYTES) - page_bytes))
    return padded[:, :page_bytes].view(-1, RECORDS_PER_PAGE, 1, RECORD_BYTES)
