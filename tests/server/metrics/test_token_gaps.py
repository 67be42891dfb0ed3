"""The histogram of gaps between tokens is kept by hand, and must read as the library's would."""

from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from rorqual import SamplingParams
from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, EngineStats, SchedulerStats, SpecDecodeStats
from rorqual.server.http.context import RequestContext
from rorqual.server.metrics import prometheus as metrics


def test_gaps_are_counted_as_prometheus_client_counts_them(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(metrics, "time", clock)
    monkeypatch.setattr(metrics, "REQUEST_CONTEXT", SimpleNamespace(get=lambda: RequestContext(0.0)))
    now, gaps = 1.0, [2**-10, 2**-4, 0.5, 0.5, 1.0, 100.0]
    ready = frames.EngineReady(
        EngineLimits(100, 100, 20, ()), EngineStats(SchedulerStats(0, 0, 0, 1, 0, 0), {}, {}, SpecDecodeStats())
    )
    observer = metrics.PrometheusStatLogger("m", EngineConfig(), ready)
    request = InputProcessor(ready.limits, None, seed=0).create_request(Prompt([1]), SamplingParams())
    observer.record_request(request)
    for gap in [0.0, *gaps]:
        now += gap
        observer.record_step(frames.EngineCoreOutputs([], ready.stats))
        observer.record_output(request.choices[0], request.choices[0].process(EngineCoreOutput(0, [2])))

    registry, name = CollectorRegistry(), "rorqual:inter_token_latency_seconds"
    family = Histogram(name, "", ["model_name", "engine"], registry=registry, buckets=metrics._TOKEN_LATENCY_BUCKETS)
    for gap in gaps:
        family.labels("m", "0").observe(gap)

    def lines(text):
        return [line for line in text.decode().splitlines() if name in line and "HELP" not in line]

    assert lines(observer.render()) == lines(generate_latest(registry))
