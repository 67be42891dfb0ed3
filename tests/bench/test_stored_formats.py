"""Files that each command wrote in each format version. They must stay readable, so never regenerate them."""

from pathlib import Path

import pytest

from rorqual.bench.compare.reading import read_results

KINDS = {"forward": 2, "serve": 1, "throughput": 1, "latency": 1}


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [*((kind, kind, count) for kind, count in KINDS.items()), ("d-1.rank0.kernels", "profile", 1)],
)
def test_version_1_opens(name, kind, count):
    found, cases = read_results(Path(__file__).parent / "format-1" / f"{name}.json")
    assert (found, len(cases)) == (kind, count) and all(case.metrics for case in cases)
