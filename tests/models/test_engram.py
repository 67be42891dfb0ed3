"""Checks Engram's hash and tables at the released sizes, and the configs and inputs that V4.1 refuses."""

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
from rorqual.models.config_file import read_architecture
from rorqual.models.deepseek_v41 import engram_tables
from rorqual.models.deepseek_v41.hashing import NgramHasher
from tests.support.checkpoints import QUANTIZED_V41, write_config
from tests.support.driving import generate, random_prompt, start_engine
from tests.support.released import V41_FLASH

RELEASED = read_architecture(V41_FLASH)


def test_the_hash_has_the_released_constants():
    hasher = NgramHasher(RELEASED, np.arange(RELEASED.vocab_size))
    assert hasher.multipliers[:, 0].tolist() == [76632096046245, 67716810739261]
    assert hasher.primes[:, [0, -1]].tolist() == [[16000057, 16000463], [16000477, 16000889]]


def write_sparse_tables(path, manifest, row_indices, rng):
    """Writes a sparse safetensors file in which only the rows at `row_indices` hold data, which is random.

    The manifest lists each Engram layer's values and then its scales. The result is the [num_tokens, bytes_per_token]
    uint8 array that a gather of those rows must give.
    """
    entries = {}
    data_bytes = 0
    for name, spec in manifest.items():
        end = data_bytes + spec.local_bytes
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [data_bytes, end]}
        data_bytes = end
    header = json.dumps(entries).encode()

    num_tokens, _, num_hashes = row_indices.shape
    rows_by_table = []
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        data_offset = file.tell()
        for table_idx, (name, spec) in enumerate(manifest.items()):
            table_offset = data_offset + entries[name]["data_offsets"][0]
            row_bytes = spec.shape[1]
            rows = rng.integers(0, 256, (num_tokens * num_hashes, row_bytes), np.uint8)
            for row_idx, row in zip(row_indices[:, table_idx // 2].flatten(), rows, strict=True):
                file.seek(table_offset + int(row_idx) * row_bytes)
                file.write(row.tobytes())
            rows_by_table.append(rows.reshape(num_tokens, -1))
        file.truncate(data_offset + data_bytes)
    return np.concatenate(rows_by_table, axis=1)


def test_the_released_tables_are_read_from_their_file_without_being_loaded(tmp_path, monkeypatch):
    manifest = {name: spec for name, spec in RELEASED.build_manifest({}).items() if spec.is_mapped}
    token_map = np.arange(RELEASED.vocab_size) % RELEASED.engram_compressed_vocab_size
    rng = np.random.default_rng(0)
    ngrams = rng.integers(-1, RELEASED.vocab_size, (5, RELEASED.engram_max_ngram_size))
    row_indices = NgramHasher(RELEASED, token_map)(ngrams)
    expected = write_sparse_tables(tmp_path / "model.safetensors", manifest, row_indices, rng)
    assert sum(spec.local_bytes for spec in manifest.values()) > 202e9
    assert row_indices.max() * RELEASED.engram_head_dim > 2**36  # The byte offsets do not fit in 32 bits.

    rss_before = psutil.Process().memory_info().rss
    reader = CheckpointReader(tmp_path, lambda name: True)
    check_headers(manifest, reader.headers)
    monkeypatch.setattr(engram_tables, "read_token_map", lambda path, config: token_map)
    weights = WeightLoader(manifest, reader.read, torch.device("cpu"), torch.bfloat16, reader)
    tables = engram_tables.EngramTables(RELEASED, weights)

    def assert_gathers(num_tokens, is_cold):
        tables.is_cold = is_cold
        out = np.zeros((num_tokens, tables.bytes_per_token), np.uint8)
        assert list(tables.iter_gather(ngrams[:num_tokens], out)) == [0, 1]
        assert (out == expected[:num_tokens]).all()

    assert_gathers(5, is_cold=False)
    assert_gathers(5, is_cold=True)
    assert_gathers(1, is_cold=True)
    monkeypatch.setattr(engram_tables, "_MIN_THREADED_ROWS", 0)
    assert_gathers(5, is_cold=False)
    assert psutil.Process().memory_info().rss - rss_before < 64 << 20


def test_dummy_tables_of_the_released_size_are_small_and_need_no_tokenizer(tmp_path):
    config = QUANTIZED_V41 | {
        "engram_vocab_size": RELEASED.engram_vocab_size,
        "engram_num_embeddings": RELEASED.engram_num_embeddings,
        "engram_n_heads": RELEASED.engram_n_heads,
        "engram_head_dim": RELEASED.engram_head_dim,
        "engram_compressed_vocab_size": RELEASED.engram_compressed_vocab_size,
    }
    core = start_engine(write_config(tmp_path, config), load_format="dummy")
    [generation] = generate(core, [random_prompt(400)], 3)

    assert generation.logprobs.isfinite().all()
    tables_by_layer = core.runner.step.model.host_embedding.tables_by_layer
    assert sum(table.data.nbytes for tables in tables_by_layer for table in tables) < 4 << 20


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"engram_compressed_vocab_size": 255}, "not this model's tokenizer"),
        ({"engram_vocab_size": 102}, "has 660 rows, but engram_vocab_size calls for 690"),
        ({"kv_source_layer_ids": [2]}, "layer 1 needs a KV source"),
        ({"text_config": {"candidate_topk_blocks": 2}}, "cannot fill index_topk"),
    ],
)
def test_an_inconsistent_config_is_refused(v41, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        start_engine(v41, hf_overrides=overrides)


def test_real_weights_need_the_tokenizer_even_for_token_ids(v41, tmp_path):
    shutil.copytree(v41, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing: V4\.1 needs it"):
        start_engine(tmp_path, skip_tokenizer_init=True)


def test_images_are_refused_and_bounded_replay_is_logged_as_approximate(v41, caplog):
    options = {"max_model_len": 64, "kv_cache_memory_bytes": "8M", "max_num_seqs": 1}
    with LLM(v41, swa_bounded_replay=True, **options) as llm, pytest.raises(RequestError, match="images"):
        llm.generate({"prompt_token_ids": [3], "multi_modal_data": {"image": b""}})
    assert "approximate" in caplog.text
