"""Exact batch shapes: their grammar, their files and their jitter. Names and signatures are vLLM's."""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from rorqual.bench.documents import DUPLICATE_KEY, parse_int_or_keep_text, read_document
from rorqual.bench.quoting import quote
from rorqual.errors import BenchError
from rorqual.escaping import escape

MAX_LENGTH = 2**31 - 1  # lengths are int32 on the device
MAX_CASE_REQUESTS = 2**16
MAX_TOTAL_REQUESTS = 2**22  # in a file or a sweep

_ITEM = re.compile(r"(?:(?P<N>\d+)\*)?(?P<Q>\d+)(?:@(?P<K>\d+))?(?P<c>c)?(?::(?P<D>\d+))?", re.ASCII)
_REQUEST_KEYS = ("query_len", "kv_len", "num_draft_tokens", "chunked", "count")


@dataclass(frozen=True)
class BenchRequest:
    query_len: int
    kv_len: int  # after the step
    num_draft_tokens: int = 0
    chunked: bool = False  # the prefix came from the request's earlier chunks, not from the prefix cache

    def __post_init__(self) -> None:
        query, drafts = self.query_len, self.num_draft_tokens
        check_int_range("query_len", query, 1)
        check_int_range("kv_len", self.kv_len, 1)
        check_int_range("num_draft_tokens", drafts, 0)
        if not isinstance(self.chunked, bool):
            raise BenchError(f"chunked must be true or false, not {quote(self.chunked)}")
        if self.prefix_len < 0:
            raise BenchError(f"kv_len {self.kv_len} is below query_len {query}, which it includes")
        if drafts and query != drafts + 1:
            raise BenchError(f"num_draft_tokens {drafts} needs query_len {drafts + 1}, not {query}")
        if (drafts or self.chunked) and not self.prefix_len:
            field = "num_draft_tokens" if drafts else "chunked"
            raise BenchError(f"{field} needs a prefix: kv_len must exceed query_len {query}")
        if self.chunked and self.is_decode:
            raise BenchError(f"chunked is for prefills, and this is a {'verify' if drafts else 'decode'}")

    @property
    def prefix_len(self) -> int:
        return self.kv_len - self.query_len

    @property
    def is_decode(self) -> bool:
        """A verify counts as one."""
        return self.query_len == self.num_draft_tokens + 1 < self.kv_len

    @property
    def prefix_hit(self) -> bool:
        return bool(self.prefix_len) and not (self.is_decode or self.chunked)


@dataclass(frozen=True)
class BenchCase:
    name: str
    requests: tuple[BenchRequest, ...]

    def __post_init__(self) -> None:
        check_case_name(self.name)
        if not self.requests:
            raise BenchError(f"case {quote(self.name)} has no requests")

    @property
    def num_tokens(self) -> int:
        return sum(request.query_len for request in self.requests)


RequestGroup = tuple[BenchRequest, int]  # with its count, so that sizes are checked before anything is expanded


def parse_case(text: str) -> BenchCase:
    """`NAME=[N*]Q[@K][c][:D],...`. With no `=`, the text is also the name."""
    name, items = split_case_name(text)
    with error_context(f"case {quote(name or text)}"):
        return build_case(name, parse_request_groups(items))


def load_cases(path: str | Path) -> list[BenchCase]:
    """`{"cases": [{"name": ..., "requests": [{"query_len": ..., "kv_len": ...}]}]}`, as JSON or YAML."""
    try:
        document = read_document(Path(path))
    except ValueError as error:  # it holds the path, and perhaps a piece of the file
        raise BenchError(escape(str(error), 500)) from None
    cases, total = [], 0
    read: dict[int, list[RequestGroup]] = {}  # a YAML alias can repeat a long list thousands of times
    with error_context(escape(str(path), 200)):
        for number, case in enumerate(_list(document, "cases"), 1):
            with error_context(f"case {number}"):
                name = _field(case, "name")
                name = str(name) if type(name) is int else name
                check_case_name(name)
            with error_context(f"case {quote(name)}"):
                requests = _list(case, "requests")
                if id(requests) not in read:
                    read[id(requests)] = [_read_item(*numbered) for numbered in enumerate(requests, 1)]
                total = count_requests(total, read[id(requests)])
            cases.append((name, read[id(requests)]))
    return [build_case(*case) for case in cases]


def jitter_kv_lens(case: BenchCase, jitter: float, max_kv_len: int, seed: int) -> BenchCase:
    """Scales each prefix by a factor within 1 ± `jitter`. The draws are vLLM's, from the seed and the case's name."""
    if not 0 <= jitter < 1:
        raise BenchError(f"jitter must be at least 0 and below 1, not {quote(jitter)}")
    if seed < 0:
        raise BenchError(f"seed must be at least 0, not {quote(seed)}")
    if (longest := max(request.kv_len for request in case.requests)) > max_kv_len:
        raise BenchError(f"case {quote(case.name)}: kv_len {longest} exceeds max_model_len {max_kv_len}")
    generator = np.random.default_rng([seed, zlib.crc32(case.name.encode())])

    def vary(request: BenchRequest) -> BenchRequest:
        if not request.prefix_len:  # it takes no draw
            return request
        prefix = round(request.prefix_len * generator.uniform(1 - jitter, 1 + jitter)) or 1
        return replace(request, kv_len=min(request.query_len + prefix, max_kv_len, MAX_LENGTH))

    return BenchCase(case.name, tuple(map(vary, case.requests)))


def split_case_name(text: str) -> tuple[str, str]:
    name, sign, items = text.partition("=")
    return name, items if sign else text


def parse_request_groups(text: str) -> list[RequestGroup]:
    items = []
    for item in map(str.strip, text.split(",")):
        with error_context(f"item {quote(item)}"):
            if not (match := _ITEM.fullmatch(item)):
                raise BenchError("expected [N*]Q[@K][c][:D] in digits 0-9 with no spaces, such as 32*1@8192")
            written = match["N"] or "1", match["Q"], match["K"] or match["Q"], match["D"] or "0"
            numbers: list[Any] = [parse_int_or_keep_text(digits.lstrip("0") or "0") for digits in written]
            count, query_len, kv_len, drafts = numbers
            check_int_range("count", count, 1, MAX_CASE_REQUESTS)
            items.append((BenchRequest(query_len, kv_len, drafts, chunked=bool(match["c"])), count))
    count_requests(0, items)
    return items


def count_requests(total: int, items: Sequence[RequestGroup]) -> int:
    """The running total over cases, with one more case's items."""
    count = sum(count for _, count in items)
    if not 1 <= count <= MAX_CASE_REQUESTS:
        raise BenchError(f"a case needs 1 to {MAX_CASE_REQUESTS:,} requests, and its counts add up to {count:,}")
    if total + count > MAX_TOTAL_REQUESTS:
        raise BenchError(f"the counts of the cases so far add up to more than {MAX_TOTAL_REQUESTS:,} requests")
    return total + count


def build_case(name: str, items: Sequence[RequestGroup]) -> BenchCase:
    return BenchCase(name, tuple(chain.from_iterable(repeat(*item) for item in items)))


def check_int_range(field: str, value: Any, least: int, most: int = MAX_LENGTH) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise BenchError(f"{field} must be an integer from {least} to {most:,}, not {quote(value)}")


def check_case_name(name: object) -> None:
    # Surrogates come from bytes that are not UTF-8, and could be neither hashed nor printed.
    if not isinstance(name, str) or not name.strip() or re.search("[\ud800-\udfff]", name):
        raise BenchError(f"name must be Unicode text that is not blank, not {quote(name)}")


@contextmanager
def error_context(place: str) -> Iterator[None]:
    """Puts the place before the message of any failure."""
    try:
        yield
    except BenchError as error:
        raise BenchError(f"{place}: {error}") from None


def _read_item(number: int, request: Any) -> RequestGroup:
    with error_context(f"request {number}"):
        for key in request if isinstance(request, dict) else ():
            if key not in _REQUEST_KEYS:
                raise BenchError(f"unknown key {quote(key)}; the keys are {', '.join(_REQUEST_KEYS)}")
        fields = {key: _field(request, key) for key in _REQUEST_KEYS if key.endswith("_len") or key in request}
        count = fields.pop("count", 1)
        check_int_range("count", count, 1, MAX_CASE_REQUESTS)
        return BenchRequest(**fields), count


def _field(mapping: Any, key: str) -> Any:
    if not isinstance(mapping, dict):
        raise BenchError(f"expected a mapping with the key {key}, not {quote(mapping)}")
    if key not in mapping:
        raise BenchError(f"{key} is missing")
    if mapping[key] is DUPLICATE_KEY:
        raise BenchError(f"{key} is given twice")
    return mapping[key]


def _list(mapping: Any, key: str) -> list[Any]:
    if not isinstance(value := _field(mapping, key), list):
        raise BenchError(f"{key} must be a list, not {quote(value)}")
    return value
