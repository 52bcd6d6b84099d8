"""Where a series of times stepped or crept. docs/reference/history.md explains the method.

A level is the logarithm of a time, so a difference of levels is a ratio of times.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LEAST_NOISE = 0.002
SIGMAS_PER_MEDIAN_STEP = 1.048  # a normal distribution's, between neighbouring values
OUTLIER_SIGMAS = 3.5
FEWEST_FOR_NOISE = 4
FEWEST_IN_STRETCH = 3
MOST_FOR_OUTLIERS = 8  # runs in a row; a longer excursion is a step, however noisy the history
FEWEST_IN_SLOPE = 5
MOST_AVERAGED = 9  # runs in a row share their weather, so drift does not average out beyond this
ALIKE_OUTLIER = 0.5  # of a step's size
LONG_LAG, RUNS_PER_LAG = 5, 12
OUTLIER_CHANCE = 0.1  # that outliers pass for a step somewhere in a history


@dataclass(frozen=True)
class Sensitivity:
    """What all the series from one kind of device share."""

    noise: float  # between runs, in the typical series
    z: float  # how many standard errors are beyond chance
    series: int
    points: int
    outliers: np.ndarray  # the size of each

    @property
    def shortest(self) -> int:
        """The fewest runs in a row that are no outliers."""
        return max(self._too_many(len(self.outliers), self.points), FEWEST_IN_STRETCH)

    def is_outlier(self, end: "Stretch", size: float) -> bool:
        """A series may end on a step, unless outliers of that size are common."""
        alike = int(np.count_nonzero(self.outliers > ALIKE_OUTLIER * abs(size)))
        return end.runs < self._too_many(alike, 2 * self.series)

    def _too_many(self, outliers: int, places: int) -> int:
        if not outliers:
            return 1
        runs = math.log(OUTLIER_CHANCE / places) / math.log(outliers / self.points)
        return min(math.ceil(runs), MOST_FOR_OUTLIERS)


@dataclass(frozen=True)
class Stretch:
    """Runs whose levels lie on one line."""

    start: int
    stop: int
    first: float
    last: float

    @property
    def runs(self) -> int:
        return self.stop - self.start

    @property
    def weight(self) -> float:
        """The end of a sloping line is as well known as the mean of a quarter of its points."""
        return self.runs / (1 if self.first == self.last else 4)


@dataclass(frozen=True)
class Move:
    kind: Literal["step", "creep"]
    start: int  # the first run that shows it
    stop: int  # the first run after the creep, or after the level that the step led to
    before: float
    after: float


def sensitivity(series: list[np.ndarray], false_alarm_rate: float) -> Sensitivity:
    points = sum(map(len, series))
    typical = float(np.median([_noise(levels) for levels in series]))
    z = -NormalDist().inv_cdf(false_alarm_rate / 2 / points)
    # The noise is itself an estimate. This is Student's t, to the first order.
    z *= 1 + (z * z + 1) / (4 * max(0.4 * points, 8))
    sizes = np.concatenate(
        [each - _without_outliers(each, max(_noise(each), typical), 3) for each in series]
    )
    return Sensitivity(typical, z, len(series), points, np.abs(sizes[sizes != 0]))


def find_moves(
    levels: np.ndarray, shared: Sensitivity, least: float, drift: float, most_noise: float
) -> tuple[list[Stretch], list[Move]]:
    """`least` is the smallest move that counts, and `drift` how far two single runs may differ."""
    noise = min(max(_noise(levels), shared.noise), most_noise)
    cleaned = _without_outliers(levels, noise, shared.shortest)
    stretches = _lasting(_partition(cleaned, (shared.z * noise) ** 2), shared)

    def counts(size: float, one: Stretch, other: Stretch) -> bool:
        chance = shared.z * noise * math.sqrt(1 / one.weight + 1 / other.weight)
        averaged = min(one.runs, other.runs, MOST_AVERAGED)
        return abs(size) >= max(least, chance, drift / math.sqrt(averaged))

    moves = []
    plateau = [stretches[0]]  # the stretches since the last step
    for stretch in [*stretches[1:], None]:
        head, tail = plateau[0], plateau[-1]
        if stretch and not counts(stretch.first - tail.last, tail, stretch):
            plateau.append(stretch)
            continue
        if counts(tail.last - head.first, head, tail):
            start = head.stop if head.first == head.last else head.start + 1
            stop = tail.start + 1 if tail.first == tail.last else tail.stop
            moves.append(Move("creep", start, stop, head.first, tail.last))
        if stretch:
            moves.append(Move("step", stretch.start, stretch.stop, tail.last, stretch.first))
            plateau = [stretch]
    return stretches, moves


def _lasting(stretches: list[Stretch], shared: Sensitivity) -> list[Stretch]:
    """Without the outliers that a running median misses: at the ends, and close to one another."""
    spikes = [
        middle
        for before, middle, after in zip(stretches, stretches[1:], stretches[2:], strict=False)
        if middle.runs < shared.shortest
        and (middle.first - before.last) * (after.first - middle.last) < 0
        and min(before.runs, after.runs) >= middle.runs
    ]
    kept = [each for each in stretches if each not in spikes]
    while kept[1:] and shared.is_outlier(kept[-1], kept[-1].first - kept[-2].last):
        kept.pop()
    while kept[1:] and shared.is_outlier(kept[0], kept[1].first - kept[0].last):
        kept.pop(0)
    return kept


def _noise(levels: np.ndarray) -> float:
    """From the differences between neighbours, few of which a step or an outlier touches."""
    if len(levels) < FEWEST_FOR_NOISE:
        return LEAST_NOISE
    # Neighbours share their weather, which a long series shows between runs further apart.
    lag = int(np.clip(len(levels) // RUNS_PER_LAG, 1, LONG_LAG))
    usual = np.quantile(np.abs(levels[lag:] - levels[:-lag]), 0.5, method="lower")
    return max(SIGMAS_PER_MEDIAN_STEP * float(usual), LEAST_NOISE)


def _without_outliers(levels: np.ndarray, noise: float, shortest: int) -> np.ndarray:
    """A running median keeps steps where they are, and removes what is over sooner."""
    padded = np.pad(levels, shortest - 1, mode="edge")
    usual = np.median(sliding_window_view(padded, 2 * shortest - 1), axis=1)
    return np.where(np.abs(levels - usual) > OUTLIER_SIGMAS * noise, usual, levels)


def _partition(levels: np.ndarray, penalty: float) -> list[Stretch]:
    """The stretches with the least squared error, where each one and each slope costs `penalty`."""
    count, offset = len(levels), float(levels.mean())
    y, places = levels - offset, np.arange(count)
    sums, squares, moments = (np.append(0, np.cumsum(each)) for each in (y, y * y, y * places))
    costs, endings = np.zeros(count + 1), []
    for stop in range(1, count + 1):
        starts = places[:stop]
        lengths = stop - starts
        means = (sums[stop] - sums[:stop]) / lengths
        covariances = moments[stop] - moments[:stop] - means * lengths * (starts + stop - 1) / 2
        slopes = covariances / np.maximum(lengths * (lengths**2 - 1) / 12, 1)
        gains = np.where(lengths >= FEWEST_IN_SLOPE, slopes * covariances - penalty, 0).clip(0)
        errors = squares[stop] - squares[:stop] - lengths * means**2 - gains
        start = int(np.argmin(costs[:stop] + errors))
        costs[stop] = costs[start] + errors[start] + penalty
        middle = float(means[start]) + offset
        rise = float(slopes[start]) * (stop - start - 1) if gains[start] else 0
        endings.append(Stretch(start, stop, middle - rise / 2, middle + rise / 2))
    stretches = [endings[-1]]
    while stretches[-1].start:
        stretches.append(endings[stretches[-1].start - 1])
    return stretches[::-1]
