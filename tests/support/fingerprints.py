"""Collects what a request leaves behind, its logprobs and its cache bytes, so that two runs can be compared exactly."""

from pathlib import Path
from typing import NamedTuple

import torch

from rorqual.kv_cache.layout import FullCacheSpec
from rorqual.models.loader import ModelLoader
from rorqual.ops.kv_records import read_records
from rorqual.scheduler.sequence import NO_SEQ_IDX


class Fingerprint(NamedTuple):
    """One finished request."""

    tokens: list  # The generated tokens.
    logprob_entries: list  # A logprob depends on every logit, so equal entries show that the logits are equal.
    records: dict  # The bytes of each of the model's caches by name, as [num_records, record_bytes] uint8.
    num_cached_tokens: int


def read_cache_specs(config):
    """Returns the caches of the model that an `EngineConfig` names, without those of a drafter."""
    architecture = ModelLoader(config, Path(config.model)).architecture
    return architecture.cache_specs(float_bytes=2, window_multiple=1)


def take_fingerprint(driver, generation, prompt_len, cache_specs, before_step=lambda: None):
    """Steps the engine until the generation ends, reads its records at once, and then lets the others finish.

    Nothing may be admitted after the generation, since that could take over its row of the page table.
    """
    core = driver.core
    seq_idx = NO_SEQ_IDX
    sequence = core.scheduler.sequences[generation.id]
    while generation.finish_reason is None:
        before_step()
        driver.step()
        if sequence.seq_idx != NO_SEQ_IDX:
            seq_idx = sequence.seq_idx
    assert generation.finish_reason == "length", generation.error
    assert seq_idx != NO_SEQ_IDX

    # The last token is sampled but never run.
    num_tokens = prompt_len + len(generation.tokens) - 1
    records = {name: _read_cache(core, name, spec, seq_idx, num_tokens) for name, spec in cache_specs.items()}
    driver.finish()
    errors = [other.error for other in driver.generations.values() if other.error]
    assert not errors, errors
    return Fingerprint(
        tokens=generation.tokens,
        logprob_entries=generation.logprob_entries,
        records=records,
        num_cached_tokens=generation.num_cached_tokens,
    )


def _read_cache(core, name, spec, seq_idx, num_tokens):
    """Reads every record that the sequence's next token could need."""
    kv_cache = core.runner.step.kv_cache
    if isinstance(spec, FullCacheSpec):
        indices = torch.arange(num_tokens // spec.tokens_per_record)
    else:
        indices = torch.arange(max(num_tokens + 1 - spec.window_len, 0), num_tokens)
    region = core.resolved_config.layout.regions[name]
    return read_records(kv_cache, region, seq_idx, indices.to(kv_cache.pages.device)).cpu()


def assert_same_bits(actual, expected):
    """Asserts that two runs left the same cache, and agree on their last tokens and logprobs, as many as both have."""
    differences = []
    for name, records in expected.records.items():
        differing = (actual.records[name] != records).any(1).nonzero().flatten().tolist()
        if differing:
            differences.append(f"{name}: {len(differing)} of {len(records)} records, from {differing[0]}")
    assert not differences, "\n".join(["These caches differ:", *differences])

    num_entries = min(len(actual.logprob_entries), len(expected.logprob_entries))
    entry_pairs = zip(actual.logprob_entries[-num_entries:], expected.logprob_entries[-num_entries:], strict=True)
    differing = [index for index, (entry, other) in enumerate(entry_pairs) if entry != other]
    assert not differing, f"Of the last {num_entries} logprobs, these differ: {differing}"

    num_tokens = min(len(actual.tokens), len(expected.tokens))
    assert actual.tokens[-num_tokens:] == expected.tokens[-num_tokens:]
