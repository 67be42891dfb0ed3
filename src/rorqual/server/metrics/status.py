"""The periodic line in the log."""

import asyncio
import logging
from typing import NamedTuple, NoReturn

from rorqual.scheduler.messages import EngineStats
from rorqual.server.metrics.prometheus import PrometheusStatLogger

logger = logging.getLogger(__name__)

_LOG_INTERVAL_S = 10


class StatsSample(NamedTuple):
    time: float
    stats: EngineStats
    num_prompt_tokens: int
    num_cached_tokens: int
    num_generation_tokens: int


async def log_status_periodically(metrics: PrometheusStatLogger) -> NoReturn:
    def read() -> StatsSample:
        counts = metrics.num_prompt_tokens, metrics.num_cached_tokens, metrics.num_generation_tokens
        return StatsSample(asyncio.get_running_loop().time(), metrics.stats, *counts)

    now = read()
    while True:
        await asyncio.sleep(_LOG_INTERVAL_S)
        before, now = now, read()
        if line := format_status_line(before, now):
            logger.info("%s", line)


def format_status_line(before: StatsSample, now: StatsSample) -> str | None:
    """Rates cover the time between the two. An idle server has nothing to say."""
    old, new, load, seconds = before.stats, now.stats, now.stats.load, now.time - before.time
    if load.steps == old.load.steps and not load.running + load.waiting:
        return None
    parts = [
        f"Prefill {(new.prefilled - old.prefilled) / seconds:.1f} tokens/s",
        f"output {(now.num_generation_tokens - before.num_generation_tokens) / seconds:.1f} tokens/s",
        f"running {load.running}",
        f"waiting {load.waiting}",
        f"cache {load.used_pages / load.total_pages:.1%} used",
    ]
    if prompt_tokens := now.num_prompt_tokens - before.num_prompt_tokens:
        parts.append(f"prefix hits {(now.num_cached_tokens - before.num_cached_tokens) / prompt_tokens:.1%}")
    if preemptions := load.preemptions - old.load.preemptions:
        parts.append(f"preemptions {preemptions}")
    if drafted := new.speculation.drafted - old.speculation.drafted:
        parts.append(f"drafts accepted {(sum(new.speculation.accepted) - sum(old.speculation.accepted)) / drafted:.1%}")
    if new.experts and old.experts:
        hits, misses = new.experts.hits - old.experts.hits, new.experts.misses - old.experts.misses
        parts += [f"expert hits {hits / (hits + misses):.1%}"] if hits + misses else []
    return ", ".join(parts)
