"""The periodic line in the log."""

import asyncio
import logging
from typing import NamedTuple, NoReturn

from rorqual.scheduler.messages import Stats
from rorqual.server.metrics.prometheus import Metrics

logger = logging.getLogger(__name__)

_INTERVAL_S = 10


class Reading(NamedTuple):
    time: float
    stats: Stats
    prompt_tokens: int
    cached_tokens: int
    generation_tokens: int


async def log_status(metrics: Metrics) -> NoReturn:
    def read() -> Reading:
        counts = metrics.prompt_tokens, metrics.cached_tokens, metrics.generation_tokens
        return Reading(asyncio.get_running_loop().time(), metrics.stats, *counts)

    now = read()
    while True:
        await asyncio.sleep(_INTERVAL_S)
        before, now = now, read()
        if line := status_line(before, now):
            logger.info("%s", line)


def status_line(before: Reading, now: Reading) -> str | None:
    """Rates cover the time between the two. An idle server has nothing to say."""
    old, new, load, seconds = before.stats, now.stats, now.stats.load, now.time - before.time
    if load.steps == old.load.steps and not load.running + load.waiting:
        return None
    parts = [
        f"Prefill {(new.prefilled - old.prefilled) / seconds:.1f} tokens/s",
        f"output {(now.generation_tokens - before.generation_tokens) / seconds:.1f} tokens/s",
        f"running {load.running}",
        f"waiting {load.waiting}",
        f"cache {load.used_pages / load.total_pages:.1%} used",
    ]
    if prompt_tokens := now.prompt_tokens - before.prompt_tokens:
        parts.append(f"prefix hits {(now.cached_tokens - before.cached_tokens) / prompt_tokens:.1%}")
    if preemptions := load.preemptions - old.load.preemptions:
        parts.append(f"preemptions {preemptions}")
    if drafted := new.speculation.drafted - old.speculation.drafted:
        parts.append(f"drafts accepted {(sum(new.speculation.accepted) - sum(old.speculation.accepted)) / drafted:.1%}")
    if new.experts and old.experts:
        hits, misses = new.experts.hits - old.experts.hits, new.experts.misses - old.experts.misses
        parts += [f"expert hits {hits / (hits + misses):.1%}"] if hits + misses else []
    return ", ".join(parts)
