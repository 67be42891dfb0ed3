"""Text, token ids or a conversation become a prompt."""

import logging
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rorqual.checkpoint.source import read_json
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError, RequestError
from rorqual.text.chat.chat_template import ChatTemplate, find_chat_template
from rorqual.text.chat.conversation import Chat, settle_thinking
from rorqual.text.chat.deepseek import DeepseekFormat
from rorqual.text.chat.output_parser import CallSyntax
from rorqual.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    field: str = "prompt"  # what an error blames


class PromptEncoder:
    """Safe to share between threads."""

    def __init__(self, config: EngineConfig, folder: Path, chat_template: str | None = None) -> None:
        self.tokenizer: Tokenizer | None = None
        self._format: ChatTemplate | DeepseekFormat | None = None
        self._calls: CallSyntax | None = None
        self._no_chat = "chat needs a tokenizer, and none is loaded: send a prompt of token ids"
        if config.skip_tokenizer_init or (config.load_format == "dummy" and not (folder / "tokenizer.json").exists()):
            logger.info("No tokenizer: prompts and outputs are token ids")
            return
        self.tokenizer = Tokenizer(folder)
        native = DeepseekFormat.of(read_json(folder / "config.json") | (config.hf_overrides or {}), self.tokenizer)
        self._calls = native.calls if native and native.calls.markers else None
        if native and not native.missing and not chat_template:
            self._format = native
        elif source := chat_template or find_chat_template(folder, self.tokenizer):
            self._format = ChatTemplate(source, self.tokenizer, self._calls)
        lack = f"its tokenizer lacks {' '.join(native.missing)}" if native else "it has no chat template"
        self._no_chat = (
            f"this model cannot chat, because {lack}: send a plain prompt, or supply a chat template with "
            "--chat-template (chat_template= in Python)"
        )

    def chat_format(self, chat_template: str | None = None) -> ChatTemplate | DeepseekFormat:
        if chat_template and self.tokenizer:
            return ChatTemplate(chat_template, self.tokenizer, self._calls)
        if self._format is None:
            raise RequestError(self._no_chat, "messages")
        return self._format

    def check_defaults(self, variables: Mapping[str, Any]) -> None:
        """Those that would make every chat fail should stop the server from starting."""
        try:
            self.encode_chat(Chat([{"role": "user", "content": "Hello"}], variables=settle_thinking(variables)))
        except RequestError as error:
            if error.field != "messages":
                raise ConfigError(f"--default-chat-template-kwargs: {error}") from None

    def encode(
        self, prompt: str | Iterable[int], add_special_tokens: bool = True, most_tokens: int | None = None
    ) -> Prompt:
        """Text that is far longer than `most_tokens` is refused early. The exact check is the caller's."""
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise RequestError("the prompt must be token ids, because no tokenizer is loaded", "prompt")
            self.tokenizer.refuse_huge(prompt, most_tokens)
            return Prompt(self.tokenizer.encode(prompt, add_special_tokens), prompt)
        try:
            return Prompt(list(map(operator.index, prompt)))
        except TypeError:
            raise RequestError("a prompt must be a string or a list of token ids", "prompt") from None

    def encode_chat(self, chat: Chat, most_tokens: int | None = None, chat_template: str | None = None) -> Prompt:
        text, token_ids = self.chat_format(chat_template).encode_chat(chat, most_tokens)
        return Prompt(token_ids, text, "messages")
