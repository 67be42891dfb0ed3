"""Compares output tokens per second on a CPU with `transformers.generate`, on the same weights and requests.

Both engines decode greedily in float32, so their outputs should be equal.
"""

import argparse
import random
import statistics
from functools import partial
from typing import NamedTuple

import torch
import transformers

from benchmarks.results import Results
from benchmarks.timing import time_call
from rorqual import LLM, SamplingParams
from rorqual.config import DEFAULT_MODEL

FIRST_ORDINARY_TOKEN = 100  # Lower ids may be special tokens.
PAD_TOKEN = 0
TRANSFORMERS_BATCH_SIZES = (16, 64)


class Request(NamedTuple):
    prompt: list[int]
    output_len: int


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)


def run(args: argparse.Namespace, results: Results) -> None:
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} threads")

    sample = partial(sample_requests, peer.config.vocab_size)
    workloads = {
        "one stream": sample(num_requests=1, prompt_lens=(64, 64), output_lens=(128, 128)),
        "64 requests": sample(num_requests=64, prompt_lens=(16, 256), output_lens=(16, 128)),
    }
    with LLM(args.model, device="cpu", dtype="float32", enable_prefix_caching=False) as llm:
        warm_up = sample(num_requests=1, prompt_lens=(8, 8), output_lens=(8, 8))
        generate_with_rorqual(llm, warm_up)
        generate_with_transformers(peer, warm_up, batch_size=1)
        for name, requests in workloads.items():
            compare(name, requests, llm=llm, peer=peer, repeats=args.repeats, results=results)


def sample_requests(
    vocab_size: int, num_requests: int, prompt_lens: tuple[int, int], output_lens: tuple[int, int]
) -> list[Request]:
    """Returns requests of random tokens, whose lengths are uniform within the given bounds."""
    rng = random.Random(0)
    requests = []
    for _ in range(num_requests):
        prompt = rng.choices(range(FIRST_ORDINARY_TOKEN, vocab_size), k=rng.randint(*prompt_lens))
        requests.append(Request(prompt, output_len=rng.randint(*output_lens)))
    return requests


def generate_with_rorqual(llm: LLM, requests: list[Request]) -> list[list[int]]:
    prompts = [{"prompt_token_ids": request.prompt} for request in requests]
    params = [SamplingParams(temperature=0, max_tokens=request.output_len, ignore_eos=True) for request in requests]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def generate_with_transformers(
    model: transformers.PreTrainedModel, requests: list[Request], batch_size: int
) -> list[list[int]]:
    """Runs left-padded static batches in arrival order, each until its longest output is complete."""
    outputs = []
    for start in range(0, len(requests), batch_size):
        batch = requests[start : start + batch_size]
        prompt_len = max(len(request.prompt) for request in batch)
        padded_prompts = [[PAD_TOKEN] * (prompt_len - len(request.prompt)) + request.prompt for request in batch]
        input_ids = torch.tensor(padded_prompts)
        generated = model.generate(
            input_ids,
            attention_mask=input_ids != PAD_TOKEN,
            max_new_tokens=max(request.output_len for request in batch),
            do_sample=False,
            pad_token_id=PAD_TOKEN,
        )
        for token_ids, request in zip(generated.tolist(), batch, strict=True):
            outputs.append(token_ids[prompt_len : prompt_len + request.output_len])
    return outputs


def compare(
    workload: str, requests: list[Request], llm: LLM, peer: transformers.PreTrainedModel, repeats: int, results: Results
) -> None:
    engines = {"rorqual": partial(generate_with_rorqual, llm, requests)}
    for batch_size in sorted({min(len(requests), size) for size in TRANSFORMERS_BATCH_SIZES}):
        engines[f"transformers, batch {batch_size}"] = partial(generate_with_transformers, peer, requests, batch_size)

    # The engines alternate, so that other load on the machine slows all of them alike.
    times_s = {engine: [] for engine in engines}
    outputs = {}
    for _ in range(repeats):
        for engine, generate in engines.items():
            outputs[engine], elapsed_s = time_call(generate)
            times_s[engine].append(elapsed_s)

    num_output_tokens = sum(request.output_len for request in requests)
    rorqual_s = statistics.median(times_s["rorqual"])
    for engine, engine_times_s in times_s.items():
        median_s = statistics.median(engine_times_s)
        num_equal = sum(theirs == ours for theirs, ours in zip(outputs[engine], outputs["rorqual"], strict=True))
        results.add(
            case=f"{workload}: {engine}",
            tokens_per_s=num_output_tokens / median_s,
            min_s=min(engine_times_s),
            max_s=max(engine_times_s),
            over_rorqual=median_s / rorqual_s,
            equal_outputs=f"{num_equal}/{len(requests)}",
        )
