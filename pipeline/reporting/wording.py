"""Figures and users' text as every report writes them."""

import math
import re

from pipeline.records.results import Result
from pipeline.settings import grid_suffix

BLANK = "-"
# What a terminal would obey, what XML forbids, and what reorders the text around it.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Spell out control characters, apart from tabs and line ends."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def figure(value: float | None) -> str:
    """At least three significant digits, and an exponent only at the extremes."""
    if value is None:
        return BLANK
    if not 1e-3 <= abs(value) < 1e9:
        return f"{value:.2g}"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:.{max(decimals, 0)}f}"


def duration(time_us: float | None) -> str:
    if time_us is None:
        return BLANK
    for unit, size_us in (("s", 1e6), ("ms", 1e3)):
        if time_us >= size_us * 0.9995:
            return f"{figure(time_us / size_us)} {unit}"
    return f"{figure(time_us)} µs"


def percent(share: float | None) -> str:
    if share is None:
        return BLANK
    return "<0.1%" if 0 < share < 0.001 else f"{share:.{1 if share < 0.0995 else 0}%}"


def factor(ratio: float, decimals: int = 2) -> str:
    if 0.1 <= ratio < 10:
        return f"{ratio:.{decimals}f}"
    return f"{ratio:#.2g}" if ratio < 1 else f"{ratio:.0f}"


def speedup(row: Result) -> str:
    """A star marks a baseline that ran another dtype."""
    if (
        row.time_us is not None
        and row.backend + grid_suffix(row.grid) == row.baseline
        and not row.baseline_dtype
    ):
        return "baseline"
    if row.speedup is None:
        return BLANK
    star = "*" if row.baseline_dtype else ""
    low, high = row.speedup_low, row.speedup_high
    if low is None or high is None:
        return f"{factor(row.speedup)}×{star}"
    decimals = 3 if high - low < 0.01 else 2
    return (
        f"{factor(row.speedup, decimals)}×{star} ({factor(low, decimals)}–{factor(high, decimals)})"
    )


def moment(date: str) -> str:
    """An ISO 8601 date, to the minute."""
    return f"{date[:16].replace('T', ' ')}{' UTC' if date.endswith(('+00:00', 'Z')) else ''}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str], limit: int = 4) -> str:
    """As in a sentence: a, b and c."""
    shown = (
        names if len(names) <= limit else [*names[: limit - 1], f"{len(names) - limit + 1} more"]
    )
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def some(names: list[str], limit: int = 3) -> str:
    """The first few distinct names, and how many are left out."""
    distinct = [name for name in dict.fromkeys(names) if name]
    rest = f"; and {len(distinct) - limit:,} more" if len(distinct) > limit else ""
    return "; ".join(distinct[:limit]) + rest
