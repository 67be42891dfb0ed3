"""SmolLM2 on a CPU with and without n-gram drafts: one greedy stream, on tasks that copy and on one that does not."""

import argparse
import statistics
import time

from rorqual import LLM, SamplingParams

CODE = '''def merge_intervals(intervals):
    """Merge overlapping intervals and return them in order."""
    merged = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def total_length(intervals):
    return sum(end - start for start, end in merge_intervals(intervals))
'''
TEXT = (
    "Rorquals are the largest group of baleen whales. They take their name from the pleats that run from the chin to "
    "the navel, which let the throat swell when the animal lunges into a shoal of krill. The blue whale, the fin whale "
    "and the humpback all belong to the group, and most of them migrate between cold feeding grounds and warm seas."
)
TASKS = {
    "edit code": f"```python\n{CODE}```\nRewrite this code with the variable `merged` renamed to `result`.",
    "copy text": f"Repeat the following text exactly.\n\n{TEXT}",
    "write freely": "Write a short story about a lighthouse keeper.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    options, params = {"device": "cpu", "enable_prefix_caching": False}, SamplingParams(temperature=0, max_tokens=128)
    plain = LLM(**options)
    drafting = LLM(**options, speculative_config={"method": "ngram", "num_speculative_tokens": args.drafts})
    for name, task in TASKS.items():
        seconds, replies, before = {plain: [], drafting: []}, set(), drafting.stats()
        for llm in [plain, drafting] * args.repeats:  # in turns, so that both meet the same noise
            start = time.perf_counter()
            [output] = llm.chat([{"role": "user", "content": task}], params, use_tqdm=False)
            seconds[llm].append(time.perf_counter() - start)
            replies.add(tuple(output.outputs[0].token_ids))
        [reply], after = replies, drafting.stats()  # one reply: the text is the same
        slow, fast = (len(reply) / statistics.median(times) for times in seconds.values())
        accepted = sum(after.speculation.accepted) - sum(before.speculation.accepted)
        length = 1 + accepted / max(after.speculation.verifications - before.speculation.verifications, 1)
        per_step = len(reply) * args.repeats / (after.load.steps - before.load.steps)
        rates = f"{slow:.1f} -> {fast:.1f} tokens/s, {fast / slow:.2f}x"
        print(f"{name}: {len(reply)} tokens, {rates}; acceptance length {length:.2f}, {per_step:.2f} tokens a step")


if __name__ == "__main__":
    main()
