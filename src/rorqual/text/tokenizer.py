"""Loads a checkpoint's tokenizer, and encodes prompts so that a user's text can never produce a control token.

Added tokens are the entries of `added_tokens` in tokenizer.json, such as role markers and `<think>`. A tokenizer
normally matches them wherever the text spells them, which would let a message forge a turn. There are two defenses:
`encode_pieces` for chat formats that mark their added tokens, and `SpecialTokenEscaper` for Jinja templates.

A special token is an added token that tokenizer.json flags as `special`. A control token is any added token that gives
a chat its structure, whether or not it has that flag.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from rorqual.checkpoint.source import read_json
from rorqual.checkpoint.tokenizer_backend import BYTE_OF_CHARACTER, TokenizerBackend
from rorqual.errors import CheckpointError, ContextLengthError, RequestError

# These are runs of digits that no user can guess, and that survive a template's filters and a tokenizer's normalizer.
_ESCAPE = str(secrets.randbits(128))  # It is inserted into an added token's spelling, which then no longer matches.
_ALIAS_DELIMITER = str(secrets.randbits(128))  # An added token's alias is its spelling between two of these.

# A text with this many characters for each allowed token may be oversized, so its tokens are counted before it is
# encoded as a whole.
_OVERSIZED_CHARS_PER_TOKEN = 8
_COUNT_SEGMENT_LEN = 2**17  # Such a text is counted this many characters at a time.
_MAX_EXTRA_TOKENS_PER_SEGMENT = 64  # Cutting a text changes the tokens near the cut, so the count allows for that.


class AddedTokenText(str):
    """A piece of a prompt that stands for one added token. Any other piece is ordinary text, whatever it spells."""


class _AliasedTokenizer(NamedTuple):
    """A copy of a tokenizer that knows its added tokens only by aliases, so that their usual spelling is plain text."""

    backend: TokenizerBackend
    added_token_pattern: re.Pattern[str]  # This matches the usual spelling of any added token.
    original_ids: dict[int | None, int]  # This maps each alias's id to the id of the added token that it stands for.


class Tokenizer:
    """A model's tokenizer, loaded from tokenizer.json and the files that name its special tokens.

    It is thread-safe, and encoding releases the GIL. Of its methods, only `encode` and `decode` are public API.
    """

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise CheckpointError(f"{path} is missing: add it, or set skip_tokenizer_init and send token ids")
        self._backend = TokenizerBackend.from_file(path)

        self.folder = folder
        self.config = _read_tokenizer_config(folder)
        self.special_tokens_map = _find_special_tokens(self.config)
        eos_token = self.special_tokens_map.get("eos_token")
        self.eos_token_id: int | None = self._backend.token_to_id(eos_token) if eos_token else None

        self.added_tokens = self._backend.added_tokens
        self.special_token_ids = frozenset(token_id for token_id, token in self.added_tokens.items() if token.special)
        self.added_token_ids = {token.content: token_id for token_id, token in self.added_tokens.items()}

        # The ids of `<think>` and `</think>`, if the model has both.
        self.think_token_ids: tuple[int, int] | None = None
        if "<think>" in self.added_token_ids and "</think>" in self.added_token_ids:
            self.think_token_ids = (self.added_token_ids["<think>"], self.added_token_ids["</think>"])

        # This cache needs no limit, because it holds at most one entry for each of the model's tokens.
        self._standalone_texts: dict[int, str] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the token ids of `text`. Text that spells an added token, such as `<think>`, becomes that token.

        Args:
            text: The text to encode.
            add_special_tokens: Whether to add the tokens that tokenizer.json puts around every text, such as BOS.

        Raises:
            RequestError: The text is not valid Unicode.
        """
        return _encode(self._backend, [text], add_special_tokens)[0]

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of the tokens. Bytes that do not form a character become U+FFFD.

        Args:
            ids: The token ids to decode.
            skip_special_tokens: Whether to leave out the tokens that the tokenizer flags as special, such as EOS.
        """
        return self._backend.decode(ids, skip_special_tokens)

    def decode_without_gil(self, token_ids: list[int]) -> str:
        """Decodes like `decode`, but releases the GIL, so that a long list does not stall other threads."""
        return self._backend.decode_long(token_ids)

    def encode_pieces(self, pieces: Iterable[str]) -> list[int]:
        """Encodes a prompt in which only the `AddedTokenText` pieces become added tokens."""
        grouped = groupby(pieces, lambda piece: isinstance(piece, AddedTokenText))
        runs = [(is_added, list(run)) for is_added, run in grouped]
        texts = ["".join(run) for is_added, run in runs if not is_added]
        encoded_texts = iter(_encode(self._aliased.backend, texts, add_special_tokens=False))

        token_ids: list[int] = []
        for is_added, run in runs:
            if not is_added:
                token_ids += next(encoded_texts)
                continue
            try:
                token_ids += [self.added_token_ids[piece] for piece in run]
            except KeyError as error:
                message = f"these messages need the token {error}, which the tokenizer lacks"
                raise RequestError(message, "messages") from None
        return token_ids

    def encode_escaped(self, text: str) -> list[int]:
        """Encodes a rendered chat, in which the spellings that a `SpecialTokenEscaper` has escaped stay plain text."""
        if _ESCAPE not in text:
            return self.encode(text, add_special_tokens=False)

        # Any spelling without an escape comes from the template, and is replaced by its alias. The escapes can then be
        # removed, because the aliased tokenizer treats the usual spellings as plain text.
        backend, added_token_pattern, original_ids = self._aliased
        aliased_text = added_token_pattern.sub(rf"{_ALIAS_DELIMITER}\g<0>{_ALIAS_DELIMITER}", text)
        [token_ids] = _encode(backend, [unescape(aliased_text)], add_special_tokens=False)
        return [original_ids.get(token_id, token_id) for token_id in token_ids]

    def refuse_oversized_text(self, text: str, max_tokens: int | None) -> None:
        """Raises `RequestError` for a text that is far over the limit, since encoding it all could take gigabytes."""
        if max_tokens is None:
            return
        min_oversized_len = max(_OVERSIZED_CHARS_PER_TOKEN * max_tokens, 2 * _COUNT_SEGMENT_LEN)
        if len(text) < min_oversized_len:
            return

        min_num_tokens = 0
        for start in range(0, len(text), _COUNT_SEGMENT_LEN):
            segment = text[start : start + _COUNT_SEGMENT_LEN]
            min_num_tokens += len(self.encode(segment, add_special_tokens=False)) - _MAX_EXTRA_TOKENS_PER_SEGMENT
            if min_num_tokens > max_tokens:
                cause = f"the prompt has over {min_num_tokens} tokens"
                raise ContextLengthError(cause, "prompt", num_tokens=min_num_tokens, max_model_len=max_tokens)

    def ends_in_reasoning(self, prompt_token_ids: list[int]) -> bool:
        """Returns whether the prompt's last added token is `<think>`, so that its output starts as reasoning."""
        if self.think_token_ids is None:
            return False
        think_start_id, _ = self.think_token_ids
        return self.find_last_added_id(prompt_token_ids) == think_start_id

    def find_last_added_id(self, token_ids: list[int]) -> int | None:
        return next(filter(self.added_tokens.__contains__, reversed(token_ids)), None)

    def get_standalone_text(self, token_id: int) -> str:
        """Returns the text that the token adds after any complete character, or "" if that depends on its neighbors."""
        text = self._standalone_texts.get(token_id)
        if text is None:
            text = self.decode([token_id]) if self._backend.decodes_bytes_only else ""
            if "\ufffd" in text:  # The token holds part of a character.
                text = ""
            self._standalone_texts[token_id] = text
        return text

    def id_to_token(self, token_id: int) -> str:
        """Returns the token as the vocabulary spells it, or "" for an unknown id."""
        return self._backend.id_to_token(token_id) or ""

    def has_token(self, token_id: int) -> bool:
        """Returns whether the tokenizer knows the id. A model's vocabulary is often padded beyond its tokenizer's."""
        return self._backend.id_to_token(token_id) is not None

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the UTF-8 bytes that one token stands for, which may be only part of a character."""
        token = self.id_to_token(token_id)
        if token_id in self.added_tokens:
            return self.added_tokens[token_id].content.encode()
        if self._backend.is_byte_level:
            return b"".join(
                bytes([BYTE_OF_CHARACTER[char]]) if char in BYTE_OF_CHARACTER else char.encode() for char in token
            )

        # SentencePiece spells a raw byte as `<0xAB>`, and a space as `▁`.
        if byte_token := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte_token[1])
        return token.replace("▁", " ").encode()

    @cached_property
    def _aliased(self) -> _AliasedTokenizer:
        aliases = {}
        for token_id, token in self.added_tokens.items():
            content = _ALIAS_DELIMITER + token.content + _ALIAS_DELIMITER
            aliases[token_id] = tokenizers.AddedToken(
                content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
        backend = self._backend.with_added_tokens(list(aliases.values()))
        original_ids = {backend.token_to_id(alias.content): token_id for token_id, alias in aliases.items()}

        # Longer spellings come first, so that a token wins over another that is a prefix of it.
        spellings = sorted((token.content for token in self.added_tokens.values()), key=len, reverse=True)
        added_token_pattern = re.compile("|".join(map(re.escape, spellings)))
        return _AliasedTokenizer(backend, added_token_pattern, original_ids)


class SpecialTokenEscaper:
    """Escapes the spellings of added tokens in a user's text, which `Tokenizer.encode_escaped` then keeps as text."""

    def __init__(self, spellings: Iterable[str]) -> None:
        tails_by_first_char: dict[str, list[str]] = {}
        for spelling in spellings:
            tails_by_first_char.setdefault(re.escape(spelling[0]), []).append(re.escape(spelling[1:]))

        # The pattern consumes only the first character of a spelling, so it also finds spellings that overlap.
        alternatives = [f"{first_char}(?={'|'.join(tails)})" for first_char, tails in tails_by_first_char.items()]
        never_matches = "(?!)"
        self._pattern = re.compile("|".join(alternatives) or never_matches)

    def __call__(self, value: Any) -> Any:
        """Returns a copy of JSON-like data in which every string is escaped."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{_ESCAPE}", value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value


def unescape(text: str) -> str:
    """Removes the escapes that a `SpecialTokenEscaper` has inserted."""
    return text.replace(_ESCAPE, "")


def _read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Merges special_tokens_map.json and tokenizer_config.json, of which the latter takes precedence."""
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            config |= {key: value for key, value in read_json(folder / name).items() if value is not None}
    return config


def _find_special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Returns the spellings of `bos_token`, `eos_token` and the like, which may be given as strings or as objects."""
    special_tokens = {}
    for key, value in config.items():
        spelling = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(spelling, str):
            special_tokens[key] = spelling
    return special_tokens


def _encode(backend: TokenizerBackend, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    """Encodes a batch of texts, after checking that they are valid Unicode."""
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt holds half of a surrogate pair, which is not valid Unicode", "prompt") from None
    return backend.encode_batch(texts, add_special_tokens)
