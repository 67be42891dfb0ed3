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
from rorqual.text.chat.conversation import Chat, normalize_thinking_kwargs
from rorqual.text.chat.deepseek import DeepseekChatFormat
from rorqual.text.chat.output_parser import ToolFormat
from rorqual.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    error_field: str = "prompt"  # what an error blames


class PromptEncoder:
    """Safe to share between threads."""

    def __init__(self, config: EngineConfig, folder: Path, chat_template: str | None = None) -> None:
        self.tokenizer: Tokenizer | None = None
        self._chat_format: ChatTemplate | DeepseekChatFormat | None = None
        self._tool_format: ToolFormat | None = None
        self._no_chat_message = "chat needs a tokenizer, and none is loaded: send a prompt of token ids"
        if config.skip_tokenizer_init or (config.load_format == "dummy" and not (folder / "tokenizer.json").exists()):
            logger.info("No tokenizer: prompts and outputs are token ids")
            return
        self.tokenizer = Tokenizer(folder)
        native = DeepseekChatFormat.from_config(
            read_json(folder / "config.json") | (config.hf_overrides or {}), self.tokenizer
        )
        self._tool_format = native.tool_format if native and native.tool_format.added_tokens else None
        if native and not native.missing_tokens and not chat_template:
            self._chat_format = native
        elif source := chat_template or find_chat_template(folder, self.tokenizer):
            self._chat_format = ChatTemplate(source, self.tokenizer, self._tool_format)
        lack = f"its tokenizer lacks {' '.join(native.missing_tokens)}" if native else "it has no chat template"
        self._no_chat_message = (
            f"this model cannot chat, because {lack}: send a plain prompt, or supply a chat template with "
            "--chat-template (chat_template= in Python)"
        )

    def get_chat_format(self, chat_template: str | None = None) -> ChatTemplate | DeepseekChatFormat:
        if chat_template and self.tokenizer:
            return ChatTemplate(chat_template, self.tokenizer, self._tool_format)
        if self._chat_format is None:
            raise RequestError(self._no_chat_message, "messages")
        return self._chat_format

    def check_default_template_kwargs(self, variables: Mapping[str, Any]) -> None:
        """Those that would make every chat fail should stop the server from starting."""
        try:
            self.encode_chat(
                Chat([{"role": "user", "content": "Hello"}], template_kwargs=normalize_thinking_kwargs(variables))
            )
        except RequestError as error:
            if error.field != "messages":
                raise ConfigError(f"--default-chat-template-kwargs: {error}") from None

    def encode(
        self, prompt: str | Iterable[int], add_special_tokens: bool = True, max_tokens: int | None = None
    ) -> Prompt:
        """Text that is far longer than `most_tokens` is refused early. The exact check is the caller's."""
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise RequestError("the prompt must be token ids, because no tokenizer is loaded", "prompt")
            self.tokenizer.refuse_oversized_text(prompt, max_tokens)
            return Prompt(self.tokenizer.encode(prompt, add_special_tokens), prompt)
        try:
            return Prompt(list(map(operator.index, prompt)))
        except TypeError:
            raise RequestError("a prompt must be a string or a list of token ids", "prompt") from None

    def encode_chat(self, chat: Chat, max_tokens: int | None = None, chat_template: str | None = None) -> Prompt:
        text, token_ids = self.get_chat_format(chat_template).encode_chat(chat, max_tokens)
        return Prompt(token_ids, text, "messages")
