"""Runs cases and sweeps. A case that cannot run is reported, and the others go on."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rorqual.bench.forward.measure import Bench
from rorqual.bench.forward.options import Options, Sizing
from rorqual.bench.forward.ranks import given_venue, joined_ranks
from rorqual.bench.forward.report import Entry, Report
from rorqual.bench.quoting import quote
from rorqual.bench.results import build_provenance
from rorqual.bench.shapes import BenchCase
from rorqual.bench.sweep import Sweep
from rorqual.checkpoint.source import resolve_model
from rorqual.config import EngineConfig
from rorqual.engine.preflight import check_model
from rorqual.errors import BenchError, OutOfMemoryError, explain_oom
from rorqual.models.loader import ModelLoader
from rorqual.runner.resolved_config import find_device, resolve_batch_limits

Job = tuple[BenchCase, Sweep | None, int]  # with its sweep and its value there


def run_forward(
    config: EngineConfig,
    cases: Sequence[BenchCase],
    sweeps: Sequence[Sweep],
    options: Options,
    output: Path | None = None,
    plot: Path | None = None,
    command: Sequence[str] = (),
) -> list[Entry]:
    """Returns the entries of the result file, which is saved after every case. Other ranks run the `command`."""
    jobs: list[Job] = [(case, None, 0) for case in cases]
    jobs += [(case, sweep, value) for sweep in sweeps for case, value in zip(sweep.cases, sweep.values, strict=True)]
    venue, folder = given_venue(config), resolve_model(config, check_model)
    loader = ModelLoader(config, folder, venue.rank if venue else 0)
    report = Report([case.name for case, *_ in jobs], output, quiet=bool(venue and venue.rank))
    sized, sizing, jobs = _fit(config, loader, jobs, options, report)
    with joined_ranks(config, loader, venue, command) as mesh:
        with explain_oom("the benchmark's buffers", "lower kv_cache_memory_bytes"):
            bench = Bench(sized, folder, loader, sizing, options, mesh)
        settings = asdict(bench.config) | asdict(options) | {"enforce_eager": config.enforce_eager}
        settings["enable_expert_parallel"] = (
            loader.parallel_rank.enable_expert_parallel
        )  # Its default depends on the model.
        settings["profile_dir"] = options.profile_dir and str(options.profile_dir)
        about = build_provenance("forward", config.model, bench.gpu, settings)
        try:
            for case, sweep, value in jobs:
                try:
                    with explain_oom("its step", "give it fewer tokens or requests, or lower kv_cache_memory_bytes"):
                        entry = bench.measure(case, sweep) | about
                except BenchError as error:
                    report.fail(str(error))
                except OutOfMemoryError as error:
                    if mesh.rendezvous.world_size > 1:
                        raise  # the other ranks may be waiting for this one
                    report.fail(f"case {quote(case.name)}: {error}")
                else:
                    report.add(entry, sweep, value)
        finally:
            report.conclude(plot)
    if not report.quiet:
        report.raise_failures()
    return report.entries


def _fit(
    config: EngineConfig, loader: ModelLoader, jobs: list[Job], options: Options, report: Report
) -> tuple[EngineConfig, Sizing, list[Job]]:
    """Leaves out the cases that can be refused before any weight is loaded, and sizes the engine for the others."""
    architecture, speculation = loader.architecture, config.speculation
    on_gpu = find_device(config.device, architecture).type == "cuda"
    drafts = speculation.num_speculative_tokens if speculation else 0
    sizing = Sizing(drafts, architecture.bounded_replay_len if config.swa_bounded_replay else 0, options.served)
    max_length, fitting = config.max_model_len or architecture.max_position_embeddings, []
    for job in jobs:
        try:
            sizing.check(job[0], max_length, config.max_num_seqs, config.max_num_batched_tokens)
            fitting.append(job)
        except BenchError as error:
            report.fail(str(error))
    if not fitting:
        report.raise_failures()
    config = sizing.engine_for([case for case, *_ in fitting], config, resolve_batch_limits(config, on_gpu, drafts))
    return config, sizing, fitting
