"""The engine's statistics, in Prometheus's format. Where vLLM has the same metric, only the prefix differs."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rorqual.scheduler.messages import Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MODES = "full", "piecewise", "eager"


class _Snapshot(NamedTuple):
    stats: Stats
    model: str

    def collect(self) -> Iterator[Metric]:
        load, drafts = self.stats.load, self.stats.speculation
        for name, meaning, value in (
            ("num_requests_running", "Sequences that hold a row", load.running),
            ("num_requests_waiting", "Sequences that wait for one", load.waiting),
            (
                "kv_cache_usage_perc",
                "Share of the cache that is in use, from 0 to 1",
                load.used_pages / load.total_pages,
            ),
        ):
            gauge = GaugeMetricFamily(f"rorqual:{name}", meaning, labels=["model_name"])
            gauge.add_metric([self.model], value)
            yield gauge
        yield self._counter("num_preemptions", "Sequences that gave up their pages", load.preemptions)
        steps = {mode: self.stats.steps.get(mode, 0) for mode in _MODES}
        yield self._counter("steps", "Steps, by how they used CUDA graphs", steps, "mode")
        paths = {path: self.stats.indexed.get(path, 0) for path in ("paged", "gathered")}
        yield self._counter("indexer_prefill_steps", "Steps that held a prompt, by the indexer's path", paths, "path")
        if drafts.accepted:
            by_position = {str(position): count for position, count in enumerate(drafts.accepted)}
            yield self._counter("spec_decode_num_drafts", "Verifications of a sequence's drafts", drafts.verifications)
            yield self._counter("spec_decode_num_draft_tokens", "Drafted tokens", drafts.drafted)
            yield self._counter("spec_decode_num_accepted_tokens", "Accepted drafts", sum(drafts.accepted))
            yield self._counter("spec_decode_num_accepted_tokens_per_pos", "Accepted drafts", by_position, "position")

    def _counter(self, name: str, meaning: str, counts: int | dict[str, int], *label: str) -> Metric:
        counter = CounterMetricFamily(f"rorqual:{name}", meaning, labels=["model_name", *label])
        for key, count in counts.items() if isinstance(counts, dict) else [("", counts)]:
            counter.add_metric([self.model, key], count)
        return counter


def exposition(stats: Stats, model: str) -> bytes:
    return generate_latest(_Snapshot(stats, model))
