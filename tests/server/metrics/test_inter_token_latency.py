"""Tests the inter-token latency histogram, which the server keeps without `prometheus_client` for speed."""

from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from rorqual import SamplingParams
from rorqual.config import EngineConfig
from rorqual.engine.messages import EngineCoreOutputs, EngineReady
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.prompts import Prompt
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits
from rorqual.server.http.context import RequestContext
from rorqual.server.metrics import prometheus
from tests.support.scripted import IDLE_STATS

METRIC_NAME = "rorqual:inter_token_latency_seconds"
# These are exact in binary, so the sums are too. Some lie on the edge of a bucket, and the last is beyond all edges.
LATENCIES_S = [2**-10, 2**-4, 0.5, 0.5, 1.0, 100.0]


def find_metric_lines(rendered):
    return [line for line in rendered.decode().splitlines() if METRIC_NAME in line and "HELP" not in line]


def test_histogram_renders_like_that_of_prometheus_client(monkeypatch):
    now = 1.0
    monkeypatch.setattr(prometheus, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(prometheus, "REQUEST_CONTEXT", SimpleNamespace(get=lambda: RequestContext(arrival_time=0.0)))

    limits = EngineLimits(vocab_size=100, max_model_len=100, max_logprobs=20, eos_token_ids=())
    stat_logger = prometheus.PrometheusStatLogger("m", EngineConfig(), EngineReady(limits, IDLE_STATS))
    request = InputProcessor(limits, tokenizer=None, seed=0).create_request(Prompt([1]), SamplingParams())
    [choice] = request.choices
    stat_logger.record_request(request)
    for latency_s in [0.0, *LATENCIES_S]:  # The first token has no inter-token latency.
        now += latency_s
        stat_logger.record_step(EngineCoreOutputs([], IDLE_STATS))
        stat_logger.record_output(choice, choice.process(EngineCoreOutput(seq_id=0, new_token_ids=[2])))

    registry = CollectorRegistry()
    reference = Histogram(
        METRIC_NAME,
        documentation="",
        labelnames=["model_name", "engine"],
        registry=registry,
        buckets=prometheus._TOKEN_LATENCY_BUCKETS,
    )
    for latency_s in LATENCIES_S:
        reference.labels(model_name="m", engine="0").observe(latency_s)

    assert find_metric_lines(stat_logger.render()) == find_metric_lines(generate_latest(registry))
