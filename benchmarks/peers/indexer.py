"""Cases for the indexer's scores and top-k, from queries that are already quantized.

rorqual reads FP4 keys. The peers get the same values in FP8.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.batches import build_batch
from benchmarks.peers.cases import Case, Implementation, Work
from benchmarks.peers.inputs import (
    NUM_INPUT_SETS,
    PREFILL_TOKENS,
    RECORDS_PER_PAGE,
    TOP_K,
    WORKSPACE_FLOATS,
    build_pages,
    select_checked_rows,
)
from benchmarks.peers.libraries import Peers
from rorqual.kv_cache.region import RecordFormat
from rorqual.ops.common.formats import dequantize_fp4, pack_nibbles, quantize_fp4
from rorqual.ops.indexer import IndexerParams, indexer_topk


class IndexerShape(NamedTuple):
    num_heads: int
    compress_ratio: int


MODELS = {
    "V4": IndexerShape(num_heads=64, compress_ratio=4),
    "V4.1 ratio 2": IndexerShape(num_heads=32, compress_ratio=2),
    "V4.1 ratio 1": IndexerShape(num_heads=32, compress_ratio=1),
}
HEAD_DIM = 128
FP4_SCALES_PER_KEY = 4
FP8_SCALE_BYTES = 4  # DeepGEMM's keys each have one float32 scale.
MAX_ERROR = 2e-3


class IndexerInputs:
    """Random inputs of one indexer layer."""

    def __init__(self, model: str, num_seqs: int, query_len: int, seq_len: int) -> None:
        num_heads, compress_ratio = MODELS[model]
        num_tokens = num_seqs * query_len
        self.query_len = query_len
        self.num_keys = seq_len // compress_ratio

        codes = torch.randint(16, (num_seqs, self.num_keys, HEAD_DIM), dtype=torch.uint8)
        exponents = torch.randint(125, 128, (num_seqs, self.num_keys, FP4_SCALES_PER_KEY), dtype=torch.uint8)
        keys_by_seq = [dequantize_fp4(codes[i], exponents[i]).to(torch.float8_e4m3fn) for i in range(num_seqs)]
        self.keys = torch.stack(keys_by_seq)  # [num_seqs, num_keys, HEAD_DIM] float8
        fp4_queries = quantize_fp4(torch.randn(num_tokens, num_heads, HEAD_DIM))
        self.queries = dequantize_fp4(*fp4_queries).to(torch.float8_e4m3fn)
        self.head_weights = torch.randn(num_tokens, num_heads)

        records = torch.cat((pack_nibbles(codes), exponents), dim=2)
        region, pages, page_table = build_pages(records, HEAD_DIM // 2, RecordFormat.MXFP4)
        self.params = IndexerParams(key_region=region, compress_ratio=compress_ratio, top_k=TOP_K, use_hadamard=False)
        workspace = torch.empty(WORKSPACE_FLOATS)
        self.batches = []
        for _ in range(1 if query_len > 1 else NUM_INPUT_SETS):
            batch = build_batch(
                num_seqs=num_seqs,
                query_len=query_len,
                seq_len=seq_len,
                pages=pages.clone(),
                page_table=page_table,
                workspace=workspace,
            )
            # [num_tokens] int32. The batch caches this for all of a step's layers, so it is not timed.
            self.num_visible_keys = batch.count_visible_entries(compress_ratio)
            self.batches.append(batch)

    def build_rorqual_implementation(self) -> Implementation:
        calls = [partial(indexer_topk, self.queries, self.head_weights, self.params, batch) for batch in self.batches]
        return Implementation(calls, self.compute_topk_error, MAX_ERROR)

    def compute_scores_error(self, scores: Tensor) -> float:
        """Returns the largest relative error in a checked row of the [num_tokens, num_keys] float32 scores."""
        errors = []
        for row, expected in self._iter_expected_scores():
            errors.append(float((scores[row, : len(expected)] - expected).norm() / expected.norm()))
        return max(errors)

    def compute_topk_error(self, topk_indices: Tensor) -> float:
        """Compares the true scores of the selected entries with the highest true scores, so that ties do not count."""
        errors = []
        for row, expected in self._iter_expected_scores():
            highest = expected.topk(min(TOP_K, len(expected))).values
            indices = topk_indices[row]
            selected = expected[indices[indices >= 0].unique()].sort(descending=True).values
            if len(selected) != len(highest):
                return 1.0
            errors.append(float((selected - highest).norm() / highest.norm()))
        return max(errors)

    def count_work(self) -> Work:
        flops = 2 * int(self.num_visible_keys.sum()) * self.queries[0].numel()
        moved_bytes = self.batches[0].pages.nbytes + self.queries.nbytes
        return Work(moved_bytes, fp8_flops=flops)

    def _iter_expected_scores(self) -> Iterator[tuple[int, Tensor]]:
        """Yields each checked row with the float32 scores of the keys that it can see."""
        for row in select_checked_rows(len(self.queries)).tolist():
            num_visible = int(self.num_visible_keys[row])
            if num_visible:
                keys = self.keys[row // self.query_len, :num_visible].float()
                head_scores = self.queries[row].float() @ keys.T
                yield row, self.head_weights[row] @ head_scores.relu()


def prefill_cases(peers: Peers, model: str) -> Iterator[Case]:
    for seq_len in (8 << 10, 32 << 10, 128 << 10):
        inputs = IndexerInputs(model, num_seqs=1, query_len=PREFILL_TOKENS, seq_len=seq_len)
        score_contiguous = partial(
            peers.deep_gemm.fp8_fp4_mqa_logits,
            (inputs.queries, None),
            (inputs.keys[0], torch.ones(inputs.num_keys)),
            inputs.head_weights,
            torch.zeros_like(inputs.num_visible_keys),
            inputs.num_visible_keys,
            inputs.num_keys,
        )
        scorers = {
            "DeepGEMM": Implementation([score_contiguous], inputs.compute_scores_error, MAX_ERROR),
            "DeepGEMM, paged": _build_paged_scorer(peers, inputs, queries_per_row=2),
        }
        yield Case(
            operation="indexer prefill",
            shape=f"{model}, {seq_len >> 10}K",
            work=inputs.count_work(),
            peer_stages=[scorers, _build_topk_peers(peers, inputs, score_contiguous())],
            ours=inputs.build_rorqual_implementation(),
        )


def decode_cases(peers: Peers, model: str) -> Iterator[Case]:
    seq_lens = (8 << 10, 128 << 10) if model == "V4" else (128 << 10,)
    for seq_len in seq_lens:
        for num_seqs in (1, 32, 128):
            inputs = IndexerInputs(model, num_seqs=num_seqs, query_len=1, seq_len=seq_len)
            scorer = _build_paged_scorer(peers, inputs, queries_per_row=1)
            scores = scorer.calls[0]()
            yield Case(
                operation="indexer decode",
                shape=f"{model}, {seq_len >> 10}K, batch {num_seqs}",
                work=inputs.count_work(),
                peer_stages=[{"DeepGEMM, paged": scorer}, _build_topk_peers(peers, inputs, scores)],
                ours=inputs.build_rorqual_implementation(),
            )


def _build_paged_scorer(peers: Peers, inputs: IndexerInputs, queries_per_row: int) -> Implementation:
    """Prepares DeepGEMM's paged kernel, in which `queries_per_row` consecutive queries share a page table row."""
    deep_gemm = peers.deep_gemm
    unit_scales = torch.ones(*inputs.keys.shape[:2], 1).view(torch.uint8)
    records = torch.cat((inputs.keys.view(torch.uint8), unit_scales), dim=2)
    _, pages, page_table = build_pages(records, HEAD_DIM, RecordFormat.FP8)

    queries = inputs.queries.unflatten(0, (-1, queries_per_row))
    context_lens = inputs.num_visible_keys.view(-1, queries_per_row)
    page_table = page_table.repeat_interleave(inputs.query_len // queries_per_row, dim=0)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(context_lens, RECORDS_PER_PAGE, deep_gemm.get_num_sms())

    def score(cache: Tensor) -> Tensor:
        return deep_gemm.fp8_fp4_paged_mqa_logits(
            (queries, None), cache, inputs.head_weights, context_lens, page_table, schedule, inputs.num_keys
        )

    caches = [pages.clone().view(-1, RECORDS_PER_PAGE, 1, HEAD_DIM + FP8_SCALE_BYTES) for _ in inputs.batches]
    return Implementation([partial(score, cache) for cache in caches], inputs.compute_scores_error, MAX_ERROR)


def _build_topk_peers(peers: Peers, inputs: IndexerInputs, scores: Tensor) -> dict[str, Implementation]:
    """Prepares the peers' top-k kernels on [num_tokens, num_keys] float32 scores. They share one output tensor."""
    num_tokens, num_keys = scores.shape
    lengths = inputs.num_visible_keys
    starts = torch.zeros_like(lengths)
    output = lengths.new_empty(num_tokens, TOP_K)
    scores_bytes = scores.untyped_storage().nbytes()

    def run_deep_select() -> None:
        peers.deep_select.topk(
            scores, None, output, None, lengths, None, None, 0, TOP_K, scores_bytes, -1, -torch.inf, False
        )

    calls = {"DeepSelect": run_deep_select}
    if inputs.query_len == 1:
        plan = lengths.new_zeros(num_tokens + 1, 2)
        peers.sglang_topk.plan(lengths, plan, -1)
        scratch = torch.zeros(1 << 20, dtype=torch.uint8)
        calls["SGLang"] = partial(peers.sglang_topk.paged, scores, lengths, None, output, RECORDS_PER_PAGE, plan, None)
        calls["vLLM"] = partial(peers.vllm.persistent_topk, scores, lengths, output, scratch, TOP_K, num_keys)
    else:
        calls["SGLang"] = partial(peers.sglang_topk.ragged, scores, lengths, None, starts, output)
        calls["vLLM"] = partial(
            peers.vllm.top_k_per_row_prefill, scores, starts, lengths, output, num_tokens, *scores.stride(), TOP_K
        )

    def compute_error(_: object) -> float:
        topk_indices = output.clone()
        output.fill_(-1)  # The next peer must not pass with this one's result.
        return inputs.compute_topk_error(topk_indices)

    return {
        f"{name} top-k": Implementation([call] * len(inputs.batches), compute_error, MAX_ERROR)
        for name, call in calls.items()
    }
