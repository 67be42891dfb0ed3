"""Makes sure that no key of config.json or of an override changes the maths without being obeyed or refused.

A key is one of three kinds. It is *read* if a field takes its value. It is *fixed* if the engine implements only some
of its values, and any other is refused. Every other key is taken to describe the file, except inside the objects for
RoPE and quantisation, where nearly every key changes the maths and so an unknown one must be a label.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

from rorqual.errors import CheckpointError, ConfigError

SupportedValues = Mapping[str, tuple[Any, ...]]  # the values that the engine implements; null always counts as absent
KeyPath = tuple[str, ...]

_METADATA_KEY = re.compile(r"^_|(^|_)(version|producer|comment|description|notes?|source|license|author|by|at)$")
_NUMERICS_KEY = re.compile(
    r"quant|algo|method|mode|scheme|strategy|type|fmt|format|layout|pack|precision|bit|scal|round|group|block|cache|"
    r"act|weight|expert|spars|rot|transform|rope|theta|base|freq|factor|style"
)
_MAX_KEYS_IN_ERROR = 8

# Variants that other families have, and that converted or experimental checkpoints carry under our families' names.
FOREIGN_KEYS: SupportedValues = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "per_layer_config": ({}, []),
    "attention_chunk_size": (),
    "sparse_attention_config": ({},),
    "sliding_window_pattern": (),
    "interleaved_sliding_window": (),
    "alibi": (False,),
    "use_alibi": (False,),
    "use_logn_attn": (False,),
    "use_dynamic_ntk": (False,),
    "no_rope_layers": ([],),
    "no_rope_layer_interval": (0,),
    "rope_local_base_freq": (),
    "rope_ratio": (1,),
    "rotary_pct": (1,),
    "llama_4_scaling": ({},),
    "attn_temperature_tuning": (False,),
    "use_qk_norm": (False,),
    "qk_norm": (False,),
    "clip_qkv": (),
    "query_pre_attn_scalar": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "scale_emb": (1,),
    "scale_depth": (),
    "scale_embedding": (False,),
    "parallel_attn": (False,),
    "use_parallel_residual": (False,),
    "hidden_activation": ("silu",),
    "compression_config": ({},),
    "quantization": ({},),
}


@dataclass(frozen=True)
class KeyRules:
    """What a family makes of the keys of one JSON object."""

    read: Collection[str]
    restricted: SupportedValues = field(default_factory=dict)
    ignored: Collection[str] | None = None  # the only other keys that are accepted; None accepts any
    nested: Mapping[str, "KeyRules"] = field(default_factory=dict)

    def iter_paths(self) -> Iterator[KeyPath]:
        for key in *self.read, *self.restricted, *(self.ignored or ()), *self.nested:
            yield (key,)
        for key, inner in self.nested.items():
            yield from ((key, *path) for path in inner.iter_paths())


def check_keys(raw: Mapping[str, Any], keys: KeyRules) -> None:
    faults = list(_find_unsupported(raw, keys, ""))
    if faults:
        more = f" and {len(faults) - _MAX_KEYS_IN_ERROR} more keys" if len(faults) > _MAX_KEYS_IN_ERROR else ""
        named = ", ".join(faults[:_MAX_KEYS_IN_ERROR])
        raise CheckpointError(f"config.json is not supported: this engine does not implement {named}{more}")


def _find_unsupported(raw: Mapping[str, Any], keys: KeyRules, prefix: str) -> Iterator[str]:
    # Fixed keys come first, since they name the cause best.
    for key in sorted(raw, key=lambda key: key not in keys.restricted):
        value = raw[key]
        if value is None:
            continue
        if key in keys.restricted:
            accepted = value in keys.restricted[key]
        elif key in keys.nested:
            accepted = True
            if isinstance(value, Mapping):
                yield from _find_unsupported(value, keys.nested[key], f"{prefix}{key}.")
        else:
            accepted = key in keys.read or keys.ignored is None or key in keys.ignored or _is_metadata(key, value)
        if not accepted:
            yield f"{prefix}{key} = {_format_value(value)}"


def _is_metadata(key: str, value: Any) -> bool:
    """It has a label's name, or it is text under a name that says nothing of maths."""
    return bool(_METADATA_KEY.search(key)) or (isinstance(value, str) and not _NUMERICS_KEY.search(key.lower()))


def require_same(key: str, value: Any, other_key: str, other_value: Any) -> None:
    """For two keys that state one setting. Obeying either would ignore the other."""
    if value != other_value:
        both = f"{key} = {_format_value(value)} contradicts {other_key} = {_format_value(other_value)}"
        raise CheckpointError(f"config.json is invalid: {both}; keep one of them")


def check_overrides(overrides: Mapping[str, Any], stored: Mapping[str, Any], keys: KeyRules) -> None:
    """Both are free of `text_config`. At any depth, a key must be in the file or be one that the family knows."""
    known = {*keys.iter_paths(), *_iter_paths(stored)}
    objects = {path[:-1] for path in known}
    for path in _iter_paths(overrides):
        if path not in known and path[:-1] in objects:
            nearest = max(sorted(known), key=lambda other: _compute_similarity(path, other))
            unknown = f"{_format_path(path)} is neither a key of config.json nor one that the engine reads"
            raise ConfigError(f"hf_overrides: {unknown}; did you mean {_format_path(nearest)}?")


def _iter_paths(raw: Mapping[str, Any]) -> Iterator[KeyPath]:
    for key, value in raw.items():
        yield (str(key),)
        if isinstance(value, Mapping):
            yield from ((str(key), *path) for path in _iter_paths(value))


def _compute_similarity(path: KeyPath, other: KeyPath) -> tuple[float, bool]:
    """By spelling, and then by whether the two keys lie in the same object."""
    last = path[-1].rpartition(".")[2][:100].lower()
    return SequenceMatcher(None, last, other[-1]).ratio(), path[:-1] == other[:-1]


def _format_path(path: KeyPath) -> str:
    return " inside ".join(repr(key[:100]) for key in reversed(path))


def _format_value(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."
