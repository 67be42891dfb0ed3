"""Tests `rorqual bench compare`: its verdicts, its report, and its errors."""

import json
import random
import re
from statistics import median, pstdev
from typing import NamedTuple

import pytest

from rorqual.bench.compare.noise import estimate_noise
from rorqual.bench.results import FORMAT_VERSION, build_provenance
from tests.support.cli import run_cli

# These are the command's exit statuses.
NO_REGRESSION = 0
ERROR = 1
REGRESSION = 2


class Report(NamedTuple):
    status: int
    text: str  # Runs of spaces are collapsed to one.


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """Returns a function that compares two results, each given as a JSON value or as the text of a file."""
    monkeypatch.chdir(tmp_path)

    def run(a, b, *flags):
        for name, content in {"a.json": a, "b.json": b}.items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        status = run_cli("bench", "compare", "a.json", "b.json", *flags)

        stdout, stderr = capsys.readouterr()
        assert (stdout + stderr).replace("\n", "").isprintable()
        if status == ERROR:
            assert stdout == ""
            assert stderr.count("\n") == 1
        else:
            assert stdout
            assert stderr == ""
        return Report(status, re.sub(" +", " ", stdout + stderr))

    return run


def make_case(name="decode", time_us=1000.0, samples_us=None, spread_pct=0.0, profile=None, **overrides):
    """Returns one case of a forward result, as vLLM writes it."""
    latency = {
        "timer": "graph_events",
        "samples_us": [time_us] * 10 if samples_us is None else samples_us,
        "sample_spread_pct": spread_pct,
    }
    rank = {"latency_us": latency, "timing_scope": "target_only", "profile": profile}
    requests = [{"query_len": 1, "kv_len": 9, "num_draft_tokens": 0, "chunked": False}] * 2
    return {"case": name, "requests": requests, "median_us": time_us, "ranks": [rank]} | overrides


def make_forward_result(times_us):
    return [make_case(f"c{i}", time_us) for i, time_us in enumerate(times_us)]


def make_serve_result(**overrides):
    return {
        "model_id": "m",
        "label": None,
        "num_prompts": 10,
        "completed": 10,
        "failed": 0,
        "request_rate": "inf",
        "output_throughput": 100.0,
        "median_ttft_ms": 50.0,
        "median_tpot_ms": 5,
        "p99_itl_ms": 9,
        **overrides,
    }


def make_profile(**kernel_times_us):
    kernels = [
        {"name": name, "us": time_us, "calls": 2, "pct": 1, "example": name}
        for name, time_us in kernel_times_us.items()
    ]
    total_us = sum(kernel_times_us.values())
    return {"span_us": total_us, "busy_us": total_us, "kernels": kernels}


def find_notes(report):
    return re.findall("Note: (.*)", report.text)


@pytest.mark.parametrize(
    ("times_us", "flags", "expected_status"),
    [
        ([100] * 4, [], NO_REGRESSION),
        ([112, 100, 100, 100], [], REGRESSION),
        ([108, 100, 100, 100], [], NO_REGRESSION),
        ([111.1, 100, 100, 100], [], NO_REGRESSION),
        ([100 / 0.9, 100, 100, 100], [], REGRESSION),
        ([112, 50, 50, 50], [], REGRESSION),
        ([106] * 4, [], REGRESSION),
        ([103] * 4, [], NO_REGRESSION),
        ([105.26] * 4, [], NO_REGRESSION),
        ([100 / 0.95] * 4, [], REGRESSION),
        ([112, 100, 100, 100], ["--max-case-drop", "15"], NO_REGRESSION),
        ([103] * 4, ["--max_mean_drop=2%"], REGRESSION),
        ([100] * 4, ["--max-mean-drop=0", "--max-case-drop=0"], NO_REGRESSION),
        ([100] * 4, ["--max-mean-drop=nan"], ERROR),
        ([100] * 4, ["--max-case-drop=-1"], ERROR),
        ([100] * 4, ["--top=-1"], ERROR),
    ],
)
def test_the_limits_apply_to_speed_and_not_to_time(compare, times_us, flags, expected_status):
    report = compare(make_forward_result([100] * 4), make_forward_result(times_us), *flags)
    assert report.status == expected_status


def test_the_report_shows_changes_and_names_the_regression(compare):
    text = compare(make_forward_result([1000, 1000]), make_forward_result([2000, 125])).text
    assert "c0 step 1,000.0 us 2,000.0 us -50.0%" in text
    assert "geometric mean +100.0%" in text
    assert re.findall("Regression.*", text) == ["Regression: c0, step: speed fell by 50.00%, and the limit is 10%"]


@pytest.mark.parametrize(
    "make_result",
    [
        lambda speed: make_serve_result(output_throughput=100 * speed),
        lambda speed: {"elapsed_time": 1 / speed, "requests_per_second": speed, "tokens_per_second": 100 * speed},
        lambda speed: {"avg_latency": 1 / speed, "latencies": [1 / speed] * 3},
        lambda speed: make_profile(gemm=100 / speed),
    ],
    ids=["serve", "throughput", "latency", "profile"],
)
def test_every_kind_of_result_regresses_only_when_slower(compare, make_result):
    baseline = make_result(speed=1)
    assert compare(baseline, make_result(speed=2)).status == NO_REGRESSION
    assert compare(baseline, make_result(speed=0.96)).status == NO_REGRESSION
    assert compare(baseline, make_result(speed=0.95)).status == REGRESSION


def test_cases_match_by_name_and_repeated_names_match_in_order(compare):
    a = [make_case("x", 100), make_case("gone"), make_case("y", 300), make_case("x", 200)]
    b = [make_case("y", 300), make_case("x", 100), make_case("x", 200), make_case("x", 900)]
    report = compare(a, b)
    assert report.status == NO_REGRESSION
    assert "x #2 step 200.0 us 200.0 us" in report.text
    assert "Only in A: gone\nOnly in B: x #3\n" in report.text


def test_noise_comes_from_the_samples_or_their_recorded_spread(compare):
    drifting_samples = [time_us for time_us in (900, 950, 1000, 1050, 1100) for _ in range(20)]
    report = compare([make_case(samples_us=drifting_samples)], [make_case(time_us=1020)])
    assert "-2.0% 9.6% within noise" in report.text
    assert "+0.0% 5.0% within noise" in compare([make_case(spread_pct=6)], [make_case(spread_pct=8)]).text
    assert "+0.0% unknown" in compare([make_case(samples_us=[1000])], [make_case()]).text


def test_a_fall_within_the_noise_is_still_a_regression(compare):
    report = compare([make_case(spread_pct=80)], [make_case(time_us=1200)])
    assert report.status == REGRESSION
    assert "within noise" in report.text


def test_the_noise_estimate_covers_drifting_runs_where_a_standard_error_does_not():
    rng = random.Random(0)
    true_time = 100
    num_samples = 100
    num_covered = 0
    num_covered_by_standard_error = 0
    for _ in range(200):
        # The drift is an AR(1) process, which starts from its stationary distribution.
        drift = rng.gauss(0, 2.3)
        samples = []
        for _ in range(num_samples):
            drift = 0.9 * drift + rng.gauss(0, 1)
            samples.append(true_time + drift)

        error = abs(median(samples) - true_time)
        if error / true_time <= estimate_noise(samples, median):
            num_covered += 1
        if error <= 1.96 * pstdev(samples) / num_samples**0.5:
            num_covered_by_standard_error += 1

    assert num_covered >= 160
    assert num_covered_by_standard_error <= 100


def test_differences_between_the_runs_are_noted(compare):
    a = make_case(**build_provenance("forward", "m", "H100", {"seed": 0, "output_json": "a"}))
    b = make_case(**build_provenance("forward", "n", "H200", {"seed": 1, "output_json": "b"}), served=True)
    b["requests"] = [{"query_len": 4, "kv_len": 9, "num_draft_tokens": 3}]
    assert find_notes(compare([a], [b])) == [
        'requests: "2*1@9" in A, "1*4@9:3" in B',
        "served: false in A, true in B",
        'model: "m" in A, "n" in B',
        'gpu: "H100" in A, "H200" in B',
        "options.seed: 0 in A, 1 in B",
    ]
    assert find_notes(compare([make_case()], [a])) == ["A does not record model, gpu, options, versions"]


def test_a_run_that_hit_the_prefix_cache_is_noted(compare):
    cold = {"output_throughput": 10, "total_cached_tokens": 0}
    warm = {"output_throughput": 10, "total_cached_tokens": 4096}
    assert "total_cached_tokens: 0 in A, 4096 in B" in find_notes(compare(cold, warm))


def test_a_load_test_is_judged_on_its_median_latencies_but_not_its_tails(compare):
    assert compare(make_serve_result(), make_serve_result(median_tpot_ms=6)).status == REGRESSION
    assert compare(make_serve_result(), make_serve_result(median_ttft_ms=60)).status == REGRESSION

    before = make_serve_result(label="before")
    after = make_serve_result(label="after", p99_itl_ms=90, median_tpot_ms=0.0)
    report = compare(before, after)
    assert report.status == NO_REGRESSION
    assert "-90.0% unknown not judged" in report.text
    assert "B does not record median_tpot" in report.text


@pytest.mark.parametrize(
    "failure_keys", [{"failed": 3}, {}, {"failed": 0, "interrupted": True}], ids=["counted", "uncounted", "interrupted"]
)
def test_a_faster_run_with_more_failed_requests_is_a_regression(compare, failure_keys):
    failing = make_serve_result(output_throughput=200, completed=7)
    del failing["failed"]
    report = compare(make_serve_result(), failing | failure_keys)
    assert report.status == REGRESSION
    assert "+100.0% unknown requests failed" in report.text
    assert "in B, 3 of 10 requests failed" in report.text


def test_the_same_failures_in_both_runs_are_only_noted(compare):
    failing = make_serve_result(completed=7, failed=3)
    report = compare(failing, failing)
    assert report.status == NO_REGRESSION
    assert "in A, 3 of 10 requests failed" in report.text


def test_appended_results_match_by_label_despite_a_bom_and_crlf(compare):
    def format_appended_results(**throughput_by_label):
        results = [
            make_serve_result(label=label, output_throughput=throughput)
            for label, throughput in throughput_by_label.items()
        ]
        return "\ufeff" + "\r\n".join(json.dumps(result) for result in results)

    report = compare(format_appended_results(short=100, long=10), format_appended_results(long=5, short=100))
    assert report.status == REGRESSION
    assert "Regression: long, output" in report.text
    assert "Regression: short" not in report.text


def test_kernels_are_sorted_by_their_change(compare):
    report = compare(make_profile(same=50, gemm=100, old=7), make_profile(same=50, gemm=70, new=40), "--top=3")
    assert " 0.0 40.0 +40.0 0 2 new\n100.0 70.0 -30.0 2 2 gemm\n 7.0 0.0 -7.0 2 0 old\n\n" in report.text


def test_a_full_profile_is_used_only_if_it_belongs_to_the_run(compare, tmp_path):
    profile_name = "decode.rank0.kernels.json"

    def make_profiled_result(profile):
        summary = {"summary": profile_name, "span_us": profile["span_us"], "top_kernels": profile["kernels"][:10]}
        provenance = build_provenance("forward", "m", None, {"profile_dir": "profiles"})
        return [make_case(profile=summary, **provenance)]

    # Each profile has eleven kernels, so its last one is missing from the result's top ten.
    common_kernels = {f"k{i}": 100 for i in range(9)}
    profile_a = make_profile(**common_kernels, old=50, new=1)
    profile_b = make_profile(**common_kernels, new=60, old=2)
    a = make_profiled_result(profile_a)
    b = make_profiled_result(profile_b)

    text = compare(a, b).text
    assert "top kernels of A and B" in text
    assert "50.0 ? ? 2 ? old" in text

    (tmp_path / "profiles").mkdir()
    (tmp_path / "profiles" / profile_name).write_text(json.dumps(profile_b))
    text = compare(a, b).text
    assert "top kernels of A," in text
    assert "50.0 2.0 -48.0 2 2 old" in text

    (tmp_path / profile_name).write_text(json.dumps(profile_a))
    text = compare(a, b).text
    assert "top kernels" not in text
    assert "1.0 60.0 +59.0 2 2 new" in text


def test_markup_and_control_characters_in_a_name_are_shown_as_text(compare):
    result = [make_case("[/bold]{0}\x1b[2J\n\ud800")]
    assert r"[/bold]{0}\x1b[2J\n\ud800 step" in compare(result, result).text


@pytest.mark.parametrize(
    ("b", "message"),
    [
        ("", "holds no results"),
        ([], "holds no results"),
        ('[{"case": "decode", ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ([3], "result 1: Expected `object`"),
        ({"cases": []}, "it has none of median_us"),
        ([make_case("other")], "no case in common"),
        (make_serve_result(), "one is a forward result and the other a serve result"),
        ([make_case(), make_serve_result()], "mixes forward and serve"),
        ([{"format_version": FORMAT_VERSION + 1}], "upgrade rorqual"),
        ([make_case(format_version="1")], "format_version"),
        ([make_case("a\nb", samples_us=[1, -1])], "samples_us[1]"),
        ([make_case(ranks={})], "case 'decode': Expected `array`"),
        ([make_case(median_us=0)], "median_us"),
        ([make_case(median_us=-1)], "median_us"),
        ([make_case(median_us=float("nan"))], "median_us"),
        ([make_case(median_us=float("inf"))], "median_us"),
        ([make_case(median_us=10**400)], "median_us"),
        ([make_case(median_us="1")], "median_us"),
        ([make_case(median_us=True)], "median_us"),
        (make_serve_result(completed=0, output_throughput=0), "no request completed"),
        (make_serve_result(median_ttft_ms=float("nan")), "median_ttft_ms"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_bad_file_is_named_in_one_line(compare, b, message):
    report = compare([make_case()], b)
    assert report.status == ERROR
    assert "b.json" in report.text
    assert message in report.text
