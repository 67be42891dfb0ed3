"""One step, as the scheduler orders it and as the runner reports it."""

from collections.abc import Sequence

import msgspec

from rorqual.scheduler.messages import EngineSamplingParams, TokenLogprobs


class AdmittedSequence(msgspec.Struct, frozen=True, array_like=True):
    """Gives a row of device state to a sequence."""

    seq_idx: int
    num_computed_tokens: int  # tokens that are in the cache already
    token_ids: Sequence[int]  # the prompt, then what was generated before a preemption
    prompt_len: int
    sampling_params: EngineSamplingParams


class ScheduledChunk(msgspec.Struct, frozen=True, array_like=True):
    """The next tokens of one row."""

    seq_idx: int
    end: int  # an upper bound on the row's length after this step
    token_ids: list[int] | None = None  # None: the row's last sample and its drafts, which only the device may know
    needs_sampling: bool = True
    needed_from: int = 0  # no earlier position will be sampled, scored or resumed from
    bounded_replay_range: tuple[int, int] = (
        0,
        0,
    )  # positions whose entries are cached; no window row exists before the first
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None
    prompt_target_ids: list[int] = []  # with prompt_logprobs, the prompt token that follows each of the first tokens
    max_num_drafts: int = 0  # the most that a decode verifies
    next_prompt_token_id: int = 0  # of the prompt, unless the chunk samples

    @property
    def num_tokens(self) -> int:
        return 1 + self.max_num_drafts if self.token_ids is None else len(self.token_ids)

    @property
    def num_samples(self) -> int:
        return 1 + self.max_num_drafts if self.needs_sampling else 0


class SchedulerOutput(msgspec.Struct, frozen=True, array_like=True):
    """The runner carries out the fields in order. No page is both read and written by one list of copies."""

    admitted_seqs: list[AdmittedSequence] = []
    page_table_updates: list[tuple[int, int, int]] = []  # row, entry of its page table, page
    page_copies_before: list[tuple[int, int]] = []  # source page, target page
    chunks: list[ScheduledChunk] = []
    page_copies_after: list[tuple[int, int]] = []


class GrammarBitmasks(msgspec.Struct, frozen=True, array_like=True):
    """What a guided step learns between its forward pass and its draws."""

    by_seq_idx: dict[int, list[bytes]] = {}  # for a row's first draws, a bit for each token that is allowed
    late_seq_indices: list[int] = []  # rows that draw nothing, and will feed the same tokens again
    shared_with: dict[int, int] = {}  # rows that use the masks of a row in `by_row`, as most rows that reason do


class ChunkOutput(msgspec.Struct, frozen=True, array_like=True):
    """What became of one chunk."""

    token_ids: list[int]  # empty if the chunk does not sample, or if its masks were late
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] = []
    num_verified_drafts: int = 0  # drafts that were verified; all but the last of `tokens` are accepted ones
    draft_token_ids: list[int] = []  # for its next step; only a guided step reads them back
    has_nonfinite_logits: bool = False  # a logit was NaN or infinite, so nothing else here may be used
