"""Measures the CPU time to compile a grammar, and to compute its token bitmask at each step of a reply."""

import argparse
import json
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.results import Results
from benchmarks.timing import time_call
from rorqual import SamplingParams
from rorqual.frontend.constraints import ConstraintsBuilder
from rorqual.text.grammar.matcher import build_llguidance_tokenizer, check_matcher, create_matcher
from rorqual.text.tokenizer import Tokenizer

TEXT = "The rorquals are the largest group of baleen whales, with nine living species. " * 3

# Each case has its `structured_outputs`, and a reply that satisfies them.
CASES = {
    "any JSON object": ({"json_object": True}, json.dumps({"a": TEXT, "b": [1, 2, {"c": None}]})),
    "string with maxLength": ({"json": {"type": "string", "maxLength": 250}}, json.dumps(TEXT)),
    "email address": ({"json": {"type": "string", "format": "email"}}, '"someone.important@example.com"'),
    r"regex [\w ,.]{1,300}": ({"regex": r"[\w ,.]{1,300}"}, TEXT),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder that holds a tokenizer.json")


def run(args: argparse.Namespace, results: Results) -> None:
    tokenizer = Tokenizer(args.folder)
    first_candidate = max(tokenizer.added_tokens) + 1
    vocab_size = next(token_id for token_id in count(first_candidate) if not tokenizer.has_token(token_id))
    eos_token_ids = [tokenizer.eos_token_id or 1]

    token_bytes = [tokenizer.token_bytes(token_id) for token_id in range(vocab_size)]
    index_vocabulary = partial(build_llguidance_tokenizer, token_bytes, tokenizer.added_tokens, eos_token_ids)
    llguidance_tokenizer, index_s = time_call(index_vocabulary, time.thread_time)
    results.add(vocab_size=vocab_size, index_ms=index_s * 1e3)

    builder = ConstraintsBuilder(tokenizer, vocab_size, eos_token_ids)
    for name, (structured_outputs, reply) in CASES.items():
        grammar = builder.build_grammar(SamplingParams(structured_outputs=structured_outputs))
        matcher, compile_s = time_call(partial(create_matcher, llguidance_tokenizer, grammar), time.thread_time)
        mask_times_s = []
        for token_id in tokenizer.encode(reply, add_special_tokens=False):
            _, mask_s = time_call(matcher.compute_bitmask, time.thread_time)
            mask_times_s.append(mask_s)
            matcher.consume_token(token_id)
        check_matcher(matcher)
        results.add(
            grammar=name,
            compile_ms=compile_s * 1e3,
            median_mask_ms=median(mask_times_s) * 1e3,
            max_mask_ms=max(mask_times_s) * 1e3,
        )
