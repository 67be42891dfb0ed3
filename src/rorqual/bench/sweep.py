"""A case with one number swept over a range, and what counts as a cliff in its times."""

import re
from dataclasses import dataclass
from typing import Any

from rorqual.bench.documents import parse_int_or_keep_text
from rorqual.bench.quoting import quote
from rorqual.bench.shapes import (
    BenchCase,
    build_case,
    check_case_name,
    check_int_range,
    count_requests,
    error_context,
    parse_request_groups,
    split_case_name,
)
from rorqual.errors import BenchError

MAX_SWEEP_VALUES = 4096
CLIFF_PERCENT = 5

_FORMS = "{A..B}, {A..B..STEP} or {A,B,C}"


@dataclass(frozen=True)
class Sweep:
    name: str
    quantity: str  # what the values count: "requests", "query length", "KV length" or "draft tokens"
    values: list[int]  # ascending
    cases: list[BenchCase]  # one for each value


def parse_sweep(text: str) -> Sweep:
    """A case in which one number is a brace group, such as `decode={1..100}*1@8192`."""
    name, items = split_case_name(text)
    with error_context(f"sweep {quote(name or text)}"):
        check_case_name(name)
        if not (match := re.fullmatch(r"([^{}]*)\{([^{}]*)\}([^{}]*)", items)):
            raise BenchError(f"expected exactly one of {_FORMS}; quote it, or the shell expands it")
        before, group, after = match.groups()
        if before[-1:].isdigit() or after[:1].isdigit():
            raise BenchError("the braces must stand for a whole number, not for some of its digits")
        values, cases, total = _values(group), [], 0
        for value in values:
            with error_context(f"value {value}"):
                parsed = parse_request_groups(f"{before}{value}{after}")
                total = count_requests(total, parsed)
            cases.append((f"{name}-{value}", parsed))
    marked = {"@": "KV length", ":": "draft tokens"}
    quantity = "requests" if after.startswith("*") else marked.get(before[-1:], "query length")
    return Sweep(name, quantity, values, [build_case(*case) for case in cases])


def is_cliff(value_before: int, time_before: float, value: int, time: float) -> bool:
    """Whether time grows by more than 1.05 times the growth of the swept number, from the lower value to the higher."""
    (low, low_time), (high, high_time) = sorted([(value_before, time_before), (value, time)])
    return 100 * high_time * low > (100 + CLIFF_PERCENT) * low_time * high  # no division: a draft count may be 0


def _values(group: str) -> list[int]:
    is_range = ".." in group
    parts = [part.strip() for part in group.split(".." if is_range else ",")]
    if (is_range and len(parts) > 3) or not all(part.isascii() and part.isdigit() for part in parts):
        raise BenchError(f"expected {_FORMS} in digits 0-9, not {quote('{' + group + '}')}")
    numbers: list[Any] = [parse_int_or_keep_text(part) for part in parts]
    for number in numbers:
        check_int_range("a number in braces", number, 0)
    if is_range:
        first, last, step = [*numbers, 1][:3]
        check_int_range("the step", step, 1)
        if first > last:
            raise BenchError(f"the range must ascend: write {last}..{first}")
    values = range(first, last + 1, step) if is_range else sorted(numbers)
    if len(values) > MAX_SWEEP_VALUES:
        raise BenchError(f"{len(values):,} values are more than the limit of {MAX_SWEEP_VALUES:,}; use {{A..B..STEP}}")
    if len(set(values)) < len(values):
        raise BenchError(f"{quote('{' + group + '}')} repeats a value")
    return list(values)
