"""From a folder to a model: config.json, then the headers, then the weights."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from rorqual.checkpoint.agreement import compute_tensor_fingerprints, require_agreement
from rorqual.checkpoint.damage import check_files, check_tensor
from rorqual.checkpoint.manifest import Manifest, TensorHeader, check_headers, check_names
from rorqual.checkpoint.random import random_tensor
from rorqual.checkpoint.reader import CheckpointReader, read_headers_from_index
from rorqual.checkpoint.source import SAFETENSORS_INDEX, read_json
from rorqual.checkpoint.weights import WeightLoader
from rorqual.config import EngineConfig, SpeculativeConfig
from rorqual.errors import CheckpointError, ConfigError
from rorqual.kv_cache.layout import KVCacheLayout
from rorqual.models.config_file import apply_overrides, flatten_text_config, read_architecture
from rorqual.models.drafters.ngram import NgramDrafter
from rorqual.models.interface import Architecture, Drafter, Model
from rorqual.offload.experts.cache import ExpertCache
from rorqual.parallel.mesh import Mesh
from rorqual.parallel.rank import ParallelRank
from rorqual.progress import progress_bar

logger = logging.getLogger(__name__)


class ModelLoader:
    """Making one checks everything that can be checked without reading a weight.

    Its architecture and manifest are those of one rank. Until the shards are `downloaded`, it checks the names in
    their index instead of their headers, and cannot load.
    """

    def __init__(self, config: EngineConfig, folder: Path, rank: int = 0, *, is_downloaded: bool = True) -> None:
        stored = read_json(folder / "config.json")
        raw = apply_overrides(stored, config.hf_overrides or {})
        self.architecture = read_architecture(raw, config.max_model_len)
        self.checkpoint_dtype = str(raw.get("dtype") or raw.get("torch_dtype") or "bfloat16")
        self.eos_token_ids = _read_eos_token_ids(raw, folder, self.architecture.vocab_size)
        self._seed, self._speculation = config.seed, config.speculation
        check_speculation(self._speculation, self.architecture)
        drafts = bool(self._speculation and self._speculation.uses_weights)
        self.float16_weights: set[str] = set()  # by `load`
        self.unsharded_architecture = self.architecture
        self.parallel_rank = self.unsharded_architecture.build_parallel_rank(config, rank)
        self.architecture = self.unsharded_architecture.shard_config(self.parallel_rank)
        self._reader = None
        headers: Mapping[str, TensorHeader] | None = None
        if config.load_format != "dummy":
            skips_drafter = bool(config.hf_overrides) and not drafts  # an override may have changed its shapes
            wanted = _build_tensor_filter(
                self.unsharded_architecture.num_hidden_layers, flatten_text_config(stored), skips_drafter
            )
            if is_downloaded:
                self._reader = CheckpointReader(folder, wanted)
                headers = self._reader.headers
            elif (folder / SAFETENSORS_INDEX).exists():
                headers = read_headers_from_index(folder, wanted)
        self._unsharded_manifest = self.unsharded_architecture.build_manifest(headers or {}, drafts)
        if headers is not None:
            check = check_headers if is_downloaded else check_names
            check(self._unsharded_manifest, headers)
        self.manifest = self.shard_manifest(self._unsharded_manifest)

    def shard_manifest(self, specs: Manifest, place: ParallelRank | None = None) -> Manifest:
        place = place or self.parallel_rank
        if place.world.num_ranks == 1:
            return specs
        return {name: self.unsharded_architecture.shard_tensor(name, spec, place) for name, spec in specs.items()}

    def check_ranks_agree(self, mesh: Mesh) -> None:
        """Raises CheckpointError on every rank unless all hold the same model. It must be their first exchange."""
        if mesh.rendezvous.world_size == 1:
            return
        values = msgspec.to_builtins(self.unsharded_architecture) | {
            "architectures": type(self.unsharded_architecture).__name__,
            "dtype": self.checkpoint_dtype,
            "load_format": "safetensors" if self._reader else "dummy",
        }
        require_agreement(mesh, values, "config")
        # Ranks that the first one has started read its folder, so only torchrun's can have other files.
        if self._reader is not None and mesh.rendezvous.store_path is None:
            require_agreement(mesh, compute_tensor_fingerprints(self._reader), "tensor")
            require_agreement(mesh, self.unsharded_architecture.compute_file_fingerprints(self._reader.folder), "file")

    def load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        layout: KVCacheLayout,
        bounded_replay: bool,
        mesh: Mesh,
        experts: ExpertCache | None = None,
    ) -> tuple[Model, Drafter | None]:
        if self._reader is not None:
            check_files(self._reader, self._unsharded_manifest)
        total = sum(spec.local_bytes for spec in self.manifest.values() if spec.is_loaded and not spec.is_mapped)
        with progress_bar("Loading weights", total, not mesh.rendezvous.rank) as advance:

            def read(name: str) -> Tensor:
                advance((spec := self.manifest[name]).local_bytes)
                if self._reader is not None:
                    tensor = self._reader.read(name, spec)
                    check_tensor(self._reader, name, spec, tensor, dtype)
                    return tensor
                whole, (axis, part) = random_tensor(name, spec, self._seed, device), spec.shard
                return whole if part.num_ranks == 1 else whole.chunk(part.num_ranks, axis)[part.rank].clone()

            weights = WeightLoader(self.manifest, read, device, dtype, self._reader, mesh, experts)
            model = self.architecture.build_model(weights, layout, bounded_replay)
            drafter = self.build_drafter(model, weights, layout)
        self.float16_weights = weights.float16_weights
        if self.float16_weights:
            logger.info(
                "%d matrices are held in float16, and multiplied in float32 by FBGEMM", len(self.float16_weights)
            )
        return model, drafter

    def build_drafter(self, model: Model, weights: WeightLoader, layout: KVCacheLayout) -> Drafter | None:
        if self._speculation is None:
            return None
        if self._speculation.uses_weights:
            return self.architecture.build_drafter(model, weights, layout, self._speculation)
        return NgramDrafter(layout, self._speculation)


def check_speculation(speculation: SpeculativeConfig | None, architecture: Architecture) -> None:
    if speculation is None or not speculation.uses_weights:
        return
    own, method, drafts = architecture.drafter_shape, speculation.method, speculation.num_speculative_tokens
    if own is None or own.method != method:
        methods = f"{own.method} or ngram" if own else "ngram"
        raise ConfigError(f"speculative_config: this checkpoint has no {method} drafter; use {methods}")
    if drafts > own.max_drafts:
        limit = f"its {method} drafter gives at most {own.max_drafts}"
        raise ConfigError(
            f"speculative_config: num_speculative_tokens={drafts} is too many for this checkpoint: {limit}"
        )


def _build_tensor_filter(layers: int, stored: Mapping[str, Any], skips_drafter: bool) -> Callable[[str], bool]:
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


def _read_eos_token_ids(raw: Mapping[str, Any], folder: Path, vocab_size: int) -> tuple[int, ...]:
    generation = folder / "generation_config.json"
    ids: set[int] = set()
    for file, values in ("config.json", raw), (generation.name, read_json(generation) if generation.exists() else {}):
        given = values.get("eos_token_id")
        listed = given if isinstance(given, list) else [] if given is None else [given]
        if not all(type(token) is int for token in listed):
            raise CheckpointError(f"eos_token_id in {file} must be a token id or a list of them, not {given!r}")
        ids.update(token for token in listed if 0 <= token < vocab_size)
    return tuple(sorted(ids))
