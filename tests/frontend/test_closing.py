"""Closing an `LLM` ends every process and thread that it started, and no other's."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rorqual import LLM, SamplingParams
from rorqual.engine.structured_output import StructuredOutputManager
from rorqual.errors import EngineError
from rorqual.frontend import llm as llm_module
from rorqual.text.grammar.threads import GrammarThreadPool
from rorqual.text.grammar.validator import GrammarValidator
from tests.support.servers import wait_until, write_chat_model

OPTIONS = {"device": "cpu", "kv_cache_memory_bytes": "8M", "max_model_len": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def alive():
    return {*threading.enumerate(), *psutil.Process().children(recursive=True)}


def choose(llm, word):
    return llm.generate("a", SamplingParams(structured_outputs={"choice": [word]}))[0].outputs[0].text


@pytest.mark.parametrize("how", ["closed", "dropped", "collected"])
def test_nothing_outlives_it(folder, monkeypatch, how):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")  # so that the progress bars draw
    before = alive()
    llm = LLM(folder, **OPTIONS)
    assert choose(llm, "hello") == "hello"
    assert alive() - before
    if how == "closed":
        llm.close()
    elif how == "dropped":
        del llm
    else:
        llm.cycle = llm
        del llm
        gc.collect()
    assert not alive() - before


def test_closing_one_leaves_another_working(folder):
    before = alive()
    with LLM(folder, **OPTIONS) as kept:
        with LLM(folder, **OPTIONS) as closed:
            assert [choose(llm, "hello") for llm in (kept, closed)] == ["hello"] * 2
        assert choose(kept, "world") == "world"
        with pytest.raises(EngineError, match="closed"):
            choose(closed, "world")
    assert not alive() - before


def test_a_failed_start_closes_the_engine(folder, monkeypatch):
    closed = []
    monkeypatch.setattr(StructuredOutputManager, "close", lambda guides: closed.append(guides))
    monkeypatch.setattr(llm_module, "InputProcessor", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:  # its traceback keeps the LLM alive
        LLM(folder, **OPTIONS)
    assert caught.tb
    assert len(closed) == 1


def test_a_busy_trial_is_killed():
    before = alive()
    trials = GrammarValidator(300, {}, [299])
    with ThreadPoolExecutor(1) as thread:
        costly = thread.submit(trials.validate, "regex", "a?" * 100_000)
        wait_until(lambda: {*psutil.Process().children()} - before)
        trials.close()
        assert str(costly.exception()) == "the engine is closed"
    assert not alive() - before
    with pytest.raises(EngineError, match="closed"):
        trials.validate("regex", "a")


def test_a_pool_can_be_closed_from_its_own_thread():
    """The garbage collector runs on any thread."""
    threads = GrammarThreadPool(1)
    assert threads.submit(threads.close).exception() is None
    threads.close()
