"""Runs cases and sweeps. A case that cannot run is reported, and the others go on."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rorqual.bench.forward.measure import Bench
from rorqual.bench.forward.options import Options, Sizing
from rorqual.bench.forward.ranks import Ranks, joined_ranks
from rorqual.bench.plot import plot_sweeps
from rorqual.bench.quoting import printable, quote
from rorqual.bench.results import provenance, save
from rorqual.bench.shapes import BenchCase
from rorqual.bench.sweep import Sweep, is_cliff
from rorqual.checkpoint.source import resolve_model
from rorqual.config import EngineConfig
from rorqual.errors import BenchError
from rorqual.models.loader import Loader
from rorqual.runner.settings import batch_limits, find_device

logger = logging.getLogger(__name__)

Entry = dict[str, Any]
Job = tuple[BenchCase, Sweep | None, int]  # with its sweep and its value there

_HEADER = f"{'case':24} requests  tokens  padded      mode   median ms  spread    floor ms  over floor  graph vs eager"
_ROW = "{:24} {:8} {:7} {:7} {:>9} {:11.3f} {:6.1f}% {:11.3f} {:11.2f} {:15.1e}  {}"


def run_forward(
    config: EngineConfig,
    cases: Sequence[BenchCase],
    sweeps: Sequence[Sweep],
    options: Options,
    output: Path | None = None,
    plot: Path | None = None,
) -> list[Entry]:
    """Returns the entries of the result file, which is saved after every case."""
    jobs: list[Job] = [(case, None, 0) for case in cases]
    jobs += [(case, sweep, value) for sweep in sweeps for case, value in zip(sweep.cases, sweep.values, strict=True)]
    entries: list[Entry] = []
    failures: list[str] = []
    with joined_ranks() as ranks:
        bench, jobs = _start(config, jobs, options, ranks, failures)
        settings = asdict(bench.config) | asdict(options) | {"enforce_eager": config.enforce_eager}
        settings["profile_dir"] = options.profile_dir and str(options.profile_dir)
        about = provenance("forward", config.model, bench.gpu, settings)
        previous: tuple[Sweep | None, int, float] = None, 0, 0.0
        for case, sweep, value in jobs:
            try:
                entry = bench.measure(case) | about
            except (BenchError, torch.OutOfMemoryError) as error:
                if ranks.size > 1:  # the others may be waiting for this one
                    raise
                failures.append(
                    str(error) if isinstance(error, BenchError) else f"case {quote(case.name)}: out of memory"
                )
                continue
            if sweep:
                cliff = previous[0] is sweep and is_cliff(*previous[1:], value, entry["median_us"])
                entry["sweep"] = {"name": sweep.name, "quantity": sweep.quantity, "value": value, "cliff": cliff}
            previous = sweep, value, entry["median_us"]
            entries.append(entry)
            if not ranks.own:
                if output:
                    save(output, entries)
                print(*[_HEADER] * (len(entries) == 1), _line(entry), sep="\n", flush=True)
        if not ranks.own and (swept := [entry for entry in entries if "sweep" in entry]):
            cliffs = [printable(entry["case"]) for entry in swept if entry["sweep"]["cliff"]]
            print(f"Throughput falls by over 5% at {', '.join(cliffs)}" if cliffs else "Throughput never falls by 5%")
            if plot:
                plot_sweeps(plot, entries)
    _report(failures)
    return entries


def _start(
    config: EngineConfig, jobs: list[Job], options: Options, ranks: Ranks, failures: list[str]
) -> tuple[Bench, list[Job]]:
    """Leaves out the cases that can be refused before any weight is loaded."""
    folder = resolve_model(config)
    loader = Loader(config, folder)
    architecture, speculation = loader.architecture, config.speculation
    on_gpu = find_device(config.device, architecture).type == "cuda"
    if on_gpu and ranks.size > 1 and ":" not in config.device:
        config = replace(config, device=f"cuda:{ranks.local}")
    drafts = speculation.num_speculative_tokens if speculation else 0
    sizing = Sizing(drafts, architecture.replay_window if config.swa_bounded_replay else 0, options.served)
    max_length, fitting = config.max_model_len or architecture.max_position_embeddings, []
    for job in jobs:
        try:
            sizing.check(job[0], max_length, config.max_num_seqs, config.max_num_batched_tokens)
            fitting.append(job)
        except BenchError as error:
            failures.append(str(error))
    if not fitting:
        _report(failures)
    config = sizing.engine_for([case for case, *_ in fitting], config, batch_limits(config, on_gpu, drafts))
    return Bench(config, folder, loader, sizing, options, ranks), fitting


def _report(failures: list[str]) -> None:
    for failure in failures[1:]:
        logger.error("%s", failure)
    if failures:
        raise BenchError(failures[0] + (f"; {len(failures) - 1} more failed" if failures[1:] else ""))


def _line(entry: Entry) -> str:
    rank, cliff = entry["ranks"][0], "CLIFF" * entry.get("sweep", {}).get("cliff", False)
    sizes = len(entry["requests"]), rank["num_tokens"], rank["num_tokens_after_padding"], rank["graph_mode"]
    times = entry["median_us"] / 1e3, rank["latency_us"]["sample_spread_pct"], entry["floor_us"] / 1e3
    error = rank["graph_vs_eager"]["relative_rms"]
    checks = entry["over_floor"], math.nan if error is None else error, cliff
    return _ROW.format(printable(entry["case"], 60), *sizes, *times, *checks).rstrip()
