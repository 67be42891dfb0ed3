"""Tests that a token's attention has the same bits in any chunk and any batch, on every path of the launcher."""

import pytest
import torch

from rorqual.device.target import Target, current_target, use_target
from rorqual.kv_cache.region import RecordFormat
from tests.support.chunks import Chunk
from tests.support.driving import DEVICE
from tests.support.sparse_attention import V41, Layer, Shape

GRAPH_MAX_SEQ_LEN = 8192


SMALL = Shape(
    seq_len=200,
    compress_ratio=2,
    num_heads=4,
    head_dim=32,
    rope_dim=16,
    sliding_window=20,
    window_format=RecordFormat.PLAIN,
    entry_format=RecordFormat.PLAIN,
    dtype=torch.float32,
)
RELEASED_SHAPES = {
    "window": Shape(seq_len=1200, compress_ratio=0),
    "csa": Shape(seq_len=2500, compress_ratio=4, top_k=512),
    # The ratio is lower than a real layer's, so that a short sequence has thousands of entries.
    "hca": Shape(seq_len=2500, compress_ratio=1),
    "v4.1": V41,
    "v4.1-tensor-parallel": V41._replace(num_heads=8),
    "v4-pro": Shape(seq_len=2500, compress_ratio=2, top_k=1024, num_heads=128),
}
GPU_CASES = [
    *(pytest.param(shape, "native", id=name, marks=pytest.mark.gpu) for name, shape in RELEASED_SHAPES.items()),
    *(
        pytest.param(RELEASED_SHAPES[name], "portable", id=f"{name}-portable", marks=pytest.mark.gpu)
        for name in ("csa", "hca", "v4.1")
    ),
    pytest.param(SMALL._replace(seq_len=1200, dtype=torch.float16), "native", id="float16", marks=pytest.mark.gpu),
]


@pytest.fixture
def target(request, kernels):
    """Runs this GPU's own kernels for the parameter "native", and those of sm_89 for "portable"."""
    with use_target(Target((8, 9)) if request.param == "portable" else current_target()):
        yield


def list_sample_positions(shape):
    """Returns positions with one key, with a partial window, with a partial block of entries, and the last."""
    return [0, shape.sliding_window // 2 + 3, shape.sliding_window + 21, shape.seq_len - 1]


@pytest.mark.parametrize(
    ("shape", "target"),
    [
        pytest.param(SMALL, "native", id="small"),
        pytest.param(SMALL._replace(top_k=40), "native", id="small-top-k"),
        *GPU_CASES,
    ],
    indirect=["target"],
)
def test_a_decode_equals_a_chunks_token_on_a_gpu_of_any_size(target, shape):
    layer = Layer(shape)
    positions = list_sample_positions(shape)
    decodes = [Chunk(0, position, position + 1) for position in positions]
    layer.check(decodes)
    expected = layer.attend(decodes, num_decodes=len(decodes))

    # Each position now ends a chunk of up to two tokens, which a token of padding follows.
    chunks = [Chunk(0, max(position - 1, 0), position + 1, num_padding=1) for position in positions]
    rows = [0, 3, 6, 9]
    for num_sms in (1, 70, 1000):
        out = layer.attend(chunks, num_sms=num_sms, graph_max_seq_len=GRAPH_MAX_SEQ_LEN)
        assert torch.equal(out[rows], expected), num_sms
        assert not out[[row + 1 for row in rows]].view(torch.float32).any(), num_sms


@pytest.mark.parametrize(("shape", "target"), GPU_CASES, indirect=["target"])
def test_a_token_has_the_same_bits_on_both_sides_of_every_threshold(target, shape):
    layer = Layer(shape)
    seq_len = shape.seq_len
    expected = layer.attend([Chunk(0, 0, seq_len)], workspace_rows=4 * seq_len)
    assert torch.equal(layer.attend([Chunk(0, 0, seq_len)]), expected)

    for num_tokens in [2**exponent + extra for exponent in range(10) for extra in (0, 1)]:
        for start in (0, 100, seq_len - num_tokens):
            out = layer.attend([Chunk(0, start, start + num_tokens)], workspace_rows=4 * seq_len)
            assert torch.equal(out, expected[start : start + num_tokens]), (num_tokens, start)

    # The decodes of a step with a key table do not use it.
    decodes = [Chunk(0, position, position + 1) for position in list_sample_positions(shape)]
    chunks = [*decodes, Chunk(0, seq_len - 700, seq_len), Chunk(0, 30, 70, num_padding=3)]
    positions = torch.tensor([position for chunk in chunks for position in chunk.positions], device=DEVICE)
    out = layer.attend(chunks, workspace_rows=4 * seq_len, num_decodes=len(decodes))
    assert torch.equal(out[positions >= 0], expected[positions[positions >= 0]])


@pytest.mark.gpu
def test_drafts_that_attend_without_a_causal_mask_have_the_same_bits_in_any_batch(kernels):
    layer = Layer(V41._replace(compress_ratio=0, top_k=0, sliding_window=133, is_causal=False))
    chunks = [Chunk(0, 3, 8), Chunk(0, 300, 305)]
    layer.check(chunks)

    assert torch.equal(layer.attend(chunks, num_sms=1), layer.attend(chunks))
