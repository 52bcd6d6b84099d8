"""What changed between two runs: a verdict for each result."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import median
from typing import Literal

from pipeline.errors import UsageError
from pipeline.records.results import FAILED, ProbeResult, Result, Row
from pipeline.reporting import wording
from pipeline.reporting.compare.matching import Pair, match
from pipeline.reporting.compare.significance import Evidence, has_samples, time_change, weigh
from pipeline.reporting.model.labels import environment_of, grouped

# In the order in which they are shown.
Verdict = Literal[
    "broken", "missing", "slower", "faster", "fixed", "failing", "unclear", "new", "same", "skipped"
]
REGRESSIONS: frozenset[Verdict] = frozenset({"broken", "missing", "slower"})
WORKING = ("ok", "unchecked")
CLOCK_WORTH_NOTING = 0.02


@dataclass(frozen=True)
class CompareSettings:
    """The `compare.*` options. Shares are fractions: 0.03 is 3%."""

    min_effect: float = 0.03  # the smallest change of time that counts
    false_alarm_rate: float = 0.01  # the chance that noise flags any result of a comparison
    drift: float | None = None  # how far unchanged runs differ; None goes by the kind of device

    def __post_init__(self) -> None:
        for name, share in ("min_effect", self.min_effect), ("drift", self.drift or 0):
            if not 0 <= share < math.inf:
                raise UsageError(f"compare.{name} is {share}. Give 0 or more: 0.03 means 3%.")
        if not 1e-100 < self.false_alarm_rate < 1:
            raise UsageError(
                f"compare.false_alarm_rate is {self.false_alarm_rate}. "
                "Give a chance above 0 and below 1, such as 0.01."
            )


@dataclass(frozen=True)
class Change:
    pair: Pair
    verdict: Verdict
    change: float | None  # of the time: 0.05 is 5% longer
    margin: float | None  # what noise and drift could explain
    notes: list[str]


@dataclass(frozen=True)
class Comparison:
    settings: CompareSettings
    changes: list[Change]
    environment: dict[str, tuple[str, str]]  # what differs, before and after

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(change.verdict for change in self.changes)

    @property
    def regressions(self) -> int:
        return sum(change.verdict in REGRESSIONS for change in self.changes)


def compare_rows(base: list[Row], new: list[Row], settings: CompareSettings) -> Comparison:
    pairs = match(base, new)
    sampled = {
        index: timed
        for index, pair in enumerate(pairs)
        if (timed := _timed(pair)) and all(map(has_samples, timed))
    }
    weighed = weigh(list(sampled.values()), settings.false_alarm_rate, settings.drift)
    evidence = dict(zip(sampled, weighed, strict=True))
    changes = [_judge(pair, evidence.get(index), settings) for index, pair in enumerate(pairs)]
    return Comparison(settings, changes, _environment_changes(base, new))


def _timed(pair: Pair) -> tuple[Result, Result] | None:
    base, new = pair.base, pair.new
    if isinstance(base, Result) and isinstance(new, Result) and base.time_us and new.time_us:
        return base, new
    return None


def _judge(pair: Pair, evidence: Evidence | None, settings: CompareSettings) -> Change:
    notes = _differences(pair)
    if not (timed := _timed(pair)):
        return Change(pair, _status_verdict(pair), None, None, notes)
    change = math.expm1(time_change(*timed))
    if not evidence:
        return Change(pair, "unclear", change, None, ["too few samples", *notes])
    least = math.log1p(settings.min_effect)
    shift = evidence.time
    verdict: Verdict
    if direction := evidence.direction(least):
        verdict = "slower" if direction > 0 else "faster"
        if not shift.direction(least):
            before, after = (f"{row.speedup:.3f}×" for row in timed)
            notes.insert(0, f"told by its speed-up over the baseline, {before} → {after}")
    elif abs(shift.size) + evidence.sampling_error < least:
        verdict = "same"
    else:
        verdict = "same" if timed[0].samples_us == timed[1].samples_us else "unclear"
    return Change(pair, verdict, change, math.expm1(shift.margin), notes)


def _status_verdict(pair: Pair) -> Verdict:
    before, after = (row and row.status for row in (pair.base, pair.new))
    if before in WORKING:
        return "same" if after in WORKING else "broken" if after in FAILED else "missing"
    if after in WORKING:
        return "fixed" if before in FAILED else "new"
    return "failing" if after in FAILED else "skipped"


def _differences(pair: Pair) -> list[str]:
    base, new = pair.base, pair.new
    if not base or not new:
        return []
    notes = []
    if base.status != new.status:
        reason = (new.reason or "").strip().partition("\n")[0]
        notes.append(f"{base.status} → {new.status}{reason and ': '}{reason}")
    fields = ("model", "differing") if isinstance(base, ProbeResult) else ("variant", "precision")
    if new.status in WORKING and base.status in WORKING:
        for field in fields:
            if (before := getattr(base, field)) != (after := getattr(new, field)):
                shown = (wording.BLANK if each is None else str(each) for each in (before, after))
                notes.append(f"{field} {' → '.join(shown)}")
    if isinstance(base, Result) and isinstance(new, Result):
        for key, after in new.options.items():
            if (before := base.options.get(key, after)) != after:
                notes.append(f"{key} {before} → {after}")
    if (timed := _timed(pair)) and all(row.telemetry for row in timed):
        before, after = (median(r.clock_mhz for r in row.telemetry) for row in timed)
        if abs(after - before) > CLOCK_WORTH_NOTING * before:
            notes.append(f"clock {before:.0f} → {after:.0f} MHz")
    return notes


def _environment_changes(base: list[Row], new: list[Row]) -> dict[str, tuple[str, str]]:
    before, after = _environment(base), _environment(new)
    changes = {}
    for key in before | after:
        old, now = before.get(key, [wording.BLANK]), after.get(key, [wording.BLANK])
        if old != now:
            # Of a fleet's many values, those that differ come first.
            changes[key] = (
                wording.some(sorted(old, key=now.__contains__)),
                wording.some(sorted(now, key=old.__contains__)),
            )
    return changes


def _environment(rows: list[Row]) -> dict[str, list[str]]:
    pairs = {pair for row in rows for pair in environment_of(row).items()}
    pairs |= {(f"build of {r.backend}", r.build) for r in rows if isinstance(r, Result) and r.build}
    by_key = grouped(sorted(pairs), lambda pair: pair[0])
    return {key: [value for _, value in same] for key, same in by_key.items()}
