"""Stop strings against a brute-force search, and what the worst of them cost."""

import random
import sys

import pytest

from rorqual.text.stop_strings import StopStringIndex, StopStringMatcher
from tests.support.allocations import measure_peak_bytes

DASHES = ["-" * 4090 + f"{n:06}" for n in range(256)]


def brute_force(stops, include, held, new, may_stop):
    """Returns the released text, the stop string and what is held afterwards."""
    text = held + new
    starts = range(len(text) + 1)
    matches = [(n, stop) for n in starts for stop in stops if text.startswith(stop, n) and n + len(stop) > len(held)]
    if may_stop and matches:
        start, stop = min(matches)
        return text[: start + len(stop) * include], stop, ""
    safe = min(n for n in starts if any(stop.startswith(text[n:]) for stop in stops))
    return text[:safe], None, text[safe:]


@pytest.mark.parametrize("alphabet", ["ab", "abc-", "aé©中丬🐋🐌"])
def test_results_match_a_brute_force_search(alphabet):
    rng = random.Random(0)

    def word(least, most):
        return "".join(rng.choices(alphabet, k=rng.randint(least, most)))

    stopped = 0
    for _ in range(300):
        stops = [word(1, 9) for _ in range(rng.randint(1, 6))]
        index = StopStringIndex(stops)
        for include in (False, True):
            matcher, held = StopStringMatcher(index, include), ""
            for _ in range(12):
                new = rng.choice([word(0, 3), word(0, 14), rng.choice(stops)[: rng.randint(0, 9)]])
                may_stop = rng.random() < 0.8
                text, stop, held = brute_force(stops, include, held, new, may_stop)
                assert matcher.push(new, may_stop) == (text, stop), stops
                stopped += stop is not None
            assert matcher.flush() == held
    assert stopped > 1000


def test_half_a_surrogate_pair_never_matches():
    matcher = StopStringMatcher(StopStringIndex(["a\ud83d"]), include_in_output=False)
    assert [matcher.push("a"), matcher.push("🐋")] == [("", None), ("a🐋", None)]


def count_calls(work):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [
        (DASHES, ["-" * 8] * 500 + ["x"]),
        (DASHES, ["-" * 8] * 1000),
        ([stop[::-1] for stop in DASHES], ["0", *["-" * 8] * 500]),
        ([f"{'-' * n}x-" for n in range(1, 257)], ["-" * 8] * 500),
    ],
    ids=["a broken run", "an endless run", "common endings", "nested prefixes"],
)
def test_a_character_costs_a_few_calls_whatever_the_strings(stops, pieces):
    matcher = StopStringMatcher(StopStringIndex(stops), include_in_output=False)
    assert count_calls(lambda: [matcher.push(piece) for piece in pieces]) < 12 * len("".join(pieces))


def test_choices_that_break_the_same_run_search_it_once():
    index = StopStringIndex(DASHES)
    first, second = StopStringMatcher(index, False), StopStringMatcher(index, False)
    for matcher in (first, second):
        assert matcher.push("-" * 4000) == ("", None)
    assert first.push("x") == ("-" * 4000 + "x", None)
    assert count_calls(lambda: second.push("x")) < 20


def test_the_index_takes_little_more_room_than_its_strings():
    assert measure_peak_bytes(lambda: StopStringIndex(DASHES)) < 3 * sum(map(len, DASHES))
