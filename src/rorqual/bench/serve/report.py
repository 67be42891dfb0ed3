"""A load test's figures, under vLLM's keys and as a table."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rorqual.client.stream import RequestResult

_ROWS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_cached_tokens": "Cached input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
    "spec_decode_acceptance_rate": "Acceptance rate (%)",
    "spec_decode_acceptance_length": "Acceptance length",
}
_MOST_CAUSES = 5


def compute_totals(
    outcomes: Sequence[RequestResult], duration: float, goodput_ms: Mapping[str, float]
) -> dict[str, Any]:
    """At least one request must have succeeded. The failed ones add to no rate."""
    done = [outcome for outcome in outcomes if not outcome.error]
    inputs, outputs = sum(one.input_len for one in done), sum(one.output_len for one in done)
    cached = [one.usage.cached_tokens for one in done if one.usage.cached_tokens is not None]
    times = ({"ttft": one.ttft, "tpot": one.tpot, "e2el": one.latency} for one in done)
    good = sum(all(1000 * own[name] <= limit for name, limit in goodput_ms.items()) for own in times)
    edges = sorted(edge for one in done for edge in ((one.start, 1), (one.start + one.latency, -1)))
    return {
        "duration": duration,
        "completed": len(done),
        "failed": len(outcomes) - len(done),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "total_cached_tokens": sum(cached) if cached else None,
        "request_throughput": len(done) / duration,
        "request_goodput": good / duration if goodput_ms else None,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
        "max_output_tokens_per_s": _peak_tokens_per_second(done),
        "max_concurrent_requests": max(itertools.accumulate(step for _, step in edges)),
        "latencies": [one.latency for one in outcomes],
        "queue_times": [one.queue_time for one in outcomes],
        "error_counts": dict(Counter(one.error for one in outcomes if one.error).most_common()),
    }


def _peak_tokens_per_second(done: Sequence[RequestResult]) -> float:
    """The most output tokens that arrived in one of the run's whole seconds."""
    start = min(one.start for one in done)
    seconds = [int(at - start) for one in done for at in one.token_times]
    tokens = [count for one in done for count in one.tokens_per_chunk]
    return float(np.bincount(seconds, weights=tokens).max().round())


def compute_latency_statistics(
    outcomes: Sequence[RequestResult], metrics: Sequence[str], percentiles: Sequence[float]
) -> dict[str, float]:
    done = [outcome for outcome in outcomes if not outcome.error]
    seconds = {
        "ttft": [one.ttft for one in done],
        "tpot": [one.tpot for one in done if one.output_len > 1],
        "itl": [gap for one in done for gap in one.itls],
        "e2el": [one.latency for one in done],
        "client_queue_time": [one.queue_time for one in done],
        "e2el_including_client_queue": [one.queue_time + one.latency for one in done],
    }
    figures: dict[str, float] = {}
    for metric in metrics:
        values = 1000 * np.array(seconds[metric] or [0.0])
        statistics = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
        statistics |= {f"p{percentile:.15g}": np.percentile(values, percentile) for percentile in percentiles}
        figures |= {f"{name}_{metric}_ms": float(value) for name, value in statistics.items()}
    return figures


def collect_request_details(outcomes: Sequence[RequestResult]) -> dict[str, list[Any]]:
    return {
        "input_lens": [one.input_len for one in outcomes],
        "output_lens": [one.output_len for one in outcomes],
        "cached_lens": [one.usage.cached_tokens for one in outcomes],
        "start_times": [one.start for one in outcomes],
        "ttfts": [one.ttft for one in outcomes],
        "itls": [one.itls for one in outcomes],
        "generated_texts": [one.reasoning + one.content for one in outcomes],
        "errors": [one.error for one in outcomes],
    }


def format_table(figures: Mapping[str, Any]) -> str:
    """Labels are vLLM's, for the scripts that search its output."""
    rows = {label: figures[key] for key, label in _ROWS.items() if figures.get(key) is not None}
    for position, rate in enumerate(figures.get("spec_decode_per_position_acceptance_rates", ())):
        rows[f"  Position {position} (%)"] = 100 * rate
    for key, value in figures.items():
        if key.endswith("_ms") and not key.startswith("std_"):
            statistic, *metric, _ = key.split("_")
            rows[f"{statistic.capitalize()} {' '.join(metric).upper()} (ms)"] = value
    lines = [f"{label + ':':44} {value:{'.2f' if isinstance(value, float) else 'd'}}" for label, value in rows.items()]
    causes = list(figures["error_counts"].items())[:_MOST_CAUSES]
    return "\n".join(lines + [f"{count} failed: {cause}" for cause, count in causes])
