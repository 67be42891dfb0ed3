import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rorqual.bench.forward import roofline as floor
from rorqual.bench.forward.cache import FilledCache
from rorqual.bench.forward.profiles import kernel_name
from rorqual.bench.forward.routing import Routing
from rorqual.cli.main import main
from rorqual.config import EngineConfig
from rorqual.models.loader import ModelLoader
from rorqual.ops.kv_records import decode_records, get_region_views
from rorqual.runner.resolved_config import resolve_config
from tests.support.checkpoints import DEEPSEEK, write_config
from tests.support.driving import generate, start_engine
from tests.support.experts import expert_cache_options

KINDS = ["decode=3*1@300", "verify=2*3@200:2", "prefill=70", "hit=80@340", "chunk=40@340c", "mix=9,1@90,2@50:1,5@200c"]
SMALL = ["--kv-cache-memory-bytes", "64M", "--max-model-len", "1024", "--iters", "2", "--samples", "2"]


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(folder, cases, *flags):
        output = tmp_path / "out" / "results.json"
        arguments = [folder, *(f"--case={case}" for case in cases), *SMALL, "--output-json", output, *flags]
        status = main(["bench", "forward", *map(str, arguments)])
        printed = capsys.readouterr()
        return status, json.loads(output.read_text()) if output.exists() else None, printed.out, printed.err

    return run


def speculating(method):
    return "--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 2})


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("name", ["llama-ngram", "v4-mtp", "v41-dspark"])
def test_every_kind_of_case_runs(bench, drafted, name, served):
    folder, method = drafted[name]
    flags = ["--dtype", "float32", *speculating(method), *["--served", "--max-num-seqs", "8"] * served]
    status, entries, out, _ = bench(folder, KINDS, *flags)
    assert status == 0 and [entry["case"] for entry in entries] == [kind.partition("=")[0] for kind in KINDS]
    for entry, tokens in zip(entries, (3, 6, 70, 80, 40, 17), strict=True):
        [rank], latency = entry["ranks"], entry["ranks"][0]["latency_us"]
        assert rank["num_tokens"] == tokens <= rank["num_tokens_after_padding"] and entry["case"] in out
        assert rank["finite"] and rank["graph_deterministic"] and rank["eager_repeat"]["max_abs"] == 0
        assert rank["graph_vs_eager"]["max_abs"] == 0 and rank["drafter"]["graph_matches_eager"]
        assert all(rank["sampler"].values()) and rank["drafter"]["valid_token_ids"]
        assert rank["timing_scope"] == "target_sampler_and_drafter" and len(latency["samples_us"]) == 4
        assert entry["over_floor"] == entry["median_us"] / entry["floor_us"] and entry["served"] == served
        assert entry["format_version"] == 1 and entry["model"] == str(folder) and entry["versions"]["torch"]
    assert entries[-1]["ranks"][0]["batch_order"] == ["bench-1", "bench-2", "bench-0", "bench-3"]
    assert entries[0]["ranks"][0]["routing"] == ("real" if name == "llama-ngram" else "zipf")
    assert len({request["kv_len"] for request in entries[0]["requests"]}) == 3


@pytest.mark.parametrize(
    ("flags", "scope"),
    [
        (["--exclude-sampler"], "target_and_drafter"),
        (["--exclude-drafter", "--kv-init", "zeros"], "target_and_sampler"),
        (["--exclude-sampler", "--exclude-drafter"], "target_only"),
    ],
)
def test_scopes(bench, drafted, flags, scope):
    [rank] = bench(drafted["v4-dspark"][0], ["x=2@9:1,4"], *speculating("dspark"), *flags)[1][0]["ranks"]
    assert rank["timing_scope"] == scope and rank["finite"]
    assert ("sampler" in rank, "drafter" in rank) == ("sampler" in scope, "drafter" in scope)


def test_a_bounded_hit_replays_its_window(bench, quantized_v41):
    _, entries, _, _ = bench(quantized_v41, ["5@100", "5@100c", "5@9"], "--swa-bounded-replay", "--kv-len-jitter=0")
    assert [(entry["ranks"][0]["num_tokens"], entry["ranks"][0]["finite"]) for entry in entries] == [
        (17, True),
        (5, True),
        (9, True),
    ]


def test_cases_that_cannot_run_lose_no_others(bench, llama, tmp_path):
    status, entries, _, error = bench(llama, ["a=4", "big=900*1@1000", "long=1@5000", "v=3@9:2", "b=1@9"])
    assert status == 1 and [entry["case"] for entry in entries] == ["a", "b"]
    assert error.splitlines()[-1].endswith("case 'long': kv_len 5000 exceeds max_model_len 1024; 2 more failed")
    assert entries[-1]["unfinished_cases"] == ["big", "long", "v"]
    (baseline := tmp_path / "a.json").write_text(json.dumps([entries[0], entries[0] | {"case": "big"}]))
    assert main(["bench", "compare", str(baseline), str(tmp_path / "out" / "results.json")]) == 2


def test_a_sweep_varies_only_what_is_swept(bench, llama):
    entries = bench(llama, [], "--sweep=n={2,3}*1@200", "--sweep=k=1@{100,300}")[1]
    two, three, *lengths = ([request["kv_len"] for request in entry["requests"]] for entry in entries)
    assert two == three[:2] != [200, 200] and lengths == [[100], [300]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "there is no case"),
        (["--case=x=999999999*1"], "case 'x'"),
        (["--case=v=3@9:2"], "num_draft_tokens 2 exceeds the 0 drafts"),
        (["--case=x=4*1@9", "--max-num-seqs=3"], "4 requests exceed the 3"),
        (["--case=8", "--kv-len-jitter=1"], "--kv-len-jitter"),
        (["--case=8", "--iters=0"], "--iters"),
        (["--case=8", "--plot=x.png"], "give --sweep"),
        (["--case=8", "--served", "--exclude-sampler"], "--served times the whole step"),
        (["--case=8", "--routing=zipf"], "needs a model with experts"),
        (["--shapes=absent.yaml"], "absent.yaml is missing"),
    ],
)
def test_bad_input_is_one_line(bench, llama, flags, message):
    status, entries, _, error = bench(llama, [], "--log-level=error", *flags)
    assert status == 1 and entries is None and message in error.splitlines()[-1] and "Traceback" not in error


def test_a_sweep_with_its_plot_and_profiles(bench, llama, tmp_path):
    flags = "--sweep", "d={1..3}*1@40", "--plot", tmp_path / "sweep.png", "--profile-dir", tmp_path / "profiles"
    status, entries, _, _ = bench(llama, ["../a=4", "../a=5"], *flags)
    assert status == 0 and [entry["sweep"]["value"] for entry in entries[2:]] == [1, 2, 3]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG") and len(
        [*(tmp_path / "profiles").iterdir()]
    ) == 10
    brief = entries[2]["ranks"][0]["profile"]
    profile = json.loads((tmp_path / "profiles" / "d-1.rank0.kernels.json").read_text())
    assert brief["summary"] == "d-1.rank0.kernels.json" and brief["top_kernels"] == profile["kernels"][:10]
    assert sum(kernel["pct"] for kernel in profile["kernels"]) == pytest.approx(100, abs=0.5)
    assert json.loads(gzip.decompress((tmp_path / "profiles" / profile["trace"]).read_bytes()))["traceEvents"]
    assert main(["bench", "compare", *[str(tmp_path / "out" / "results.json")] * 2]) == 0


@pytest.mark.slow
def test_two_ranks_under_torchrun(llama, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["-m", "rorqual", "bench", "forward", llama, "--case=2*1@9", "--device=cpu", *SMALL]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*launcher, "--nproc-per-node=2", *command, "--output-json", tmp_path / "r.json"], check=True, env=environment
    )
    first, second = json.loads((tmp_path / "r.json").read_text())[0]["ranks"]
    assert first["latency_us"] == second["latency_us"] and first["latency_us"]["timer"] == "wall_clock_rank_max"


@pytest.mark.parametrize("model", ["quantized", "quantized_v41"])
def test_the_cache_holds_valid_records_that_differ(request, model):
    core = start_engine(request.getfixturevalue(model), enforce_eager=True)
    layout, pages = core.resolved_config.layout, core.runner.step.kv_cache.pages.fill_(255)
    cache = FilledCache(pages[: 3 * layout.num_pages_for(600)], layout, torch.bfloat16, 64, 256, 0, zeros=False)
    for lengths in [600] * 3, [256 * (len(cache.pages) - layout.num_ring_pages)], [600] * 3:  # pages change their roles
        tables = cache.tables(lengths)
        assert len({page for table in tables for page in table}) == sum(map(layout.num_pages_for, lengths))
        for name, region in layout.regions.items():
            count = region.ring_len or lengths[0] * region.records_per_page // layout.block_size
            numbers = region.first_record + torch.arange(count)
            places = torch.tensor(tables[-1])[numbers // region.records_per_page], numbers % region.records_per_page
            records = torch.cat([plane[places] for plane in get_region_views(pages, region)], 1)
            values = decode_records(records, 64, region, torch.float32)
            assert 0.8 < values.std() < 1.2 and len(values.unique(dim=0)) == count, name


@pytest.mark.parametrize(("mode", "touched"), [("balanced", range(120, 150)), ("zipf", range(45, 80))])
def test_routing_follows_the_table_and_is_drawn_afresh(tmp_path, mode, touched):
    folder = write_config(tmp_path, DEEPSEEK | {"n_routed_experts": 256, "num_experts_per_tok": 6})
    core = start_engine(folder, load_format="dummy", enforce_eager=True)
    routing, chosen = Routing(core.runner, mode, True, 0), []
    core.runner.step.model.layers[2].ffn.spy = chosen.append
    for _ in range(2):
        routing.apply(drawn := routing.draw(32, 1))
        generate(core, [[len(chosen)] * 32])
        assert torch.equal(chosen[-1].flatten(), drawn[-1]) and len(chosen[-1].unique()) in touched
        assert all(len(set(row)) == 6 for row in chosen[-1].tolist())
    assert not torch.equal(*chosen) and len(routing.layers) == 2


def test_an_expert_cache_is_warm_but_still_misses(bench, tmp_path):
    """It keeps a quarter of the experts. Those of zipf's that are most popular take about 80% of the traffic."""
    config = DEEPSEEK | {"n_routed_experts": 32, "num_hash_layers": 0}
    folder = write_config(tmp_path, config)
    size = expert_cache_options(folder, 1.5, load_format="dummy")["expert_cache_bytes"]
    for routing, lowest, highest in ("zipf", 0.65, 0.92), ("balanced", 0.1, 0.4):
        flags = "--load-format=dummy", f"--expert-cache-bytes={size}", "--iters=4", "--routing", routing
        _, [entry], out, _ = bench(folder, ["1@9"], *flags)
        counts = entry["ranks"][0]["expert_cache"]
        assert (counts["cached"], counts["hits"] + counts["misses"]) == (3 * 8, 8 * 3 * 2)
        assert lowest < counts["hit_rate"] < highest and f"hit rate {counts['hit_rate']:.1%}" in out


@pytest.mark.parametrize(
    ("spans", "experts", "milliseconds"),
    [
        ([(8191, 8192)], 6, 1.3),
        ([(8191, 8192)] * 32, 136, 8.2),
        ([(8191, 8192)] * 128, 244, 14),
        ([(0, 8192)], 256, 50),
    ],
)
def test_floors_of_twelve_flash_layers_agree_with_arithmetic_by_hand(released, spans, experts, milliseconds):
    config = EngineConfig(model=str(released / "v4-flash"), load_format="dummy", hf_overrides={"num_hidden_layers": 12})
    loader = ModelLoader(config, Path(config.model))
    model = floor.Floor(
        loader.architecture,
        loader.manifest,
        resolve_config(config, loader.architecture, "bfloat16", torch.device("cuda")),
    )
    work = model.work([floor.Span(*span) for span in spans], len(spans), False, dict.fromkeys(range(12), experts))
    assert work.report(floor.Ceilings(3e12, 800e12, 1500e12))["us"] / 1e3 == pytest.approx(milliseconds, rel=0.1)


def test_kernel_names():
    assert kernel_name("void at::native::(anonymous namespace)::copy<4, float>(int, char*)") == "at::native::copy"
    assert kernel_name("void cutlass::device_kernel<gemm::Sm90<1, 2>>(Params)") == "cutlass::device_kernel<gemm::Sm90>"
    assert [*map(kernel_name, ["_attend", "Memcpy DtoD (Device -> Device)"])] == ["_attend", "Memcpy DtoD"]


@pytest.mark.gpu
def test_a_served_step_is_padded_to_its_graph(bench, deepseek):
    flags = "--served", "--max-num-seqs=100", "--kv-cache-memory-bytes=256M", "--max-model-len=4096"
    ranks = [entry["ranks"][0] for entry in bench(deepseek, ["97*1@50", "100@300,1@9", "2100"], *flags)[1]]
    steps = [(rank["graph_mode"], rank["num_tokens_after_padding"]) for rank in ranks]
    assert steps == [("full", 100), ("piecewise", 112), ("eager", 2100)]


@pytest.mark.slow
def test_a_second_run_keeps_every_file_of_the_first(bench, llama, tmp_path, capsys):
    out = tmp_path / "out"
    flags = "--sweep", "d={1,2}*1@9", "--plot", out / "plot.svg", "--profile-dir", out, "--trust-remote-code"
    assert bench(llama, [], *flags)[0] == 0
    first = {path.name: path.read_bytes() for path in out.iterdir()}
    assert len(first) == 6
    assert bench(llama, [], *flags)[0] == 0
    moved = {path.name.replace(".1.", "."): path.read_bytes() for path in out.glob("*.1.*")}
    assert moved == first
    assert len([*out.iterdir()]) == 12
    main(["bench", "compare", str(out / "results.1.json"), str(out / "results.json")])
    report = capsys.readouterr().out
    assert "Kernels of d-1" in report
    assert "full profile was not found" not in report


@pytest.mark.slow
def test_the_result_has_the_expert_layout_that_ran(bench, tmp_path):
    """Two ranks cannot slice 33 channels, so they hold whole experts without being asked to."""
    folder = write_config(tmp_path / "model", DEEPSEEK | {"moe_intermediate_size": 33})
    for ranks, whole in (1, False), (2, True):
        status, [entry], *_ = bench(folder, ["1@9"], "--device", "cpu", "-tp", ranks)
        assert status == 0
        assert entry["options"]["enable_expert_parallel"] is whole
