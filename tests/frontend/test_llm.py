import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rorqual import LLM, SamplingParams
from rorqual.engine.core import EngineCore
from rorqual.errors import ConfigError, EngineError, RequestError
from tests.support.checkpoints import write_llama
from tests.support.servers import write_chat_model
from tests.support.tokenizers import CHAT_TEMPLATE, write_tokenizer

OPTIONS = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": "8M", "max_model_len": 512}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **OPTIONS) as llm:
        yield llm


def tokens(outputs):
    return [choice.token_ids for output in outputs for choice in output.outputs]


def before_step(monkeypatch, number, action):
    step, count = EngineCore.step, iter(range(10**9))

    def hooked(core):
        if next(count) == number:
            action()
        return step(core)

    monkeypatch.setattr(EngineCore, "step", hooked)


def test_every_form_of_prompt_gives_the_same_output(llm):
    ids = llm.get_tokenizer().encode("hello world")
    forms = ["hello world", ids, np.array(ids), {"prompt": "hello world"}, {"prompt_token_ids": ids}]
    alone = [output for form in forms for output in llm.generate(form, GREEDY)]
    assert tokens(alone) == tokens(llm.generate(forms, GREEDY)) == tokens(alone[:1]) * 5
    [choice] = alone[0].outputs
    assert (alone[0].prompt, alone[0].prompt_token_ids, choice.finish_reason) == ("hello world", ids, "length")
    assert choice.text == llm.get_tokenizer().decode(choice.token_ids, skip_special_tokens=True)


def test_outputs_keep_their_order_and_their_own_params(llm):
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in (9, 1, 4)]
    outputs = llm.generate(["a", "b", "c"], params)
    assert [(out.prompt, len(out.outputs[0].token_ids)) for out in outputs] == [("a", 9), ("b", 1), ("c", 4)]
    assert llm.generate([]) == []


def test_a_seed_repeats_its_choices_and_they_differ(llm):
    params = SamplingParams(n=3, seed=5, temperature=5, ignore_eos=True)
    first = tokens(llm.generate("hello", params))
    assert first == tokens(llm.generate(["other", "hello"], params))[3:]
    assert len({tuple(ids) for ids in first}) == 3


def test_prompt_logprobs_agree_with_logprobs(llm):
    [out] = llm.generate("hello w", SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True))
    [choice] = out.outputs
    [again] = llm.generate(out.prompt_token_ids + choice.token_ids, SamplingParams(max_tokens=1, prompt_logprobs=3))
    assert again.prompt_logprobs[0] is None
    scored = [at[token] for at, token in zip(again.prompt_logprobs[-4:], choice.token_ids, strict=True)]
    assert [entry.rank for entry in scored] == [1] * 4
    assert sum(entry.logprob for entry in scored) == pytest.approx(choice.cumulative_logprob, abs=1e-4)
    assert [sorted(entry.rank for entry in at.values()) for at in choice.logprobs] == [[1, 2, 3]] * 4


def test_a_cache_salt_keeps_prefixes_apart(llm):
    prompts = [{"prompt": "salted " * 20, "cache_salt": salt} for salt in "aab"]
    assert [llm.generate(prompt, GREEDY)[0].num_cached_tokens > 0 for prompt in prompts] == [False, True, False]


def test_a_stop_string_ends_the_sequence_in_the_engine(llm):
    [x] = llm.get_tokenizer().encode("x")
    [out] = llm.generate("a", SamplingParams(max_tokens=400, logit_bias={x: 100}, stop="xxx"))
    assert (out.outputs[0].text, out.outputs[0].token_ids, out.outputs[0].stop_reason) == ("", [x] * 3, "xxx")
    assert (llm._core.get_scheduler_stats().running, llm._core.get_scheduler_stats().used_pages) == (0, 0)


def test_chat_takes_one_conversation_or_several(llm):
    messages = [{"role": "user", "content": "hello"}]
    [out] = llm.chat(messages, GREEDY)
    assert out.prompt == "<s><|turn|>user\nhello</s><|turn|>assistant\n<think>"
    assert tokens(llm.chat([messages, messages], GREEDY)) == tokens(llm.generate(out.prompt, GREEDY)) * 2


def test_chat_without_a_template_says_what_to_do(tmp_path):
    messages = [{"role": "user", "content": "hello"}]
    with LLM(write_tokenizer(write_chat_model(tmp_path), chat_template=None), **OPTIONS) as llm:
        with pytest.raises(RequestError, match="no chat template"):
            llm.chat(messages)
        assert llm.chat(messages, chat_template=CHAT_TEMPLATE)[0].prompt.startswith("<s><|turn|>user")


@pytest.mark.parametrize("bad", ["", [], [1.5], [10**6], None, "\ud83d", {"text": "a"}, "a" * 512], ids=ascii)
def test_one_bad_prompt_runs_none(llm, bad):
    steps = llm._core.get_scheduler_stats().steps
    with pytest.raises(RequestError, match="prompt"):
        llm.generate(["fine", bad])
    assert (llm._core.get_scheduler_stats().steps, llm._core.get_scheduler_stats().waiting) == (steps, 0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("overlap", [False, True])
def test_logits_that_are_not_finite_cost_only_their_own_request(llm, folder, overlap):
    [bad] = llm.get_tokenizer().encode("x")
    guided = SamplingParams(structured_outputs={"choice": ["axe"]}, n=2, prompt_logprobs=1, logprobs=1)
    with LLM(folder, async_scheduling=overlap, **OPTIONS) as damaged:
        with torch.inference_mode():
            damaged._core.runner.step.model.embedding[bad] = torch.inf
        *failed, healthy = damaged.generate(["x", "x", "a", "hello"], [GREEDY, guided, guided, GREEDY])
        assert not damaged._core.structured_output_manager._states
    replies = [reply for output in failed for reply in output.outputs]
    assert [(reply.finish_reason, reply.text) for reply in replies] == [("error", "")] * 3 + [("error", "ax")] * 2
    assert all("logits are not finite" in reply.stop_reason for reply in replies)
    assert tokens([healthy]) == tokens(llm.generate("hello", GREEDY))


def test_dummy_weights_need_only_the_config(folder, tmp_path):
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with LLM(tmp_path, load_format="dummy", **OPTIONS) as llm:
        [out] = llm.generate([3, 4, 5], GREEDY)
        assert (len(out.outputs[0].token_ids), out.outputs[0].text) == (12, "")
        with pytest.raises(RequestError, match="token ids"):
            llm.generate("text")


def test_a_misspelt_option_is_named():
    with pytest.raises(ConfigError, match="max_model_length: did you mean max_model_len"):
        LLM(max_model_length=5)


def test_threads_take_turns(llm):
    prompts = ["a", "bb", "ccc", "dddd"]
    with ThreadPoolExecutor(4) as pool:
        outputs = [out for [out] in pool.map(lambda prompt: llm.generate(prompt, GREEDY), prompts)]
    assert tokens(outputs) == tokens(llm.generate(prompts, GREEDY))


def test_ctrl_c_aborts_the_batch_and_leaves_it_usable(llm, monkeypatch):
    expected = tokens(llm.generate("hello", GREEDY))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    before_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["hello"] * 100, GREEDY)
    load = llm._core.get_scheduler_stats()
    assert (load.running, load.waiting) == (0, 0)
    assert tokens(llm.generate("hello", GREEDY)) == expected


def test_a_step_that_fails_closes_it(folder, monkeypatch):
    llm = LLM(folder, **OPTIONS)
    before_step(monkeypatch, 1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.generate("hello", GREEDY)
    with pytest.raises(EngineError, match="closed"):
        llm.generate("hello", GREEDY)


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_memory_is_released(folder, how):
    def tensor_bytes():
        return sum(item.nbytes for item in gc.get_objects() if issubclass(type(item), torch.Tensor))

    gc.collect()
    gc.disable()  # release must not wait for the collector
    try:
        before = tensor_bytes()
        llm = LLM(folder, **OPTIONS)
        llm.generate("hello", GREEDY)
        assert tensor_bytes() > before + 4 * 2**20
        if how == "closed":
            llm.close()
        else:
            del llm
        assert tensor_bytes() < before + 2**14
    finally:
        gc.enable()


def test_the_process_shrinks_again(tmp_path):
    """Many small weights, which the C library would keep for reuse."""
    folder = write_llama(tmp_path, hidden_size=512, intermediate_size=1024, num_hidden_layers=30)
    script = f"""
import psutil, rorqual.frontend.llm
sizes = [psutil.Process().memory_info().rss]
llm = rorqual.LLM({str(folder)!r}, device="cpu", skip_tokenizer_init=True)
llm.generate([5, 6, 7])
sizes.append(psutil.Process().memory_info().rss)
del llm
print((psutil.Process().memory_info().rss - sizes[0]) / (sizes[1] - sizes[0]))
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], text=True)) < 0.3


def test_importing_rorqual_does_not_import_torch():
    script = "import sys; from rorqual import RequestOutput, SamplingParams; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
