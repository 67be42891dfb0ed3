"""Metrics for Prometheus. Where vLLM has the same one, its name, type, labels and buckets differ only in the prefix."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CollectorRegistry, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.frontend.async_client import Observer
from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import Choice, Reply
from rorqual.scheduler.messages import Acceptance, ExpertTraffic
from rorqual.server.http.threads import VISIT

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_FIRST_TOKEN_S = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_FIRST_TOKEN_S += [160, 640, 2560]
_TOKEN_S = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_REQUEST_S = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
_STEP_TOKENS = [1, *(1 << power for power in range(3, 15))]

_Series = dict[tuple[str, ...], int]  # by the values of a metric's own labels


@dataclass(slots=True)
class _Trace:
    """One sequence so far. Times are taken when the worker's reports arrive."""

    request: Request
    siblings: list["_Trace"]  # the request's choices, this one among them
    arrived: float
    submitted: float
    admitted: float | None = None
    first_token: float | None = None
    last_token: float = 0.0
    cached_tokens: int = 0
    generated: int = 0
    ended: bool = False


class Metrics(Observer):
    """Tokens are counted as `usage` counts them: a prompt once, whatever its `n`."""

    def __init__(self, model: str, config: EngineConfig, ready: frames.Ready) -> None:
        self.stats = ready.stats
        self.prompt_tokens = self.cached_tokens = self.generation_tokens = 0
        self._config, self._limits = config, ready.limits
        self._labels = {"model_name": model, "engine": "0"}
        self._traces: dict[int, _Trace] = {}
        self._reported = 0.0  # when the latest step's report came
        self._outcomes: _Series = {(reason,): 0 for reason in ("stop", "length", "abort", "error")}
        self._responses = Counter[tuple[str, ...]]()
        # The gaps between tokens are counted here, since a `Histogram` takes two locks for each observation.
        self._gap_counts = [0] * (len(_TOKEN_S) + 1)  # by bucket, not cumulative
        self._gap_seconds = 0.0
        self._registry = CollectorRegistry()
        self._registry.register(self)

        disable_created_metrics()  # type: ignore[no-untyped-call]
        sizes = [size for power in range(10) for size in (10**power, 2 * 10**power, 5 * 10**power)]
        sizes = [size for size in sizes if size <= ready.limits.max_model_len]
        new = self._histogram
        self._first_token = new("time_to_first_token_seconds", "From arrival to the first token", _FIRST_TOKEN_S)
        self._pace = new("request_time_per_output_token_seconds", "A sequence's mean time for a token", _TOKEN_S)
        self._whole = new("e2e_request_latency_seconds", "From arrival to the end", _REQUEST_S)
        self._queue = new("request_queue_time_seconds", "From submission to admission", _REQUEST_S)
        self._prefill = new("request_prefill_time_seconds", "From admission to the first token", _REQUEST_S)
        self._decode = new("request_decode_time_seconds", "From the first token to the last", _REQUEST_S)
        self._inference = new("request_inference_time_seconds", "From admission to the last token", _REQUEST_S)
        self._prompt = new("request_prompt_tokens", "Tokens in a prompt", sizes)
        self._computed = new("request_prefill_kv_computed_tokens", "Tokens of a prompt that were not cached", sizes)
        self._output = new("request_generation_tokens", "Tokens in a reply", sizes)
        self._longest = new("request_max_num_generation_tokens", "Tokens in the longest of n replies", sizes)
        self._max_tokens = new("request_params_max_tokens", "A sequence's max_tokens", sizes)
        self._n = new("request_params_n", "A request's n", [1, 2, 5, 10, 20])
        self._step = new("iteration_tokens_total", "Tokens in a step", _STEP_TOKENS)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def answered(self, handler: str, status: int) -> None:
        self._responses[handler, str(status)] += 1

    def submitted(self, request: Request) -> None:
        traces: list[_Trace] = []
        traces += [_Trace(request, traces, VISIT.get().arrived, time.monotonic()) for _ in request.choices]
        self._traces.update(zip((choice.sequence.id for choice in request.choices), traces, strict=True))

    def stepped(self, report: frames.Stepped) -> None:
        if tokens := report.stats.stepped - self.stats.stepped:
            self._step.observe(tokens)
        before, self._reported = self._reported, time.monotonic()
        self.stats = report.stats
        for id, cached_tokens in report.admitted:
            if trace := self._traces.get(id):  # it was admitted when this step began
                trace.admitted, trace.cached_tokens = max(before, trace.submitted), cached_tokens

    def advanced(self, choice: Choice, new: Reply) -> None:
        trace, now = self._traces[choice.sequence.id], self._reported
        if trace.first_token is None:
            trace.first_token, trace.cached_tokens = now, choice.num_cached_tokens
            self._first_token.observe(now - trace.arrived)
            self._count_prompt(trace)
        else:
            gap = now - trace.last_token
            self._gap_counts[bisect_left(_TOKEN_S, gap)] += 1
            self._gap_seconds += gap
        trace.last_token = now
        trace.generated += len(new.token_ids)
        self.generation_tokens += len(new.token_ids)

    def ended(self, choice: Choice, reason: str) -> None:
        trace, now = self._traces.pop(choice.sequence.id), time.monotonic()
        trace.ended = True
        self._outcomes[reason,] += 1
        self._whole.observe(now - trace.arrived)
        self._queue.observe((trace.admitted or now) - trace.submitted)
        self._output.observe(trace.generated)
        self._max_tokens.observe(choice.sequence.sampling.max_tokens)
        if trace.admitted and trace.first_token:
            self._prefill.observe(trace.first_token - trace.admitted)
            self._decode.observe(trace.last_token - trace.first_token)
            self._inference.observe(trace.last_token - trace.admitted)
            if trace.generated > 1:
                self._pace.observe((trace.last_token - trace.first_token) / (trace.generated - 1))
        elif trace.admitted:  # abandoned in its prefill
            self._count_prompt(trace)
        if all(sibling.ended for sibling in trace.siblings):
            self._n.observe(len(trace.siblings))
            self._longest.observe(max(sibling.generated for sibling in trace.siblings))
            trace.siblings.clear()  # a cycle would keep the prompt until the next full collection

    def _count_prompt(self, trace: _Trace) -> None:
        if trace is trace.siblings[0]:
            length = len(trace.request.prompt.token_ids)
            self.prompt_tokens += length
            self.cached_tokens += trace.cached_tokens
            self._prompt.observe(length)
            self._computed.observe(length - trace.cached_tokens)

    def collect(self) -> Iterator[Metric]:
        """The metrics that the registry does not keep itself."""
        stats, load, gauge, counter = self.stats, self.stats.load, self._gauge, self._counter
        yield gauge("num_requests_running", "Sequences that hold a row", load.running)
        yield gauge("num_requests_waiting", "Sequences that wait for one", load.waiting)
        yield gauge("kv_cache_usage_perc", "Share of the cache in use, from 0 to 1", load.used_pages / load.total_pages)
        yield gauge("cache_config_info", "The cache's settings, as labels", 1, **self._cache_settings())

        yield self._gaps()
        yield counter("request_success", "Sequences that have ended", self._outcomes, "finished_reason")
        yield counter("http_requests", "Responses", self._responses, "handler", "status")
        busy = sum(count for (_, status), count in self._responses.items() if status == "429")
        yield counter("admission_rejections", "Answers of 429", {("max_num_queued_reqs",): busy}, "reason")
        yield counter("num_preemptions", "Times that a sequence gave up its pages", load.preemptions)

        prompt, cached = self.prompt_tokens, self.cached_tokens
        yield counter("generation_tokens", "Tokens of replies", self.generation_tokens)
        yield counter("prompt_tokens", "Tokens of prompts", prompt)
        yield counter("prompt_tokens_cached", "Tokens of prompts that came from the prefix cache", cached)
        sources: _Series = {("local_compute",): prompt - cached, ("local_cache_hit",): cached}
        yield counter("prompt_tokens_by_source", "Tokens of prompts", sources, "source")
        yield counter("prefix_cache_queries", "Tokens that were looked up", prompt if self._limits.prefix_unit else 0)
        yield counter("prefix_cache_hits", "Tokens that were found", cached)

        modes: _Series = {(mode,): stats.steps.get(mode, 0) for mode in ("full", "piecewise", "eager")}
        yield counter("steps", "Steps, by how they used CUDA graphs", modes, "mode")
        paths: _Series = {(path,): stats.indexed.get(path, 0) for path in ("paged", "gathered")}
        yield counter("indexer_prefill_steps", "Steps that held a prompt, by the indexer's path", paths, "path")
        if stats.speculation.accepted:
            yield from self._speculation(stats.speculation)
        if stats.experts:
            yield from self._experts(stats.experts)

    def _gaps(self) -> Metric:
        name, meaning = "rorqual:inter_token_latency_seconds", "Between the steps that add to a sequence"
        histogram = HistogramMetricFamily(name, meaning, labels=list(self._labels))
        bounds = [*(str(float(bound)) for bound in _TOKEN_S), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._gap_counts), strict=True))
        histogram.add_metric(list(self._labels.values()), buckets, self._gap_seconds)
        return histogram

    def _speculation(self, drafts: Acceptance) -> Iterator[Metric]:
        by_position: _Series = {(str(position),): count for position, count in enumerate(drafts.accepted)}
        yield self._counter("spec_decode_num_drafts", "Verifications of a sequence's drafts", drafts.verifications)
        yield self._counter("spec_decode_num_draft_tokens", "Drafted tokens", drafts.drafted)
        yield self._counter("spec_decode_num_accepted_tokens", "Accepted drafts", sum(drafts.accepted))
        yield self._counter("spec_decode_num_accepted_tokens_per_pos", "Accepted drafts", by_position, "position")

    def _experts(self, experts: ExpertTraffic) -> Iterator[Metric]:
        rate = experts.hits / max(experts.hits + experts.misses, 1)
        yield self._counter("expert_cache_hits", "Experts that a step found on the GPU", experts.hits)
        yield self._counter("expert_cache_misses", "Experts that a step had to fetch", experts.misses)
        yield self._counter("expert_cache_fetched_bytes", "Bytes that it fetched", experts.fetched_bytes)
        yield self._gauge("expert_cache_hit_rate", "Since start-up, from 0 to 1", rate)
        yield self._gauge("expert_cache_capacity_perc", "Share of experts that fit", experts.cached / experts.total)

    def _cache_settings(self) -> dict[str, str]:
        settings = {
            "block_size": self._limits.block_size,
            "num_gpu_blocks": self.stats.load.total_pages,
            "enable_prefix_caching": bool(self._limits.prefix_unit),
            "prefix_match_unit": self._limits.prefix_unit,
            "gpu_memory_utilization": self._config.gpu_memory_utilization,
            "kv_cache_memory_bytes": self._config.kv_cache_memory_bytes,
        }
        return {name: str(value) for name, value in settings.items()}

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        family = Histogram(f"rorqual:{name}", meaning, self._labels, registry=self._registry, buckets=buckets)
        return family.labels(**self._labels)

    def _gauge(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(f"rorqual:{name}", meaning, labels=[*self._labels, *labels])
        gauge.add_metric([*self._labels.values(), *labels.values()], value)
        return gauge

    def _counter(self, name: str, meaning: str, counts: int | _Series, *labels: str) -> Metric:
        counter = CounterMetricFamily(f"rorqual:{name}", meaning, labels=[*self._labels, *labels])
        for values, count in counts.items() if isinstance(counts, dict) else [((), counts)]:
            counter.add_metric([*self._labels.values(), *values], count)
        return counter
