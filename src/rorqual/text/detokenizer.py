"""Turns a stream of tokens into a stream of valid text."""

from rorqual.text.tokenizer import Tokenizer

_REPLACEMENT_CHAR = "\ufffd"  # what a decoder makes of bytes that are not, or not yet, a character
_MAX_TOKENS_PER_CHAR = 4  # the most that one character can span
_MAX_WINDOW_LEN = 32


class Detokenizer:
    """A token's text depends on its neighbours, so this decodes a short window and returns what is new in it."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_token_ids if skip_special_tokens else frozenset()
        self._settled = True  # No part of a character is held back.
        self._restart([])
        # The prompt's last character decides whether the reply's first word keeps its leading space.
        tail = [token for token in prompt[-_MAX_WINDOW_LEN:] if self._is_visible(token)]
        for length in range(1, _MAX_TOKENS_PER_CHAR + 1):
            if _REPLACEMENT_CHAR not in tokenizer.decode(tail[-length:]):
                self._restart(tail[-length:])
                break

    def push(self, token: int) -> str:
        # Most tokens are whole characters that follow whole characters, and need no decoding.
        if self._settled and token not in self._skipped and (text := self._tokenizer.get_standalone_text(token)):
            self._window = [token]
            self._context = 1
            self._sent = len(text)
            return text
        if not self._is_visible(token):
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        settled = text.rstrip(_REPLACEMENT_CHAR)
        new = settled[self._sent :]
        if settled == text:
            self._restart(self._window[self._context :])
        elif len(self._window) > _MAX_WINDOW_LEN:
            # A long run of stray bytes must not grow the window. Only its last mark can still become a character.
            new = text[self._sent : -1]
            self._restart(self._window[-_MAX_TOKENS_PER_CHAR:])
            self._sent -= 1
        else:
            self._sent += len(new)
        self._settled = settled == text
        return new

    def flush(self) -> str:
        """What is left when the stream ends inside a character."""
        return self._tokenizer.decode(self._window)[self._sent :]

    def _is_visible(self, token: int) -> bool:
        return token not in self._skipped and self._tokenizer.has_token(token)

    def _restart(self, context: list[int]) -> None:
        self._window = context
        self._context = len(context)
        self._sent = len(self._tokenizer.decode(context))  # characters of the window's text
        self._settled = True
