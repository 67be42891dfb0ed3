"""Expands a sweep, which is a case with one number varied over a range, and finds cliffs in its step times."""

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

_ONE_BRACE_GROUP = re.compile(r"([^{}]*)\{([^{}]*)\}([^{}]*)")
_BRACE_FORMS = "{A..B}, {A..B..STEP} or {A,B,C}"


@dataclass(frozen=True)
class Sweep:
    """A series of cases that differ in one number."""

    name: str
    quantity: str  # What that number counts: "requests", "query length", "KV length" or "draft tokens".
    values: list[int]  # The values of that number, in ascending order.
    cases: list[BenchCase]  # The case for each value.


def parse_sweep(text: str) -> Sweep:
    """Parses a case in which one number is a brace group, such as `decode={1..100}*1@8192`."""
    name, groups_text = split_case_name(text)
    with error_context(f"sweep {quote(name or text)}"):
        check_case_name(name)
        match = _ONE_BRACE_GROUP.fullmatch(groups_text)
        if not match:
            raise BenchError(f"expected exactly one of {_BRACE_FORMS}; quote it, or the shell expands it")
        before, in_braces, after = match.groups()
        if before[-1:].isdigit() or after[:1].isdigit():
            raise BenchError("the braces must stand for a whole number, not for some of its digits")

        values = _parse_values(in_braces)
        groups_by_value = {}
        num_requests = 0
        for value in values:
            with error_context(f"value {value}"):
                groups = parse_request_groups(f"{before}{value}{after}")
                num_requests += count_requests(groups, num_earlier_requests=num_requests)
            groups_by_value[value] = groups

    cases = [build_case(f"{name}-{value}", groups) for value, groups in groups_by_value.items()]
    return Sweep(name=name, quantity=_name_quantity(before, after), values=values, cases=cases)


def is_cliff(previous_value: int, previous_time: float, value: int, time: float) -> bool:
    """Returns whether the ratio of two points' times exceeds the ratio of their values by over `CLIFF_PERCENT`."""
    points = [(previous_value, previous_time), (value, time)]
    low_value, low_time = min(points)
    high_value, high_time = max(points)
    # The ratios are cross-multiplied, because a number of draft tokens may be 0.
    return 100 * high_time * low_value > (100 + CLIFF_PERCENT) * low_time * high_value


def _name_quantity(before: str, after: str) -> str:
    """Returns what the swept number counts, from the text before and after its braces."""
    if after.startswith("*"):
        return "requests"
    if before.endswith("@"):
        return "KV length"
    if before.endswith(":"):
        return "draft tokens"
    return "query length"


def _parse_values(in_braces: str) -> list[int]:
    """Returns the values of a range or a list, in ascending order."""
    quoted = quote("{" + in_braces + "}")
    is_range = ".." in in_braces
    parts = [part.strip() for part in in_braces.split(".." if is_range else ",")]
    is_all_digits = all(part.isascii() and part.isdigit() for part in parts)
    if not is_all_digits or (is_range and len(parts) > 3):
        raise BenchError(f"expected {_BRACE_FORMS} in digits 0-9, not {quoted}")
    numbers: list[Any] = [parse_int_or_keep_text(part) for part in parts]
    for number in numbers:
        check_int_range("a number in braces", number, min_value=0)

    values = _build_inclusive_range(*numbers) if is_range else sorted(numbers)
    if len(values) > MAX_SWEEP_VALUES:
        raise BenchError(f"{len(values):,} values are more than the limit of {MAX_SWEEP_VALUES:,}; use {{A..B..STEP}}")
    if len(set(values)) < len(values):
        raise BenchError(f"{quoted} repeats a value")
    return list(values)


def _build_inclusive_range(first: int, last: int, step: int = 1) -> range:
    check_int_range("the step", step, min_value=1)
    if first > last:
        raise BenchError(f"the range must ascend: write {last}..{first}")
    return range(first, last + 1, step)
