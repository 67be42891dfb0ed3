"""Tests that `rorqual check` passes a correct server, and names what a broken one gets wrong."""

import os
import re

import pytest

from tests.support.checkpoints import write_deepseek_chat
from tests.support.cli import run_cli
from tests.support.scripted import run_scripted_server
from tests.support.servers import run_server

ALL_KINDS = {"generation", "concurrency", "retrieval", "prefix", "tools"}

# Python imports this into both of the server's processes. The file named `fault` beside it chooses the fault, if any.
FAULT_INJECTION = """
from hashlib import sha256
from pathlib import Path

from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.sequence import Sequence

read_fault = Path(__file__).with_name("fault").read_text
real_find_longest_hit = KVCacheManager.find_longest_hit
real_update_unit_hashes = Sequence.update_unit_hashes

def find_longest_hit(self, seq):
    hit = real_find_longest_hit(self, seq)
    if read_fault() != "hit repeats its first page":
        return hit
    return hit._replace(full_pages=hit.full_pages[:1] * len(hit.full_pages))

def update_unit_hashes(self, unit):
    if read_fault() != "hashes ignore the tokens":
        return real_update_unit_hashes(self, unit)
    self.unit_hashes = [sha256(self.prompt.salt_hash + b"%d" % i).digest() for i in range(self.num_tokens // unit)]

KVCacheManager.find_longest_hit = find_longest_hit
Sequence.update_unit_hashes = update_unit_hashes
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_deepseek_chat(tmp_path_factory.mktemp("v4"), "v4")
    with run_scripted_server(folder, max_model_len=140_000) as server:
        yield server


@pytest.fixture
def run_check(capsys):
    """Returns a function that runs some kinds of check, and gives the exit status and each row's text by its title."""

    def run(url, kinds=ALL_KINDS):
        status = run_cli("check", "--url", url, *(f"--skip={kind}" for kind in ALL_KINDS - kinds))
        rows = re.findall(r"^(.{24})(pass|FAIL|skip) +[\d.]+  (?!--skip)(.*)", capsys.readouterr().out, re.MULTILINE)
        return status, {title.strip(): f"{result}: {detail}" for title, result, detail in rows}

    return run


def get_failed_titles(rows):
    return [title for title, row in rows.items() if row.startswith("FAIL")]


def format_tool_call(is_string):
    """Returns DeepSeek V4's reply that calls the check's tool for locker 17, as a string or as an integer."""
    return (
        'Why.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get_locker_code">\n'
        f'<｜DSML｜parameter name="locker" string="{str(is_string).lower()}">17</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    )


@pytest.mark.slow
def test_a_trained_model_passes_until_its_prefix_cache_is_broken(run_check, smollm2, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT_INJECTION)
    fault_path = tmp_path / "fault"
    fault_path.touch()
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": python_path}

    with run_server(smollm2, "--max-model-len", 384, "--kv-cache-memory-bytes", "128M", env=env) as server:
        status, rows = run_check(server.http.base_url)
        assert [row.partition(":")[0] for row in rows.values()] == ["pass"] * 7, rows
        assert status == 0

        catching_check_by_fault = {"hashes ignore the tokens": "branch", "hit repeats its first page": "prefix reuse"}
        for fault, catching_check in catching_check_by_fault.items():
            fault_path.write_text(fault)
            status, rows = run_check(server.http.base_url, {"prefix"})
            assert catching_check in get_failed_titles(rows), rows
            assert status == 1


def test_retrieval_goes_up_to_131072_tokens(run_check, server):
    # The first two requests only count tokens.
    server.set_replies("", "", "walrus", "pumpkin", "violin", "lantern", "I forget.\x1b[2J")
    status, rows = run_check(server.url, {"retrieval"})

    assert status == 1
    assert len(rows) == 5
    assert get_failed_titles(rows) == ["retrieval at 131,072"]
    assert r"expected cactus, got 'I forget.\x1b[2J'" in rows["retrieval at 131,072"]
    assert 130_800 < len(server.last_request.prompt_token_ids) <= 131_072 - server.last_sampling_params.max_tokens
    assert server.last_prompt.count("cactus") == 1


def test_a_stale_answer_and_a_cache_that_never_hits_both_fail(run_check, server):
    server.set_replies("", "", "walrus", "pumpkin", "walrus", "walrus", "lantern")
    status, rows = run_check(server.url, {"prefix"})

    assert status == 1
    assert get_failed_titles(rows) == ["prefix reuse", "extension"]
    assert "right answer, but only 3 of" in rows["prefix reuse"]
    assert "expected violin" in rows["extension"]


def test_concurrent_requests_that_get_each_others_answers_fail(run_check, server):
    server.set_replies(*["walrus"] * 8)
    _, rows = run_check(server.url, {"concurrency"})
    assert get_failed_titles(rows) == ["8 at once"]


def test_a_voluntary_tool_call_passes_and_its_reasoning_is_sent_back(run_check, server):
    server.set_replies(format_tool_call(is_string=False), "</think>It is cactus.")
    status, rows = run_check(server.url, {"tools"})

    assert status == 0
    assert rows["tool round trip"].startswith("pass: called by choice")
    assert "<think>Why.</think>" in server.last_prompt
    assert "<tool_result>cactus" in server.last_prompt


def test_a_model_that_answers_in_prose_is_forced_to_call(run_check, server):
    server.set_replies("</think>No.", format_tool_call(is_string=False), "</think>cactus")
    status, rows = run_check(server.url, {"tools"})

    assert status == 0
    assert rows["tool round trip"].startswith("pass: called only when forced")


@pytest.mark.parametrize(
    ("replies", "expected_row"),
    [
        ([format_tool_call(is_string=False), "</think>It is 1234."], "FAIL: expected cactus"),
        ([format_tool_call(is_string=True)], "FAIL: expected an id and get_locker_code for locker 17"),
        (["</think>｜DSML｜invoke get_locker_code 17"], "FAIL: expected one call"),
    ],
    ids=["result ignored", "argument of the wrong type", "markup leaked"],
)
def test_a_broken_tool_round_trip_fails(run_check, server, replies, expected_row):
    server.set_replies(*replies)
    status, rows = run_check(server.url, {"tools"})

    assert status == 1
    assert rows["tool round trip"].startswith(expected_row)
