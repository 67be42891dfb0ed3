"""Logs a periodic status line with the throughput, the queue and the cache usage."""

import asyncio
import logging
from typing import NamedTuple, NoReturn

from rorqual.scheduler.messages import EngineStats
from rorqual.server.metrics.prometheus import PrometheusStatLogger

logger = logging.getLogger(__name__)

_LOG_INTERVAL_S = 10


class StatsSample(NamedTuple):
    """The engine's stats and the cumulative token counts at one moment."""

    time: float
    stats: EngineStats
    num_prompt_tokens: int
    num_cached_tokens: int
    num_generation_tokens: int


async def log_status_periodically(metrics: PrometheusStatLogger) -> NoReturn:
    previous = _take_sample(metrics)
    while True:
        await asyncio.sleep(_LOG_INTERVAL_S)
        current = _take_sample(metrics)
        if line := format_status_line(previous, current):
            logger.info("%s", line)
        previous = current


def format_status_line(previous: StatsSample, current: StatsSample) -> str | None:
    """Returns the status line for the interval between two samples, or None if the server was idle throughout."""
    old_stats = previous.stats
    stats = current.stats
    load = stats.load
    if load.steps == old_stats.load.steps and load.running == 0 and load.waiting == 0:
        return None

    interval_s = current.time - previous.time
    num_prefill_tokens = stats.prefilled - old_stats.prefilled
    num_generation_tokens = current.num_generation_tokens - previous.num_generation_tokens
    parts = [
        f"Prefill {num_prefill_tokens / interval_s:.1f} tokens/s",
        f"output {num_generation_tokens / interval_s:.1f} tokens/s",
        f"running {load.running}",
        f"waiting {load.waiting}",
        f"cache {load.used_pages / load.total_pages:.1%} used",
    ]

    num_prompt_tokens = current.num_prompt_tokens - previous.num_prompt_tokens
    if num_prompt_tokens:
        num_cached_tokens = current.num_cached_tokens - previous.num_cached_tokens
        parts.append(f"prefix hits {num_cached_tokens / num_prompt_tokens:.1%}")

    num_preemptions = load.preemptions - old_stats.load.preemptions
    if num_preemptions:
        parts.append(f"preemptions {num_preemptions}")

    num_draft_tokens = stats.speculation.drafted - old_stats.speculation.drafted
    if num_draft_tokens:
        num_accepted_tokens = sum(stats.speculation.accepted) - sum(old_stats.speculation.accepted)
        parts.append(f"drafts accepted {num_accepted_tokens / num_draft_tokens:.1%}")

    if stats.experts and old_stats.experts:
        num_hits = stats.experts.hits - old_stats.experts.hits
        num_misses = stats.experts.misses - old_stats.experts.misses
        if num_hits or num_misses:
            parts.append(f"expert hits {num_hits / (num_hits + num_misses):.1%}")
    return ", ".join(parts)


def _take_sample(metrics: PrometheusStatLogger) -> StatsSample:
    return StatsSample(
        time=asyncio.get_running_loop().time(),
        stats=metrics.stats,
        num_prompt_tokens=metrics.num_prompt_tokens,
        num_cached_tokens=metrics.num_cached_tokens,
        num_generation_tokens=metrics.num_generation_tokens,
    )
