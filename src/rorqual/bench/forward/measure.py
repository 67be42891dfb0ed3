"""Measures one case after another on one runner."""

import logging
import time
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from rorqual.bench.forward.cache import FilledCache
from rorqual.bench.forward.options import Options, Sizing
from rorqual.bench.forward.profiles import Profiler
from rorqual.bench.forward.roofline import Floor, Span, measure_ceilings
from rorqual.bench.forward.routing import Routing, mixtures
from rorqual.bench.forward.synthetic_batch import Scene
from rorqual.bench.forward.timing import ExactStep, ServedStep, Subject
from rorqual.bench.quoting import quote
from rorqual.bench.shapes import BenchCase, error_context, jitter_kv_lens
from rorqual.bench.sweep import Sweep
from rorqual.config import EngineConfig
from rorqual.errors import BenchError
from rorqual.frontend.input_processor import read_sampling_defaults
from rorqual.frontend.sampling_params import SamplingParams
from rorqual.models.loader import ModelLoader
from rorqual.parallel.mesh import Mesh
from rorqual.runner.inputs import build_exact_descriptor
from rorqual.runner.model_runner import ModelRunner
from rorqual.runner.startup import start_runner
from rorqual.scheduler.messages import EngineSamplingParams, ExpertCacheStats

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
_GPU_WARM_UP_S = 1.0  # for its clocks; later cases find it warm
_DRAWS_AT_ONCE = 1 << 18  # in tokens: the routing for a run of replays is drawn ahead of it
_COUNTED_DRAWS = 3
_NOISY_PERCENT = 2  # new routing alone moves a sample by about 1%


class Bench:
    def __init__(
        self, config: EngineConfig, folder: Path, loader: ModelLoader, sizing: Sizing, options: Options, mesh: Mesh
    ) -> None:
        self.config, self.sizing, self.options, self.mesh = config, sizing, options, mesh
        params = SamplingParams(**read_sampling_defaults(folder))
        self.sampling_params = {key: getattr(params, key) for key in _SAMPLING_KEYS}
        self.sampling = replace(EngineSamplingParams(max_tokens=1, seed=config.seed), **self.sampling_params)

        def adapt(runner: ModelRunner) -> bool:
            self.routing = Routing(runner, options.routing, config.load_format == "dummy", config.seed)
            return options.served

        self.runner = runner = start_runner(config, loader, mesh, adapt)
        self.architecture, settings, self.on_gpu = (
            loader.architecture,
            runner.resolved_config,
            runner.device.type == "cuda",
        )
        self.gpu = torch.cuda.get_device_name(runner.device) if self.on_gpu else None
        with runner.inference_context():
            self.ceilings = measure_ceilings(runner.device, settings.dtype)
            self.routing.warm_cache()
        shape = settings.dtype, getattr(self.architecture, "qk_rope_head_dim", 0), self.architecture.vocab_size
        self.cache = FilledCache(
            runner.step.kv_cache.pages, settings.layout, *shape, config.seed, options.kv_init == "zeros"
        )
        self.floor = Floor(self.architecture, loader.manifest, settings, loader.float16_weights)
        self.profiler = Profiler(options.profile_dir, mesh.rendezvous.rank, self.on_gpu)
        self._warm_until = None if self.on_gpu else 0.0

    def measure(self, case: BenchCase, sweep: Sweep | None = None) -> dict[str, Any]:
        """vLLM's keys, and ours. A sweep's cases share their jitter, so that they differ only in what is swept."""
        settings, options = self.runner.resolved_config, self.options
        self.sizing.check(case, settings.max_model_len, settings.max_num_seqs, settings.max_num_batched_tokens)
        jitter = 0 if sweep and sweep.quantity == "KV length" else options.kv_len_jitter
        keyed = BenchCase(sweep.name if sweep else case.name, case.requests)
        case = BenchCase(case.name, jitter_kv_lens(keyed, jitter, settings.max_model_len, self.config.seed).requests)
        self.sizing.check(case, settings.max_model_len, settings.max_num_seqs, settings.max_num_batched_tokens)
        with error_context(f"case {quote(case.name)}"), self.runner.inference_context():
            parts = self.sizing, self.sampling, self.cache, self.routing, self.architecture.decoder_reach
            scene = Scene(case, self.runner, *parts)
            self.mesh.all_gather_object()
            subject = ServedStep(scene) if options.served else ExactStep(scene, options)
            own = self._facts(scene, subject) | self._checks(scene, subject)
            floor = self._floor(scene, split=own["num_local_tokens"] < own["num_tokens"])
            own |= self._timed(scene, subject)
            latency = own["latency_us"]
            try:
                if profile := self.profiler(case.name, scene.restore, subject.run):
                    own["profile"] = profile
            except BenchError as error:  # the times still hold
                own["profile_error"] = str(error)
        if self.on_gpu and (spread := latency["sample_spread_pct"]) > _NOISY_PERCENT:
            logger.warning("The samples of case %s differ by %.1f%%: is the machine busy?", quote(case.name), spread)
        if not own["finite"]:
            logger.warning("Case %s gave NaN or infinity, so its time may not be typical", quote(case.name))
        return {
            "case": case.name,
            "requests": [asdict(request) for request in case.requests],
            "median_us": latency["median"],
            "sampling_params": self.sampling_params,
            "ranks": self.mesh.all_gather_object(own),
            "served": options.served,
            "num_tokens": case.num_tokens,
            "floor_us": floor["us"],
            "over_floor": latency["median"] / floor["us"],
            "floor": floor,
        }

    @property
    def _drafts(self) -> bool:
        return self.runner.step.drafter is not None and not self.options.exclude_drafter

    def _facts(self, scene: Scene, subject: Subject) -> dict[str, Any]:
        scopes = ("target_only", "target_and_drafter"), ("target_and_sampler", "target_sampler_and_drafter")
        tokens = sum(span.end - span.start for span in _spans(scene))
        settings = self.runner.resolved_config
        outline, whole = (
            build_exact_descriptor(scene.chunks, settings),
            not self.options.served or subject.mode == "eager",
        )
        owners = (
            outline.host_metadata.cp_ranks if outline.host_metadata and whole else None
        )  # a server's graphs split nothing
        return {
            "num_tokens": tokens,
            "num_local_tokens": tokens if owners is None else int((owners == settings.parallel_rank.cp.rank).sum()),
            "num_tokens_after_padding": subject.padded_tokens,
            "graph_mode": subject.mode,
            "indexer_prefill": ("gathered" if outline.use_gathered_indexer and whole else "paged")
            if settings.indexer_plan
            else None,
            "kv_blocks": scene.pages,
            "routing": self.routing.mode,
            "batch_order": [f"bench-{index}" for index in scene.order],
            "timing_scope": scopes[not self.options.exclude_sampler][self._drafts],
            "state_reset_bytes": scene.restored_bytes,
        }

    def _checks(self, scene: Scene, subject: Subject) -> dict[str, Any]:
        """Reported, but they never fail a run."""
        eager, again, first, second = (subject.observe(eagerly) for eagerly in (True, True, False, False))
        vocab_size = self.architecture.vocab_size
        checks: dict[str, Any] = {
            "eager_repeat": _difference(again.values, eager.values),
            "graph_vs_eager": _difference(first.values, eager.values),
            "graph_deterministic": torch.equal(first.values, second.values),
            "finite": bool(first.values.isfinite().all()),
        }
        if first.tokens is not None and second.tokens is not None:
            valid = bool(first.tokens.max() < vocab_size and (first.tokens >= 0).sum() >= len(scene.chunks))
            checks["sampler"] = {"valid_token_ids": valid, "graph_deterministic": first.tokens.equal(second.tokens)}
        if first.drafts is not None and eager.drafts is not None and (speculation := self.config.speculation):
            checks["drafter"] = {
                "method": speculation.method,
                "acceptance": "all" if self.options.exclude_sampler else "sampled",
                "num_draft_tokens": speculation.num_speculative_tokens,
                "output_shape": list(first.drafts.shape),
                "graph_matches_eager": first.drafts.equal(eager.drafts),
                "valid_token_ids": bool(first.drafts.max() < vocab_size),
            }
        return checks

    def _floor(self, scene: Scene, split: bool) -> dict[str, Any]:
        """Eager steps count the experts that this routing touches."""
        layers = mixtures(self.runner)
        chosen: list[list[Tensor]] = [[] for _ in layers]
        try:
            for moe, own in zip(layers, chosen, strict=True):
                moe.spy = own.append
            for _ in range(_COUNTED_DRAWS if self.on_gpu else 1) if layers else ():
                scene.rewind(scene.draw())
                self.runner.run(scene.chunks, "eager")
        finally:
            for moe in layers:
                moe.spy = None
        experts = {index: fmean(len(ids[ids >= 0].unique()) for ids in own) for index, own in enumerate(chosen)}
        draws = 0 if self.options.exclude_sampler else int(scene.fed.clip(1).sum())
        context = self.mesh.cp_group.size if split else 1
        report = self.floor.work(_spans(scene), draws, self._drafts, experts, context).report(self.ceilings)
        return report | {"experts_per_layer": fmean(experts.values()) if experts else None}

    def _timed(self, scene: Scene, subject: Subject) -> dict[str, Any]:
        """Every replay has new routing."""
        iters, at_once = self.options.iters, max(_DRAWS_AT_ONCE // scene.tokens, 1)

        def sample(count: int) -> list[float]:
            runs = (min(at_once, count - done) for done in range(0, count, at_once))
            return [micros for run in runs for micros in subject.times([scene.draw() for _ in range(run)])]

        self._warm_until = time.perf_counter() + _GPU_WARM_UP_S if self._warm_until is None else self._warm_until
        sample(iters if self.on_gpu else 1)
        while any(self.mesh.all_gather_object(time.perf_counter() < self._warm_until)):
            sample(iters)
        self.mesh.all_gather_object()
        before = self.runner.expert_traffic and self.runner.expert_traffic()
        times = np.max(self.mesh.all_gather_object([sample(iters) for _ in range(self.options.samples)]), 0)
        medians = np.median(times, 1)
        figures = {"median": np.median(times), "mean": times.mean(), "std": times.std(), "min": times.min()}
        latency = {
            "timer": subject.timer + "_rank_max" * (self.mesh.rendezvous.world_size > 1),
            **{name: float(figure) for name, figure in figures.items()},
            "p90": float(np.percentile(times, 90)),
            "count": times.size,
            "samples_us": times.round(2).flatten().tolist(),
            "sample_spread_pct": float(100 * np.ptp(medians) / np.median(times)),
        }
        return {"latency_us": latency} | ({"expert_cache": self.traffic_since(before)} if before else {})

    def traffic_since(self, before: ExpertCacheStats) -> dict[str, float]:
        assert self.runner.expert_traffic
        now = self.runner.expert_traffic()
        hits, misses = now.hits - before.hits, now.misses - before.misses
        counts = {"hits": hits, "misses": misses, "fetched_bytes": now.fetched_bytes - before.fetched_bytes}
        return {"hit_rate": hits / max(hits + misses, 1), **counts, "cached": now.cached, "total": now.total}


def _spans(scene: Scene) -> list[Span]:
    sizes = (int(fed) or chunk.num_tokens for chunk, fed in zip(scene.chunks, scene.fed, strict=True))
    return [Span(c.end - size, c.end, c.needed_from) for c, size in zip(scene.chunks, sizes, strict=True)]


def _difference(actual: Tensor, reference: Tensor) -> dict[str, float | None]:
    """JSON has no NaN."""
    error = actual.float() - reference.float()
    figures = {"max_abs": error.abs().max(), "relative_rms": error.norm() / reference.float().norm().clamp_min(1e-30)}
    return {name: float(figure) if figure.isfinite() else None for name, figure in figures.items()}
