"""Runs `preflight.check_engine` in a process of its own, which keeps torch and CUDA out of the HTTP process."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError, ConfigError, EngineError

# Exit statuses of the process, by the error that it stands for. Its last line of output is then the message.
ERROR_BY_EXIT_STATUS = {3: ConfigError, 4: CheckpointError}


def check_engine_in_subprocess(config: EngineConfig, folder: Path) -> None:
    # -P keeps the current folder, which may be a model's, off the import path.
    command = [sys.executable, "-P", "-m", "rorqual.engine.preflight", str(folder)]
    options = json.dumps(asdict(config))
    result = subprocess.run(command, input=options, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode in ERROR_BY_EXIT_STATUS:
        raise ERROR_BY_EXIT_STATUS[result.returncode](json.loads(result.stdout.splitlines()[-1]))
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise EngineError(f"the model could not be checked before its download: {cause}")
