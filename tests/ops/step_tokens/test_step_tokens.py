"""Checks how tokens move between the sequences' state and the batches, in the references and in the kernels."""

import numpy as np
import pytest
import torch

from rorqual.device.transfer import upload_packed
from rorqual.ops.common.dispatch import find_launcher
from rorqual.ops.sampling import NO_TOKEN
from rorqual.ops.step_tokens import advance_sequences, build_draft_chunks, store_drafts
from rorqual.runner.inputs import ForwardInputs, prepare_forward_inputs
from rorqual.runner.states import SequenceStates
from rorqual.scheduler.output import ScheduledChunk
from tests.support.driving import DEVICE

PADDING_IDX = 5


@pytest.fixture(params=["reference", "kernel"])
def implement(request):
    """Returns a function that gives one implementation of an operation."""
    if request.param == "reference":
        return lambda operation: operation.__wrapped__
    request.getfixturevalue("kernels")
    return lambda operation: find_launcher(operation.__wrapped__)


def to_device(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.fixture
def state():
    """Sequence 1 has room for two more tokens, 2 has just finished, and 3 finished a step earlier."""
    state = SequenceStates(PADDING_IDX, 64, torch.device(DEVICE), num_speculative_tokens=2).sampler
    state.lengths[:PADDING_IDX] = to_device([10, 20, 30, 41, 50])
    state.max_lengths[:PADDING_IDX] = to_device([99, 22, 30, 40, 9999])
    state.next_input_ids[:4] = to_device([[1, 2, NO_TOKEN], [3, 4, 5], [6, NO_TOKEN, NO_TOKEN], [7, 8, 9]])
    return state


def test_a_step_reads_its_tokens_and_lengthens_its_sequences(implement, state):
    # The prefill is longer than one of the kernel's blocks.
    prompt = (np.arange(1200) % 64).tolist()
    chunks = [ScheduledChunk(seq_idx, end=0, max_num_drafts=2) for seq_idx in (1, 0, 2, PADDING_IDX)]
    chunks.append(ScheduledChunk(4, end=1250, token_ids=prompt))
    inputs = ForwardInputs._make(upload_packed(prepare_forward_inputs(chunks, PADDING_IDX), torch.device(DEVICE)))

    token_ids, positions = implement(advance_sequences)(
        inputs.token_ids, inputs.seq_indices, inputs.tokens_before, inputs.length_increments, state
    )
    assert token_ids.tolist() == [3, 4, 0, 1, 2, 0] + [0] * 6 + prompt
    assert positions.tolist() == [20, 21, -1, 10, 11, -1] + [-1] * 6 + list(range(50, 1250))
    assert state.lengths.tolist() == [11, 21, 31, 41, 1250, -1]


def test_a_drafters_chunks_start_with_the_sampled_tokens(implement, state):
    chunks = implement(build_draft_chunks)(to_device([2, 0, 3, PADDING_IDX]), 2, 63, -1, state)
    assert {name: field.tolist() for name, field in chunks._asdict().items()} == {
        "token_ids": [6, 63, 1, 63, 7, 63, 0, 63],
        "positions": [29, 30, 9, 10, -1, -1, -1, -1],
        "seq_indices": [2, 2, 0, 0, 3, 3, PADDING_IDX, PADDING_IDX],
        "tokens_before": [0, 1] * 4,
        "tokens_after": [1, 0] * 4,
        "zeros": [0] * 8,
        "unsharded_indices": list(range(8)),
        "tile_indices": [0, 0, 1, 1, 2, 2, 3, 3],
        "tile_starts": [0, 2, 4, 6, 8],
    }


def test_no_draft_is_stored_beyond_a_sequences_limit(implement, state):
    implement(store_drafts)(to_device([[11, 12], [13, 14], [15, 16]]), to_device([2, 1, 0]), state)
    assert state.next_input_ids[:3].tolist() == [[1, 15, 16], [3, 13, NO_TOKEN], [6, NO_TOKEN, NO_TOKEN]]
