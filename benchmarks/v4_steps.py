"""Prefill and decode times of DeepSeek V4's first layers on a GPU, with random weights.

Times are wall-clock through the whole step loop: scheduling, sampling and reading tokens back.
"""

import argparse
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch

from rorqual.config import EngineConfig
from rorqual.engine.core import EngineCore
from rorqual.models.layers import moe as layers
from rorqual.scheduler.messages import EngineSamplingParams, NewSequence

CONTEXT = 8192
DECODE_STEPS = 50

_ids = count()


def add(core: EngineCore, length: int, max_tokens: int) -> int:
    """Sampled rather than greedy, since greedy output of random weights loops, and equal tokens share experts."""
    number = next(_ids)
    prompt = random.Random(number).choices(range(core.limits.vocab_size), k=length)
    core.add_sequence(
        NewSequence(number, prompt, EngineSamplingParams(max_tokens=max_tokens, temperature=1.0, seed=number))
    )
    return number


def timed(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def drain(core: EngineCore) -> None:
    while core.has_work():
        core.step()


def print_profile(run: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(run)
    micros, calls = Counter[str](), Counter[str]()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            micros[event.name[:48]] += event.device_time
            calls[event.name[:48]] += 1
    print(f"    {micros.total():.0f} us in {calls.total()} kernels")
    for name, total in micros.most_common(20):
        print(f"    {total:9.0f} us {calls[name]:4}x {name}")


def experts_touched(core: EngineCore) -> float:
    """Per layer, in one decode step. It runs eagerly, so that the host can look."""
    counts, group = [], layers.group_by_expert

    def counting(experts: torch.Tensor, total: int) -> object:
        counts.append(len(experts.unique()))
        return group(experts, total)

    with patch.object(core.runner, "graphs", None), patch.object(layers, "group_by_expert", counting):
        core.step()
    return statistics.mean(counts)


def measure_prefill(core: EngineCore, length: int, repeats: int, profile: bool) -> None:
    times = []
    for _ in range(repeats):
        add(core, length, 1)
        times.append(timed(lambda: drain(core)))
    median = statistics.median(times)
    print(f"prefill of {length}: {median:.1f} ms, {length / median * 1e3:.0f} tokens/s")
    if profile:
        add(core, length, 1)
        print_profile(lambda: drain(core))


def measure_decode(core: EngineCore, batches: list[int], profile: bool, context: int = CONTEXT) -> None:
    """The largest batch is prefilled once; the others are what is left as sequences are aborted."""
    running = [add(core, context, 4096) for _ in range(max(batches))]
    started: set[int] = set()
    while len(started) < len(running):
        started.update(update.seq_id for update in core.step())
    for batch in sorted(batches, reverse=True):
        while len(running) > batch:
            core.abort(running.pop())
        experts, graph_steps = experts_touched(core), core.runner.num_steps_by_mode["full"]
        times = [timed(lambda: [core.step() for _ in range(DECODE_STEPS)]) / DECODE_STEPS for _ in range(3)]
        assert (
            core.runner.num_steps_by_mode["full"] == graph_steps + 3 * DECODE_STEPS
            and core.get_scheduler_stats().running == batch
        )
        median = statistics.median(times)
        print(f"decode of {batch}: {median:.2f} ms, {batch / median * 1e3:.0f} tokens/s, {experts:.0f} experts a layer")
        if profile:
            print_profile(core.step)
    for number in running:
        core.abort(number)
    drain(core)


def measure_hold(core: EngineCore, batch: int, tokens: int) -> None:
    """A full server, for long enough to show a drift."""
    running = [add(core, CONTEXT, tokens + 2 * batch) for _ in range(batch)]
    started: set[int] = set()
    while len(started) < batch:
        started.update(update.seq_id for update in core.step())
    steps, tenth = Counter(core.runner.num_steps_by_mode), tokens // 10
    times = [timed(lambda: [core.step() for _ in range(tenth)]) / tenth for _ in range(10)]
    print(f"{core.get_scheduler_stats().running} running; steps: {dict(core.runner.num_steps_by_mode - steps)}")
    print(f"ms a step, by {tenth} tokens: {' '.join(f'{time:.2f}' for time in times)}")
    for number in running:
        core.abort(number)
    drain(core)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the model's config.json")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--long", type=int, default=131072, help="length of one long prefill; 0 for none")
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take longest")
    parser.add_argument(
        "--hold", type=int, metavar="N", help="only decode 2,000 tokens with max_num_seqs=N, all in use"
    )
    args = parser.parse_args()
    options = {"load_format": "dummy", "device": "cuda", "hf_overrides": {"num_hidden_layers": args.layers}}
    start = time.perf_counter()
    core = EngineCore(EngineConfig(model=str(args.folder), max_num_seqs=args.hold, **options), args.folder)
    print(f"{torch.cuda.get_device_name()}, {args.layers} layers, started in {time.perf_counter() - start:.0f} s")
    if args.hold:
        return measure_hold(core, args.hold, 2000)
    measure_prefill(core, CONTEXT, 5, args.profile)
    if args.long:
        measure_prefill(core, args.long, 1, args.profile)
    measure_decode(core, args.batches, args.profile)


if __name__ == "__main__":
    main()
