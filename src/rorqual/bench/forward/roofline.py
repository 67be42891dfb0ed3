"""The least time that a step could take: the bytes that it must read, or its products, at this device's best rates."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rorqual.checkpoint.manifest import FP4, FP8, Manifest
from rorqual.models.deepseek.config import DeepseekConfig
from rorqual.models.deepseek_v41.config import DeepseekV41Config
from rorqual.models.interface import Architecture
from rorqual.models.llama.config import LlamaConfig
from rorqual.runner.resolved_config import ResolvedConfig

_LOOKED_UP = re.compile(r"(embed|embed_tokens|markov_w1)\.(weight|scale)$|tid2eid$")  # a row for each token
_BLOCK = re.compile(r"(?:model\.)?(layers|mtp)\.(\d+)\.")


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float  # in the model's float type
    fp8_flops_per_s: float  # the same on a CPU


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    on_gpu = device.type == "cuda"

    def rate(amount: int, work: Callable[[], object]) -> float:
        best = math.inf
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(repeats := 10 if on_gpu else 1):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            best = min(best, (time.perf_counter() - start) / repeats)
        return amount / best

    source, target = torch.rand(2, (32 if on_gpu else 16) << 20, device=device)  # larger than the caches
    bandwidth = max(rate(2 * source.nbytes, lambda: target.copy_(source)), rate(source.nbytes, source.sum))
    side = 4096 if on_gpu else 512
    matrix = source[: side * side].view(side, side) - 0.5
    # A CPU's twins multiply in float32 whatever the type.
    plain = max(rate(2 * side**3, partial(torch.mm, m, m.T)) for m in (matrix, matrix.to(dtype)))
    if not on_gpu or torch.cuda.get_device_capability(device) < (8, 9):
        return Ceilings(bandwidth, plain, plain)
    small, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=device)
    fp8 = rate(2 * side**3, lambda: torch._scaled_mm(small, small.T, one, one, out_dtype=torch.bfloat16))
    return Ceilings(bandwidth, plain, max(fp8, plain))


class Span(NamedTuple):
    """The tokens of one request."""

    start: int
    end: int
    needed_from: int = 0


@dataclass
class Work:
    bytes: float = 0
    flops: Counter[bool] = field(default_factory=Counter)  # by whether FP8 tensor cores could do them

    def report(self, ceilings: Ceilings) -> dict[str, Any]:
        memory = self.bytes / ceilings.bytes_per_s
        compute = self.flops[False] / ceilings.flops_per_s + self.flops[True] / ceilings.fp8_flops_per_s
        amounts = {"bytes": round(self.bytes), "flops": self.flops.total(), "fp8_flops": self.flops[True]}
        bound = "memory" if memory >= compute else "compute"
        return {"us": max(memory, compute) * 1e6, "bound": bound, **amounts, **ceilings._asdict()}


@dataclass(frozen=True)
class Floor:
    """Each weight and each cached record counts once. Activations and writes count for nothing."""

    architecture: Architecture
    manifest: Manifest
    settings: ResolvedConfig
    halved: Container[str] = ()  # weights held in float16 whatever the float type

    def work(
        self, spans: Sequence[Span], draws: int, drafts: bool, experts: dict[int, float], context: int = 1
    ) -> Work:
        """One rank's, if `context` ranks share the tokens.

        `experts` has, by block, how many distinct ones a pass reads. Of a drafter only the weights count.
        """
        work, layers, settings = Work(), self.architecture.num_hidden_layers, self.settings
        by_layer = [list(self._running(spans, layer)) for layer in range(layers)]
        tokens = [sum(end - start for start, end in ranges) for ranges in by_layer]
        drafter = settings.drafter_shape if drafts else None
        passes = -(-settings.num_speculative_tokens // drafter.tokens_per_pass) if drafter else 0
        for name, spec in self.manifest.items():
            if not spec.is_loaded or spec.is_mapped or (_LOOKED_UP.search(name) and not self._is_head(name)):
                continue
            reads, rows, block = 1.0, float(tokens[0]), _BLOCK.match(name)
            if self._is_head(name):
                reads, rows = bool(draws) + passes, draws + bool(drafter) * settings.num_speculative_tokens * len(spans)
            elif block and block[1] == "mtp":
                reads = settings.num_speculative_tokens * bool(drafter) if "markov" in name else passes
                rows = reads * len(spans) * (drafter.tokens_per_pass if drafter and "markov" not in name else 1)
            elif block:
                rows = tokens[int(block[2])] / (1 if ".ffn." in name else context)
            if block and ".experts." in name and isinstance(self.architecture, DeepseekConfig):
                index = int(block[2]) + layers * (block[1] == "mtp")
                count, choices = self.architecture.get_expert_counts(index)
                held = len(self.architecture.get_local_experts(index, settings.parallel_rank))
                reads, rows = reads * experts.get(index, 0) / held, rows * choices / count
            widened = spec.dtype == "BF16" and name not in self.halved
            work.bytes += reads * spec.local_bytes * (settings.dtype.itemsize // 2 if widened else 1)
            if len(spec.shape) == 2 and name.endswith((".weight", "_fn")):
                values = math.prod(spec.local_shape) * (2 if spec.dtype == FP4 else 1)
                work.flops[spec.dtype in (FP4, FP8)] += round(2 * rows * values)
        for layer, ranges in enumerate(by_layer):
            for start, end in ranges:
                self._attend(work, layer, start, np.arange(end, start, -context))
        return work

    def _is_head(self, name: str) -> bool:
        tied = "lm_head.weight" not in self.manifest and name == "model.embed_tokens.weight"
        return tied or name in ("head.weight", "lm_head.weight")

    def _running(self, spans: Sequence[Span], layer: int) -> Iterator[tuple[int, int]]:
        """V4.1's decoder skips the tokens that cannot reach what is needed."""
        config, lookback = self.architecture, math.inf
        if isinstance(config, DeepseekV41Config) and layer >= config.first_decoder_layer:
            lookback = config.compute_lookback(layer, bool(self.settings.bounded_replay_len))
        return ((int(max(start, needed_from - lookback)), end) for start, end, needed_from in spans)

    def _attend(self, work: Work, layer: int, start: int, seen: np.ndarray) -> None:
        """`seen` is each query's position plus one."""
        config, regions = self.architecture, self.settings.layout.regions
        assert isinstance(config, LlamaConfig | DeepseekConfig)

        def read(name: str, records: int) -> None:
            work.bytes += records * (regions[name].data_bytes + regions[name].scale_bytes)

        window = config.attention_window if isinstance(config, LlamaConfig) else config.sliding_window
        keys = int(seen.clip(max=window).sum())
        read(f"{layer}.{'kv' if isinstance(config, LlamaConfig) else 'window'}", min(start, window - 1))
        if isinstance(config, DeepseekConfig) and (ratio := config.layer_compress_ratios[layer]):
            source, scored = layer, seen // ratio
            indexes = picks = f"{layer}.keys" in regions
            if isinstance(config, DeepseekV41Config):
                source, indexes, picks = config.find_kv_source(layer) or 0, layer in config.index_source_layer_ids, True
                if 0 <= config.candidate_source_layer_id < layer:
                    scored = scored.clip(max=config.candidate_topk_blocks * config.candidate_block_size)
            taken = scored.clip(max=config.index_topk) if picks else scored
            keys += int(taken.sum())
            read(f"{source}.entries", min(start // ratio, int(taken.max())))
            if indexes and scored.max() > config.index_topk:
                read(f"{source}.keys", min(start // ratio, int(scored.max())))
                pairs = int(scored[scored > config.index_topk].sum())
                work.flops[config.is_quantized] += 2 * pairs * config.index_n_heads * config.index_head_dim
        work.flops[False] += 4 * keys * config.num_attention_heads * config.head_dim
