"""The charts of the page. Each function gives none where the results hold nothing for it."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from statistics import median

from pipeline.records.results import Result
from pipeline.reporting import wording
from pipeline.reporting.charts import svg
from pipeline.reporting.charts.svg import Axis, Chart, Picture, Point
from pipeline.reporting.model.labels import NamedResult, grouped, shape, unit

SIZE = "size: ∛(M·N·K·batch)"
LISTED_SPEEDUPS = 60
FEWEST_JOINED, JOINED_POINTS = 3, 60
READINGS = 1500

Palette = dict[str, str]


def rooflines(entries: list[NamedResult], palette: Palette) -> list[Picture]:
    pictures = []
    for title, panel in _panels(entries).items():
        points = _points(panel, lambda row: row.flops / row.bytes, lambda row: row.tflops)
        across, up = [point.x for point in points], [point.y for point in points]
        peak_tflops = max(entry.row.peak_tflops or 0 for entry in panel)
        peak_gbps = max(entry.row.peak_gbps or 0 for entry in panel)
        ridge = peak_tflops * 1e3 / peak_gbps if peak_gbps else 0
        if ridge:
            across += [ridge / 4, ridge * 4]
        x = Axis.log("FLOP per byte", across)
        if ridge:
            up += [peak_tflops * 1.2, x.low * peak_gbps / 1e3]
        chart = Chart(title, x, Axis.log("TFLOP/s", up), palette)
        if ridge:
            roof = [(x.low, x.low * peak_gbps / 1e3), (ridge, peak_tflops), (x.high, peak_tflops)]
            peaks = f"{wording.figure(peak_gbps)} GB/s, {wording.figure(peak_tflops)} TFLOP/s"
            chart.limit(roof, f"peak: {peaks}")
        chart.scatter(points)
        pictures.append(chart.picture())
    return pictures


def speed_against_size(entries: list[NamedResult], palette: Palette) -> list[Picture]:
    pictures = []
    for title, panel in _panels(entries).items():
        points = sorted(_points(panel, _size, lambda row: row.tflops), key=lambda point: point.x)
        x = Axis.log(SIZE, (point.x for point in points), binary=True)
        chart = Chart(title, x, Axis.linear("TFLOP/s", (point.y for point in points)), palette)
        for own in grouped(panel, lambda e: (e.backend, e.label("shape", "name"))).values():
            for family in _families(own) if len(own) <= JOINED_POINTS else []:
                chart.join(_points(family, _size, lambda row: row.tflops))
        chart.scatter(points)
        pictures.append(chart.picture())
    return pictures


def _families(entries: list[NamedResult]) -> list[list[NamedResult]]:
    """Shapes that are one shape at several sizes. Each is in the largest family that it fits."""
    kinships: tuple[Callable[[NamedResult], object], ...] = (
        lambda e: (Fraction(e.row.m, e.row.k), Fraction(e.row.n, e.row.k)),
        lambda e: (e.row.n, e.row.k),
        lambda e: (e.row.m, e.row.k),
        lambda e: (e.row.m, e.row.n),
    )
    left, families = sorted(entries, key=lambda entry: _size(entry.row)), []
    while left:
        kin = (grouped(left, kinship).values() for kinship in kinships)
        family = max((each for groups in kin for each in groups), key=len)
        if len({_size(entry.row) for entry in family}) == len(family) >= FEWEST_JOINED:
            families.append(family)
        left = [entry for entry in left if all(entry is not member for member in family)]
    return families


def speedups(entries: list[NamedResult], palette: Palette) -> list[Picture]:
    rivals = [e for e in entries if e.row.speedup and wording.speedup(e.row) != "baseline"]
    if len(rivals) <= LISTED_SPEEDUPS:
        return [_listed_speedups(rivals, palette)] if rivals else []
    pictures = []
    for title, panel in _panels(rivals).items():
        points = _points(panel, _size, lambda row: row.speedup)
        x = Axis.log(SIZE, (point.x for point in points), binary=True)
        chart = Chart(title, x, _speedup_axis(panel), palette)
        chart.limit([(x.low, 1), (x.high, 1)], "baseline")
        for entry in panel:
            chart.join([Point(_size(entry.row), end, entry.backend) for end in _ends(entry.row)])
        chart.scatter(points)
        pictures.append(chart.picture())
    return pictures


def accuracy_against_speed(entries: list[NamedResult], palette: Palette) -> list[Picture]:
    def error(row: Result) -> float:
        return math.hypot(row.relative_error or 0, row.quantization_error or 0)

    dtypes = grouped((e for e in entries if e.row.tflops and error(e.row)), lambda e: e.row.dtype)
    points = [
        replace(point, marker=marker)
        for marker, own in enumerate(dtypes.values())
        for point in _points(own, lambda row: row.tflops, error)
    ]
    if not points:
        return []
    x = Axis.linear("TFLOP/s", (point.x for point in points))
    y = Axis.log("relative error", (p.y * margin for p in points for margin in (0.5, 2)))
    chart = Chart("Lower and further right is better", x, y, palette)
    chart.scatter(points)
    return [replace(chart.picture(), markers=svg.marker_legend(dtypes))]


def clock_and_power(entries: list[NamedResult], palette: Palette) -> list[Picture]:
    """Each device's cases are laid end to end, since a reading's time counts from its case."""
    read = [entry for entry in entries if entry.row.telemetry]
    devices = grouped(read, lambda entry: unit(entry.row))
    readings = []
    for marker, own in enumerate(devices.values()):
        start_s = 0.0
        for case in grouped(own, lambda entry: entry.case).values():
            for entry in case:
                readings += [(start_s + r.at_s, marker, entry, r) for r in entry.row.telemetry]
            start_s += max(each.at_s for entry in case for each in entry.row.telemetry)
    readings = readings[:: math.ceil(len(readings) / READINGS) or 1]
    pictures = []
    for title, name, field in ("Clock", "MHz", "clock_mhz"), ("Power", "W", "power_w"):
        points = [
            Point(
                at_s, value, e.backend, f"{e.title}: {value:.0f} {name} {' '.join(r.throttle)}", n
            )
            for at_s, n, e, r in readings
            if (value := getattr(r, field)) > 0
        ]
        if points:
            x = Axis.linear("seconds of timing, cases end to end", (point.x for point in points))
            chart = Chart(title, x, Axis.linear(name, (point.y for point in points)), palette)
            chart.scatter(points)
            markers = svg.marker_legend(devices if len(devices) > 1 else [])
            pictures.append(replace(chart.picture(), markers=markers))
    return pictures


def efficiency(entries: list[NamedResult]) -> list[tuple[str, str, float]]:
    """TFLOP per joule as case, backend and value. Many cases are summed up by their median."""
    rated = [entry for entry in entries if entry.row.tflop_per_joule]
    few = len(rated) <= LISTED_SPEEDUPS
    groups = grouped(
        rated, lambda e: (e.case or shape(e.row) if few else f"{_panel(e)} (median)", e.backend)
    )
    return [
        (case, backend, median(entry.row.tflop_per_joule or 0 for entry in same))
        for (case, backend), same in groups.items()
    ]


def _listed_speedups(rivals: list[NamedResult], palette: Palette) -> Picture:
    width, pitch, right = 1080, 21, 940
    left = min(440, 24 + 6.4 * max(len(entry.title) for entry in rivals))
    bottom = pitch * len(rivals) + 12
    axis = _speedup_axis(rivals)
    parts = axis.below(left, right, 0, bottom)
    even = axis.place(1, left, right)
    parts.append(svg.line([(even, 0), (even, bottom)], 'class="limit"'))
    for index, entry in enumerate(rivals):
        y, colour = pitch * index + 14, palette[entry.backend]
        name = entry.title if len(entry.title) <= 64 else f"{entry.title[:63]}…"
        ends = [(axis.place(end, left, right), y) for end in _ends(entry.row)]
        parts += [
            svg.text(left - 12, y + 4, name, "end", 'class="axis"'),
            svg.line(ends, f'class="interval" stroke="{colour}"'),
            svg.dot(axis.place(entry.row.speedup or 1, left, right), y, 4, colour, entry.title),
            svg.text(right + 12, y + 4, wording.speedup(entry.row), "start"),
        ]
    title = f"Over {wording.some([entry.row.baseline or 'the baseline' for entry in rivals])}"
    return Picture(title, svg.frame(width, bottom + 44, title, parts), wide=True)


def _ends(row: Result) -> list[float]:
    interval = row.speedup_low, row.speedup_high
    return [end if end and 0 < end < math.inf else row.speedup or 1 for end in interval]


def _speedup_axis(rivals: list[NamedResult]) -> Axis:
    ends = (end for entry in rivals for end in (*_ends(entry.row), entry.row.speedup or 1))
    return Axis.log("speed-up", (0.95, 1.05, *ends))


def _size(row: Result) -> float:
    return math.cbrt(row.m * row.n * row.k * row.batch)


def _panel(entry: NamedResult) -> str:
    conditions = (entry.facets.get(key) for key in ("timing", "device"))
    return " · ".join(filter(None, (entry.row.dtype, *conditions)))


def _panels(entries: list[NamedResult]) -> dict[str, list[NamedResult]]:
    return grouped((entry for entry in entries if entry.row.tflops), _panel)


def _points(
    entries: list[NamedResult],
    x: Callable[[Result], float | None],
    y: Callable[[Result], float | None],
) -> list[Point]:
    placed = ((entry, x(entry.row), y(entry.row)) for entry in entries)
    return [
        Point(across, up, e.backend, f"{e.title}: {wording.figure(e.row.tflops)} TFLOP/s")
        for e, across, up in placed
        if across and up and math.isfinite(across * up)
    ]
