"""Comparing a run with one earlier run or several: which of them each result is held to."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from pipeline.errors import UsageError
from pipeline.records.results import Result, Row
from pipeline.reporting.compare.differences import differences, environment_changes
from pipeline.reporting.compare.matching import Pair, match
from pipeline.reporting.compare.own_time import own_level, pace_kind
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.compare.significance import Luck, beyond_chance
from pipeline.reporting.compare.verdicts import (
    REGRESSIONS,
    WORKING,
    CompareSettings,
    Comparison,
    judge,
)
from pipeline.reporting.model.labels import unit

FEWEST_FOR_NOISE = 5
SIGMAS_PER_DEVIATION = 1.483  # a normal distribution's, per median absolute deviation


def compare_runs(
    bases: list[RecordedRun], new: RecordedRun, settings: CompareSettings
) -> Comparison:
    """Each result is held to the best of the bases, so that small losses add up."""
    usable, matches, notes = _matched(sorted(bases, key=lambda run: run.order), new)
    partners: defaultdict[int, list[Row]] = defaultdict(list)
    for pair in (pair for pairs in matches for pair in pairs):
        if pair.base and pair.new:
            partners[id(pair.new)].append(pair.base)

    least = math.log1p(settings.min_effect)
    z = beyond_chance(settings.false_alarm_rate, len(new.rows))
    # What is absent counts only against the latest run, so a shape can be retired.
    pairs, lucks = list(matches[-1]), {}
    for index, pair in enumerate(pairs):
        if pair.new and (earlier := partners[id(pair.new)]):
            reference, lucks[index] = _reference(earlier, pair.new, least, z)
            pairs[index] = Pair(reference, pair.new)

    run_of = {id(row): run for run in usable for row in run.rows}
    changes = judge(pairs, settings, lucks)
    if len(usable) > 1:
        changes = [
            replace(each, base_run=run_of[id(each.pair.base)].name) if each.pair.base else each
            for each in changes
        ]
    # With several bases, what matters is what has changed since the results that were lost.
    held_to = {each.base_run for each in changes if each.verdict in REGRESSIONS}
    shown_runs = [run for run in usable if run.name in held_to] or usable[-1:]
    options = None
    if new.settings and all(run.settings for run in shown_runs):
        before = (pair for run in shown_runs for pair in run.settings.items())
        options = differences(before, new.settings.items())
    environment = environment_changes([row for run in shown_runs for row in run.rows], new.rows)
    return Comparison(settings, changes, environment, options, usable, new, notes=notes)


def _matched(
    bases: list[RecordedRun], new: RecordedRun
) -> tuple[list[RecordedRun], list[list[Pair]], list[str]]:
    """A base that was measured in another way is left out, unless all were."""
    usable, matches, refusals = [], [], {}
    for run in bases:
        try:
            if not run.rows:
                raise UsageError(
                    f"{run.name} holds no results to compare with. Give base= a finished run."
                )
            matches.append(match(run.rows, new.rows))
            usable.append(run)
        except UsageError as refusal:
            refusals[run.name] = refusal
    if not usable:
        raise refusals[bases[-1].name]
    return usable, matches, [f"Left out {name}. {why}" for name, why in refusals.items()]


def _reference(earlier: list[Row], new: Row, least: float, z: float) -> tuple[Row, Luck]:
    """Of a result's partners, oldest first, the one to beat."""
    working = [row for row in earlier if row.status in WORKING]
    timed = [row for row in working if isinstance(row, Result) and row.time_us]
    if not (isinstance(new, Result) and new.time_us and timed):
        return (working or earlier)[-1], Luck(0, 0)

    def likeness(row: Result) -> tuple[bool, ...]:
        return row.device == new.device, row.options == new.options, row.repeat == new.repeat

    closest = max(map(likeness, timed))
    timed = [row for row in timed if likeness(row) == closest]
    # Twin GPUs differ by more than the margin, and yet a job's host may be new each night.
    if len(own := [row for row in timed if unit(row) == unit(new)]) > 1:
        timed = own
    metered = [
        (row, level)
        for row in timed
        if pace_kind(row) == pace_kind(new) and (level := own_level(row)) is not None
    ]
    if 2 * len(metered) > len(timed):
        timed, levels = [row for row, _ in metered], np.array([level for _, level in metered])
    else:
        levels = np.log([row.time_us or math.nan for row in timed])
    best = _best(levels, least)
    return timed[best], Luck(z * _noise(levels), float(np.median(levels) - levels[best]))


def _best(levels: np.ndarray, least: float) -> int:
    """The lowest, unless it stands alone between higher ones: a fluke would fail all later runs."""
    order = [int(index) for index in np.argsort(levels, kind="stable")]
    is_fluke = 0 < order[0] < len(levels) - 1 and levels[order[1]] - levels[order[0]] > least
    return order[1] if is_fluke and len(levels) > 3 else order[0]


def _noise(levels: np.ndarray) -> float:
    """The deviation of the difference between two runs. A steady creep is no part of it."""
    if len(levels) < FEWEST_FOR_NOISE:
        return 0
    steps = np.diff(levels)
    return SIGMAS_PER_DEVIATION * float(np.median(np.abs(steps - np.median(steps))))
