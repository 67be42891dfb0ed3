import pytest

from tests.support.servers import run_server, write_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(chat_model):
    """Two slots and small chunks, so that requests queue and a prefill takes many steps."""
    engine = ["--max-num-seqs", 2, "--max-num-batched-tokens", 32, "--kv-cache-memory-bytes", "128M"]
    with run_server(
        chat_model, *engine, "--api-key", "k1", "k2", "--served-model-name", "tiny", "alias", key="k2"
    ) as it:
        yield it
