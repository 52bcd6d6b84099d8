"""What changed between two runs: a verdict for each result."""

import math
from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from pipeline.errors import UsageError
from pipeline.records.results import FAILED, ProbeResult, Result, Row
from pipeline.reporting import wording
from pipeline.reporting.compare.differences import Differences, environment_changes
from pipeline.reporting.compare.floors import Floor
from pipeline.reporting.compare.matching import Pair, match
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.compare.significance import Evidence, Luck, has_samples, time_change, weigh

# In the order in which they are shown.
Verdict = Literal[
    "broken", "missing", "slower", "unclear", "failing", "faster", "fixed", "new", "same", "skipped"
]
REGRESSIONS = frozenset({"broken", "missing", "slower", "below"})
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
    own_change: float | None = None  # on a CPU: without waits and at a like pace
    reach: float | None = None  # the `min_effect` above which an unclear result is the same
    base_run: str | None = None  # where there are several

    @property
    def size(self) -> float | None:
        """The change that the verdict rests on."""
        return self.change if self.own_change is None else self.own_change


@dataclass(frozen=True)
class Comparison:
    settings: CompareSettings
    changes: list[Change]
    environment: Differences
    options: Differences | None = None  # None where a run's settings are not known
    bases: list[RecordedRun] = field(default_factory=list)
    new: RecordedRun | None = None
    floors: list[Floor] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    strict: bool = False

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(each.verdict for each in self._judged)

    @property
    def regressions(self) -> int:
        return sum(each.verdict in REGRESSIONS for each in self._judged)

    @property
    def outcome(self) -> Literal["regression", "inconclusive", "pass"]:
        if self.regressions:
            return "regression"
        return "inconclusive" if self.verdicts["unclear"] else "pass"

    @property
    def fails(self) -> bool:
        return self.outcome != "pass" if self.strict else self.outcome == "regression"

    @property
    def _judged(self) -> list[Change | Floor]:
        return [*self.changes, *self.floors]


def compare_rows(base: list[Row], new: list[Row], settings: CompareSettings) -> Comparison:
    return Comparison(settings, judge(match(base, new), settings), environment_changes(base, new))


def judge(
    pairs: list[Pair], settings: CompareSettings, lucks: dict[int, Luck] | None = None
) -> list[Change]:
    """`lucks` goes by a pair's index."""
    sampled = {
        index: timed
        for index, pair in enumerate(pairs)
        if (timed := _timed(pair)) and all(map(has_samples, timed))
    }
    weighed = weigh(list(sampled.values()), settings.false_alarm_rate, settings.drift)
    evidence = dict(zip(sampled, weighed, strict=True))
    for index, luck in (lucks or {}).items():
        if index in evidence:
            evidence[index] = evidence[index].allowing_for(luck)
    return [_judge(pair, evidence.get(index), settings) for index, pair in enumerate(pairs)]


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
    least, shift = math.log1p(settings.min_effect), evidence.deciding
    reach = abs(shift.size) + evidence.sampling_error
    verdict: Verdict
    if direction := evidence.direction(least):
        verdict = "slower" if direction > 0 else "faster"
        if not (evidence.own or evidence.is_plain(least)):
            before, after = (wording.figure(row.speedup) for row in timed)
            notes.insert(0, f"told by its speed-up over the baseline, {before}× → {after}×")
    else:
        is_same = reach < least or timed[0].samples_us == timed[1].samples_us
        verdict = "same" if is_same else "unclear"
    own = math.expm1(shift.size) if evidence.own else None
    within = math.expm1(reach) if verdict == "unclear" and math.isfinite(reach) else None
    return Change(pair, verdict, change, math.expm1(shift.margin), notes, own, within)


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
        for name in fields:
            if (before := getattr(base, name)) != (after := getattr(new, name)):
                shown = (wording.BLANK if each is None else str(each) for each in (before, after))
                notes.append(f"{name} {' → '.join(shown)}")
    if isinstance(base, Result) and isinstance(new, Result):
        for key, after in new.options.items():
            if (before := base.options.get(key, after)) != after:
                notes.append(f"{key} {before} → {after}")
    if (timed := _timed(pair)) and all(row.telemetry for row in timed):
        before, after = (median(r.clock_mhz for r in row.telemetry) for row in timed)
        if abs(after - before) > CLOCK_WORTH_NOTING * before:
            notes.append(f"clock {before:.0f} → {after:.0f} MHz")
    return notes
