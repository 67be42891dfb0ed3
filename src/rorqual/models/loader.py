"""From a folder to a model: config.json, then the headers, then the weights."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from rorqual.checkpoint.agreement import require_agreement, tensor_fingerprints
from rorqual.checkpoint.damage import check_files, check_tensor
from rorqual.checkpoint.manifest import Header, Manifest, check_headers, check_names
from rorqual.checkpoint.random import random_tensor
from rorqual.checkpoint.shards import Shards, indexed_headers
from rorqual.checkpoint.source import SHARD_INDEX, read_json
from rorqual.checkpoint.weights import Weights
from rorqual.config import EngineConfig, Speculation
from rorqual.errors import CheckpointError, ConfigError
from rorqual.kv_cache.layout import Layout
from rorqual.models.config_file import flattened, read_architecture, with_overrides
from rorqual.models.drafters.ngram import NgramDrafter
from rorqual.models.interface import Architecture, Drafter, Model
from rorqual.offload.experts.cache import ExpertCache
from rorqual.parallel.mesh import Mesh
from rorqual.parallel.rank import Place
from rorqual.progress import progress_bar

logger = logging.getLogger(__name__)


class Loader:
    """Making one checks everything that can be checked without reading a weight.

    Its architecture and manifest are those of one rank. Until the shards are `downloaded`, it checks the names in
    their index instead of their headers, and cannot load.
    """

    def __init__(self, config: EngineConfig, folder: Path, rank: int = 0, *, downloaded: bool = True) -> None:
        stored = read_json(folder / "config.json")
        raw = with_overrides(stored, config.hf_overrides or {})
        self.architecture = read_architecture(raw, config.max_model_len)
        self.stored_dtype = str(raw.get("dtype") or raw.get("torch_dtype") or "bfloat16")
        self.eos_token_ids = _eos_token_ids(raw, folder, self.architecture.vocab_size)
        self._seed, self._speculation = config.seed, config.speculation
        check_speculation(self._speculation, self.architecture)
        drafts = bool(self._speculation and self._speculation.uses_weights)
        self.halved: set[str] = set()  # by `load`
        self.whole = self.architecture
        self.place = self.whole.place(config, rank)
        self.architecture = self.whole.divided(self.place)
        self._shards = None
        headers: Mapping[str, Header] | None = None
        if config.load_format != "dummy":
            skips_drafter = bool(config.hf_overrides) and not drafts  # an override may have changed its shapes
            wanted = _wanted(self.whole.num_hidden_layers, flattened(stored), skips_drafter)
            if downloaded:
                self._shards = Shards(folder, wanted)
                headers = self._shards.headers
            elif (folder / SHARD_INDEX).exists():
                headers = indexed_headers(folder, wanted)
        self._whole_manifest = self.whole.manifest(headers or {}, drafts)
        if headers is not None:
            check = check_headers if downloaded else check_names
            check(self._whole_manifest, headers)
        self.manifest = self.own_share(self._whole_manifest)

    def own_share(self, specs: Manifest, place: Place | None = None) -> Manifest:
        place = place or self.place
        if place.world.of == 1:
            return specs
        return {name: self.whole.share(name, spec, place) for name, spec in specs.items()}

    def compare_ranks(self, mesh: Mesh) -> None:
        """Raises CheckpointError on every rank unless all hold the same model. It must be their first exchange."""
        if mesh.venue.size == 1:
            return
        values = msgspec.to_builtins(self.whole) | {
            "architectures": type(self.whole).__name__,
            "dtype": self.stored_dtype,
            "load_format": "safetensors" if self._shards else "dummy",
        }
        require_agreement(mesh, values, "config")
        # Ranks that the first one has started read its folder, so only torchrun's can have other files.
        if self._shards is not None and mesh.venue.store is None:
            require_agreement(mesh, tensor_fingerprints(self._shards), "tensor")
            require_agreement(mesh, self.whole.file_fingerprints(self._shards.folder), "file")

    def load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        layout: Layout,
        bounded_replay: bool,
        mesh: Mesh,
        experts: ExpertCache | None = None,
    ) -> tuple[Model, Drafter | None]:
        if self._shards is not None:
            check_files(self._shards, self._whole_manifest)
        total = sum(spec.bytes for spec in self.manifest.values() if spec.loaded and not spec.mapped)
        with progress_bar("Loading weights", total, not mesh.venue.rank) as advance:

            def read(name: str) -> Tensor:
                advance((spec := self.manifest[name]).bytes)
                if self._shards is not None:
                    tensor = self._shards.read(name, spec)
                    check_tensor(self._shards, name, spec, tensor, dtype)
                    return tensor
                whole, (axis, part) = random_tensor(name, spec, self._seed, device), spec.cut
                return whole if part.of == 1 else whole.chunk(part.of, axis)[part.number].clone()

            weights = Weights(self.manifest, read, device, dtype, self._shards, mesh, experts)
            model = self.architecture.build(weights, layout, bounded_replay)
            drafter = self.build_drafter(model, weights, layout)
        self.halved = weights.halved
        if self.halved:
            logger.info("%d matrices are held in float16, and multiplied in float32 by FBGEMM", len(self.halved))
        return model, drafter

    def build_drafter(self, model: Model, weights: Weights, layout: Layout) -> Drafter | None:
        if self._speculation is None:
            return None
        if self._speculation.uses_weights:
            return self.architecture.build_drafter(model, weights, layout, self._speculation)
        return NgramDrafter(layout, self._speculation)


def check_speculation(speculation: Speculation | None, architecture: Architecture) -> None:
    if speculation is None or not speculation.uses_weights:
        return
    own, method, drafts = architecture.drafter_shape, speculation.method, speculation.num_speculative_tokens
    if own is None or own.method != method:
        methods = f"{own.method} or ngram" if own else "ngram"
        raise ConfigError(f"speculative_config: this checkpoint has no {method} drafter; use {methods}")
    if drafts > own.most_drafts:
        limit = f"its {method} drafter gives at most {own.most_drafts}"
        raise ConfigError(
            f"speculative_config: num_speculative_tokens={drafts} is too many for this checkpoint: {limit}"
        )


def _wanted(layers: int, stored: Mapping[str, Any], skips_drafter: bool) -> Callable[[str], bool]:
    """Leaves out what an override may have dropped, and the tables that old checkpoints saved with the weights."""
    stored_layers = stored.get("num_hidden_layers")
    stored_layers = stored_layers if isinstance(stored_layers, int) else layers
    if layers > stored_layers:
        raise ConfigError(f"hf_overrides asks for {layers} layers, but the checkpoint has {stored_layers}")

    def wanted(name: str) -> bool:
        if skips_drafter and name.startswith("mtp."):
            return False
        layer = re.match(r"(?:model\.)?layers\.(\d{1,9})\.", name)
        return not (layer and layers <= int(layer[1]) < stored_layers) and not name.endswith("rotary_emb.inv_freq")

    return wanted


def _eos_token_ids(raw: Mapping[str, Any], folder: Path, vocab_size: int) -> tuple[int, ...]:
    generation = folder / "generation_config.json"
    ids: set[int] = set()
    for file, values in ("config.json", raw), (generation.name, read_json(generation) if generation.exists() else {}):
        given = values.get("eos_token_id")
        listed = given if isinstance(given, list) else [] if given is None else [given]
        if not all(type(token) is int for token in listed):
            raise CheckpointError(f"eos_token_id in {file} must be a token id or a list of them, not {given!r}")
        ids.update(token for token in listed if 0 <= token < vocab_size)
    return tuple(sorted(ids))
