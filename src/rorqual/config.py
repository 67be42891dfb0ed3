"""The engine's options: one frozen record, from which `LLM` keywords and command-line flags derive."""

import re
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from rorqual.errors import ConfigError
from rorqual.sizes import parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Bytes = Annotated[int, msgspec.Meta(ge=1, le=2**60)]
Ranks = Annotated[int, msgspec.Meta(ge=1, le=256)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


# Keys of vLLM's `speculative_config` that choose how drafts are made, placed or verified, with the values that each may
# have. None of these changes the output's distribution, so they are checked and then have no effect.
IGNORED_SPECULATIVE_KEYS: dict[str, Any] = {
    "rejection_sample_method": Literal["standard", "block", "strict", "probabilistic"],
    "acceptance_method": Literal["rejection_sampler"],
    "enable_adaptive_verification": bool,
    "num_speculative_tokens_per_batch_size": list[tuple[int, int, int]],
    "disable_by_batch_size": Count,
    "max_model_len": Count,
    "draft_temperature_scale": Annotated[float, msgspec.Meta(ge=0)],
    "dspark_draft_topk": Count,
    "xpress_topc": int,
    "parallel_drafting": bool,
    "index_share_for_mtp_iteration": bool,
    "use_local_argmax_reduction": bool,
    "disable_padded_drafter_batch": bool,
    "prefill_skip_draft_verification": bool,
    "prefill_context_kv_only": bool,
    "enforce_eager": bool,
    "draft_tensor_parallel_size": Count,
    "draft_decode_context_parallel_size": Count,
    "draft_enable_eplb": bool,
    "attention_backend": str,
    "moe_backend": str,
    "kv_cache_dtype": str,
    "quantization": str,
    "draft_lm_head_quantization": str,
    "draft_load_config": dict[str, Any],
    "revision": str,
    "code_revision": str,
    # These tune methods that are refused when chosen.
    "suffix_decoding_max_tree_depth": int,
    "suffix_decoding_max_cached_requests": int,
    "suffix_decoding_corpus_tokens": int,
    "suffix_decoding_max_spec_factor": float,
    "suffix_decoding_min_token_prob": float,
    "fly_window_size": int,
    "fly_entropy_threshold": float,
    "fly_entropy_top_k": int,
}
_LOSSY_ACCEPTANCE = "synthetic", "fly", "typical_acceptance_sampler"


class SpeculativeConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of `speculative_config` that have an effect."""

    method: Literal["mtp", "dspark", "ngram"]
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=64)]
    prompt_lookup_min: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    prompt_lookup_max: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    draft_sample_method: Literal["probabilistic", "greedy"] = "probabilistic"
    min_confidence: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0

    def __post_init__(self) -> None:
        for key, method in ("prompt_lookup_min", "ngram"), ("prompt_lookup_max", "ngram"), ("min_confidence", "dspark"):
            if getattr(self, key) and self.method != method:
                raise ValueError(f"{key} is for the method {method}")
        if self.ngram_range[0] > self.ngram_range[1]:
            raise ValueError("prompt_lookup_min exceeds prompt_lookup_max")

    @property
    def ngram_range(self) -> tuple[int, int]:
        """The shortest and the longest n-gram."""
        longest = self.prompt_lookup_max or max(self.prompt_lookup_min or 0, 5)
        return self.prompt_lookup_min or min(longest, 2), longest

    @property
    def uses_weights(self) -> bool:
        return self.method != "ngram"

    @property
    def samples_drafts(self) -> bool:
        return self.uses_weights and self.draft_sample_method == "probabilistic"


@dataclass(frozen=True)
class EngineConfig:
    """`None` leaves a choice to the engine, which makes it from the model and the device and logs it."""

    model: str = _option(DEFAULT_MODEL, "a Hugging Face model id or a folder")
    revision: str | None = _option(None, "branch, tag or commit of a model id")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option(
        "auto", "type of activations; auto is the checkpoint's, but float32 for unquantised weights on a CPU"
    )
    device: str = _option("auto", "auto, cpu, cuda or cuda:N")
    seed: Seed = _option(0, "seeds random weights, and requests that bring no seed")
    load_format: Literal["auto", "safetensors", "dummy"] = _option(
        "auto", "dummy makes random weights from config.json alone"
    )
    hf_overrides: dict[str, Any] | None = _option(None, "JSON object that replaces keys of config.json")
    skip_tokenizer_init: bool = _option(False, "load no tokenizer: prompts and outputs are token ids")
    max_model_len: Count | None = _option(
        None, "most tokens in a prompt plus its output; default: the model's limit, or as many as fit"
    )
    max_num_seqs: Count | None = _option(
        None, "most sequences in one step; default: 256 on a GPU that holds the whole model, and otherwise 64"
    )
    max_num_batched_tokens: Count | None = _option(
        None, "most tokens in one step; default: 8192 on a GPU, 512 on a CPU"
    )
    max_logprobs: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = _option(
        20, "most alternatives that a request may ask for at each position; -1 is all"
    )
    gpu_memory_utilization: Fraction | None = _option(
        None, "share of the GPU's memory that the engine may use; default: 0.92, or up to 0.99 if the model needs it"
    )
    kv_cache_memory_bytes: Bytes | None = _option(
        None, "size of the cache, such as 8G; takes precedence over gpu_memory_utilization"
    )
    block_size: Count | None = _option(None, "tokens in a cache page; default: 256 for DeepSeek, 16 for Llama")
    swa_block_size: Literal[32, 64, 128, None] = _option(
        None, "DeepSeek's window rings hold a multiple of this many rows: 32, 64 (the default) or 128"
    )
    prefix_match_unit: Count | None = _option(
        None, "prefix hits are multiples of this many tokens; default: 32, or its common divisor with the block size"
    )
    enable_prefix_caching: bool = _option(True, "reuse the cache between requests that start alike")
    async_scheduling: bool | None = _option(None, "schedule the next step while this one runs; default: on a GPU")
    enforce_eager: bool = _option(False, "use no CUDA graphs")
    cudagraph_capture_sizes: tuple[Count, ...] | None = _option(None, "further sizes of step to capture, in tokens")
    max_cudagraph_capture_size: Count | None = _option(
        None, "capture no step of more tokens, except the largest of each kind, which covers the rest"
    )
    swa_bounded_replay: bool = _option(False, "V4.1 only: DeepSeek's approximate, faster prefill and prefix hits")
    speculative_config: dict[str, Any] | None = _option(
        None, "method (dspark, mtp or ngram) and num_speculative_tokens, as JSON"
    )
    tensor_parallel_size: Ranks = _option(1, "ranks that share each token's heads")
    enable_expert_parallel: bool | None = _option(
        None, "give each rank whole experts, rather than a slice of each. Default: only if slices would need padding"
    )
    prefill_context_parallel_size: Ranks = _option(1, "groups of ranks that share a prefill's tokens")
    cp_strategy: Literal["interleave", "zigzag"] = _option("interleave", "how those tokens are dealt out")
    indexer_prefill: Literal["auto", "paged", "gathered"] = _option(
        "auto", "whether the indexer reads a prompt's keys through the page table, or gathers them first"
    )
    indexer_gather_work: Bytes = _option(1 << 18, "auto gathers from this many rows times keys on a rank")
    indexer_scratch_bytes: Bytes = _option(512 << 20, "most memory for the indexer's scores")
    expert_cache_bytes: Bytes | None = _option(
        None, "GPU memory for routed experts, such as 100G; the rest stay in host memory. Default: as much as fits"
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            given = getattr(self, option.name)
            if given is None and option.name != "model":
                given = option.default
            try:
                value = msgspec.convert(_plain(option.name, given), option.type)
            except msgspec.ValidationError as error:
                choices = [str(choice) for choice in get_args(option.type) if get_origin(option.type) is Literal]
                reason = f"expected {', '.join(choices[:-1])} or {choices[-1]}" if choices else error
                raise ConfigError(f"{option.name}={given!r} is invalid: {reason}") from None
            object.__setattr__(self, option.name, value)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise ConfigError(f"device={self.device!r} is invalid: expected auto, cpu, cuda or cuda:N")
        _ = self.speculation

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.prefill_context_parallel_size

    @property
    def speculation(self) -> SpeculativeConfig | None:
        if not self.speculative_config:
            return None
        given = {key: value for key, value in self.speculative_config.items() if value is not None}
        if given.get("model") in ("ngram", "[ngram]"):
            given.setdefault("method", given.pop("model").strip("[]"))
        if given.get("model") == self.model:
            del given["model"]
        _check_draft_keys(given)
        given = {key: value for key, value in given.items() if key not in IGNORED_SPECULATIVE_KEYS}
        if isinstance(method := given.get("method"), str):
            given["method"] = method = _METHOD_ALIASES.get(method.lower(), method.lower())
            if method in _USUAL_DRAFTS:
                given.setdefault("num_speculative_tokens", _USUAL_DRAFTS[method])
        try:
            return msgspec.convert(given, SpeculativeConfig)
        except msgspec.ValidationError as error:
            methods = "; the methods are dspark, mtp and ngram" if re.search(r"[`.]method`", str(error)) else ""
            raise ConfigError(f"speculative_config is invalid: {error}{methods}") from None


_METHOD_ALIASES = {"deepseek_mtp": "mtp", "ngram_gpu": "ngram"}
_USUAL_DRAFTS = {"mtp": 1, "dspark": 5}  # what DeepSeek trained them for
_SAFETENSORS_READERS = "fastsafetensors", "instanttensor", "runai_streamer"  # vLLM's other ways to read the same files
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _check_draft_keys(given: dict[str, Any]) -> None:
    """Checks the keys of vLLM's that `Speculation` lacks."""
    for key, value in given.items():
        is_lossy = key in ("rejection_sample_method", "acceptance_method") and value in _LOSSY_ACCEPTANCE
        if is_lossy or key.startswith("synthetic_acceptance_"):
            reason = "it accepts drafts that the model would reject, which changes the output"
            raise ConfigError(f"speculative_config: {key}={value!r} is not supported: {reason}")
        if key in ("model", "subfolder"):
            reason = "the drafter comes from the served checkpoint"
            raise ConfigError(f"speculative_config: {key}={value!r} is not supported: {reason}")
        try:
            msgspec.convert(value, IGNORED_SPECULATIVE_KEYS.get(key, Any))
        except msgspec.ValidationError as error:
            raise ConfigError(f"speculative_config: {key}={value!r} is invalid: {error}") from None


def _plain(name: str, value: Any) -> Any:
    """Accept what vLLM accepts: paths, torch's own objects, sizes with a suffix, and -1 for "as many as fit"."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        value = int(value)  # NumPy's too
    elif isinstance(value, float) and name.endswith("_bytes") and value.is_integer():
        value = int(value)
    if name == "swa_block_size" and str(value).lower() == "none":
        return None
    if name == "load_format" and value in _SAFETENSORS_READERS:
        return "safetensors"
    if name == "max_logprobs" and value == -1:
        return 2**31 - 1
    if name in ("model", "device") and value is not None:
        return str(value)
    if name == "dtype":
        text = str(value).lower().removeprefix("torch.")
        return _DTYPE_ALIASES.get(text, text)
    if isinstance(value, str) and (name.endswith("_bytes") or name in ("max_model_len", "max_num_batched_tokens")):
        value = parse_size(value)
        if isinstance(value, str) and name.endswith("_bytes"):
            raise ConfigError(f"{name}={value[:40]!r} is not a size, such as 80G")
    return None if name == "max_model_len" and value in (-1, "auto") else value
