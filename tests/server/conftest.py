"""The servers that the tests in this folder share."""

import pytest

from tests.support.scripted import run_scripted_server, write_deepseek_text_files
from tests.support.servers import run_server, write_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(chat_model):
    """A real server for a tiny Llama.

    It runs two sequences at a time in small chunks, so that requests queue and a prefill takes many steps.
    """
    flags = [
        *("--max-num-seqs", 2),
        *("--max-num-batched-tokens", 32),
        *("--kv-cache-memory-bytes", "128M"),
        *("--api-key", "k1", "k2"),
        *("--served-model-name", "tiny", "alias"),
    ]
    with run_server(chat_model, *flags, key="k2") as server:
        yield server


@pytest.fixture(scope="session")
def scripted_v4(tmp_path_factory):
    """A scripted server with DeepSeek V4's chat format."""
    folder = write_deepseek_text_files(tmp_path_factory.mktemp("v4_text"), "v4")
    with run_scripted_server(folder) as server:
        yield server


@pytest.fixture(scope="session")
def scripted_v41(tmp_path_factory):
    """A scripted server with DeepSeek V4.1's chat format."""
    folder = write_deepseek_text_files(tmp_path_factory.mktemp("v41_text"), "v4.1")
    with run_scripted_server(folder) as server:
        yield server


@pytest.fixture(scope="session")
def scripted_llama(chat_model):
    """A scripted server whose Jinja chat template knows nothing about tools or reasoning."""
    with run_scripted_server(chat_model) as server:
        yield server
