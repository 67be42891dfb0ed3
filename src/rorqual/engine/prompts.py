"""Text, token ids or a conversation become a prompt."""

import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rorqual.config import EngineConfig
from rorqual.errors import RequestError
from rorqual.text.chat_template import ChatTemplate, Message, find_chat_template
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
        self._template: ChatTemplate | None = None
        if config.skip_tokenizer_init or (config.load_format == "dummy" and not (folder / "tokenizer.json").exists()):
            logger.info("No tokenizer: prompts and outputs are token ids")
            return
        self.tokenizer = Tokenizer(folder)
        if source := chat_template or find_chat_template(folder, self.tokenizer):
            self._template = ChatTemplate(source, self.tokenizer)

    def encode(self, prompt: str | Iterable[int], add_special_tokens: bool = True) -> Prompt:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise RequestError("the prompt must be token ids, because no tokenizer is loaded", "prompt")
            return Prompt(self.tokenizer.encode(prompt, add_special_tokens), prompt)
        try:
            return Prompt(list(map(operator.index, prompt)))
        except TypeError:
            raise RequestError("a prompt must be a string or a list of token ids", "prompt") from None

    def encode_chat(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> Prompt:
        if self.tokenizer is None:
            raise RequestError("chat needs a tokenizer, and none is loaded: send a prompt of token ids", "messages")
        template = ChatTemplate(chat_template, self.tokenizer) if chat_template else self._template
        if template is None:
            raise RequestError(
                "this model has no chat template: send a plain prompt, or supply one with --chat-template "
                "(chat_template= in Python)",
                "messages",
            )
        text, token_ids = template.encode(messages, add_generation_prompt, continue_final_message, variables)
        return Prompt(token_ids, text, "messages")
