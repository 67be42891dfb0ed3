"""Which rows of Engram's tables a token reads. None of these constants is in the checkpoint."""

from collections.abc import Iterator
from itertools import count, islice
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np

from rorqual.checkpoint.tokenizer_backend import TokenizerBackend, normalize
from rorqual.errors import CheckpointError
from rorqual.models.deepseek_v41.config import DeepseekV41Config

_NORMALIZERS: list[dict[str, Any]] = [
    {"type": "NFKC"},
    {"type": "NFD"},
    {"type": "StripAccents"},
    {"type": "Lowercase"},
    {"type": "Replace", "pattern": {"Regex": r"[ \t\r\n]+"}, "content": " "},
]
_STRIP_NORMALIZERS = [{"type": "Strip", "strip_left": True, "strip_right": True}]


def read_token_map(path: Path, config: DeepseekV41Config) -> np.ndarray:
    """Gives one number to all the tokens that differ only in case, accents or surrounding space."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing: V4.1 needs it even for token ids, since Engram hashes tokens' text")
    tokenizer = TokenizerBackend.from_file(path)
    texts = [tokenizer.decode([token]) for token in range(tokenizer.vocab_size())]
    folded = normalize(texts, _NORMALIZERS)
    trimmed = normalize(folded, _STRIP_NORMALIZERS)
    numbers: dict[str, int] = {}
    mapped = []
    for token, text in enumerate(texts):
        if "\ufffd" in text:  # part of a character
            key = tokenizer.id_to_token(token) or text
        else:
            key = " " if folded[token] == " " else trimmed[token] or text
        mapped.append(numbers.setdefault(key, len(numbers)))
    if len(numbers) != config.engram_compressed_vocab_size or len(mapped) < config.vocab_size:
        found, wanted = (len(mapped), len(numbers)), (config.vocab_size, config.engram_compressed_vocab_size)
        sizes = "{} tokens, which Engram folds into {}; config.json calls for {} and {}".format(*found, *wanted)
        raise CheckpointError(f"{path} is not this model's tokenizer: it has {sizes}")
    return np.array(mapped)


def _iter_primes(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if (n % np.arange(2, isqrt(n) + 1)).all())


class NgramHasher:
    def __init__(self, config: DeepseekV41Config, token_map: np.ndarray) -> None:
        self.num_heads = config.engram_n_heads
        self.token_map = np.append(token_map, token_map[config.engram_pad_token_id])  # so id -1 reads as padding
        bound, size = (2**63 - 1) // config.engram_compressed_vocab_size // 2, config.engram_max_ngram_size
        draws = [np.random.default_rng(10007 * layer).integers(0, bound, size) for layer in config.engram_layers]
        self.multipliers = 2 * np.array(draws) + 1  # [layers, n]

        # Each column has a stretch of its table to itself, whose length is the next unused prime.
        unused = _iter_primes(config.engram_vocab_size)
        primes = {layer: list(islice(unused, config.engram_num_hashes)) for layer in config.engram_layer_ids}
        self.primes = np.array([primes[layer] for layer in config.engram_layers])  # [layers, columns]
        self.offsets = self.primes.cumsum(1) - self.primes

    def check_table(self, rank: int, name: str, rows: int) -> None:
        if rows != (needed := int(self.primes[rank].sum())):
            raise CheckpointError(f"{name} has {rows} rows, but engram_vocab_size calls for {needed}")

    def __call__(self, grams: np.ndarray) -> np.ndarray:
        """Token ids [T, n], newest first -> rows [T, layers, columns]."""
        hashes = np.bitwise_xor.accumulate(self.token_map[grams][:, None] * self.multipliers, axis=2)
        return np.asarray(hashes[:, :, 1:].repeat(self.num_heads, 2) % self.primes + self.offsets)
