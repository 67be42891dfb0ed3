"""Runs a conversation in the terminal. Answers go to standard output, and everything else to standard error."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from rich.console import Console

from rorqual.client.chat_client import ChatClient, ChatReply, JsonObject
from rorqual.client.http import ServerError
from rorqual.client.stream import Delta
from rorqual.escaping import escape
from rorqual.files import open_text

# These can control a terminal: C0 apart from tab and newline, C1, Unicode's line breaks, and bidirectional overrides.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class TerminalChat:
    """Holds a conversation's messages, and prints each reply as it arrives."""

    def __init__(self, client: ChatClient, system_prompt: str | None, options: JsonObject, show_stats: bool) -> None:
        self._client = client
        self._options = options
        self._show_stats = show_stats
        self._messages: list[JsonObject] = []
        if system_prompt:
            self._messages.append({"role": "system", "content": system_prompt})
        self._stderr = Console(stderr=True)
        self._is_reasoning_line_open = False
        self._is_content_line_open = False

    def run(self) -> None:
        """Sends each line of input as a message.

        A failure ends piped input, but at a terminal it only loses the message that failed.
        """
        if not sys.stdin.isatty():
            for line in open_piped_input():
                if line.strip():
                    self.send(line.removesuffix("\n"))
            return

        self._print_dim(f"Chatting with {self._client.model}. Ctrl-C stops a reply, and Ctrl-D leaves.\n")
        for line in _read_typed_lines():
            try:
                self.send(line)
            except KeyboardInterrupt:
                self._print_dim("Stopped. The model will not see that message again.\n")
            except ServerError as error:
                self._print_dim(f"{error}\n")

    def send(self, text: str) -> None:
        """Sends one user message and prints the reply. Both join the history only if the reply completes."""
        message = {"role": "user", "content": text}
        try:
            reply = self._client.chat([*self._messages, message], self._options, self._print_delta)
        finally:
            self._end_reasoning_line()
            self._end_content_line()
        self._messages += [message, {"role": "assistant", "content": reply.content}]

        if reply.finish_reason == "length":
            self._print_dim("The reply was cut off at the limit of tokens.\n")
        if self._show_stats:
            self._print_dim(f"{_format_stats(reply)}\n")

    def _print_delta(self, delta: Delta) -> None:
        if delta.reasoning_text:
            self._print_dim(delta.reasoning_text)
            self._is_reasoning_line_open = not delta.reasoning_text.endswith("\n")
        if delta.content:
            self._end_reasoning_line()
            print(escape(delta.content, keep=_is_safe_in_reply), end="", flush=True)
            self._is_content_line_open = not delta.content.endswith("\n")

    def _end_reasoning_line(self) -> None:
        if self._is_reasoning_line_open:
            self._is_reasoning_line_open = False
            print(file=sys.stderr, flush=True)

    def _end_content_line(self) -> None:
        if self._is_content_line_open:
            self._is_content_line_open = False
            print(flush=True)

    def _print_dim(self, text: str) -> None:
        """Writes to standard error. Unlike `Console.print`, `Console.out` does not interpret markup in the text."""
        self._stderr.out(escape(text, keep=_is_safe_in_reply), style="dim", end="", highlight=False)


def open_piped_input() -> io.TextIOWrapper:
    """Opens standard input as text, in UTF-8 or in the UTF-16 that Windows tools write."""
    return open_text(io.FileIO(sys.stdin.fileno(), closefd=False), errors="replace")


def _read_typed_lines() -> Iterator[str]:
    """Prompts for lines until Ctrl-D, and yields those that are not blank."""
    with suppress(ImportError):
        import readline  # noqa: F401 (Importing it gives `input` line editing and history.)
    with suppress(EOFError):
        while True:
            line = input("> ")
            if line.strip():
                yield line
    print()


def _is_safe_in_reply(char: str) -> bool:
    """Accepts more than `str.isprintable`, which rejects no-break spaces, zero-width joiners and new emoji."""
    return _CONTROL_CHARACTER.match(char) is None


def _format_stats(reply: ChatReply) -> str:
    num_tokens = reply.usage.completion_tokens
    parts = ["the server counted no tokens" if num_tokens is None else f"{num_tokens} tokens"]

    num_timed_tokens = (num_tokens or 0) - reply.num_first_chunk_tokens
    decode_s = reply.last_token_s - reply.first_token_s
    if num_timed_tokens > 0 and decode_s > 0:
        parts.append(f"{num_timed_tokens / decode_s:.1f} tokens/s")
    if reply.first_token_s:
        parts.append(f"first after {reply.first_token_s:.2f} s")
    if reply.usage.prompt_tokens:
        parts.append(f"prompt {reply.usage.prompt_tokens} tokens, {reply.usage.cached_tokens or 0} cached")
    return f"[{', '.join(parts)}]"
