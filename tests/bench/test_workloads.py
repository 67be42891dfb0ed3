"""Tests the prompts that benchmarks build, at random or from a dataset file."""

import json
from collections import Counter

import pytest

from rorqual.bench.vocabulary import Vocabulary, find_vocabulary
from rorqual.bench.workloads import Turn, Workload
from rorqual.errors import BenchError
from tests.support.checkpoints import write_deepseek_chat
from tests.support.tokenizers import write_tokenizer

TOKEN_ID_VOCABULARY = Vocabulary(size=1000)
VOCABULARY_WITHOUT_TOKENIZER = Vocabulary()


def sample_turns(vocabulary=TOKEN_ID_VOCABULARY, **fields):
    """Returns the only turn of each measured conversation."""
    measured, _ = Workload(**fields).sample(vocabulary)
    return [turn for [turn] in measured]


@pytest.fixture
def sample_file(tmp_path):
    """Returns a function that saves a dataset, and samples two turns from it with a tokenizer of one token a byte."""
    byte_vocabulary = Vocabulary(write_tokenizer(tmp_path / "tokenizer"))

    def sample(dataset_name, text, encoding="utf-8", vocabulary=byte_vocabulary, **fields):
        path = tmp_path / "data.jsonl"
        path.write_bytes(text.encode(encoding))
        defaults = {"num_prompts": 2, "output_len": -1, "shuffle": False, "chat_template": False}
        return sample_turns(vocabulary, name=dataset_name, path=path, **(defaults | fields))

    return sample


@pytest.mark.parametrize("tokenizer_kind", ["byte_level", "metaspace"])
def test_random_text_has_the_requested_length_and_a_shared_prefix(tmp_path, tokenizer_kind):
    vocabulary = Vocabulary(write_tokenizer(tmp_path, tokenizer_kind))
    prompts = [turn.prompt for turn in sample_turns(vocabulary, num_prompts=20, input_len=200, prefix_len=50)]
    assert {len(vocabulary.tokenizer.encode(prompt)) for prompt in prompts} == {250}
    assert len({prompt[:50] for prompt in prompts}) == 1
    assert len(set(prompts)) == 20


def test_random_lengths_cover_their_range():
    turns = sample_turns(num_prompts=300, input_len=10, output_len=1, range_ratio=0.25, prefix_len=3)
    assert {len(turn.prompt) - 3 for turn in turns} == set(range(7, 14))
    assert {turn.output_len for turn in turns} == {1, 2}


def test_the_measured_prompts_depend_on_the_seed_and_not_on_the_warmups():
    measured, warmups = Workload(num_prompts=5, num_warmups=3).sample(TOKEN_ID_VOCABULARY)
    measured_without_warmups, _ = Workload(num_prompts=5).sample(TOKEN_ID_VOCABULARY)
    measured_with_other_seed, _ = Workload(num_prompts=5, seed=1).sample(TOKEN_ID_VOCABULARY)

    assert measured == measured_without_warmups
    assert measured != measured_with_other_seed
    assert len(warmups) == 3
    assert not any(warmup in measured for warmup in warmups)


def test_prefixes_are_shared_evenly():
    turns = sample_turns(num_prompts=14, num_prefixes=4, prefix_len=8, input_len=8)
    prefix_counts = Counter(tuple(turn.prompt[:8]) for turn in turns)
    assert sorted(prefix_counts.values()) == [3, 3, 4, 4]


def test_turns_add_up_to_num_prompts_and_only_a_first_turn_has_the_prefix():
    measured, _ = Workload(num_prompts=5, num_turns=3, prefix_len=4, input_len=2).sample(TOKEN_ID_VOCABULARY)
    prompt_lens = [[turn.prompt_len for turn in conversation] for conversation in measured]
    assert prompt_lens == [[6, 2, 2], [6, 2]]


def test_a_workload_too_large_for_memory_is_refused():
    with pytest.raises(BenchError, match="lower --num-prompts"):
        sample_turns(num_prompts=10**6, input_len=10**6)


def test_a_model_without_a_tokenizer_gets_token_ids_if_the_endpoint_takes_them(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"vocab_size": 3}}')

    def sample_prompt(allow_token_ids):
        vocabulary = find_vocabulary(
            str(tmp_path), tokenizer_name=None, skip_tokenizer=False, allow_token_ids=allow_token_ids
        )
        [turn] = sample_turns(vocabulary, num_prompts=1)
        return turn.prompt

    assert set(sample_prompt(allow_token_ids=True)) == {0, 1, 2}
    assert len(sample_prompt(allow_token_ids=False).split()) == 1024


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_custom_file_may_have_any_encoding_crlf_and_blank_lines(sample_file, encoding):
    text = '\r\n{"prompt": "a\u2028b", "output_tokens": 3}\r\n  \r\n{"prompt": "c", "output_tokens": 4.0}'
    assert sample_file("custom", text, encoding) == [
        Turn("a\u2028b", prompt_len=5, output_len=3),
        Turn("c", prompt_len=1, output_len=4),
    ]


def test_custom_prompts_get_the_chat_template_and_repeat(sample_file):
    turns = sample_file("custom", '[{"prompt": "x"}]', output_len=9, chat_template=True)
    assert [turn.prompt for turn in turns] == ["<s><|turn|>user\nx</s><|turn|>assistant\n<think>"] * 2
    assert [turn.output_len for turn in turns] == [9, 9]


def test_a_short_file_is_refused_without_oversampling(sample_file):
    with pytest.raises(BenchError, match="only 1 usable"):
        sample_file("custom", '{"prompt": "x"}', output_len=9, oversample=False)


def test_a_missing_chat_template_names_the_flag_that_skips_it(sample_file):
    with pytest.raises(BenchError, match="--skip-chat-template"):
        sample_file(
            "custom", '{"prompt": "x"}', output_len=9, chat_template=True, vocabulary=VOCABULARY_WITHOUT_TOKENIZER
        )


def test_a_deepseek_model_gets_its_own_chat_format(tmp_path):
    vocabulary = Vocabulary(write_deepseek_chat(tmp_path))
    assert vocabulary.apply_chat_template("x") == "<｜begin▁of▁sentence｜><｜User｜>x<｜Assistant｜><think>"


def test_sharegpt_keeps_the_entries_that_vllm_keeps(sample_file):
    message_lens = [(), (9,), (3, 9), (9, 3), (1025, 9), (1024, 1025), (1024, 1024, 5), (4, 4)]
    text = json.dumps([{"conversations": [{"value": "x" * length} for length in lens]} for lens in message_lens])

    turns = sample_file("sharegpt", text)
    assert [(turn.prompt_len, turn.output_len) for turn in turns] == [(1024, 1024), (4, 4)]
    turns = sample_file("sharegpt", text, output_len=2)
    assert [(turn.prompt_len, turn.output_len) for turn in turns] == [(9, 2), (1024, 2)]
    with pytest.raises(BenchError, match="pass --tokenizer"):
        sample_file("sharegpt", text, vocabulary=VOCABULARY_WITHOUT_TOKENIZER)


@pytest.mark.parametrize(
    ("dataset_name", "text", "message"),
    [
        ("custom", " \n", "holds no prompts"),
        ("custom", '{"prompt": "a"}\n\n{"prompt": ', "line 3, is not valid JSON"),
        ("custom", '\n{"text": "a"}', 'line 2, must be an object with text in "prompt"'),
        ("custom", '{"prompt": "a"}', "line 1, must have a whole number"),
        ("custom", '{"prompt": "a", "output_tokens": NaN}', "line 1, must have a whole number"),
        ("custom", '{"prompt": "\\ud800", "output_tokens": 1}', "line 1, holds half of a surrogate"),
        ("sharegpt", '[\n{"conversations": []},\n]', "line [23], is not valid JSON"),
        ("sharegpt", '[{"conversations": []}, {"prompt": "a"}]', "entry 2, must be an object"),
        ("sharegpt", '[{"conversations": []}]', "has no conversation"),
    ],
)
def test_an_error_names_the_file_and_the_location(sample_file, dataset_name, text, message):
    with pytest.raises(BenchError, match=rf"data\.jsonl,? {message}"):
        sample_file(dataset_name, text)
