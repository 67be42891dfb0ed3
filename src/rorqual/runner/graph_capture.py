"""Captures functions in CUDA graphs, together with the static buffers that hold their inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rorqual.device.side_streams import enable_side_streams
from rorqual.device.transfer import pack_int32, to_pinned, upload
from rorqual.runner.inputs import InputArrays, flatten_inputs, unflatten_inputs

# A function that queues work on the GPU. It returns None, or a named tuple of contiguous tensors.
Work = Callable[[], Any]


@contextmanager
def graph_capture() -> Iterator[Callable[[Work], Work]]:
    """Yields a function that runs some work once, captures it, and returns the graph's replay.

    All graphs that are captured inside the context share one memory pool. The largest graph must come first. A replay
    returns its results where they lie in that pool, so the replay of another of these graphs may overwrite them.
    """
    pool = torch.cuda.graph_pool_handle()
    graphs: list[torch.cuda.CUDAGraph] = []

    def capture(work: Work) -> Work:
        # Libraries set themselves up on first use, which a capture forbids.
        work()
        if not graphs:
            # The first graph needs the most memory, and a capture cannot reclaim what the allocator has cached.
            torch.cuda.empty_cache()

        graph = torch.cuda.CUDAGraph()
        graphs.append(graph)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            results = work()
        finally:
            graph.capture_end()
        borrowed_results = None if results is None else results._make(map(_borrow, results))

        def replay() -> Any:
            graph.replay()
            return borrowed_results

        return replay

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), enable_side_streams():
        yield capture
    torch.cuda.synchronize()
    # No other stream can use the blocks that the allocator has cached for the capture's stream.
    torch.cuda.empty_cache()


def _borrow(tensor: Tensor) -> Tensor:
    """Returns a view of a contiguous tensor that does not keep its memory from being allocated again."""
    assert tensor.is_contiguous()
    interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
    raw_bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return raw_bytes.view(tensor.dtype).view(tensor.shape)


class Stage(NamedTuple):
    """One CUDA graph: the work that it captured, bound to its static inputs, and its replay."""

    work: Work
    replay: Work

    def run(self, eager: bool) -> Any:
        return self.work() if eager else self.replay()


class CapturedGraphs:
    """The CUDA graphs for one capture size, with the static int32 buffer that holds their inputs."""

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        inputs: Sequence[InputArrays],
        capture: Callable[[Work], Work],
        device: torch.device,
    ) -> None:
        """Captures one graph of each function, whose arguments are the `inputs` as views of the buffer."""
        packed, sections = pack_int32(flatten_inputs(inputs))
        self.buffer = upload(packed, device)
        self.static_inputs = unflatten_inputs((self.buffer[section] for section in sections), like=inputs)

        self.stages: list[Stage] = []
        for function in functions:
            work = partial(function, *self.static_inputs)
            self.stages.append(Stage(work, capture(work)))

    def load(self, inputs: Sequence[InputArrays]) -> None:
        """Copies new inputs into the buffer. Each array must be as long as it was at the capture."""
        packed, _ = pack_int32(flatten_inputs(inputs))
        self.buffer.copy_(to_pinned(packed, self.buffer.device), non_blocking=True)
