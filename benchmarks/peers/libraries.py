"""Loads the peers from a folder. docs/kernels.md says what it must hold."""

import sys
import tarfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch

ARCHIVE = "peers.tar.xz"
TORCH_LIBRARIES = "_flashmla_C.abi3.so", "_C_stable_libtorch.abi3.so", "_moe_C_stable_libtorch.abi3.so"
CONTENTS = "deep_gemm", "humming", "tvm_ffi", "sglang_topk.so", "deep_select.so", *TORCH_LIBRARIES


def find(folder: Path, scratch: Path) -> Path:
    """The folder itself, or `scratch` with its archive unpacked."""
    root = folder.resolve()
    if (folder / ARCHIVE).is_file():
        with tarfile.open(folder / ARCHIVE) as archive:
            archive.extractall(root := scratch, filter="data")
    if missing := [name for name in CONTENTS if not (root / name).exists()]:
        sys.exit(f"{folder} lacks {', '.join(missing)}; it must hold the peers, or a {ARCHIVE} of them")
    return root


def load(root: Path) -> SimpleNamespace:
    sys.path.insert(0, str(root))
    for name in TORCH_LIBRARIES:
        torch.ops.load_library(root / name)
    modules = {
        name: import_module("tvm_ffi").load_module(str(root / f"{name}.so")) for name in ("sglang_topk", "deep_select")
    }
    operators = {"flashmla": torch.ops._flashmla_C, "vllm": torch.ops._C, "vllm_moe": torch.ops._moe_C}
    return SimpleNamespace(deep_gemm=import_module("deep_gemm"), **modules, **operators)
