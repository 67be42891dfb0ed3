"""Tests constrained sequences in a long queue: none samples without its bitmasks, and waiting slows no other."""

import sys
from concurrent.futures import Future

import pytest

from rorqual.engine.structured_output import SERVER_MASK_TIMEOUT_S
from rorqual.scheduler.messages import EngineCoreOutput, OutputConstraints
from rorqual.scheduler.waiting import MAX_ADMISSION_CANDIDATES
from rorqual.text.grammar import matcher
from rorqual.text.tokenizer import Tokenizer
from tests.support.checkpoints import write_llama
from tests.support.driving import EngineDriver, start_engine
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_deepseek_tokenizer

THINK_START = 313
THINK_END = 314
CHOICE_GRAMMAR = 'start: "tan" | "ten"'
CHOICE = OutputConstraints(CHOICE_GRAMMAR)
# This grammar fails before its first bitmask, as does one that is too costly for a real vocabulary.
BROKEN = OutputConstraints("start: missing")
ZERO_BUDGET = OutputConstraints(think_end_id=THINK_END, thinking_token_budget=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek_tokenizer(write_llama(tmp_path_factory.mktemp("llama"), vocab_size=VOCAB_SIZE))


@pytest.fixture
def start_driver(folder):
    """A function that starts an engine, which is closed after the test, and returns its driver."""
    cores = []

    def start(mask_timeout_s=None, **options):
        core = start_engine(folder, mask_timeout_s, enforce_eager=True, **options)
        cores.append(core)
        return EngineDriver(core)

    yield start
    for core in cores:
        core.close()


def add_request(driver, prompt, constraints, max_tokens=6):
    return driver.add(prompt, max_tokens, constraints=constraints, stop_token_ids=(EOS,), logprobs=None)


def decode_answers(folder, generations):
    """Returns the set of the generations' texts, without their EOS tokens."""
    tokenizer = Tokenizer(folder)
    return {tokenizer.decode(generation.tokens[:-1]) for generation in generations}


@pytest.mark.parametrize("mask_timeout_s", [None, SERVER_MASK_TIMEOUT_S])
def test_a_sequence_that_moves_up_after_a_failure_still_obeys_its_grammar(start_driver, folder, mask_timeout_s):
    driver = start_driver(mask_timeout_s, max_num_seqs=64)
    broken = add_request(driver, [5] * 4, BROKEN)
    generations = [add_request(driver, [5] * 4, CHOICE) for _ in range(MAX_ADMISSION_CANDIDATES - 1)]
    # This one becomes a candidate when the broken one fails, and is admitted early because its prompt is the shortest.
    generations.append(add_request(driver, [5], CHOICE))
    driver.finish()

    assert decode_answers(folder, generations) <= {"tan", "ten"}
    assert broken.finish_reason == "error"
    assert "structured_outputs failed at the reply's first token" in broken.error


def test_a_sequence_that_moves_up_after_a_failure_still_obeys_its_budget(start_driver):
    driver = start_driver()
    add_request(driver, [5] * 4, BROKEN)
    others = [add_request(driver, [5] * 4, None, max_tokens=1) for _ in range(MAX_ADMISSION_CANDIDATES - 1)]
    last = add_request(driver, [5], ZERO_BUDGET, max_tokens=1)
    driver.step()
    for generation in others:
        driver.core.abort(generation.id)
    driver.finish()
    assert last.tokens == [THINK_END]


def test_the_scheduler_admits_no_constrained_sequence_until_the_manager_resumes_it(start_driver):
    driver = start_driver()
    add_request(driver, [5], CHOICE)
    add_request(driver, [5], ZERO_BUDGET)
    assert driver.core.scheduler.schedule() is None


def test_a_sequence_that_is_preempted_during_its_job_is_paused_wherever_it_waits(start_driver, monkeypatch):
    driver = start_driver(SERVER_MASK_TIMEOUT_S, async_scheduling=False)
    scheduler = driver.core.scheduler
    manager = driver.core.structured_output_manager
    generation = add_request(driver, [5], OutputConstraints('start: "tan" " at "+'))
    monkeypatch.setattr(manager._mask_threads, "submit", lambda *_: Future())  # The job never finishes.
    while not generation.tokens:
        driver.step()

    driver.core.reset_prefix_cache(reset_running_requests=True)
    # With no candidates, the sequence is treated as if it were far back in the waiting queue.
    monkeypatch.setattr(scheduler, "get_admission_candidates", list)
    manager.prepare_step()
    assert scheduler.sequences[generation.id].is_paused


@pytest.mark.parametrize("job_state", ["missing", "cancelled", "failed", "unfinished"])
def test_a_sequence_without_a_successful_job_is_reported_as_late(start_driver, job_state):
    driver = start_driver(SERVER_MASK_TIMEOUT_S)
    manager = driver.core.structured_output_manager
    generation = add_request(driver, [5], CHOICE)
    job = None if job_state == "missing" else Future()
    if job_state == "cancelled":
        job.cancel()
    elif job_state == "failed":
        job.set_exception(ValueError())
    manager._states[generation.id].job = job

    seq_idx = 3
    assert manager.collect_bitmasks({seq_idx: generation.id}).late_seq_indices == [seq_idx]


@pytest.mark.parametrize(
    "constraints",
    [CHOICE, OutputConstraints(think_start_id=THINK_START, think_end_id=THINK_END, thinking_token_budget=4)],
)
def test_a_sequence_that_ends_without_a_token_leaves_no_state(start_driver, constraints):
    driver = start_driver()
    manager = driver.core.structured_output_manager
    generation = add_request(driver, [5], constraints)
    error_output = EngineCoreOutput(
        seq_id=generation.id,
        new_token_ids=[],
        finish_reason="error",
        error="logits are not finite",
        is_model_error=True,
    )
    manager.advance([error_output])
    assert not manager._states


def test_sequences_share_one_compilation_even_if_the_first_is_aborted(start_driver, folder, monkeypatch):
    compiled_grammars = []
    create_matcher = matcher.create_matcher

    def record_and_create_matcher(vocabulary, lark):
        compiled_grammars.append(lark)
        return create_matcher(vocabulary, lark)

    monkeypatch.setattr(matcher, "create_matcher", record_and_create_matcher)
    driver = start_driver(SERVER_MASK_TIMEOUT_S)
    # Joining the characters makes an equal text that is a separate object.
    aborted, *generations = [add_request(driver, [5], OutputConstraints("".join(CHOICE_GRAMMAR))) for _ in range(20)]
    driver.core.structured_output_manager.prepare_step()
    driver.core.abort(aborted.id)
    driver.finish()
    # The grammar also stays cached after its last sequence has finished.
    generations.append(add_request(driver, [5], CHOICE))
    driver.finish()

    assert compiled_grammars == [CHOICE_GRAMMAR]
    assert {generation.finish_reason for generation in generations} == {"stop"}
    assert decode_answers(folder, generations) <= {"tan", "ten"}


def test_the_managers_work_in_a_step_does_not_grow_with_the_queue(start_driver):
    def count_profiler_events(num_waiting):
        driver = start_driver()
        manager = driver.core.structured_output_manager
        for _ in range(num_waiting):
            add_request(driver, [5], CHOICE)
        manager.prepare_step()

        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            manager.prepare_step()
            manager.wait_for_any_job()
        finally:
            sys.setprofile(None)
        return len(events)

    num_events_in_short_queue = count_profiler_events(2 * MAX_ADMISSION_CANDIDATES)
    num_events_in_long_queue = count_profiler_events(8 * MAX_ADMISSION_CANDIDATES)
    assert num_events_in_long_queue < 1.1 * num_events_in_short_queue
