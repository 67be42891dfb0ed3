"""Makes sure that every key of config.json or of an override that changes the math is either obeyed or refused.

A key is of one of three kinds:

- It is *read* if the family's config takes its value.
- It is *restricted* if the engine implements only some of its values. Any other value is refused.
- Any other key is assumed to be metadata, and is ignored. The objects for RoPE and quantization are the exception:
  nearly every key in them changes the math, so an unknown one is accepted only if it looks like metadata.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

from rorqual.errors import CheckpointError, ConfigError

# Maps a restricted key to the values that the engine implements. A null counts as absent, so it is always accepted.
SupportedValues = Mapping[str, tuple[Any, ...]]
# A key, preceded by the keys of the objects that contain it.
KeyPath = tuple[str, ...]

_METADATA_KEY = re.compile(r"^_|(^|_)(version|producer|comment|description|notes?|source|license|author|by|at)$")
_NUMERICS_KEY = re.compile(
    r"quant|algo|method|mode|scheme|strategy|type|fmt|format|layout|pack|precision|bit|scal|round|group|block|cache|"
    r"act|weight|expert|spars|rot|transform|rope|theta|base|freq|factor|style"
)
_MAX_KEYS_IN_ERROR = 8
_MAX_KEY_LEN = 100  # A longer key is truncated before it is compared or quoted.
_MAX_VALUE_LEN = 80  # A longer value is truncated before it is quoted.

# These keys select variants of other model families. A converted or experimental checkpoint may have them even though
# it names one of the supported architectures.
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
    """The rules by which a model family accepts or refuses the keys of one JSON object in config.json."""

    read: Collection[str]
    restricted: SupportedValues = field(default_factory=dict)
    # If this is None, every other key is ignored. Otherwise only these keys and metadata are, and the rest are refused.
    ignored: Collection[str] | None = None
    # These are the rules for the keys that hold objects.
    nested: Mapping[str, "KeyRules"] = field(default_factory=dict)

    def iter_paths(self) -> Iterator[KeyPath]:
        """Yields the path of every key that the rules name, at any depth."""
        for key in (*self.read, *self.restricted, *(self.ignored or ()), *self.nested):
            yield (key,)
        for key, nested_rules in self.nested.items():
            for path in nested_rules.iter_paths():
                yield (key, *path)


def check_keys(settings: Mapping[str, Any], rules: KeyRules) -> None:
    """Raises CheckpointError, with the names of the keys, if the rules refuse any of the settings."""
    unsupported = list(_find_unsupported(settings, rules, prefix=""))
    if not unsupported:
        return

    summary = ", ".join(unsupported[:_MAX_KEYS_IN_ERROR])
    if len(unsupported) > _MAX_KEYS_IN_ERROR:
        summary += f" and {len(unsupported) - _MAX_KEYS_IN_ERROR} more keys"
    raise CheckpointError(f"config.json is not supported: this engine does not implement {summary}")


def _find_unsupported(settings: Mapping[str, Any], rules: KeyRules, prefix: str) -> Iterator[str]:
    """Yields `KEY = VALUE` for each refused setting. Restricted keys come first, since they name the cause best."""
    for key in sorted(settings, key=lambda key: key not in rules.restricted):
        value = settings[key]
        if value is None:
            continue

        if key in rules.restricted:
            is_accepted = value in rules.restricted[key]
        elif key in rules.nested:
            is_accepted = True
            if isinstance(value, Mapping):
                yield from _find_unsupported(value, rules.nested[key], f"{prefix}{key}.")
        elif key in rules.read or rules.ignored is None:
            is_accepted = True
        else:
            is_accepted = key in rules.ignored or _is_metadata(key, value)
        if not is_accepted:
            yield f"{prefix}{key} = {_format_value(value)}"


def _is_metadata(key: str, value: Any) -> bool:
    """Returns whether a key has a typical name for metadata, or holds text under a name unrelated to numerics."""
    if _METADATA_KEY.search(key):
        return True
    return isinstance(value, str) and not _NUMERICS_KEY.search(key.lower())


def require_same(key: str, value: Any, other_key: str, other_value: Any) -> None:
    """Refuses two keys that give one setting different values, since obeying either would ignore the other."""
    if value != other_value:
        contradiction = f"{key} = {_format_value(value)} contradicts {other_key} = {_format_value(other_value)}"
        raise CheckpointError(f"config.json is invalid: {contradiction}; keep one of them")


def check_overrides(overrides: Mapping[str, Any], flat_config: Mapping[str, Any], rules: KeyRules) -> None:
    """Raises ConfigError for an override, at any depth, whose key is neither in the file nor in the family's rules.

    `text_config` must be flattened in both mappings. The error suggests the most similar known key.
    """
    known_paths = {*rules.iter_paths(), *_iter_paths(flat_config)}
    # The keys inside an object are checked only if some key of that object is known.
    known_objects = {path[:-1] for path in known_paths}
    for path in _iter_paths(overrides):
        if path not in known_paths and path[:-1] in known_objects:
            suggestion = max(sorted(known_paths), key=lambda known_path: _compute_similarity(path, known_path))
            raise ConfigError(
                f"hf_overrides: {_format_path(path)} is neither a key of config.json nor one that the engine reads; "
                f"did you mean {_format_path(suggestion)}?"
            )


def _iter_paths(settings: Mapping[str, Any]) -> Iterator[KeyPath]:
    """Yields the path of every key in a JSON object, at any depth."""
    for key, value in settings.items():
        yield (str(key),)
        if isinstance(value, Mapping):
            for path in _iter_paths(value):
                yield (str(key), *path)


def _compute_similarity(path: KeyPath, known_path: KeyPath) -> tuple[float, bool]:
    """Returns a sort key that compares two keys by spelling, and then by whether they are in the same object."""
    # A user may have written a whole path as one dotted key.
    key = path[-1].rpartition(".")[2][:_MAX_KEY_LEN].lower()
    spelling_similarity = SequenceMatcher(None, key, known_path[-1]).ratio()
    has_same_parent = path[:-1] == known_path[:-1]
    return spelling_similarity, has_same_parent


def _format_path(path: KeyPath) -> str:
    return " inside ".join(repr(key[:_MAX_KEY_LEN]) for key in reversed(path))


def _format_value(value: Any) -> str:
    text = json.dumps(value, default=str)
    if len(text) <= _MAX_VALUE_LEN:
        return text
    return text[: _MAX_VALUE_LEN - len("...")] + "..."
