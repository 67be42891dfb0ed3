"""Serves DeepSeek V4's first layers with random weights, and streams many long requests and a very long one at once."""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx


async def stream(client: httpx.AsyncClient, prompt: list[int], outputs: int) -> list[float]:
    """When each token arrived."""
    body = {"prompt": prompt, "max_tokens": outputs, "ignore_eos": True, "stream": True, "return_token_ids": True}
    arrivals = []
    async with client.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                arrivals += [time.perf_counter()] * len(json.loads(line[6:])["choices"][0]["token_ids"])
    assert len(arrivals) == outputs
    return arrivals


async def measure(url: str, lengths: list[int], outputs: int, vocab_size: int) -> None:
    prompts = [random.Random(seed).choices(range(vocab_size), k=length) for seed, length in enumerate(lengths)]
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        start = time.perf_counter()
        streams = await asyncio.gather(*(stream(client, prompt, outputs) for prompt in prompts))
        load, metrics = (await client.get("/health")).json(), (await client.get("/metrics")).text
    firsts, end = [arrivals[0] - start for arrivals in streams], max(arrivals[-1] for arrivals in streams) - start
    print(f"{len(streams)} requests of {outputs} output tokens done in {end:.1f} s; {load['preemptions']} preemptions")
    print(f"prefill: {sum(lengths)} tokens in {max(firsts):.2f} s, {sum(lengths) / max(firsts):.0f} tokens/s")
    print(f"first token: median {statistics.median(firsts):.2f} s; longest prompt {firsts[-1]:.2f} s")
    gaps = [after - before for arrivals in streams for before, after in pairwise(arrivals)]
    print(f"longest gap between two tokens of a stream: {max(gaps) * 1e3:.0f} ms")
    if hits := re.search(r"^\S*expert_cache_hit_rate\S* (\S+)$", metrics, re.MULTILINE):
        print(f"the expert cache's hit rate, prompts included: {float(hits[1]):.1%}")
    since, until = start + max(firsts), min(arrivals[-1] for arrivals in streams)
    if until > since:
        rate = sum(since < arrival <= until for arrivals in streams for arrival in arrivals) / (until - since)
        print(f"decode, while all {len(streams)} run: {rate:.0f} tokens/s, {len(streams) / rate * 1e3:.2f} ms a step")


def echo(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `rorqual serve`.")
    parser.add_argument("folder", type=Path, help="holds the model's config.json")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--long", type=int, default=131072, help="0 for none")
    parser.add_argument("--outputs", type=int, default=256)
    args, flags = parser.parse_known_args()
    vocab_size = json.loads((args.folder / "config.json").read_text(encoding="utf-8-sig"))["vocab_size"]
    command = [sys.executable, "-m", "rorqual", "serve", str(args.folder), "--port", "0", "--load-format", "dummy"]
    command += ["--hf-overrides", json.dumps({"num_hidden_layers": args.layers}), *flags]
    start = time.perf_counter()
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server,
        ThreadPoolExecutor(1) as reader,
    ):
        try:
            for line in server.stdout or ():
                print(line, end="")
                if ready := re.search(r"Ready on (\S+)", line):
                    print(f"ready after {time.perf_counter() - start:.0f} s")
                    # Unread, the pipe would hide the server's errors, and stall it once full.
                    reader.submit(echo, server.stdout or ())
                    lengths = [args.context] * args.requests + [args.long] * (args.long > 0)
                    asyncio.run(measure(ready[1], lengths, args.outputs, vocab_size))
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
