"""The start-up checks that need no weights, for `resolve_model` to run before it downloads any."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from rorqual.config import EngineConfig
from rorqual.engine.capacity import plan_capacity
from rorqual.engine.planned_machine import planned_device
from rorqual.engine.preflight_process import REFUSALS
from rorqual.errors import CheckpointError, ConfigError
from rorqual.models.loader import Loader
from rorqual.parallel.rendezvous import Venue
from rorqual.runner.resolved_config import find_device, settle
from rorqual.text.tokenizer import Tokenizer


def check_model(config: EngineConfig, folder: Path) -> None:
    """Checks the config, the index's tensor names, the device and the options, but not whether memory suffices."""
    loader = Loader(config, folder, downloaded=False)
    loader.whole.file_fingerprints(folder)
    launched = Venue.from_torchrun(config) if config.ranks > 1 else None
    venue = launched or Venue(size=config.ranks, local_size=config.ranks)
    device = find_device(config.device, loader.architecture, venue)
    settle(config, loader.architecture, loader.stored_dtype, device)


def check_engine(config: EngineConfig, folder: Path) -> None:
    """Also checks the tokenizer and the memory plan, for an engine that will start with exactly these options."""
    check_model(config, folder)
    if not config.skip_tokenizer_init:
        Tokenizer(folder)
    if Venue.from_torchrun(config):
        return  # the plan assumes that all ranks share this machine
    # With the device named, the plan is for this machine even if the cache's size is given.
    here = replace(config, model=str(folder), device=str(planned_device(config, None)))
    if shortage := plan_capacity(here, None, downloaded=False).missing:
        raise ConfigError(shortage)


def main() -> None:
    """The other end of `check_engine_in_subprocess`."""
    try:
        check_engine(EngineConfig(**json.load(sys.stdin)), Path(sys.argv[1]))
    except (ConfigError, CheckpointError) as error:
        print(f"\n{json.dumps(str(error))}")
        sys.exit(next(status for status, kind in REFUSALS.items() if isinstance(error, kind)))


if __name__ == "__main__":
    main()
