"""Settles the options that depend on the model or the machine."""

import hashlib
import math
from dataclasses import dataclass

import msgspec
import torch

from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.kv_cache.layout import KVCacheLayout, build_layout
from rorqual.models.drafters import ngram
from rorqual.models.interface import Architecture, DrafterShape
from rorqual.parallel.rank import ParallelRank
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.capture_sizes import CaptureSizes, compute_capture_sizes
from rorqual.runner.indexer_plan import IndexerPlan
from rorqual.runner.toolchain import check_toolchain

_MIN_CAPABILITY_QUANTIZED = (8, 9)  # the first with FP8 tensor cores
_MIN_CAPABILITY_UNQUANTIZED = (8, 0)  # and with bfloat16 ones
# A chat's next turn often lacks the last few tokens of this turn's prompt, such as the marker that opens its thinking.
_PROMPT_TAIL_LEN = 8


@dataclass(frozen=True)
class ResolvedConfig:
    device: torch.device
    dtype: torch.dtype
    layout: KVCacheLayout
    swa_block_size: int  # 0: the model has no window rings
    prefix_match_unit: int  # 0: no prefix caching
    bounded_replay_len: int  # tokens that a hit runs again; 0: hits are exact
    max_model_len: int  # the memory plan lowers it, unless the user chose it
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    async_scheduling: bool
    num_speculative_tokens: int
    drafter_shape: DrafterShape | None  # the checkpoint's, if that is used
    use_probabilistic_drafts: bool
    capture_sizes: CaptureSizes  # what a GPU captures
    parallel_rank: ParallelRank
    cp_strategy: str
    indexer_plan: IndexerPlan | None
    config_hash: str  # of what decides the bytes in the cache: the model, the float type, geometry and drafter


def resolve_config(
    config: EngineConfig, architecture: Architecture, stored_dtype: str, device: torch.device, rank: int = 0
) -> ResolvedConfig:
    """Arithmetic alone: the device need not be present."""
    on_gpu = device.type == "cuda"
    dtype = _resolve_dtype(config.dtype, architecture, stored_dtype, on_gpu)
    max_length = config.max_model_len or architecture.max_position_embeddings
    if max_length > architecture.max_position_embeddings:
        limit = architecture.max_position_embeddings
        raise ConfigError(f"max_model_len={max_length} exceeds the model's max_position_embeddings of {limit}")
    speculation = config.speculation
    drafts = speculation.num_speculative_tokens if speculation else 0
    drafter = architecture.drafter_shape if speculation and speculation.uses_weights else None
    max_sequences, max_tokens = resolve_batch_limits(config, on_gpu, drafts)
    max_tokens = min(max_tokens, max_sequences * max(max_length, 1 + drafts))
    if config.swa_bounded_replay and not architecture.bounded_replay_len:
        raise ConfigError("swa_bounded_replay is for DeepSeek V4.1; leave it out")
    replay = architecture.bounded_replay_len if config.swa_bounded_replay else 0
    block_size, window_block, unit = _resolve_block_sizes(config, architecture)
    # When a sequence stops, up to two steps' drafts lie beyond its last token.
    rewind = unit + max(_PROMPT_TAIL_LEN, 2 * drafts) if unit and not replay else 0
    state = architecture.cache_specs(dtype.itemsize, window_block, drafter.num_layers if drafter else 0)
    layout = build_layout(
        {**state, **ngram.CACHE_SPECS} if drafts and not drafter else state, block_size, rewind, drafts
    )
    drafting = (speculation.method, drafts) if speculation else ()
    identity = msgspec.json.encode((architecture, str(dtype), block_size, window_block, *drafting), order="sorted")
    return ResolvedConfig(
        device,
        dtype,
        layout,
        window_block,
        unit,
        replay,
        max_length,
        max_sequences,
        max_tokens,
        min(config.max_logprobs, architecture.vocab_size),
        on_gpu if config.async_scheduling is None else config.async_scheduling,
        drafts,
        drafter,
        bool(speculation and speculation.samples_drafts),
        compute_capture_sizes(config, max_sequences, max_tokens, drafts),
        architecture.build_parallel_rank(config, rank),
        config.cp_strategy,
        IndexerPlan.from_config(config, *architecture.indexer_shape) if architecture.indexer_shape else None,
        hashlib.sha256(identity).hexdigest()[:16],
    )


def resolve_batch_limits(config: EngineConfig, on_gpu: bool, drafts: int) -> tuple[int, int]:
    """Sequences and tokens in a step. Every sequence must be able to decode in every step."""
    sequences, width = config.max_num_seqs or (256 if on_gpu else 64), 1 + drafts
    usual = 8192 if on_gpu else 512
    tokens = config.max_num_batched_tokens or max(usual, sequences * width + usual // 2)  # prompts keep a share
    if tokens < width:
        raise ConfigError(f"max_num_batched_tokens={tokens} cannot hold one token and its {drafts} drafts")
    return min(sequences, tokens // width), tokens


def find_device(name: str, architecture: Architecture, venue: Rendezvous | None = None) -> torch.device:
    """The ranks of a machine take a GPU each, unless the name has an index."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    venue, count = venue or Rendezvous(), torch.cuda.device_count()
    if ":" not in name and 0 < count < venue.local_world_size:
        raise ConfigError(
            f"{venue.local_world_size} ranks need a GPU each, and there are {count}; with cuda:0 they share one"
        )
    index = int(name.partition(":")[2] or venue.local_rank)
    if index >= count:
        raise ConfigError(f"device={name!r}: torch {torch.__version__} sees {count} CUDA devices")
    if torch.version.hip:
        raise ConfigError(
            f"{torch.cuda.get_device_name(index)} is not supported: the kernels need an NVIDIA GPU; device='cpu' works"
        )
    oldest = min_compute_capability(architecture)
    if torch.cuda.get_device_capability(index) < oldest:
        needs = "this model needs compute capability {}.{}".format(*oldest)
        raise ConfigError(f"{torch.cuda.get_device_name(index)} is too old: {needs}; device='cpu' works")
    check_toolchain()
    architecture.check_kernel_support()
    return torch.device("cuda", index)


def min_compute_capability(architecture: Architecture) -> tuple[int, int]:
    """The lowest compute capability that runs this model."""
    return _MIN_CAPABILITY_QUANTIZED if architecture.is_quantized else _MIN_CAPABILITY_UNQUANTIZED


def _resolve_dtype(name: str, architecture: Architecture, stored: str, on_gpu: bool) -> torch.dtype:
    if name == "auto":
        if architecture.is_quantized:
            name = "bfloat16"
        else:  # few CPUs multiply 16-bit floats quickly
            name = stored if on_gpu and stored in ("bfloat16", "float16") else "float32"
    if name == "float16" and architecture.has_window_rings:
        raise ConfigError("dtype='float16' lacks the range that DeepSeek models need; use bfloat16 or float32")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _resolve_block_sizes(config: EngineConfig, architecture: Architecture) -> tuple[int, int, int]:
    """Tokens in a page, rows in a block of a window ring, and tokens in a unit of a prefix hit."""
    block, multiple = config.block_size or architecture.default_block_size, architecture.block_size_multiple
    if block % multiple:
        examples = ", ".join(str(size) for size in (64, 128, 256) if size % multiple == 0)
        raise ConfigError(
            f"block_size={block} must be a multiple of {multiple}, the compression ratio, such as {examples}"
        )
    if config.swa_block_size and not architecture.has_window_rings:
        raise ConfigError(
            f"swa_block_size={config.swa_block_size} is for DeepSeek V4 and V4.1; leave it out, or use None"
        )
    window_block = (config.swa_block_size or 64) if architecture.has_window_rings else 0
    # Without prefix caching only the block matters. A hit must not split a run that bounded replay cannot restore.
    span = math.gcd(block, window_block if config.enable_prefix_caching else 0)
    step = min(multiple, 4 if architecture.bounded_replay_len else 2)
    unit = config.prefix_match_unit or math.gcd(32, span)
    if span % unit or unit % step:
        sizes = f"block_size={block}" + (f" and swa_block_size={window_block}" if window_block else "")
        fitting = ", ".join(str(size) for size in range(step, min(span, 1024) + 1, step) if span % size == 0)
        raise ConfigError(f"prefix_match_unit={unit} does not fit {sizes}; these would: {fitting}")
    return block, window_block, unit if config.enable_prefix_caching else 0
