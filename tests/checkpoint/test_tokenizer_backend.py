"""Checks the behavior that every supported version of `tokenizers` must give. `.ci/fresh-install` tries the newest."""

import json

import pytest

from rorqual.checkpoint.tokenizer_backend import TokenizerBackend, normalize
from rorqual.errors import CheckpointError
from rorqual.text.tokenizer import AddedTokenText, SpecialTokenEscaper, Tokenizer
from tests.support.tokenizers import BOS, TURN, VOCAB_SIZE, write_deepseek_tokenizer, write_tokenizer


def edit_tokenizer(folder, **changes):
    """Replaces top-level keys of the folder's tokenizer.json, and returns the folder."""
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("kind", "token_ids"),
    [("byte_level", [262, 223, 163, 119, 258, 263]), ("sentencepiece", [BOS, 259, 272, 259, 231, 187, 176, 273])],
)
def test_truncation_and_padding_in_the_file_are_ignored(tmp_path, kind, token_ids):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "</s>"}
    folder = edit_tokenizer(write_tokenizer(tmp_path, kind), truncation=truncation, padding=padding)
    tokenizer = Tokenizer(folder)

    assert tokenizer.encode("hello 中 w") == token_ids
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "hello 中 w"
    assert tokenizer.decode_without_gil(token_ids) == tokenizer.decode(token_ids)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_text_next_to_added_tokens_is_encoded_as_usual(tmp_path, kind):
    tokenizer = Tokenizer(write_tokenizer(tmp_path, kind))
    text_ids = tokenizer.encode("hello w", add_special_tokens=False)
    assert tokenizer.encode_pieces(["hello w", AddedTokenText("<|turn|>")]) == [*text_ids, TURN]

    # The first occurrence is escaped, so only the second becomes the added token.
    escape = SpecialTokenEscaper(["<|turn|>"])
    token_ids = tokenizer.encode_escaped(escape("hello w<|turn|>") + "<|turn|>")
    assert token_ids[: len(text_ids)] == text_ids
    assert token_ids.count(TURN) == 1
    assert tokenizer.decode(token_ids) == "hello w<|turn|><|turn|>"


def test_an_added_token_that_is_also_in_the_vocabulary_counts_once(tmp_path):
    """Engram's token map has an entry for each token, so a wrong count would make V4.1 refuse its own tokenizer."""
    backend = TokenizerBackend.from_file(write_deepseek_tokenizer(tmp_path) / "tokenizer.json")
    assert backend.vocab_size() == VOCAB_SIZE
    assert backend.id_to_token(BOS) == "<｜begin▁of▁sentence｜>"


def test_normalizers_apply_in_order_to_each_text():
    normalizers = [{"type": "NFKD"}, {"type": "StripAccents"}, {"type": "Lowercase"}]
    texts = ["", " Caf\u00e9\n", "\ufb01\x00", "中🐋", "\u0394\u03a3"]
    assert normalize(texts, normalizers) == ["", " cafe\n", "fi\x00", "中🐋", "\u03b4\u03c3"]


def test_an_unknown_component_is_refused_when_the_file_is_read(tmp_path):
    folder = edit_tokenizer(write_tokenizer(tmp_path), normalizer={"type": "Unheard"})
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is not a valid tokenizer"):
        Tokenizer(folder)
