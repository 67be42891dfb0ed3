"""Tests that an unusable model is refused before any of its shards is downloaded. The Hub is a local fake."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants
from safetensors import safe_open

from rorqual import LLM
from rorqual.checkpoint.source import SAFETENSORS_INDEX, resolve_model
from rorqual.config import EngineConfig
from rorqual.engine.preflight import check_engine
from rorqual.engine.preflight_process import check_engine_in_subprocess
from rorqual.errors import CheckpointError, ConfigError
from tests.support.checkpoints import (
    DEEPSEEK,
    DSPARK_V4,
    QUANTIZED,
    rewrite_tensors,
    speculative_options,
    write_checkpoint,
)

COMMIT = "c0" * 20
CONFIG = DEEPSEEK | QUANTIZED | {"num_hidden_layers": 1, "compress_ratios": [0]}
UNSUPPORTED_NVFP4 = {"quantization_config": CONFIG["quantization_config"] | {"moe_quant_algo": "NVFP4"}}
SMALL_ENGINE = {"skip_tokenizer_init": True, "device": "cpu", "max_model_len": 256, "kv_cache_memory_bytes": 16 << 20}


class FakeHub(ThreadingHTTPServer):
    """A loopback server that offers one model through the Hub's HTTP API, and records every request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FakeHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requested_paths = []

    def publish(self, folder, config_changes=None, extra_names=(), missing_names=()):
        """Offers a checkpoint with a shard index, after changing its config and the tensor names in that index."""
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        config = json.loads(self.files["config.json"]) | (config_changes or {})
        self.files["config.json"] = json.dumps(config).encode()

        stored_names = safe_open(folder / "model.safetensors", "np").keys()
        names = [name for name in (*stored_names, *extra_names) if name not in missing_names]
        self.files[SAFETENSORS_INDEX] = json.dumps({"weight_map": dict.fromkeys(names, "model.safetensors")}).encode()

    @property
    def shard_requests(self):
        return [path for path in self.requested_paths if path.endswith(".safetensors")]


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requested_paths.append(path)
        body = self._build_body(path)
        status = 404 if body is None else 200
        body = body or b""

        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _build_body(self, path):
        """Returns a file, the listing of the files, or the model's description. Returns None for a missing file."""
        files = self.server.files
        if "/resolve/" in path:
            return files.get(path.split("/")[-1])
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return json.dumps(listing).encode()
        siblings = [{"rfilename": name} for name in files]
        return json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("published"), CONFIG)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as hub:
        thread = threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub
        hub.shutdown()
        thread.join()


def download(check=check_engine, **options):
    """Runs `check` on the fake Hub's model and downloads it, as the engine's start-up does. Returns its folder."""
    return resolve_model(EngineConfig(model="org/model", **SMALL_ENGINE | options), check)


@pytest.mark.parametrize(
    ("publish_options", "options", "message"),
    [
        ({"config_changes": UNSUPPORTED_NVFP4}, {}, 'moe_quant_algo = "NVFP4"'),
        ({"config_changes": {"vision_n_layers": 32}}, {}, "vision_n_layers"),
        ({"config_changes": {"architectures": ["GPT2LMHeadModel"]}}, {}, "unknown architecture"),
        ({"extra_names": ["vision.norm.weight"]}, {}, "holds vision.norm.weight"),
        ({"missing_names": ["head.weight"]}, {}, "lacks head.weight"),
        ({}, {"hf_overrides": {"num_hiden_layers": 1}}, "did you mean"),
        ({}, {"hf_overrides": {"num_hidden_layers": 2, "compress_ratios": [0, 0]}}, "asks for 2 layers"),
        ({}, speculative_options("mtp", 1), "no mtp drafter"),
        (
            {"config_changes": DSPARK_V4 | {"dspark_noise_token_id": 999}},
            speculative_options("dspark", 2),
            "noise_token",
        ),
        ({}, {"tensor_parallel_size": 4}, "does not divide"),
        ({}, {"max_model_len": 1 << 20}, "max_position_embeddings"),
        ({}, {"dtype": "float16"}, "lacks the range"),
        ({}, {"kv_cache_memory_bytes": 4096}, "cache"),
        ({}, {"skip_tokenizer_init": False}, "tokenizer.json is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_or_option_is_refused_before_any_shard_is_downloaded(hub, model, publish_options, options, message):
    hub.publish(model, **publish_options)
    with pytest.raises((CheckpointError, ConfigError), match=message):
        download(**options)
    assert hub.shard_requests == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"engram_compressed_vocab_size": 200}, "not this model's tokenizer"),
        ({"engram_vocab_size": 102}, "engram_vocab_size calls for 690"),
    ],
)
def test_an_inconsistent_engram_config_is_refused_before_any_shard_is_downloaded(hub, v41, changes, message):
    hub.publish(v41, changes)
    with pytest.raises(CheckpointError, match=message):
        download()
    assert hub.shard_requests == []


def test_a_checkpoint_that_leaves_a_weight_unquantized_is_downloaded(hub, tmp_path):
    def dequantize(tensors):
        del tensors["layers.0.attn.wo_a.scale"]
        tensors["layers.0.attn.wo_a.weight"] = tensors["layers.0.attn.wo_a.weight"].bfloat16()

    folder = write_checkpoint(tmp_path / "copy", CONFIG)
    rewrite_tensors(folder, dequantize)
    hub.publish(folder)
    assert (download() / "model.safetensors").read_bytes() == hub.files["model.safetensors"]


def test_llm_checks_before_it_downloads(hub, model):
    hub.publish(model, UNSUPPORTED_NVFP4)
    with pytest.raises(CheckpointError, match="NVFP4"):
        LLM("org/model", **SMALL_ENGINE)
    assert hub.shard_requests == []


@pytest.mark.slow
def test_the_subprocess_check_keeps_the_error_type_and_passes_a_valid_model(hub, model):
    hub.publish(model)
    with pytest.raises(ConfigError, match="max_model_len=1048576 exceeds"):
        download(check_engine_in_subprocess, max_model_len=1 << 20)
    assert hub.shard_requests == []
    folder = download(check_engine_in_subprocess)
    assert (folder / "model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["serve --port 0", "plan", "bench latency --model", "bench forward --case decode=1*1@8"],
)
def test_commands_check_before_they_download(hub, model, tmp_path, command):
    hub.publish(model, UNSUPPORTED_NVFP4)
    environment = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    arguments = [sys.executable, "-m", "rorqual", *command.split(), "org/model", "--skip-tokenizer-init"]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 1
    assert 'quantization_config.moe_quant_algo = "NVFP4"' in result.stderr
    assert "Traceback" not in result.stderr
    assert hub.shard_requests == []
