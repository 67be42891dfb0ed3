"""The peer of v4_steps.py: `transformers` on DeepSeek V4's first layers, in bfloat16 with random weights."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
import transformers


def build(folder: Path, layers: int, device: str) -> transformers.PreTrainedModel:
    raw = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    raw.pop("quantization_config", None)  # it quantises stored weights only
    raw |= {"num_hidden_layers": layers, "compress_ratios": raw["compress_ratios"][:layers]}
    config = transformers.DeepseekV4Config(**raw)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):  # all zeros at first, which would send every token to one expert
            table.random_(config.n_routed_experts)
    return model


def run(model: transformers.PreTrainedModel, context: int, chunk: int, steps: int) -> tuple[float, float]:
    """Milliseconds for the prefill, and for the median decode step after it."""
    cache, times = transformers.DynamicCache(config=model.config), []
    ids = torch.randint(model.config.vocab_size, (1, context + steps), device=model.device)
    for part in *ids[:, :context].split(chunk, 1), *ids[:, context:].split(1, 1):
        start = time.perf_counter()
        model(part, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax().item()
        times.append((time.perf_counter() - start) * 1e3)
    return sum(times[:-steps]), statistics.median(times[-steps:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the model's config.json")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    model = build(args.folder, args.layers, args.device)
    print(f"transformers {transformers.__version__}, {args.layers} layers")
    for chunk in (args.context // parts for parts in (1, 2, 4, 8)):  # its attention is dense, so chunks can be faster
        try:
            with torch.inference_mode():
                _, *results = (run(model, args.context, chunk, 10) for _ in range(4))
        except torch.OutOfMemoryError:
            print(f"chunks of {chunk}: out of memory")
            continue
        prefill, decode = map(statistics.median, zip(*results, strict=True))
        print(f"chunks of {chunk}: prefill of {args.context}: {prefill:.0f} ms; decode of 1: {decode:.1f} ms")


if __name__ == "__main__":
    main()
