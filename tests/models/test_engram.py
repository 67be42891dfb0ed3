import json
import shutil

import numpy as np
import psutil
import pytest
import torch

from rorqual import LLM
from rorqual.checkpoint.manifest import check_headers
from rorqual.checkpoint.reader import CheckpointReader
from rorqual.checkpoint.weights import WeightLoader
from rorqual.errors import CheckpointError, RequestError
from rorqual.models.deepseek_v41 import engram
from rorqual.models.deepseek_v41.hashing import NgramHasher
from rorqual.models.loader import read_architecture
from tests.support.checkpoints import QUANTIZED_V41, write_config
from tests.support.driving import generate, random_prompt, start_engine


@pytest.fixture(scope="module")
def real(released):
    return read_architecture(json.loads((released / "v4.1-flash" / "config.json").read_text()))


def test_the_real_constants(real):
    hashing = NgramHasher(real, np.arange(real.vocab_size))
    assert hashing.multipliers[:, 0].tolist() == [76632096046245, 67716810739261]
    assert hashing.primes[:, [0, -1]].tolist() == [[16000057, 16000463], [16000477, 16000889]]


def test_tables_of_203_gb_are_read_from_their_file(real, tmp_path, monkeypatch):
    """The file is sparse: only the rows that these n-grams name are written."""
    manifest = {name: spec for name, spec in real.build_manifest({}).items() if spec.is_mapped}
    header, size = {}, 0
    for name, spec in manifest.items():
        header[name] = {
            "dtype": spec.dtype,
            "shape": spec.shape,
            "data_offsets": [size, size := size + spec.local_bytes],
        }
    text, token_map = json.dumps(header).encode(), np.arange(real.vocab_size) % real.engram_compressed_vocab_size
    rng = np.random.default_rng(0)
    grams, expected = rng.integers(-1, real.vocab_size, (5, 4)), []
    rows = NgramHasher(real, token_map)(grams)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for index, (name, spec) in enumerate(manifest.items()):
            expected.append(rng.integers(0, 256, (5, 24, spec.shape[1]), np.uint8))
            for row, values in zip(rows[:, index // 2].flatten(), expected[-1].reshape(120, -1), strict=True):
                file.seek(8 + len(text) + header[name]["data_offsets"][0] + int(row) * spec.shape[1])
                file.write(values.tobytes())
        file.truncate(8 + len(text) + size)
    assert size > 202e9 and rows.max() * 256 > 2**36

    before, shards = psutil.Process().memory_info().rss, CheckpointReader(tmp_path, lambda name: True)
    check_headers(manifest, shards.headers)
    monkeypatch.setattr(engram, "read_token_map", lambda *_: token_map)
    tables = engram.EngramTables(real, WeightLoader(manifest, shards.read, torch.device("cpu"), torch.bfloat16, shards))
    for cold, tokens in (False, 5), (True, 5), (True, 1):
        tables._is_cold, out = cold, np.zeros((tokens, tables.bytes_per_token), np.uint8)
        tables(grams[:tokens], out)
        assert (out == np.concatenate([part.reshape(5, -1) for part in expected], 1)[:tokens]).all()
    assert psutil.Process().memory_info().rss - before < 64 << 20


def test_dummy_tables_take_no_memory_and_need_no_tokenizer(tmp_path, real):
    keys = "vocab_size", "num_embeddings", "n_heads", "head_dim", "compressed_vocab_size"
    config = QUANTIZED_V41 | {f"engram_{key}": getattr(real, f"engram_{key}") for key in keys}
    core = start_engine(write_config(tmp_path, config), load_format="dummy")
    [run] = generate(core, [random_prompt(400)], 3)
    assert run.logprobs.isfinite().all()
    assert sum(table.nbytes for _, table, _ in core.runner.step.model.host_embedding._sources) < 4 << 20


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"engram_compressed_vocab_size": 255}, "not this model's tokenizer"),
        ({"engram_vocab_size": 102}, "has 660 rows, but engram_vocab_size calls for 690"),
        ({"kv_source_layer_ids": [2]}, "layer 1 needs a KV source"),
        ({"text_config": {"candidate_topk_blocks": 2}}, "cannot fill index_topk"),
    ],
)
def test_configs_that_contradict_themselves(v41, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        start_engine(v41, hf_overrides=overrides)


def test_real_weights_need_the_tokenizer_even_for_token_ids(v41, tmp_path):
    shutil.copytree(v41, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing: V4\.1 needs it"):
        start_engine(tmp_path, skip_tokenizer_init=True)


def test_images_are_refused_and_bounded_replay_is_announced(v41, caplog):
    options = {"max_model_len": 64, "kv_cache_memory_bytes": "8M", "max_num_seqs": 1}
    with LLM(v41, swa_bounded_replay=True, **options) as llm, pytest.raises(RequestError, match="images"):
        llm.generate({"prompt_token_ids": [3], "multi_modal_data": {"image": b""}})
    assert "approximate" in caplog.text
