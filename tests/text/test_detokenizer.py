"""Incremental decoding gives the same text as decoding all the tokens at once."""

from unittest.mock import Mock

import pytest
from hypothesis import given, settings, strategies

from rorqual.text.detokenizer import Detokenizer
from rorqual.text.tokenizer import Tokenizer
from tests.support.tokenizers import BOS, TURN, VOCAB_SIZE, write_tokenizer


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("byte_level")))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("sentencepiece"), "sentencepiece"))


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def detokenize(tokenizer, token_ids, prompt_token_ids=(), skip_special_tokens=True):
    """Pushes the tokens one at a time, and returns all the text, including what `flush` emits."""
    detokenizer = Detokenizer(tokenizer, list(prompt_token_ids), skip_special_tokens)
    streamed_text = "".join(detokenizer.push(token_id) for token_id in token_ids)
    return streamed_text + detokenizer.flush()


@settings(deadline=None)
@given(text=strategies.text("hello w\n中文é👩‍👩‍👧🐋", max_size=40))
def test_an_output_after_a_prompt_decodes_to_its_text(tokenizer, text):
    prompt_token_ids = tokenizer.encode("🐋!")
    output_token_ids = tokenizer.encode("🐋!" + text)[len(prompt_token_ids) :]
    assert detokenize(tokenizer, output_token_ids, prompt_token_ids) == text


@settings(deadline=None)
@given(
    random_ids=strategies.lists(strategies.integers(0, VOCAB_SIZE - 1), max_size=60),
    num_invalid_bytes=strategies.integers(0, 80),
)
def test_arbitrary_tokens_decode_as_they_do_all_at_once(byte_level, random_ids, num_invalid_bytes):
    lead_byte_id = byte_level.encode("é")[0]
    token_ids = [lead_byte_id] * num_invalid_bytes + random_ids
    assert detokenize(byte_level, token_ids) == byte_level.decode(token_ids, skip_special_tokens=True)


def test_a_token_of_complete_characters_is_decoded_only_once(tmp_path, monkeypatch):
    tokenizer = Tokenizer(write_tokenizer(tmp_path))
    token_ids = tokenizer.encode("hello world") * 100
    decode = Mock(wraps=tokenizer.decode)
    monkeypatch.setattr(tokenizer, "decode", decode)

    assert detokenize(tokenizer, token_ids) == "hello world" * 100
    assert decode.call_count <= len(set(token_ids)) + 4  # The constructor and `flush` make four calls.


def test_a_long_run_of_invalid_bytes_is_not_held_back(tokenizer):
    continuation_byte_id = tokenizer.encode("é")[-1]
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=True)
    streamed_text = "".join(detokenizer.push(continuation_byte_id) for _ in range(1000))
    held_text = detokenizer.flush()

    assert streamed_text + held_text == "\ufffd" * 1000
    assert len(held_text) < 40


def test_the_first_word_keeps_its_leading_space_only_after_other_text(sentencepiece):
    token_ids = sentencepiece.encode("wow", add_special_tokens=False)
    assert detokenize(sentencepiece, token_ids, prompt_token_ids=sentencepiece.encode("hello")) == " wow"
    assert detokenize(sentencepiece, token_ids, prompt_token_ids=[BOS]) == "wow"


def test_special_tokens_appear_only_if_they_are_not_skipped(byte_level):
    token_ids = [*byte_level.encode("a"), TURN, *byte_level.encode("b")]
    assert detokenize(byte_level, token_ids) == "ab"
    assert detokenize(byte_level, token_ids, skip_special_tokens=False) == "a<|turn|>b"


def test_the_bytes_of_the_tokens_join_to_the_text(tokenizer):
    text = "hello wörld 中文\n<think>"
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    text_bytes = b"".join(tokenizer.token_bytes(token_id) for token_id in token_ids)
    assert text_bytes.decode().lstrip() == text  # SentencePiece puts a space before the first word.
