"""Guided sequences in a long queue: none draws without its masks, and waiting costs the others nothing."""

import sys
from concurrent.futures import Future

import pytest

from rorqual.engine import structured_output as guides
from rorqual.scheduler.messages import EngineCoreOutput, OutputConstraints
from rorqual.scheduler.waiting import MAX_ADMISSION_CANDIDATES
from rorqual.text.grammar import matcher as grammar
from rorqual.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.driving import EngineDriver, start_engine
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_deepseek_tokenizer

OPEN, CLOSE = 313, 314
CHOICE = 'start: "tan" | "ten"'
BROKEN = "start: missing"  # fails before its first mask, as one that is too costly for the real vocabulary does


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_tokenizer(checkpoints.write_llama(tmp_path_factory.mktemp("llama"), vocab_size=VOCAB_SIZE))


@pytest.fixture
def drive(folder):
    cores = []

    def drive(patience=None, **options):
        cores.append(start_engine(folder, patience, enforce_eager=True, **options))
        return EngineDriver(cores[-1])

    yield drive
    for core in cores:
        core.close()


def add(driver, prompt, guidance, max_tokens=6, **sampling):
    return driver.add(prompt, max_tokens, guidance=guidance, stop_token_ids=(EOS,), logprobs=None, **sampling)


def text(folder, run):
    return Tokenizer(folder).decode(run.tokens[:-1])


@pytest.mark.parametrize("patience", [None, guides.SERVER_MASK_TIMEOUT_S])
def test_a_failure_moves_up_no_sequence_without_its_masks(drive, folder, patience):
    driver = drive(patience, max_num_seqs=64)
    broken = add(driver, [5] * 4, OutputConstraints(BROKEN))
    runs = [add(driver, [5] * 4, OutputConstraints(CHOICE)) for _ in range(MAX_ADMISSION_CANDIDATES - 1)]
    runs.append(add(driver, [5], OutputConstraints(CHOICE)))  # the shortest prompt is admitted first
    driver.finish()
    tokenizer = Tokenizer(folder)
    assert {tokenizer.decode(run.tokens[:-1]) for run in runs} <= {"tan", "ten"}
    assert broken.finish_reason == "error"
    assert "structured_outputs failed at the reply's first token" in broken.error


def test_a_failure_moves_up_no_sequence_without_its_budget(drive):
    driver = drive()
    add(driver, [5] * 4, OutputConstraints(BROKEN))
    others = [add(driver, [5] * 4, None, 1) for _ in range(MAX_ADMISSION_CANDIDATES - 1)]
    last = add(driver, [5], OutputConstraints(None, CLOSE, 0), 1)
    driver.step()
    for run in others:
        driver.core.abort(run.id)
    driver.finish()
    assert last.tokens == [CLOSE]


def test_the_scheduler_cannot_admit_a_guided_sequence_by_itself(drive):
    driver = drive()
    add(driver, [5], OutputConstraints(CHOICE))
    add(driver, [5], OutputConstraints(None, CLOSE, 0))
    assert driver.core.scheduler.schedule() is None


def test_one_that_is_preempted_during_its_job_is_paused_wherever_it_waits(drive, monkeypatch):
    driver = drive(guides.SERVER_MASK_TIMEOUT_S, async_scheduling=False)
    run = add(driver, [5], OutputConstraints('start: "tan" " at "+'))
    monkeypatch.setattr(driver.core.structured_output_manager._mask_threads, "submit", lambda *_: Future())
    while not run.tokens:
        driver.step()
    driver.core.reset_prefix_cache(reset_running_requests=True)
    monkeypatch.setattr(driver.core.scheduler, "get_admission_candidates", list)  # as if it were far back in the queue
    driver.core.structured_output_manager.prepare_step()
    assert driver.core.scheduler.sequences[run.id].is_paused


@pytest.mark.parametrize("state", ["missing", "cancelled", "failed", "unfinished"])
def test_a_row_without_a_finished_job_draws_nothing(drive, state):
    driver = drive(guides.SERVER_MASK_TIMEOUT_S)
    run = add(driver, [5], OutputConstraints(CHOICE))
    job = Future()
    if state == "cancelled":
        job.cancel()
    elif state == "failed":
        job.set_exception(ValueError())
    driver.core.structured_output_manager._states[run.id].job = None if state == "missing" else job
    assert driver.core.structured_output_manager.collect_bitmasks({3: run.id}).late_seq_indices == [3]


@pytest.mark.parametrize("guidance", [OutputConstraints(CHOICE), OutputConstraints(None, CLOSE, 4, OPEN)])
def test_a_sequence_may_end_without_a_token(drive, guidance):
    driver = drive()
    run = add(driver, [5], guidance)
    driver.core.structured_output_manager.advance(
        [EngineCoreOutput(run.id, [], "error", error="logits are not finite", is_model_error=True)]
    )
    assert not driver.core.structured_output_manager._states


def test_sequences_share_a_grammar_and_outlive_each_others_aborts(drive, folder, monkeypatch):
    compiled = []
    new_matcher = grammar.create_matcher
    monkeypatch.setattr(grammar, "create_matcher", lambda *given: compiled.append(given[1]) or new_matcher(*given))
    driver = drive(guides.SERVER_MASK_TIMEOUT_S)
    runs = [add(driver, [5], OutputConstraints("".join(CHOICE))) for _ in range(20)]  # equal texts, as separate objects
    driver.core.structured_output_manager.prepare_step()
    driver.core.abort(runs[0].id)
    driver.finish()
    runs.append(add(driver, [5], OutputConstraints(CHOICE)))
    driver.finish()
    assert compiled == [CHOICE]
    assert all(run.finish_reason == "stop" for run in runs[1:])
    assert text(folder, runs[-1]) in ("tan", "ten")


def test_a_steps_work_on_guides_does_not_grow_with_the_queue(drive):
    def calls_with(waiters):
        driver = drive()
        for _ in range(waiters):
            add(driver, [5], OutputConstraints(CHOICE))
        driver.core.structured_output_manager.prepare_step()
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            driver.core.structured_output_manager.prepare_step()
            driver.core.structured_output_manager.wait_for_any_job()
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_with(8 * MAX_ADMISSION_CANDIDATES) < 1.1 * calls_with(2 * MAX_ADMISSION_CANDIDATES)
