"""How far a figure can be trusted, from the samples behind it."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

_STUDENT_95 = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}  # two-sided, by the number of blocks


def estimate_noise(samples: Sequence[float], summary: Callable[[Sequence[float]], float]) -> float | None:
    """Half the width of a 95% interval of `summary(samples)`, as a fraction of it. None is unknown.

    Neighbouring samples share a clock speed and a temperature, so only long blocks of them count as independent.
    """
    count = min(len(samples), max(_STUDENT_95))
    if count < 2:
        return None
    edges = [len(samples) * block // count for block in range(count + 1)]
    blocks = [summary(samples[start:end]) for start, end in pairwise(edges)]
    return _STUDENT_95[count] * statistics.stdev(blocks) / math.sqrt(count) / summary(samples)
