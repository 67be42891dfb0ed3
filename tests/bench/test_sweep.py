"""Tests the grammar of sweeps, the detection of cliffs, and the plot."""

import sys

import pytest

from rorqual.bench.plot import check_plot_path, draw_sweeps, plot_sweeps
from rorqual.bench.shapes import parse_case
from rorqual.bench.sweep import is_cliff, parse_sweep
from rorqual.errors import BenchError


@pytest.mark.parametrize(
    ("template", "braces", "quantity", "values"),
    [
        ("%s*1@8192", "{1..100}", "requests", list(range(1, 101))),
        ("64, %s*1@99", "{2..9..3}", "requests", [2, 5, 8]),
        ("%s", "{512, 0128,256}", "query length", [128, 256, 512]),
        ("2*%s@99c,8", "{2..2}", "query length", [2]),
        ("8*1@%s", "{100,200}", "KV length", [100, 200]),
        ("4@99:%s", "{0,3}", "draft tokens", [0, 3]),
    ],
)
def test_a_sweep_has_a_case_for_each_value(template, braces, quantity, values):
    sweep = parse_sweep("s=" + template % braces)
    assert sweep.name == "s"
    assert sweep.quantity == quantity
    assert sweep.values == values
    assert sweep.cases == [parse_case(f"s-{value}=" + template % value) for value in values]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4*1@9", "exactly one of"),
        ("{1,2}*1@{8,9}", "exactly one of"),
        ("{1..4", "exactly one of"),
        ("{}", "in digits"),
        ("{1..2..3..4}", "in digits"),
        ("{1..4,8}", "in digits"),
        ("{-1..4}", "in digits"),
        ("{1..4..0}", "the step"),
        ("{4..1}", "write 1..4"),
        ("{1,2,1}", "repeats a value"),
        ("1@1{0..9}", "whole number"),
        ("{0..4}*1", "value 0: item '0*1': count"),
        ("8@{4..9}", "value 4: item '8@4': kv_len"),
        ("{1..999999999}*1", "999,999,999 values"),
        ("{60000..61000}*1", "more than 4,194,304 requests"),
        pytest.param("{1.." + "9" * 5000 + "}", "a number in braces", id="5000 digits"),
    ],
)
def test_a_bad_sweep_names_its_fault_in_one_short_line(text, message):
    with pytest.raises(BenchError, match=r"^sweep 's': .{,200}$") as caught:
        parse_sweep("s=" + text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("low_point", "high_point", "expected"),
    [
        ((96, 100), (97, 250), True),
        ((96, 100), (97, 106), False),
        ((96, 100), (97, 106.2), True),
        ((1, 100), (2, 210), False),
        ((1, 100), (2, 210.01), True),
        ((1, 100), (2, 50), False),
        ((0, 100), (3, 900), False),
    ],
)
def test_a_cliff_is_time_growing_faster_than_the_swept_value(low_point, high_point, expected):
    """Each point is a swept value and its time, and their order does not matter."""
    assert is_cliff(*low_point, *high_point) is expected
    assert is_cliff(*high_point, *low_point) is expected


def make_sweep_entries(name="decode", floor_us=500.0):
    """Returns the result entries of a sweep over one to three requests, with a cliff at three."""
    times_us = {1: 1000.0, 2: 1000.0, 3: 3000.0}
    return [
        {
            "model": "org/model",
            "gpu": "H100",
            "served": True,
            "floor_us": floor_us,
            "median_us": time_us,
            "num_tokens": num_requests,
            "sweep": {"name": name, "quantity": "requests", "value": num_requests, "cliff": num_requests == 3},
        }
        for num_requests, time_us in times_us.items()
    ]


def get_curves(axes):
    """Returns the y values of each line, by the first word of its label."""
    return {line.get_label().split()[0]: list(line.get_ydata()) for line in axes.lines}


def test_the_plot_shows_times_floors_rates_and_cliffs():
    figure = draw_sweeps([{"case": "in no sweep"}, *make_sweep_entries(), *make_sweep_entries(floor_us=None)])
    times = {"measured": [1, 1, 3], "cliff": [3]}
    times_with_floor = times | {"floor": [0.5] * 3}
    rates = {"measured": [1000, 2000, 1000], "cliff": [1000]}
    assert [get_curves(axes) for axes in figure.axes] == [times_with_floor, rates, times, rates]
    assert figure.get_suptitle() == "org/model on H100, as served, with host time"


@pytest.mark.parametrize(("file_name", "magic"), [("a.PNG", b"\x89PNG"), ("new/a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_a_plot_is_written_whatever_its_sweeps_are_named(tmp_path, file_name, magic):
    plot_sweeps(tmp_path / file_name, make_sweep_entries(name="$\\nonsense{$ \x00"))
    assert (tmp_path / file_name).read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("file_name", "message"), [("a.txt", "must end in"), ("a", "must end in"), ("folder.png", "is a folder")]
)
def test_a_bad_plot_path_is_refused(tmp_path, file_name, message):
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(BenchError, match=message):
        check_plot_path(tmp_path / file_name)


def test_a_plot_without_a_sweep_is_refused(tmp_path):
    with pytest.raises(BenchError, match="no case belongs to a sweep"):
        plot_sweeps(tmp_path / "a.png", [{"case": "a"}])


def test_a_missing_matplotlib_names_the_extra_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(BenchError, match=r"rorqual\[plot\]"):
        check_plot_path(tmp_path / "a.png")
