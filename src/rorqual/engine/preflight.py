"""The start-up checks that need no weights, for `resolve_model` to run before it downloads any."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from rorqual.config import EngineConfig
from rorqual.engine.capacity import plan_capacity
from rorqual.engine.planned_machine import resolve_planned_device
from rorqual.engine.preflight_process import ERROR_BY_EXIT_STATUS
from rorqual.errors import CheckpointError, ConfigError
from rorqual.models.loader import ModelLoader
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.resolved_config import find_device, resolve_config
from rorqual.text.tokenizer import Tokenizer


def check_model(config: EngineConfig, folder: Path) -> None:
    """Checks the config, the index's tensor names, the device and the options, but not whether memory suffices."""
    loader = ModelLoader(config, folder, is_downloaded=False)
    loader.unsharded_architecture.compute_file_fingerprints(folder)
    launched = Rendezvous.from_torchrun(config) if config.world_size > 1 else None
    venue = launched or Rendezvous(world_size=config.world_size, local_world_size=config.world_size)
    device = find_device(config.device, loader.architecture, venue)
    resolve_config(config, loader.architecture, loader.checkpoint_dtype, device)


def check_engine(config: EngineConfig, folder: Path) -> None:
    """Also checks the tokenizer and the memory plan, for an engine that will start with exactly these options."""
    check_model(config, folder)
    if not config.skip_tokenizer_init:
        Tokenizer(folder)
    if Rendezvous.from_torchrun(config):
        return  # the plan assumes that all ranks share this machine
    # With the device named, the plan is for this machine even if the cache's size is given.
    here = replace(config, model=str(folder), device=str(resolve_planned_device(config, None)))
    if shortage := plan_capacity(here, None, downloaded=False).missing:
        raise ConfigError(shortage)


def main() -> None:
    """The other end of `check_engine_in_subprocess`."""
    try:
        check_engine(EngineConfig(**json.load(sys.stdin)), Path(sys.argv[1]))
    except (ConfigError, CheckpointError) as error:
        print(f"\n{json.dumps(str(error))}")
        sys.exit(next(status for status, kind in ERROR_BY_EXIT_STATUS.items() if isinstance(error, kind)))


if __name__ == "__main__":
    main()
