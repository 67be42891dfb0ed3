"""Tests that `escape` makes any text one short line that cannot control a terminal."""

import sys

import pytest

from rorqual.escaping import escape


def test_every_character_becomes_printable():
    every_character = "".join(map(chr, range(sys.maxunicode + 1)))
    assert escape(every_character[::7] + every_character[:0x3000]).isprintable()


def test_only_unprintable_characters_change():
    assert escape("é 中 🐋\\\n\x1b[2J\x9b\u2028\u202e\ud800") == r"é 中 🐋\\n\x1b[2J\x9b\u2028\u202e\ud800"


def test_keep_chooses_what_stays():
    assert escape("a\tb\n", keep=lambda char: char != "\n") == "a\tb\\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0123456789ab", "0123456789ab"),
        ("0123456789abc", "0123...9abc"),
        ("start\x00\x00\x00-end", "star...-end"),  # It fits only until it is escaped.
    ],
)
def test_text_over_the_limit_loses_its_middle(text, expected):
    assert escape(text, limit=12) == expected
