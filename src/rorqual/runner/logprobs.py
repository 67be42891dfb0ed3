"""Log-probabilities of the model's own distribution. They are computed after a step, and only for those who ask."""

from typing import NamedTuple

from torch import Tensor

from rorqual.scheduler.messages import TokenLogprobs

SLAB_ROWS = 128  # rows of logits at a time, which bounds the scratch


class Scored(NamedTuple):
    """On its way to the host: read it only when the step is done."""

    tokens: Tensor  # [n]
    logprobs: Tensor
    ranks: Tensor
    top_tokens: Tensor  # [n, alternatives]
    top_logprobs: Tensor

    def unpack(self) -> list[TokenLogprobs]:
        return [TokenLogprobs(*row) for row in zip(*(tensor.tolist() for tensor in self), strict=True)]


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> Scored:
    logprobs = logits.log_softmax(1)
    own = logprobs.gather(1, tokens[:, None].long())
    top = logprobs.topk(min(alternatives, logits.shape[1]))
    parts = tokens, own[:, 0], (logprobs > own).sum(1) + 1, top.indices, top.values
    return Scored(*(part.to("cpu", non_blocking=True) for part in parts))


def trimmed(entry: TokenLogprobs, alternatives: int) -> TokenLogprobs:
    top = entry.top_tokens[:alternatives], entry.top_logprobs[:alternatives]
    return TokenLogprobs(entry.token, entry.logprob, entry.rank, *top)
