"""Finds a model's files, in a folder or on the Hugging Face Hub, and reads the ones that people edit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rorqual import files
from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError, summarize_error

logger = logging.getLogger(__name__)

SAFETENSORS_INDEX = "model.safetensors.index.json"
_CONFIG_FILES = ["config.json", "generation_config.json"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]

# Takes a folder that has every file but the weights, and raises if the model will be refused.
Preflight = Callable[[EngineConfig, Path], None]


def read_text(path: Path) -> str:
    return files.read_text(path, CheckpointError)


def read_json(path: Path) -> dict[str, Any]:
    value = files.read_json(path, CheckpointError)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value


def resolve_model(config: EngineConfig, preflight: Preflight | None = None) -> Path:
    """The folder that holds the model, downloaded first if need be. A complete cached copy needs no network.

    `preflight` runs only if weights must be downloaded, and before the first of them is.
    """
    path = Path(config.model).expanduser()
    if config.model and path.is_dir():
        folder = path
    elif path.is_file():
        raise CheckpointError(f"{path} is a file: give the folder that holds config.json and the safetensors files")
    else:
        folder = _download_from_hub(config, preflight)
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{config.model} has no config.json")
    return folder


def _download_from_hub(config: EngineConfig, preflight: Preflight | None) -> Path:
    # A folder does without this slow import.
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    model, revision = config.model, config.revision
    small = _CONFIG_FILES + ([] if config.skip_tokenizer_init else _TOKENIZER_FILES)
    small += (
        [] if config.load_format == "dummy" else [SAFETENSORS_INDEX, "tokenizer.json"]
    )  # V4.1's weights depend on it
    try:
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=small, local_files_only=True))
        # The cache may hold what another tool left, and the Hub's client cannot always tell that it is partial.
        needed = [
            "config.json",
            *([] if config.skip_tokenizer_init else ["tokenizer.json"]),
            *_list_weight_files(folder, config),
        ]
        if all((folder / name).is_file() for name in needed):
            return folder
    except errors.HFValidationError:
        raise CheckpointError(f"{model!r} is neither a folder nor a Hugging Face model id") from None
    except OSError:
        pass  # not in the cache, or only in part

    logger.info("Downloading %s", model)
    tqdm.monitor_interval = 0  # otherwise the progress bars start a thread that outlives the engine
    with _explain_hub_errors(config):
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=small))
    shards = _list_weight_files(folder, config) if (folder / "config.json").is_file() else []
    if preflight and not all((folder / name).is_file() for name in shards):
        preflight(config, folder)
    with _explain_hub_errors(config):
        # One by one and on this thread, so that Ctrl-C acts at once and the finished shards are kept.
        for name in shards:
            hf_hub_download(model, name, revision=folder.name)
    return folder


@contextmanager
def _explain_hub_errors(config: EngineConfig) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.GatedRepoError:
        reason = "it is gated: accept its licence on the Hub, then run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {config.revision!r}"
    except errors.RepositoryNotFoundError:
        reason = "the Hub has no such model, or it is private and needs HF_TOKEN"
    except errors.RemoteEntryNotFoundError:
        reason = "its safetensors weights are missing, and other formats are not loaded"
    except Exception as error:  # the Hub's client changes its HTTP library, and so its errors, between versions
        reason = summarize_error(error.__cause__ or error)
    raise CheckpointError(f"{config.model} is not a folder here, and cannot be downloaded: {reason}")


def _list_weight_files(folder: Path, config: EngineConfig) -> list[str]:
    """The files to fetch. An index cannot ask for anything but top-level safetensors files."""
    if config.load_format == "dummy":
        return []
    shards = read_json(folder / SAFETENSORS_INDEX).get("weight_map") if (folder / SAFETENSORS_INDEX).is_file() else None
    names = set(map(str, shards.values())) if isinstance(shards, dict) else {"model.safetensors"}
    return sorted(name for name in names if name.endswith(".safetensors") and Path(name).name == name)
