"""Measures the throughput and latency of an engine that the benchmark starts itself, without HTTP."""

import asyncio
import gzip
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rorqual.bench.forward.profiles import export_chrome_trace
from rorqual.bench.results import build_provenance
from rorqual.bench.saving import ResultFile
from rorqual.bench.vocabulary import Prompt, Vocabulary
from rorqual.bench.workloads import Conversation, Workload
from rorqual.checkpoint.source import resolve_model
from rorqual.config import EngineConfig
from rorqual.device.target import query_target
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

_LATENCY_PERCENTILES = (10, 25, 50, 75, 90, 99)

_Requests = Sequence[tuple[Prompt, SamplingParams]]


class _TokenCounts(NamedTuple):
    num_prompt_tokens: int
    num_output_tokens: int


class _Generate(Protocol):
    """Runs requests to completion on a started engine."""

    def __call__(self, requests: _Requests, show_progress: bool) -> _TokenCounts: ...


class OfflineBenchmark:
    """A workload and the engine to run it on, with `n` outputs for each prompt.

    The prompts are built on creation and the engine starts later, so a bad dataset is found before the weights load.
    """

    def __init__(self, config: EngineConfig, workload: Workload, n: int, detokenize: bool, show_progress: bool) -> None:
        self._config = config
        self._show_progress = show_progress
        self._model_folder = resolve_model(config, check_model)
        loader = ModelLoader(config, self._model_folder)
        self._architecture = loader.architecture

        has_tokenizer = not config.skip_tokenizer_init and (self._model_folder / "tokenizer.json").is_file()
        if workload.path is None:
            vocabulary = Vocabulary(size=self._architecture.vocab_size)
        elif has_tokenizer:
            vocabulary = Vocabulary(self._model_folder)
        else:
            raise BenchError(f"the {workload.name} dataset needs a tokenizer, and none is loaded: use a random one")

        measured, warmups = workload.sample(vocabulary)
        self._requests = _build_requests(measured, n, detokenize)
        self._warmup_requests = _build_requests(warmups, n, detokenize)
        self._max_request_len = max(turn.prompt_len + turn.output_len for [turn] in measured + warmups)
        if config.max_model_len:
            self._check_requests_fit(config.max_model_len)

        self._options = {
            **asdict(config),
            **workload.as_options(),
            "n": n,
            "detokenize": detokenize and has_tokenizer,
            # The resolved value is recorded, because the default depends on the model.
            "enable_expert_parallel": loader.parallel_rank.enable_expert_parallel,
        }

    def measure_throughput(self, use_async_engine: bool) -> dict[str, Any]:
        """Times one pass over all the requests, and returns the content of the result file."""
        engine = self._start_async_engine() if use_async_engine else self._start_llm()
        with engine as generate:
            if self._warmup_requests:
                generate(self._warmup_requests, self._show_progress)
            start = time.perf_counter()
            counts = generate(self._requests, self._show_progress)
            elapsed_s = time.perf_counter() - start

        num_tokens = counts.num_prompt_tokens + counts.num_output_tokens
        return {
            "elapsed_time": elapsed_s,
            "num_requests": len(self._requests),
            "total_num_tokens": num_tokens,
            "total_input_tokens": counts.num_prompt_tokens,
            "total_output_tokens": counts.num_output_tokens,
            "requests_per_second": len(self._requests) / elapsed_s,
            "tokens_per_second": num_tokens / elapsed_s,
            **self._describe_run("throughput", async_engine=use_async_engine),
        }

    def measure_latency(
        self,
        num_warmup_iters: int,
        num_iters: int,
        trace_path: Path | None,
        on_result: Callable[[dict[str, Any]], None],
    ) -> None:
        """Times repeated passes over all the requests, and then traces one more if there is a `trace_path`.

        `on_result` gets the content of the result file before the trace is taken, so a failure there cannot lose it.
        """
        with self._start_llm() as generate:
            latencies_s = self._time_iterations(generate, num_warmup_iters + num_iters)[num_warmup_iters:]
            percentiles = {str(percent): float(np.percentile(latencies_s, percent)) for percent in _LATENCY_PERCENTILES}
            result = {
                "avg_latency": float(np.mean(latencies_s)),
                "latencies": latencies_s,
                "percentiles": percentiles,
                **self._describe_run("latency", num_iters_warmup=num_warmup_iters, num_iters=num_iters),
            }
            on_result(result)

            if trace_path:
                with torch.profiler.profile() as profiler:
                    generate(self._requests, show_progress=False)
                trace = export_chrome_trace(profiler)
                ResultFile(trace_path).write(gzip.compress(trace, compresslevel=1))
                logger.info("Saved %s", trace_path)

    def _time_iterations(self, generate: _Generate, num_iters: int) -> list[float]:
        latencies_s = []
        with progress_bar("Iterations", num_iters, self._show_progress) as advance:
            for _ in range(num_iters):
                start = time.perf_counter()
                generate(self._requests, show_progress=False)
                latencies_s.append(time.perf_counter() - start)
                advance(1)
        return latencies_s

    @contextmanager
    def _start_llm(self) -> Iterator[_Generate]:
        """Starts an engine in this process."""

        def generate(requests: _Requests, show_progress: bool) -> _TokenCounts:
            prompts = [prompt for prompt, _ in requests]
            sampling_params = [params for _, params in requests]
            outputs = llm.generate(prompts, sampling_params, use_tqdm=show_progress)
            completions = [completion for output in outputs for completion in output.outputs]
            return _TokenCounts(
                num_prompt_tokens=sum(len(output.prompt_token_ids) for output in outputs),
                num_output_tokens=sum(len(completion.token_ids) for completion in completions),
            )

        with LLM(**asdict(self._config)) as llm:
            self._check_requests_fit(llm.max_model_len)
            yield generate

    @contextmanager
    def _start_async_engine(self) -> Iterator[_Generate]:
        """Starts an engine as the server does, with the engine core in a second process."""

        async def generate_async(requests: _Requests, show_progress: bool) -> _TokenCounts:
            engine_requests = [
                input_processor.create_request(encoder.encode(prompt), params) for prompt, params in requests
            ]
            num_choices = sum(len(request.choices) for request in engine_requests)
            num_output_tokens = 0
            with progress_bar("Generating", num_choices, show_progress) as advance:
                async for _, output in engine.generate(engine_requests):
                    num_output_tokens += len(output.token_ids)
                    if output.finish_reason:
                        advance(1)
            num_prompt_tokens = sum(len(request.prompt.token_ids) for request in engine_requests)
            return _TokenCounts(num_prompt_tokens, num_output_tokens)

        def generate(requests: _Requests, show_progress: bool) -> _TokenCounts:
            return loop_runner.run(generate_async(requests, show_progress))

        with EngineCoreProcess(self._config, self._model_folder) as core_process, asyncio.Runner() as loop_runner:
            encoder = PromptEncoder(self._config, self._model_folder)
            ready = core_process.wait_until_ready()
            self._check_requests_fit(ready.limits.max_model_len)

            input_processor = InputProcessor(ready.limits, encoder.tokenizer, self._config.seed)
            engine = AsyncEngineClient(core_process, ready.stats)
            loop_runner.run(engine.connect())
            output_handler = loop_runner.get_loop().create_task(engine.run_output_handler())
            yield generate
            output_handler.cancel()

    def _check_requests_fit(self, max_model_len: int) -> None:
        """Refuses requests whose outputs the engine would cut short, since that would measure a different workload."""
        if self._max_request_len > max_model_len:
            raise BenchError(
                f"a prompt and its output take {self._max_request_len} tokens, but max_model_len is {max_model_len}"
            )

    def _describe_run(self, benchmark: str, **benchmark_options: Any) -> dict[str, Any]:
        """Returns the keys of a result file that name the model, the machine and the options."""
        model = self._config.model
        device = find_device(self._config.device, self._architecture)
        gpu_name = query_target(device).name if device.type == "cuda" else None
        return {"model_id": model} | build_provenance(benchmark, model, gpu_name, self._options | benchmark_options)


def _build_requests(conversations: list[Conversation], n: int, detokenize: bool) -> _Requests:
    """Pairs the prompt of each single-turn conversation with parameters that generate exactly its output length."""
    return [
        (turn.prompt, SamplingParams(max_tokens=turn.output_len, n=n, ignore_eos=True, detokenize=detokenize))
        for [turn] in conversations
    ]
