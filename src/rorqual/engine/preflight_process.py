"""Runs `preflight.check_engine` in a subprocess, which keeps torch and CUDA out of the HTTP process."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError, ConfigError, EngineError

# The exit status with which the subprocess reports each kind of error. Its last line of output is then the error's
# message, as a JSON string.
ERROR_BY_EXIT_STATUS = {3: ConfigError, 4: CheckpointError}


def check_engine_in_subprocess(config: EngineConfig, folder: Path) -> None:
    """Raises the error that `check_engine` raises, or `EngineError` if the subprocess fails in any other way."""
    # -P keeps the current folder, which may be a model's, off the import path.
    command = [sys.executable, "-P", "-m", "rorqual.engine.preflight", str(folder)]
    config_json = json.dumps(asdict(config))
    result = subprocess.run(command, input=config_json, capture_output=True, text=True, errors="replace", check=False)

    if result.returncode in ERROR_BY_EXIT_STATUS:
        error_type = ERROR_BY_EXIT_STATUS[result.returncode]
        message = json.loads(result.stdout.splitlines()[-1])
        raise error_type(message)
    if result.returncode != 0:
        last_error_line = result.stderr.strip().split("\n")[-1]
        cause = last_error_line or f"exit status {result.returncode}"
        raise EngineError(f"the model could not be checked before its download: {cause}")
