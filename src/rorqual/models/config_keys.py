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

Fixed = Mapping[str, tuple[Any, ...]]  # the values that the engine implements; null always counts as absent
KeyPath = tuple[str, ...]

_LABEL = re.compile(r"^_|(^|_)(version|producer|comment|description|notes?|source|license|author|by|at)$")
_MATHS = re.compile(
    r"quant|algo|method|mode|scheme|strategy|type|fmt|format|layout|pack|precision|bit|scal|round|group|block|cache|"
    r"act|weight|expert|spars|rot|transform|rope|theta|base|freq|factor|style"
)
_MOST_NAMED = 8

# Variants that other families have, and that converted or experimental checkpoints carry under our families' names.
FOREIGN_KEYS: Fixed = {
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
class Keys:
    """What a family makes of the keys of one JSON object."""

    read: Collection[str]
    fixed: Fixed = field(default_factory=dict)
    harmless: Collection[str] | None = None  # the only other keys that are accepted; None accepts any
    objects: Mapping[str, "Keys"] = field(default_factory=dict)

    def paths(self) -> Iterator[KeyPath]:
        for key in *self.read, *self.fixed, *(self.harmless or ()), *self.objects:
            yield (key,)
        for key, inner in self.objects.items():
            yield from ((key, *path) for path in inner.paths())


def check_keys(raw: Mapping[str, Any], keys: Keys) -> None:
    faults = list(_unsupported(raw, keys, ""))
    if faults:
        more = f" and {len(faults) - _MOST_NAMED} more keys" if len(faults) > _MOST_NAMED else ""
        named = ", ".join(faults[:_MOST_NAMED])
        raise CheckpointError(f"config.json is not supported: this engine does not implement {named}{more}")


def _unsupported(raw: Mapping[str, Any], keys: Keys, prefix: str) -> Iterator[str]:
    # Fixed keys come first, since they name the cause best.
    for key in sorted(raw, key=lambda key: key not in keys.fixed):
        value = raw[key]
        if value is None:
            continue
        if key in keys.fixed:
            accepted = value in keys.fixed[key]
        elif key in keys.objects:
            accepted = True
            if isinstance(value, Mapping):
                yield from _unsupported(value, keys.objects[key], f"{prefix}{key}.")
        else:
            accepted = key in keys.read or keys.harmless is None or key in keys.harmless or _is_label(key, value)
        if not accepted:
            yield f"{prefix}{key} = {_shown(value)}"


def _is_label(key: str, value: Any) -> bool:
    """It has a label's name, or it is text under a name that says nothing of maths."""
    return bool(_LABEL.search(key)) or (isinstance(value, str) and not _MATHS.search(key.lower()))


def require_same(key: str, value: Any, other_key: str, other_value: Any) -> None:
    """For two keys that state one setting. Obeying either would ignore the other."""
    if value != other_value:
        both = f"{key} = {_shown(value)} contradicts {other_key} = {_shown(other_value)}"
        raise CheckpointError(f"config.json is invalid: {both}; keep one of them")


def check_overrides(overrides: Mapping[str, Any], stored: Mapping[str, Any], keys: Keys) -> None:
    """Both are free of `text_config`. At any depth, a key must be in the file or be one that the family knows."""
    known = {*keys.paths(), *_paths(stored)}
    objects = {path[:-1] for path in known}
    for path in _paths(overrides):
        if path not in known and path[:-1] in objects:
            nearest = max(sorted(known), key=lambda other: _likeness(path, other))
            unknown = f"{_placed(path)} is neither a key of config.json nor one that the engine reads"
            raise ConfigError(f"hf_overrides: {unknown}; did you mean {_placed(nearest)}?")


def _paths(raw: Mapping[str, Any]) -> Iterator[KeyPath]:
    for key, value in raw.items():
        yield (str(key),)
        if isinstance(value, Mapping):
            yield from ((str(key), *path) for path in _paths(value))


def _likeness(path: KeyPath, other: KeyPath) -> tuple[float, bool]:
    """By spelling, and then by whether the two keys lie in the same object."""
    last = path[-1].rpartition(".")[2][:100].lower()
    return SequenceMatcher(None, last, other[-1]).ratio(), path[:-1] == other[:-1]


def _placed(path: KeyPath) -> str:
    return " inside ".join(repr(key[:100]) for key in reversed(path))


def _shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."
