"""Loads the peers' libraries from a folder. docs/benchmarks.md lists what the folder must hold."""

import sys
import tarfile
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

ARCHIVE = "peers.tar.xz"
TORCH_LIBRARIES = ("_flashmla_C.abi3.so", "_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so")
REQUIRED_FILES = ("deep_gemm", "humming", "tvm_ffi", "sglang_topk.so", "deep_select.so", *TORCH_LIBRARIES)


class Peers(NamedTuple):
    """The peers' modules and operator namespaces. Humming is imported where it is used."""

    deep_gemm: Any
    sglang_topk: Any
    deep_select: Any
    flashmla: Any
    vllm: Any
    vllm_moe: Any


def find_peers(folder: Path, scratch: Path) -> Path:
    """Returns the folder that holds the libraries. If `folder` holds an archive, it is unpacked into `scratch`."""
    peers_folder = folder.resolve()
    if (folder / ARCHIVE).is_file():
        with tarfile.open(folder / ARCHIVE) as archive:
            archive.extractall(scratch, filter="data")
        peers_folder = scratch

    missing = [name for name in REQUIRED_FILES if not (peers_folder / name).exists()]
    if missing:
        sys.exit(f"{folder} lacks {', '.join(missing)}; it must hold the peers, or a {ARCHIVE} of them")
    return peers_folder


def load_peers(peers_folder: Path) -> Peers:
    sys.path.insert(0, str(peers_folder))
    for name in TORCH_LIBRARIES:
        torch.ops.load_library(peers_folder / name)
    tvm_ffi = import_module("tvm_ffi")
    return Peers(
        sglang_topk=tvm_ffi.load_module(str(peers_folder / "sglang_topk.so")),
        deep_select=tvm_ffi.load_module(str(peers_folder / "deep_select.so")),
        deep_gemm=import_module("deep_gemm"),
        flashmla=torch.ops._flashmla_C,
        vllm=torch.ops._C,
        vllm_moe=torch.ops._moe_C,
    )
