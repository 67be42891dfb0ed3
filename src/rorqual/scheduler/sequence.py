"""The scheduler's record of one sequence."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from hashlib import sha256

from rorqual.scheduler.messages import EngineSamplingParams, NewSequence, TokenLogprobs


@dataclass(eq=False)
class SharedPrompt:
    """What the `n` choices of a request have in common."""

    # The tokens and hashes are not lists, which every garbage collection would walk while a step is being planned.
    token_ids: "array[int]"
    salt_hash: bytes
    unit_hashes: tuple[bytes, ...] = ()
    num_cached_tokens: int | None = None  # The prefix hit of the first choice to be admitted, at its first admission.

    @classmethod
    def from_new_sequence(cls, new: NewSequence) -> "SharedPrompt":
        salt = b"" if new.cache_salt is None else b"+" + new.cache_salt.encode(errors="surrogatepass")
        return cls(array("i", new.prompt_token_ids), sha256(salt).digest())


@dataclass(eq=False, slots=True)
class Sequence:
    seq_id: int
    arrival_order: int
    prompt: SharedPrompt
    prompt_len: int
    sampling_params: EngineSamplingParams
    # hashes[i] names the salt and the first i + 1 units. This is the prompt's tuple until output extends it.
    unit_hashes: tuple[bytes, ...] | list[bytes]
    output_token_ids: list[int] = field(default_factory=list)  # committed tokens
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    epoch: int = 0  # grows when it loses its row, which voids the results still in flight
    is_paused: bool = False  # it is neither admitted nor decoded, for want of its masks
    recomputes_evicted_prefix: bool = False  # it recomputes a prefix that was evicted
    backdated_to: int | None = None  # if its prefix thrashes, the time of last use that it is cached with

    # While it waits. These are estimates, which spare each step a walk along its hashes.
    expected_hit_len: int = 0
    num_pages_needed: int = 0  # that no running sequence holds
    first_unshared_hash: bytes | None = None  # the hash of its first unit that no running sequence is known to share
    leader: "Sequence | None" = None  # a running sequence whose prefill it waits for
    awaited_len: int = 0  # of that prefill
    deferred_since_step: int | None = None  # the step since which it has let hits go first, although it is the oldest
    displaced_since_step: int | None = None  # the step since which only younger sequences have kept it out

    # While it has a row:
    seq_idx: int = -1
    page_table: list[int] = field(default_factory=list)  # its page table
    num_scheduled_tokens: int = (
        0  # tokens that the steps planned so far will have put in the cache, if all drafts are accepted
    )
    num_pending_steps: int = 0  # steps in flight that sample for it
    draft_token_ids: list[int] = field(default_factory=list)  # as its last result gave them
    prefill_end: int = 0  # tokens that were known at admission
    num_indexed_units: int = 0  # units that other sequences can find
    prefix_hit_len: int = 0  # the length that was restored
    last_snapshot_len: int = 0  # the last length at which it left a snapshot, or tried to
    rings_complete: bool = True  # its rings are complete: no layer has skipped their tokens
    # Lengths at which others part from it, and want a snapshot. Each maps to whether more are likely to.
    fork_points: dict[int, bool] = field(default_factory=dict)
    # The waiters that it leads, as an ordered set for each awaited length.
    followers: "dict[int, dict[Sequence, None]]" = field(default_factory=dict)

    @classmethod
    def from_new_sequence(cls, new: NewSequence, arrival: int, prompt: SharedPrompt | None = None) -> "Sequence":
        prompt = prompt or SharedPrompt.from_new_sequence(new)
        return cls(
            seq_id=new.seq_id,
            arrival_order=arrival,
            prompt=prompt,
            prompt_len=len(prompt.token_ids),
            sampling_params=new.sampling_params,
            unit_hashes=prompt.unit_hashes,
        )

    @property
    def num_tokens(self) -> int:
        """The number of tokens in the prompt and the committed output."""
        return self.prompt_len + len(self.output_token_ids)

    @property
    def num_output_tokens(self) -> int:
        return len(self.output_token_ids)

    @property
    def num_cached_tokens(self) -> int:
        """The hit to report, which leaves out whatever its own request has computed."""
        return self.prompt.num_cached_tokens or 0

    @property
    def max_computed_len(self) -> int:
        """The most tokens that it can ever feed: all but its last."""
        return self.prompt_len + self.sampling_params.max_tokens - 1

    @property
    def num_prefill_tokens_left(self) -> int:
        return (
            self.num_tokens - self.expected_hit_len
            if self.seq_idx < 0
            else max(self.prefill_end - self.num_scheduled_tokens, 0)
        )

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.sampling_params.prompt_logprobs is not None and not self.output_token_ids

    def get_token_ids(self, start: int, end: int) -> "array[int]":
        """Returns a slice of the prompt and the output."""
        output = self.output_token_ids[max(start - self.prompt_len, 0) : max(end - self.prompt_len, 0)]
        return self.prompt.token_ids[start:end] + array("i", output)

    def count_common_units(self, other: "Sequence", most: int, guess: int = 0) -> int:
        """Hashes are chained, so they agree up to some unit and never after. A right `guess` spares the search."""
        ours = self.unit_hashes
        theirs = other.unit_hashes
        most = min(most, len(ours), len(theirs))
        agrees_so_far = 0 < guess <= most and ours[guess - 1] == theirs[guess - 1]
        if agrees_so_far and (guess == most or ours[guess] != theirs[guess]):
            return guess
        return bisect_left(range(most), True, key=lambda unit: ours[unit] != theirs[unit])

    def update_unit_hashes(self, unit: int) -> None:
        start = len(self.unit_hashes) * unit
        end = self.num_tokens // unit * unit
        if start >= end:
            return
        tokens = self.get_token_ids(start, end)
        digest = self.unit_hashes[-1] if self.unit_hashes else self.prompt.salt_hash
        digests = []
        for offset in range(0, len(tokens), unit):
            digest = sha256(digest + tokens[offset : offset + unit].tobytes()).digest()
            digests.append(digest)
        if not self.output_token_ids:
            self.prompt.unit_hashes = self.unit_hashes = tuple(digests)
        elif isinstance(self.unit_hashes, tuple):
            self.unit_hashes = [*self.unit_hashes, *digests]
        else:
            self.unit_hashes += digests
