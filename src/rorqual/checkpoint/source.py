"""Finds a model's files, in a local folder or on the Hugging Face Hub, and reads its text and JSON files."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rorqual import files
from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError, summarize_error

logger = logging.getLogger(__name__)

SAFETENSORS_INDEX = "model.safetensors.index.json"
V4_ENCODER_FILE = "encoding/encoding_dsv4.py"  # This is read as text, and never run.
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
_CONFIG_FILES = ["config.json", "generation_config.json"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]

# Takes a folder that has every file except the weights, and raises if the engine would refuse the model.
Preflight = Callable[[EngineConfig, Path], None]


def read_text(path: Path) -> str:
    """Reads a checkpoint's text file, and raises CheckpointError if it cannot."""
    return files.read_text(path, CheckpointError)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a checkpoint's JSON file, and raises CheckpointError unless it holds an object."""
    value = files.read_json(path, CheckpointError)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value


def resolve_model(config: EngineConfig, preflight: Preflight | None = None) -> Path:
    """Returns the folder that holds the model, and downloads it if needed. A complete cached copy needs no network.

    `preflight` runs only if weights must be downloaded, and before the first weight file is.
    """
    path = Path(config.model).expanduser()
    if config.model and path.is_dir():
        folder = path
    elif path.is_file():
        raise CheckpointError(f"{path} is a file: give the folder that holds config.json and the safetensors files")
    else:
        folder = _find_in_hub_cache(config) or _download_from_hub(config, preflight)

    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{config.model} has no config.json")
    return folder


def _find_in_hub_cache(config: EngineConfig) -> Path | None:
    """Returns the model's folder in the local Hugging Face cache, or None if a needed file is not there."""
    # This import is slow, and a model in a local folder does not need it.
    from huggingface_hub import errors, snapshot_download

    try:
        snapshot = snapshot_download(
            config.model, revision=config.revision, allow_patterns=_list_small_files(config), local_files_only=True
        )
        folder = Path(snapshot)

        # The cache may hold a partial download by another tool, which the Hub's client cannot always detect.
        needed_files = ["config.json", *_list_weight_files(folder, config)]
        if not config.skip_tokenizer_init:
            needed_files.append("tokenizer.json")
        if not _has_files(folder, needed_files):
            return None
    except errors.HFValidationError:
        raise CheckpointError(f"{config.model!r} is neither a folder nor a Hugging Face model id") from None
    except OSError:
        return None

    _add_optional_files(config, commit_hash=folder.name)
    return folder


def _add_optional_files(config: EngineConfig, commit_hash: str) -> None:
    """Downloads the optional files that a cached copy is known to lack. A failure is only a warning."""
    from huggingface_hub import snapshot_download

    patterns = _list_optional_files(config)
    with suppress(OSError):
        snapshot_download(config.model, revision=commit_hash, allow_patterns=patterns, local_files_only=True)
        return
    try:
        _download_snapshot(config, commit_hash, patterns)
    except CheckpointError as error:
        logger.warning("The chat format may be inexact without %s: %s", " and ".join(patterns), error)


def _download_from_hub(config: EngineConfig, preflight: Preflight | None) -> Path:
    """Downloads the small files, runs `preflight` on them, and then downloads the weights."""
    from huggingface_hub import hf_hub_download

    logger.info("Downloading %s", config.model)
    folder = _download_snapshot(config, config.revision, _list_small_files(config) + _list_optional_files(config))

    weight_files = _list_weight_files(folder, config) if (folder / "config.json").is_file() else []
    if preflight and not _has_files(folder, weight_files):
        preflight(config, folder)

    # The files are downloaded one by one on this thread, so that Ctrl-C acts at once and finished files are kept.
    commit_hash = folder.name
    with _explain_hub_errors(config):
        for filename in weight_files:
            hf_hub_download(config.model, filename, revision=commit_hash)
    return folder


def _download_snapshot(config: EngineConfig, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    tqdm.monitor_interval = 0  # Otherwise the progress bars start a thread that outlives the engine.
    with _explain_hub_errors(config):
        return Path(snapshot_download(config.model, revision=revision, allow_patterns=patterns))


@contextmanager
def _explain_hub_errors(config: EngineConfig) -> Iterator[None]:
    """Turns any error of the Hub's client into a CheckpointError that gives the cause in one line."""
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.GatedRepoError:
        reason = "it is gated: accept its license on the Hub, then run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {config.revision!r}"
    except errors.RepositoryNotFoundError:
        reason = "the Hub has no such model, or it is private and needs HF_TOKEN"
    except errors.RemoteEntryNotFoundError:
        reason = "its safetensors weights are missing, and other formats are not loaded"
    except Exception as error:  # The client's HTTP library, and so the types of its errors, differ between versions.
        reason = summarize_error(error.__cause__ or error)
    raise CheckpointError(f"{config.model} is not a folder here, and cannot be downloaded: {reason}")


def _list_small_files(config: EngineConfig) -> list[str]:
    """Returns the files to download before the weights. A repository need not have all of them."""
    filenames = list(_CONFIG_FILES)
    if not config.skip_tokenizer_init:
        filenames += _TOKENIZER_FILES
    if config.load_format != "dummy":
        # V4.1 needs tokenizer.json to address its Engram tables, even if it is given only token ids.
        filenames += [SAFETENSORS_INDEX, "tokenizer.json"]
    return filenames


def _list_optional_files(config: EngineConfig) -> list[str]:
    """Returns the files that only refine the chat format. A cached copy that lacks them still works offline."""
    return [] if config.skip_tokenizer_init else [V4_ENCODER_FILE, f"{NAMED_TEMPLATES_FOLDER}/*.jinja"]


def _list_weight_files(folder: Path, config: EngineConfig) -> list[str]:
    """Returns the weight files to download. Whatever an index names, these are top-level safetensors files."""
    if config.load_format == "dummy":
        return []

    index_path = folder / SAFETENSORS_INDEX
    weight_map = read_json(index_path).get("weight_map") if index_path.is_file() else None
    if not isinstance(weight_map, dict):
        return ["model.safetensors"]
    filenames = set(map(str, weight_map.values()))
    return sorted(name for name in filenames if name.endswith(".safetensors") and Path(name).name == name)


def _has_files(folder: Path, filenames: list[str]) -> bool:
    return all((folder / filename).is_file() for filename in filenames)
