"""Computes logprobs after a step, and only for the sequences that ask for them.

They are those of the model's own distribution, before bias, penalties and temperature.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from rorqual.device.transfer import upload
from rorqual.models.interface import Model
from rorqual.scheduler.messages import TokenLogprobs
from rorqual.scheduler.output import ScheduledChunk

# Logprobs are computed for this many rows of logits at a time, which bounds their scratch memory.
LOGPROBS_SLICE_ROWS = 128
_ROW_ALIGNMENT = 4  # So many float32 values fill one of torch's vector loads.


class LogprobsTensors(NamedTuple):
    """Logprobs that are being copied to the host. They may be read only when their step is done."""

    token_ids: Tensor  # [num_tokens] int32 or int64
    logprobs: Tensor  # [num_tokens] float32
    ranks: Tensor  # [num_tokens] int64. The likeliest token has rank 1.
    top_token_ids: Tensor  # [num_tokens, num_logprobs] int64
    top_logprobs: Tensor  # [num_tokens, num_logprobs] float32

    def to_list(self) -> list[TokenLogprobs]:
        rows = zip(*(tensor.tolist() for tensor in self), strict=True)
        return [
            TokenLogprobs(
                token_id=token_id, logprob=logprob, rank=rank, top_token_ids=top_token_ids, top_logprobs=top_logprobs
            )
            for token_id, logprob, rank, top_token_ids, top_logprobs in rows
        ]


def compute_sample_logprobs(
    chunks: Sequence[ScheduledChunk], logits: Tensor, token_ids: Tensor
) -> list[LogprobsTensors]:
    """Returns, in slices, the logprobs of every sample whose chunk asks for them.

    `logits` is [num_samples, vocab_size] float32, and `token_ids` is [num_samples] int32. Every sample gets as many top
    logprobs as any chunk asks for, and `trim_top_logprobs` drops the excess.
    """
    num_logprobs_by_sample = [chunk.num_logprobs for chunk in chunks for _ in range(chunk.num_samples)]
    sample_indices = [i for i, num_logprobs in enumerate(num_logprobs_by_sample) if num_logprobs is not None]
    if not sample_indices:
        return []

    max_num_logprobs = max(num_logprobs or 0 for num_logprobs in num_logprobs_by_sample)
    index_slices = upload(np.array(sample_indices), logits.device).split(LOGPROBS_SLICE_ROWS)
    return [
        compute_logprobs(logits[indices], token_ids[indices].clamp_min_(0), max_num_logprobs)
        for indices in index_slices
    ]


def compute_prompt_logprobs(
    chunks: Sequence[ScheduledChunk], hidden_states: Tensor | None, model: Model
) -> list[list[LogprobsTensors]]:
    """Returns each chunk's prompt logprobs in slices. `hidden_states` has a row for each token of the batch."""
    slices_by_chunk: list[list[LogprobsTensors]] = [[] for _ in chunks]
    start = 0
    for chunk, slices in zip(chunks, slices_by_chunk, strict=True):
        if chunk.prompt_target_ids:
            assert hidden_states is not None
            num_logprobs = chunk.num_prompt_logprobs or 0
            end = start + len(chunk.prompt_target_ids)
            hidden_slices = hidden_states[start:end].split(LOGPROBS_SLICE_ROWS)
            target_slices = upload(np.array(chunk.prompt_target_ids), hidden_states.device).split(LOGPROBS_SLICE_ROWS)
            for hidden_slice, target_ids in zip(hidden_slices, target_slices, strict=True):
                slices.append(compute_logprobs(model.compute_logits(hidden_slice), target_ids, num_logprobs))
        start += chunk.num_tokens
    return slices_by_chunk


def compute_logprobs(logits: Tensor, token_ids: Tensor, num_logprobs: int) -> LogprobsTensors:
    """Finds each token's logprob and rank, and the `num_logprobs` likeliest tokens, and starts their copy to the host.

    `logits` is [num_tokens, vocab_size] float32, and `token_ids` is [num_tokens] int32 or int64.
    """
    logprobs = _log_softmax(logits)
    token_logprobs = logprobs.gather(1, token_ids[:, None].long())
    top = logprobs.topk(min(num_logprobs, logits.shape[1]))
    ranks = (logprobs > token_logprobs).sum(1) + 1
    return LogprobsTensors(
        token_ids=token_ids.to("cpu", non_blocking=True),
        logprobs=token_logprobs[:, 0].to("cpu", non_blocking=True),
        ranks=ranks.to("cpu", non_blocking=True),
        top_token_ids=top.indices.to("cpu", non_blocking=True),
        top_logprobs=top.values.to("cpu", non_blocking=True),
    )


def _log_softmax(logits: Tensor) -> Tensor:
    """Computes `log_softmax` over [num_tokens, vocab_size] float32, with the same bits for a row in any batch.

    On a GPU, the order of torch's sum depends on the alignment of the row's address, so all rows are aligned first.
    """
    vocab_size = logits.shape[1]
    if vocab_size % _ROW_ALIGNMENT == 0:
        return logits.log_softmax(1)
    padded_logits = pad(logits, (0, -vocab_size % _ROW_ALIGNMENT), value=-math.inf)
    return padded_logits.log_softmax(1)[:, :vocab_size]


def trim_top_logprobs(entry: TokenLogprobs, num_logprobs: int) -> TokenLogprobs:
    """Keeps only the `num_logprobs` likeliest alternatives."""
    return TokenLogprobs(
        token_id=entry.token_id,
        logprob=entry.logprob,
        rank=entry.rank,
        top_token_ids=entry.top_token_ids[:num_logprobs],
        top_logprobs=entry.top_logprobs[:num_logprobs],
    )
