"""Tests that a damaged record in a result file does not make the other records unreadable."""

import json

import pytest

from rorqual.bench.compare.reading import read_results
from tests.support.cli import run_cli

LABELS = ["é1", "é2", "é3"]

# Each function damages a record at a byte offset, and returns what replaces the record and its newline.
DAMAGE_FUNCTIONS = {
    "cut": lambda record, offset: record[:offset] + b"\n",
    "cut and joined": lambda record, offset: record[:offset],
    "zeroed start": lambda record, offset: b"\0" * offset + record[offset:] + b"\n",
    "bad byte": lambda record, offset: record[:offset] + b"\xff" + record[offset + 1 :] + b"\n",
    "lost start": lambda record, offset: record[offset:] + b"\n",
}


def encode_record(label, **overrides):
    """Returns a `bench serve` result as one line, without its newline."""
    record = {"date": "today", "label": label, "num_prompts": 1, "options": {"a": {}}, "output_throughput": 10.5}
    return json.dumps(record | overrides, ensure_ascii=False).encode()


def read_damaged(tmp_path, data):
    """Returns the names of the cases that `data` gives, and the location of each part that is skipped."""
    path = tmp_path / "a.json"
    path.write_bytes(data)
    results = read_results(path)
    locations = [record.description.removeprefix(f"{path}: ").partition(":")[0] for record in results.skipped]
    return [case.name for case in results.cases], locations


@pytest.mark.parametrize("damaged_idx", range(len(LABELS)))
@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_damage_at_any_byte_loses_only_that_line(tmp_path, damaged_idx, damage):
    record = encode_record(LABELS[damaged_idx])
    other_labels = LABELS[:damaged_idx] + LABELS[damaged_idx + 1 :]
    for offset in range(1, len(record)):
        lines = [encode_record(label) + b"\n" for label in LABELS]
        lines[damaged_idx] = DAMAGE_FUNCTIONS[damage](record, offset)
        names, skipped_locations = read_damaged(tmp_path, b"".join(lines))
        assert names == other_labels
        assert set(skipped_locations) == {f"line {damaged_idx + 1}"}


def test_each_damaged_line_is_named(tmp_path):
    lines = [
        encode_record("a")[:30],
        encode_record("b"),
        b"",
        encode_record("c", output_throughput="fast"),
        encode_record("d"),
        encode_record("e")[:9],
    ]
    names, skipped_locations = read_damaged(tmp_path, b"\r\n".join(lines))
    assert names == ["b", "d"]
    assert skipped_locations == ["line 1", "line 4", "line 6"]


def test_a_utf_16_file_that_is_cut_inside_a_character_gives_its_whole_records(tmp_path):
    text = "\n".join(encode_record(label).decode() for label in LABELS)
    names, _ = read_damaged(tmp_path, text.encode("utf-16")[:-21])
    assert names == LABELS[:2]


def test_a_list_that_is_cut_gives_its_whole_cases(tmp_path):
    requests = [{"query_len": 1, "kv_len": 9}]
    text = json.dumps([{"case": name, "requests": requests, "median_us": 1} for name in ("a", "b")], indent=2)
    first_case_end = text.index("\n  },") + len("\n  }")
    for end in range(first_case_end, text.rindex("}")):
        names, skipped_locations = read_damaged(tmp_path, text[:end].encode())
        assert names == ["a"]
        assert len(skipped_locations) == 1


@pytest.mark.parametrize(
    ("second_record", "expected_status", "reason"),
    [
        (encode_record("b")[:40], 0, "not valid JSON: it is cut short"),
        (encode_record("b", completed=0, output_throughput=0), 2, "no request completed"),
    ],
    ids=["cut", "failed"],
)
def test_the_report_names_the_skipped_line(tmp_path, monkeypatch, capsys, second_record, expected_status, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_bytes(b"\n".join([encode_record("a"), encode_record("b"), encode_record("c")]))
    (tmp_path / "b.json").write_bytes(b"\n".join([encode_record("a"), second_record, encode_record("c")]))
    assert run_cli("bench", "compare", "a.json", "b.json") == expected_status
    assert f"Skipped b.json: line 2: {reason}\n" in capsys.readouterr().out
