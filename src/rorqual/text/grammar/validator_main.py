"""The child process of `GrammarValidator`, which converts grammars to Lark and compiles them under resource limits.

Every message is one line of JSON. The first line on standard input is `[vocab_size, added_tokens, eos_token_ids,
max_cpu_s]`. Each later line is `[kind, text]`, and is answered on standard output by `[lark, error_message]`, of which
one is empty. For the kind "tool_schemas", both `text` and the answer's first item are a JSON list of schemas.
"""

import json
import re
import resource
import signal
import sys
import threading
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from rorqual.errors import RequestError, summarize_error
from rorqual.text.grammar.matcher import build_llguidance_tokenizer, check_matcher, create_matcher, is_token_allowed
from rorqual.text.tools.loose_schema import SchemaLoosener

_MAX_MEMORY_BYTES = 1 << 30
# Every thread of the engine has a larger stack, so a grammar that compiles here cannot overflow one there.
_STACK_BYTES = 1 << 20


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # An inherited limit may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))

    # Only a new thread can be given a stack of a chosen size.
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()


def _serve() -> None:
    """Answers requests until standard input is closed."""
    vocab_size, added_tokens, eos_token_ids, max_cpu_s = json.loads(input())
    tokenizer = _build_byte_tokenizer(vocab_size, dict(added_tokens), eos_token_ids)

    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)  # When the timer expires, its SIGPROF ends the process.
        try:
            kind, text = json.loads(line)
            response = (_answer(tokenizer, kind, text), "")
        except Exception as error:  # The GBNF converter raises nothing more specific.
            response = ("", summarize_error(error))
        print(json.dumps(response), flush=True)


def _answer(tokenizer: LLTokenizer, kind: str, text: str) -> str:
    if kind == "tool_schemas":
        return json.dumps(_loosen_schemas(tokenizer, json.loads(text)))
    lark = _convert_to_lark(kind, text)
    _check_grammar(tokenizer, lark)
    return lark


def _loosen_schemas(tokenizer: LLTokenizer, schemas: list[dict[str, Any]]) -> list[dict[str, Any]]:
    @cache  # Tools from one source repeat the same subschemas.
    def is_valid(schema_text: str) -> bool:
        try:
            _check_grammar(tokenizer, _convert_to_lark("json", schema_text))
        except RequestError:
            return False
        return True

    def can_enforce(schema: dict[str, Any]) -> bool:
        # llguidance's lenient mode would also pass a `minProperties` that it compiles into a grammar for no object.
        return is_valid(json.dumps(schema))

    return [SchemaLoosener(schema, can_enforce).loosen() for schema in schemas]


def _build_byte_tokenizer(vocab_size: int, added_tokens: dict[int, str], eos_token_ids: list[int]) -> LLTokenizer:
    """Builds a tokenizer with the model's added tokens, and with the 256 single bytes as its only other tokens.

    The model's ordinary tokens would take a second to load.
    """
    special_tokens = dict.fromkeys(eos_token_ids, b"")
    special_tokens |= {token_id: text.encode() for token_id, text in added_tokens.items()}

    tokens = dict(special_tokens)
    free_ids = (token_id for token_id in count() if token_id not in special_tokens)
    for byte in range(256):
        tokens[next(free_ids)] = bytes([byte])

    token_bytes = [tokens.get(token_id, b"") for token_id in range(max(vocab_size, len(tokens)))]
    return build_llguidance_tokenizer(token_bytes, special_tokens, eos_token_ids)


def _convert_to_lark(kind: str, text: str) -> str:
    if kind == "regex":
        num_trailing_backslashes = len(text) - len(text.rstrip("\\"))
        if num_trailing_backslashes % 2:
            # llguidance would silently drop the backslash.
            raise RequestError("it ends in a lone backslash")
        return f"start: /{regex_to_lark(text, 'd')}/"

    if kind == "choice":
        # The choices form one terminal, because a rule may have only a limited number of alternatives.
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(text)))

    if kind == "grammar":
        is_gbnf = re.search(r"^[ \t]*root\s*::=", text, re.M)
        return gbnf_to_lark(text) if is_gbnf else text

    return f"start: %json {text}"


def _check_grammar(tokenizer: LLTokenizer, lark: str) -> None:
    """Raises `RequestError` unless the grammar compiles, yields a first bitmask, and can roll a token back."""
    matcher = create_matcher(tokenizer, lark)
    bitmask = matcher.compute_bitmask()
    for token_id in range(tokenizer.vocab_size):
        if is_token_allowed(bitmask, token_id) and token_id not in tokenizer.eos_tokens:
            # Speculative decoding rolls back rejected drafts, which some grammars do not support.
            matcher.consume_token(token_id)
            matcher.rollback(1)
            break
    check_matcher(matcher)


if __name__ == "__main__":
    main()
