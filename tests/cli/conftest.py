"""Fixtures that the tests of the commands share."""

import json

import pytest

from tests.support.checkpoints import DEEPSEEK, LLAMA, QUANTIZED, write_config
from tests.support.cli import run_plan


@pytest.fixture
def serve_environment(tmp_path, monkeypatch):
    """Removes API keys from the environment, and enters a folder with the config-only models `v4` and `llama`."""
    monkeypatch.chdir(tmp_path)
    for name in ("RORQUAL_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    write_config("v4", DEEPSEEK | QUANTIZED)
    write_config("llama", LLAMA)


@pytest.fixture
def plan_json(capsys):
    """Returns a function that gives the report of `rorqual plan --json`, and checks the exit status against it."""

    def run(folder, *flags, **options):
        status, stdout, stderr = run_plan(capsys, folder, "--json", *flags, **options)
        assert stdout, stderr
        plan = json.loads(stdout)
        assert status == (0 if plan["missing"] is None else 1)
        return plan

    return run


@pytest.fixture
def plan_text(capsys):
    """Returns a function that gives the text report of `rorqual plan`, and checks the exit status against it."""

    def run(folder, *flags, **options):
        status, stdout, stderr = run_plan(capsys, folder, *flags, **options)
        assert stdout, stderr
        assert status == (1 if "would not start" in stdout else 0)
        return stdout

    return run


@pytest.fixture
def plan_error(capsys):
    """Returns a function that expects `rorqual plan` to fail without a report, and gives its one error line."""

    def run(folder, *flags, **options):
        status, stdout, stderr = run_plan(capsys, folder, *flags, **options)
        assert status == 1
        assert stdout == ""
        assert stderr.count("\n") == 1
        return stderr

    return run
