"""Counts tokens and builds random prompts, from whatever a load generator can find out about a model's tokens."""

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

# With its leading space, each of these words is one token in the usual vocabularies.
_COMMON_WORDS = re.findall(
    r" \w+",
    " the of and to in is that for it as was with be by on not he this are or his from at which but have an had they"
    " you were their one all we can her has there been if more when will would who so no time year people way day man"
    " thing life world school state family group country problem hand part place case week company system work number",
)
_MIN_WHOLE_WORDS = 100  # If a vocabulary has fewer whole words, prompts use any of its alphanumeric tokens.
_MAX_LENGTH_CORRECTIONS = 20
_HUGGING_FACE_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class Vocabulary:
    """The source of a benchmark's random prompts, which take one of three forms.

    With `size`, they are token ids below it. With `folder`, which holds a tokenizer, they are text of an exact length.
    With neither, they are common English words, each of which stands for one token.
    """

    def __init__(self, folder: Path | None = None, size: int | None = None) -> None:
        self.tokenizer = Tokenizer(folder) if folder else None
        self._folder = folder
        self._size = size

    def count_tokens(self, text: str, add_special_tokens: bool = True) -> int:
        """Returns the number of tokens in `text`, or the number of words if there is no tokenizer."""
        if self.tokenizer:
            return len(self.tokenizer.encode(text, add_special_tokens))
        return len(text.split())

    def sample_token_ids(self, num_tokens: int, rng: np.random.Generator) -> list[int]:
        """Returns random ids for `build_prompt`. Without a size or a tokenizer, they index the common words."""
        if self._size or not self.tokenizer:
            return list(rng.integers(self._size or len(_COMMON_WORDS), size=num_tokens).tolist())
        return list(rng.choice(self._word_token_ids, num_tokens).tolist())

    def build_prompt(self, token_ids: list[int], rng: np.random.Generator, add_special_tokens: bool = True) -> Prompt:
        """Returns a prompt of `len(token_ids)` tokens, including any BOS token that the tokenizer adds.

        Text may encode to another length than it was decoded from. It is then corrected at its end, so that prompts
        that share a prefix still do.
        """
        if self._size:
            return token_ids
        if not self.tokenizer:
            return "".join(_COMMON_WORDS[word_idx] for word_idx in token_ids)

        target_len = len(token_ids)
        for _ in range(_MAX_LENGTH_CORRECTIONS):
            text = self.tokenizer.decode(token_ids)
            num_extra_tokens = self.count_tokens(text, add_special_tokens) - target_len
            if num_extra_tokens == 0:
                break
            if num_extra_tokens > 0:
                token_ids = token_ids[: max(1, len(token_ids) - num_extra_tokens)]
            else:
                token_ids = token_ids + self.sample_token_ids(-num_extra_tokens, rng)
        return text

    def apply_chat_template(self, text: str) -> str:
        """Returns the prompt of a chat whose only message is `text`, from the user."""
        chat = Chat([{"role": "user", "content": text}])
        return self._chat_format.encode_chat(chat, None)[0]

    @cached_property
    def _chat_format(self) -> ChatTemplate | DeepseekChatFormat:
        if self._folder and self.tokenizer:
            config_path = self._folder / "config.json"
            if config_path.exists():
                deepseek_format = DeepseekChatFormat.from_config(read_json(config_path), self.tokenizer)
                if deepseek_format and not deepseek_format.missing_tokens:
                    return deepseek_format
            if template_source := find_chat_template(self._folder, self.tokenizer):
                return ChatTemplate(template_source, self.tokenizer)
        raise BenchError(
            "the model's chat template was not found: pass --skip-chat-template to send prompts without it"
        )

    @cached_property
    def _word_token_ids(self) -> np.ndarray:
        """The [num_words] int64 ids of whole words, which seldom merge or split when text is re-encoded."""
        assert self.tokenizer
        all_ids = itertools.takewhile(self.tokenizer.has_token, itertools.count())
        token_bytes = {
            token_id: self.tokenizer.token_bytes(token_id)
            for token_id in all_ids
            if token_id not in self.tokenizer.added_tokens
        }
        word_ids = [token_id for token_id, data in token_bytes.items() if data[:1] == b" " and data[1:].isalpha()]
        if len(word_ids) < _MIN_WHOLE_WORDS:
            word_ids = [token_id for token_id, data in token_bytes.items() if data.strip().isalnum()]
        if not word_ids:
            raise BenchError(f"the tokenizer in {self._folder} has no words or letters to make prompts from")
        return np.array(word_ids)


def find_vocabulary(model: str, tokenizer_name: str | None, skip_tokenizer: bool, allow_token_ids: bool) -> Vocabulary:
    """Returns the most exact vocabulary that can be found for a server's model, whose name may be only an alias.

    A tokenizer that `tokenizer_name` names must load. Any less exact choice is logged.
    """
    if tokenizer_name:
        return Vocabulary(_resolve_folder(tokenizer_name, skip_tokenizer=False))

    reason = "it is neither a folder nor a Hugging Face id"
    try:
        if Path(model).expanduser().is_dir() or _HUGGING_FACE_ID.fullmatch(model):
            folder = _resolve_folder(model, skip_tokenizer)
            if not skip_tokenizer and (folder / "tokenizer.json").is_file():
                return Vocabulary(folder)

            reason = "--skip-tokenizer-init is set" if skip_tokenizer else "it has no tokenizer.json"
            config = read_json(folder / "config.json")
            text_config = config.get("text_config") or config
            if allow_token_ids and text_config.get("vocab_size"):
                logger.info("No tokenizer for %s (%s): random prompts are token ids", model, reason)
                return Vocabulary(size=text_config["vocab_size"])
    except CheckpointError as error:
        reason = str(error)
    logger.warning(
        "No tokenizer for %s (%s): each word counts as one token; pass --tokenizer for exact lengths", model, reason
    )
    return Vocabulary()


def _resolve_folder(name: str, skip_tokenizer: bool) -> Path:
    """Returns the local folder of a model, and downloads its files if need be, apart from the weights."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    return resolve_model(EngineConfig(model=name, load_format="dummy", skip_tokenizer_init=skip_tokenizer))
