"""Charts as inline SVG. A plotting library would add seconds to every run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from html import escape
from itertools import cycle

from pipeline.reporting import wording

PALETTE = (
    *("#2563c9", "#e07b00", "#1b9268", "#b8408f", "#7356c8", "#0e93ad", "#8a6a2f", "#c83c3c"),
    *("#7a9a01", "#44546a", "#e58fb1", "#83b4ea", "#d4af00", "#6fc7a5"),
)
# A dot, and then polygons by their corners and how far they are turned.
MARKERS = (None, (3, 0), (4, 0.5), (3, 0.5), (4, 0), (3, 0.25), (3, 0.75), (5, 0))
WIDTH, HEIGHT = 520, 310
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 16, 12, HEIGHT - 44


@dataclass(frozen=True)
class Picture:
    """The page shows `svg` as it is, so all text in it must have gone through `text` or `tip`."""

    title: str
    svg: str
    legend: dict[str, str] = field(default_factory=dict)  # colours by name
    wide: bool = False
    markers: dict[str, str] = field(default_factory=dict)  # a small picture of each, by name


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    series: str
    tip: str = ""
    marker: int = 0


def colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(PALETTE)))


def frame(width: float, height: float, title: str, parts: Iterable[str]) -> str:
    label = escape(wording.one_line(title))
    opening = f'<svg viewBox="0 0 {width:.0f} {height:.0f}" role="img" aria-label="{label}">'
    return f"{opening}{''.join(parts)}</svg>"


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    content = escape(wording.one_line(words))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{content}</text>'


def tip(words: str) -> str:
    return f"<title>{escape(wording.one_line(words))}</title>" if words else ""


def line(points: Iterable[tuple[float, float]], style: str) -> str:
    return f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}" {style}/>'


def dot(x: float, y: float, radius: float, colour: str, words: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{colour}">{tip(words)}</circle>'


def marker(kind: int, x: float, y: float, radius: float, colour: str, words: str = "") -> str:
    if not (outline := MARKERS[kind % len(MARKERS)]):
        return dot(x, y, radius, colour, words)
    corners, turn = outline
    angles = (math.tau * (corner + turn) / corners for corner in range(corners))
    reach = radius * (1 + 1.2 / corners)
    points = " ".join(
        f"{x + reach * math.sin(a):.1f},{y - reach * math.cos(a):.1f}" for a in angles
    )
    return f'<polygon points="{points}" fill="{colour}">{tip(words)}</polygon>'


def marker_legend(names: Iterable[str]) -> dict[str, str]:
    """Colours are the backends', so shapes tell anything else apart."""
    return {
        name: frame(13, 13, name, [marker(kind, 6.5, 6.5, 4, "#44546a")])
        for kind, name in enumerate(list(names)[: len(MARKERS) * 4])
    }


def box(x: float, y: float, width: float, height: float, colour: str, words: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}"'
    return f'<rect {place} fill="{colour}">{tip(words)}</rect>'


def _tick_label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e7 else f"{value:.4g}".replace("e-0", "e-")


def _round_steps(low: float, high: float) -> list[float]:
    """About five evenly spaced round numbers that span the range."""
    span = high - low
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * each for each in (1, 2, 2.5, 5, 10) if span / (power * each) <= 6)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: list[float]
    scale: Callable[[float], float] = float
    label: Callable[[float], str] = _tick_label

    @classmethod
    def linear(cls, title: str, values: Iterable[float]) -> "Axis":
        """From zero, so that lengths can be compared."""
        ticks = _round_steps(0, max(values, default=0) or 1)
        return cls(title, 0, ticks[-1], ticks)

    @classmethod
    def log(cls, title: str, values: Iterable[float], binary: bool = False) -> "Axis":
        found = list(values)
        margin = max((max(found) / min(found)) ** 0.06, 1.05 if len(set(found)) > 1 else 2)
        low, high = min(found) / margin, max(found) * margin
        base = 2 if binary else 10
        powers = range(math.floor(math.log(low, base)), math.ceil(math.log(high, base)) + 1)
        steps = [(1,), (1, 1.5)] if binary else [(1,), (1, 2, 5), (1, 1.5, 2, 3, 4, 5, 6, 8)]
        for within in steps:
            candidates = (step * float(base) ** power for power in powers for step in within)
            if len(ticks := [tick for tick in candidates if low <= tick <= high]) >= 4:
                break
        else:
            ticks = [tick for tick in _round_steps(low, high) if low <= tick <= high]
        return cls(title, low, high, ticks[:: math.ceil(len(ticks) / 8) or 1], math.log)

    def place(self, value: float, start: float, end: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return start + (end - start) * (self.scale(value) - low) / (high - low)

    def below(self, left: float, right: float, top: float, bottom: float) -> list[str]:
        """This axis under a plot, with its grid lines."""
        parts = [text((left + right) / 2, bottom + 36, self.title, more='class="axis"')]
        for tick in self.ticks:
            x = self.place(tick, left, right)
            parts.append(line([(x, top), (x, bottom)], 'class="grid"'))
            parts.append(text(x, bottom + 16, self.label(tick)))
        return parts


class Chart:
    """Points and lines over two axes."""

    def __init__(self, title: str, x: Axis, y: Axis, palette: dict[str, str]) -> None:
        self.title, self.x, self.y, self.palette = title, x, y, palette
        self.legend: dict[str, str] = {}
        turned = f'class="axis" transform="rotate(-90 12 {(TOP + BOTTOM) / 2})"'
        self.parts = x.below(LEFT, RIGHT, TOP, BOTTOM)
        self.parts.append(text(12, (TOP + BOTTOM) / 2, y.title, more=turned))
        for tick in y.ticks:
            level = y.place(tick, BOTTOM, TOP)
            self.parts.append(line([(LEFT, level), (RIGHT, level)], 'class="grid"'))
            self.parts.append(text(LEFT - 6, level + 4, _tick_label(tick), "end"))
        self.parts.append(line([(LEFT, TOP), (LEFT, BOTTOM), (RIGHT, BOTTOM)], 'class="edge"'))

    def at(self, x: float, y: float) -> tuple[float, float]:
        return self.x.place(x, LEFT, RIGHT), self.y.place(y, BOTTOM, TOP)

    def limit(self, points: list[tuple[float, float]], words: str) -> None:
        placed = [self.at(*point) for point in points]
        self.parts.append(line(placed, 'class="limit"'))
        self.parts.append(text(placed[-1][0] - 2, placed[-1][1] - 5, words, "end"))

    def mark(self, x: float, words: str) -> None:
        across = self.x.place(x, LEFT, RIGHT)
        upright = line([(across, TOP), (across, BOTTOM)], 'class="limit"')
        self.parts.append(f"<g>{tip(words)}{upright}</g>")

    def join(self, points: list[Point]) -> None:
        style = f'class="series" stroke="{self.palette[points[0].series]}"'
        self.parts.append(line((self.at(point.x, point.y) for point in points), style))

    def scatter(self, points: list[Point]) -> None:
        radius = 4 if len(points) <= 100 else 2.2
        for point in points:
            colour = self.legend[point.series] = self.palette[point.series]
            place = self.at(point.x, point.y)
            self.parts.append(marker(point.marker, *place, radius, colour, point.tip))

    def picture(self) -> Picture:
        return Picture(self.title, frame(WIDTH, HEIGHT, self.title, self.parts), self.legend)
