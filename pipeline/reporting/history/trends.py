"""What happened to each result over a history, at which run, and what else changed there."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from pipeline.records.results import FAILED
from pipeline.reporting.compare.differences import Differences, differences
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.compare.significance import usual_drift
from pipeline.reporting.compare.verdicts import CompareSettings
from pipeline.reporting.history.series import Point, Series, collect
from pipeline.reporting.history.steps import Move, Sensitivity, Stretch, find_moves, sensitivity
from pipeline.reporting.model.labels import NamedResult, grouped, name_results

METERED_SHARE = 0.8  # of a series on a CPU, for it to go by its own time
CONFIRMING_RUNS = 3
# A few runs say little about their noise, and that of net times on shared cores is known.
FEW_RUNS, NET_NOISE = 8, 0.07


@dataclass(frozen=True)
class Shift:
    """A change that began at one run."""

    kind: Literal["step", "creep", "status"]
    verdict: Literal["slower", "faster", "broken", "fixed"]
    previous: Point  # the last from before it
    first: Point
    last: Point  # the first to show all of it
    changed: Differences  # besides the result
    before_us: float | None = None
    after_us: float | None = None
    is_confirmed: bool = True  # by enough runs since

    @property
    def change(self) -> float | None:
        return self.after_us / self.before_us - 1 if self.after_us and self.before_us else None


@dataclass(frozen=True)
class Trend:
    entry: NamedResult
    points: list[Point]
    timed: list[Point]
    levels: np.ndarray  # the logarithm of each timed point's µs
    is_net: bool  # the levels leave out waits and are at the series' usual pace
    stretches: list[Stretch]
    shifts: list[Shift]


@dataclass(frozen=True)
class History:
    runs: list[RecordedRun]
    trends: list[Trend]
    settings: CompareSettings
    notes: list[str]


def trace(runs: Iterable[RecordedRun], settings: CompareSettings, notes: list[str]) -> History:
    ordered, series = collect(runs)
    entries = {id(entry.row): entry for entry in name_results([each.row for each in series])[0]}
    trends = [_measured(each, entries[id(each.row)], settings) for each in series]
    for family in grouped(trends, _family).values():
        if enough := [trend for trend in family if len(trend.timed) > 1]:
            shared = sensitivity([trend.levels for trend in enough], settings.false_alarm_rate)
            for trend in enough:
                _add_moves(trend, shared, settings)
    return History(ordered, trends, settings, notes)


def _family(trend: Trend) -> tuple[object, ...]:
    return trend.entry.row.device, trend.entry.row.timing, trend.is_net


def _measured(series: Series, entry: NamedResult, settings: CompareSettings) -> Trend:
    timed = [point for point in series.points if point.time_us]
    metered = [point for point in timed if point.own_level is not None]
    is_net = settings.drift is None and len(metered) >= METERED_SHARE * len(timed) > 0
    timed = metered if is_net else timed
    levels = np.log([point.time_us or math.nan for point in timed])
    if is_net:
        own = np.array([point.own_level for point in timed])
        # Each kind of pace has its own scale, which the least disturbed runs turn back into time.
        for places in grouped(range(len(timed)), lambda place: timed[place].pace_kind).values():
            levels[places] = own[places] + np.quantile((levels - own)[places], 0.25)
    return Trend(entry, series.points, timed, levels, is_net, [], _status_shifts(series.points))


def _add_moves(trend: Trend, shared: Sensitivity, settings: CompareSettings) -> None:
    drift = usual_drift(trend.entry.row) if settings.drift is None else settings.drift
    most_noise = NET_NOISE if trend.is_net and len(trend.timed) <= FEW_RUNS else math.inf
    limits = math.log1p(settings.min_effect), math.log1p(drift), most_noise
    stretches, moves = find_moves(trend.levels, shared, *limits)
    trend.stretches.extend(stretches)
    believed = (move for move in moves if trend.is_net or not _may_be_load(move, trend.timed))
    trend.shifts.extend(_shift(move, trend.timed) for move in believed)


def _may_be_load(move: Move, timed: list[Point]) -> bool:
    """A few runs that waited for cores show nothing. Many show in the noise what waiting does."""
    slower = timed[move.start : move.stop] if move.after > move.before else timed[: move.start]
    is_short = min(move.start, move.stop - move.start) < CONFIRMING_RUNS
    return is_short and any(point.is_disturbed for point in slower[-CONFIRMING_RUNS:])


def _shift(move: Move, timed: list[Point]) -> Shift:
    previous, first = timed[move.start - 1], timed[move.start]
    last = timed[move.stop - 1] if move.kind == "creep" else first
    return Shift(
        *(move.kind, "slower" if move.after > move.before else "faster", previous, first, last),
        changed=_changed(previous, last),
        before_us=math.exp(move.before),
        after_us=math.exp(move.after),
        is_confirmed=len(timed) - move.start >= CONFIRMING_RUNS,
    )


def _status_shifts(points: list[Point]) -> list[Shift]:
    return [
        Shift("status", "broken" if failed else "fixed", old, new, new, _changed(old, new))
        for old, new in pairwise(points)
        if (failed := new.status in FAILED) != (old.status in FAILED)
    ]


def _changed(before: Point, after: Point) -> Differences:
    olds, news = dict(before.facts), dict(after.facts)
    if not (before.time_us and after.time_us):  # a failure stops before some facts are known
        olds, news = (
            {key: each[key] for key in olds.keys() & news.keys()} for each in (olds, news)
        )
    if before.run.settings and after.run.settings:
        olds, news = before.run.settings | olds, after.run.settings | news
    return differences(olds.items(), news.items())
