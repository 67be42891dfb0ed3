"""Throughput and latency of an engine that the benchmark starts itself, with no HTTP in the way."""

import asyncio
import gzip
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rorqual.bench.forward.profiles import chrome_trace
from rorqual.bench.results import build_provenance
from rorqual.bench.saving import ResultFile
from rorqual.bench.vocabulary import Vocabulary
from rorqual.bench.workloads import Conversation, Workload
from rorqual.checkpoint.source import resolve_model
from rorqual.config import EngineConfig
from rorqual.engine.core_process import EngineCoreProcess
from rorqual.engine.preflight import check_model
from rorqual.errors import BenchError
from rorqual.frontend.async_client import AsyncEngineClient
from rorqual.frontend.input_processor import InputProcessor
from rorqual.frontend.llm import LLM
from rorqual.frontend.prompts import PromptEncoder
from rorqual.frontend.sampling_params import SamplingParams
from rorqual.models.loader import ModelLoader
from rorqual.progress import progress_bar
from rorqual.runner.resolved_config import find_device

logger = logging.getLogger(__name__)

Batch = Sequence[tuple[str | list[int], SamplingParams]]
Generate = Callable[[Batch, bool], tuple[int, int]]  # a batch and whether to show a bar -> prompt and output tokens


class OfflineBenchmark:
    """Makes its prompts first, so that a bad dataset is found before the weights load."""

    def __init__(self, config: EngineConfig, workload: Workload, n: int, detokenize: bool, bar: bool) -> None:
        self._config, self._bar = config, bar
        self._folder = folder = resolve_model(config, check_model)
        loader = ModelLoader(config, folder)
        self._architecture = loader.architecture
        tokenized = not config.skip_tokenizer_init and (folder / "tokenizer.json").is_file()
        if workload.path and not tokenized:
            raise BenchError(f"the {workload.name} dataset needs a tokenizer, and none is loaded: use a random one")
        vocabulary = Vocabulary(folder) if workload.path else Vocabulary(size=self._architecture.vocab_size)
        measured, warmups = workload.sample(vocabulary)

        def batch(conversations: list[Conversation]) -> Batch:
            options: dict[str, Any] = {"n": n, "ignore_eos": True, "detokenize": detokenize}
            return [(turn.prompt, SamplingParams(max_tokens=turn.output_len, **options)) for [turn] in conversations]

        self._batch, self._warmups = batch(measured), batch(warmups)
        self._longest = max(turn.prompt_len + turn.output_len for [turn] in measured + warmups)
        self._check_fit(config.max_model_len or self._longest)
        self._options = asdict(config) | workload.as_options() | {"n": n, "detokenize": detokenize and tokenized}
        self._options["enable_expert_parallel"] = (
            loader.parallel_rank.enable_expert_parallel
        )  # Its default depends on the model.

    def measure_throughput(self, in_worker: bool) -> dict[str, Any]:
        with self._worker() if in_worker else self._llm() as generate:
            if self._warmups:
                generate(self._warmups, self._bar)
            start = time.perf_counter()
            prompt_tokens, output_tokens = generate(self._batch, self._bar)
            elapsed = time.perf_counter() - start
        return {
            "elapsed_time": elapsed,
            "num_requests": len(self._batch),
            "total_num_tokens": prompt_tokens + output_tokens,
            "total_input_tokens": prompt_tokens,
            "total_output_tokens": output_tokens,
            "requests_per_second": len(self._batch) / elapsed,
            "tokens_per_second": (prompt_tokens + output_tokens) / elapsed,
        } | self._about("throughput", async_engine=in_worker)

    def measure_latency(
        self, warmups: int, iterations: int, trace: Path | None, report: Callable[[dict[str, Any]], None]
    ) -> None:
        """`report` gets the result before the trace is taken, so that a failure there does not lose it."""
        seconds = []
        with self._llm() as generate:
            with progress_bar("Iterations", warmups + iterations, self._bar) as advance:
                for _ in range(warmups + iterations):
                    start = time.perf_counter()
                    generate(self._batch, False)
                    seconds.append(time.perf_counter() - start)
                    advance(1)
            seconds = seconds[warmups:]
            figures = {
                "avg_latency": float(np.mean(seconds)),
                "latencies": seconds,
                "percentiles": {str(rank): float(np.percentile(seconds, rank)) for rank in (10, 25, 50, 75, 90, 99)},
            }
            report(figures | self._about("latency", num_iters_warmup=warmups, num_iters=iterations))
            if trace:
                with torch.profiler.profile() as profile:
                    generate(self._batch, False)
                ResultFile(trace).write(gzip.compress(chrome_trace(profile), 1))
                logger.info("Saved %s", trace)

    @contextmanager
    def _llm(self) -> Iterator[Generate]:
        def generate(batch: Batch, bar: bool) -> tuple[int, int]:
            outputs = llm.generate([prompt for prompt, _ in batch], [params for _, params in batch], use_tqdm=bar)
            replies = [reply for output in outputs for reply in output.outputs]
            return sum(len(output.prompt_token_ids) for output in outputs), sum(len(r.token_ids) for r in replies)

        with LLM(**asdict(self._config)) as llm:
            self._check_fit(llm.max_model_len)
            yield generate

    @contextmanager
    def _worker(self) -> Iterator[Generate]:
        """The server's arrangement: steps in a second process, and text in this one."""

        async def generate(batch: Batch, bar: bool) -> tuple[int, int]:
            requests = [factory.create_request(encoder.encode(prompt), params) for prompt, params in batch]
            output_tokens = 0
            with progress_bar("Generating", sum(len(request.choices) for request in requests), bar) as advance:
                async for _, new in engine.generate(requests):
                    output_tokens += len(new.token_ids)
                    if new.finish_reason:
                        advance(1)
            return sum(len(request.prompt.token_ids) for request in requests), output_tokens

        with EngineCoreProcess(self._config, self._folder) as worker, asyncio.Runner() as runner:
            encoder, ready = PromptEncoder(self._config, self._folder), worker.wait_until_ready()
            self._check_fit(ready.limits.max_model_len)
            factory = InputProcessor(ready.limits, encoder.tokenizer, self._config.seed)
            engine = AsyncEngineClient(worker, ready.stats)
            runner.run(engine.connect())
            listener = runner.get_loop().create_task(engine.run_output_handler())
            yield lambda batch, bar: runner.run(generate(batch, bar))
            listener.cancel()

    def _check_fit(self, max_model_len: int) -> None:
        """The engine would shorten the output, and the figures would be those of another load."""
        if self._longest > max_model_len:
            raise BenchError(
                f"a prompt and its output take {self._longest} tokens, but max_model_len is {max_model_len}"
            )

    def _about(self, benchmark: str, **options: Any) -> dict[str, Any]:
        device, model = find_device(self._config.device, self._architecture), self._config.model
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        return {"model_id": model} | build_provenance(benchmark, model, gpu, self._options | options)
