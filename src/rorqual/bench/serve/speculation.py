"""How well speculation did, from a server's Prometheus counters before and after a run."""

import logging
import re
from collections import Counter
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

logger = logging.getLogger(__name__)

_COUNTER = re.compile(r"(?:vllm|rorqual):spec_decode_num_(\w+)_total\b")


def compute_spec_decode_metrics(before: str, after: str) -> dict[str, Any]:
    """Empty if nothing was drafted. The counters cover every client of the server."""
    if not before:  # without a first reading, the second would count the server's whole life
        return {}
    try:
        moved = _counts(after)
        moved.subtract(_counts(before))
    except (ValueError, OverflowError) as error:
        logger.warning("The server's counters of speculation cannot be read: %s", error)
        return {}
    drafts, drafted, accepted = (moved[name, 0] for name in ("drafts", "draft_tokens", "accepted_tokens"))
    if drafts <= 0 or drafted <= 0 or accepted < 0:
        return {}
    by_position = [count for (name, _), count in sorted(moved.items()) if name == "accepted_tokens_per_pos"]
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_acceptance_length": 1 + accepted / drafts,
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": drafted,
        "spec_decode_accepted_tokens": accepted,
        "spec_decode_per_position_acceptance_rates": [count / drafts for count in by_position],
    }


def _counts(text: str) -> Counter[tuple[str, int]]:
    """By name and draft position, summed over engines. Other lines are not parsed, so they cannot spoil these."""
    counts = Counter[tuple[str, int]]()
    for line in text.splitlines():
        if match := _COUNTER.match(line):
            [sample] = next(iter(text_string_to_metric_families(line))).samples
            counts[match[1], int(sample.labels.get("position", 0))] += int(sample.value)
    return counts
