"""Divides memory between weights, scratch and the KV cache at start-up, so that a running engine cannot run out.

Scratch is everything else: a step's activations, the sampler's tables, the indexer's workspace and the CUDA graphs.
"""

import ctypes
import gc
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from rorqual.checkpoint.manifest import Manifest
from rorqual.config import EngineConfig
from rorqual.device.host_memory import available_host_bytes, available_ulimit_bytes
from rorqual.device.target import query_target
from rorqual.errors import ConfigError, format_ulimit_advice
from rorqual.kv_cache.cache import page_table_width
from rorqual.models.interface import Architecture
from rorqual.runner.logprobs import LOGPROBS_SLICE_ROWS
from rorqual.runner.resolved_config import ResolvedConfig
from rorqual.sizes import cdiv, format_bytes

# Each rank leaves this much host memory for the compiler and the server.
HOST_RESERVE_BYTES = 4 << 30
# The default KV cache on a CPU, which shares its memory with every other program.
_CPU_CACHE_BYTES = 4 << 30
# The reference implementations take this much to dequantize weights or gather records, one slice at a time.
_REFERENCE_SCRATCH_BYTES = 256 << 20
# A matmul takes this much for its partial sums if the batch is small, or for its dequantized weights if it is large.
_MATMUL_SCRATCH_BYTES = 128 << 20
# Kernel code takes at most this much outside torch's allocator.
_DRIVER_BYTES = 768 << 20
# The driver keeps this much, outside torch's allocator, for each layer in each CUDA graph.
_GRAPH_LAYER_BYTES = 320 << 10
# A default KV cache holds at most this many contexts of `max_model_len` tokens for each running sequence.
_MAX_CACHED_CONTEXTS_PER_SEQ = 16
# The page table holds int32 page numbers.
_MAX_NUM_PAGES = 2**31 - 1
# The shortest usable context has one prompt token and one output token.
_MIN_MODEL_LEN = 2


class MemoryPlan(NamedTuple):
    """The size of the KV cache, the context length that it allows, and the memory that is set aside for scratch."""

    max_model_len: int
    num_pages: int
    scratch_bytes: int


class AvailableMemory(NamedTuple):
    """The memory that one rank can use."""

    free_bytes: int  # The free memory of the device.
    total_bytes: int  # The total memory of the device.
    free_host_bytes: int  # It is `sys.maxsize` if the device uses host memory, which `free_bytes` then counts.
    ranks_per_host: int = 1  # This rank is included.
    is_unified: bool = False  # The GPU is integrated, and shares the host's memory.

    @classmethod
    def measure(
        cls, device: torch.device, ranks_per_device: int, ranks_per_host: int, mapped_bytes: int = 0
    ) -> "AvailableMemory":
        """Measures this rank's portion of the device and of the host. The rank will map `mapped_bytes` of files."""
        if device.type == "cpu":
            free_bytes = min(available_host_bytes() // ranks_per_device, available_ulimit_bytes(mapped_bytes))
            return cls(free_bytes=free_bytes, total_bytes=free_bytes, free_host_bytes=sys.maxsize)

        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        free_host_bytes = available_host_bytes() // ranks_per_host
        if query_target(device).is_integrated:
            # CUDA counts the operating system's page cache as used, although it is given up on demand.
            return cls.for_integrated_gpu(free_host_bytes, total_bytes // ranks_per_device, ranks_per_host)
        return cls(
            free_bytes=free_bytes // ranks_per_device,
            total_bytes=total_bytes // ranks_per_device,
            free_host_bytes=min(free_host_bytes, available_ulimit_bytes(mapped_bytes)),
            ranks_per_host=ranks_per_host,
        )

    @classmethod
    def for_integrated_gpu(cls, available_bytes: int, total_bytes: int, ranks_per_host: int) -> "AvailableMemory":
        """Describes a GPU that shares the host's memory, from which the host's reserve must therefore come too."""
        # A small board reserves only a sixteenth of its memory.
        reserve_bytes = min(HOST_RESERVE_BYTES, total_bytes // 16)
        return cls(
            free_bytes=max(available_bytes - reserve_bytes, 0),
            total_bytes=total_bytes,
            free_host_bytes=sys.maxsize,
            ranks_per_host=ranks_per_host,
            is_unified=True,
        )

    @classmethod
    def min_over_ranks(cls, memory_by_rank: Iterable[Sequence[Any]]) -> "AvailableMemory":
        """Takes the minimum of each field over the ranks, so that all of them make the same plan."""
        return cls._make(min(values) for values in zip(*memory_by_rank, strict=True))


def release_freed_memory(device: torch.device) -> None:
    """Makes torch's GPU allocator and glibc give back the freed memory that they keep for reuse."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    # Other C libraries have no `malloc_trim`.
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def count_mapped_bytes(manifest: Manifest) -> int:
    """Returns the size of the tensors that are memory-mapped from their files, and never loaded."""
    return sum(spec.local_bytes for spec in manifest.values() if spec.is_mapped)


def count_workspace_floats(resolved_config: ResolvedConfig, max_model_len: int) -> int:
    """Returns the size of the workspace for the indexer's scores, which is 0 for a model without an indexer."""
    if resolved_config.indexer_plan is None:
        return 0
    return resolved_config.indexer_plan.count_workspace_floats(resolved_config.max_num_batched_tokens, max_model_len)


def estimate_step_bytes(
    architecture: Architecture, resolved_config: ResolvedConfig, num_tokens: int, num_seqs: int
) -> int:
    """Returns an upper bound on what a step of this size allocates."""
    drafter_shape = resolved_config.drafter_shape
    num_speculative_tokens = resolved_config.num_speculative_tokens
    activation_bytes = _estimate_activation_bytes(architecture, resolved_config, num_tokens, num_seqs)

    # Beside the logits there is first the sampler's copy of them, and then, once that is freed, the drafter's logits.
    num_samples = min(num_tokens, num_seqs * (1 + num_speculative_tokens))
    num_extra_rows = num_samples
    if drafter_shape:
        # A sequence is allowed a row of logits for each draft, and two rows of temporaries.
        num_extra_rows = max(num_samples, num_seqs * (num_speculative_tokens + 2))
    logits_bytes = _estimate_logits_bytes(architecture, resolved_config, num_samples, num_extra_rows)
    return activation_bytes + logits_bytes + _MATMUL_SCRATCH_BYTES


def estimate_graph_bytes(architecture: Architecture, resolved_config: ResolvedConfig) -> int:
    """Returns the memory of the CUDA graphs: their pools, their output buffer, and what the driver keeps."""
    decode_sizes = resolved_config.capture_sizes.decode
    mixed_sizes = resolved_config.capture_sizes.mixed
    if resolved_config.device.type != "cuda" or not decode_sizes:
        return 0

    max_num_seqs = decode_sizes[-1]
    max_mixed_tokens = mixed_sizes[-1]
    max_num_samples = max_num_seqs * (1 + resolved_config.num_speculative_tokens)
    max_num_tokens = max(max_num_samples, max_mixed_tokens)
    # In the model's graphs, the drafter only observes. Its pass has graphs and a pool of its own.
    model_bytes = _estimate_activation_bytes(architecture, resolved_config, max_num_tokens, num_seqs=0)
    model_bytes += _estimate_logits_bytes(architecture, resolved_config, max_num_samples, max_num_samples)
    drafter_bytes = _estimate_drafter_bytes(architecture, resolved_config, max_num_seqs)
    pool_bytes = _add_allocator_slack(model_bytes + _MATMUL_SCRATCH_BYTES + drafter_bytes)

    # An eighth of a token's scratch is allowed for its final hidden states.
    hidden_states_bytes = max_mixed_tokens * architecture.scratch_bytes_per_token(resolved_config.dtype.itemsize) // 8

    # The kernels outside any layer count as one more layer in a forward graph or a drafter's graph. Each shape of a
    # decode also has up to two sampling graphs, which count as one layer together.
    capture_sizes = resolved_config.capture_sizes
    num_decode_shapes = sum(len(capture_sizes.list_query_lens(num_seqs)) for num_seqs in decode_sizes)
    num_layers = (num_decode_shapes + len(mixed_sizes)) * (architecture.num_hidden_layers + 1) + num_decode_shapes
    drafter_shape = resolved_config.drafter_shape
    if resolved_config.num_speculative_tokens:
        num_layers += len(decode_sizes) * len(capture_sizes.draft_lengths)
    if drafter_shape:
        num_passes = sum(cdiv(num_drafts, drafter_shape.tokens_per_pass) for num_drafts in capture_sizes.draft_lengths)
        num_layers += len(decode_sizes) * num_passes * drafter_shape.num_layers

    return pool_bytes + hidden_states_bytes + num_layers * _GRAPH_LAYER_BYTES


def estimate_scratch_bytes(architecture: Architecture, resolved_config: ResolvedConfig, max_model_len: int) -> int:
    """Returns an upper bound on all device memory other than the weights and the KV cache's pages."""
    table_bytes = _estimate_table_bytes(architecture, resolved_config, max_model_len)

    # Each of the indexer's scores takes 4 bytes. Another 1.25 cover their maxima, and the scores of candidate blocks.
    indexer_bytes = count_workspace_floats(resolved_config, max_model_len) * 21 // 4
    if resolved_config.indexer_plan:
        bytes_per_value = 1 if architecture.is_quantized else resolved_config.dtype.itemsize
        indexer_bytes += resolved_config.indexer_plan.gathered_key_bytes(max_model_len, bytes_per_value)

    # Each logit of one slice is allowed 20 bytes, for itself, its logprob and the temporaries that rank the token.
    # Each reported logprob is allowed 16 bytes, for its value and its token id.
    max_num_tokens = resolved_config.max_num_batched_tokens
    logprobs_bytes = 20 * architecture.vocab_size * min(max_num_tokens, LOGPROBS_SLICE_ROWS)
    logprobs_bytes += 16 * (resolved_config.max_logprobs + 2) * max_num_tokens
    step_bytes = estimate_step_bytes(architecture, resolved_config, max_num_tokens, resolved_config.max_num_seqs)
    step_bytes += logprobs_bytes
    # A paused prefill keeps its activations while decodes run. Only decodes in graphs have a memory pool of their own.
    has_graphs = resolved_config.device.type == "cuda" and resolved_config.capture_sizes.decode
    if resolved_config.max_prefill_stall_s and not has_graphs:
        max_num_seqs = resolved_config.max_num_seqs
        num_decode_tokens = max_num_seqs * (1 + resolved_config.num_speculative_tokens)
        step_bytes += _estimate_activation_bytes(architecture, resolved_config, num_decode_tokens, max_num_seqs)

    if resolved_config.device.type == "cpu":
        return table_bytes + indexer_bytes + step_bytes + _REFERENCE_SCRATCH_BYTES
    graph_bytes = estimate_graph_bytes(architecture, resolved_config)
    return table_bytes + indexer_bytes + _add_allocator_slack(step_bytes) + graph_bytes + _DRIVER_BYTES


def format_weights_advice(resolved_config: ResolvedConfig) -> str:
    """Returns the advice on how to make the weights smaller without an expert cache."""
    if resolved_config.dtype == torch.float32:
        return "set dtype='bfloat16' to halve the unquantized weights"
    if resolved_config.device.type == "cuda":
        return "raise tensor_parallel_size to divide the weights between more GPUs"
    return "use a smaller model, since no setting shrinks the weights"


def plan_memory(
    config: EngineConfig,
    architecture: Architecture,
    resolved_config: ResolvedConfig,
    budget_bytes: int,
    weight_bytes: int,
) -> MemoryPlan:
    """Sizes the KV cache from what the weights and scratch leave of the budget.

    If the cache cannot hold one whole context, the default `max_model_len` shrinks, and a chosen one is refused.
    """
    layout = resolved_config.layout
    max_model_len = resolved_config.max_model_len
    requested_kv_bytes = config.kv_cache_memory_bytes
    scratch_bytes = estimate_scratch_bytes(architecture, resolved_config, max_model_len)
    remaining_bytes = budget_bytes - weight_bytes - scratch_bytes

    min_kv_bytes = requested_kv_bytes or layout.num_pages_for(1) * layout.page_bytes
    if min_kv_bytes > remaining_bytes:
        message = _describe_shortage(
            config,
            resolved_config,
            budget_bytes=budget_bytes,
            weight_bytes=weight_bytes,
            scratch_bytes=scratch_bytes,
            kv_bytes=min_kv_bytes,
        )
        raise ConfigError(message)

    pages_per_context = layout.num_pages_for(max_model_len)
    num_pages = min((requested_kv_bytes or remaining_bytes) // layout.page_bytes, _MAX_NUM_PAGES)
    if not requested_kv_bytes:
        num_pages = min(num_pages, _MAX_CACHED_CONTEXTS_PER_SEQ * resolved_config.max_num_seqs * pages_per_context)
        if resolved_config.device.type == "cpu":
            default_cpu_pages = min(_CPU_CACHE_BYTES, remaining_bytes // 2) // layout.page_bytes
            num_pages = min(num_pages, max(default_cpu_pages, pages_per_context))

    max_fitting_len = (num_pages - layout.num_ring_pages) * layout.block_size
    is_usable = max_fitting_len >= _MIN_MODEL_LEN
    if max_fitting_len < max_model_len and (config.max_model_len or not is_usable):
        kv_bytes = requested_kv_bytes or num_pages * layout.page_bytes
        advice = f"; max_model_len={max_fitting_len} would fit" if is_usable else ""
        raise ConfigError(
            f"too little memory for the cache: it has {format_bytes(kv_bytes)}, and {max_model_len} tokens need "
            f"{format_bytes(pages_per_context * layout.page_bytes)}{advice}"
        )
    return MemoryPlan(
        max_model_len=min(max_model_len, max_fitting_len), num_pages=num_pages, scratch_bytes=scratch_bytes
    )


def _estimate_activation_bytes(
    architecture: Architecture, resolved_config: ResolvedConfig, num_tokens: int, num_seqs: int
) -> int:
    """Returns an upper bound on the activations that the model or the drafter holds at any time in a step."""
    drafter_shape = resolved_config.drafter_shape
    dtype_bytes = resolved_config.dtype.itemsize
    bytes_per_token = architecture.scratch_bytes_per_token(dtype_bytes)
    model_bytes = num_tokens * bytes_per_token
    if not drafter_shape:
        return model_bytes

    # Room for three copies covers the auxiliary hidden states, their concatenation and the matmul's temporaries.
    model_bytes += 3 * num_tokens * drafter_shape.aux_hidden_size * dtype_bytes
    # The drafter runs after the model has freed its scratch. Each of its tokens is allowed twice the usual amount.
    drafter_bytes = 2 * num_seqs * drafter_shape.tokens_per_pass * bytes_per_token
    return max(model_bytes, drafter_bytes)


def _estimate_drafter_bytes(architecture: Architecture, resolved_config: ResolvedConfig, num_seqs: int) -> int:
    """Returns an upper bound on what a drafter's pass allocates."""
    drafter_shape = resolved_config.drafter_shape
    if drafter_shape is None:
        return 0
    activation_bytes = _estimate_activation_bytes(architecture, resolved_config, num_tokens=0, num_seqs=num_seqs)
    num_logits_rows = num_seqs * (min(resolved_config.num_speculative_tokens, drafter_shape.tokens_per_pass) + 1)
    logits_bytes = _estimate_logits_bytes(architecture, resolved_config, num_samples=0, num_extra_rows=num_logits_rows)
    return activation_bytes + logits_bytes + _MATMUL_SCRATCH_BYTES


def _estimate_logits_bytes(
    architecture: Architecture, resolved_config: ResolvedConfig, num_samples: int, num_extra_rows: int
) -> int:
    """Returns the size of a step's logits, and of the temporary rows of logits that exist beside them."""
    if resolved_config.parallel_rank.tp.num_ranks > 1:
        # The shards of the logits are all-gathered, and then copied into vocabulary order.
        num_extra_rows *= 3
    return torch.float32.itemsize * architecture.vocab_size * (num_samples + num_extra_rows)


def _estimate_table_bytes(architecture: Architecture, resolved_config: ResolvedConfig, max_model_len: int) -> int:
    """Returns the size of the page table and of the large tensors in `SamplerState`."""
    vocab_size = architecture.vocab_size
    num_rows = resolved_config.max_num_seqs + 1  # Each sequence index has a row, and the last row is for padding.
    page_table_bytes = num_rows * page_table_width(resolved_config.layout, max_model_len) * torch.int32.itemsize

    # Each vocabulary entry has an int32 in `token_history`, a float32 in `logit_bias`, and float16 `draft_logits`.
    bytes_per_vocab_entry = torch.int32.itemsize + torch.float32.itemsize
    if resolved_config.use_probabilistic_drafts:
        bytes_per_vocab_entry += torch.float16.itemsize * resolved_config.num_speculative_tokens
    sampler_bytes = num_rows * vocab_size * bytes_per_vocab_entry

    # A grammar bitmask has a bit for each token, and is padded to a whole int32.
    max_num_samples = resolved_config.max_num_seqs * (1 + resolved_config.num_speculative_tokens)
    bitmask_bytes = max_num_samples * (vocab_size // 8 + torch.int32.itemsize)
    return page_table_bytes + sampler_bytes + bitmask_bytes


def _add_allocator_slack(num_bytes: int) -> int:
    """Adds a quarter, because the blocks of torch's GPU allocator do not pack perfectly."""
    return num_bytes * 5 // 4


def _describe_shortage(
    config: EngineConfig,
    resolved_config: ResolvedConfig,
    *,
    budget_bytes: int,
    weight_bytes: int,
    scratch_bytes: int,
    kv_bytes: int,
) -> str:
    """Says how much memory is missing, and names only the options that could help."""
    device = resolved_config.device
    is_kv_size_given = bool(config.kv_cache_memory_bytes)
    missing_bytes = weight_bytes + scratch_bytes + kv_bytes - budget_bytes
    limit = ""
    if config.gpu_memory_utilization and device.type == "cuda" and not is_kv_size_given:
        limit = f" within gpu_memory_utilization={config.gpu_memory_utilization}"

    message = (
        f"too little memory on {device}: the engine needs {format_bytes(weight_bytes)} for weights, "
        f"{format_bytes(scratch_bytes)} for scratch and {format_bytes(kv_bytes)} for the cache, "
        f"but {format_bytes(budget_bytes)} is available{limit}, so {format_bytes(missing_bytes)} is missing"
    )
    if config.expert_cache_bytes:
        message += "; the weights shrink with expert_cache_bytes"
    elif weight_bytes > budget_bytes:
        message += f"; {format_weights_advice(resolved_config)}"
    if is_kv_size_given:
        message += "; the cache shrinks with kv_cache_memory_bytes"
    unavoidable_bytes = weight_bytes if is_kv_size_given else weight_bytes + kv_bytes
    if unavoidable_bytes < budget_bytes:
        message += "; scratch shrinks with max_num_seqs, max_num_batched_tokens and the number of drafts"
    if device.type == "cpu" and format_ulimit_advice():
        message += f"; change a setting{format_ulimit_advice()}"
    return message
