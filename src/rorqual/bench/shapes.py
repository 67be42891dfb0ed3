"""Describes the exact batch shapes that `rorqual bench forward` times, and parses them from strings and files.

A case is one batch, written as `NAME=[N*]Q[@K][c][:D],...`. Each comma-separated item is a group of N identical
requests, with Q query tokens and a KV length of K after the step. A `c` marks a later chunk of a chunked prefill, and D
is the number of draft tokens to verify. For example, `decode=32*1@8192` is 32 decodes at a context of 8,192 tokens.

The public names and signatures are vLLM's.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rorqual.bench.documents import DUPLICATE_KEY, parse_int_or_keep_text, read_document
from rorqual.bench.quoting import MAX_MESSAGE_LEN, format_path, quote
from rorqual.errors import BenchError
from rorqual.escaping import escape

MAX_LENGTH = 2**31 - 1  # Lengths are int32 on the device.
MAX_CASE_REQUESTS = 2**16
MAX_TOTAL_REQUESTS = 2**22  # The limit for all the cases of one file or sweep together.

_REQUEST_GROUP = re.compile(
    r"(?:(?P<count>\d+)\*)?(?P<query_len>\d+)(?:@(?P<kv_len>\d+))?(?P<chunked>c)?(?::(?P<num_draft_tokens>\d+))?",
    re.ASCII,
)
_REQUIRED_REQUEST_KEYS = ("query_len", "kv_len")
_REQUEST_KEYS = (*_REQUIRED_REQUEST_KEYS, "num_draft_tokens", "chunked", "count")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class BenchRequest:
    """One sequence's part of a benchmarked step."""

    query_len: int  # The tokens that the step computes, including any draft tokens.
    kv_len: int  # The sequence's length after the step.
    num_draft_tokens: int = 0
    chunked: bool = False  # Whether the prefix came from the request's own earlier chunks, and not the prefix cache.

    def __post_init__(self) -> None:
        query_len = self.query_len
        num_draft_tokens = self.num_draft_tokens
        check_int_range("query_len", query_len, min_value=1)
        check_int_range("kv_len", self.kv_len, min_value=1)
        check_int_range("num_draft_tokens", num_draft_tokens, min_value=0)
        if not isinstance(self.chunked, bool):
            raise BenchError(f"chunked must be true or false, not {quote(self.chunked)}")

        if self.prefix_len < 0:
            raise BenchError(f"kv_len {self.kv_len} is below query_len {query_len}, which it includes")
        if num_draft_tokens and query_len != num_draft_tokens + 1:
            raise BenchError(
                f"num_draft_tokens {num_draft_tokens} needs query_len {num_draft_tokens + 1}, not {query_len}"
            )
        if (num_draft_tokens or self.chunked) and not self.prefix_len:
            field = "num_draft_tokens" if num_draft_tokens else "chunked"
            raise BenchError(f"{field} needs a prefix: kv_len must exceed query_len {query_len}")
        if self.chunked and self.is_decode:
            kind = "verify" if num_draft_tokens else "decode"
            raise BenchError(f"chunked is for prefills, and this is a {kind}")

    @property
    def prefix_len(self) -> int:
        """The number of tokens that are already in the KV cache before the step."""
        return self.kv_len - self.query_len

    @property
    def is_decode(self) -> bool:
        """Whether the request is a decode, with or without draft tokens to verify."""
        return self.query_len == self.num_draft_tokens + 1 and self.prefix_len > 0

    @property
    def prefix_hit(self) -> bool:
        """Whether the request is a prefill that starts from a hit in the prefix cache."""
        return bool(self.prefix_len) and not (self.is_decode or self.chunked)


@dataclass(frozen=True)
class BenchCase:
    """A named batch of requests, which runs as one step."""

    name: str
    requests: tuple[BenchRequest, ...]

    def __post_init__(self) -> None:
        check_case_name(self.name)
        if not self.requests:
            raise BenchError(f"case {quote(self.name)} has no requests")

    @property
    def num_tokens(self) -> int:
        return sum(request.query_len for request in self.requests)


class RequestGroup(NamedTuple):
    """Identical requests, kept unexpanded so that the limits on their number can be checked first."""

    request: BenchRequest
    num_requests: int


def parse_case(text: str) -> BenchCase:
    """Parses `NAME=[N*]Q[@K][c][:D],...`. If there is no `=`, the text is also the case's name."""
    name, groups_text = split_case_name(text)
    with error_context(f"case {quote(name or text)}"):
        return build_case(name, parse_request_groups(groups_text))


def load_cases(path: str | Path) -> list[BenchCase]:
    """Reads a JSON or YAML file of the form `{"cases": [{"name": ..., "requests": [...]}]}`.

    Each request has the fields of `BenchRequest`, and may have a `count`.
    """
    try:
        document = read_document(Path(path))
    except ValueError as error:  # The message holds the path, and perhaps a piece of the file.
        raise BenchError(escape(str(error), MAX_MESSAGE_LEN)) from None

    named_groups = []
    num_requests = 0
    # A YAML alias can repeat one long list thousands of times, so each list is read only once.
    groups_by_list_id: dict[int, list[RequestGroup]] = {}
    with error_context(format_path(path)):
        for case_number, case in enumerate(_get_list(document, "cases"), 1):
            with error_context(f"case {case_number}"):
                name = _read_case_name(case)
            with error_context(f"case {quote(name)}"):
                requests = _get_list(case, "requests")
                if id(requests) not in groups_by_list_id:
                    groups_by_list_id[id(requests)] = _read_request_groups(requests)
                groups = groups_by_list_id[id(requests)]
                num_requests += count_requests(groups, num_earlier_requests=num_requests)
            named_groups.append((name, groups))
    return [build_case(name, groups) for name, groups in named_groups]


def jitter_kv_lens(case: BenchCase, jitter: float, max_kv_len: int, seed: int) -> BenchCase:
    """Scales each request's prefix by a random factor within 1 ± `jitter`.

    The factors are the same as vLLM's, and depend only on the seed and the case's name.
    """
    if not 0 <= jitter < 1:
        raise BenchError(f"jitter must be at least 0 and below 1, not {quote(jitter)}")
    if seed < 0:
        raise BenchError(f"seed must be at least 0, not {quote(seed)}")
    largest_kv_len = max(request.kv_len for request in case.requests)
    if largest_kv_len > max_kv_len:
        raise BenchError(f"case {quote(case.name)}: kv_len {largest_kv_len} exceeds max_model_len {max_kv_len}")

    rng = np.random.default_rng([seed, zlib.crc32(case.name.encode())])
    requests = []
    for request in case.requests:
        if request.prefix_len:  # As in vLLM, a request without a prefix uses no random number.
            factor = rng.uniform(1 - jitter, 1 + jitter)
            prefix_len = max(round(request.prefix_len * factor), 1)
            request = replace(request, kv_len=min(request.query_len + prefix_len, max_kv_len, MAX_LENGTH))
        requests.append(request)
    return BenchCase(case.name, tuple(requests))


def split_case_name(text: str) -> tuple[str, str]:
    """Splits `NAME=GROUPS` at the `=`. Text without one is both the name and the groups."""
    name, separator, groups_text = text.partition("=")
    return (name, groups_text) if separator else (text, text)


def parse_request_groups(text: str) -> list[RequestGroup]:
    """Parses the comma-separated items of one case."""
    groups = []
    for item in text.split(","):
        item = item.strip()
        with error_context(f"item {quote(item)}"):
            groups.append(_parse_request_group(item))
    count_requests(groups)  # This raises if there are too many.
    return groups


def count_requests(groups: Sequence[RequestGroup], num_earlier_requests: int = 0) -> int:
    """Returns the number of requests in one case, after checking the limits for it and for the cases so far."""
    num_requests = sum(group.num_requests for group in groups)
    if not 1 <= num_requests <= MAX_CASE_REQUESTS:
        raise BenchError(f"a case needs 1 to {MAX_CASE_REQUESTS:,} requests, and its counts add up to {num_requests:,}")
    if num_earlier_requests + num_requests > MAX_TOTAL_REQUESTS:
        raise BenchError(f"the counts of the cases so far add up to more than {MAX_TOTAL_REQUESTS:,} requests")
    return num_requests


def build_case(name: str, groups: Sequence[RequestGroup]) -> BenchCase:
    requests: list[BenchRequest] = []
    for group in groups:
        requests += [group.request] * group.num_requests
    return BenchCase(name, tuple(requests))


def check_int_range(field: str, value: Any, min_value: int, max_value: int = MAX_LENGTH) -> None:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or not min_value <= value <= max_value:
        raise BenchError(f"{field} must be an integer from {min_value} to {max_value:,}, not {quote(value)}")


def check_case_name(name: object) -> None:
    # Surrogates come from bytes that are not UTF-8. A name that holds one could be neither hashed nor printed.
    if not isinstance(name, str) or not name.strip() or _SURROGATE.search(name):
        raise BenchError(f"name must be Unicode text that is not blank, not {quote(name)}")


@contextmanager
def error_context(location: str) -> Iterator[None]:
    """Puts `location` before the message of any `BenchError` that the block raises."""
    try:
        yield
    except BenchError as error:
        raise BenchError(f"{location}: {error}") from None


def _parse_request_group(item: str) -> RequestGroup:
    match = _REQUEST_GROUP.fullmatch(item)
    if not match:
        raise BenchError("expected [N*]Q[@K][c][:D] in digits 0-9 with no spaces, such as 32*1@8192")
    count = _parse_digits(match["count"] or "1")
    check_int_range("count", count, min_value=1, max_value=MAX_CASE_REQUESTS)
    request = BenchRequest(
        query_len=_parse_digits(match["query_len"]),
        kv_len=_parse_digits(match["kv_len"] or match["query_len"]),
        num_draft_tokens=_parse_digits(match["num_draft_tokens"] or "0"),
        chunked=bool(match["chunked"]),
    )
    return RequestGroup(request, count)


def _parse_digits(digits: str) -> Any:
    """Returns an integer, or text that fails the range check if there are far too many digits."""
    return parse_int_or_keep_text(digits.lstrip("0") or "0")


def _read_case_name(case: Any) -> str:
    name = _get_field(case, "name")
    if type(name) is int:  # `isinstance` would accept a bool.
        name = str(name)
    check_case_name(name)
    return str(name)


def _read_request_groups(requests: list[Any]) -> list[RequestGroup]:
    groups = []
    for request_number, request in enumerate(requests, 1):
        with error_context(f"request {request_number}"):
            groups.append(_read_request_group(request))
    return groups


def _read_request_group(request: Any) -> RequestGroup:
    if isinstance(request, dict):
        for key in request:
            if key not in _REQUEST_KEYS:
                raise BenchError(f"unknown key {quote(key)}; the keys are {', '.join(_REQUEST_KEYS)}")
    fields = {key: _get_field(request, key) for key in _REQUEST_KEYS if key in _REQUIRED_REQUEST_KEYS or key in request}
    count = fields.pop("count", 1)
    check_int_range("count", count, min_value=1, max_value=MAX_CASE_REQUESTS)
    return RequestGroup(BenchRequest(**fields), count)


def _get_field(mapping: Any, key: str) -> Any:
    if not isinstance(mapping, dict):
        raise BenchError(f"expected a mapping with the key {key}, not {quote(mapping)}")
    if key not in mapping:
        raise BenchError(f"{key} is missing")
    if mapping[key] is DUPLICATE_KEY:
        raise BenchError(f"{key} is given twice")
    return mapping[key]


def _get_list(mapping: Any, key: str) -> list[Any]:
    value = _get_field(mapping, key)
    if not isinstance(value, list):
        raise BenchError(f"{key} must be a list, not {quote(value)}")
    return value
