"""The histogram of gaps between tokens is kept by hand, and must read as the library's would."""

from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from rorqual import SamplingParams
from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.frontend.input_processor import RequestFactory
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import Acceptance, Limits, Load, Stats, Update
from rorqual.server.http.threads import Visit
from rorqual.server.metrics import prometheus as metrics


def test_gaps_are_counted_as_prometheus_client_counts_them(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(metrics, "time", clock)
    monkeypatch.setattr(metrics, "VISIT", SimpleNamespace(get=lambda: Visit(0.0)))
    now, gaps = 1.0, [2**-10, 2**-4, 0.5, 0.5, 1.0, 100.0]
    ready = frames.Ready(Limits(100, 100, 20, ()), Stats(Load(0, 0, 0, 1, 0, 0), {}, {}, Acceptance()))
    observer = metrics.Metrics("m", EngineConfig(), ready)
    request = RequestFactory(ready.limits, None, seed=0).create(Prompt([1]), SamplingParams())
    observer.submitted(request)
    for gap in [0.0, *gaps]:
        now += gap
        observer.stepped(frames.Stepped([], ready.stats))
        observer.advanced(request.choices[0], request.choices[0].advance(Update(0, [2])))

    registry, name = CollectorRegistry(), "rorqual:inter_token_latency_seconds"
    family = Histogram(name, "", ["model_name", "engine"], registry=registry, buckets=metrics._TOKEN_S)
    for gap in gaps:
        family.labels("m", "0").observe(gap)

    def lines(text):
        return [line for line in text.decode().splitlines() if name in line and "HELP" not in line]

    assert lines(observer.exposition()) == lines(generate_latest(registry))
