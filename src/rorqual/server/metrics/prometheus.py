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
from rorqual.frontend.async_client import StatLogger
from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor
from rorqual.scheduler.messages import ExpertCacheStats, SpecDecodeStats
from rorqual.server.http.context import REQUEST_CONTEXT

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_TIME_TO_FIRST_TOKEN_BUCKETS = [
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
]
_TIME_TO_FIRST_TOKEN_BUCKETS += [160, 640, 2560]
_TOKEN_LATENCY_BUCKETS = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_REQUEST_LATENCY_BUCKETS = [
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
    1920,
    7680,
]
_STEP_TOKENS_BUCKETS = [1, *(1 << power for power in range(3, 15))]

_CountsByLabels = dict[tuple[str, ...], int]  # by the values of a metric's own labels


@dataclass(slots=True)
class _SequenceStats:
    """One sequence so far. Times are taken when the worker's reports arrive."""

    request: Request
    siblings: list["_SequenceStats"]  # the request's choices, this one among them
    arrival_time: float
    queued_time: float
    scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float = 0.0
    num_cached_tokens: int = 0
    num_generation_tokens: int = 0
    is_finished: bool = False


class PrometheusStatLogger(StatLogger):
    """Tokens are counted as `usage` counts them: a prompt once, whatever its `n`."""

    def __init__(self, model: str, config: EngineConfig, ready: frames.EngineReady) -> None:
        self.stats = ready.stats
        self.num_prompt_tokens = self.num_cached_tokens = self.num_generation_tokens = 0
        self._config, self._limits = config, ready.limits
        self._labels = {"model_name": model, "engine": "0"}
        self._seq_stats: dict[int, _SequenceStats] = {}
        self._last_step_time = 0.0  # when the latest step's report came
        self._finish_reason_counts: _CountsByLabels = {(reason,): 0 for reason in ("stop", "length", "abort", "error")}
        self._response_counts = Counter[tuple[str, ...]]()
        # The gaps between tokens are counted here, since a `Histogram` takes two locks for each observation.
        self._inter_token_bucket_counts = [0] * (len(_TOKEN_LATENCY_BUCKETS) + 1)  # by bucket, not cumulative
        self._inter_token_total_s = 0.0
        self._registry = CollectorRegistry()
        self._registry.register(self)

        disable_created_metrics()  # type: ignore[no-untyped-call]
        sizes = [size for power in range(10) for size in (10**power, 2 * 10**power, 5 * 10**power)]
        sizes = [size for size in sizes if size <= ready.limits.max_model_len]
        new = self._register_histogram
        self._time_to_first_token = new(
            "time_to_first_token_seconds", "From arrival to the first token", _TIME_TO_FIRST_TOKEN_BUCKETS
        )
        self._time_per_output_token = new(
            "request_time_per_output_token_seconds", "A sequence's mean time for a token", _TOKEN_LATENCY_BUCKETS
        )
        self._e2e_latency = new("e2e_request_latency_seconds", "From arrival to the end", _REQUEST_LATENCY_BUCKETS)
        self._queue_time = new("request_queue_time_seconds", "From submission to admission", _REQUEST_LATENCY_BUCKETS)
        self._prefill_time = new(
            "request_prefill_time_seconds", "From admission to the first token", _REQUEST_LATENCY_BUCKETS
        )
        self._decode_time = new(
            "request_decode_time_seconds", "From the first token to the last", _REQUEST_LATENCY_BUCKETS
        )
        self._inference_time = new(
            "request_inference_time_seconds", "From admission to the last token", _REQUEST_LATENCY_BUCKETS
        )
        self._request_prompt_tokens = new("request_prompt_tokens", "Tokens in a prompt", sizes)
        self._request_computed_tokens = new(
            "request_prefill_kv_computed_tokens", "Tokens of a prompt that were not cached", sizes
        )
        self._request_generation_tokens = new("request_generation_tokens", "Tokens in a reply", sizes)
        self._request_max_generation_tokens = new(
            "request_max_num_generation_tokens", "Tokens in the longest of n replies", sizes
        )
        self._params_max_tokens = new("request_params_max_tokens", "A sequence's max_tokens", sizes)
        self._params_n = new("request_params_n", "A request's n", [1, 2, 5, 10, 20])
        self._iteration_tokens = new("iteration_tokens_total", "Tokens in a step", _STEP_TOKENS_BUCKETS)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def record_response(self, handler: str, status: int) -> None:
        self._response_counts[handler, str(status)] += 1

    def record_request(self, request: Request) -> None:
        traces: list[_SequenceStats] = []
        traces += [
            _SequenceStats(request, traces, REQUEST_CONTEXT.get().arrival_time, time.monotonic())
            for _ in request.choices
        ]
        self._seq_stats.update(zip((choice.sequence.seq_id for choice in request.choices), traces, strict=True))

    def record_step(self, report: frames.EngineCoreOutputs) -> None:
        if tokens := report.stats.stepped - self.stats.stepped:
            self._iteration_tokens.observe(tokens)
        before, self._last_step_time = self._last_step_time, time.monotonic()
        self.stats = report.stats
        for id, cached_tokens in report.newly_admitted:
            if trace := self._seq_stats.get(id):  # it was admitted when this step began
                trace.scheduled_time, trace.num_cached_tokens = max(before, trace.queued_time), cached_tokens

    def record_output(self, choice: OutputProcessor, new: ChoiceOutput) -> None:
        trace, now = self._seq_stats[choice.sequence.seq_id], self._last_step_time
        if trace.first_token_time is None:
            trace.first_token_time, trace.num_cached_tokens = now, choice.num_cached_tokens
            self._time_to_first_token.observe(now - trace.arrival_time)
            self._record_prompt(trace)
        else:
            gap = now - trace.last_token_time
            self._inter_token_bucket_counts[bisect_left(_TOKEN_LATENCY_BUCKETS, gap)] += 1
            self._inter_token_total_s += gap
        trace.last_token_time = now
        trace.num_generation_tokens += len(new.token_ids)
        self.num_generation_tokens += len(new.token_ids)

    def record_finish(self, choice: OutputProcessor, reason: str) -> None:
        trace, now = self._seq_stats.pop(choice.sequence.seq_id), time.monotonic()
        trace.is_finished = True
        self._finish_reason_counts[reason,] += 1
        self._e2e_latency.observe(now - trace.arrival_time)
        self._queue_time.observe((trace.scheduled_time or now) - trace.queued_time)
        self._request_generation_tokens.observe(trace.num_generation_tokens)
        self._params_max_tokens.observe(choice.sequence.sampling_params.max_tokens)
        if trace.scheduled_time and trace.first_token_time:
            self._prefill_time.observe(trace.first_token_time - trace.scheduled_time)
            self._decode_time.observe(trace.last_token_time - trace.first_token_time)
            self._inference_time.observe(trace.last_token_time - trace.scheduled_time)
            if trace.num_generation_tokens > 1:
                self._time_per_output_token.observe(
                    (trace.last_token_time - trace.first_token_time) / (trace.num_generation_tokens - 1)
                )
        elif trace.scheduled_time:  # abandoned in its prefill
            self._record_prompt(trace)
        if all(sibling.is_finished for sibling in trace.siblings):
            self._params_n.observe(len(trace.siblings))
            self._request_max_generation_tokens.observe(
                max(sibling.num_generation_tokens for sibling in trace.siblings)
            )
            trace.siblings.clear()  # a cycle would keep the prompt until the next full collection

    def _record_prompt(self, trace: _SequenceStats) -> None:
        if trace is trace.siblings[0]:
            length = len(trace.request.prompt.token_ids)
            self.num_prompt_tokens += length
            self.num_cached_tokens += trace.num_cached_tokens
            self._request_prompt_tokens.observe(length)
            self._request_computed_tokens.observe(length - trace.num_cached_tokens)

    def collect(self) -> Iterator[Metric]:
        """The metrics that the registry does not keep itself."""
        stats, load, gauge, counter = self.stats, self.stats.load, self._build_gauge, self._build_counter
        yield gauge("num_requests_running", "Sequences that hold a row", load.running)
        yield gauge("num_requests_waiting", "Sequences that wait for one", load.waiting)
        yield gauge("kv_cache_usage_perc", "Share of the cache in use, from 0 to 1", load.used_pages / load.total_pages)
        yield gauge("cache_config_info", "The cache's settings, as labels", 1, **self._build_cache_config_labels())

        yield self._build_inter_token_histogram()
        yield counter("request_success", "Sequences that have ended", self._finish_reason_counts, "finished_reason")
        yield counter("http_requests", "Responses", self._response_counts, "handler", "status")
        busy = sum(count for (_, status), count in self._response_counts.items() if status == "429")
        yield counter("admission_rejections", "Answers of 429", {("max_num_queued_reqs",): busy}, "reason")
        yield counter("num_preemptions", "Times that a sequence gave up its pages", load.preemptions)

        prompt, cached = self.num_prompt_tokens, self.num_cached_tokens
        yield counter("generation_tokens", "Tokens of replies", self.num_generation_tokens)
        yield counter("prompt_tokens", "Tokens of prompts", prompt)
        yield counter("prompt_tokens_cached", "Tokens of prompts that came from the prefix cache", cached)
        sources: _CountsByLabels = {("local_compute",): prompt - cached, ("local_cache_hit",): cached}
        yield counter("prompt_tokens_by_source", "Tokens of prompts", sources, "source")
        yield counter(
            "prefix_cache_queries", "Tokens that were looked up", prompt if self._limits.prefix_match_unit else 0
        )
        yield counter("prefix_cache_hits", "Tokens that were found", cached)

        modes: _CountsByLabels = {(mode,): stats.steps.get(mode, 0) for mode in ("full", "piecewise", "eager")}
        yield counter("steps", "Steps, by how they used CUDA graphs", modes, "mode")
        paths: _CountsByLabels = {(path,): stats.indexed.get(path, 0) for path in ("paged", "gathered")}
        yield counter("indexer_prefill_steps", "Steps that held a prompt, by the indexer's path", paths, "path")
        if stats.speculation.accepted:
            yield from self._collect_spec_decode(stats.speculation)
        if stats.experts:
            yield from self._collect_expert_cache(stats.experts)

    def _build_inter_token_histogram(self) -> Metric:
        name, meaning = "rorqual:inter_token_latency_seconds", "Between the steps that add to a sequence"
        histogram = HistogramMetricFamily(name, meaning, labels=list(self._labels))
        bounds = [*(str(float(bound)) for bound in _TOKEN_LATENCY_BUCKETS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._inter_token_bucket_counts), strict=True))
        histogram.add_metric(list(self._labels.values()), buckets, self._inter_token_total_s)
        return histogram

    def _collect_spec_decode(self, drafts: SpecDecodeStats) -> Iterator[Metric]:
        by_position: _CountsByLabels = {(str(position),): count for position, count in enumerate(drafts.accepted)}
        yield self._build_counter(
            "spec_decode_num_drafts", "Verifications of a sequence's drafts", drafts.verifications
        )
        yield self._build_counter("spec_decode_num_draft_tokens", "Drafted tokens", drafts.drafted)
        yield self._build_counter("spec_decode_num_accepted_tokens", "Accepted drafts", sum(drafts.accepted))
        yield self._build_counter("spec_decode_num_accepted_tokens_per_pos", "Accepted drafts", by_position, "position")

    def _collect_expert_cache(self, experts: ExpertCacheStats) -> Iterator[Metric]:
        rate = experts.hits / max(experts.hits + experts.misses, 1)
        yield self._build_counter("expert_cache_hits", "Experts that a step found on the GPU", experts.hits)
        yield self._build_counter("expert_cache_misses", "Experts that a step had to fetch", experts.misses)
        yield self._build_counter("expert_cache_fetched_bytes", "Bytes that it fetched", experts.fetched_bytes)
        yield self._build_gauge("expert_cache_hit_rate", "Since start-up, from 0 to 1", rate)
        yield self._build_gauge(
            "expert_cache_capacity_perc", "Share of experts that fit", experts.cached / experts.total
        )

    def _build_cache_config_labels(self) -> dict[str, str]:
        settings = {
            "block_size": self._limits.block_size,
            "num_gpu_blocks": self.stats.load.total_pages,
            "enable_prefix_caching": bool(self._limits.prefix_match_unit),
            "prefix_match_unit": self._limits.prefix_match_unit,
            "gpu_memory_utilization": self._config.gpu_memory_utilization,
            "kv_cache_memory_bytes": self._config.kv_cache_memory_bytes,
        }
        return {name: str(value) for name, value in settings.items()}

    def _register_histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        family = Histogram(f"rorqual:{name}", meaning, self._labels, registry=self._registry, buckets=buckets)
        return family.labels(**self._labels)

    def _build_gauge(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(f"rorqual:{name}", meaning, labels=[*self._labels, *labels])
        gauge.add_metric([*self._labels.values(), *labels.values()], value)
        return gauge

    def _build_counter(self, name: str, meaning: str, counts: int | _CountsByLabels, *labels: str) -> Metric:
        counter = CounterMetricFamily(f"rorqual:{name}", meaning, labels=[*self._labels, *labels])
        for values, count in counts.items() if isinstance(counts, dict) else [((), counts)]:
            counter.add_metric([*self._labels.values(), *values], count)
        return counter
