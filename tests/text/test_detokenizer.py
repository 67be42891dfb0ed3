from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.text.detokenizer import Detokenizer
from rorqual.text.tokenizer import Tokenizer
from tests.support.tokenizers import BOS, TURN, VOCAB_SIZE, write_tokenizer


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("pieces"), "sentencepiece"))


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def pieces(tokenizer, tokens, prompt=(), skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, list(prompt), skip_special_tokens)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@settings(deadline=None)
@given(text=st.text("hello w\n中文é👩‍👩‍👧🐋", max_size=40))
def test_pieces_are_valid_text_and_join_to_the_whole(tokenizer, text):
    prompt, whole = tokenizer.encode("🐋!"), tokenizer.encode("🐋!" + text)
    assert "".join(pieces(tokenizer, whole[len(prompt) :], prompt)) == text


@settings(deadline=None)
@given(tokens=st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=60), stray=st.integers(0, 80))
def test_any_tokens_give_what_decoding_them_at_once_gives(byte_level, tokens, stray):
    tokens = byte_level.encode("é")[:1] * stray + tokens
    assert "".join(pieces(byte_level, tokens)) == byte_level.decode(tokens, skip_special_tokens=True)


def test_a_whole_token_is_decoded_once_however_often_it_comes(tmp_path, monkeypatch):
    tokenizer = Tokenizer(write_tokenizer(tmp_path))
    tokens = tokenizer.encode("hello world") * 100
    decoded = Mock(wraps=tokenizer.decode)
    monkeypatch.setattr(tokenizer, "decode", decoded)
    assert "".join(pieces(tokenizer, tokens)) == "hello world" * 100
    assert decoded.call_count <= len(set(tokens)) + 4  # Starting and flushing take four.


def test_endless_stray_bytes_are_released_as_they_come(tokenizer):
    stray = tokenizer.encode("é")[-1]
    *streamed, rest = pieces(tokenizer, [stray] * 1000)
    assert "".join(streamed) + rest == "\ufffd" * 1000
    assert len(rest) < 40


def test_the_first_word_keeps_its_space_only_after_other_text(sentencepiece):
    word = sentencepiece.encode("wow", add_special_tokens=False)
    assert "".join(pieces(sentencepiece, word, sentencepiece.encode("hello"))) == " wow"
    assert "".join(pieces(sentencepiece, word, [BOS])) == "wow"


def test_special_tokens_show_only_on_request(byte_level):
    tokens = [*byte_level.encode("a"), TURN, *byte_level.encode("b")]
    assert "".join(pieces(byte_level, tokens)) == "ab"
    assert "".join(pieces(byte_level, tokens, skip_special_tokens=False)) == "a<|turn|>b"


def test_token_bytes_join_to_the_text(tokenizer):
    text = "hello wörld 中文\n<think>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, False))).decode().lstrip() == text
