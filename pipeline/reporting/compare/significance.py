"""How far a time moved between two runs, and how far it could have moved by chance.

Changes and margins are logarithms of time ratios. docs/reference/compare.md explains the margins.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import NormalDist, median, variance

from pipeline.records.results import Result
from pipeline.reporting.compare.own_time import OwnShift, own_shift, waits_are_known
from pipeline.reporting.compare.pools import is_pool, pool_shift, witnesses_among
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import grouped, unit

# What whole runs move by when nothing has changed. One run's samples cannot show this.
GPU_DRIFT = 0.02
SUSTAINED_GPU_DRIFT = 0.03  # at the power cap, the clock follows the card's temperature
CPU_DRIFT = 0.3  # beyond what its rivals on the same case moved by
SHARED_CPU_DRIFT = 1.0  # a virtual machine's neighbours can halve its speed, unseen
OWN_CPU_DRIFT = 0.22  # what remains without waits and at a like pace
POOL_DRIFTS = (SHARED_CPU_DRIFT, 0.3, 0.25)  # the same for a pool, by its number of rival pools
UNMATCHED_PACE_COST = 0.2  # kernels differ in how closely they follow the pace
# How much of a change may be laid on the machine, if the baseline shares it, or if all rivals do.
MOST_OF_BASELINE, MOST_OF_ALL = 0.1, 0.5
RIVALS = 4  # that are asked; a grid may have hundreds

WAIT_COST = 1.2  # a wait costs more than its length, since it leaves the caches cold
FEWEST_SAMPLES = 3
STRETCHES = 4
FEWEST_FOR_SCATTER = 6
HALF_WIDTH_IN_SIGMAS = 1.349  # of the middle half of a normal distribution
Z_95 = 1.96

Timed = tuple[Result, Result]  # before and after


@dataclass(frozen=True)
class TimeChange:
    size: float
    margin: float

    def direction(self, least: float) -> int:
        """1 for slower and -1 for faster, where the shift is both real and large enough."""
        return _sign(self.size) if abs(self.size) > self.margin and abs(self.size) >= least else 0


@dataclass(frozen=True)
class Luck:
    """The best of several bases is partly the luckiest."""

    margin: float  # what the differences among the bases could explain
    lead: float  # of the best over their median


@dataclass(frozen=True)
class Evidence:
    time: TimeChange
    sampling_error: float  # half the 95% interval of the change, drift aside
    certain: float | None = None  # on a CPU: how much of the change others' work cannot explain
    against_baseline: TimeChange | None = None
    own: TimeChange | None = None  # on a CPU: without waits and at a like pace. It then decides.

    @property
    def deciding(self) -> TimeChange:
        return self.own or self.time

    def direction(self, least: float) -> int:
        if self.own:
            return self.own.direction(least)
        if self.is_plain(least):
            return self.time.direction(least)
        if self.against_baseline and (found := self.against_baseline.direction(least)):
            # Drift cancels in the ratio, but either side of it may be the one that changed.
            baseline_shift = self.time.size - self.against_baseline.size
            return found if found * self.time.size >= min(least, abs(baseline_shift)) else 0
        return 0

    def allowing_for(self, luck: Luck) -> "Evidence":
        def widened(change: TimeChange) -> TimeChange:
            # What is beyond the margin from a usual base needs no allowance for a lucky one.
            margin = min(luck.margin, change.margin + luck.lead)
            return TimeChange(change.size, max(change.margin, margin))

        ratio = self.against_baseline and widened(self.against_baseline)
        own = self.own and widened(self.own)
        return replace(self, time=widened(self.time), against_baseline=ratio, own=own)

    def is_plain(self, least: float) -> bool:
        """Whether the time shows a change by itself."""
        is_certain = self.certain is None or self.certain > self.time.margin
        return is_certain and self.time.direction(least) != 0


def has_samples(row: Result) -> bool:
    return len(row.samples_us) >= FEWEST_SAMPLES and min(row.samples_us) > 0


def time_change(base: Result, new: Result) -> float:
    return math.log((new.time_us or math.nan) / (base.time_us or math.nan))


def weigh(pairs: list[Timed], false_alarm_rate: float, drift: float | None) -> list[Evidence]:
    """The evidence on each pair. All of them share the allowance for false alarms."""
    z = beyond_chance(false_alarm_rate, len(pairs))
    families = grouped(pairs, lambda pair: _family(pair[1]))
    scatters = {family: _scatter(members) for family, members in families.items()}
    contests = grouped(pairs, lambda pair: _contest(pair[1]))
    found = []
    for base, new in pairs:
        scatter = scatters[_family(new)]
        if new.hw == "cpu":
            rivals = [pair for pair in contests[_contest(new)] if pair[1] is not new]
            found.append(_on_cpu(base, new, rivals, scatter, z, drift))
            continue
        allowance = math.log1p(usual_drift(new) if drift is None else drift)
        wander = _wander(base, new, median)
        time = TimeChange(time_change(base, new), math.hypot(allowance, z * max(wander, scatter)))
        ratio = _against_baseline(base, new, allowance, z)
        found.append(Evidence(time, _sampling_error(wander), against_baseline=ratio))
    return found


def beyond_chance(false_alarm_rate: float, results: int) -> float:
    """In standard errors."""
    return -NormalDist().inv_cdf(false_alarm_rate / 2 / max(results, 1))


def _on_cpu(
    base: Result, new: Result, rivals: list[Timed], scatter: float, z: float, drift: float | None
) -> Evidence:
    size, noise = time_change(base, new), z * max(_wander(base, new, min), scatter)
    margin = math.hypot(math.log1p(CPU_DRIFT if drift is None else drift), noise)
    widest = math.hypot(math.log1p(SHARED_CPU_DRIFT), noise)
    if drift is None:
        margin = min(widest, margin + _shared_with(rivals, _sign(size)))
    time = TimeChange(size, margin)
    baseline = next((pair for pair in rivals if pair[1].backend == new.baseline), None)
    # A machine whose drift is known has no neighbours, and there a slower pace is a finding.
    if own := own_shift(base, new, heed_pace=drift is None):
        known = waits_are_known(base) and waits_are_known(new)
        if drift is None and (is_pool(base) or is_pool(new)):
            own_change = _of_pool(base, new, rivals)
        else:
            own_change = TimeChange(own.size, _own_margin(own, rivals, z, drift))
        error = Z_95 * (own.error + abs(own.size - own_change.size)) if known else math.inf
        return Evidence(time, error, own=own_change)
    quicker, slower = (base, new) if size > 0 else (new, base)
    witness = baseline if baseline and _stalled_alike(slower, quicker, baseline) else None
    is_stalled = bool(slower.samples_waited) and not waits_are_known(slower)
    return Evidence(
        time,
        _sampling_error(_wander(base, new, median)),
        certain=0 if is_stalled else _beyond_interference(base, new),
        against_baseline=_beyond_baseline(base, new, witness) if witness else None,
    )


def _stalled_alike(slower: Result, quicker: Result, baseline: Timed) -> bool:
    """If not, even the slower run's fastest samples may be stalls that the other did not meet."""
    if not (slower.samples_waited and quicker.samples_waited):
        return abs(time_change(*baseline)) < math.log1p(CPU_DRIFT)
    few, many = (sum(each is not None for each in row.samples_waited) for row in (slower, quicker))
    return not few < FEWEST_SAMPLES <= many


def _of_pool(base: Result, new: Result, rivals: list[Timed]) -> TimeChange:
    others = [pair for pair in rivals if pair[1].backend != new.backend]
    witnesses = witnesses_among(_asked(others))
    size = pool_shift(base, new, witnesses)
    is_known = waits_are_known(new if size > 0 else base)
    drift = POOL_DRIFTS[min(len(witnesses), len(POOL_DRIFTS) - 1)]
    return TimeChange(size if is_known else 0, math.log1p(drift))


def _asked(rivals: list[Timed]) -> list[Timed]:
    return sorted(rivals, key=lambda pair: pair[1].backend != pair[1].baseline)[:RIVALS]


def _own_margin(own: OwnShift, rivals: list[Timed], z: float, drift: float | None) -> float:
    if drift is not None:
        return math.hypot(math.log1p(drift), z * own.error)
    allowance = math.log1p(OWN_CPU_DRIFT) + UNMATCHED_PACE_COST * own.unmatched_pace
    return math.hypot(allowance, z * own.error) + _crowding(rivals, _sign(own.size))


def _crowding(rivals: list[Timed], direction: int) -> float:
    """Others also crowd the caches and memory. The pace misses that, and the rivals feel it."""
    shifts, of_baseline = [], 0.0
    for base, new in _asked(rivals):
        shift = own_shift(base, new, heed_pace=True)
        if shift:
            shifts.append(max(0, direction * shift.size))
        if new.backend == new.baseline:
            if not shift:
                return 0  # the others may all have been slowed by one change to the code
            of_baseline = min(shifts[-1], MOST_OF_BASELINE)
    return max(of_baseline, min(min(shifts, default=0), MOST_OF_ALL))


def _beyond_baseline(base: Result, new: Result, baseline: Timed) -> TimeChange:
    """Pools of threads stall together, so what the baseline's stalls leave is the kernel's."""
    direction = _sign(time_change(base, new))
    beyond = []
    for level in min, _third_best, _lower_quartile, median:
        own, theirs = (
            direction * math.log(level(after.samples_us) / level(before.samples_us))
            for before, after in ((base, new), baseline)
        )
        beyond.append(own - max(theirs, 0))
    return TimeChange(direction * max(0, min(beyond)), math.log1p(SHARED_CPU_DRIFT))


def _third_best(samples: list[float]) -> float:
    return sorted(samples)[2]


def _lower_quartile(samples: list[float]) -> float:
    return sorted(samples)[len(samples) // 4]


def _sampling_error(wander: float) -> float:
    return Z_95 * wander / math.sqrt(STRETCHES)


def _family(row: Result) -> tuple[str, str]:
    return row.hw, row.timing


def _contest(row: Result) -> tuple[object, ...]:
    """Results that took turns, and so met the same machine."""
    return row.case, row.timing, unit(row), row.measured_at


def _shared_with(rivals: list[Timed], direction: int) -> float:
    """How far all rivals moved the same way. Without a steady one, anything may be drift."""
    steady = [pair for pair in rivals if not any(map(is_disturbed, pair))]
    return min((max(0, direction * time_change(*pair)) for pair in steady), default=math.inf)


def usual_drift(row: Result) -> float:
    if row.hw == "cpu":
        return CPU_DRIFT
    return SUSTAINED_GPU_DRIFT if row.timing == "sustained" else GPU_DRIFT


def _wander(base: Result, new: Result, level: Callable[[list[float]], float]) -> float:
    """How much stretches of each run differ. Another run is at best one more such stretch."""
    variances = []
    for samples in base.samples_us, new.samples_us:
        count = min(STRETCHES, len(samples))
        edges = pairwise(len(samples) * index // count for index in range(count + 1))
        variances.append(variance(math.log(level(samples[start:stop])) for start, stop in edges))
    return math.sqrt(sum(variances))


def _scatter(pairs: list[Timed]) -> float:
    """How much the steadiest backend's cases disagree on the shift.

    A shift that they share is no part of it, so slowing every case hides nothing.
    """
    scatters = []
    for own in grouped(pairs, lambda pair: pair[1].backend).values():
        if len(own) >= FEWEST_FOR_SCATTER:
            shifts = sorted(time_change(*pair) for pair in own)
            # The closest half of them, since the others may really have changed.
            half = shifts[(len(shifts) - 1) // 2 :]
            width = min(high - low for low, high in zip(shifts, half, strict=False))
            scatters.append(width / HALF_WIDTH_IN_SIGMAS)
    return min(scatters, default=0)


def _beyond_interference(base: Result, new: Result) -> float:
    """Other processes delay most samples and seldom all, and only by the time spent waiting."""
    quick, slow = sorted((base, new), key=lambda row: row.time_us or 0)
    if (running := 1 - WAIT_COST * (slow.cpu_wait or 0)) <= 0:
        return 0
    best_shift = math.log(min(slow.samples_us) / min(quick.samples_us))
    return min(best_shift, time_change(quick, slow) + math.log(running))


def _against_baseline(base: Result, new: Result, allowance: float, z: float) -> TimeChange | None:
    if (base.baseline, base.baseline_dtype) != (new.baseline, new.baseline_dtype):
        return None
    errors = [
        math.log(row.speedup_high / row.speedup_low) / 2 / Z_95
        for row in (base, new)
        if row.speedup_low and row.speedup_high
    ]
    if new.backend == new.baseline or len(errors) < 2 or not (base.speedup and new.speedup):
        return None
    margin = math.hypot(allowance, z * math.hypot(*errors))
    return TimeChange(math.log(base.speedup / new.speedup), margin)


def _sign(value: float) -> int:
    return 1 if value > 0 else -1
