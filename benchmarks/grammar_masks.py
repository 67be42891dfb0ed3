"""What grammars cost on one core: `python benchmarks/grammar_masks.py FOLDER`, which holds a `tokenizer.json`."""

import json
import sys
import time
from pathlib import Path
from statistics import median

from rorqual import SamplingParams
from rorqual.frontend.constraints import ConstraintsBuilder
from rorqual.text.grammar.matcher import build_llguidance_tokenizer, check_matcher, create_matcher
from rorqual.text.tokenizer import Tokenizer

TEXT = "The rorquals are the largest group of baleen whales, with nine living species. " * 3
CASES = {
    "any JSON object": ({"json_object": True}, json.dumps({"a": TEXT, "b": [1, 2, {"c": None}]})),
    "string with maxLength": ({"json": {"type": "string", "maxLength": 250}}, json.dumps(TEXT)),
    "email address": ({"json": {"type": "string", "format": "email"}}, '"someone.important@example.com"'),
    r"regex [\w ,.]{1,300}": ({"regex": r"[\w ,.]{1,300}"}, TEXT),
}


def timed(work, *arguments):
    start = time.thread_time()
    return work(*arguments), 1e3 * (time.thread_time() - start)


tokenizer = Tokenizer(Path(sys.argv[1]))
size, eos = max(tokenizer.added_tokens) + 1, [tokenizer.eos_token_id or 1]
while tokenizer.has_token(size):
    size += 1
tokens, load_ms = timed(
    build_llguidance_tokenizer, [*map(tokenizer.token_bytes, range(size))], tokenizer.added_tokens, eos
)
print(f"{size} tokens, indexed in {load_ms:.0f} ms")
factory = ConstraintsBuilder(tokenizer, size, eos)
for name, (form, answer) in CASES.items():
    matcher, compile_ms = timed(
        create_matcher, tokens, factory.build([], SamplingParams(structured_outputs=form)).grammar
    )
    masks_ms = []
    for token in tokenizer.encode(answer, False):
        masks_ms.append(timed(matcher.compute_bitmask)[1])
        matcher.consume_token(token)
    check_matcher(matcher)
    print(
        f"{name}: compiles in {compile_ms:.1f} ms; a mask takes {median(masks_ms):.2f} ms, at most {max(masks_ms):.2f}"
    )
