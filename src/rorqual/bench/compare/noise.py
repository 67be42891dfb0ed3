"""Estimates the noise in a measurement from the samples behind it."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

# The two-sided 95% critical values of Student's t distribution, by the number of blocks of samples.
_T_CRITICAL_95 = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
_MAX_BLOCKS = max(_T_CRITICAL_95)


def estimate_noise(samples: Sequence[float], statistic: Callable[[Sequence[float]], float]) -> float | None:
    """Returns half the width of a 95% confidence interval for `statistic(samples)`, as a fraction of that value.

    Neighboring samples share a clock speed and a temperature, so only long blocks of consecutive samples are treated as
    independent. The result is None if there are fewer than two samples.
    """
    num_blocks = min(len(samples), _MAX_BLOCKS)
    if num_blocks < 2:
        return None
    boundaries = [len(samples) * block_idx // num_blocks for block_idx in range(num_blocks + 1)]
    block_values = [statistic(samples[start:end]) for start, end in pairwise(boundaries)]
    half_width = _T_CRITICAL_95[num_blocks] * statistics.stdev(block_values) / math.sqrt(num_blocks)
    return half_width / statistic(samples)
