"""Runs the real clients in a temporary home and project, where they can talk only to the test's own servers."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import rorqual

_TIMEOUT_S = 240  # It only keeps a failing test from hanging.

# These turn off telemetry, update checks and downloads.
_OFFLINE_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "npm_config_offline": "true",
}
_OFFLINE_CODEX_CONFIG = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = { apps = false, daemon_updates = false, plugins = false, remote_plugin = false }
"""


class Workspace:
    """A user's home and project. Every HTTP proxy is `outside`, a `MockServer` that must never get a request."""

    def __init__(self, folder, clients_folder, server, outside):
        self.folder = folder
        self.home = folder / "home"
        self.project = folder / "project"
        self.server = server
        self.outside = outside
        self.python = clients_folder / "python/bin/python"  # LiteLLM and lm-eval are installed for this one.

        temporary_folder = folder / "tmp"
        for path in (self.home, self.project, temporary_folder):
            path.mkdir(parents=True)
        self.append_to_file(self.home / ".codex/config.toml", _OFFLINE_CODEX_CONFIG)

        program_folders = [clients_folder / "node_modules/.bin", Path(shutil.which("node")).parent, os.defpath]
        self.environment = _OFFLINE_ENVIRONMENT | {
            "HOME": str(self.home),
            "TMPDIR": str(temporary_folder),
            "PATH": os.pathsep.join(map(str, program_folders)),
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], outside.url),
        }

    def append_to_file(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(text)

    def launch(self, *arguments, expected_status=0):
        """Runs `rorqual launch` for the server, and returns its standard output."""
        command = [sys.executable, "-m", "rorqual", "launch", "--url", self.server.url, *arguments]
        source_folder = Path(rorqual.__file__).parents[1]
        return self.run(command, expected_status, PYTHONPATH=str(source_folder))

    def run(self, command, expected_status=0, **variables):
        """Runs a command in the project, ends any process that it leaves behind, and returns its standard output."""
        with subprocess.Popen(
            command,
            cwd=self.project,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=_TIMEOUT_S)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

        assert process.returncode == expected_status, f"{stdout[-2000:]}\n{stderr[-4000:]}"
        assert self.outside.paths == []
        return stdout
