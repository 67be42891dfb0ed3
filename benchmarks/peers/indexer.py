"""The indexer's scores and top-k, from prepared queries. Keys are FP4; the peers get the same values in FP8."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from rorqual.kv_cache.region import RecordFormat
from rorqual.ops.common.formats import dequantize_fp4, pack_nibbles, quantize_fp4
from rorqual.ops.indexer import IndexerParams, indexer_topk

from .inputs import PAGE, PICKS, PROMPT, SETS, WORKSPACE_FLOATS, checked_rows, paged, step
from .timing import BYTES_PER_S, FP8_FLOPS, Case, Entrant

MODELS = {"V4": (64, 4), "V4.1 ratio 2": (32, 2), "V4.1 ratio 1": (32, 1)}  # heads, and tokens to a key
WIDTH, LIMIT = 128, 2e-3


class Scene:
    def __init__(self, model: str, requests: int, size: int, context: int) -> None:
        heads, ratio = MODELS[model]
        self.size, self.width, tokens = size, context // ratio, requests * size
        codes, exponents = (
            torch.randint(16, (requests, self.width, WIDTH), dtype=torch.uint8),
            torch.randint(125, 128, (requests, self.width, 4), dtype=torch.uint8),
        )
        self.keys = torch.stack(
            [dequantize_fp4(*own).to(torch.float8_e4m3fn) for own in zip(codes, exponents, strict=True)]
        )
        self.queries = dequantize_fp4(*quantize_fp4(torch.randn(tokens, heads, WIDTH))).to(torch.float8_e4m3fn)
        self.weights = torch.randn(tokens, heads)
        region, pages, table = paged(torch.cat((pack_nibbles(codes), exponents), 2), WIDTH // 2, RecordFormat.MXFP4)
        self.indexer = IndexerParams(region, ratio, PICKS, use_hadamard=False)
        workspace = torch.empty(WORKSPACE_FLOATS)
        self.batches = [
            step(requests, size, context, pages.clone(), table, workspace) for _ in range(1 if size > 1 else SETS)
        ]
        self.counts, *_ = (
            batch.count_visible_entries(ratio) for batch in self.batches
        )  # a step derives them once for all layers

    def ours(self) -> Entrant:
        calls = [partial(indexer_topk, self.queries, self.weights, self.indexer, batch) for batch in self.batches]
        return Entrant(calls, self.picks_error, LIMIT)

    def _expected(self) -> Iterator[tuple[int, Tensor]]:
        for row in checked_rows(len(self.queries)).tolist():
            if count := int(self.counts[row]):
                products = self.queries[row].float() @ self.keys[row // self.size, :count].float().T
                yield row, self.weights[row] @ products.relu()

    def scores_error(self, scores: Tensor) -> float:
        return max(float((scores[row, : len(own)] - own).norm() / own.norm()) for row, own in self._expected())

    def picks_error(self, picks: Tensor) -> float:
        """Between the picked entries' true scores and the best ones."""
        errors = []
        for row, own in self._expected():
            best, picked = own.topk(min(PICKS, len(own))).values, own[picks[row][picks[row] >= 0].unique()]
            errors.append(
                (picked.sort(descending=True).values - best).norm() / best.norm() if len(picked) == len(best) else 1
            )
        return float(max(errors))

    def floor_s(self) -> float:
        flops = 2 * int(self.counts.sum()) * self.queries[0].numel()
        return max(flops / FP8_FLOPS, (self.batches[0].pages.nbytes + self.queries.nbytes) / BYTES_PER_S)


def _paged_scores(peers: SimpleNamespace, scene: Scene, together: int, copies: int) -> Entrant:
    """`together` queries share a row of the page table."""
    library, ones = peers.deep_gemm, torch.ones(*scene.keys.shape[:2], 1).view(torch.uint8)
    _, pages, table = paged(torch.cat((scene.keys.view(torch.uint8), ones), 2), WIDTH, RecordFormat.FP8)
    counts, tables = scene.counts.view(-1, together), table.repeat_interleave(scene.size // together, 0)
    plan = library.get_paged_mqa_logits_metadata(counts, PAGE, library.get_num_sms())
    queries = scene.queries.unflatten(0, (-1, together)), None
    rest = scene.weights, counts, tables, plan, scene.width
    caches = (pages.clone().view(-1, PAGE, 1, WIDTH + 4) for _ in range(copies))
    return Entrant(
        [partial(library.fp8_fp4_paged_mqa_logits, queries, cache, *rest) for cache in caches],
        scene.scores_error,
        LIMIT,
    )


def _selectors(peers: SimpleNamespace, scene: Scene, scores: Tensor) -> dict[str, Entrant]:
    (rows, width), counts, zeros = scores.shape, scene.counts, torch.zeros_like(scene.counts)
    out, size = counts.new_empty(rows, PICKS), scores.untyped_storage().nbytes()
    calls = {
        "DeepSelect": partial(
            peers.deep_select.topk, scores, None, out, None, counts, None, None, 0, PICKS, size, -1, -torch.inf, False
        )
    }
    if scene.size == 1:
        plan, scratch = counts.new_zeros(rows + 1, 2), torch.zeros(1 << 20, dtype=torch.uint8)
        peers.sglang_topk.plan(counts, plan, -1)
        calls["SGLang"] = partial(peers.sglang_topk.paged, scores, counts, None, out, PAGE, plan, None)
        calls["vLLM"] = partial(peers.vllm.persistent_topk, scores, counts, out, scratch, PICKS, width)
    else:
        calls["SGLang"] = partial(peers.sglang_topk.ragged, scores, counts, None, zeros, out)
        calls["vLLM"] = partial(
            peers.vllm.top_k_per_row_prefill, scores, zeros, counts, out, rows, *scores.stride(), PICKS
        )

    def error(_: object) -> float:
        picks = out.clone()
        out.fill_(-1)  # for the next peer
        return scene.picks_error(picks)

    return {f"{name} top-k": Entrant([call] * len(scene.batches), error, LIMIT) for name, call in calls.items()}


def prefill(peers: SimpleNamespace, model: str) -> Iterator[Case]:
    for context in 8 << 10, 32 << 10, 128 << 10:
        scene = Scene(model, 1, PROMPT, context)
        keys, starts = (scene.keys[0], torch.ones(scene.width)), torch.zeros_like(scene.counts)
        flat = partial(
            peers.deep_gemm.fp8_fp4_mqa_logits,
            (scene.queries, None),
            keys,
            scene.weights,
            starts,
            scene.counts,
            scene.width,
        )
        scorers = {
            "DeepGEMM": Entrant([flat], scene.scores_error, LIMIT),
            "DeepGEMM, paged": _paged_scores(peers, scene, 2, 1),
        }
        yield Case(
            "indexer prefill",
            f"{model}, {context >> 10}K",
            scene.floor_s(),
            [scorers, _selectors(peers, scene, flat())],
            scene.ours(),
        )


def decode(peers: SimpleNamespace, model: str) -> Iterator[Case]:
    for context in (8 << 10, 128 << 10) if model == "V4" else (128 << 10,):
        for requests in 1, 32, 128:
            scene = Scene(model, requests, 1, context)
            scorer = _paged_scores(peers, scene, 1, SETS)
            stages = [{"DeepGEMM, paged": scorer}, _selectors(peers, scene, scorer.calls[0]())]
            yield Case(
                "indexer decode", f"{model}, {context >> 10}K, batch {requests}", scene.floor_s(), stages, scene.ours()
            )
