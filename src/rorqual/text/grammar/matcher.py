"""Grammars in llguidance's terms. Run as a program, it tries out those that `grammar_trials` sends it."""

import json
import re
import resource
import signal
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from rorqual.errors import RequestError, summarize_error

_LIMITS = LLParserLimits(verbose_errors=False)  # llguidance's own bounds on the work of a mask
_TRIAL_BYTES = 1 << 30
_TRIAL_STACK_BYTES = 1 << 20  # less than any thread of the engine has
# Otherwise llguidance would tokenise the text that a grammar forces, and fail where that spells an added token.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}'


@dataclass
class _Tokens:
    """What `TokenizerWrapper` reads."""

    tokens: Sequence[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return []


def build_llguidance_tokenizer(tokens: Sequence[bytes], added: Collection[int], eos: Sequence[int]) -> LLTokenizer:
    """A grammar's text matches neither an added token nor an empty one."""
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, sorted({*added, *eos}), eos[0])), eos_token=list(eos))


def create_matcher(tokens: LLTokenizer, lark: str) -> LLMatcher:
    """It keeps any error, for `check`."""
    return LLMatcher(tokens, lark + _ANY_SPELLING, log_level=0, limits=_LIMITS)


def check_matcher(matcher: LLMatcher) -> None:
    if not matcher.is_error():
        return
    message = re.split(r"\n +\d+ \| |\n<", matcher.get_error())[0]  # less the quoted source and state
    message = re.sub(r'invalid regex ".*" \(in regex\): (regex parse error:\n.*\nerror: )?', "", message, flags=re.S)
    raise RequestError(summarize_error(ValueError(message.replace("NoExtensionBias", "no token can come next"))))


def is_token_allowed(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def _as_lark(form: str, text: str) -> str:
    if form == "regex":
        if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it
            raise RequestError("it ends in a lone backslash")
        return f"start: /{regex_to_lark(text, 'd')}/"
    if form == "choice":  # one terminal, since a rule has a limit on its alternatives
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(text)))
    if form == "grammar":
        return gbnf_to_lark(text) if re.search(r"^[ \t]*root\s*::=", text, re.M) else text
    return f"start: %json {text}"


def _try(tokens: LLTokenizer, form: str, text: str) -> str:
    matcher = create_matcher(tokens, lark := _as_lark(form, text))
    mask = matcher.compute_bitmask()
    allowed = (
        token for token in range(tokens.vocab_size) if is_token_allowed(mask, token) and token not in tokens.eos_tokens
    )
    if (first := next(allowed, None)) is not None:  # drafts need a grammar that can take a token back
        matcher.consume_token(first)
        matcher.rollback(1)
    check_matcher(matcher)
    return lark


def _answer_trials() -> None:
    """A line of JSON for each. Single bytes stand in for the ordinary tokens, which take a second to load."""
    size, spellings, eos, seconds = json.loads(input())
    added = dict.fromkeys(eos, b"") | {id: spelling.encode() for id, spelling in spellings}
    ordinary = filterfalse(added.__contains__, range(sys.maxsize))
    known = added | {id: bytes([byte]) for byte, id in zip(range(256), ordinary, strict=False)}
    tokens = build_llguidance_tokenizer([known.get(id, b"") for id in range(max(size, len(known)))], added, eos)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        try:
            answer = _try(tokens, *json.loads(line)), ""
        except Exception as error:  # the reader of GBNF raises nothing narrower
            answer = "", summarize_error(error)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_TRIAL_BYTES, _TRIAL_BYTES))
    threading.stack_size(_TRIAL_STACK_BYTES)
    threading.Thread(target=_answer_trials).start()
