"""Creates llguidance's tokenizers and matchers, for the engine and for the processes that validate grammars."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from rorqual.errors import RequestError, summarize_error

# llguidance's default limits bound the work of computing one bitmask.
_PARSER_LIMITS = LLParserLimits(verbose_errors=False)
# Without this option, llguidance would tokenize the text that a grammar forces, and fail if it spells an added token.
_NO_FORCING_OPTION = '\n%llguidance {"no_forcing": true}'


@dataclass
class _Vocabulary:
    """The interface that llguidance's `TokenizerWrapper` expects of a tokenizer."""

    tokens: Sequence[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """Stands in for encoding, which `_NO_FORCING_OPTION` makes unnecessary."""
        return []


def build_llguidance_tokenizer(
    token_bytes: Sequence[bytes], added_token_ids: Collection[int], eos_token_ids: Sequence[int]
) -> LLTokenizer:
    """Builds llguidance's tokenizer from each token's bytes. Text in a grammar never matches added or empty tokens."""
    special_token_ids = sorted({*added_token_ids, *eos_token_ids})
    vocabulary = _Vocabulary(token_bytes, special_token_ids, eos_token_ids[0])
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=list(eos_token_ids))


def create_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Compiles a Lark grammar. This never raises for a bad grammar: the matcher keeps the error for `check_matcher`."""
    return LLMatcher(tokenizer, lark + _NO_FORCING_OPTION, log_level=0, limits=_PARSER_LIMITS)


def check_matcher(matcher: LLMatcher) -> None:
    """Raises a `RequestError` with a one-line message if the matcher has failed."""
    if not matcher.is_error():
        return
    # This removes the source lines and parser state that llguidance appends, and its copy of an invalid regex.
    message = re.split(r"\n +\d+ \| |\n<", matcher.get_error())[0]
    message = re.sub(r'invalid regex ".*" \(in regex\): (regex parse error:\n.*\nerror: )?', "", message, flags=re.S)
    message = message.replace("NoExtensionBias", "no token can come next")
    raise RequestError(summarize_error(ValueError(message)))


def is_token_allowed(bitmask: bytes, token_id: int) -> bool:
    """Returns the token's bit in a bitmask from `LLMatcher.compute_bitmask`."""
    byte = bitmask[token_id // 8]
    return bool((byte >> (token_id % 8)) & 1)
