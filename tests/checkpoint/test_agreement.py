"""Ranks that read their own folders must hold the same model."""

import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.checkpoint.agreement import compute_tensor_fingerprints
from rorqual.checkpoint.reader import CheckpointReader
from rorqual.config import EngineConfig
from rorqual.errors import CheckpointError
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import init_mesh
from rorqual.parallel.rendezvous import Rendezvous
from tests.support.checkpoints import DEEPSEEK, V41, rewrite_tensors, write_checkpoint, write_config

EXPERT = "layers.2.ffn.experts.4.w2.weight"


def verdicts(*folders):
    """Each rank's error, or None. The ranks are threads, joined as torchrun's processes are."""
    store, size = torch.distributed.HashStore(), len(folders)

    def run(rank):
        loader = ModelLoader(EngineConfig(model=folders[rank], prefill_context_parallel_size=size), folders[rank], rank)
        mesh = init_mesh(loader.parallel_rank, Rendezvous(rank, size, rank, size), store, torch.device("cpu"))
        try:
            loader.check_ranks_agree(mesh)
        except CheckpointError as error:
            return str(error)
        finally:
            mesh.all_gather_object()
            mesh.close()

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


@pytest.fixture
def copy(deepseek, tmp_path):
    return shutil.copytree(deepseek, tmp_path / "copy")


def nudge(tensors):
    tensors[EXPERT][17, 3] += 1


def test_every_rank_names_the_one_that_differs_from_the_majority(deepseek, copy):
    [message] = set(verdicts(rewrite_tensors(copy, nudge), deepseek, deepseek))
    assert message.startswith(f"rank 0 holds a different model from rank 1: its tensor {EXPERT} is BF16 [64, 48]")


def test_configs_are_compared(deepseek, copy):
    [message] = set(verdicts(deepseek, write_config(copy, DEEPSEEK | {"routed_scaling_factor": 2.5})))
    assert "rank 1 holds a different model from rank 0: its config routed_scaling_factor is 2.5, not 1.5" in message


def test_headers_are_compared(deepseek, copy):
    rewrite_tensors(copy, lambda tensors: tensors.update({"norm.weight": tensors["norm.weight"].float()}))
    [message] = set(verdicts(deepseek, copy))
    assert "its tensor norm.weight is F32" in message


def test_the_vocabulary_that_engram_hashes_is_compared(tmp_path):
    config = V41 | {"engram_compressed_vocab_size": 255}
    folders = [write_checkpoint(tmp_path / name, config) for name in ("first", "second")]
    for token, folder in enumerate(folders, 1):
        path = folder / "tokenizer.json"
        path.write_text(path.read_text().replace(f'"t{token}"', '"T0"'))
    [message] = set(verdicts(*folders))
    assert "its file tokenizer.json" in message


def test_a_copy_may_be_sharded_and_described_differently(deepseek, tmp_path):
    tensors = load_file(deepseek / "model.safetensors")
    config = json.loads((deepseek / "config.json").read_text())
    folder = write_config(tmp_path, dict(reversed(config.items())) | {"_name_or_path": "elsewhere"})
    for part in 0, 1:
        save_file({name: tensors[name] for name in list(tensors)[part::2]}, folder / f"model-{part}.safetensors")
    assert verdicts(deepseek, folder) == [None, None]


@pytest.mark.parametrize("index", [0, 1 << 15, -1])
def test_a_large_checkpoint_is_sampled_at_each_tensors_start_middle_and_end(tmp_path, monkeypatch, index):
    def fingerprints(tensor):
        save_file({"weight": tensor}, tmp_path / "model.safetensors")
        return compute_tensor_fingerprints(CheckpointReader(tmp_path, lambda name: True))

    monkeypatch.setattr("rorqual.checkpoint.agreement._TOTAL_SAMPLES", 1)
    tensor = torch.ones(1 << 16)
    before = fingerprints(tensor)
    tensor[index] = 2
    assert fingerprints(tensor) != before


@pytest.mark.slow
def test_torchrun_nodes_with_different_weights_do_not_serve(deepseek, copy, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    serve = ["-m", "rorqual", "serve", "--port=0", "--device=cpu", "--skip-tokenizer-init", "-tp=2"]
    log = tmp_path / "log"
    with log.open("w") as output, ExitStack() as cleanup:
        nodes = []
        for rank, folder in enumerate([deepseek, rewrite_tensors(copy, nudge)]):
            command = [*launcher, f"--master-port={port}", f"--node-rank={rank}", *serve, "--model", folder]
            nodes.append(cleanup.enter_context(subprocess.Popen(command, stderr=output)))
            cleanup.callback(nodes[-1].terminate)
        statuses = [node.wait(timeout=300) for node in nodes]
    assert all(statuses)
    assert f"rank 1 holds a different model from rank 0: its tensor {EXPERT}" in log.read_text()
    assert "Ready on" not in log.read_text()
