"""One result's time over many runs."""

import math
from dataclasses import replace

import numpy as np

from pipeline.records.results import FAILED
from pipeline.reporting import wording
from pipeline.reporting.charts import svg
from pipeline.reporting.charts.svg import Axis, Chart, Picture, Point
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.history.trends import Trend

DOTTED_RUNS = 60
DATES = 4
LEAST_SPAN = 0.05  # either way, so that noise does not fill the chart
FAILURE = "#9c1710"


def trend_chart(
    trend: Trend, runs: list[RecordedRun], places: dict[int, int], palette: dict[str, str]
) -> Picture:
    """`places` gives each run's index, by its id."""
    backend, middle = trend.entry.backend, float(np.median(trend.levels))
    unit, size_us = ("ms", 1e3) if middle > math.log(1e3) else ("µs", 1)
    across = [places[id(point.run)] for point in trend.timed]
    times = np.exp(trend.levels) / size_us
    span = np.exp([middle - LEAST_SPAN, middle + LEAST_SPAN]) / size_us
    y = Axis.log(f"{'net time' if trend.is_net else 'time'} in {unit}", [*times, *span])
    chart = Chart(trend.entry.title, _runs_axis(runs), y, palette)

    for shift in trend.shifts:
        chart.mark(places[id(shift.first.run)], f"{shift.verdict} at {shift.first.run.name}")
    points = [
        Point(x, time, backend, f"{point.run.name}: {wording.duration(point.time_us)}")
        for x, time, point in zip(across, times, trend.timed, strict=True)
    ]
    chart.join(points)
    if len(runs) <= DOTTED_RUNS:
        chart.scatter(points)
    for stretch in trend.stretches:
        ends = (stretch.start, stretch.first), (stretch.stop - 1, stretch.last)
        fitted = [
            (across[at], np.clip(math.exp(level) / size_us, y.low, y.high)) for at, level in ends
        ]
        chart.parts.append(svg.line((chart.at(*end) for end in fitted), 'class="fit"'))
    for point in trend.points:
        if point.status in FAILED:
            place = chart.at(places[id(point.run)], y.low)
            chart.parts.append(svg.dot(*place, 3, FAILURE, f"{point.run.name}: {point.status}"))
    return replace(chart.picture(), legend={})


def _runs_axis(runs: list[RecordedRun]) -> Axis:
    last = len(runs) - 1
    ticks = sorted({round(last * (index + 0.5) / DATES) for index in range(DATES)})
    days = len({run.date[:10] for run in runs[:: max(1, last // DATES)]})

    def label(place: float) -> str:
        date = wording.moment(runs[int(place)].date)
        return (date[:10] if days > 2 else date[5:16]) or f"run {place + 1:.0f}"

    return Axis("runs, oldest first", -0.02 * last, 1.02 * last, [*ticks], label=label)
