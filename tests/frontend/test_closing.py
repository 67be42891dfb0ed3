"""Tests that closing an `LLM` ends every process and thread that it started, and none of another `LLM`."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

from rorqual import LLM, SamplingParams
from rorqual.engine.structured_output import StructuredOutputManager
from rorqual.errors import EngineError
from rorqual.text.grammar.threads import GrammarThreadPool
from rorqual.text.grammar.validator import GrammarValidator
from tests.support.servers import wait_until, write_chat_model

OPTIONS = {"device": "cpu", "kv_cache_memory_bytes": "8M", "max_model_len": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def find_threads_and_processes():
    return {*threading.enumerate(), *psutil.Process().children(recursive=True)}


def generate_with_grammar(llm, word):
    """Forces the model to generate `word`, which starts the threads and processes that grammars need."""
    [output] = llm.generate("a", SamplingParams(structured_outputs={"choice": [word]}))
    return output.outputs[0].text


@pytest.mark.parametrize("ending", ["closed", "dropped", "collected"])
def test_no_thread_or_process_outlives_the_llm(folder, monkeypatch, ending):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")  # This makes the progress bars start their threads.
    initial = find_threads_and_processes()
    llm = LLM(folder, **OPTIONS)
    assert generate_with_grammar(llm, "hello") == "hello"
    assert find_threads_and_processes() - initial

    if ending == "closed":
        llm.close()
    elif ending == "dropped":
        del llm
    else:
        llm.reference_cycle = llm
        del llm
        gc.collect()
    assert not find_threads_and_processes() - initial


def test_closing_one_llm_leaves_another_working(folder):
    initial = find_threads_and_processes()
    with LLM(folder, **OPTIONS) as open_llm:
        with LLM(folder, **OPTIONS) as closed_llm:
            assert generate_with_grammar(open_llm, "hello") == "hello"
            assert generate_with_grammar(closed_llm, "hello") == "hello"

        assert generate_with_grammar(open_llm, "world") == "world"
        with pytest.raises(EngineError, match="closed"):
            generate_with_grammar(closed_llm, "world")
    assert not find_threads_and_processes() - initial


def test_a_failed_start_closes_the_engine(folder, monkeypatch):
    close = Mock()
    monkeypatch.setattr(StructuredOutputManager, "close", close)
    monkeypatch.setattr("rorqual.frontend.llm.InputProcessor", Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError) as exc_info:
        LLM(folder, **OPTIONS)

    # The traceback still references the LLM, so it cannot be a finalizer that closed the engine.
    assert exc_info.tb
    close.assert_called_once()


def test_closing_the_validator_kills_a_busy_process():
    initial = find_threads_and_processes()
    validator = GrammarValidator(vocab_size=300, added_tokens={}, eos_token_ids=[299])
    with ThreadPoolExecutor(1) as pool:
        slow_validation = pool.submit(validator.validate, "regex", "a?" * 100_000)
        wait_until(lambda: set(psutil.Process().children()) - initial)
        validator.close()
        assert str(slow_validation.exception()) == "the engine is closed"

    assert not find_threads_and_processes() - initial
    with pytest.raises(EngineError, match="closed"):
        validator.validate("regex", "a")


def test_a_thread_pool_can_be_closed_from_its_own_thread():
    # The garbage collector can close a pool from any thread.
    pool = GrammarThreadPool(1)
    assert pool.submit(pool.close).exception() is None
    pool.close()
