"""One step, as the scheduler orders it and as the runner reports it."""

from collections.abc import Sequence

import msgspec

from rorqual.scheduler.messages import Sampling, TokenLogprobs


class Admission(msgspec.Struct, frozen=True, array_like=True):
    """Gives a row of device state to a sequence."""

    row: int
    length: int  # tokens that are in the cache already
    tokens: Sequence[int]  # the prompt, then what was generated before a preemption
    prompt_length: int
    sampling: Sampling


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """The next tokens of one row."""

    row: int
    end: int  # an upper bound on the row's length after this step
    tokens: list[int] | None = None  # None: the row's last sample and its drafts, which only the device may know
    samples: bool = True
    needed_from: int = 0  # no earlier position will be sampled, scored or resumed from
    replay: tuple[int, int] = (0, 0)  # positions whose entries are cached; no window row exists before the first
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_targets: list[int] = []  # with prompt_logprobs, the prompt token that follows each of the first tokens
    drafts: int = 0  # the most that a decode verifies
    next_token: int = 0  # of the prompt, unless the chunk samples

    @property
    def size(self) -> int:
        return 1 + self.drafts if self.tokens is None else len(self.tokens)

    @property
    def draws(self) -> int:
        return 1 + self.drafts if self.samples else 0


class Plan(msgspec.Struct, frozen=True, array_like=True):
    """The runner carries out the fields in order. No page is both read and written by one list of copies."""

    admissions: list[Admission] = []
    mappings: list[tuple[int, int, int]] = []  # row, entry of its page table, page
    copies_before: list[tuple[int, int]] = []  # source page, target page
    chunks: list[Chunk] = []
    copies_after: list[tuple[int, int]] = []


class Masks(msgspec.Struct, frozen=True, array_like=True):
    """What a guided step learns between its forward pass and its draws."""

    by_row: dict[int, list[bytes]] = {}  # for a row's first draws, a bit for each token that is allowed
    late: list[int] = []  # rows that draw nothing, and will feed the same tokens again
    same_as: dict[int, int] = {}  # rows that use the masks of a row in `by_row`, as most rows that reason do


class Result(msgspec.Struct, frozen=True, array_like=True):
    """What became of one chunk."""

    tokens: list[int]  # empty if the chunk does not sample, or if its masks were late
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] = []
    drafted: int = 0  # drafts that were verified; all but the last of `tokens` are accepted ones
    drafts: list[int] = []  # for its next step; only a guided step reads them back
    not_finite: bool = False  # a logit was NaN or infinite, so nothing else here may be used
