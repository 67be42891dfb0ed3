"""Tests grammars and thinking budgets in the step loop, against a list of every answer that the grammar allows.

A *draft rule* is a function from the position of the token that has just been sampled to the number of scripted drafts
after it that are right.
"""

import random
import threading
from concurrent.futures import Future
from functools import cache
from itertools import product

import pytest

from rorqual.engine.grammar_cache import GrammarCache
from rorqual.engine.grammar_state import MAX_MASK_TIME_S, GrammarState
from rorqual.engine.structured_output import SERVER_MASK_TIMEOUT_S
from rorqual.scheduler.messages import OutputConstraints
from rorqual.sizes import round_up
from rorqual.text.grammar.matcher import is_token_allowed
from rorqual.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.drafts import assert_same_generations, run_requests, start_engine_with_scripted_drafts
from tests.support.driving import EngineDriver, generate, random_prompt, start_engine, start_engine_with_graphs
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_deepseek_tokenizer
from tests.support.variants import slow

# The Llama has more logits than the tokenizer has tokens, and their number is not a multiple of a bitmask's word.
LLAMA_VOCAB_SIZE = VOCAB_SIZE + 14
THINK_START = 313
THINK_END = 314
DSML = 315
NUM_SPECULATIVE_TOKENS = 4

GRAMMAR = 'start: word (" at " word){1,2}\nword: "tan" | "ten é" | "tent" | "</"'
WORDS = ("tan", "ten é", "tent", "</")
ALL_ANSWERS = [" at ".join(words).encode() for num_words in (2, 3) for words in product(WORDS, repeat=num_words)]
MAX_TOKEN_BYTES = 8

# These are indices into the list of `build_mixed_requests`.
UNCONSTRAINED_REQUEST = 1
LONG_BUDGET_REQUEST = 7


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Maps each model's name to its folder and its speculative decoding method."""
    llama = checkpoints.write_llama(tmp_path_factory.mktemp("llama"), vocab_size=LLAMA_VOCAB_SIZE)
    write_deepseek_tokenizer(llama)
    added_token_ids = Tokenizer(llama).added_token_ids
    assert added_token_ids["<think>"] == THINK_START
    assert added_token_ids["</think>"] == THINK_END
    assert added_token_ids["｜DSML｜"] == DSML

    # With this window and four drafts, DeepSeek's rings have no slot to spare.
    window = {"sliding_window": 28}
    v4 = checkpoints.write_deepseek_chat(tmp_path_factory.mktemp("v4"), **checkpoints.MTP | window)
    v41 = checkpoints.write_deepseek_chat(tmp_path_factory.mktemp("v41"), "v4.1", **checkpoints.DSPARK_V41 | window)
    return {"llama": (llama, "ngram"), "v4": (v4, "mtp"), "v41": (v41, "dspark")}


@pytest.fixture(scope="module")
def llama_folder(models):
    folder, _ = models["llama"]
    return folder


@pytest.fixture(scope="module")
def get_baseline(models):
    """A function that returns a model's generations for the mixed requests, with no drafts, graphs or overlap."""

    @cache
    def get_generations(model):
        folder, _ = models[model]
        options = engine_options(model, enforce_eager=True, async_scheduling=False, max_num_seqs=10)
        return run_requests(start_engine(folder, **options), build_mixed_requests(model))

    return get_generations


def engine_options(model, **overrides):
    return {"max_logprobs": LLAMA_VOCAB_SIZE, "block_size": 4 if model == "llama" else 128} | overrides


def request_options(model, constraints, max_tokens=40, **sampling):
    """Returns the arguments of `EngineDriver.add` for a request that reports its whole distribution."""
    return {
        "constraints": constraints,
        "max_tokens": max_tokens,
        "stop_token_ids": (EOS,),
        "logprobs": LLAMA_VOCAB_SIZE if model == "llama" else VOCAB_SIZE,
        **sampling,
    }


def build_mixed_requests(model):
    """Returns ten pairs of a prompt and its options, with and without a grammar, a budget and reasoning.

    The first eight are greedy, and their budgets end the reasoning at every offset in a step's drafts. The last two
    sample, and a logit bias lets their reasoning end by itself.
    """
    no_eos = {EOS: -100.0}
    all_options = [
        request_options(model, OutputConstraints(GRAMMAR)),
        request_options(model, None, max_tokens=25, logit_bias=no_eos),
    ]
    for budget in (0, 2, 8, 14):
        constraints = OutputConstraints(GRAMMAR, THINK_END, thinking_token_budget=budget)
        all_options.append(request_options(model, constraints, logit_bias=no_eos))
    for budget in (1, 17):
        constraints = OutputConstraints(think_end_id=THINK_END, thinking_token_budget=budget)
        all_options.append(request_options(model, constraints, max_tokens=22, logit_bias=no_eos))
    sampled_options = request_options(
        model,
        OutputConstraints(GRAMMAR, THINK_END),
        max_tokens=60,
        logit_bias=no_eos | {THINK_END: 3.0},
        temperature=1.0,
        top_k=40,
        frequency_penalty=0.5,
        is_draft_invariant=True,
    )
    all_options += [sampled_options] * 2
    return [(random_prompt(30 + 3 * seed, seed), options) for seed, options in enumerate(all_options)]


def find_allowed_answer_tokens(answer, token_bytes):
    """Returns the tokens that extend `answer` toward one of `ALL_ANSWERS`, or only EOS if there are none."""
    suffixes = [text[len(answer) :] for text in ALL_ANSWERS if text.startswith(answer)]
    next_bytes = {suffix[:length] for suffix in suffixes for length in range(1, MAX_TOKEN_BYTES + 1)}
    return {token for token, spelling in enumerate(token_bytes) if spelling in next_bytes} or {EOS}


def assert_obeys_constraints(tokenizer, generation, constraints, is_greedy):
    """Checks that each token was allowed and, if sampling was greedy, that it was the likeliest allowed token."""
    token_bytes = [tokenizer.token_bytes(token) for token in range(VOCAB_SIZE)]
    is_reasoning = constraints.think_end_id is not None
    answer = b""
    for index, (token, logprobs) in enumerate(zip(generation.tokens, generation.logprobs.tolist(), strict=True)):
        allowed_tokens = set(range(len(logprobs))) - {EOS}
        may_end = answer in ALL_ANSWERS
        if is_reasoning:
            if index == constraints.thinking_token_budget:
                allowed_tokens = {THINK_END}
            is_reasoning = token != THINK_END
        elif constraints.grammar:
            allowed_tokens = find_allowed_answer_tokens(answer, token_bytes)
            answer += token_bytes[token]

        assert token in allowed_tokens or (token == EOS and may_end)
        if is_greedy:
            assert logprobs[token] >= max(logprobs[other] for other in allowed_tokens)
    assert not is_reasoning
    assert generation.finish_reason == ("stop" if constraints.grammar else "length")


def record_bitmasks(core):
    """Returns a list that receives the step number and the `GrammarBitmasks` of each step that collects them."""
    manager = core.structured_output_manager
    collect_bitmasks = manager.collect_bitmasks
    recorded = []

    def collect_and_record(constrained_seqs):
        bitmasks = collect_bitmasks(constrained_seqs)
        recorded.append((core.get_scheduler_stats().steps, bitmasks))
        return bitmasks

    manager.collect_bitmasks = collect_and_record
    return recorded


class DelayingThreadPool:
    """Replaces an engine's bitmask threads. It runs each job either at once, or a random number of steps later."""

    def __init__(self, core):
        self._rng = random.Random(0)
        self._jobs = []  # Each job is the number of the step before which it runs, its future, and its call.
        self._num_steps = 0
        self._recorded_bitmasks = record_bitmasks(core)
        self._real_step = core.step
        core.step = self._step
        core.structured_output_manager._mask_threads = self
        core.structured_output_manager.wait_for_any_job = lambda: None

    @property
    def num_late_bitmasks(self):
        return sum(len(bitmasks.late_seq_indices) for _, bitmasks in self._recorded_bitmasks)

    def submit(self, function, *arguments):
        future = Future()
        delay = self._rng.choice([0, 0, 1, 2, 4])
        self._jobs.append((self._num_steps + delay, future, lambda: function(*arguments)))
        self._run_due_jobs()
        return future

    def close(self):
        self._jobs = []

    def _step(self):
        self._num_steps += 1
        self._run_due_jobs()
        return self._real_step()

    def _run_due_jobs(self):
        later_jobs = []
        for due_step, future, call in self._jobs:
            if due_step > self._num_steps:
                later_jobs.append((due_step, future, call))
            elif future.set_running_or_notify_cancel():
                future.set_result(call())
        self._jobs = later_jobs


@pytest.mark.parametrize("model", ["llama", "v4", "v41"])
def test_reasoning_is_free_up_to_its_budget_and_the_answer_follows_the_grammar(models, get_baseline, model):
    folder, _ = models[model]
    tokenizer = Tokenizer(folder)
    for (_, options), generation in zip(build_mixed_requests(model), get_baseline(model), strict=True):
        if options["constraints"]:
            assert_obeys_constraints(
                tokenizer, generation, options["constraints"], is_greedy="temperature" not in options
            )


def test_a_grammar_changes_neither_the_reasoning_nor_other_requests(llama_folder, get_baseline):
    requests = build_mixed_requests("llama")
    unconstrained_requests = [(prompt, options | {"constraints": None}) for prompt, options in requests]
    core = start_engine(llama_folder, **engine_options("llama"))
    unconstrained_generations = run_requests(core, unconstrained_requests)

    for index, (_, options) in enumerate(requests):
        tokens = get_baseline("llama")[index].tokens
        unconstrained_tokens = unconstrained_generations[index].tokens
        if options["constraints"] is None:
            assert tokens == unconstrained_tokens
        elif options["constraints"].think_end_id is not None:
            reasoning_len = tokens.index(THINK_END)
            assert tokens[:reasoning_len] == unconstrained_tokens[:reasoning_len]


@pytest.mark.parametrize(
    ("model", "async_scheduling", "has_late_bitmasks"),
    [
        ("llama", False, False),
        ("llama", False, True),
        ("llama", True, False),
        ("llama", True, True),
        ("v4", True, True),
        ("v41", True, True),
    ],
)
def test_drafts_graphs_and_late_bitmasks_change_no_output(
    monkeypatch, models, get_baseline, model, async_scheduling, has_late_bitmasks
):
    """The think-end token falls at every position of an accepted draft, and wrong drafts violate the grammar."""
    folder, method = models[model]
    requests = build_mixed_requests(model)
    expected = get_baseline(model)
    # The requests with a budget, and one that samples, have every draft right.
    rules = [lambda position: position % (NUM_SPECULATIVE_TOKENS + 1)] * len(requests)
    rules[2:9] = [lambda _: NUM_SPECULATIVE_TOKENS] * 7
    options = engine_options(
        model,
        async_scheduling=async_scheduling,
        max_num_seqs=10,
        max_num_batched_tokens=100,
        enable_prefix_caching=False,
        mask_timeout_s=SERVER_MASK_TIMEOUT_S if has_late_bitmasks else None,
    )
    if model != "llama":
        options["swa_block_size"] = 32
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, NUM_SPECULATIVE_TOKENS, requests, expected, rules, **options
    )
    thread_pool = DelayingThreadPool(core) if has_late_bitmasks else None

    assert_same_generations(run_requests(core, requests), expected)
    assert core.stats().speculation.accepted[-1] > 20
    assert set(core.stats().steps) == {"full", "piecewise"}
    if has_late_bitmasks:
        assert thread_pool.num_late_bitmasks > 5


@pytest.mark.parametrize(("model", "has_late_bitmasks"), [slow("llama", False), ("llama", True), slow("v41", True)])
def test_sliced_prefills_change_no_output(monkeypatch, models, get_baseline, model, has_late_bitmasks):
    """Each prompt pauses after every layer. Its last slice needs bitmasks, and so do the decodes before it."""
    monkeypatch.setattr("rorqual.scheduler.slice_planner._MAX_UNSLICED_TOKENS", 0)
    folder, method = models[model]
    requests = build_mixed_requests(model)
    expected = get_baseline(model)
    rules = [lambda position: position % (NUM_SPECULATIVE_TOKENS + 1)] * len(requests)
    options = engine_options(
        model,
        async_scheduling=True,
        max_num_seqs=10,
        max_num_batched_tokens=100,
        max_prefill_stall_ms=1e-6,
        mask_timeout_s=SERVER_MASK_TIMEOUT_S if has_late_bitmasks else None,
    )
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, NUM_SPECULATIVE_TOKENS, requests, expected, rules, **options
    )
    if has_late_bitmasks:
        DelayingThreadPool(core)

    assert_same_generations(run_requests(core, requests), expected)
    assert core.stats().steps["eager"] >= 3  # Only a sliced prefill of so few tokens runs without a graph.


@pytest.mark.parametrize(("has_drafts", "has_late_bitmasks"), [(False, True), (True, False), (True, True)])
def test_preemption_changes_no_output(monkeypatch, models, get_baseline, has_drafts, has_late_bitmasks):
    folder, method = models["llama"]
    requests = build_mixed_requests("llama")
    expected = get_baseline("llama")
    layout = start_engine(folder, enforce_eager=True, **engine_options("llama")).resolved_config.layout
    options = engine_options(
        "llama",
        async_scheduling=True,
        max_model_len=120,
        kv_cache_memory_bytes=36 * layout.page_bytes,
        mask_timeout_s=SERVER_MASK_TIMEOUT_S if has_late_bitmasks else None,
    )
    if has_drafts:
        rules = [lambda position: position % (NUM_SPECULATIVE_TOKENS + 1)] * len(requests)
        core = start_engine_with_scripted_drafts(
            monkeypatch, folder, method, NUM_SPECULATIVE_TOKENS, requests, expected, rules, **options
        )
    else:
        core = start_engine(folder, enforce_eager=True, **options)
    thread_pool = DelayingThreadPool(core) if has_late_bitmasks else None

    assert_same_generations(run_requests(core, requests), expected)
    assert core.get_scheduler_stats().preemptions > 2
    assert core.get_scheduler_stats().used_pages == 0
    assert not core.structured_output_manager._states
    if has_late_bitmasks:
        assert thread_pool.num_late_bitmasks > 5


@pytest.mark.parametrize("model", ["v4", "v41"])
def test_rejection_sampling_with_a_real_drafter_obeys_the_constraints(models, model):
    """Rejection sampling may give other tokens than sampling without drafts, so there is no baseline to compare."""
    folder, method = models[model]
    core = start_engine(folder, **engine_options(model), **checkpoints.speculative_options(method, 2))
    constraints = OutputConstraints(GRAMMAR, THINK_END, thinking_token_budget=6)
    options = request_options(model, constraints, temperature=3.0, logit_bias={EOS: -100.0})

    tokenizer = Tokenizer(folder)
    for generation in run_requests(core, [(random_prompt(5), options)] * 4):
        assert_obeys_constraints(tokenizer, generation, constraints, is_greedy=False)
    assert core.stats().speculation.accepted[0] > 0


@pytest.mark.slow
def test_two_ranks_with_late_bitmasks_change_no_output(models, get_baseline):
    folder, method = models["v4"]
    options = engine_options("v4", device="cpu", tensor_parallel_size=2, **checkpoints.speculative_options(method, 2))
    core = start_engine(folder, SERVER_MASK_TIMEOUT_S, **options)
    try:
        thread_pool = DelayingThreadPool(core)
        generations = run_requests(core, build_mixed_requests("v4")[:4])
        assert_same_generations(generations, get_baseline("v4")[:4])
    finally:
        core.close()
    assert thread_pool.num_late_bitmasks > 0


def test_the_budget_applies_only_if_the_reply_starts_to_reason(llama_folder):
    core = start_engine(llama_folder)
    constraints = OutputConstraints(think_start_id=THINK_START, think_end_id=THINK_END, thinking_token_budget=4)

    [with_reasoning] = generate(core, [[5]], max_tokens=6, constraints=constraints, logit_bias={THINK_START: 100.0})
    assert with_reasoning.tokens == [THINK_START] * 4 + [THINK_END, THINK_START]

    [without_reasoning] = generate(core, [[5]], max_tokens=6, constraints=constraints, logit_bias={9: 100.0})
    assert without_reasoning.tokens == [9] * 6


def test_a_budget_without_a_grammar_holds_in_the_middle_of_a_draft(monkeypatch, models, get_baseline):
    """Without a grammar, steps collect bitmasks only when the budget is near, so they must start to in time."""
    folder, method = models["llama"]
    requests = [build_mixed_requests("llama")[LONG_BUDGET_REQUEST]]
    expected = [get_baseline("llama")[LONG_BUDGET_REQUEST]]
    rules = [lambda _: NUM_SPECULATIVE_TOKENS]
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, NUM_SPECULATIVE_TOKENS, requests, expected, rules, **engine_options("llama")
    )

    assert_same_generations(run_requests(core, requests), expected)
    assert expected[0].tokens.index(THINK_END) == 17
    assert core.get_scheduler_stats().steps < 8


def test_reasoning_that_a_draft_ends_just_within_its_budget_is_unchanged(monkeypatch, models, get_baseline):
    """In each request, another token of the unconstrained reply serves as the think-end token."""
    folder, method = models["llama"]
    prompt, options = build_mixed_requests("llama")[UNCONSTRAINED_REQUEST]
    unconstrained = get_baseline("llama")[UNCONSTRAINED_REQUEST]
    requests = []
    for index, token in enumerate(unconstrained.tokens):
        is_first_occurrence = index == unconstrained.tokens.index(token)
        if index > 1 and is_first_occurrence:
            constraints = OutputConstraints(think_end_id=token, thinking_token_budget=index + 1)
            requests.append((prompt, options | {"constraints": constraints}))

    num_requests = 8
    requests = requests[:num_requests]
    expected = [unconstrained] * num_requests
    rules = [lambda _: NUM_SPECULATIVE_TOKENS] * num_requests
    core = start_engine_with_scripted_drafts(
        monkeypatch, folder, method, NUM_SPECULATIVE_TOKENS, requests, expected, rules, **engine_options("llama")
    )
    assert_same_generations(run_requests(core, requests), expected)


@pytest.mark.parametrize("num_replies", [15, pytest.param(515, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "lark",
    [
        GRAMMAR,
        'start: (text <[315]> "tan" <think>?){1,3}\ntext: /[a-t]{0,4}/',
        'start: head %json {"type": "array", "items": {"enum": ["an", 12, [3]]}} <[315]>\nhead[lazy]: /[a-c]*a/',
    ],
    ids=["words", "special tokens", "lazy lexeme and JSON"],
)
def test_rejected_drafts_leave_no_trace_in_the_matcher(llama_folder, lark, num_replies):
    """The bitmasks must always equal those of a fresh matcher that has seen only the accepted tokens."""
    grammar_cache = start_engine(llama_folder, enforce_eager=True).structured_output_manager._grammar_cache
    grammar = grammar_cache.acquire(lark)
    compiled = grammar_cache.compile(grammar).result()
    bitmask_bytes = round_up(LLAMA_VOCAB_SIZE, 32) // 8
    rng = random.Random(0)

    def compute_bitmask_after(tokens):
        matcher = compiled.matcher.deep_copy()
        matcher.consume_tokens(tokens)
        return matcher.compute_bitmask()[:bitmask_bytes]

    def choose_drafts(answer):
        """Returns random drafts that the grammar allows, and the bitmasks that a step with those drafts needs."""
        drafts = []
        bitmasks = [compute_bitmask_after(answer)]
        for _ in range(NUM_SPECULATIVE_TOKENS):
            allowed_tokens = [token for token in range(LLAMA_VOCAB_SIZE) if is_token_allowed(bitmasks[-1], token)]
            drafts.append(rng.choice(allowed_tokens))
            if drafts[-1] == EOS:
                break
            bitmasks.append(compute_bitmask_after(answer + drafts))
        return drafts, bitmasks

    for _ in range(num_replies):
        state = GrammarState(OutputConstraints(lark), grammar, LLAMA_VOCAB_SIZE)
        state.compute_first_bitmasks(compiled)
        answer = []
        accepted = []
        while EOS not in accepted:
            drafts, expected_bitmasks = choose_drafts(answer)
            assert state.compute_bitmasks(accepted, drafts) == expected_bitmasks
            accepted = drafts[: rng.randint(0, NUM_SPECULATIVE_TOKENS)]
            answer += accepted


def test_sequences_that_are_reasoning_share_one_bitmask(llama_folder):
    """Bitmasks are uploaded and sent to every rank in each step, and reasoning lasts for thousands of steps."""
    core = start_engine(llama_folder)
    recorded = record_bitmasks(core)
    constraints = OutputConstraints(GRAMMAR, THINK_END)
    generations = generate(
        core, [[5], [6], [7]], max_tokens=4, constraints=constraints, logit_bias={EOS: 100.0, 9: 50.0}
    )
    assert [generation.tokens for generation in generations] == [[9] * 4] * 3
    assert {len(bitmasks.by_seq_idx) for _, bitmasks in recorded} == {1}


def test_a_step_collects_bitmasks_only_when_it_may_need_them(llama_folder):
    core = start_engine(llama_folder, async_scheduling=True)
    manager = core.structured_output_manager
    recorded = record_bitmasks(core)

    generate(core, [[5]], max_tokens=30, logit_bias={9: 100.0})
    assert not recorded
    assert not manager._mask_threads._threads
    assert not manager._grammar_cache._threads._threads

    # The first request took 30 steps. The second needs bitmasks only around the end of its budget.
    constraints = OutputConstraints(think_end_id=THINK_END, thinking_token_budget=12)
    generate(core, [[5]], max_tokens=30, logit_bias={9: 100.0}, constraints=constraints)
    assert [step for step, _ in recorded] == [42, 43, 44]


@pytest.mark.parametrize("stuck_in", ["compilation", "bitmask"])
def test_a_stuck_grammar_delays_no_other_request_and_then_fails_alone(
    monkeypatch, llama_folder, get_baseline, stuck_in
):
    stuck_lark = GRAMMAR + "\n"
    released = threading.Event()
    stuck_objects = []
    real_compile = GrammarCache._compile
    real_compute_bitmasks = GrammarState.compute_bitmasks

    def get_stuck(grammar_or_state):
        grammar_or_state.busy_since = 1e12  # This start lies in the future, so the job cannot time out yet.
        stuck_objects.append(grammar_or_state)
        released.wait()

    def stuck_compile(grammar_cache, grammar):
        if grammar.lark == stuck_lark:
            get_stuck(grammar)
        return real_compile(grammar_cache, grammar)

    def stuck_compute_bitmasks(state, answer_token_ids, draft_token_ids):
        if state.grammar and state.grammar.lark == stuck_lark and answer_token_ids:
            get_stuck(state)
        return real_compute_bitmasks(state, answer_token_ids, draft_token_ids)

    if stuck_in == "compilation":
        monkeypatch.setattr(GrammarCache, "_compile", stuck_compile)
    else:
        monkeypatch.setattr(GrammarState, "compute_bitmasks", stuck_compute_bitmasks)
    core = start_engine_with_graphs(llama_folder, mask_timeout_s=SERVER_MASK_TIMEOUT_S, **engine_options("llama"))
    driver = EngineDriver(core)
    stuck = driver.add([5], **request_options("llama", OutputConstraints(stuck_lark)))
    try:
        others = [driver.add(prompt, **options) for prompt, options in build_mixed_requests("llama")[:3]]
        while not all(generation.finish_reason for generation in others):
            driver.step()
        assert_same_generations(others, get_baseline("llama")[:3])
        assert stuck.finish_reason is None
        assert len(stuck.tokens) == (0 if stuck_in == "compilation" else 1)

        stuck_objects[0].busy_since = -MAX_MASK_TIME_S  # The job has now run for too long.
        driver.finish()
    finally:
        released.set()
    assert stuck.finish_reason == "error"
    assert "too costly" in stuck.error
    assert core.get_scheduler_stats().used_pages == 0


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_grammar_that_exceeds_its_limits_in_mid_reply_fails_alone(llama_folder, get_baseline, async_scheduling):
    # After "tan", the parser has more alternatives than llguidance allows.
    wide_lark = 'start: "tan" wide\nwide: ' + " | ".join(f'"x" "{number}"' for number in range(2100))
    core = start_engine(llama_folder, **engine_options("llama", async_scheduling=async_scheduling))
    driver = EngineDriver(core)
    failing = driver.add([5], **request_options("llama", OutputConstraints(wide_lark)))
    others = [driver.add(prompt, **options) for prompt, options in build_mixed_requests("llama")[:3]]
    driver.finish()

    assert_same_generations(others, get_baseline("llama")[:3])
    assert failing.tokens
    assert failing.finish_reason == "error"
    assert "structured_outputs failed in mid-reply" in failing.error
    assert "max is 2000" in failing.error
    assert core.get_scheduler_stats().used_pages == 0
