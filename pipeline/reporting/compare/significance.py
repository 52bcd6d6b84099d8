"""How far a time moved between two runs, and how far it could have moved by chance.

Changes and margins are logarithms of time ratios. docs/reference/compare.md explains the margins.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, median, variance

from pipeline.records.results import Result
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import grouped, unit

# What whole runs move by when nothing has changed. One run's samples cannot show this.
GPU_DRIFT = 0.02
SUSTAINED_GPU_DRIFT = 0.03  # at the power cap, the clock follows the card's temperature
CPU_DRIFT = 0.3  # beyond what its rivals on the same case moved by
SHARED_CPU_DRIFT = 1.0  # a virtual machine's neighbours can halve its speed, unseen

WAIT_COST = 1.2  # a wait costs more than its length, since it leaves the caches cold
FEWEST_SAMPLES = 3
STRETCHES = 4
FEWEST_FOR_SCATTER = 6
HALF_WIDTH_IN_SIGMAS = 1.349  # of the middle half of a normal distribution
Z_95 = 1.96


@dataclass(frozen=True)
class TimeChange:
    size: float
    margin: float

    def direction(self, least: float) -> int:
        """1 for slower and -1 for faster, where the shift is both real and large enough."""
        return _sign(self.size) if abs(self.size) > self.margin and abs(self.size) >= least else 0


@dataclass(frozen=True)
class Evidence:
    time: TimeChange
    certain: float | None  # on a CPU: how much of the shift others' work cannot explain
    against_baseline: TimeChange | None
    sampling_error: float  # half the 95% interval of the shift, drift aside

    def direction(self, least: float) -> int:
        if found := self.time.direction(least):
            return found if self.certain is None or self.certain > self.time.margin else 0
        if self.against_baseline and (found := self.against_baseline.direction(least)):
            # Drift cancels in the ratio, but either side of it may be the one that changed.
            baseline_shift = self.time.size - self.against_baseline.size
            return found if found * self.time.size >= min(least, abs(baseline_shift)) else 0
        return 0


def has_samples(row: Result) -> bool:
    return len(row.samples_us) >= FEWEST_SAMPLES and min(row.samples_us) > 0


def time_change(base: Result, new: Result) -> float:
    return math.log((new.time_us or math.nan) / (base.time_us or math.nan))


def weigh(
    pairs: list[tuple[Result, Result]], false_alarm_rate: float, drift: float | None
) -> list[Evidence]:
    """The evidence on each pair. All of them share the allowance for false alarms."""
    z = -NormalDist().inv_cdf(false_alarm_rate / 2 / max(len(pairs), 1))
    families = grouped(pairs, lambda pair: _family(pair[1]))
    scatters = {family: _scatter(members) for family, members in families.items()}
    contests = grouped(pairs, lambda pair: _contest(pair[1]))
    found = []
    for base, new in pairs:
        on_cpu = new.hw == "cpu"
        allowance = math.log1p(_usual_drift(new) if drift is None else drift)
        wander = _wander(base, new, median)
        noise = max(_wander(base, new, min) if on_cpu else wander, scatters[_family(new)])
        size, margin = time_change(base, new), math.hypot(allowance, z * noise)
        if on_cpu and drift is None:
            rivals = [pair for pair in contests[_contest(new)] if pair[1] is not new]
            widest = math.hypot(math.log1p(SHARED_CPU_DRIFT), z * noise)
            margin = min(widest, margin + _shared_with(rivals, _sign(size)))
        found.append(
            Evidence(
                time=TimeChange(size, margin),
                certain=_beyond_interference(base, new) if on_cpu else None,
                # On a CPU, others' work slows each backend by another amount.
                against_baseline=None if on_cpu else _against_baseline(base, new, allowance, z),
                sampling_error=Z_95 * wander / math.sqrt(STRETCHES),
            )
        )
    return found


def _family(row: Result) -> tuple[str, str]:
    return row.hw, row.timing


def _contest(row: Result) -> tuple[object, ...]:
    """Results that took turns, and so met the same machine."""
    return row.case, row.timing, unit(row), row.measured_at


def _shared_with(rivals: list[tuple[Result, Result]], direction: int) -> float:
    """How far all rivals moved the same way. Without a steady one, anything may be drift."""
    steady = [pair for pair in rivals if not any(map(is_disturbed, pair))]
    return min((max(0, direction * time_change(*pair)) for pair in steady), default=math.inf)


def _usual_drift(row: Result) -> float:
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


def _scatter(pairs: list[tuple[Result, Result]]) -> float:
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
