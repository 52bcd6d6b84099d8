"""A burn-in over time: speed, sensors, and when anything went wrong."""

from collections.abc import Iterator

from pipeline.records.soak import BurnIn
from pipeline.reporting import wording
from pipeline.reporting.charts import svg
from pipeline.reporting.model.labels import NamedResult, describe

SENSORS = {
    "clock_mhz": ("Clock", "MHz"),
    "power_w": ("Power", "W"),
    "temperature_c": ("Temperature", "°C"),
}
DEVICE_COLOUR, EVENT_COLOUR, HARMLESS_COLOUR = "#44546a", "#c83c3c", "#aab3c0"
HARMLESS = ("power cap", "application clocks", "corrected ECC errors")
LABELS_WIDTH, PITCH = 170, 22


def burn_in_pictures(case: list[NamedResult], palette: dict[str, str]) -> list[svg.Picture]:
    """For the backends that shared one burn-in."""
    burn_ins = {entry.backend: entry.row.soak for entry in case if entry.row.soak}
    shared, subject = next(iter(burn_ins.values())), describe(case[0].row)
    unit, unit_s = ("minutes", 60) if shared.length_s > 300 else ("seconds", 1)
    x = svg.Axis.linear(unit, [max(shared.length_s, shared.elapsed_s) / unit_s])

    def chart(title: str, unit: str, lines: dict[str, list[tuple[float, float]]]) -> svg.Picture:
        y = svg.Axis.linear(unit, (value for line in lines.values() for _, value in line))
        drawn = svg.Chart(f"{title}: {subject}", x, y, {"": DEVICE_COLOUR} | palette)
        for name, line in lines.items():
            drawn.join([svg.Point(at_s / unit_s, value, name) for at_s, value in line])
            drawn.legend |= {name: palette[name]} if name else {}
        return drawn.picture()

    speeds = {
        backend: [(each.at_s, each.tflops) for each in burn_in.speeds]
        for backend, burn_in in burn_ins.items()
        if burn_in.speeds
    }
    pictures = [chart("Speed", "TFLOP/s", speeds)] if speeds else []
    for field, names in SENSORS.items():
        line = [(h.at_s, value) for h in shared.health if (value := getattr(h, field)) is not None]
        pictures += [chart(*names, {"": line})] if line else []
    lanes: dict[str, list[tuple[float, str]]] = {}
    for lane, at_s, words in _events(burn_ins):
        lanes.setdefault(lane, []).append((at_s / unit_s, f"{words} at {at_s:.1f} s"))
    return [*pictures, _lanes_picture(f"Events: {subject}", x, lanes)] if lanes else pictures


def _events(burn_ins: dict[str, BurnIn]) -> Iterator[tuple[str, float, str]]:
    for backend, burn_in in burn_ins.items():
        for each in burn_in.speeds:
            if each.mismatches:
                yield f"{backend} wrong", each.at_s, f"{each.mismatches:,} wrong"
    for health in next(iter(burn_ins.values())).health:
        for name in [*(health.throttle or []), *(f"Xid {xid}" for xid in health.xids or [])]:
            yield name, health.at_s, name
        errors = {"corrected": health.ecc_corrected, "uncorrected": health.ecc_uncorrected}
        for kind, count in errors.items():
            if count:
                yield f"{kind} ECC errors", health.at_s, wording.counted(count, "error")


def _lanes_picture(
    title: str, x: svg.Axis, lanes: dict[str, list[tuple[float, str]]]
) -> svg.Picture:
    bottom = PITCH * len(lanes) + 8
    parts = x.below(LABELS_WIDTH, svg.RIGHT, 0, bottom)
    for index, (lane, events) in enumerate(lanes.items()):
        top, colour = PITCH * index + 6, HARMLESS_COLOUR if lane in HARMLESS else EVENT_COLOUR
        parts.append(svg.text(LABELS_WIDTH - 8, top + 12, lane, "end"))
        for at, words in events:
            left = x.place(at, LABELS_WIDTH, svg.RIGHT) - 3
            parts.append(svg.box(left, top, 3, PITCH - 6, colour, words))
    return svg.Picture(title, svg.frame(svg.WIDTH, bottom + 44, title, parts))
