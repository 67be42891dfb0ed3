"""A checkpoint's `tokenizer.json`, with the special tokens that its other files name."""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers

from rorqual.checkpoint.source import read_json
from rorqual.checkpoint.tokenizer_backend import BYTE_OF_CHARACTER, TokenizerBackend
from rorqual.errors import CheckpointError, RequestError

# Runs of digits that no user can guess, and that survive a template's filters and a tokenizer's normaliser.
_ESCAPE = str(secrets.randbits(128))
_ALIAS = str(secrets.randbits(128))

_COUNT_SEGMENT_LEN = 2**17  # characters of a huge text that are counted at a time


class AddedTokenText(str):
    """A piece of a prompt that is one added token. Any other piece is text, whatever it spells."""


class Tokenizer:
    """Safe to share between threads. Encoding releases the interpreter lock."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise CheckpointError(f"{path} is missing: add it, or set skip_tokenizer_init and send token ids")
        self._backend = TokenizerBackend.from_file(path)

        self.config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file():
                self.config |= {key: value for key, value in read_json(folder / name).items() if value is not None}
        spellings = {k: v.get("content") if isinstance(v, dict) else v for k, v in self.config.items()}
        self.special_tokens_map = {k: v for k, v in spellings.items() if k.endswith("_token") and isinstance(v, str)}
        eos = self.special_tokens_map.get("eos_token")
        self.eos_token_id: int | None = self._backend.token_to_id(eos) if eos else None

        self.added_tokens = self._backend.added_tokens
        self.special_token_ids = frozenset(id for id, token in self.added_tokens.items() if token.special)
        self.added_token_ids = {token.content: id for id, token in self.added_tokens.items()}
        opens, closes = self.added_token_ids.get("<think>"), self.added_token_ids.get("</think>")
        self.think_token_ids = None if opens is None or closes is None else (opens, closes)
        self._standalone_texts: dict[int, str] = {}  # This holds at most one entry for each of the model's tokens.

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._backend, [text], add_special_tokens)[0]

    def encode_pieces(self, pieces: Iterable[str]) -> list[int]:
        runs = [(marked, list(run)) for marked, run in groupby(pieces, lambda piece: isinstance(piece, AddedTokenText))]
        texts = iter(_encode(self._aliased[0], ["".join(run) for marked, run in runs if not marked], False))
        ids: list[int] = []
        try:
            for marked, run in runs:
                ids += [self.added_token_ids[marker] for marker in run] if marked else next(texts)
        except KeyError as error:
            raise RequestError(
                f"these messages need the token {error}, which the tokenizer lacks", "messages"
            ) from None
        return ids

    def encode_escaped(self, text: str) -> list[int]:
        """Encodes a rendered chat, in which the markers that a `Quoter` has touched are ordinary text."""
        if _ESCAPE not in text:
            return self.encode(text, add_special_tokens=False)
        twin, markers, real_ids = self._aliased
        aliased = markers.sub(rf"{_ALIAS}\g<0>{_ALIAS}", text).replace(_ESCAPE, "")
        return [real_ids.get(id, id) for id in _encode(twin, [aliased], add_special_tokens=False)[0]]

    def refuse_oversized_text(self, text: str, most_tokens: int | None) -> None:
        """Stops counting once a text is far over the limit, as encoding all of it could take gigabytes."""
        if most_tokens is None or len(text) < max(8 * most_tokens, 2 * _COUNT_SEGMENT_LEN):
            return
        count = 0
        for start in range(0, len(text), _COUNT_SEGMENT_LEN):
            count += (
                len(self.encode(text[start : start + _COUNT_SEGMENT_LEN], False)) - 64
            )  # a cut changes the tokens near it
            if count > most_tokens:
                limit = f"the maximum context length is {most_tokens} tokens"
                raise RequestError(f"the prompt has over {count} tokens, but {limit}", "prompt")

    def ends_in_reasoning(self, prompt: list[int]) -> bool:
        """Whether a reply to it starts inside `<think>`."""
        added = filter(self.added_tokens.__contains__, reversed(prompt))
        return self.think_token_ids is not None and next(added, None) == self.think_token_ids[0]

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens)

    def decode_without_gil(self, ids: list[int]) -> str:
        """Unlike `decode`, this releases the interpreter lock."""
        return self._backend.decode_long(ids)

    def get_standalone_text(self, id: int) -> str:
        """The token's text after any whole character. It is empty if that text depends on the token's neighbours."""
        text = self._standalone_texts.get(id)
        if text is None:
            text = self.decode([id]) if self._backend.decodes_bytes_only else ""
            if "\ufffd" in text:  # The token holds part of a character.
                text = ""
            self._standalone_texts[id] = text
        return text

    def id_to_token(self, id: int) -> str:
        """As the vocabulary spells it."""
        return self._backend.id_to_token(id) or ""

    def has_token(self, id: int) -> bool:
        """Models often have more rows than their tokenizer has tokens."""
        return self._backend.id_to_token(id) is not None

    def token_bytes(self, id: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        piece = self.id_to_token(id)
        if id in self.added_tokens:
            return self.added_tokens[id].content.encode()
        if self._backend.is_byte_level:
            return b"".join(bytes([BYTE_OF_CHARACTER[c]]) if c in BYTE_OF_CHARACTER else c.encode() for c in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    @cached_property
    def _aliased(self) -> tuple[TokenizerBackend, re.Pattern[str], dict[int | None, int]]:
        """The same tokenizer, but knowing its added tokens only by aliases, so that their usual spelling is text."""
        aliases = {
            id: tokenizers.AddedToken(
                _ALIAS + token.content + _ALIAS, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for id, token in self.added_tokens.items()
        }
        twin = self._backend.with_added_tokens(list(aliases.values()))
        spellings = sorted((token.content for token in self.added_tokens.values()), key=len, reverse=True)
        real_ids = {twin.token_to_id(alias.content): id for id, alias in aliases.items()}
        return twin, re.compile("|".join(map(re.escape, spellings))), real_ids


class SpecialTokenEscaper:
    """Defuses markers in text that a user wrote. `Tokenizer.encode_quoted` restores their spelling."""

    def __init__(self, markers: Iterable[str]) -> None:
        tails: dict[str, list[str]] = {}
        for marker in markers:
            tails.setdefault(re.escape(marker[0]), []).append(re.escape(marker[1:]))
        # Only a marker's first character is consumed, so overlapping markers are all found.
        self._starts = re.compile("|".join(f"{head}(?={'|'.join(rest)})" for head, rest in tails.items()) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """A copy of JSON-like data, with every string quoted."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{_ESCAPE}", value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value


def unescape(text: str) -> str:
    return text.replace(_ESCAPE, "")


def _encode(backend: TokenizerBackend, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt holds half of a surrogate pair, which is not valid Unicode", "prompt") from None
    return backend.encode_batch(texts, add_special_tokens)
