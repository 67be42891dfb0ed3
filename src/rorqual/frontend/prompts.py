"""Encodes text, token ids or a conversation as a prompt."""

import logging
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rorqual.checkpoint.source import read_json
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError, RequestError
from rorqual.text.chat.chat_template import ChatTemplate, NamedChatTemplates, find_chat_template
from rorqual.text.chat.conversation import Chat, normalize_thinking_kwargs
from rorqual.text.chat.deepseek import DeepseekChatFormat
from rorqual.text.chat.output_parser import ToolFormat
from rorqual.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

ChatFormat = ChatTemplate | NamedChatTemplates | DeepseekChatFormat


@dataclass(frozen=True)
class Prompt:
    """An encoded prompt."""

    token_ids: list[int]
    text: str | None = None  # This is None if the caller sent token ids.
    error_field: str = "prompt"  # The request field that an error about this prompt names.


class PromptEncoder:
    """Loads a model's tokenizer and chat format, and encodes prompts with them. It is thread-safe."""

    def __init__(self, config: EngineConfig, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is the source of a Jinja template that replaces the model's own chat format."""
        self.tokenizer: Tokenizer | None = None
        self._chat_format: ChatFormat | None = None
        # A DeepSeek model writes tool calls in its own markup, even when a Jinja template renders its prompts.
        self._tool_format: ToolFormat | None = None
        self._no_chat_message = "chat needs a tokenizer, and none is loaded: send a prompt of token ids"

        is_dummy_without_tokenizer = config.load_format == "dummy" and not (folder / "tokenizer.json").exists()
        if config.skip_tokenizer_init or is_dummy_without_tokenizer:
            logger.info("No tokenizer: prompts and outputs are token ids")
            return
        self.tokenizer = Tokenizer(folder)

        hf_config = read_json(folder / "config.json") | (config.hf_overrides or {})
        deepseek_format = DeepseekChatFormat.from_config(hf_config, self.tokenizer)
        if deepseek_format and deepseek_format.tool_format.added_tokens:
            self._tool_format = deepseek_format.tool_format

        if chat_template:
            self._chat_format = ChatTemplate(chat_template, self.tokenizer, self._tool_format)
        elif deepseek_format and not deepseek_format.missing_tokens:
            self._chat_format = deepseek_format
        else:
            self._chat_format = _load_own_templates(folder, self.tokenizer, self._tool_format)

        cause = "it has no chat template"
        if deepseek_format:
            cause = f"its tokenizer lacks {' '.join(deepseek_format.missing_tokens)}"
        self._no_chat_message = (
            f"this model cannot chat, because {cause}: send a plain prompt, or supply a chat template with "
            "--chat-template (chat_template= in Python)"
        )

    @property
    def chat_template_source(self) -> str | None:
        """The source of the Jinja template that renders chats, or None if there is none."""
        return self._chat_format.source if isinstance(self._chat_format, ChatTemplate | NamedChatTemplates) else None

    def get_chat_format(self, chat_template: str | None = None) -> ChatFormat:
        """Returns the model's chat format, or compiles `chat_template` if one is given."""
        if chat_template and self.tokenizer:
            return ChatTemplate(chat_template, self.tokenizer, self._tool_format)
        if self._chat_format is None:
            raise RequestError(self._no_chat_message, "messages")
        return self._chat_format

    def check_default_template_kwargs(self, template_kwargs: Mapping[str, Any]) -> None:
        """Raises `ConfigError` for defaults that would make every chat fail, so that the server does not start."""
        messages = [{"role": "user", "content": "Hello"}]
        try:
            self.encode_chat(Chat(messages, template_kwargs=normalize_thinking_kwargs(template_kwargs)))
        except RequestError as error:
            if error.field != "messages":
                raise ConfigError(f"--default-chat-template-kwargs: {error}") from None

    def encode(
        self, prompt: str | Iterable[int], add_special_tokens: bool = True, max_tokens: int | None = None
    ) -> Prompt:
        """Encodes text or token ids.

        Text that is far longer than `max_tokens` is refused before it is fully encoded. The caller must still check the
        exact length.
        """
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
        """Renders and encodes a conversation. `max_tokens` has the same meaning as in `encode`."""
        text, token_ids = self.get_chat_format(chat_template).encode_chat(chat, max_tokens)
        return Prompt(token_ids, text, error_field="messages")


def _load_own_templates(folder: Path, tokenizer: Tokenizer, tool_format: ToolFormat | None) -> ChatFormat | None:
    """Compiles the checkpoint's `default` and `tool_use` templates. If it has only one, that one serves every chat."""
    sources = [find_chat_template(folder, tokenizer, name) for name in ("default", "tool_use")]
    templates = [ChatTemplate(source, tokenizer, tool_format) for source in sources if source]
    if len(templates) == 2:
        return NamedChatTemplates(*templates)
    return templates[0] if templates else None
