"""Decides whether a prefill is too slow to share a step with decodes, and how many of its layers each slice runs.

A layer's time depends on the model, the GPU, the context and the expert cache, so it is measured and not modeled.
Every sliced prefill leaves a *profile*, from which the layers of similar prefills are estimated.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rorqual.scheduler.output import ScheduledChunk, SliceTiming

# A slice aims to last this many times as long as the decode between two slices, so that prompts keep most of the GPU.
_SLICE_TO_PAUSE_RATIO = 5
# It aims for at least the first of these fractions of the limit on a stall. It is never planned to exceed the second,
# which leaves room for a wrong estimate.
_MIN_SLICE_FRACTION = 0.4
_MAX_SLICE_FRACTION = 0.85

# With all experts on the GPU, a prefill of this many tokens takes about as long as a batch of decodes.
_MAX_UNSLICED_TOKENS = 64
# Up to this size, a prefill may have a CUDA graph, which is not given up only to measure its layers.
_MAX_UNMEASURED_TOKENS = 3072
# Without a profile, a token that has no context is assumed to take this long, about twice V4-Flash's time on an H100.
_UNMEASURED_TOKEN_TIME_S = 125e-6
# A token is assumed to cost twice as much with this much context as with none. That is true of an 8B Llama, and
# overstates the cost of DeepSeek's sparse attention.
_CONTEXT_FOR_DOUBLE_COST = 32768
# A profile says too little about a prefill that is more than this many times as large.
_MAX_GROWTH = 2


class PrefillSize(NamedTuple):
    """The sizes on which a prefill's time depends."""

    num_tokens: int
    num_decoder_tokens: int  # The tokens that V4.1's decoder does not skip. In other models, these are all the tokens.
    context_weight: float  # The assumed cost of its average token, relative to that of a token without context.

    @classmethod
    def from_chunks(cls, chunks: Sequence[ScheduledChunk], decoder_reach: int) -> "PrefillSize":
        num_tokens = 0
        num_decoder_tokens = 0
        total_context = 0.0
        for chunk in chunks:
            num_tokens += chunk.num_tokens
            num_decoder_tokens += min(max(chunk.end - chunk.needed_from + decoder_reach, 0), chunk.num_tokens)
            total_context += chunk.num_tokens * (chunk.end - chunk.num_tokens / 2)
        return cls(num_tokens, num_decoder_tokens, 1 + total_context / num_tokens / _CONTEXT_FOR_DOUBLE_COST)

    @property
    def size_class(self) -> tuple[int, ...]:
        """A key that prefills share if their sizes round to the same powers of two."""
        return tuple(round(math.log2(max(size, 1))) for size in self)


@dataclass
class _Profile:
    """The measured times of one prefill's layers. The list grows as its slices end."""

    size: PrefillSize
    layer_times_s: list[float] = field(default_factory=list)


class SlicePlanner:
    """Sizes the slices of one prefill at a time, so that none stalls a decode for longer than `max_stall_s`.

    Set `has_offloaded_experts` if the model has an expert cache. Even a short prefill then fetches most of the host's
    experts, so fewer tokens do not make it quicker.
    """

    def __init__(self, num_layers: int, max_stall_s: float, has_offloaded_experts: bool = False) -> None:
        self.num_layers = num_layers
        # The engine sets this while Engram reads a disk. Only a sliced prefill gathers its rows in the background.
        self.has_slow_inputs = False
        self._max_stall_s = max_stall_s
        self._has_offloaded_experts = has_offloaded_experts
        self._profiles: dict[tuple[int, ...], _Profile] = {}  # The latest complete profile of each size class.
        # The profiles whose layers have not all been timed, oldest first. The last belongs to the latest prefill.
        self._open_profiles: deque[_Profile] = deque()
        self._pause_s = 0.0  # The latest time between two slices.

    def should_slice(self, size: PrefillSize) -> bool:
        """Returns whether running a prefill in one step might stall the decodes for too long."""
        is_short = size.num_tokens <= _MAX_UNSLICED_TOKENS
        if is_short and not self._has_offloaded_experts:
            return False
        if self.has_slow_inputs and not is_short:
            return True
        estimates_s = self._estimate_layer_times(size)
        if estimates_s is not None:
            estimate_s = sum(estimates_s)
        elif self._has_offloaded_experts:
            return True
        else:
            estimate_s = size.num_tokens * size.context_weight * _UNMEASURED_TOKEN_TIME_S
        return estimate_s > _MAX_SLICE_FRACTION * self._max_stall_s

    def should_measure(self, size: PrefillSize) -> bool:
        """Returns whether a prefill that delays no stream should run as one long slice, for the sake of its profile.

        That costs next to nothing, and spares the first prefill beside a stream its cautious start.
        """
        is_large = size.num_tokens > _MAX_UNMEASURED_TOKENS
        return is_large and not self._open_profiles and self._estimate_layer_times(size) is None

    def will_slice(self, num_tokens: int) -> bool:
        """Returns whether even the quickest prefill of this many tokens should be sliced."""
        return self.should_slice(PrefillSize(num_tokens, num_decoder_tokens=0, context_weight=1.0))

    def start_prefill(self, size: PrefillSize) -> None:
        self._open_profiles.append(_Profile(size))

    def find_slice_end(self, first_layer: int) -> int:
        """Returns the layer before which the latest prefill should pause next. A slice has at least one layer."""
        profile = self._open_profiles[-1]
        max_end = self.num_layers
        estimates_s = self._estimate_layer_times(profile.size)
        if estimates_s is None:
            # Any layer may be as slow as the slowest so far. A model's first layers are often its quickest, so the
            # slices grow only as evidence comes in.
            estimates_s = [max(profile.layer_times_s, default=0.0)] * self.num_layers
            max_end = min(first_layer + len(profile.layer_times_s) - 1, max_end)

        aim_s = max(_SLICE_TO_PAUSE_RATIO * self._pause_s, _MIN_SLICE_FRACTION * self._max_stall_s)
        limit_s = _MAX_SLICE_FRACTION * self._max_stall_s
        end = first_layer + 1
        slice_s = estimates_s[first_layer]
        while end < max_end and slice_s < aim_s and slice_s + estimates_s[end] <= limit_s:
            slice_s += estimates_s[end]
            end += 1
        return end

    def record(self, timing: SliceTiming) -> None:
        """Takes the timing of the oldest slice that has not been recorded yet."""
        if timing.pause_s is not None:
            self._pause_s = timing.pause_s
        if not timing.layer_times_s:
            return
        profile = self._open_profiles[0]
        profile.layer_times_s += timing.layer_times_s
        if len(profile.layer_times_s) == self.num_layers:
            self._profiles[profile.size.size_class] = self._open_profiles.popleft()

    def _estimate_layer_times(self, size: PrefillSize) -> list[float] | None:
        """Returns the time of each layer, or None if no profile applies. Each profile errs high, so the lowest wins."""
        candidates = []
        for profile in self._profiles.values():
            scale = self._compute_scale(profile.size, size)
            if scale <= _MAX_GROWTH:
                candidates.append((scale * sum(profile.layer_times_s), scale, profile.layer_times_s))
        if not candidates:
            return None
        _, scale, layer_times_s = min(candidates)
        return [scale * time_s for time_s in layer_times_s]

    def _compute_scale(self, measured: PrefillSize, size: PrefillSize) -> float:
        """Returns how many times as long a layer may take for a prefill of `size` as for the `measured` one."""
        scale = size.num_tokens / measured.num_tokens
        if scale < 1:
            # Fewer tokens still read most of the weights. From 8,192 tokens down to 128, the time of V4-Flash's
            # resident layers falls about as the square root.
            scale = 1.0 if self._has_offloaded_experts else math.sqrt(scale)
        if size.num_decoder_tokens > measured.num_decoder_tokens:
            scale = max(scale, size.num_decoder_tokens / max(measured.num_decoder_tokens, 1))
        # Some layers do not depend on the context, so a shorter one earns no discount.
        return scale * max(size.context_weight / measured.context_weight, 1.0)
