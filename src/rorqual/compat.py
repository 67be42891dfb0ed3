"""vLLM's and SGLang's settings that rorqual has no option for. `LLM` and the commands share these tables.

Those that cannot change the output are accepted with a note. The others are accepted only at the values that ask for
what rorqual does anyway. Like any unknown setting, the rest are refused by name.

Names are spelled as keywords. A command's flag is the same with hyphens.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from rorqual.checkpoint.source import read_json, resolve_model
from rorqual.config import IGNORED_SPECULATIVE_KEYS, EngineConfig
from rorqual.errors import ConfigError

logger = logging.getLogger(__name__)

NameFormatter = Callable[[str], str]  # turns a name into the flag or keyword that the user wrote


class RestrictedOption(NamedTuple):
    """A setting that is accepted only at some values.

    `allowed` is a list of values, or for a JSON object a dict of such lists by key. There, None allows any value and
    the key `...` stands for every other key.
    """

    allowed: list[Any] | dict[Any, list[Any] | None]
    reason: str


# Why they are not needed, and their names. One whose flag takes a value ends in `=`.
_UNNEEDED = {
    "the chat format follows from the checkpoint": "reasoning_parser= tool_call_parser= enable_auto_tool_choice "
    "tokenizer_mode= enable_reasoning reasoning_parser_plugin= tool_parser_plugin=",
    "a tool_choice of none always hides the tools": "exclude_tools_when_tool_choice_none",
    "no code from a checkpoint is run": "trust_remote_code code_revision=",
    "only text is served": "language_model_only limit_mm_per_prompt= mm_encoder_tp_mode= mm_processor_cache_gb= "
    "mm_processor_kwargs= mm_processor_cache_type= allowed_local_media_path= allowed_media_domains= skip_mm_profiling",
    "rorqual picks its own kernels and graphs": "compilation_config= optimization_level= kernel_config= "
    "attention_backend= moe_backend= moe_runner_backend= linear_backend= all2all_backend= "
    "enable_flashinfer_autotune disable_flashinfer_autotune disable_custom_all_reduce performance_mode= "
    "guided_decoding_backend= grammar_backend= sparse_indexer_topk_backend= max_seq_len_to_capture= "
    "disable_cascade_attn enable_dbo",
    "rorqual places its own weights, cache and processes": "engram_config= disable_hybrid_kv_cache_manager "
    "prefix_cache_retention_interval= swap_space= swa_full_tokens_ratio= distributed_executor_backend= "
    "api_server_count= renderer_num_workers= safetensors_load_strategy= enable_ep_weight_filter "
    "model_loader_extra_config= prefix_caching_hash_algo= max_parallel_loading_workers= enable_extensible_kv_cache "
    "enable_eplb eplb_config= expert_placement_strategy= disable_async_output_proc",
    "a stream gets each step's tokens at once": "stream_interval=",
    "prompts always run in chunks, and share each step": "enable_chunked_prefill long_prefill_token_threshold=",
    "metrics and cached tokens are always reported": "enable_metrics enable_prompt_tokens_details enable_cache_report",
    "requests are never logged": "disable_log_requests enable_log_requests disable_uvicorn_access_log "
    "uvicorn_log_level= max_log_len=",
    "there are no interactive pages": "disable_fastapi_docs",
    "loading shows a bar only in a terminal or a notebook": "use_tqdm_on_load",
    "no server is started": "served_model_name= disable_log_stats",  # `serve` has flags of its own for these
}
IGNORED_OPTIONS = {name.removesuffix("="): reason for reason, names in _UNNEEDED.items() for name in names.split()}
IGNORED_SWITCHES = {name for names in _UNNEEDED.values() for name in names.split() if not name.endswith("=")}

_FORMATS = "number formats are the checkpoint's, as in DeepSeek's reference code"
_GENERATES = "rorqual only generates text"
_OFFLOADS = "only the expert cache keeps weights in host memory"
RESTRICTED_OPTIONS = {
    "kv_cache_dtype": RestrictedOption(["auto", "fp8", "fp8_e4m3", "fp8_ds_mla"], _FORMATS),
    "quantization": RestrictedOption(["fp8", "deepseek_v4_fp8"], _FORMATS),
    "quantization_config": RestrictedOption({}, _FORMATS),
    "attention_config": RestrictedOption(
        {"use_fp4_indexer_cache": [True], "indexer_kv_dtype": ["auto", "mxfp4"], ...: None}, _FORMATS
    ),
    "pipeline_parallel_size": RestrictedOption([1], "layers are never divided between GPUs: use tensor parallelism"),
    "decode_context_parallel_size": RestrictedOption([1], "every rank holds the whole cache"),
    "nnodes": RestrictedOption([1], "torchrun starts ranks on several machines"),
    "cpu_offload_gb": RestrictedOption([0], _OFFLOADS),
    "offload_group_size": RestrictedOption([0], _OFFLOADS),
    "scheduling_policy": RestrictedOption(["fcfs"], "requests have no priorities"),
    "logprobs_mode": RestrictedOption(["raw_logprobs"], "log-probabilities are the model's own"),
    "chat_template_content_format": RestrictedOption(["auto", "string"], "a chat template gets content as a string"),
    "structured_outputs_config": RestrictedOption(
        {"backend": None, "reasoning_parser": None}, "llguidance enforces every grammar"
    ),
    "reasoning_config": RestrictedOption(
        {"reasoning_parser": None, "reasoning_start_str": ["", "<think>"], "reasoning_end_str": ["", "</think>"]},
        "reasoning lies between <think> and </think>",
    ),
    "runner": RestrictedOption(["auto", "generate"], _GENERATES),
    "task": RestrictedOption(["auto", "generate"], _GENERATES),
    "convert": RestrictedOption(["auto", "none"], _GENERATES),
    "pooler_config": RestrictedOption({}, _GENERATES),
    "override_pooler_config": RestrictedOption({}, _GENERATES),
    "logits_processors": RestrictedOption([[]], "rorqual has no logits processors"),
    "profiler_config": RestrictedOption({}, "profiles come from `rorqual bench`"),
    "kv_transfer_config": RestrictedOption({}, "the cache stays on this engine's GPUs"),
    "model_impl": RestrictedOption(["auto", "vllm"], "rorqual runs its own models"),
    "config_format": RestrictedOption(["auto", "hf"], "the model is described by its config.json"),
    "disable_sliding_window": RestrictedOption([False], "attention is the checkpoint's"),
    "enable_lora": RestrictedOption([False], "rorqual has no LoRA"),
    "enable_sleep_mode": RestrictedOption([False], "rorqual has no sleep mode"),
    "enable_return_routed_experts": RestrictedOption([False], "outputs do not list experts"),
    "return_sampling_mask": RestrictedOption([False], "outputs do not hold sampling masks"),
    "download_dir": RestrictedOption([], "downloads go to $HF_HUB_CACHE"),
}
# These have a meaning here, which `carry_over` gives them.
_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
TRANSLATED_OPTIONS = "tokenizer", "tokenizer_revision", "hf_token", "data_parallel_size", *_SHORTHANDS
OPTION_NAMES = frozenset([*IGNORED_OPTIONS, *RESTRICTED_OPTIONS, *TRANSLATED_OPTIONS])


def apply_compat_options(config: EngineConfig, given: Mapping[str, Any], spell: NameFormatter) -> EngineConfig:
    """Applies the `given` settings, whose names are in `NAMES`. Logs the notes, or raises `ConfigError`."""
    given = {name: value for name, value in given.items() if value is not None}  # None is vLLM's "not chosen"
    notes = defaultdict(list)
    for name in filter(given.__contains__, IGNORED_OPTIONS):
        notes[IGNORED_OPTIONS[name]].append(spell(name))
    for name in filter(given.__contains__, RESTRICTED_OPTIONS):
        check_restricted_option(spell(name), given[name], RESTRICTED_OPTIONS[name])
        notes[RESTRICTED_OPTIONS[name].reason].append(spell(name))
    _check_quantised(config, given, spell)
    _check_source(config, given, spell)
    for name in filter(given.__contains__, ["tokenizer", "tokenizer_revision"]):
        notes["the tokenizer is the model's own"].append(spell(name))
    config = _with_shorthands(config, given, spell)
    for key, value in (config.speculative_config or {}).items():
        if key in IGNORED_SPECULATIVE_KEYS and value is not None:
            notes["rorqual drafts and verifies in its own way"].append(f"{spell('speculative_config')}.{key}")
    for reason, names in notes.items():
        logger.info("Not needed, since %s: %s", reason, ", ".join(names))
    return _without_replicas(_within_draft_block(config), given.get("data_parallel_size", 1), spell)


def check_restricted_option(label: str, value: Any, setting: RestrictedOption) -> None:
    allowed, reason = setting
    if isinstance(allowed, dict):
        if not isinstance(value, Mapping):
            raise ConfigError(f"{label} must be a dict, not {type(value).__name__}")
        for key, item in value.items():
            values = allowed.get(key, allowed.get(..., []))
            if values is not None and item is not None:
                check_restricted_option(f"{label}.{key}", item, RestrictedOption(values, reason))
    elif _plain(value) not in allowed:
        raise ConfigError(f"{label} {value} is not supported: {reason}")


def _plain(value: Any) -> Any:
    """Text from a command line, as the number or the lower-case name that a keyword would have."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    return value.lower()


def _check_quantised(config: EngineConfig, given: Mapping[str, Any], spell: NameFormatter) -> None:
    for name in "kv_cache_dtype", "quantization":
        if _plain(given.get(name, "auto")) == "auto":
            continue
        model = _model_config(config)
        if "deepseek" not in str([model.get("model_type"), model.get("architectures")]).lower():
            raise ConfigError(f"{spell(name)} {given[name]} is not supported: only DeepSeek's models are quantised")


def _check_source(config: EngineConfig, given: Mapping[str, Any], spell: NameFormatter) -> None:
    if os.path.normpath(str(given.get("tokenizer", config.model))) != os.path.normpath(config.model):
        raise ConfigError(f"{spell('tokenizer')} is not supported: put the tokenizer's files in the model's folder")
    if given.get("tokenizer_revision") not in (None, config.revision or "main"):
        label = spell("tokenizer_revision")
        raise ConfigError(f"{label} must equal {spell('revision')}: the tokenizer is the model's own")
    # True asks for the stored token. Any other value is a secret, so the message leaves it out.
    if given.get("hf_token", True) not in (True, os.environ.get("HF_TOKEN")):
        raise ConfigError(f"{spell('hf_token')} is not supported: set $HF_TOKEN, or run `hf auth login`")


def _with_shorthands(config: EngineConfig, given: Mapping[str, Any], spell: NameFormatter) -> EngineConfig:
    speculation = dict(config.speculative_config or {})
    for name in filter(given.__contains__, _SHORTHANDS):
        key = _SHORTHANDS[name]
        if speculation.setdefault(key, given[name]) != given[name]:
            raise ConfigError(f"{spell(name)} contradicts {spell('speculative_config')}.{key}")
    return replace(config, speculative_config=speculation) if speculation else config


def _within_draft_block(config: EngineConfig) -> EngineConfig:
    """vLLM's V4 recipes ask DSpark for 7 drafts, and its block has 5. Fewer drafts change only the speed."""
    speculation = config.speculation
    if speculation is None or speculation.method != "dspark":
        return config
    asked = speculation.num_speculative_tokens
    most = _model_config(config).get("dspark_block_size")
    if not isinstance(most, int) or not 0 < most < asked:
        return config
    logger.warning("num_speculative_tokens=%d is served as %d, the checkpoint's dspark_block_size", asked, most)
    return replace(config, speculative_config={**(config.speculative_config or {}), "num_speculative_tokens": most})


def _without_replicas(config: EngineConfig, replicas: Any, spell: NameFormatter) -> EngineConfig:
    """With expert parallelism, vLLM's replicas are one model over all their GPUs, which tensor ranks can be too."""
    label = spell("data_parallel_size")
    if not isinstance(replicas, Integral) or int(replicas) < 1:
        raise ConfigError(f"{label} must be a whole number of at least 1, not {replicas!r}")
    if int(replicas) == 1:
        return config
    if not config.enable_expert_parallel:
        raise ConfigError(f"{label} is not supported: start one server for each replica")
    ranks = config.tensor_parallel_size * int(replicas)
    logger.warning("%s is served as %s %d: the ranks' caches are copies", label, spell("tensor_parallel_size"), ranks)
    return replace(config, tensor_parallel_size=ranks)


def _model_config(config: EngineConfig) -> dict[str, Any]:
    """config.json and its overrides, with the keys of `text_config` at the top. It fetches no weights."""
    folder = resolve_model(replace(config, load_format="dummy", skip_tokenizer_init=True))
    merged: dict[str, Any] = {}
    for keys in read_json(folder / "config.json"), config.hf_overrides or {}:
        text = keys.get("text_config")
        merged |= keys | (text if isinstance(text, dict) else {})
    return merged
