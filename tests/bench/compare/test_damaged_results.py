"""One damaged record does not cost the others."""

import json

import pytest

from rorqual.bench.compare.reading import read_results
from rorqual.cli.main import main

LABELS = ["é1", "é2", "é3"]


def line(label, **keys):
    record = {"date": "today", "label": label, "num_prompts": 1, "options": {"a": {}}, "output_throughput": 10.5}
    return json.dumps(record | keys, ensure_ascii=False).encode()


def read(tmp_path, data):
    (path := tmp_path / "a.json").write_bytes(data)
    skipped = []
    _, cases = read_results(path, skipped)
    return [case.name for case in cases], [each.description.removeprefix(f"{path}: ") for each in skipped]


@pytest.mark.parametrize("victim", range(3))
@pytest.mark.parametrize("damage", ["cut", "cut and joined", "zeros", "bad byte", "lost start"])
def test_damage_at_any_byte_costs_one_line(tmp_path, victim, damage):
    whole = line(LABELS[victim])
    for at in range(1, len(whole)):
        lines = [line(label) + b"\n" for label in LABELS]
        lines[victim] = {
            "cut": whole[:at] + b"\n",
            "cut and joined": whole[:at],
            "zeros": b"\0" * at + whole[at:] + b"\n",
            "bad byte": whole[:at] + b"\xff" + whole[at + 1 :] + b"\n",
            "lost start": whole[at:] + b"\n",
        }[damage]
        names, skipped = read(tmp_path, b"".join(lines))
        assert names == LABELS[:victim] + LABELS[victim + 1 :]
        assert {description.split(":")[0] for description in skipped} == {f"line {victim + 1}"}


def test_each_damaged_line_is_named(tmp_path):
    lines = [line("a")[:30], line("b"), b"", line("c", output_throughput="fast"), line("d"), line("e")[:9]]
    names, skipped = read(tmp_path, b"\r\n".join(lines))
    assert names == ["b", "d"]
    assert [description.split(":")[0] for description in skipped] == ["line 1", "line 4", "line 6"]


def test_a_utf_16_file_that_is_cut_inside_a_character(tmp_path):
    data = b"\n".join(map(line, LABELS)).decode().encode("utf-16")
    assert read(tmp_path, data[:-21])[0] == LABELS[:2]


def test_a_cut_list_gives_its_whole_cases(tmp_path):
    request = {"query_len": 1, "kv_len": 9}
    text = json.dumps([{"case": name, "requests": [request], "median_us": 1} for name in "ab"], indent=2)
    for end in range(text.index("\n  },") + 4, text.rindex("}")):
        names, skipped = read(tmp_path, text[:end].encode())
        assert names == ["a"]
        assert len(skipped) == 1


@pytest.mark.parametrize(
    ("second", "status", "reason"),
    [
        (line("b")[:40], 0, "not valid JSON: it is cut short"),
        (line("b", completed=0, output_throughput=0), 2, "no request completed"),
    ],
    ids=["cut", "failed"],
)
def test_the_report_names_the_line(tmp_path, monkeypatch, capsys, second, status, reason):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_bytes(b"\n".join(map(line, "abc")))
    (tmp_path / "b.json").write_bytes(b"\n".join([line("a"), second, line("c")]))
    assert main(["bench", "compare", "a.json", "b.json"]) == status
    assert f"Skipped b.json: line 2: {reason}\n" in capsys.readouterr().out
