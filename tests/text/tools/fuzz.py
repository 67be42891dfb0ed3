"""Fuzzes the output parsers with `properties` as the oracles. It needs `pip install atheris`, and is not run in CI.

    python -m tests.text.tools.fuzz -max_total_time=3600 [CORPUS_FOLDER]

The arguments are libFuzzer's. A failure prints the reply and saves a `crash-*` file, which reruns it as an argument.
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rorqual"]):
    from tests.text.tools.properties import FORMAT_NAMES, PROPERTIES, Harness


class FuzzedRandom(random.Random):
    """Takes its choices from the fuzzer's input, so that a small mutation makes a small change to a reply."""

    def __init__(self, data):
        super().__init__(data)
        self._bytes = iter(data)

    def getrandbits(self, num_bits):
        """Once the input is used up, a generator that was seeded with it takes over."""
        value = 0
        for _ in range(0, num_bits, 8):
            byte = next(self._bytes, None)
            value = value << 8 | (super().getrandbits(8) if byte is None else byte)
        return value & ((1 << num_bits) - 1)

    def random(self):
        return self.getrandbits(8) / 256


def main():
    with tempfile.TemporaryDirectory() as folder:
        harnesses = [Harness(Path(folder) / name, name) for name in FORMAT_NAMES]

    def check_one_input(data):
        rng = FuzzedRandom(data)
        check = rng.choice(PROPERTIES)
        check(rng.choice(harnesses), rng)

    atheris.Setup(sys.argv, check_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
