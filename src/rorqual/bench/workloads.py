"""The prompts of a load test: random, with shared prefixes, in several turns, or from a file."""

import itertools
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rorqual import files
from rorqual.bench.vocabulary import Prompt, Vocabulary
from rorqual.errors import BenchError

logger = logging.getLogger(__name__)

_MOST_TOKENS = 2**28  # prompts are made before the clock starts, and must fit in memory
_SHORTEST, _LONGEST_PROMPT, _LONGEST_TOTAL = 4, 1024, 2048  # the ShareGPT entries that vLLM keeps


@dataclass(frozen=True)
class Turn:
    prompt: Prompt  # only what this turn adds to the history
    prompt_len: int
    output_len: int


Conversation = list[Turn]


@dataclass(frozen=True)
class Workload:
    name: str = "random"
    num_prompts: int = 1000  # requests, so every turn counts
    num_warmups: int = 0
    seed: int = 0
    input_len: int = 1024
    output_len: int = 128  # -1: each entry of the file has its own
    prefix_len: int = 0
    num_prefixes: int = 1
    range_ratio: float = 0.0
    num_turns: int = 1
    path: Path | None = None
    shuffle: bool = True
    oversample: bool = True
    chat_template: bool = True

    def as_options(self) -> dict[str, Any]:
        options = {key: value for key, value in asdict(self).items() if key not in ("name", "path")}
        return {"dataset_name": self.name, "dataset_path": self.path and str(self.path)} | options

    def sample(self, vocabulary: Vocabulary) -> tuple[list[Conversation], list[Conversation]]:
        """The measured conversations, then the warm-ups, which do not put the measured prompts in the cache."""
        random = np.random.default_rng(self.seed)
        source = self._from_file(self.path, vocabulary, random) if self.path else self._random(vocabulary, random)
        measured = [next(source)[: self.num_prompts - done] for done in range(0, self.num_prompts, self.num_turns)]
        return measured, [next(source)[:1] for _ in range(self.num_warmups)]

    def _random(self, vocabulary: Vocabulary, random: np.random.Generator) -> Iterator[Conversation]:
        requests = self.num_prompts + self.num_warmups * self.num_turns
        if requests * (self.prefix_len + self.input_len) > _MOST_TOKENS:
            size = f"{requests:,} prompts of {self.prefix_len + self.input_len:,} tokens"
            raise BenchError(f"{size} are more than {_MOST_TOKENS:,} tokens: lower --num-prompts or the lengths")

        def about(length: int) -> int:
            least, most = math.floor(length * (1 - self.range_ratio)), math.ceil(length * (1 + self.range_ratio))
            return int(random.integers(max(1, least), most, endpoint=True))

        def turn(prefix: list[int], first: bool) -> Turn:
            ids = prefix + vocabulary.sample_token_ids(about(self.input_len), random)
            return Turn(vocabulary.build_prompt(ids, random, first), len(ids), about(self.output_len))

        prefixes = [
            vocabulary.sample_token_ids(self.prefix_len, random)
            for _ in range(min(self.num_prefixes, self.num_prompts))
        ]
        order = np.arange(self.num_prompts) % len(prefixes)
        for index in itertools.cycle(random.permutation(order) if self.shuffle else np.sort(order)):
            yield [turn(prefixes[index], True), *(turn([], False) for _ in range(1, self.num_turns))]

    def _from_file(self, path: Path, vocabulary: Vocabulary, random: np.random.Generator) -> Iterator[Conversation]:
        read = self._sharegpt if self.name == "sharegpt" else self._custom
        entries = [entry for place, record in _records(path) if (entry := read(place, record, vocabulary))]
        usable = []
        for index in random.permutation(len(entries)) if self.shuffle else range(len(entries)):
            if turn := self._measure(*entries[index], vocabulary):  # only now: tokenising a whole file is slow
                usable.append([turn])
                yield [turn]
        if not usable:
            sizes = f"{_SHORTEST} to {_LONGEST_PROMPT} tokens and a reply, {_LONGEST_TOTAL} in all"
            raise BenchError(f"{path} has no conversation that opens with a prompt of {sizes}")
        if len(usable) < self.num_prompts and not self.oversample:
            raise BenchError(f"{path} has only {len(usable)} usable prompts: lower --num-prompts, or allow repeats")
        logger.warning("%s has only %d usable prompts: they repeat, and may hit the prefix cache", path, len(usable))
        yield from itertools.cycle(usable)

    def _sharegpt(self, place: str, record: Any, vocabulary: Vocabulary) -> tuple[str, int | str] | None:
        """The prompt, and the reply or its length."""
        if self.output_len < 0 and not vocabulary.tokenizer:
            raise BenchError("ShareGPT's output lengths need a tokenizer: pass --tokenizer, or --sharegpt-output-len")
        match record:
            case {"conversations": [{"value": str(prompt)}, {"value": str(reply)}, *_]}:
                return _valid(prompt, place), _valid(reply, place) if self.output_len < 0 else self.output_len
            case {"conversations": [] | [_]}:
                return None
        raise BenchError(f'{place} must be an object whose "conversations" are objects with text in "value"')

    def _custom(self, place: str, record: Any, vocabulary: Vocabulary) -> tuple[str, int | str] | None:
        prompt = record.get("prompt") if isinstance(record, dict) else None
        if not prompt or not isinstance(prompt, str):
            raise BenchError(f'{place} must be an object with text in "prompt"')
        length = record.get("output_tokens") if self.output_len < 0 else self.output_len
        if type(length) not in (int, float) or not 1 <= length < 2**31 or length % 1:
            raise BenchError(f'{place} must have a whole number above 0 in "output_tokens", not {length!r:.40}')
        return _valid(prompt, place), int(length)

    def _measure(self, prompt: str, reply: int | str, vocabulary: Vocabulary) -> Turn | None:
        if self.name == "custom" and self.chat_template:
            prompt = vocabulary.apply_chat_template(prompt)
        turn = Turn(
            prompt, vocabulary.count_tokens(prompt), reply if isinstance(reply, int) else vocabulary.count_tokens(reply)
        )
        fits = _SHORTEST <= turn.prompt_len <= min(_LONGEST_PROMPT, _LONGEST_TOTAL - turn.output_len)
        return (
            turn if self.name == "custom" or (fits and (self.output_len > 0 or turn.output_len >= _SHORTEST)) else None
        )


def _records(path: Path) -> list[tuple[str, Any]]:
    """The values of a JSON array or of JSON lines, each with its place in the file."""
    text = files.read_text(path, BenchError)

    def parse(source: str, first_line: int) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            raise BenchError(f"{path}, line {first_line + error.lineno - 1}, is not valid JSON: {error.msg}") from None

    if text.lstrip().startswith("["):
        records = [(f"{path}, entry {n},", record) for n, record in enumerate(parse(text, 1), 1)]
    else:  # not splitlines, which also cuts at separators that a JSON string may hold
        lines = enumerate(text.split("\n"), 1)
        records = [(f"{path}, line {n},", parse(line, n)) for n, line in lines if line.strip()]
    if not records:
        raise BenchError(f"{path} holds no prompts")
    return records


def _valid(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BenchError(f"{place} holds half of a surrogate pair, which is not valid Unicode") from None
    return text
