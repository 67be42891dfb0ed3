"""Output tokens per second on a CPU, beside `transformers.generate`: the same weights and requests, greedy, float32."""

import argparse
import random
import statistics
import time

import torch
import transformers

from rorqual import LLM, SamplingParams
from rorqual.config import DEFAULT_MODEL

Request = tuple[list[int], int]  # the prompt, and how many tokens to generate


def requests(count: int, prompts: tuple[int, int], outputs: tuple[int, int], vocab_size: int) -> list[Request]:
    rng = random.Random(0)
    return [(rng.choices(range(100, vocab_size), k=rng.randint(*prompts)), rng.randint(*outputs)) for _ in range(count)]


def run_rorqual(llm: LLM, work: list[Request]) -> list[list[int]]:
    params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for _, length in work]
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in work], params, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def run_transformers(model: transformers.PreTrainedModel, work: list[Request], batch: int) -> list[list[int]]:
    """Left-padded static batches in arrival order, each run until its longest output is done."""
    outputs = []
    for start in range(0, len(work), batch):
        part = work[start : start + batch]
        width, most = max(len(prompt) for prompt, _ in part), max(length for _, length in part)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in part])
        rows = model.generate(ids, attention_mask=ids != 0, max_new_tokens=most, do_sample=False, pad_token_id=0)
        outputs += [row[width : width + length] for row, (_, length) in zip(rows.tolist(), part, strict=True)]
    return outputs


def compare(name: str, llm: LLM, peer: transformers.PreTrainedModel, work: list[Request], repeats: int) -> None:
    engines = {"rorqual": lambda: run_rorqual(llm, work)}
    for batch in sorted({min(len(work), size) for size in (16, 64)}):
        engines[f"transformers, batches of {batch}"] = lambda batch=batch: run_transformers(peer, work, batch)
    seconds: dict[str, list[float]] = {engine: [] for engine in engines}
    outputs = {}
    for _ in range(repeats):  # in turns, so that a noisy neighbour slows all alike
        for engine, run in engines.items():
            start = time.perf_counter()
            outputs[engine] = run()
            seconds[engine].append(time.perf_counter() - start)
    tokens = sum(length for _, length in work)
    ours = statistics.median(seconds["rorqual"])
    print(f"{name}: {sum(len(prompt) for prompt, _ in work)} prompt tokens, {tokens} output tokens")
    for engine, times in seconds.items():
        median = statistics.median(times)
        same = sum(a == b for a, b in zip(outputs[engine], outputs["rorqual"], strict=True))
        versus = "" if engine == "rorqual" else f"; rorqual is {median / ours:.2f}x; {same}/{len(work)} outputs equal"
        print(f"  {engine}: {tokens / median:.1f} tokens/s ({min(times):.1f} to {max(times):.1f} s){versus}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    peer = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} threads")
    with LLM(args.model, device="cpu", dtype="float32", enable_prefix_caching=False) as llm:
        vocab_size = peer.config.vocab_size
        warm_up = requests(1, (8, 8), (8, 8), vocab_size)
        run_rorqual(llm, warm_up), run_transformers(peer, warm_up, 1)
        compare("One stream", llm, peer, requests(1, (64, 64), (128, 128), vocab_size), args.repeats)
        compare("64 requests", llm, peer, requests(64, (16, 256), (16, 128), vocab_size), args.repeats)


if __name__ == "__main__":
    main()
