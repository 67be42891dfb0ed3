"""The keys that a comparison reads from each kind of result. Other keys are ignored."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

# Both bounds also refuse NaN, and keep every ratio finite.
Positive = Annotated[float, Meta(ge=1e-9, le=1e18)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Count = Annotated[int, Meta(ge=0, le=2**62)]


class Provenance(Struct):
    """vLLM's files have none of it."""

    format_version: Annotated[int, Meta(ge=1)] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=dict)


class Kernel(Struct):
    name: str
    us: Amount
    calls: Amount


class Profile(Struct):
    span_us: Positive
    kernels: list[Kernel]
    busy_us: Positive | None = None


class ProfileSummary(Struct):
    top_kernels: list[Kernel]
    summary: str = ""
    span_us: Amount | None = None


class StepTimes(Struct):
    timer: str | None = None
    samples_us: list[Positive] = field(default_factory=list)
    sample_spread_pct: Amount = 0


class Rank(Struct):
    latency_us: StepTimes = field(default_factory=StepTimes)
    timing_scope: str | None = None
    routing: str | None = None
    finite: bool = True
    profile: ProfileSummary | None = None


class Request(Struct):
    query_len: Count
    kv_len: Count
    num_draft_tokens: Count = 0
    chunked: bool = False


class Forward(Struct):
    case: str
    median_us: Positive
    requests: list[Request] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    served: bool = False
    unfinished_cases: list[str] = []


class Serve(Struct):
    output_throughput: Positive
    label: str | None = None
    num_prompts: Count = 0
    completed: Count | None = None
    failed: Count | None = None
    interrupted: bool = False
    latencies: list[Amount | None] | None = None
    ttfts: list[Amount | None] | None = None


class Throughput(Struct):
    tokens_per_second: Positive
    requests_per_second: Positive | None = None


class Latency(Struct):
    avg_latency: Positive
    latencies: list[Positive] = field(default_factory=list)
