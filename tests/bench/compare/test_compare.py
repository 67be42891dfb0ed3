import json
import random
import re
from statistics import fmean, median

import pytest

from rorqual.bench.compare.noise import estimate_noise
from rorqual.bench.results import FORMAT_VERSION, build_provenance
from rorqual.cli.main import main


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """The exit status and the output, with runs of spaces closed up."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def compare(a, b, *flags):
        for name, content in ("a.json", a), ("b.json", b):
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        status = main(["bench", "compare", "a.json", "b.json", *flags])
        out, error = capsys.readouterr()
        assert (out + error).replace("\n", "").isprintable()
        assert (bool(out), error.count("\n")) == ((False, 1) if status == 1 else (True, 0))
        return status, re.sub(" +", " ", out + error)

    return compare


def case(name="decode", time=1000.0, samples=None, spread=0.0, profile=None, **keys):
    """As vLLM writes it."""
    times = {"timer": "graph_events", "samples_us": [time] * 10 if samples is None else samples}
    rank = {"latency_us": times | {"sample_spread_pct": spread}, "timing_scope": "target_only", "profile": profile}
    requests = [{"query_len": 1, "kv_len": 9, "num_draft_tokens": 0, "chunked": False}] * 2
    return {"case": name, "requests": requests, "median_us": time, "ranks": [rank]} | keys


def forward(*times):
    return [case(f"c{index}", time) for index, time in enumerate(times)]


def serve(**keys):
    counts = {"model_id": "m", "label": None, "num_prompts": 10, "completed": 10, "failed": 0, "request_rate": "inf"}
    return counts | {"output_throughput": 100.0, "median_ttft_ms": 50.0, "median_tpot_ms": 5, "p99_itl_ms": 9} | keys


def profile(**times):
    kernels = [{"name": name, "us": time, "calls": 2, "pct": 1, "example": name} for name, time in times.items()]
    return {"span_us": sum(times.values()), "busy_us": sum(times.values()), "kernels": kernels}


@pytest.mark.parametrize(
    ("times", "flags", "status"),
    [
        ([100] * 4, [], 0),
        ([112, 100, 100, 100], [], 2),
        ([108, 100, 100, 100], [], 0),
        ([111.1, 100, 100, 100], [], 0),
        ([100 / 0.9, 100, 100, 100], [], 2),
        ([112, 50, 50, 50], [], 2),
        ([106] * 4, [], 2),
        ([103] * 4, [], 0),
        ([105.26] * 4, [], 0),
        ([100 / 0.95] * 4, [], 2),
        ([112, 100, 100, 100], ["--max-case-drop", "15"], 0),
        ([103] * 4, ["--max_mean_drop=2%"], 2),
        ([100] * 4, ["--max-mean-drop=0", "--max-case-drop=0"], 0),
        *(([100] * 4, [flag], 1) for flag in ("--max-mean-drop=nan", "--max-case-drop=-1", "--top=-1")),
    ],
)
def test_the_limits_are_falls_in_speed(compare, times, flags, status):
    assert compare(forward(*[100] * 4), forward(*times), *flags)[0] == status


def test_the_report_shows_changes_and_names_the_regression(compare):
    _, text = compare(forward(1000, 1000), forward(2000, 125))
    assert "c0 step 1,000.0 us 2,000.0 us -50.0%" in text and "geometric mean +100.0%" in text
    assert re.findall("Regression.*", text) == ["Regression: c0, step: speed fell by 50.00%, and the limit is 10%"]


@pytest.mark.parametrize(
    "result",
    [
        lambda speed: serve(output_throughput=100 * speed),
        lambda speed: {"elapsed_time": 1 / speed, "requests_per_second": speed, "tokens_per_second": 100 * speed},
        lambda speed: {"avg_latency": 1 / speed, "latencies": [1 / speed] * 3},
        lambda speed: profile(gemm=100 / speed),
    ],
    ids=["serve", "throughput", "latency", "profile"],
)
def test_every_kind_knows_which_way_is_slower(compare, result):
    assert [compare(result(1), result(speed))[0] for speed in (2, 0.96, 0.95)] == [0, 0, 2]


def test_cases_match_by_name_and_repeats_in_order(compare):
    a = [case("x", 100), case("gone"), case("y", 300), case("x", 200)]
    status, text = compare(a, [case("y", 300), case("x", 100), case("x", 200), case("x", 900)])
    assert status == 0 and "x #2 step 200.0 us 200.0 us" in text
    assert "Only in A: gone\nOnly in B: x #3\n" in text


def test_noise_is_shown_and_excuses_nothing(compare):
    steps = [time for time in (900, 950, 1000, 1050, 1100) for _ in range(20)]
    assert "-2.0% 9.6% within noise" in compare([case(samples=steps)], [case(time=1020)])[1]
    assert "+0.0% 5.0% within noise" in compare([case(spread=6)], [case(spread=8)])[1]
    assert "+0.0% unknown" in compare([case(samples=[1000])], [case()])[1]
    status, text = compare([case(spread=80)], [case(time=1200)])
    assert status == 2 and "within noise" in text


def test_noise_covers_drifting_runs_where_a_standard_error_does_not():
    generator, covered, naive = random.Random(0), 0, 0
    for _ in range(200):
        drift, samples = generator.gauss(0, 2.3), []
        for _ in range(100):
            drift = 0.9 * drift + generator.gauss(0, 1)
            samples.append(100 + drift)
        covered += abs(median(samples) / 100 - 1) <= estimate_noise(samples, median)
        deviation = fmean((sample - fmean(samples)) ** 2 for sample in samples) ** 0.5
        naive += abs(median(samples) - 100) <= 1.96 * deviation / 10
    assert covered >= 160 and naive <= 100


def test_what_differs_between_the_runs_is_pointed_out(compare):
    a = case(**build_provenance("forward", "m", "H100", {"seed": 0, "output_json": "a"}))
    b = case(**build_provenance("forward", "n", "H200", {"seed": 1, "output_json": "b"}), served=True)
    b["requests"] = [{"query_len": 4, "kv_len": 9, "num_draft_tokens": 3}]
    assert re.findall("Note: (.*)", compare([a], [b])[1]) == [
        'requests: "2*1@9" in A, "1*4@9:3" in B',
        "served: false in A, true in B",
        'model: "m" in A, "n" in B',
        'gpu: "H100" in A, "H200" in B',
        "options.seed: 0 in A, 1 in B",
    ]
    assert re.findall("Note: (.*)", compare([case()], [a])[1]) == ["A does not record model, gpu, options, versions"]


def test_serve_judges_median_latencies_and_shows_the_rest(compare):
    assert compare(serve(), serve(median_tpot_ms=6))[0] == compare(serve(), serve(median_ttft_ms=60))[0] == 2
    status, text = compare(serve(label="before"), serve(label="after", p99_itl_ms=90, median_tpot_ms=0.0))
    assert status == 0 and "-90.0% unknown not judged" in text and "B does not record median_tpot" in text


def test_failed_requests_are_no_win(compare):
    failing = serve(output_throughput=200, completed=7, failed=3)
    uncounted = {key: value for key, value in failing.items() if key != "failed"}
    for b in failing, uncounted, failing | {"failed": 0, "interrupted": True}:
        status, text = compare(serve(), b)
        assert status == 2 and "+100.0% unknown requests failed" in text and "in B, 3 of 10 requests failed" in text
    status, text = compare(failing, failing)
    assert status == 0 and "in A, 3 of 10 requests failed" in text


def test_appended_results_with_a_bom_and_crlf(compare):
    def lines(*runs):
        return "\ufeff" + "\r\n".join(json.dumps(serve(label=name, output_throughput=rate)) for name, rate in runs)

    status, text = compare(lines(("short", 100), ("long", 10)), lines(("long", 5), ("short", 100)))
    assert status == 2 and "Regression: long, output" in text and "Regression: short" not in text


def test_kernels_are_sorted_by_their_change(compare):
    _, text = compare(profile(same=50, gemm=100, old=7), profile(same=50, gemm=70, new=40), "--top=3")
    assert " 0.0 40.0 +40.0 0 2 new\n100.0 70.0 -30.0 2 2 gemm\n 7.0 0.0 -7.0 2 0 old\n\n" in text


def test_a_full_profile_is_used_only_if_it_belongs_to_the_run(compare, tmp_path):
    def result(full):
        summary = {"summary": "decode.rank0.kernels.json", "span_us": full["span_us"]}
        run = build_provenance("forward", "m", None, {"profile_dir": "profiles"})
        return [case(profile=summary | {"top_kernels": full["kernels"][:10]}, **run)]

    common = {f"k{index}": 100 for index in range(9)}
    a, b = profile(**common, old=50, new=1), profile(**common, new=60, old=2)
    text = compare(result(a), result(b))[1]
    assert "top kernels of A and B" in text and "50.0 ? ? 2 ? old" in text
    (tmp_path / "profiles").mkdir()
    (tmp_path / "profiles/decode.rank0.kernels.json").write_text(json.dumps(b))
    text = compare(result(a), result(b))[1]
    assert "top kernels of A," in text and "50.0 2.0 -48.0 2 2 old" in text
    (tmp_path / "decode.rank0.kernels.json").write_text(json.dumps(a))
    text = compare(result(a), result(b))[1]
    assert "top kernels" not in text and "1.0 60.0 +59.0 2 2 new" in text


def test_names_stay_text(compare):
    results = [case("[/bold]{0}\x1b[2J\n\ud800")]
    assert r"[/bold]{0}\x1b[2J\n\ud800 step" in compare(results, results)[1]


@pytest.mark.parametrize(
    ("b", "words"),
    [
        ("", "holds no results"),
        ([], "holds no results"),
        ('[{"case": "decode", ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ([3], "result 1: Expected `object`"),
        ({"cases": []}, "it has none of median_us"),
        ([case("other")], "no case in common"),
        (serve(), "one is a forward result and the other a serve result"),
        ([case(), serve()], "mixes forward and serve"),
        ([{"format_version": FORMAT_VERSION + 1}], "upgrade rorqual"),
        ([case(format_version="1")], "format_version"),
        ([case("a\nb", samples=[1, -1])], "samples_us[1]"),
        ([case(ranks={})], "case 'decode': Expected `array`"),
        *(([case(median_us=time)], "median_us") for time in (0, -1, float("nan"), float("inf"), 10**400, "1", True)),
        (serve(completed=0, output_throughput=0), "no request completed"),
        (serve(median_ttft_ms=float("nan")), "median_ttft_ms"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_bad_file_is_one_line(compare, b, words):
    status, text = compare([case()], b)
    assert status == 1 and "b.json" in text and words in text


def test_a_run_that_hit_the_prefix_cache_is_noted(compare):
    cold, warm = ({"output_throughput": 10, "total_cached_tokens": count} for count in (0, 4096))
    assert "Note: total_cached_tokens: 0 in A, 4096 in B" in compare(cold, warm)[1]
