"""Log-probabilities of the model's own distribution. They are computed after a step, and only for those who ask."""

from typing import NamedTuple

from torch import Tensor

from rorqual.scheduler.messages import TokenLogprobs

LOGPROBS_SLICE_ROWS = 128  # rows of logits at a time, which bounds the scratch


class LogprobsTensors(NamedTuple):
    """On its way to the host: read it only when the step is done."""

    token_ids: Tensor  # [n]
    logprobs: Tensor
    ranks: Tensor
    top_token_ids: Tensor  # [n, alternatives]
    top_logprobs: Tensor

    def to_list(self) -> list[TokenLogprobs]:
        return [TokenLogprobs(*row) for row in zip(*(tensor.tolist() for tensor in self), strict=True)]


def compute_logprobs(logits: Tensor, tokens: Tensor, alternatives: int) -> LogprobsTensors:
    logprobs = logits.log_softmax(1)
    own = logprobs.gather(1, tokens[:, None].long())
    top = logprobs.topk(min(alternatives, logits.shape[1]))
    parts = tokens, own[:, 0], (logprobs > own).sum(1) + 1, top.indices, top.values
    return LogprobsTensors(*(part.to("cpu", non_blocking=True) for part in parts))


def trim_top_logprobs(entry: TokenLogprobs, alternatives: int) -> TokenLogprobs:
    top = entry.top_token_ids[:alternatives], entry.top_logprobs[:alternatives]
    return TokenLogprobs(entry.token_id, entry.logprob, entry.rank, *top)
