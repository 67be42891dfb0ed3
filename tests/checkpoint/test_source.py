import json

import huggingface_hub
import pytest

from rorqual.checkpoint.source import read_json, resolve_model
from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError

SHARDS = ["model-1.safetensors", "model-2.safetensors"]
INDEX = "model.safetensors.index.json"
UNWANTED = ["pytorch_model.bin", "modeling.py", "consolidated.safetensors", "original/model.safetensors"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"name": "é中"\r\n}\r\n'.encode(encoding))
    assert read_json(tmp_path / "a.json") == {"name": "é中"}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "is missing"),
        (b"", "not valid JSON"),
        (b'{\n"a": 1,}', "not valid JSON.*line 2"),
        (b"[1]", "must hold a JSON object"),
        (b'{"a": "\xe9"}', "save it as UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_broken_json_names_the_file_and_the_cause(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"a\.json .*{reason}"):
        read_json(tmp_path / "a.json")


@pytest.mark.parametrize(("name", "reason"), [("", "no config.json"), ("file", "is a file"), ("gone", "neither")])
def test_paths_that_are_not_models(tmp_path, name, reason):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=reason):
        resolve_model(EngineConfig(model=tmp_path / name))


class FakeHub:
    """Stands in for the Hub's client, and like it returns a cached folder without knowing if it is complete."""

    def __init__(self, folder):
        self.folder = folder
        self.files = dict.fromkeys(["config.json", "tokenizer.json", *SHARDS, *UNWANTED], "{}")
        self.files[INDEX] = json.dumps({"weight_map": dict(enumerate([*SHARDS, UNWANTED[0], UNWANTED[3]]))})
        self.calls = 0
        self.fails_at = None

    def snapshot_download(self, model, revision, allow_patterns, local_files_only=False):
        for name in () if local_files_only else self.files.keys() & allow_patterns:
            self.hf_hub_download(model, name, revision)
        return str(self.folder)

    def hf_hub_download(self, model, name, revision):
        self.calls += 1
        if name == self.fails_at:
            raise ConnectionError("the line\ndropped")
        (self.folder / name).write_text(self.files[name])

    def cached(self):
        return {path.name for path in self.folder.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    return hub


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    resolve_model(EngineConfig(model="org/model", load_format="dummy"))
    assert hub.cached() == {"config.json", "tokenizer.json"}
    resolve_model(EngineConfig(model="org/model"))
    assert hub.cached() == {"config.json", "tokenizer.json", INDEX, *SHARDS}
    hub.calls = 0
    assert resolve_model(EngineConfig(model="org/model")) == hub.folder
    assert hub.calls == 0


def test_an_interrupted_download_is_finished_by_the_next_start(hub):
    hub.fails_at = SHARDS[1]
    with pytest.raises(CheckpointError, match="cannot be downloaded: the line dropped"):
        resolve_model(EngineConfig(model="org/model"))
    hub.fails_at = None
    resolve_model(EngineConfig(model="org/model"))
    assert hub.cached() >= set(SHARDS)
