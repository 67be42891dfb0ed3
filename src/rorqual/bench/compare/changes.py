"""Matches the cases of two files, measures each change in speed, and judges them."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean

from rorqual.bench.compare.reading import CaseResult, SkippedRecord, read_results
from rorqual.bench.quoting import quote
from rorqual.errors import BenchError
from rorqual.escaping import escape

_ROUNDING = 1e-9  # in percent: a fall from 100 to 90 is one of 10%, whatever floating point makes of it


@dataclass(frozen=True)
class SpeedChange:
    ratio: float  # B's speed over A's, where speed is a rate or 1 / time
    noise: float | None  # as a fraction of the ratio

    @property
    def percent(self) -> float:
        return 100 * (self.ratio - 1)

    @property
    def is_within_noise(self) -> bool:
        return self.noise is not None and abs(self.ratio - 1) <= self.noise * self.ratio

    def falls_by(self, percent: float) -> bool:
        """By that much or more. No change is no fall, even at a limit of 0."""
        return -self.percent >= max(percent - _ROUNDING, _ROUNDING)


@dataclass(frozen=True)
class CasePair:
    name: str  # fit to print
    a: CaseResult
    b: CaseResult

    @property
    def changes(self) -> dict[str, SpeedChange]:
        """For each figure that both sides have. The first is the case's own."""
        changes = {}
        for name, a in self.a.metrics.items():
            if b := self.b.metrics.get(name):
                ratio = b.value / a.value if a.unit.endswith("/s") else a.value / b.value
                noise = None if a.noise is None or b.noise is None else math.hypot(a.noise, b.noise)
                changes[name] = SpeedChange(ratio, noise)
        return changes


@dataclass(frozen=True)
class Comparison:
    pairs: list[CasePair]
    only_in_a: list[str]
    only_in_b: list[str]
    unfinished_in_b: list[str] = field(default_factory=list)  # of those only in A, the ones that B's run did not finish
    skipped: list[SkippedRecord] = field(default_factory=list)

    @property
    def mean_change(self) -> SpeedChange:
        """The cases of a run drift together, so their noise is averaged: more cases do not shrink it."""
        changes = [next(iter(pair.changes.values())) for pair in self.pairs]
        noises = [change.noise for change in changes if change.noise is not None]
        noise = fmean(noises) if len(noises) == len(changes) else None
        return SpeedChange(geometric_mean(change.ratio for change in changes), noise)

    def find_regressions(self, max_mean_drop: float, max_case_drop: float) -> list[str]:
        """The limits are in percent of speed. Noise excuses nothing, or a noisy run would always pass."""
        found, limited = [f"{name}: it failed in B, or B stopped before it" for name in self.unfinished_in_b], []
        for pair in self.pairs:
            if pair.b.failed_fraction > pair.a.failed_fraction:
                found.append(f"{pair.name}: more requests failed in B")
            judged = {name: change for name, change in pair.changes.items() if pair.a.metrics[name].is_judged}
            limited += [(f"{pair.name}, {name}", change, max_case_drop) for name, change in judged.items()]
        for name, change, limit in [*limited, ("geometric mean", self.mean_change, max_mean_drop)]:
            if change.falls_by(limit):
                found.append(f"{name}: speed fell by {-change.percent:.2f}%, and the limit is {limit:g}%")
        return found


def compare_files(path_a: Path, path_b: Path) -> Comparison:
    skipped_a: list[SkippedRecord] = []
    skipped_b: list[SkippedRecord] = []
    kind_a, cases_a = read_results(path_a, skipped_a)
    kind_b, cases_b = read_results(path_b, skipped_b)
    skipped = list(dict.fromkeys(skipped_a + skipped_b))
    files = f"{escape(str(path_a), 200)} and {escape(str(path_b), 200)}"
    if kind_a != kind_b:
        raise BenchError(f"{files} cannot be compared: one is a {kind_a} result and the other a {kind_b} result")
    # The labels of two single runs name the sides, not a case. If both files have lost a run, that is not known.
    if kind_a == "serve" and len(cases_a) == len(cases_b) == 1 and not (skipped_a and skipped_b):
        return Comparison([CasePair("serve", cases_a[0], cases_b[0])], only_in_a=[], only_in_b=[], skipped=skipped)
    a, b = _by_name(cases_a), _by_name(cases_b)
    if not (pairs := [CasePair(_shown(*key), a[key], b[key]) for key in a if key in b]):
        firsts = f"{quote(cases_a[0].name)} and {quote(cases_b[0].name)}"
        damage = "".join(f"; skipped {each.description}" for each in skipped[:2])
        raise BenchError(f"{files} have no case in common: they begin with {firsts}{damage}")
    only_a, only_b = [key for key in a if key not in b], [key for key in b if key not in a]
    failed = {*cases_b[-1].unfinished_cases, *(each.failed_case for each in skipped_b)}
    return Comparison(
        pairs=pairs,
        only_in_a=[_shown(*key) for key in only_a],
        only_in_b=[_shown(*key) for key in only_b],
        unfinished_in_b=[_shown(*key) for key in only_a if key[0] in failed],
        skipped=skipped,
    )


def _by_name(cases: list[CaseResult]) -> dict[tuple[str, int], CaseResult]:
    seen: Counter[str] = Counter()
    named = {}
    for case in cases:
        seen[case.name] += 1
        named[case.name, seen[case.name]] = case
    return named


def _shown(name: str, occurrence: int) -> str:
    return escape(name, 60) + (f" #{occurrence}" if occurrence > 1 else "")
