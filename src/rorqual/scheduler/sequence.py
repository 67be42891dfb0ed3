"""The scheduler's record of one sequence."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from hashlib import sha256

from rorqual.scheduler.messages import NewSequence, Sampling, TokenLogprobs


@dataclass(eq=False)
class SharedPrompt:
    """What the `n` choices of a request have in common."""

    # The tokens and hashes are not lists, which every garbage collection would walk while a step is being planned.
    tokens: "array[int]"
    salt: bytes
    hashes: tuple[bytes, ...] = ()
    cached_tokens: int | None = None  # The prefix hit of the first choice to be admitted, at its first admission.

    @classmethod
    def of(cls, new: NewSequence) -> "SharedPrompt":
        salt = b"" if new.cache_salt is None else b"+" + new.cache_salt.encode(errors="surrogatepass")
        return cls(array("i", new.prompt), sha256(salt).digest())


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    arrival: int
    prompt: SharedPrompt
    prompt_length: int
    sampling: Sampling
    # hashes[i] names the salt and the first i + 1 units. This is the prompt's tuple until output extends it.
    hashes: tuple[bytes, ...] | list[bytes]
    output: list[int] = field(default_factory=list)  # committed tokens
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    epoch: int = 0  # grows when it loses its row, which voids the results still in flight
    paused: bool = False  # it is neither admitted nor decoded, for want of its masks
    is_miss: bool = False  # it recomputes a prefix that was evicted
    backdated_to: int | None = None  # if its prefix thrashes, the time of last use that it is cached with

    # While it waits. These are estimates, which spare each step a walk along its hashes.
    expected_hit: int = 0
    pages_needed: int = 0  # that no running sequence holds
    first_unshared: bytes | None = None  # the hash of its first unit that no running sequence is known to share
    leader: "Sequence | None" = None  # a running sequence whose prefill it waits for
    awaited_length: int = 0  # of that prefill
    deferred_since: int | None = None  # the step since which it has let hits go first, although it is the oldest
    displaced_since: int | None = None  # the step since which only younger sequences have kept it out

    # While it has a row:
    row: int = -1
    pages: list[int] = field(default_factory=list)  # its page table
    scheduled: int = 0  # tokens that the steps planned so far will have put in the cache, if all drafts are accepted
    pending: int = 0  # steps in flight that sample for it
    drafts: list[int] = field(default_factory=list)  # as its last result gave them
    prefill_end: int = 0  # tokens that were known at admission
    published: int = 0  # units that other sequences can find
    hit: int = 0  # the length that was restored
    saved: int = 0  # the last length at which it left a snapshot, or tried to
    whole: bool = True  # its rings are complete: no layer has skipped their tokens
    # Lengths at which others part from it, and want a snapshot. Each maps to whether more are likely to.
    branches: dict[int, bool] = field(default_factory=dict)
    # The waiters that it leads, as an ordered set for each awaited length.
    followers: "dict[int, dict[Sequence, None]]" = field(default_factory=dict)

    @classmethod
    def start(cls, new: NewSequence, arrival: int, prompt: SharedPrompt | None = None) -> "Sequence":
        prompt = prompt or SharedPrompt.of(new)
        return cls(
            id=new.id,
            arrival=arrival,
            prompt=prompt,
            prompt_length=len(prompt.tokens),
            sampling=new.sampling,
            hashes=prompt.hashes,
        )

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the committed output."""
        return self.prompt_length + len(self.output)

    @property
    def generated(self) -> int:
        return len(self.output)

    @property
    def cached_tokens(self) -> int:
        """The hit to report, which leaves out whatever its own request has computed."""
        return self.prompt.cached_tokens or 0

    @property
    def limit(self) -> int:
        """The most tokens that it can ever feed: all but its last."""
        return self.prompt_length + self.sampling.max_tokens - 1

    @property
    def prefill_left(self) -> int:
        return self.length - self.expected_hit if self.row < 0 else max(self.prefill_end - self.scheduled, 0)

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.output

    def tokens(self, start: int, end: int) -> "array[int]":
        """Returns a slice of the prompt and the output."""
        output = self.output[max(start - self.prompt_length, 0) : max(end - self.prompt_length, 0)]
        return self.prompt.tokens[start:end] + array("i", output)

    def common_units(self, other: "Sequence", most: int, guess: int = 0) -> int:
        """Hashes are chained, so they agree up to some unit and never after. A right `guess` spares the search."""
        ours = self.hashes
        theirs = other.hashes
        most = min(most, len(ours), len(theirs))
        agrees_so_far = 0 < guess <= most and ours[guess - 1] == theirs[guess - 1]
        if agrees_so_far and (guess == most or ours[guess] != theirs[guess]):
            return guess
        return bisect_left(range(most), True, key=lambda unit: ours[unit] != theirs[unit])

    def hash_units(self, unit: int) -> None:
        start = len(self.hashes) * unit
        end = self.length // unit * unit
        if start >= end:
            return
        tokens = self.tokens(start, end)
        digest = self.hashes[-1] if self.hashes else self.prompt.salt
        digests = []
        for offset in range(0, len(tokens), unit):
            digest = sha256(digest + tokens[offset : offset + unit].tobytes()).digest()
            digests.append(digest)
        if not self.output:
            self.prompt.hashes = self.hashes = tuple(digests)
        elif isinstance(self.hashes, tuple):
            self.hashes = [*self.hashes, *digests]
        else:
            self.hashes += digests
