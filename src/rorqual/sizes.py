"""Counts of bytes or tokens, as people write and read them."""

import re


def parse_size(text: str) -> int | str:
    """`8G` and `8GiB` are binary, `8g` and `8GB` decimal. Other text comes back as it is."""
    match = re.fullmatch(r"(-?\d{1,19}(?:\.\d+)?) ?(?:([kmgt])(ib|b)?)?", text.strip(), re.ASCII | re.IGNORECASE)
    if match is None:
        return text
    number, prefix, unit = match.groups()
    if prefix is None:
        return text if "." in number else int(number)
    binary = unit.lower() == "ib" if unit else prefix.isupper()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))


def format_bytes(count: int) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if count >> shift > 0:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{max(count, 0)} bytes"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def cdiv(size: int, block: int) -> int:
    return -(-size // block)
