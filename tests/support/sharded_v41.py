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
from rorqual.models.deepseek_v41 import model
from rorqual.models.layers import moe
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import init_mesh, open_store
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.runner.startup import load_runner
from tests.support.driving import SHARED_DEVICE, start_engine
from tests.support.recording import ActivationRecorder, run_teacher_forced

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
    choices = _collect_choices(golden)

    with _join_ranks(rank, folder, store_path):
        logits, _ = _run_with_replacements(folder, token_ids, choices)
        _, recorder = _run_with_replacements(folder, token_ids, choices | _collect_sublayer_inputs(golden))
    return logits, recorder


def _collect_choices(golden):
    choices = {}
    for layer_idx, expert_ids in enumerate(golden["experts"]):
        choices[f"layers.{layer_idx}.expert_ids"] = expert_ids
        if f"topk.{layer_idx}" in golden:
            choices[f"layers.{layer_idx}.topk"] = golden[f"topk.{layer_idx}"]
    return choices


def _collect_sublayer_inputs(golden):
    inputs = {}
    for layer_idx, (attn_in, ffn_in) in enumerate(zip(golden["sub.attn_in"], golden["sub.ffn_in"], strict=True)):
        inputs[f"layers.{layer_idx}.attn_in"] = attn_in
        # The file has the MoE's inputs only for the last positions. Any values will do for the others.
        inputs[f"layers.{layer_idx}.ffn_in"] = torch.cat((attn_in[: -len(ffn_in)], ffn_in))
    return inputs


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
    for layer_idx, layer in enumerate(layers):
        if layer.kv_source is not None:
            layer.kv_source = _wrap_kv_source(layer.kv_source, layer_idx, recorder)

    with (
        patch.object(model, "indexer_topk", recorder.wrap_output(model.indexer_topk, "topk")),
        patch.object(moe, "route", recorder.wrap_router(moe.route)),
    ):
        logits = run_teacher_forced(core, token_ids, recorder=recorder)
    core.close()
    return logits, recorder


def _wrap_kv_source(kv_source, layer_idx, recorder):
    """Returns `kv_source` with its input replaced, since it reads the attention's input before the attention does."""

    def recorded_kv_source(x, cos_sin, batch, bounded_replay):
        recorder.layer_idx = layer_idx
        recorder.batch = batch
        kv_source(recorder.record("attn_in", x), cos_sin, batch, bounded_replay)

    return recorded_kv_source


if __name__ == "__main__":
    _run_rank(1, Path(sys.argv[1]), sys.argv[2])
