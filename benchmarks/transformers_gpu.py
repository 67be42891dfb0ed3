"""Times `transformers` on DeepSeek V4's first layers, in bfloat16 with random weights, as a baseline for rorqual."""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor

from benchmarks.results import Results
from benchmarks.timing import time_call

NUM_DECODE_STEPS = 10
NUM_REPEATS = 3


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder that holds the model's config.json")
    parser.add_argument("--num-layers", type=int, default=4)
    parser.add_argument("--input-len", type=int, default=8192)
    parser.add_argument("--device", default="cuda")


def run(args: argparse.Namespace, results: Results) -> None:
    model = build_model(args.folder, args.num_layers, args.device)
    print(f"transformers {transformers.__version__}, {args.num_layers} layers, a prompt of {args.input_len} tokens")

    # Attention is dense in `transformers`, so a chunked prefill can be faster than a whole one.
    for num_chunks in (1, 2, 4, 8):
        chunk_len = args.input_len // num_chunks
        try:
            time_sequence(model, args.input_len, chunk_len)  # This is the warm-up.
            times = [time_sequence(model, args.input_len, chunk_len) for _ in range(NUM_REPEATS)]
        except torch.OutOfMemoryError:
            print(f"chunks of {chunk_len} tokens run out of memory")
            continue
        results.add(
            chunk_len=chunk_len,
            prefill_ms=statistics.median(prefill_s for prefill_s, _ in times) * 1e3,
            decode_ms=statistics.median(decode_s for _, decode_s in times) * 1e3,
        )


def build_model(folder: Path, num_layers: int, device: str) -> transformers.PreTrainedModel:
    raw_config = json.loads((folder / "config.json").read_bytes())
    raw_config.pop("quantization_config", None)  # It applies only to weights that are loaded from a checkpoint.
    raw_config["num_hidden_layers"] = num_layers
    raw_config["compress_ratios"] = raw_config["compress_ratios"][:num_layers]
    config = transformers.DeepseekV4Config(**raw_config)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    # The hash routing tables start as zeros, which would send every token to one expert.
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            table.random_(config.n_routed_experts)
    return model


@torch.inference_mode()
def time_sequence(model: transformers.PreTrainedModel, input_len: int, chunk_len: int) -> tuple[float, float]:
    """Returns the seconds that a prefill takes, and those of the median decode step after it."""
    cache = transformers.DynamicCache(config=model.config)

    def run_step(input_ids: Tensor) -> int:
        logits = model(input_ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits.argmax().item()  # Reading the token waits for the GPU.

    def time_steps(input_ids: Tensor, step_len: int) -> list[float]:
        return [time_call(partial(run_step, chunk))[1] for chunk in input_ids.split(step_len, dim=1)]

    token_ids = torch.randint(model.config.vocab_size, (1, input_len + NUM_DECODE_STEPS), device=model.device)
    prefill_times_s = time_steps(token_ids[:, :input_len], chunk_len)
    decode_times_s = time_steps(token_ids[:, input_len:], 1)
    return sum(prefill_times_s), statistics.median(decode_times_s)
