"""The scheduler's description of one step, and the model runner's outputs for it."""

from collections.abc import Sequence

import msgspec

from rorqual.scheduler.messages import EngineSamplingParams, TokenLogprobs


class AdmittedSequence(msgspec.Struct, frozen=True, array_like=True):
    """A sequence that starts or resumes in this step. The runner initializes the device state at `seq_idx` from it."""

    seq_idx: int
    num_computed_tokens: int  # The number of tokens that are already in the KV cache.
    token_ids: Sequence[int]  # The prompt, followed by any tokens that were generated before a preemption.
    prompt_len: int
    sampling_params: EngineSamplingParams


class ScheduledChunk(msgspec.Struct, frozen=True, array_like=True):
    """The tokens that one sequence runs in one step: either a part of its prefill, or a decode."""

    seq_idx: int
    # The number of the sequence's tokens in the KV cache after this step. For a decode it is an upper bound, because
    # drafts may be rejected.
    end: int
    # It is None for a decode, whose input is the last sampled token and its drafts. Only the device may know those yet.
    token_ids: list[int] | None = None
    needs_sampling: bool = True  # It is False for every chunk of a prefill but the last.
    # No earlier position will be sampled from, given a logprob or resumed from, so the model's last layers may skip the
    # tokens that cannot affect this position.
    needed_from: int = 0
    # The start and end of the positions that bounded replay runs again. Their compressed entries are already cached,
    # and the sliding window holds nothing before the start.
    bounded_replay_range: tuple[int, int] = (0, 0)
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None
    # For prompt logprobs, the token that follows each of the chunk's tokens. The prompt's last token has none.
    prompt_target_ids: list[int] = []
    max_num_drafts: int = 0  # The maximum number of draft tokens that a decode verifies.
    next_prompt_token_id: int = 0  # The token that follows a prefill chunk that does not sample. A drafter needs it.

    @property
    def num_tokens(self) -> int:
        """The number of tokens that the chunk takes up in the batch."""
        return 1 + self.max_num_drafts if self.token_ids is None else len(self.token_ids)

    @property
    def num_samples(self) -> int:
        """The number of positions at which the chunk samples a token."""
        return 1 + self.max_num_drafts if self.needs_sampling else 0


class SchedulerOutput(msgspec.Struct, frozen=True, array_like=True):
    """Everything that a model runner needs for one step. The runner carries out the fields in order.

    A page copy is a pair of a source page and a target page. Within one list of copies, no page is both.
    """

    admitted_seqs: list[AdmittedSequence] = []
    # Each update is a `seq_idx`, an index into that sequence's page table, and the page to store there.
    page_table_updates: list[tuple[int, int, int]] = []
    page_copies_before: list[tuple[int, int]] = []  # They give admitted sequences their own copies of cached pages.
    chunks: list[ScheduledChunk] = []
    page_copies_after: list[tuple[int, int]] = []  # They take snapshots of rings.


class GrammarBitmasks(msgspec.Struct, frozen=True, array_like=True):
    """The structured output bitmasks of one step. The runner gets them between its forward pass and sampling."""

    # The bitmasks for a sequence's first sampled positions. Each has a bit for every token id, set if it is allowed.
    by_seq_idx: dict[int, list[bytes]] = {}
    # The sequences whose bitmasks are not ready. They sample nothing, and will run the same tokens again.
    late_seq_indices: list[int] = []
    # Maps a `seq_idx` to the key of `by_seq_idx` whose bitmasks it uses. Most sequences that are reasoning share one.
    shared_with: dict[int, int] = {}


class ChunkOutput(msgspec.Struct, frozen=True, array_like=True):
    """The model runner's output for one `ScheduledChunk`."""

    # The accepted drafts, followed by one sampled token. It is empty if the chunk does not sample, or if its bitmasks
    # were late.
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] = []
    num_verified_drafts: int = 0
    draft_token_ids: list[int] = []  # The drafts for the next step. Only a step with bitmasks copies them to the host.
    has_nonfinite_logits: bool = False  # A logit was NaN or infinite, so no other field may be used.
