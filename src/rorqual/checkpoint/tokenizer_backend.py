"""One interface to the `tokenizers` library, whose version 1.0 changed nearly every call.

Before 1.0, a `Tokenizer` encodes and decodes. From 1.0 it is only a specification, and `compile()` gives the object
that does. Both are supported, because `transformers` pins many environments to a version below 1.0.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers

from rorqual.checkpoint.source import read_text
from rorqual.errors import CheckpointError, summarize_error

_NEEDS_COMPILE = hasattr(tokenizers.Tokenizer, "compile")

# A byte-level vocabulary spells each printable byte as itself, and the other bytes as the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE_BYTES = [byte for byte in range(0x100) if byte not in _PRINTABLE_BYTES]
BYTE_OF_CHARACTER = {
    **{chr(byte): byte for byte in _PRINTABLE_BYTES},
    **{chr(0x100 + i): byte for i, byte in enumerate(_UNPRINTABLE_BYTES)},
}


class TokenizerBackend:
    """A tokenizer that never truncates or pads, whatever its file says. It is safe to share between threads."""

    def __init__(self, specification: Any) -> None:
        """Takes ownership of a `tokenizers.Tokenizer`, which is untyped here because its methods vary by version."""
        self._specification = specification
        if _NEEDS_COMPILE:
            specification.truncation = None
            specification.padding = None
            self._tokenizer = specification.compile()
            added_tokens = self._tokenizer.added_tokens
        else:
            specification.no_truncation()
            specification.no_padding()
            # The word cache is turned off, because each thread would fill its own and a server has hundreds of threads.
            if resize_cache := getattr(specification.model, "_resize_cache", None):
                resize_cache(0)
            self._tokenizer = specification
            added_tokens = specification.get_added_tokens_decoder()

        self.added_tokens: dict[int, tokenizers.AddedToken] = added_tokens
        self.is_byte_level = "ByteLevel" in repr(specification.decoder)
        # Any decoder but a lone ByteLevel may strip or add spaces, depending on a token's position.
        self.decodes_bytes_only = isinstance(specification.decoder, tokenizers.decoders.ByteLevel)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        source = read_text(path)
        try:
            return cls(tokenizers.Tokenizer.from_str(source))
        except Exception as error:  # The library raises only plain `Exception`.
            raise CheckpointError(f"{path} is not a valid tokenizer: {summarize_error(error)}") from None

    def with_added_tokens(self, added_tokens: Sequence[tokenizers.AddedToken]) -> Self:
        """Returns a tokenizer with the same model and text pipeline, only these added tokens, and no post-processor."""
        specification = tokenizers.Tokenizer(self._specification.model)
        if _NEEDS_COMPILE:
            stages = ["normalizer", "piece_normalizer", "pre_tokenizer"]
        else:
            stages = ["normalizer", "pre_tokenizer"]
        for stage in stages:
            setattr(specification, stage, getattr(self._specification, stage))
        specification.add_tokens(list(added_tokens))
        return type(self)(specification)

    def encode_batch(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """Returns the token ids of each text, and releases the GIL while it encodes."""
        encode = self._tokenizer.encode_batch if _NEEDS_COMPILE else self._tokenizer.encode_batch_fast
        return [encoding.ids for encoding in encode(texts, add_special_tokens=add_special_tokens)]

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def decode_long(self, token_ids: list[int]) -> str:
        """Decodes with the special tokens, and releases the GIL. Before 1.0, only `decode_batch` releases it."""
        if _NEEDS_COMPILE:
            return self.decode(token_ids)
        return str(self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    def id_to_token(self, token_id: int) -> str | None:
        token: str | None = self._tokenizer.id_to_token(token_id)
        return token

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def vocab_size(self) -> int:
        """Returns the number of tokens, including the added tokens."""
        # From 1.0, `get_vocab_size` counts a non-ASCII added token twice if a byte-level model also has it, as it has
        # DeepSeek's first three tokens.
        return len(set(self._tokenizer.get_vocab().values()))


def normalize(texts: list[str], normalizers: list[dict[str, Any]]) -> list[str]:
    """Applies the library's normalizers, given in the form that `tokenizer.json` has, to each text.

    From 1.0 a normalizer runs only inside a tokenizer, so this builds one whose token ids are the result's bytes.
    Python's `unicodedata` is no substitute: its tables follow another version of Unicode.
    """
    source = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        "model": {"type": "BPE", "vocab": BYTE_OF_CHARACTER, "merges": []},
    }
    backend = TokenizerBackend(tokenizers.Tokenizer.from_str(json.dumps(source)))
    return [bytes(token_ids).decode() for token_ids in backend.encode_batch(texts, add_special_tokens=False)]
