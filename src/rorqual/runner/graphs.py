"""CUDA graphs of the decode step, sampling included."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rorqual.ops.transfer import staged, upload
from rorqual.runner.inputs import pack
from rorqual.runner.step import Outputs, Step
from rorqual.scheduler.plan import Chunk


class DecodeGraphs:
    """They share one memory pool and one set of outputs, which is valid until the next replay."""

    def __init__(self, step: Step, sizes: Sequence[int], max_length: int) -> None:
        self.sizes = sizes
        self.spare_row, self.device = step.rows.spare, step.rows.device
        self.padding = Chunk(self.spare_row, 1, [0])
        self.logits = torch.empty_like(step.rows.sampler.bias[: sizes[-1]])
        self.tokens = torch.empty_like(step.rows.last_tokens[: sizes[-1]])
        lookup = step.model.lookup
        self.fetched = self.tokens.new_zeros(sizes[-1], lookup.token_bytes, dtype=torch.uint8) if lookup else None
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for size in reversed(sizes):  # the largest first, so that the others fit in the memory that it frees
                packed = pack([self.padding] * size, self.spare_row)
                buffer = upload(packed.array, self.device)
                arguments = packed, buffer, None if self.fetched is None else self.fetched[:size], max_length
                step(*arguments)  # libraries set themselves up on first use, which a capture forbids
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._keep(step(*arguments))
                finally:
                    graph.capture_end()
                self.graphs[size] = graph, buffer
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # what the capture's stream has cached is of no use to any other

    def _keep(self, outputs: Outputs) -> None:
        self.logits[: len(outputs.logits)] = outputs.logits
        self.tokens[: len(outputs.tokens)] = outputs.tokens

    def replay(self, chunks: list[Chunk], fetch: Callable[[], Tensor | None]) -> Outputs:
        count = len(chunks)
        size = self.sizes[bisect_left(self.sizes, count)]
        graph, buffer = self.graphs[size]
        packed = pack(chunks + [self.padding] * (size - count), self.spare_row)
        buffer.copy_(staged(packed.array, self.device), non_blocking=True)
        if self.fetched is not None and (fetched := fetch()) is not None:  # last, since it may wait for the step before
            self.fetched[:count].copy_(fetched, non_blocking=True)
        graph.replay()
        return Outputs(None, self.logits[:count], self.tokens[:count])


def is_decode(chunks: Sequence[Chunk]) -> bool:
    return all(chunk.size == 1 and chunk.samples and not chunk.prompt_targets for chunk in chunks)
