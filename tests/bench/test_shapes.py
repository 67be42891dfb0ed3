"""Tests the grammar of benchmark cases, their files and their jitter, partly against vLLM's recorded outputs."""

import json
from dataclasses import asdict
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.bench.shapes import BenchCase, BenchRequest, jitter_kv_lens, load_cases, parse_case
from rorqual.errors import BenchError
from tests.support.golden import DATA

REQUEST_YAML = "{query_len: 1, kv_len: 9}"
deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.fixture
def vllm_outputs():
    """vLLM's recorded output for each input. A row with a `quirk` is doubtful input, which vLLM accepts."""
    return json.loads((DATA / "bench-shapes.json").read_text())


@pytest.fixture
def load_file(tmp_path):
    """Returns a function that saves text or bytes as a case file, and loads it."""

    def load(content, file_name="cases.yaml"):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_cases(str(path))

    return load


def summarize_case(case):
    """Returns a case in the form of the recorded outputs, in which consecutive identical requests have a count."""
    requests = []
    for request, repeats in groupby(case.requests):
        derived = {"count": len(list(repeats)), "is_decode": request.is_decode, "prefix_hit": request.prefix_hit}
        requests.append(asdict(request) | derived)
    return {"name": case.name, "num_tokens": case.num_tokens, "requests": requests}


def get_error(function, *args, **kwargs):
    """Returns the message of the `BenchError` that a call raises, which must be one short, printable line."""
    with pytest.raises(BenchError) as caught:
        function(*args, **kwargs)
    message = str(caught.value)
    assert message.isprintable()
    assert len(message) <= 500
    return message


def format_case_file(requests=REQUEST_YAML, name="a"):
    return f"cases:\n- name: {name}\n  requests: [{requests}]\n"


def format_nested_aliases(template):
    """Returns YAML whose anchor `a30` stands for 9**30 requests. Each level is `template` around nine aliases."""
    lines = [f"a0: &a0 {REQUEST_YAML}"]
    for level in range(1, 31):
        aliases = ", ".join([f"*a{level - 1}"] * 9)
        lines.append(f"a{level}: &a{level} {template % aliases}")
    return "\n".join(lines) + "\n"


def test_case_strings_agree_with_vllm(vllm_outputs):
    for row in vllm_outputs["parse"]:
        if row["expected"] == "error" or row.get("quirk"):
            assert get_error(parse_case, row["text"]).startswith("case '")
        else:
            assert summarize_case(parse_case(row["text"])) == row["expected"]


def test_case_files_agree_with_vllm(vllm_outputs, load_file):
    for row in vllm_outputs["files"]:
        file_name = row["filename"]
        content = row["content"]
        # rorqual refuses vLLM's quirks, but allows two cases with one name, and an extension in upper case.
        is_refused_quirk = row.get("quirk") and file_name != "same-name.json"
        if file_name == "upper.YAML":
            assert load_file(content, file_name) == [parse_case("a=1@2")]
        elif row["expected"] == "error" or is_refused_quirk:
            assert file_name in get_error(load_file, content, file_name)
        else:
            assert [summarize_case(case) for case in load_file(content, file_name)] == row["expected"]


def test_jitter_agrees_with_vllm(vllm_outputs):
    for row in vllm_outputs["jitter"]:
        case = parse_case(row["text"])
        options = {key: row[key] for key in ("jitter", "max_kv_len", "seed")}
        if row["expected"] == "error":
            assert "case 'over': kv_len" in get_error(jitter_kv_lens, case, **options)
        else:
            assert [request.kv_len for request in jitter_kv_lens(case, **options).requests] == row["expected"]


@pytest.mark.parametrize(
    ("text", "prefix_len", "is_decode", "prefix_hit"),
    [
        pytest.param("8", 0, False, False, id="prefill"),
        pytest.param("1@1", 0, False, False, id="prefill of one token"),
        pytest.param("1@9", 8, True, False, id="decode"),
        pytest.param("4@9:3", 5, True, False, id="decode with drafts"),
        pytest.param("4@9", 5, False, True, id="prefill after a prefix hit"),
        pytest.param("4@9c", 5, False, False, id="later chunk of a prefill"),
    ],
)
def test_each_kind_of_request_is_recognized(text, prefix_len, is_decode, prefix_hit):
    [request] = parse_case(text).requests
    assert request.prefix_len == prefix_len
    assert request.is_decode == is_decode
    assert request.prefix_hit == prefix_hit


@pytest.mark.parametrize(
    ("text", "message"),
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
def test_a_bad_case_names_its_fault(text, message):
    assert message in get_error(parse_case, text)


@pytest.mark.parametrize(
    ("bad_request", "message"),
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
def test_a_bad_request_names_its_file_case_and_field(load_file, bad_request, message):
    error = get_error(load_file, format_case_file(f"{REQUEST_YAML}, {bad_request}"))
    assert "cases.yaml: case 'a': request 2: " in error
    assert message in error


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.json", '{"cases": [], "cases": []}', "cases is given twice"),
        ("a.json", '{"cases": [{"name": null}]}', "case 1: name must be"),
        ("a.json", '{"cases": [{"name": "\\ud800"}]}', "case 1: name must be"),
        ("a.json", '{"cases": [{"name": "a\\nb", "requests": []}]}', r"case 'a\nb': a case needs 1 to"),
        ("a.json", '{"cases": [{"name": 1, "requests": [{"query_len": 1, "kv_len": ' + "9" * 5000 + "}]}]}", "kv_len"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", format_case_file(), "must end in .yaml"),
        ("a.yaml", "- " * 2000, "nested too deeply"),
        ("a.yaml", "cases: {}", "cases must be a list"),
        ("a.yaml", "cases:\n\t- a", "line 2 column 1"),
        ("a.yaml", "cases: *" + "x" * 5000, "undefined alias"),
        ("a.yaml", "cases: !!bool maybe", "not valid YAML"),
        ("a.yaml", "cases: !!python/name:os.getcwd ''", "not valid YAML"),
        ("a.yaml", "? [1]\n: 2", "not valid YAML"),
        ("a.yaml", "cases: []\n---\ncases: []", "single document"),
        ("a.yaml", format_case_file(name="a\n  name: b"), "case 1: name is given twice"),
        ("a.yaml", format_case_file(name="[a]"), "case 1: name must be"),
        ("a.yaml", format_case_file(name=""), "case 1: name must be"),
        ("a.yaml", b"\x89PNG\r\n\x1a\n", "not Unicode text"),
        ("a.yaml", "cases: \x01", "not valid YAML"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_named_in_one_line(load_file, file_name, content, message):
    error = get_error(load_file, content, file_name)
    assert file_name in error
    assert message in error


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    assert r"a\nb.json is missing" in get_error(load_cases, tmp_path / "a\nb.json")
    assert f"{tmp_path} cannot be read" in get_error(load_cases, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_that_windows_tools_saved_load(load_file, encoding):
    text_by_file_name = {
        "A.YML": format_case_file(name="é"),
        "A.JSON": json.dumps({"cases": [{"name": "é", "requests": [{"query_len": 1, "kv_len": 9}]}]}, indent=1),
    }
    for file_name, text in text_by_file_name.items():
        content = text.replace("\n", "\r\n").encode(encoding)
        assert load_file(content, file_name) == [parse_case("é=1@9")]


@pytest.mark.parametrize("name", ["8192", "007", "1.10", "no", "2024-13-45", "4:3"])
def test_a_yaml_name_is_the_text_as_written(load_file, name):
    [case] = load_file(format_case_file(name=name))
    assert case.name == name


def test_yaml_numbers_are_not_octal(load_file):
    text = format_case_file("{query_len: 010, kv_len: 8_192, count: 0x10}")
    assert load_file(text) == [parse_case("a=16*10@8192")]


def test_yaml_anchors_and_merges_work(load_file):
    text = format_case_file(f"&r {REQUEST_YAML}, *r, &s {{<<: *r, kv_len: &n 20}}, {{<<: [*s, *r], count: 2}}")
    text += "- {name: *n, requests: [*r]}"
    assert load_file(text) == [parse_case("a=2*1@9,3*1@20"), parse_case("20=1@9")]


def test_yaml_aliases_are_not_expanded_without_bound(load_file):
    nested_merges = format_nested_aliases("{<<: [%s]}") + format_case_file("*a30")
    assert load_file(nested_merges) == [parse_case("a=1@9")]

    nested_lists = format_nested_aliases("[%s]") + format_case_file("{query_len: 1, kv_len: *a30}")
    assert "kv_len must be" in get_error(load_file, nested_lists)

    large_case = "c: &c {name: a, requests: [{query_len: 1, kv_len: 9, count: 65536}]}\n"
    repeated_large_case = large_case + "cases: [" + "*c, " * 1000 + "]"
    assert "more than 4,194,304 requests" in get_error(load_file, repeated_large_case)


@pytest.mark.parametrize(("jitter", "seed"), [(1, 0), (-0.1, 0), (float("nan"), 0), (0.5, -1)])
def test_a_bad_jitter_or_seed_is_refused(jitter, seed):
    error = get_error(jitter_kv_lens, parse_case("1@9"), jitter=jitter, max_kv_len=100, seed=seed)
    assert "must be at least 0" in error


@deterministic
@given(st.text("0123456789*@c:,= \n", max_size=12))
def test_any_text_is_a_case_or_a_printable_error(text):
    try:
        assert parse_case(text).num_tokens > 0
    except BenchError as error:
        assert str(error).isprintable()


@deterministic
@given(st.integers(1, 500), st.floats(0, 1, exclude_max=True), st.integers(0, 2**32))
def test_jitter_keeps_each_kind_of_request_and_stays_in_bounds(prefix_len, jitter, seed):
    requests = (
        BenchRequest(query_len=4, kv_len=4),
        BenchRequest(query_len=1, kv_len=1 + prefix_len),
        BenchRequest(query_len=4, kv_len=4 + prefix_len, num_draft_tokens=3),
        BenchRequest(query_len=4, kv_len=4 + prefix_len),
        BenchRequest(query_len=4, kv_len=4 + prefix_len, chunked=True),
    )
    jittered_case = jitter_kv_lens(BenchCase("a", requests), jitter, max_kv_len=600, seed=seed)
    for original, jittered in zip(requests, jittered_case.requests, strict=True):
        assert jittered.query_len == original.query_len
        assert jittered.is_decode == original.is_decode
        assert jittered.prefix_hit == original.prefix_hit
        assert jittered.kv_len <= 600
        assert abs(jittered.prefix_len - original.prefix_len) <= jitter * original.prefix_len + 0.5
