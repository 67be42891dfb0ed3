"""One load test from start to finish: checks, warm-up, the measured run, and its result file."""

import asyncio
import json
import logging
import math
import signal
import time
from argparse import Namespace
from collections.abc import Coroutine
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from rorqual import files
from rorqual.bench.results import build_provenance
from rorqual.bench.saving import ResultFile
from rorqual.bench.serve import report
from rorqual.bench.serve.speculation import compute_spec_decode_metrics
from rorqual.bench.serve.traffic import LoadGenerator, compute_ramp_up_rates, sample_arrival_times
from rorqual.bench.vocabulary import find_vocabulary
from rorqual.bench.workloads import Conversation, Workload
from rorqual.client.http import Address, Client, connect
from rorqual.client.stream import RequestResult
from rorqual.errors import BenchError
from rorqual.progress import progress_bar

logger = logging.getLogger(__name__)

_RAMP_KEYS = "ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps"


def run_load_test(
    flags: Namespace, workload: Workload, address: Address, headers: dict[str, str], sampling: dict[str, Any]
) -> None:
    """`flags` are those of `rorqual bench serve`. An interrupt is raised after what had finished is saved."""

    async def ask_for_model() -> tuple[str, str]:
        async with connect(address, headers, not flags.insecure) as client:
            listing = await client.wait_until_ready(flags.ready_check_timeout_sec)
            given = flags.model or flags.served_model_name
            return (flags.served_model_name or given, given) if given else client.first_model(*listing)

    async def measure() -> dict[str, Any]:
        async with connect(address, headers, not flags.insecure) as client:
            body = {"model": name} | sampling | flags.extra_body
            traffic = LoadGenerator(client, vocabulary, body, flags.max_concurrency, flags.turn_pause_sec)
            if warmups:
                with progress_bar("Warming up", len(warmups), not flags.disable_tqdm) as advance:
                    await traffic.run(warmups, [0.0] * len(warmups), [], advance)
            return await _measure(flags, client, traffic, conversations, workload.num_turns)

    name, model = asyncio.run(ask_for_model())
    backend = flags.backend or ("openai-chat" if address.chat else "openai")
    date = datetime.now().strftime("%Y%m%d-%H%M%S")
    if path := _result_path(flags, flags.label or backend, model, date):
        if flags.append_result:  # nothing is moved aside, so its folder need not be writable
            files.check_writable(path, BenchError)
        else:
            ResultFile(path).check_writable()
    vocabulary = find_vocabulary(model, flags.tokenizer, flags.skip_tokenizer_init, ids_allowed=not address.chat)
    conversations, warmups = workload.sample(vocabulary)
    logger.info("Sending %d requests for %s to %s", workload.num_prompts, name, address.url)
    figures = asyncio.run(measure())

    metadata = dict(flags.metadata)
    options = workload.as_options() | {"url": address.url} | sampling
    options |= {"turn_pause_sec": flags.turn_pause_sec, "goodput": dict(flags.goodput), "metadata": metadata}
    options |= {"header_names": sorted(headers), "extra_body_keys": sorted(flags.extra_body)}  # values may be secret
    result = {"date": date, "backend": backend, "endpoint_type": backend, "label": flags.label, "model_id": model}
    result |= {"tokenizer_id": (flags.tokenizer or model) if vocabulary.tokenizer else None}
    ramp_keys = _RAMP_KEYS if flags.ramp_up_strategy else ()
    for key in "num_prompts", "request_rate", "burstiness", "max_concurrency", *ramp_keys:
        result[key] = "inf" if getattr(flags, key) == math.inf else getattr(flags, key)
    result |= figures | build_provenance("serve", model, metadata.get("gpu"), options)
    result |= {key: value for key, value in metadata.items() if key not in result}
    try:
        if path:
            _save(path, result, flags.append_result)
    finally:  # neither a full disk nor a closed pipe loses both copies
        print(report.format_table(figures))
    if figures["interrupted"]:
        raise KeyboardInterrupt


async def _measure(
    flags: Namespace, client: Client, traffic: LoadGenerator, conversations: list[Conversation], turns: int
) -> dict[str, Any]:
    rates = np.full(len(conversations), flags.request_rate)
    if flags.ramp_up_strategy:
        rates = compute_ramp_up_rates(
            flags.ramp_up_strategy, flags.ramp_up_start_rps, flags.ramp_up_end_rps, len(conversations)
        )
    arrivals = sample_arrival_times(rates / turns, flags.burstiness, flags.seed)
    played: list[list[RequestResult]] = []
    before = await client.metrics()
    with progress_bar("Requests", flags.num_prompts, not flags.disable_tqdm) as advance:
        began, start = datetime.now(), time.perf_counter()
        interrupted = await _until_interrupt(traffic.run(conversations, arrivals, played, advance))
        duration = time.perf_counter() - start
    outcomes = [outcome for conversation in played for outcome in conversation]
    if interrupted:
        logger.warning("Interrupted: %d of %d requests had finished", len(outcomes), flags.num_prompts)
        if all(outcome.error for outcome in outcomes):
            raise KeyboardInterrupt
    if any(not outcome.error and not outcome.usage.completion_tokens for outcome in outcomes):
        source = "the tokenizer" if traffic.vocabulary.tokenizer else "the number of chunks"
        logger.warning("The server reported no usage, so output lengths come from %s", source)

    figures = report.compute_totals(outcomes, duration, dict(flags.goodput)) | {"interrupted": interrupted}
    figures |= report.compute_latency_statistics(outcomes, flags.percentile_metrics, flags.metric_percentiles)
    figures |= compute_spec_decode_metrics(before, await client.metrics() if before else "")
    if flags.ramp_up_strategy:
        steps = np.unique(rates[: len(played)].astype(int), return_index=True)
        moments = {int(rps): began + timedelta(seconds=arrivals[index]) for rps, index in zip(*steps, strict=True)}
        figures["rps_change_events"] = [{"rps": rps, "timestamp": at.isoformat()} for rps, at in moments.items()]
    return figures | (report.collect_request_details(outcomes) if flags.save_detailed else {})


async def _until_interrupt(work: Coroutine[Any, Any, None]) -> bool:
    """Whether Ctrl-C or SIGTERM cut the work short."""
    task, loop = asyncio.create_task(work), asyncio.get_running_loop()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in handlers:
        loop.add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        return True
    finally:
        for number, handler in handlers.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)
    return False


def _result_path(flags: Namespace, label: str, model: str, date: str) -> Path | None:
    if not (
        flags.save_result or flags.append_result or flags.save_detailed or flags.result_dir or flags.result_filename
    ):
        return None
    load = f"{flags.request_rate}qps"
    if flags.ramp_up_strategy:
        load = f"ramp-up-{flags.ramp_up_strategy}-{flags.ramp_up_start_rps:g}qps-{flags.ramp_up_end_rps:g}qps"
    load += f"-concurrency{flags.max_concurrency}" if flags.max_concurrency else ""
    name = f"{label}-{load}-{Path(model).name}-{date}.json".replace("/", "_")
    return Path(flags.result_dir or "").expanduser() / Path(flags.result_filename or name).expanduser()


def _save(path: Path, result: dict[str, Any], append: bool) -> None:
    """One line for each run, so that a file that has been appended to is JSON lines."""
    line = json.dumps(result, allow_nan=False).encode() + b"\n"
    if append:
        ResultFile(path).append(line)
    else:
        ResultFile(path).write(line)
    logger.info("Saved %s", path)
