"""Tests the `LLM` class, on a tiny Llama with random weights."""

import gc
import itertools
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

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


def get_token_ids(outputs):
    """Returns the token ids of every completion of every request, as one list of lists."""
    return [completion.token_ids for output in outputs for completion in output.outputs]


def call_before_step(monkeypatch, step_idx, callback):
    """Makes the engine call `callback` just before it runs the step with this index, counted from now."""
    original_step = EngineCore.step
    step_indices = itertools.count()

    def step(core):
        if next(step_indices) == step_idx:
            callback()
        return original_step(core)

    monkeypatch.setattr(EngineCore, "step", step)


def test_every_form_of_prompt_gives_the_same_output(llm):
    tokenizer = llm.get_tokenizer()
    token_ids = tokenizer.encode("hello world")
    prompts = [
        "hello world",
        token_ids,
        np.array(token_ids),
        {"prompt": "hello world"},
        {"prompt_token_ids": token_ids},
    ]

    separate_outputs = [output for prompt in prompts for output in llm.generate(prompt, GREEDY)]
    first_output = separate_outputs[0]
    [completion] = first_output.outputs

    expected = [completion.token_ids] * len(prompts)
    assert get_token_ids(separate_outputs) == expected
    assert get_token_ids(llm.generate(prompts, GREEDY)) == expected
    assert first_output.prompt == "hello world"
    assert first_output.prompt_token_ids == token_ids
    assert completion.finish_reason == "length"
    assert completion.text == tokenizer.decode(completion.token_ids, skip_special_tokens=True)


def test_outputs_keep_the_order_and_the_params_of_their_prompts(llm):
    params = [SamplingParams(max_tokens=max_tokens, ignore_eos=True) for max_tokens in (9, 1, 4)]
    outputs = llm.generate(["a", "b", "c"], params)
    assert [output.prompt for output in outputs] == ["a", "b", "c"]
    assert [len(token_ids) for token_ids in get_token_ids(outputs)] == [9, 1, 4]


def test_an_empty_batch_gives_no_outputs(llm):
    assert llm.generate([]) == []


def test_a_seed_gives_distinct_choices_that_repeat_in_any_batch(llm):
    params = SamplingParams(n=3, seed=5, temperature=5, ignore_eos=True)
    alone = get_token_ids(llm.generate("hello", params))
    _, batched_output = llm.generate(["other", "hello"], params)
    assert get_token_ids([batched_output]) == alone
    assert len({tuple(token_ids) for token_ids in alone}) == 3


def test_prompt_logprobs_agree_with_output_logprobs(llm):
    [output] = llm.generate("hello w", SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True))
    [completion] = output.outputs
    for position in completion.logprobs:
        assert sorted(logprob.rank for logprob in position.values()) == [1, 2, 3]
    assert len(completion.logprobs) == 4

    all_token_ids = output.prompt_token_ids + completion.token_ids
    [rescored] = llm.generate(all_token_ids, SamplingParams(max_tokens=1, prompt_logprobs=3))
    assert rescored.prompt_logprobs[0] is None

    positions = zip(rescored.prompt_logprobs[-4:], completion.token_ids, strict=True)
    logprobs = [position[token_id] for position, token_id in positions]
    assert [logprob.rank for logprob in logprobs] == [1] * 4
    assert sum(logprob.logprob for logprob in logprobs) == pytest.approx(completion.cumulative_logprob, abs=1e-4)


def test_prompts_share_a_cached_prefix_only_with_the_same_salt(llm):
    def count_cached_tokens(cache_salt):
        [output] = llm.generate({"prompt": "salted " * 20, "cache_salt": cache_salt}, GREEDY)
        return output.num_cached_tokens

    assert count_cached_tokens("a") == 0
    assert count_cached_tokens("a") > 0
    assert count_cached_tokens("b") == 0


def test_a_stop_string_ends_the_sequence_in_the_engine(llm):
    [x_id] = llm.get_tokenizer().encode("x")
    [output] = llm.generate("a", SamplingParams(max_tokens=400, logit_bias={x_id: 100}, stop="xxx"))

    [completion] = output.outputs
    assert completion.text == ""
    assert completion.token_ids == [x_id] * 3
    assert completion.stop_reason == "xxx"
    assert llm.stats().load.running == 0
    assert llm.stats().load.used_pages == 0


def test_chat_takes_one_conversation_or_several(llm):
    messages = [{"role": "user", "content": "hello"}]
    [output] = llm.chat(messages, GREEDY)
    assert output.prompt == "<s><|turn|>user\nhello</s><|turn|>assistant\n<think>"

    expected = get_token_ids(llm.generate(output.prompt, GREEDY))
    assert get_token_ids(llm.chat([messages, messages], GREEDY)) == expected * 2


def test_chat_needs_a_template_from_the_model_or_from_the_call(tmp_path):
    messages = [{"role": "user", "content": "hello"}]
    folder = write_tokenizer(write_chat_model(tmp_path), chat_template=None)
    with LLM(folder, **OPTIONS) as llm:
        with pytest.raises(RequestError, match="no chat template"):
            llm.chat(messages)
        [output] = llm.chat(messages, chat_template=CHAT_TEMPLATE)
        assert output.prompt.startswith("<s><|turn|>user")


@pytest.mark.parametrize("bad_prompt", ["", [], [1.5], [10**6], None, "\ud83d", {"text": "a"}, "a" * 512], ids=ascii)
def test_no_prompt_runs_if_one_is_invalid(llm, bad_prompt):
    num_steps = llm.stats().load.steps
    with pytest.raises(RequestError, match="prompt"):
        llm.generate(["fine", bad_prompt])
    assert llm.stats().load.steps == num_steps
    assert llm.stats().load.waiting == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_non_finite_logits_fail_only_their_own_request(llm, folder, async_scheduling):
    # Any sequence that contains "x" gets non-finite logits. The grammar makes the prompt "a" generate one.
    [x_id] = llm.get_tokenizer().encode("x")
    constrained = SamplingParams(structured_outputs={"choice": ["axe"]}, n=2, prompt_logprobs=1, logprobs=1)
    with LLM(folder, async_scheduling=async_scheduling, **OPTIONS) as damaged_llm:
        with torch.inference_mode():
            damaged_llm._core.runner.step.model.embed.weight[x_id] = torch.inf
        outputs = damaged_llm.generate(["x", "x", "a", "hello"], [GREEDY, constrained, constrained, GREEDY])
        assert not damaged_llm._core.structured_output_manager._states

    *failed_outputs, healthy_output = outputs
    failed_completions = [completion for output in failed_outputs for completion in output.outputs]
    assert [completion.text for completion in failed_completions] == ["", "", "", "ax", "ax"]
    for completion in failed_completions:
        assert completion.finish_reason == "error"
        assert "logits are not finite" in completion.stop_reason
    assert get_token_ids([healthy_output]) == get_token_ids(llm.generate("hello", GREEDY))


def test_prompts_pause_between_layers_only_on_request(llm, folder):
    assert llm.config.max_prefill_stall_ms == 0
    with LLM(folder, max_prefill_stall_ms=80, **OPTIONS) as pausing_llm:
        assert pausing_llm.config.max_prefill_stall_ms == 80


def test_dummy_weights_need_only_the_config(folder, tmp_path):
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with LLM(tmp_path, load_format="dummy", **OPTIONS) as llm:
        [output] = llm.generate([3, 4, 5], GREEDY)
        assert len(output.outputs[0].token_ids) == 12
        assert output.outputs[0].text == ""
        with pytest.raises(RequestError, match="token ids"):
            llm.generate("text")


def test_the_error_for_a_misspelled_option_suggests_the_right_one():
    with pytest.raises(ConfigError, match="max_model_length: did you mean max_model_len"):
        LLM(max_model_length=5)


def test_concurrent_calls_give_the_same_outputs_as_one_batch(llm):
    prompts = ["a", "bb", "ccc", "dddd"]
    with ThreadPoolExecutor(4) as pool:
        outputs = [output for [output] in pool.map(lambda prompt: llm.generate(prompt, GREEDY), prompts)]
    assert get_token_ids(outputs) == get_token_ids(llm.generate(prompts, GREEDY))


def test_ctrl_c_aborts_the_batch_and_leaves_the_llm_usable(llm, monkeypatch):
    expected = get_token_ids(llm.generate("hello", GREEDY))
    # A background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    call_before_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        llm.generate(["hello"] * 100, GREEDY)

    assert llm.stats().load.running == 0
    assert llm.stats().load.waiting == 0
    assert get_token_ids(llm.generate("hello", GREEDY)) == expected


def test_a_failed_step_closes_the_llm(folder, monkeypatch):
    llm = LLM(folder, **OPTIONS)
    call_before_step(monkeypatch, 1, Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        llm.generate("hello", GREEDY)
    with pytest.raises(EngineError, match="closed"):
        llm.generate("hello", GREEDY)


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_tensors_are_released_without_waiting_for_the_garbage_collector(folder, ending):
    def count_tensor_bytes():
        return sum(item.nbytes for item in gc.get_objects() if issubclass(type(item), torch.Tensor))

    gc.collect()
    gc.disable()
    try:
        initial_bytes = count_tensor_bytes()
        llm = LLM(folder, **OPTIONS)
        llm.generate("hello", GREEDY)
        assert count_tensor_bytes() > initial_bytes + 4 * 2**20

        if ending == "closed":
            llm.close()
        else:
            del llm
        assert count_tensor_bytes() < initial_bytes + 2**14
    finally:
        gc.enable()


@pytest.mark.slow
def test_released_memory_returns_to_the_operating_system(tmp_path):
    # The model has many small weights, whose memory the C library would normally keep for reuse.
    folder = write_llama(tmp_path, hidden_size=512, intermediate_size=1024, num_hidden_layers=30)
    script = f"""
import psutil
from rorqual import LLM

initial_rss = psutil.Process().memory_info().rss
llm = LLM({str(folder)!r}, device="cpu", skip_tokenizer_init=True)
llm.generate([5, 6, 7])
loaded_rss = psutil.Process().memory_info().rss
del llm
final_rss = psutil.Process().memory_info().rss
print((final_rss - initial_rss) / (loaded_rss - initial_rss))
"""
    retained_fraction = float(subprocess.check_output([sys.executable, "-c", script], text=True))
    assert retained_fraction < 0.3


def test_importing_rorqual_does_not_import_torch():
    script = "import sys; from rorqual import RequestOutput, SamplingParams; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_max_new_tokens_is_a_default_in_the_checkpoint_and_a_ceiling_as_an_override(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 6}')
    params = [SamplingParams(max_tokens=limit, min_tokens=2, ignore_eos=True) for limit in (9, 2)]

    with LLM(tmp_path, **OPTIONS) as llm:
        assert llm.get_default_sampling_params().max_tokens == 6
        assert list(map(len, get_token_ids(llm.generate(["a", "b"], params)))) == [9, 2]
    with LLM(tmp_path, override_generation_config={"max_new_tokens": 5}, **OPTIONS) as llm:
        assert llm.get_default_sampling_params().max_tokens == 5
        assert list(map(len, get_token_ids(llm.generate(["a", "b"], params)))) == [5, 2]


@pytest.mark.parametrize("value", [0, 1.5, True, "5"])
def test_an_invalid_max_new_tokens_is_refused_by_name(folder, value):
    with pytest.raises(ConfigError, match="max_new_tokens="):
        LLM(folder, override_generation_config={"max_new_tokens": value}, **OPTIONS)


def test_chat_replaces_media_with_a_placeholder(llm):
    content = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    [output] = llm.chat([{"role": "user", "content": content}], GREEDY)
    assert "See\n[Unsupported Image]" in output.prompt
