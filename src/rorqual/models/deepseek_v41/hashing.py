"""Computes which rows of Engram's tables a token reads.

The checkpoint stores none of the hash's constants, so they are derived here as DeepSeek's reference code derives them.
"""

from collections.abc import Iterator
from itertools import count, islice
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np

from rorqual.checkpoint.tokenizer_backend import TokenizerBackend, normalize
from rorqual.errors import CheckpointError
from rorqual.models.deepseek_v41.config import DeepseekV41Config

# These normalizers are in the format of tokenizer.json.
_NORMALIZERS: list[dict[str, Any]] = [
    {"type": "NFKC"},
    {"type": "NFD"},
    {"type": "StripAccents"},
    {"type": "Lowercase"},
    {"type": "Replace", "pattern": {"Regex": r"[ \t\r\n]+"}, "content": " "},
]
_STRIP_NORMALIZERS = [{"type": "Strip", "strip_left": True, "strip_right": True}]

_SEED_PER_LAYER = 10007  # A layer's multipliers come from a generator seeded with this times the layer's index.
_INT64_MAX = 2**63 - 1


def read_token_map(path: Path, config: DeepseekV41Config) -> np.ndarray:
    """Maps each token id of a tokenizer.json to its id in Engram's compressed vocabulary, as an int64 array.

    Tokens that differ only in case, accents or surrounding whitespace get the same id.
    """
    if not path.is_file():
        raise CheckpointError(f"{path} is missing: V4.1 needs it even for token ids, since Engram hashes tokens' text")
    tokenizer = TokenizerBackend.from_file(path)
    texts = [tokenizer.decode([token_id]) for token_id in range(tokenizer.vocab_size())]
    normalized_texts = normalize(texts, _NORMALIZERS)
    stripped_texts = normalize(normalized_texts, _STRIP_NORMALIZERS)

    # Distinct keys are numbered in the order in which they first appear.
    compressed_id_by_key: dict[str, int] = {}
    token_map = []
    for token_id, text in enumerate(texts):
        if "\N{REPLACEMENT CHARACTER}" in text:  # The token holds only some of a character's bytes.
            key = tokenizer.id_to_token(token_id) or text
        elif normalized_texts[token_id] == " ":
            key = " "
        else:
            key = stripped_texts[token_id] or text
        token_map.append(compressed_id_by_key.setdefault(key, len(compressed_id_by_key)))

    compressed_vocab_size = len(compressed_id_by_key)
    if compressed_vocab_size != config.engram_compressed_vocab_size or len(token_map) < config.vocab_size:
        raise CheckpointError(
            f"{path} is not this model's tokenizer: "
            f"it has {len(token_map)} tokens, which Engram folds into {compressed_vocab_size}; "
            f"config.json calls for {config.vocab_size} and {config.engram_compressed_vocab_size}"
        )
    return np.array(token_map)


def _iter_primes(start: int) -> Iterator[int]:
    """Yields the primes that are at least `start`, in ascending order."""
    for candidate in count(max(start, 2)):
        divisors = np.arange(2, isqrt(candidate) + 1)
        if (candidate % divisors).all():
            yield candidate


class NgramHasher:
    """Hashes the n-grams that end at each token to row indices in every Engram layer's table.

    An n-gram's hash is the XOR of its compressed token ids, each times the multiplier for its distance from the newest
    token. Each head reduces that hash modulo its own prime, and adds the offset of its own range of rows.
    """

    def __init__(self, config: DeepseekV41Config, token_map: np.ndarray) -> None:
        self.num_heads = config.engram_n_heads
        # [num_token_ids + 1] int64. The pad token comes last, so that -1, the id before a sequence's start, maps to it.
        self.token_map = np.append(token_map, token_map[config.engram_pad_token_id])

        # The multipliers are odd, and small enough that no product with a compressed id overflows.
        upper_bound = _INT64_MAX // config.engram_compressed_vocab_size // 2
        multipliers = []
        for layer_idx in config.engram_layers:
            generator = np.random.default_rng(_SEED_PER_LAYER * layer_idx)
            multipliers.append(2 * generator.integers(0, upper_bound, config.engram_max_ngram_size) + 1)
        self.multipliers = np.array(multipliers)  # [num_engram_layers, engram_max_ngram_size] int64

        # Each hash takes the next unused prime. Layers that an override has dropped still use up their primes.
        primes = _iter_primes(config.engram_vocab_size)
        primes_by_layer = {
            layer_idx: list(islice(primes, config.engram_num_hashes)) for layer_idx in config.engram_layer_ids
        }
        # Both arrays are [num_engram_layers, num_hashes] int64.
        self.primes = np.array([primes_by_layer[layer_idx] for layer_idx in config.engram_layers])
        self.offsets = self.primes.cumsum(axis=1) - self.primes

    def check_table(self, engram_idx: int, name: str, num_rows: int) -> None:
        """Raises CheckpointError unless the table of `engram_layers[engram_idx]` has the rows that its hashes span."""
        expected_rows = int(self.primes[engram_idx].sum())
        if num_rows != expected_rows:
            raise CheckpointError(f"{name} has {num_rows} rows, but engram_vocab_size calls for {expected_rows}")

    def __call__(self, ngrams: np.ndarray) -> np.ndarray:
        """Returns [num_tokens, num_engram_layers, num_hashes] int64 row indices.

        `ngrams` is [num_tokens, engram_max_ngram_size] token ids, newest first.
        """
        products = self.token_map[ngrams][:, None] * self.multipliers
        hashes = np.bitwise_xor.accumulate(products, axis=2)[:, :, 1:]  # Unigrams are not looked up.
        hashes_by_head = hashes.repeat(self.num_heads, axis=2)
        return np.asarray(hashes_by_head % self.primes + self.offsets)
