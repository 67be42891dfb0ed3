"""What a load generator knows of a model's tokens, and random prompts made from that."""

import itertools
import logging
import re
from functools import cached_property
from pathlib import Path

import numpy as np

from rorqual.checkpoint.source import read_json, resolve_model
from rorqual.config import EngineConfig
from rorqual.errors import BenchError, CheckpointError
from rorqual.text.chat.chat_template import ChatTemplate, find_chat_template
from rorqual.text.chat.conversation import Chat
from rorqual.text.chat.deepseek import DeepseekChatFormat
from rorqual.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompt = str | list[int]

# After a space, each of these is one token in the usual vocabularies.
_COMMON_WORDS = re.findall(
    r" \w+",
    " the of and to in is that for it as was with be by on not he this are or his from at which but have an had they"
    " you were their one all we can her has there been if more when will would who so no time year people way day man"
    " thing life world school state family group country problem hand part place case week company system work number",
)
_FEWEST_WORDS = 100  # a vocabulary with fewer is a toy, and any of its letters will do
_MOST_CORRECTIONS = 20


class Vocabulary:
    """Prompts are ids below `size` if that is given, or else the tokenizer's text, or else common words."""

    def __init__(self, folder: Path | None = None, size: int | None = None) -> None:
        """`folder` holds the tokenizer."""
        self.tokenizer = Tokenizer(folder) if folder else None
        self._folder = folder
        self._size = size

    def count_tokens(self, text: str, whole_prompt: bool = True) -> int:
        return len(self.tokenizer.encode(text, whole_prompt) if self.tokenizer else text.split())

    def sample_token_ids(self, length: int, random: np.random.Generator) -> list[int]:
        if self._size or not self.tokenizer:
            return list(random.integers(self._size or len(_COMMON_WORDS), size=length).tolist())
        return list(random.choice(self._words, length).tolist())

    def build_prompt(self, ids: list[int], random: np.random.Generator, whole_prompt: bool = True) -> Prompt:
        """A prompt of as many tokens, counting any start token. Text is corrected at its end, so prefixes survive."""
        if self._size:
            return ids
        if not self.tokenizer:
            return "".join(_COMMON_WORDS[id] for id in ids)
        length = len(ids)
        for _ in range(_MOST_CORRECTIONS):
            text = self.tokenizer.decode(ids)
            excess = self.count_tokens(text, whole_prompt) - length
            if excess == 0:
                break
            ids = ids[: max(1, len(ids) - excess)] if excess > 0 else ids + self.sample_token_ids(-excess, random)
        return text

    def apply_chat_template(self, text: str) -> str:
        return self._format.encode_chat(Chat([{"role": "user", "content": text}]), None)[0]

    @cached_property
    def _format(self) -> ChatTemplate | DeepseekChatFormat:
        if self._folder and self.tokenizer:
            config = self._folder / "config.json"
            native = DeepseekChatFormat.from_config(read_json(config), self.tokenizer) if config.exists() else None
            if native and not native.missing_tokens:
                return native
            if source := find_chat_template(self._folder, self.tokenizer):
                return ChatTemplate(source, self.tokenizer)
        raise BenchError("the model's chat template is not at hand: pass --skip-chat-template to send prompts bare")

    @cached_property
    def _words(self) -> np.ndarray:
        """Tokens that are whole words, since those seldom merge or split when their text is encoded again."""
        assert self.tokenizer
        ids = itertools.takewhile(self.tokenizer.has_token, itertools.count())
        pieces = {id: self.tokenizer.token_bytes(id) for id in ids if id not in self.tokenizer.added_tokens}
        words = [id for id, piece in pieces.items() if piece[:1] == b" " and piece[1:].isalpha()]
        if len(words) < _FEWEST_WORDS:
            words = [id for id, piece in pieces.items() if piece.strip().isalnum()]
        if not words:
            raise BenchError(f"the tokenizer in {self._folder} has no words or letters to make prompts from")
        return np.array(words)


def find_vocabulary(model: str, tokenizer: str | None, skip_tokenizer: bool, ids_allowed: bool) -> Vocabulary:
    """For a server's model, whose name may be only an alias. A `tokenizer` that is named must load."""
    if tokenizer:
        return Vocabulary(_folder_of(tokenizer, False))
    reason = "it is neither a folder nor a Hugging Face id"
    try:
        if Path(model).expanduser().is_dir() or re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
            folder = _folder_of(model, skip_tokenizer)
            if not skip_tokenizer and (folder / "tokenizer.json").is_file():
                return Vocabulary(folder)
            reason = "--skip-tokenizer-init is set" if skip_tokenizer else "it has no tokenizer.json"
            config = read_json(folder / "config.json")
            if ids_allowed and (size := (config.get("text_config") or config).get("vocab_size")):
                logger.info("No tokenizer for %s (%s): random prompts are token ids", model, reason)
                return Vocabulary(size=size)
    except CheckpointError as error:
        reason = str(error)
    logger.warning("No tokenizer for %s (%s): a word stands for a token; --tokenizer is exact", model, reason)
    return Vocabulary()


def _folder_of(name: str, skip_tokenizer: bool) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path
    return resolve_model(EngineConfig(model=name, load_format="dummy", skip_tokenizer_init=skip_tokenizer))
