"""The stop string matcher agrees with a brute-force search, and stays cheap for the worst stop strings."""

import random
import sys

import pytest

from rorqual.text.stop_strings import StopStringIndex, StopStringMatcher
from tests.support.allocations import measure_peak_bytes

# These reach the limits on the number and the length of stop strings. They share a prefix of 4,090 dashes.
LONG_STOPS = ["-" * 4090 + f"{i:06}" for i in range(256)]


class BruteForceMatcher:
    """The reference implementation of `StopStringMatcher`, which tries every stop string at every offset."""

    def __init__(self, stops, include_in_output):
        self._stops = stops
        self._include_in_output = include_in_output
        self.held = ""

    def push(self, new_text, may_stop):
        text = self.held + new_text
        offsets = range(len(text) + 1)
        matches = [
            (start, stop)
            for start in offsets
            for stop in self._stops
            if text.startswith(stop, start) and start + len(stop) > len(self.held)
        ]
        if may_stop and matches:
            start, stop = min(matches)
            end = start + len(stop) if self._include_in_output else start
            self.held = ""
            return text[:end], stop

        safe_len = min(start for start in offsets if any(stop.startswith(text[start:]) for stop in self._stops))
        self.held = text[safe_len:]
        return text[:safe_len], None


def count_function_calls(function):
    """Returns the number of Python and C functions that `function` calls, which measures work without a clock."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("alphabet", ["ab", "abc-", "aé©中丬🐋🐌"])
def test_results_match_a_brute_force_search(alphabet):
    rng = random.Random(0)

    def make_word(min_len, max_len):
        return "".join(rng.choices(alphabet, k=rng.randint(min_len, max_len)))

    num_stops_found = 0
    for _ in range(300):
        stops = [make_word(1, 9) for _ in range(rng.randint(1, 6))]
        index = StopStringIndex(stops)
        for include_in_output in (False, True):
            matcher = StopStringMatcher(index, include_in_output)
            reference = BruteForceMatcher(stops, include_in_output)
            for _ in range(12):
                short_word = make_word(0, 3)
                long_word = make_word(0, 14)
                stop_prefix = rng.choice(stops)[: rng.randint(0, 9)]
                new_text = rng.choice([short_word, long_word, stop_prefix])
                may_stop = rng.random() < 0.8

                expected_text, expected_stop = reference.push(new_text, may_stop)
                assert matcher.push(new_text, may_stop) == (expected_text, expected_stop), stops
                if expected_stop is not None:
                    num_stops_found += 1
            assert matcher.flush() == reference.held
    assert num_stops_found > 1000


def test_half_of_a_surrogate_pair_never_matches():
    matcher = StopStringMatcher(StopStringIndex(["a\ud83d"]), include_in_output=False)
    assert matcher.push("a") == ("", None)
    assert matcher.push("🐋") == ("a🐋", None)


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [
        pytest.param(LONG_STOPS, ["-" * 8] * 500 + ["x"], id="a long partial match that fails"),
        pytest.param(LONG_STOPS, ["-" * 8] * 1000, id="a partial match that keeps sliding"),
        pytest.param([stop[::-1] for stop in LONG_STOPS], ["0"] + ["-" * 8] * 500, id="a common suffix"),
        pytest.param(["-" * length + "x-" for length in range(1, 257)], ["-" * 8] * 500, id="nested prefixes"),
    ],
)
def test_each_character_costs_only_a_few_calls(stops, pieces):
    matcher = StopStringMatcher(StopStringIndex(stops), include_in_output=False)
    num_chars = len("".join(pieces))
    assert count_function_calls(lambda: [matcher.push(piece) for piece in pieces]) < 12 * num_chars


def test_choices_with_the_same_failed_partial_match_search_it_only_once():
    index = StopStringIndex(LONG_STOPS)
    first_matcher = StopStringMatcher(index, include_in_output=False)
    second_matcher = StopStringMatcher(index, include_in_output=False)
    dashes = "-" * 4000
    assert first_matcher.push(dashes) == ("", None)
    assert second_matcher.push(dashes) == ("", None)

    assert first_matcher.push("x") == (dashes + "x", None)
    assert count_function_calls(lambda: second_matcher.push("x")) < 20


def test_the_index_takes_little_more_memory_than_its_strings():
    total_len = sum(len(stop) for stop in LONG_STOPS)
    assert measure_peak_bytes(lambda: StopStringIndex(LONG_STOPS)) < 3 * total_len
