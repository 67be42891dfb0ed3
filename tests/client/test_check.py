"""`rorqual check` passes a sound server, and names what a broken one gets wrong."""

import os
import re

import pytest

from rorqual.cli.main import main
from tests.support.checkpoints import write_deepseek_chat
from tests.support.driving import EXHAUSTIVE
from tests.support.scripted import run_scripted_server
from tests.support.servers import run_server

# Python imports this into both of the server's processes. The file beside it names the fault, if any.
SABOTAGE = """
from hashlib import sha256
from pathlib import Path
from rorqual.scheduler.allocator import Allocator
from rorqual.scheduler.sequence import Sequence

fault = Path(__file__).with_name("fault").read_text
find, hash_units = Allocator.find, Sequence.hash_units

def first_page(self, sequence):
    hit = find(self, sequence)
    return hit._replace(whole_pages=hit.whole_pages[:1] * len(hit.whole_pages)) if fault() == "wrong pages" else hit

def blind_hashes(self, unit):
    if fault() != "blind hashes":
        return hash_units(self, unit)
    self.hashes = [sha256(self.prompt.salt + b"%d" % index).digest() for index in range(self.length // unit)]

Allocator.find, Sequence.hash_units = first_page, blind_hashes
"""
KINDS = {"generation", "concurrency", "retrieval", "prefix", "tools"}


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(url, only=KINDS):
        status = main(["check", "--url", str(url), *(f"--skip={kind}" for kind in KINDS - only)])
        rows = re.findall(r"^(.{24})(pass|FAIL|skip) +[\d.]+  (?!--skip)(.*)", capsys.readouterr().out, re.MULTILINE)
        return status, {title.strip(): f"{result}: {detail}" for title, result, detail in rows}

    return run


def failed(rows):
    return [title for title, row in rows.items() if row.startswith("FAIL")]


@pytest.mark.slow
def test_a_trained_model_passes_until_its_prefix_cache_is_broken(check, smollm2, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    (fault := tmp_path / "fault").touch()
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])}
    with run_server(smollm2, "--max-model-len", 384, "--kv-cache-memory-bytes", "128M", env=env) as server:
        status, rows = check(server.http.base_url)
        assert status == 0 and [row[:4] for row in rows.values()] == ["pass"] * 7, rows

        for name, caught_by in [("blind hashes", "branch"), ("wrong pages", "prefix reuse")][: 1 + EXHAUSTIVE]:
            fault.write_text(name)
            status, rows = check(server.http.base_url, {"prefix"})
            assert status == 1 and caught_by in failed(rows), rows


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_scripted_server(write_deepseek_chat(tmp_path_factory.mktemp("v4"), "v4"), max_model_len=140_000) as server:
        yield server


def test_retrieval_goes_up_to_131072_tokens(check, server):
    server.set_replies("", "", "walrus", "pumpkin", "violin", "lantern", "I forget.\x1b[2J")
    status, rows = check(server.url, {"retrieval"})
    assert (status, failed(rows), len(rows)) == (1, ["retrieval at 131,072"], 5)
    assert r"expected cactus, got 'I forget.\x1b[2J'" in rows["retrieval at 131,072"]
    assert 130_800 < len(server.received_requests[-1].prompt_token_ids) <= 131_072 - server.sampling.max_tokens
    assert server.prompt.count("cactus") == 1


def test_a_stale_answer_and_a_cache_that_never_hits_fail(check, server):
    server.set_replies("", "", "walrus", "pumpkin", "walrus", "walrus", "lantern")
    status, rows = check(server.url, {"prefix"})
    assert (status, failed(rows)) == (1, ["prefix reuse", "extension"])
    assert "right answer, but only 3 of" in rows["prefix reuse"] and "expected violin" in rows["extension"]


def test_answers_that_cross_fail(check, server):
    server.set_replies(*["walrus"] * 8)
    assert failed(check(server.url, {"concurrency"})[1]) == ["8 at once"]


CALL = (
    'Why.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get_locker_code">\n'
    '<｜DSML｜parameter name="locker" string="{}">17</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
)


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ((CALL.format("false"), "</think>It is cactus."), "pass: called by choice"),
        (("</think>No.", CALL.format("false"), "</think>cactus"), "pass: called only when forced"),
        ((CALL.format("false"), "</think>It is 1234."), "FAIL: expected cactus"),
        ((CALL.format("true"),), "FAIL: expected an id and get_locker_code for locker 17"),
        (("</think>｜DSML｜invoke get_locker_code 17",), "FAIL: expected one call"),
    ],
)
def test_tool_round_trip(check, server, replies, expected):
    server.set_replies(*replies)
    status, rows = check(server.url, {"tools"})
    assert rows["tool round trip"].startswith(expected) and status == expected.startswith("FAIL")
    if "by choice" in expected:
        assert "<think>Why.</think>" in server.prompt and "<tool_result>cactus" in server.prompt
