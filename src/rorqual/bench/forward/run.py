"""Runs the cases and sweeps of `bench forward`. A case that cannot run is reported, and the others still run."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rorqual.bench.forward.measure import ForwardBenchmark
from rorqual.bench.forward.options import CaseSizer, ForwardOptions
from rorqual.bench.forward.ranks import find_rendezvous, join_ranks
from rorqual.bench.forward.report import ForwardReport
from rorqual.bench.quoting import quote
from rorqual.bench.results import ResultEntry, build_provenance
from rorqual.bench.shapes import BenchCase
from rorqual.bench.sweep import Sweep
from rorqual.checkpoint.source import resolve_model
from rorqual.config import EngineConfig
from rorqual.engine.preflight import check_model
from rorqual.errors import BenchError, OutOfMemoryError, explain_oom
from rorqual.models.interface import Architecture
from rorqual.models.loader import ModelLoader
from rorqual.runner.resolved_config import find_device, resolve_batch_limits


class _Job(NamedTuple):
    """A case to measure, and its position in a sweep if it belongs to one."""

    case: BenchCase
    sweep: Sweep | None = None
    sweep_value: int = 0


def run_forward(
    config: EngineConfig,
    *,
    cases: Sequence[BenchCase],
    sweeps: Sequence[Sweep],
    options: ForwardOptions,
    output_path: Path | None = None,
    plot_path: Path | None = None,
    command: Sequence[str] = (),
) -> list[ResultEntry]:
    """Measures every case, and returns the entries of the result file.

    `command` holds the arguments that `rorqual` was started with. The other ranks are started with the same ones.
    """
    jobs = [_Job(case) for case in cases]
    for sweep in sweeps:
        jobs += [_Job(case, sweep, value) for case, value in zip(sweep.cases, sweep.values, strict=True)]

    rendezvous = find_rendezvous(config)
    rank = rendezvous.rank if rendezvous else 0
    folder = resolve_model(config, check_model)
    loader = ModelLoader(config, folder, rank)
    architecture = loader.architecture
    report = ForwardReport([job.case.name for job in jobs], output_path, is_first_rank=rank == 0)

    on_gpu = find_device(config.device, architecture).type == "cuda"
    sizer = CaseSizer(
        num_speculative_tokens=config.speculation.num_speculative_tokens if config.speculation else 0,
        bounded_replay_len=architecture.bounded_replay_len if config.swa_bounded_replay else 0,
        served=options.served,
    )
    jobs = _drop_oversized_jobs(jobs, config=config, architecture=architecture, sizer=sizer, report=report)
    default_max_num_seqs, default_max_num_tokens = resolve_batch_limits(config, on_gpu, sizer.num_speculative_tokens)
    fitted_config = sizer.fit_engine_config(
        config, [job.case for job in jobs], default_max_num_seqs, default_max_num_tokens
    )

    with join_ranks(config, loader, rendezvous, command) as mesh:
        with explain_oom("the benchmark's buffers", "lower kv_cache_memory_bytes"):
            benchmark = ForwardBenchmark(
                fitted_config, folder=folder, loader=loader, sizer=sizer, options=options, mesh=mesh
            )
        saved_options = asdict(fitted_config) | asdict(options)
        saved_options["enforce_eager"] = config.enforce_eager  # The benchmark's own override is not the user's option.
        saved_options["enable_expert_parallel"] = loader.parallel_rank.enable_expert_parallel
        saved_options["profile_dir"] = str(options.profile_dir) if options.profile_dir else None
        provenance = build_provenance("forward", config.model, benchmark.gpu_name, saved_options)
        try:
            for job in jobs:
                _run_job(job, benchmark, provenance, report)
        finally:
            report.finish(plot_path)

    if rank == 0:
        report.raise_failures()
    return report.entries


def _drop_oversized_jobs(
    jobs: list[_Job], config: EngineConfig, architecture: Architecture, sizer: CaseSizer, report: ForwardReport
) -> list[_Job]:
    """Reports the cases that can be refused before any weight is loaded, and returns the others."""
    fitting = []
    for job in jobs:
        try:
            sizer.check_limits(
                job.case,
                max_model_len=config.max_model_len or architecture.max_position_embeddings,
                max_num_seqs=config.max_num_seqs,
                max_num_batched_tokens=config.max_num_batched_tokens,
            )
        except BenchError as error:
            report.add_failure(str(error))
        else:
            fitting.append(job)
    if not fitting:
        report.raise_failures()
    return fitting


def _run_job(job: _Job, benchmark: ForwardBenchmark, provenance: dict[str, Any], report: ForwardReport) -> None:
    try:
        with explain_oom("its step", "give it fewer tokens or requests, or lower kv_cache_memory_bytes"):
            entry = benchmark.measure(job.case, job.sweep)
    except BenchError as error:
        report.add_failure(str(error))
    except OutOfMemoryError as error:
        # The other ranks may be waiting for this one in a collective, so the run cannot go on.
        if benchmark.mesh.rendezvous.world_size > 1:
            raise
        report.add_failure(f"case {quote(job.case.name)}: {error}")
    else:
        report.add_result(entry | provenance, job.sweep, job.sweep_value)
