"""Fixtures for the tests of real clients, which `make test-agents` installs and runs."""

import os
from pathlib import Path

import pytest

from tests.agents.hits import check_hits
from tests.agents.recordings import write_recording
from tests.agents.server import run_agent_server
from tests.agents.workspace import Workspace
from tests.support.mock_openai import MockServer, reserve_port

# This is less than any agent assumes for an unknown model, so an agent that was not told would overflow it.
MAX_MODEL_LEN = 160_000


@pytest.fixture
def server(tmp_path):
    with run_agent_server(tmp_path / "model", MAX_MODEL_LEN) as server:
        yield server


@pytest.fixture
def workspace(tmp_path_factory, server):
    clients_folder = Path(os.environ["RORQUAL_CLIENTS"]).resolve()
    with reserve_port() as port, MockServer(port).run() as outside:
        yield Workspace(tmp_path_factory.mktemp("workspace"), clients_folder, server, outside)


@pytest.fixture
def finish(server, workspace):
    """Returns a function that ends a test. It checks and prints the hits, and records the requests under a name."""

    def check_and_record(name):
        turns = check_hits(server)
        hits = " ".join(f"{turn.num_cached_tokens}/{turn.num_prompt_tokens}" for turn in turns)
        print(f"{name} has {len(turns)} chat turns, with these cached/prompt tokens: {hits}")
        if os.environ.get("RORQUAL_RECORD"):
            write_recording(name, server.exchanges, workspace.folder)

    return check_and_record
