import json
from collections import Counter

import pytest

from rorqual.bench.vocabulary import Vocabulary, find_vocabulary
from rorqual.bench.workloads import Workload
from rorqual.errors import BenchError
from tests.support.checkpoints import write_deepseek_chat
from tests.support.tokenizers import write_tokenizer

IDS = Vocabulary(size=1000)


@pytest.fixture
def vocabulary(tmp_path):
    return Vocabulary(write_tokenizer(tmp_path / "tokenizer"))


@pytest.fixture
def from_file(tmp_path, vocabulary):
    def turns(name, text, encoding="utf-8", vocabulary=vocabulary, **options):
        (path := tmp_path / "data.jsonl").write_bytes(text.encode(encoding))
        defaults = {"num_prompts": 2, "output_len": -1, "shuffle": False, "chat_template": False}
        measured, _ = Workload(name, path=path, **defaults | options).sample(vocabulary)
        return [(turn.prompt, turn.prompt_len, turn.output_len) for [turn] in measured]

    return turns


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
def test_random_text_has_the_length_asked_for(tmp_path, kind):
    vocabulary = Vocabulary(write_tokenizer(tmp_path, kind))
    measured, _ = Workload(num_prompts=20, input_len=200, prefix_len=50).sample(vocabulary)
    assert {len(vocabulary.tokenizer.encode(turn.prompt)) for [turn] in measured} == {250}
    assert (len({turn.prompt[:50] for [turn] in measured}), len({turn.prompt for [turn] in measured})) == (1, 20)


def test_lengths_cover_their_range():
    measured, _ = Workload(num_prompts=300, input_len=10, output_len=1, range_ratio=0.25, prefix_len=3).sample(IDS)
    assert {len(turn.prompt) - 3 for [turn] in measured} == set(range(7, 14))
    assert {turn.output_len for [turn] in measured} == {1, 2}


def test_the_seed_alone_decides_the_measured_prompts():
    measured, warmups = Workload(num_prompts=5, num_warmups=3).sample(IDS)
    assert measured == Workload(num_prompts=5).sample(IDS)[0] != Workload(num_prompts=5, seed=1).sample(IDS)[0]
    assert len(warmups) == 3 and not any(warmup in measured for warmup in warmups)


def test_prefixes_are_shared_evenly():
    measured, _ = Workload(num_prompts=14, num_prefixes=4, prefix_len=8, input_len=8).sample(IDS)
    assert sorted(Counter(tuple(turn.prompt[:8]) for [turn] in measured).values()) == [3, 3, 4, 4]


def test_turns_add_up_to_the_requests_and_only_the_first_has_the_prefix():
    measured, _ = Workload(num_prompts=5, num_turns=3, prefix_len=4, input_len=2).sample(IDS)
    assert [[turn.prompt_len for turn in turns] for turns in measured] == [[6, 2, 2], [6, 2]]


def test_an_absurd_load_is_refused():
    with pytest.raises(BenchError, match="lower --num-prompts"):
        Workload(num_prompts=10**6, input_len=10**6).sample(IDS)


def test_a_model_without_a_tokenizer_gets_ids_where_the_endpoint_takes_them(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"vocab_size": 3}}')
    [[ids]], [[text]] = (
        Workload(num_prompts=1).sample(find_vocabulary(str(tmp_path), None, False, ids_allowed))[0]
        for ids_allowed in (True, False)
    )
    assert set(ids.prompt) == {0, 1, 2} and len(text.prompt.split()) == 1024


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_custom_files_as_people_save_them(from_file, encoding):
    text = '\r\n{"prompt": "a\u2028b", "output_tokens": 3}\r\n  \r\n{"prompt": "c", "output_tokens": 4.0}'
    assert from_file("custom", text, encoding) == [("a\u2028b", 5, 3), ("c", 1, 4)]


def test_custom_prompts_get_the_template_and_repeat_if_allowed(from_file):
    rendered = "<s><|turn|>user\nx</s><|turn|>assistant\n<think>"
    turns = from_file("custom", '[{"prompt": "x"}]', output_len=9, chat_template=True)
    assert [(prompt, output_len) for prompt, _, output_len in turns] == [(rendered, 9)] * 2
    with pytest.raises(BenchError, match="only 1 usable"):
        from_file("custom", '{"prompt": "x"}', output_len=9, oversample=False)
    with pytest.raises(BenchError, match="--skip-chat-template"):
        from_file("custom", '{"prompt": "x"}', output_len=9, chat_template=True, vocabulary=Vocabulary())


def test_custom_prompts_get_deepseeks_own_format(tmp_path):
    vocabulary = Vocabulary(write_deepseek_chat(tmp_path))
    assert vocabulary.apply_chat_template("x") == "<｜begin▁of▁sentence｜><｜User｜>x<｜Assistant｜><think>"


def test_sharegpt_keeps_what_vllm_keeps(from_file):
    pairs = [(), (9,), (3, 9), (9, 3), (1025, 9), (1024, 1025), (1024, 1024, 5), (4, 4)]
    text = json.dumps([{"conversations": [{"value": "x" * size} for size in pair]} for pair in pairs])
    assert [turn[1:] for turn in from_file("sharegpt", text)] == [(1024, 1024), (4, 4)]
    assert [turn[1:] for turn in from_file("sharegpt", text, output_len=2)] == [(9, 2), (1024, 2)]
    with pytest.raises(BenchError, match="pass --tokenizer"):
        from_file("sharegpt", text, vocabulary=Vocabulary())


@pytest.mark.parametrize(
    ("name", "text", "message"),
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
def test_bad_files_are_named_with_the_place(from_file, name, text, message):
    with pytest.raises(BenchError, match=rf"data\.jsonl,? {message}"):
        from_file(name, text)
