"""Each way that start-up can fail ends in one line, with no traceback."""

import json
import socket
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError, ConfigError
from rorqual.models.loader import read_architecture
from rorqual.runner.resolved_config import find_device
from rorqual.server import launch
from rorqual.server.options import ServerOptions
from tests.support.checkpoints import DEEPSEEK, QUANTIZED
from tests.support.servers import SERVE_COMMAND, write_chat_model


@pytest.fixture
def folder(tmp_path):
    return write_chat_model(tmp_path)


def failure(*arguments):
    command = [*SERVE_COMMAND, *map(str, arguments), "--log-level", "warning"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("rorqual: error: ")
    return line


def test_missing_shard(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    weight_map = dict.fromkeys(load_file(folder / "model-1.safetensors"), "model-1.safetensors")
    weight_map["model.norm.weight"] = "model-2.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert "model-2.safetensors" in failure(folder)


def test_truncated_file(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert "model.safetensors" in failure(folder)


def test_wrong_shape(folder):
    line = failure(folder, "--hf-overrides", '{"intermediate_size": 424}')
    assert "mlp" in line and "424" in line


def test_unknown_architecture(folder):
    assert "mamba" in failure(folder, "--hf-overrides", '{"model_type": "mamba", "architectures": ["Mamba"]}').lower()


def test_too_little_memory(folder):
    assert "memory" in failure(folder, "--kv-cache-memory-bytes", "900T")


def test_a_taken_port_is_found_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in failure(tmp_path / "absent", "--port", port)


def test_damaged_tokenizer(folder):
    (folder / "tokenizer.json").write_text('{"model":')
    assert "tokenizer.json is not a valid tokenizer" in failure(folder)


def test_an_empty_template_is_not_replaced_by_the_models(folder):
    (folder / "mine.jinja").touch()
    assert "mine.jinja is empty" in failure(folder, "--chat-template", folder / "mine.jinja")


@pytest.mark.parametrize(
    ("flag", "value", "reason"),
    [
        ("--override-generation-config", '{"max_new_tokens": 5}', "cannot set max_new_tokens"),
        ("--override-generation-config", '{"top_p": 2}', "top_p=2 is invalid"),
        ("--generation-config", "absent", "--generation-config absent"),
        ("--ssl-certfile", __file__, "--ssl-certfile"),
    ],
)
def test_a_bad_server_option(folder, flag, value, reason):
    assert reason in failure(folder, flag, value)


@pytest.mark.parametrize(
    ("address", "keys", "warns"), [("0.0.0.0", [], True), ("0.0.0.0", ["k"], False), ("::1", [], False)]
)
def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, tmp_path, address, keys, warns):
    listener, warnings = SimpleNamespace(getsockname=lambda: (address, 8000)), []
    monkeypatch.setattr(launch, "_create_listening_socket", lambda *_: nullcontext(listener))
    monkeypatch.setattr(launch, "HttpServer", lambda *_: nullcontext(SimpleNamespace()))
    monkeypatch.setattr(launch.logger, "warning", lambda text, *_: warnings.append(text))
    with pytest.raises(CheckpointError):
        launch.serve(EngineConfig(str(tmp_path)), ServerOptions(api_key=keys))
    assert any("set --api-key" in text for text in warnings) == warns and ServerOptions().host == "127.0.0.1"


def test_an_empty_key_does_not_leave_the_server_open(folder):
    assert "--api-key is empty" in failure(folder, "--api-key", "")


@pytest.mark.parametrize(
    ("capability", "hip", "message"),
    [((8, 0), None, "X100 is too old: this model needs compute capability 8.9"), ((9, 4), "7.0", "need an NVIDIA GPU")],
)
def test_an_unsupported_gpu_is_named(monkeypatch, capability, hip, message):
    for name, value in ("device_count", 1), ("get_device_name", "X100"), ("get_device_capability", capability):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(ConfigError, match=message):
        find_device("cuda", read_architecture(DEEPSEEK | QUANTIZED))


def test_a_bad_server_option_is_found_before_the_weights_are_downloaded(monkeypatch, folder):
    def download(config, check):
        check(config, folder)
        pytest.fail("the weights would have been downloaded")

    monkeypatch.setattr(launch, "resolve_model", download)
    monkeypatch.setattr(launch, "check_engine_in_subprocess", lambda *_: None)
    with pytest.raises(ConfigError, match="top_p=2 is invalid"):
        launch.serve(EngineConfig("owner/model"), ServerOptions(port=0, override_generation_config={"top_p": 2}))
