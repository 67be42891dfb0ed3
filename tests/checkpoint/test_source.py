"""Checks how a model's files are found, downloaded and read. A fake stands in for the Hugging Face Hub."""

import json
from fnmatch import fnmatch

import huggingface_hub
import pytest

from rorqual.checkpoint.source import read_json, resolve_model
from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError

WEIGHT_FILES = ["model-1.safetensors", "model-2.safetensors"]
INDEX = "model.safetensors.index.json"
CHAT_FILES = ["encoding/encoding_dsv4.py", "additional_chat_templates/tool_use.jinja"]
UNWANTED_FILES = ["pytorch_model.bin", "modeling.py", "consolidated.safetensors", "original/model.safetensors"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_json_is_read_in_the_encodings_that_editors_use(tmp_path, encoding):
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
def test_the_error_for_broken_json_names_the_file_and_the_cause(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"a\.json .*{reason}"):
        read_json(tmp_path / "a.json")


@pytest.mark.parametrize(("name", "reason"), [("", "no config.json"), ("file", "is a file"), ("gone", "neither")])
def test_a_path_that_is_not_a_model_is_refused(tmp_path, name, reason):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=reason):
        resolve_model(EngineConfig(model=tmp_path / name))


class FakeHub:
    """A stand-in for the Hub's client. Like the real one, it returns a cached folder even if that is incomplete.

    With `knows_listing`, it notices missing files instead, as the real one does once it has cached a listing.
    """

    def __init__(self, folder):
        self.folder = folder
        self.num_downloads = 0
        self.failing_file = None
        self.knows_listing = False

        # The index also names a pickle and a file in a subfolder, neither of which may be downloaded.
        indexed_files = [*WEIGHT_FILES, "pytorch_model.bin", "original/model.safetensors"]
        self.contents = dict.fromkeys(["config.json", "tokenizer.json", *WEIGHT_FILES, *UNWANTED_FILES], "{}")
        self.contents[INDEX] = json.dumps({"weight_map": dict(enumerate(indexed_files))})

    def snapshot_download(self, model, revision, allow_patterns, local_files_only=False):
        for filename in self.contents:
            if not any(fnmatch(filename, pattern) for pattern in allow_patterns):
                continue
            if not local_files_only:
                self.hf_hub_download(model, filename, revision)
            elif self.knows_listing and not (self.folder / filename).exists():
                raise FileNotFoundError(filename)
        return str(self.folder)

    def hf_hub_download(self, model, filename, revision):
        self.num_downloads += 1
        if filename == self.failing_file:
            raise ConnectionError("the connection\ndropped")
        (self.folder / filename).parent.mkdir(exist_ok=True)
        (self.folder / filename).write_text(self.contents[filename])

    def list_cached_files(self):
        return {str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    return hub


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    resolve_model(EngineConfig(model="org/model", load_format="dummy"))
    assert hub.list_cached_files() == {"config.json", "tokenizer.json"}

    resolve_model(EngineConfig(model="org/model"))
    assert hub.list_cached_files() == {"config.json", "tokenizer.json", INDEX, *WEIGHT_FILES}

    hub.num_downloads = 0
    assert resolve_model(EngineConfig(model="org/model")) == hub.folder
    assert hub.num_downloads == 0


def test_an_interrupted_download_is_finished_by_the_next_start(hub):
    hub.failing_file = WEIGHT_FILES[1]
    with pytest.raises(CheckpointError, match="cannot be downloaded: the connection dropped"):
        resolve_model(EngineConfig(model="org/model"))

    hub.failing_file = None
    resolve_model(EngineConfig(model="org/model"))
    assert hub.list_cached_files() >= set(WEIGHT_FILES)


def test_the_files_of_the_chat_format_are_downloaded_with_the_checkpoint(hub):
    hub.contents |= dict.fromkeys([*CHAT_FILES, "encoding/test_encoding_dsv4.py"], "")
    resolve_model(EngineConfig(model="org/model", load_format="dummy"))
    assert hub.list_cached_files() == {"config.json", "tokenizer.json", *CHAT_FILES}


def test_a_cached_copy_gets_the_files_of_the_chat_format_but_works_offline_without_them(hub, caplog):
    config = EngineConfig(model="org/model")
    resolve_model(config)
    hub.contents |= dict.fromkeys(CHAT_FILES, "")
    hub.knows_listing = True

    hub.failing_file = CHAT_FILES[0]
    assert resolve_model(config) == hub.folder
    assert "The chat format may be inexact" in caplog.text

    hub.failing_file = None
    resolve_model(config)
    assert hub.list_cached_files() >= set(CHAT_FILES)
