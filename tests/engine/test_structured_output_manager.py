"""Grammars and thinking budgets in the step loop. The oracle is a list of every answer that the grammar has."""

import random
import threading
from concurrent.futures import Future
from functools import cache
from itertools import product

import pytest

from rorqual.engine import structured_output as guides
from rorqual.engine.grammar_cache import GrammarCache
from rorqual.scheduler.messages import OutputConstraints
from rorqual.text.grammar.matcher import is_token_allowed
from rorqual.text.tokenizer import Tokenizer
from tests.support import checkpoints as c
from tests.support.drafts import assert_same_generations, run_requests, start_engine_with_scripted_drafts
from tests.support.driving import (
    EXHAUSTIVE,
    EngineDriver,
    generate,
    random_prompt,
    start_engine,
    start_engine_with_graphs,
)
from tests.support.tokenizers import EOS, VOCAB_SIZE, write_deepseek_tokenizer

ROWS = VOCAB_SIZE + 14  # more than the tokenizer has, and not a whole number of a mask's words
OPEN, CLOSE, DSML = 313, 314, 315
WORDS = "tan", "ten é", "tent", "</"
ANSWERS = [" at ".join(words).encode() for count in (2, 3) for words in product(WORDS, repeat=count)]
LARK = 'start: word (" at " word){1,2}\nword: "tan" | "ten é" | "tent" | "</"'


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name, a checkpoint and its method of drafting. DeepSeek's rings have no row to spare with 4 drafts."""
    tight = {"sliding_window": 28}
    llama = write_deepseek_tokenizer(c.write_llama(tmp_path_factory.mktemp("llama"), vocab_size=ROWS))
    v4 = c.write_deepseek_chat(tmp_path_factory.mktemp("v4"), **c.MTP | tight)
    v41 = c.write_deepseek_chat(tmp_path_factory.mktemp("v41"), "v4.1", **c.DSPARK_V41 | tight)
    assert [Tokenizer(llama).added_token_ids[marker] for marker in ("<think>", "</think>", "｜DSML｜")] == [
        OPEN,
        CLOSE,
        DSML,
    ]
    return {"llama": (llama, "ngram"), "v4": (v4, "mtp"), "v41": (v41, "dspark")}


def options_for(name, **more):
    return {"max_logprobs": ROWS, "block_size": 4 if name == "llama" else 128} | more


def guided(name, guidance, max_tokens=40, **sampling):
    whole = {"logprobs": ROWS if name == "llama" else VOCAB_SIZE}
    return {"guidance": guidance, "max_tokens": max_tokens, "stop_token_ids": (EOS,)} | whole | sampling


def mixed_requests(name):
    """Greedy ones first. Reasoning ends at budgets of every offset in a draft, or else when a bias lets it."""
    no_end = {"logit_bias": {EOS: -100.0}}
    each = [guided(name, OutputConstraints(LARK)), guided(name, None, 25, **no_end)]
    each += [guided(name, OutputConstraints(LARK, CLOSE, budget), **no_end) for budget in (0, 2, 8, 14)]
    each += [guided(name, OutputConstraints(None, CLOSE, budget), 22, **no_end) for budget in (1, 17)]
    sampled = {"temperature": 1.0, "top_k": 40, "frequency_penalty": 0.5, "repeatable": True}
    each += [guided(name, OutputConstraints(LARK, CLOSE), 60, logit_bias={EOS: -100.0, CLOSE: 3.0}, **sampled)] * 2
    return [(random_prompt(30 + 3 * seed, seed), options) for seed, options in enumerate(each)]


def assert_obeys(tokenizer, run, guidance, greedy):
    """Each token is allowed. A greedy one is the likeliest of those."""
    reasons, answer, spelt = guidance.think_end_id is not None, b"", [*map(tokenizer.token_bytes, range(VOCAB_SIZE))]
    for index, (token, logprobs) in enumerate(zip(run.tokens, run.logprobs.tolist(), strict=True)):
        allowed = set(range(len(logprobs))) - {EOS}
        if reasons:
            allowed, reasons = {CLOSE} if index == guidance.thinking_token_budget else allowed, token != CLOSE
        elif guidance.grammar:
            rests = [text[len(answer) :] for text in ANSWERS if text.startswith(answer)]
            starts = {rest[:size] for rest in rests for size in range(1, 9)}
            allowed = {id for id, piece in enumerate(spelt) if piece in starts} or {EOS}
            answer += spelt[token]
        assert token in allowed or (token == EOS and answer.removesuffix(spelt[EOS]) in ANSWERS)
        assert not greedy or logprobs[token] >= max(logprobs[other] for other in allowed)
    assert not reasons and run.finish_reason == ("stop" if guidance.grammar else "length")


@pytest.fixture(scope="module")
def plain(models):
    """Gives a model's runs of the mixed requests with no drafts, graphs or overlap."""
    options = {"enforce_eager": True, "async_scheduling": False, "max_num_seqs": 10}
    return cache(
        lambda name: run_requests(start_engine(models[name][0], **options_for(name, **options)), mixed_requests(name))
    )


@pytest.mark.parametrize("name", ["llama", "v4", "v41"])
def test_reasoning_is_free_up_to_its_budget_and_the_answer_fits(models, plain, name):
    """Failure kind 19."""
    for (_, how), run in zip(mixed_requests(name), plain(name), strict=True):
        if how["guidance"]:
            assert_obeys(Tokenizer(models[name][0]), run, how["guidance"], "temperature" not in how)


def test_reasoning_and_other_requests_are_what_they_are_without_a_grammar(models, plain):
    requests = mixed_requests("llama")
    unguided = [(prompt, how | {"guidance": None}) for prompt, how in requests]
    free_runs = run_requests(start_engine(models["llama"][0], **options_for("llama")), unguided)
    for (_, how), run, free in zip(requests, plain("llama"), free_runs, strict=True):
        length = None if how["guidance"] is None else run.tokens.index(CLOSE) if how["guidance"].think_end_id else 0
        assert run.tokens[:length] == free.tokens[:length]


class Dawdler:
    """In place of the threads: a job is done at once, or else some steps later."""

    def __init__(self, core, steps):
        self.jobs, self.steps, self.late = [], steps, 0
        step, masks = core.step, core.structured_output_manager.collect_bitmasks

        def stepping():
            self.jobs = [job for job in self.jobs if next(job, False)]
            return step()

        def counting(watched):
            self.late += len((found := masks(watched)).late_seq_indices)
            return found

        (
            core.step,
            core.structured_output_manager.collect_bitmasks,
            core.structured_output_manager._mask_threads,
            core.structured_output_manager.wait_for_any_job,
        ) = stepping, counting, self, lambda: None

    def submit(self, work, *arguments):
        def job():
            yield from [True] * self.steps()
            if future.set_running_or_notify_cancel():
                future.set_result(work(*arguments))

        future = Future()
        self.jobs += [running] if next(running := job(), False) else []
        return future

    def close(self):
        self.jobs = []


def dawdling(core):
    rng = random.Random(0)
    return Dawdler(core, lambda: rng.choice([0, 0, 1, 2, 4]))


@pytest.mark.parametrize(
    ("name", "overlap", "late"),
    [*product(["llama"], [False, True], [False, True]), ("v4", True, True), ("v41", True, True)],
)
def test_drafts_graphs_and_late_masks_change_nothing(monkeypatch, models, plain, name, overlap, late):
    """Failure kind 19: `</think>` falls at every place of an accepted draft, and wrong drafts break the grammar."""
    requests, (folder, method) = mixed_requests(name), models[name]
    rules = [lambda at, seed=seed: 4 if 1 < seed < 9 else at % 5 for seed in range(len(requests))]
    options = options_for(name, async_scheduling=overlap, max_num_seqs=10, max_num_batched_tokens=100)
    options |= {"enable_prefix_caching": False, "patience": guides.SERVER_MASK_TIMEOUT_S if late else None}
    options |= {} if name == "llama" else {"swa_block_size": 32}
    core = start_engine_with_scripted_drafts(monkeypatch, folder, method, 4, requests, plain(name), rules, **options)
    dawdler = dawdling(core) if late else None
    assert_same_generations(run_requests(core, requests), plain(name))
    assert core.stats().speculation.accepted[-1] > 20 and set(core.runner.num_steps_by_mode) == {"full", "piecewise"}
    assert not late or dawdler.late > 5


@pytest.mark.parametrize(("drafts", "late"), [(0, True), (4, False), (4, True)])
def test_nor_does_preemption(monkeypatch, models, plain, drafts, late):
    requests, (folder, method) = mixed_requests("llama"), models["llama"]
    options = options_for(
        "llama", async_scheduling=True, max_model_len=120, patience=guides.SERVER_MASK_TIMEOUT_S if late else None
    )
    options["kv_cache_memory_bytes"] = (
        36 * start_engine(folder, enforce_eager=True, block_size=4).resolved_config.layout.page_bytes
    )
    rules = [lambda at: at % 5] * len(requests)
    if drafts:
        core = start_engine_with_scripted_drafts(
            monkeypatch, folder, method, drafts, requests, plain("llama"), rules, **options
        )
    else:
        core = start_engine(folder, enforce_eager=True, **options)
    dawdler = dawdling(core) if late else None
    assert_same_generations(run_requests(core, requests), plain("llama"))
    assert (
        core.get_scheduler_stats().preemptions > 2
        and not core.get_scheduler_stats().used_pages
        and not core.structured_output_manager._states
    )
    assert not late or dawdler.late > 5


@pytest.mark.parametrize("name", ["v4", "v41"])
def test_nor_does_a_real_drafter_without_a_seed_of_the_callers(models, name):
    """Rejection sampling draws other tokens than the plain run, from the same set."""
    folder, method = models[name]
    core, how = (
        start_engine(folder, **options_for(name), **c.speculative_options(method, 2)),
        guided(name, OutputConstraints(LARK, CLOSE, 6)),
    )
    requests = [(random_prompt(5), how | {"temperature": 3.0, "logit_bias": {EOS: -100.0}})] * 4
    for run in run_requests(core, requests):
        assert_obeys(Tokenizer(folder), run, how["guidance"], greedy=False)
    assert core.stats().speculation.accepted[0]


@pytest.mark.slow
def test_nor_do_two_ranks(models, plain):
    folder, method = models["v4"]
    core = start_engine(
        folder,
        guides.SERVER_MASK_TIMEOUT_S,
        device="cpu",
        tensor_parallel_size=2,
        **options_for("v4"),
        **c.speculative_options(method, 2),
    )
    try:
        dawdler = dawdling(core)
        assert_same_generations(run_requests(core, mixed_requests("v4")[:4]), plain("v4")[:4])
    finally:
        core.close()
    assert dawdler.late


def test_a_reply_that_opens_its_own_reasoning_has_the_budget_too(models):
    core, guidance = start_engine(models["llama"][0]), OutputConstraints(None, CLOSE, 4, OPEN)
    [opened], [other] = (generate(core, [[5]], 6, guidance=guidance, logit_bias={id: 100.0}) for id in (OPEN, 9))
    assert opened.tokens == [OPEN] * 4 + [CLOSE, OPEN] and other.tokens == [9] * 6


def test_a_budget_holds_within_a_draft_when_no_grammar_keeps_the_steps_guided(monkeypatch, models, plain):
    request, run = mixed_requests("llama")[7], plain("llama")[7]
    core = start_engine_with_scripted_drafts(
        monkeypatch, *models["llama"], 4, [request], [run], [lambda at: 4], **options_for("llama")
    )
    assert_same_generations(run_requests(core, [request]), [run])
    assert run.tokens.index(CLOSE) == 17 and core.get_scheduler_stats().steps < 8


def test_reasoning_that_a_draft_closes_just_within_its_budget_is_left_alone(monkeypatch, models, plain):
    """Each of the free run's tokens plays the closer in turn."""
    (prompt, how), run = mixed_requests("llama")[1], plain("llama")[1]
    firsts = [index for index, token in enumerate(run.tokens) if 1 < index == run.tokens.index(token)][:8]
    requests = [(prompt, how | {"guidance": OutputConstraints(None, run.tokens[index], index + 1)}) for index in firsts]
    arguments = 4, requests, [run] * 8, [lambda at: 4] * 8
    core = start_engine_with_scripted_drafts(monkeypatch, *models["llama"], *arguments, **options_for("llama"))
    assert_same_generations(run_requests(core, requests), [run] * 8)


@pytest.mark.parametrize(
    "lark",
    [
        LARK,
        'start: (text <[315]> "tan" <think>?){1,3}\ntext: /[a-t]{0,4}/',
        'start: head %json {"type": "array", "items": {"enum": ["an", 12, [3]]}} <[315]>\nhead[lazy]: /[a-c]*a/',
    ],
)
def test_drafts_leave_no_trace_in_a_grammar(models, lark):
    """The masks after any drafts are those of a matcher that has seen only these tokens."""
    core, rng = start_engine(models["llama"][0], enforce_eager=True), random.Random(0)
    grammar = core.structured_output_manager._grammar_cache.acquire(lark)
    compiled = core.structured_output_manager._grammar_cache.compile(grammar).result()

    def mask_after(tokens):
        (matcher := compiled.matcher.deep_copy()).consume_tokens(tokens)
        return matcher.compute_bitmask()[: -(-ROWS // 32) * 4]

    for _ in range(EXHAUSTIVE * 500 + 15):
        guide, text, new = guides.GrammarState(OutputConstraints(lark), grammar, ROWS), [], []
        guide.compute_first_bitmasks(compiled)
        while EOS not in new:
            drafts, masks = [], [mask_after(text)]
            while len(drafts) < 4 and EOS not in drafts:
                drafts.append(rng.choice([token for token in range(ROWS) if is_token_allowed(masks[-1], token)]))
                masks += [mask_after(text + drafts)] * (drafts[-1] != EOS)
            assert guide.compute_bitmasks(new, drafts) == masks
            text += (new := drafts[: rng.randint(0, 4)])


def test_rows_that_reason_share_one_mask(models):
    """Masks are uploaded and sent to every rank in each step, and reasoning lasts for thousands of steps."""
    core, sent = start_engine(models["llama"][0]), []
    masks = core.structured_output_manager.collect_bitmasks
    core.structured_output_manager.collect_bitmasks = lambda watched: sent.append(masks(watched)) or sent[-1]
    runs = generate(core, [[5], [6], [7]], 4, guidance=OutputConstraints(LARK, CLOSE), logit_bias={EOS: 100.0, 9: 50.0})
    assert [run.tokens for run in runs] == [[9] * 4] * 3
    assert {len(each.by_seq_idx) for each in sent} == {1}


def test_a_step_is_guided_only_when_it_must_be(models):
    core, asked = start_engine(models["llama"][0], async_scheduling=True), []
    masks = core.structured_output_manager.collect_bitmasks
    core.structured_output_manager.collect_bitmasks = lambda watched: (
        asked.append(core.get_scheduler_stats().steps) or masks(watched)
    )
    generate(core, [[5]], 30, logit_bias={9: 100.0})
    assert (
        not asked
        and not core.structured_output_manager._mask_threads._threads
        and not core.structured_output_manager._grammar_cache._threads._threads
    )
    generate(core, [[5]], 30, logit_bias={9: 100.0}, guidance=OutputConstraints(None, CLOSE, 12))
    assert asked == [42, 43, 44]


@pytest.mark.parametrize(("owner", "stuck"), [(GrammarCache, "_compile"), (guides.GrammarState, "follow")])
def test_a_grammar_that_is_stuck_delays_nobody_and_then_fails_alone(monkeypatch, models, plain, owner, stuck):
    released, work, costly = threading.Event(), getattr(owner, stuck), OutputConstraints(LARK + "\n")
    stuck_ones = []

    def waiting(own, *arguments):
        busy, grammar = (own, own.grammar) if stuck == "follow" else (arguments[0], arguments[0])
        if grammar and grammar.lark == costly.grammar and arguments != ([], []):
            busy.busy_since = 1e12  # it is at work, and has time
            stuck_ones.append(busy)
            released.wait()
        return work(own, *arguments)

    monkeypatch.setattr(owner, stuck, waiting)
    driver = EngineDriver(
        start_engine_with_graphs(models["llama"][0], patience=guides.SERVER_MASK_TIMEOUT_S, **options_for("llama"))
    )
    victim = driver.add([5], **guided("llama", costly))
    try:
        runs = [driver.add(prompt, **how) for prompt, how in mixed_requests("llama")[:3]]
        while not all(run.finish_reason for run in runs):
            driver.step()
        assert_same_generations(runs, plain("llama")[:3])
        assert victim.finish_reason is None and len(victim.tokens) == (stuck == "follow")
        stuck_ones[0].busy_since = -guides.MAX_MASK_TIME_S
        driver.finish()
    finally:
        released.set()
    assert (
        victim.finish_reason == "error"
        and "too costly" in victim.error
        and not driver.core.get_scheduler_stats().used_pages
    )


@pytest.mark.parametrize("overlap", [False, True])
def test_a_grammar_that_outgrows_its_limits_in_mid_reply_fails_alone(models, plain, overlap):
    wide = 'start: "tan" wide\nwide: ' + " | ".join(f'"x" "{number}"' for number in range(2100))
    driver = EngineDriver(start_engine(models["llama"][0], **options_for("llama", async_scheduling=overlap)))
    victim = driver.add([5], **guided("llama", OutputConstraints(wide)))
    runs = [driver.add(prompt, **how) for prompt, how in mixed_requests("llama")[:3]]
    driver.finish()
    assert_same_generations(runs, plain("llama")[:3])
    assert victim.tokens and victim.finish_reason == "error" and not driver.core.get_scheduler_stats().used_pages
    assert "structured_outputs failed in mid-reply" in victim.error and "max is 2000" in victim.error
