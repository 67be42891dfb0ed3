"""Decodes a stream of tokens incrementally, without ever emitting part of a character."""

from rorqual.text.tokenizer import Tokenizer

# A decoder writes this for bytes that are not a character, or not a complete one yet.
_REPLACEMENT_CHAR = "\ufffd"
_MAX_TOKENS_PER_CHAR = 4  # A character has at most four bytes in UTF-8.
_MAX_WINDOW_LEN = 32


class Detokenizer:
    """Decodes the output tokens of one sequence, one at a time.

    A token's text can depend on its neighbors, so this decodes a short window of recent tokens and returns what is new
    in the window's text. The window starts with context tokens, whose text has already been emitted.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped_ids = tokenizer.special_token_ids if skip_special_tokens else frozenset()
        self._is_at_char_boundary = True  # This is False while part of a character is held back.
        self._reset_window([])

        # The prompt's last character decides whether the output's first word keeps its leading space. The first context
        # is therefore the shortest tail of the prompt that decodes to complete characters.
        tail = [token_id for token_id in prompt_token_ids[-_MAX_WINDOW_LEN:] if self._is_visible(token_id)]
        for context_len in range(1, _MAX_TOKENS_PER_CHAR + 1):
            context = tail[-context_len:]
            if _REPLACEMENT_CHAR not in tokenizer.decode(context):
                self._reset_window(context)
                break

    def push(self, token_id: int) -> str:
        """Returns the text that the token adds, which is empty while a character is incomplete."""
        # In the common case, nothing is held back and the token holds only complete characters, so its text is cached.
        if self._is_at_char_boundary and token_id not in self._skipped_ids:
            text = self._tokenizer.get_standalone_text(token_id)
            if text:
                self._window = [token_id]
                self._context_len = 1
                self._num_emitted_chars = len(text)
                return text
        if not self._is_visible(token_id):
            return ""

        self._window.append(token_id)
        text = self._tokenizer.decode(self._window)
        complete_text = text.rstrip(_REPLACEMENT_CHAR)
        new_text = complete_text[self._num_emitted_chars :]
        if complete_text == text:
            self._reset_window(self._window[self._context_len :])
            return new_text

        if len(self._window) > _MAX_WINDOW_LEN:
            # A long run of invalid bytes must not grow the window. Only the last replacement character can still turn
            # into a real one, so everything before it is emitted.
            new_text = text[self._num_emitted_chars : -1]
            self._reset_window(self._window[-_MAX_TOKENS_PER_CHAR:])
            self._num_emitted_chars -= 1
        else:
            self._num_emitted_chars += len(new_text)
        self._is_at_char_boundary = False
        return new_text

    def flush(self) -> str:
        """Returns the text that is still held back, which is empty unless the output ends inside a character."""
        return self._tokenizer.decode(self._window)[self._num_emitted_chars :]

    def _is_visible(self, token_id: int) -> bool:
        return token_id not in self._skipped_ids and self._tokenizer.has_token(token_id)

    def _reset_window(self, context: list[int]) -> None:
        """Starts a new window from tokens whose text counts as emitted."""
        self._window = context
        self._context_len = len(context)
        self._num_emitted_chars = len(self._tokenizer.decode(context))  # This is an offset into the window's text.
        self._is_at_char_boundary = True
