import json
from dataclasses import asdict
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.bench.shapes import BenchCase, BenchRequest, jitter_kv_lens, load_cases, parse_case
from rorqual.errors import BenchError
from tests.support.golden import DATA

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
REQUEST = "{query_len: 1, kv_len: 9}"


@pytest.fixture
def vllm():
    return json.loads((DATA / "bench-shapes.json").read_text())


@pytest.fixture
def load(tmp_path):
    def load(content, name="cases.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_cases(str(tmp_path / name))

    return load


def folded(case):
    requests = [
        asdict(request) | {"count": len(list(run)), "is_decode": request.is_decode, "prefix_hit": request.prefix_hit}
        for request, run in groupby(case.requests)
    ]
    return {"name": case.name, "num_tokens": case.num_tokens, "requests": requests}


def refusal(function, *arguments):
    with pytest.raises(BenchError) as caught:
        function(*arguments)
    message = str(caught.value)
    assert message.isprintable() and len(message) <= 500
    return message


def one_case(request=REQUEST, name="a"):
    return f"cases:\n- name: {name}\n  requests: [{request}]\n"


def test_case_strings_agree_with_vllm(vllm):
    for row in vllm["parse"]:
        if row["expected"] == "error" or row.get("quirk"):
            assert refusal(parse_case, row["text"]).startswith("case '")
        else:
            assert folded(parse_case(row["text"])) == row["expected"]


def test_case_files_agree_with_vllm(vllm, load):
    for row in vllm["files"]:
        name, content = row["filename"], row["content"]
        if name == "upper.YAML":
            assert load(content, name) == [parse_case("a=1@2")]
        elif row["expected"] == "error" or (row.get("quirk") and name != "same-name.json"):
            assert name in refusal(load, content, name)
        else:
            assert [folded(case) for case in load(content, name)] == row["expected"]


def test_jitter_agrees_with_vllm(vllm):
    for row in vllm["jitter"]:
        case, options = parse_case(row["text"]), {key: row[key] for key in ("jitter", "max_kv_len", "seed")}
        if row["expected"] == "error":
            assert "case 'over': kv_len" in refusal(jitter_kv_lens, case, *options.values())
        else:
            assert [request.kv_len for request in jitter_kv_lens(case, **options).requests] == row["expected"]


def test_the_six_kinds():
    requests = parse_case("8,1@1,1@9,4@9:3,4@9,4@9c").requests
    kinds = [(request.prefix_len, request.is_decode, request.prefix_hit) for request in requests]
    assert kinds == [(0, 0, 0), (0, 0, 0), (8, 1, 0), (5, 1, 0), (5, 0, 1), (5, 0, 0)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("999999999*1", "count must be an integer from 1 to 65,536"),
        ("a=65536*1,1", "add up to 65,537"),
        ("a=0*8", "case 'a': item '0*8': count"),
        ("a=1@2147483648", "kv_len must be"),
        ("a=1@" + "9" * 5000, "kv_len must be"),
        ("a=8@4", "kv_len 4 is below query_len 8"),
        ("a=4@64:2", "num_draft_tokens 2 needs query_len 3"),
        ("a=4:3", "num_draft_tokens needs a prefix"),
        ("a=64c", "chunked needs a prefix"),
        ("a=1@64c", "this is a decode"),
        ("=8", "name must be"),
        ("\udcff=8", "name must be"),
        ("a\n\x1b[2J=x", r"case 'a\n\x1b[2J'"),
        ("\x00" * 9000, "expected [N*]Q[@K][c][:D]"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_case_names_its_fault(text, words):
    assert words in refusal(parse_case, text)


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ("{query_len: true, kv_len: 9}", "query_len must be an integer from 1 to 2,147,483,647, not true"),
        ("{query_len: 1, kv_len: '9'}", "kv_len must be"),
        ("{query_len: 1, kv_len: 9.0}", "kv_len must be"),
        ("{query_len: 1, kv_len: .nan}", "kv_len must be"),
        ("{query_len: 4, kv_len: 4096:3}", "not '4096:3'"),
        ("{query_len: 1, kv_len: " + "9" * 5000 + "}", "kv_len must be"),
        ("{query_len: 1, kv_len: 0x" + "f" * 5000 + "}", "kv_len must be"),
        ("{query_len: 1, kv_len: 9, count: 999999999}", "count must be"),
        ("{query_len: 1, kv_len: 9, count: null}", "count must be"),
        ("{query_len: 2, kv_len: 9, chunked: 'false'}", "chunked must be true or false"),
        ("{query_len: 1, kv_len: 9, kv_len: 10}", "kv_len is given twice"),
        ("{query_len: 1, kvlen: 9}", "unknown key 'kvlen'"),
        ("{query_len: 1}", "kv_len is missing"),
        ("1@9", "expected a mapping"),
        ("&self [*self]", "not a list"),
    ],
    ids=lambda value: value[:45],
)
def test_a_bad_request_names_file_case_and_field(load, request_, words):
    message = refusal(load, one_case(f"{REQUEST}, {request_}"))
    assert "cases.yaml: case 'a': request 2: " in message and words in message


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '{"cases": [], "cases": []}', "cases is given twice"),
        ("a.json", '{"cases": [{"name": null}]}', "case 1: name must be"),
        ("a.json", '{"cases": [{"name": "\\ud800"}]}', "case 1: name must be"),
        ("a.json", '{"cases": [{"name": "a\\nb", "requests": []}]}', r"case 'a\nb': a case needs 1 to"),
        ("a.json", '{"cases": [{"name": 1, "requests": [{"query_len": 1, "kv_len": ' + "9" * 5000 + "}]}]}", "kv_len"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", one_case(), "must end in .yaml"),
        ("a.yaml", "- " * 2000, "nested too deeply"),
        ("a.yaml", "cases: {}", "cases must be a list"),
        ("a.yaml", "cases:\n\t- a", "line 2 column 1"),
        ("a.yaml", "cases: *" + "x" * 5000, "undefined alias"),
        ("a.yaml", "cases: !!bool maybe", "not valid YAML"),
        ("a.yaml", "cases: !!python/name:os.getcwd ''", "not valid YAML"),
        ("a.yaml", "? [1]\n: 2", "not valid YAML"),
        ("a.yaml", "cases: []\n---\ncases: []", "single document"),
        ("a.yaml", one_case(name="a\n  name: b"), "case 1: name is given twice"),
        ("a.yaml", one_case(name="[a]"), "case 1: name must be"),
        ("a.yaml", one_case(name=""), "case 1: name must be"),
        ("a.yaml", b"\x89PNG\r\n\x1a\n", "not Unicode text"),
        ("a.yaml", "cases: \x01", "not valid YAML"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_one_line(load, name, content, words):
    message = refusal(load, content, name)
    assert name in message and words in message


def test_a_path_that_is_no_file(tmp_path):
    assert r"a\nb.json is missing" in refusal(load_cases, tmp_path / "a\nb.json")
    assert f"{tmp_path} cannot be read" in refusal(load_cases, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_from_windows_load(load, encoding):
    as_json = json.dumps({"cases": [{"name": "é", "requests": [{"query_len": 1, "kv_len": 9}]}]}, indent=1)
    for name, text in ("A.YML", one_case(name="é")), ("A.JSON", as_json):
        assert load(text.replace("\n", "\r\n").encode(encoding), name) == [parse_case("é=1@9")]


@pytest.mark.parametrize("name", ["8192", "007", "1.10", "no", "2024-13-45", "4:3"])
def test_a_yaml_name_is_the_text_as_written(load, name):
    assert load(one_case(name=name))[0].name == name


def test_yaml_numbers_are_not_octal(load):
    assert load(one_case("{query_len: 010, kv_len: 8_192, count: 0x10}")) == [parse_case("a=16*10@8192")]


def test_anchors_and_merges_work(load):
    text = one_case(f"&r {REQUEST}, *r, &s {{<<: *r, kv_len: &n 20}}, {{<<: [*s, *r], count: 2}}")
    assert load(text + "- {name: *n, requests: [*r]}") == [parse_case("a=2*1@9,3*1@20"), parse_case("20=1@9")]


def test_aliases_do_not_explode(load):
    def layers(form):
        rows = [f"a{n + 1}: &a{n + 1} " + form % ", ".join([f"*a{n}"] * 9) for n in range(30)]
        return "\n".join([f"a0: &a0 {REQUEST}", *rows, ""])

    assert load(layers("{<<: [%s]}") + one_case("*a30")) == [parse_case("a=1@9")]
    assert "kv_len must be" in refusal(load, layers("[%s]") + one_case("{query_len: 1, kv_len: *a30}"))
    wide = "c: &c {name: a, requests: [{query_len: 1, kv_len: 9, count: 65536}]}\ncases: [" + "*c, " * 1000 + "]"
    assert "more than 4,194,304 requests" in refusal(load, wide)


@pytest.mark.parametrize(("jitter", "seed"), [(1, 0), (-0.1, 0), (float("nan"), 0), (0.5, -1)])
def test_bad_jitter_is_refused(jitter, seed):
    assert "must be at least 0" in refusal(jitter_kv_lens, parse_case("1@9"), jitter, 100, seed)


@seeded
@given(st.text("0123456789*@c:,= \n", max_size=12))
def test_any_text_is_a_case_or_one_line(text):
    try:
        assert parse_case(text).num_tokens > 0
    except BenchError as error:
        assert str(error).isprintable()


@seeded
@given(st.integers(1, 500), st.floats(0, 1, exclude_max=True), st.integers(0, 2**32))
def test_jitter_keeps_each_kind_and_its_bounds(prefix, jitter, seed):
    shapes = [(4, 4), (1, 1 + prefix), (4, 4 + prefix, 3), (4, 4 + prefix), (4, 4 + prefix, 0, True)]
    case = BenchCase("a", tuple(BenchRequest(*shape) for shape in shapes))
    for old, new in zip(case.requests, jitter_kv_lens(case, jitter, 600, seed).requests, strict=True):
        assert (new.query_len, new.is_decode, new.prefix_hit) == (old.query_len, old.is_decode, old.prefix_hit)
        assert new.kv_len <= 600 and abs(new.prefix_len - old.prefix_len) <= jitter * old.prefix_len + 0.5
