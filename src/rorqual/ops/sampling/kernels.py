"""The launchers of the sampling operations, each of which is in a module with its kernels."""

from rorqual.ops.sampling.accept_kernels import accept_tokens
from rorqual.ops.sampling.draft_kernels import sample_drafts, sample_markov_drafts
from rorqual.ops.sampling.token_kernels import sample

__all__ = ["accept_tokens", "sample", "sample_drafts", "sample_markov_drafts"]
