"""Parses, formats and rounds counts of bytes or tokens."""

import re

# The groups are the number, the unit's prefix (such as G), and the rest of the unit (B or iB).
_SIZE_PATTERN = r"(-?\d{1,19}(?:\.\d+)?) ?(?:([kmgt])(ib|b)?)?"
_BYTES_PER_UNIT = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}


def parse_size(text: str) -> int | str:
    """Parses a size with an optional unit, and returns any other text unchanged.

    `8G` and `8GiB` are powers of 1,024, and `8g` and `8GB` are powers of 1,000.
    """
    match = re.fullmatch(_SIZE_PATTERN, text.strip(), re.ASCII | re.IGNORECASE)
    if match is None:
        return text
    number, prefix, unit = match.groups()
    if prefix is None:
        return text if "." in number else int(number)

    is_binary = unit.lower() == "ib" if unit else prefix.isupper()
    base = 1024 if is_binary else 1000
    power = "kmgt".index(prefix.lower()) + 1
    return int(float(number) * base**power)


def format_bytes(num_bytes: int) -> str:
    """Formats a size for a message, such as "1.50 GiB". A negative size is shown as "0 bytes"."""
    for unit, unit_bytes in _BYTES_PER_UNIT.items():
        if num_bytes >= unit_bytes:
            return f"{num_bytes / unit_bytes:.2f} {unit}"
    return f"{max(num_bytes, 0)} bytes"


def cdiv(dividend: int, divisor: int) -> int:
    """Divides, and rounds the quotient up."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple
