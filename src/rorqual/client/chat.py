"""A conversation in the terminal. Answers go to standard output, and everything else to standard error."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console

from rorqual.client.connection import Connection, ServerError, Turn
from rorqual.escaping import escape
from rorqual.files import open_text
from rorqual.text.chat.conversation import Json

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class TerminalChat:
    def __init__(self, connection: Connection, system_prompt: str | None, options: Json, stats: bool) -> None:
        self._connection, self._options, self._stats = connection, options, stats
        self._messages: list[Json] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._aside = Console(stderr=True)
        self._line_open = {"reasoning": False, "content": False}

    def run(self) -> None:
        """One message a line. A failure ends piped input, but at a terminal it only loses that message."""
        if not sys.stdin.isatty():
            for line in piped_input():
                if line.strip():
                    self.say(line.removesuffix("\n"))
            return
        self._note(f"Chatting with {self._connection.model}. Ctrl-C stops a reply, and Ctrl-D leaves.\n")
        for line in _typed_lines():
            try:
                self.say(line)
            except KeyboardInterrupt:
                self._note("Stopped. The model will not see that message again.\n")
            except ServerError as error:
                self._note(f"{error}\n")

    def say(self, text: str) -> None:
        message = {"role": "user", "content": text}
        try:
            turn = self._connection.chat([*self._messages, message], self._options, self._show)
        finally:
            self._end_line("reasoning")
            self._end_line("content")
        self._messages += [message, {"role": "assistant", "content": turn.content}]
        if turn.finish_reason == "length":
            self._note("The reply was cut off at the limit of tokens.\n")
        if self._stats:
            self._note(f"{_figures(turn)}\n")

    def _show(self, reasoning: str, content: str) -> None:
        if reasoning:
            self._note(reasoning)
            self._line_open["reasoning"] = not reasoning.endswith("\n")
        if content:
            self._end_line("reasoning")
            print(escape(content, keep=_is_safe_in_reply), end="", flush=True)
            self._line_open["content"] = not content.endswith("\n")

    def _end_line(self, kind: str) -> None:
        if self._line_open[kind]:
            self._line_open[kind] = False
            print(file=sys.stdout if kind == "content" else sys.stderr, flush=True)

    def _note(self, text: str) -> None:
        self._aside.out(
            escape(text, keep=_is_safe_in_reply), style="dim", end="", highlight=False
        )  # `out` reads no markup


def piped_input() -> io.TextIOWrapper:
    """UTF-8, or UTF-16 as Windows tools save it."""
    return open_text(io.FileIO(sys.stdin.fileno(), closefd=False), errors="replace")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing and history)
    with suppress(EOFError):
        while True:
            if (line := input("> ")).strip():
                yield line
    print()


def _figures(turn: Turn) -> str:
    tokens, seconds = turn.usage.completion_tokens, turn.last_s - turn.first_s
    parts = [f"{tokens} tokens"] if tokens is not None else ["the server counted no tokens"]
    if tokens and tokens > turn.first_tokens and seconds > 0:
        parts.append(f"{(tokens - turn.first_tokens) / seconds:.1f} tokens/s")
    if turn.first_s:
        parts.append(f"first after {turn.first_s:.2f} s")
    if turn.usage.prompt_tokens:
        parts.append(f"prompt {turn.usage.prompt_tokens} tokens, {turn.usage.cached_tokens or 0} cached")
    return f"[{', '.join(parts)}]"


def _is_safe_in_reply(char: str) -> bool:
    return _CONTROL_CHARACTER.match(char) is None
