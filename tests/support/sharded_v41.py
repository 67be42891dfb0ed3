"""Runs the quantized golden V4.1 on two tensor-parallel ranks, with activations replaced by the golden ones.

An engine's workers cannot be patched from outside. So here each rank is a whole engine that schedules for itself, and
both are given the same request. Rank 1 is `python -m tests.support.sharded_v41 FOLDER STORE_PATH`.
"""

import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from rorqual.config import EngineConfig
from rorqual.models.deepseek_v41 import attention
from rorqual.models.layers import moe
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import init_mesh, open_store
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.startup import load_runner
from tests.support.driving import SHARED_DEVICE, start_engine
from tests.support.recording import (
    ActivationRecorder,
    collect_v41_selections,
    collect_v41_sublayer_inputs,
    run_teacher_forced,
)

_TP_SIZE = 2
_REPOSITORY_ROOT = Path(__file__).parents[2]


def run_on_two_ranks(folder, store_path):
    """Returns the result of `_run_rank` on rank 0, which is this process."""
    command = [sys.executable, "-m", __name__, str(folder), str(store_path)]
    with subprocess.Popen(command, cwd=_REPOSITORY_ROOT) as other_rank:
        try:
            result = _run_rank(0, folder, str(store_path))
            assert other_rank.wait(timeout=60) == 0
        finally:
            other_rank.kill()
    return result


def _run_rank(rank, folder, store_path):
    """Runs the golden sequence twice, both times with the golden top-k indices and experts.

    Returns the first run's logits, and the `ActivationRecorder` of the second, in which every sublayer also gets its
    golden input.
    """
    golden = load_file(folder / "expected.safetensors")
    token_ids = golden["input_ids"].tolist()
    selections = collect_v41_selections(golden)

    with _join_ranks(rank, folder, store_path):
        logits, _ = _run_with_replacements(folder, token_ids, selections)
        _, recorder = _run_with_replacements(folder, token_ids, selections | collect_v41_sublayer_inputs(golden))
    return logits, recorder


@contextmanager
def _join_ranks(rank, folder, store_path):
    """Makes each single-rank engine that starts inside the context load this rank's shard, and use the shared mesh."""
    shard_options = {"tensor_parallel_size": _TP_SIZE, "enable_expert_parallel": False, "device": SHARED_DEVICE}
    loader = ModelLoader(EngineConfig(model=str(folder), **shard_options), folder, rank)
    rendezvous = Rendezvous(
        rank=rank, world_size=_TP_SIZE, local_rank=rank, local_world_size=_TP_SIZE, store_path=store_path
    )
    mesh = init_mesh(loader.parallel_rank, rendezvous, open_store(rendezvous), torch.device(SHARED_DEVICE))

    def load_shard(config, *_):
        return load_runner(replace(config, **shard_options), loader, mesh)

    try:
        with patch("rorqual.engine.core.load_runner", load_shard):
            yield
        mesh.barrier()
    finally:
        mesh.close()


def _run_with_replacements(folder, token_ids, replacements):
    core = start_engine(folder, enforce_eager=True)
    layers = core.runner.step.model.layers
    recorder = ActivationRecorder(replacements)
    recorder.wrap_layers(layers)
    recorder.wrap_kv_sources(layers)

    with (
        patch.object(attention, "indexer_topk", recorder.wrap_output(attention.indexer_topk, "topk")),
        patch.object(moe, "route", recorder.wrap_router(moe.route)),
    ):
        logits = run_teacher_forced(core, token_ids, recorder=recorder)
    core.close()
    return logits, recorder


if __name__ == "__main__":
    _run_rank(1, Path(sys.argv[1]), sys.argv[2])
