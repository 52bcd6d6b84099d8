"""Sizes as users write them: 256x512x128, with any size a range."""

import itertools
import math
import re

from pipeline.errors import UsageError

MOST_CASES = 100_000
_RANGE = re.compile(r"(\d{1,15})(?::(\d{1,15})(?::([+*]?)(\d{1,15}))?)?", re.ASCII)


def sizes(text: str, option: str) -> range | list[int]:
    """`first:last` doubles, `first:last:*4` (or `:4`) multiplies and `first:last:+128` adds."""
    found = _RANGE.fullmatch(text.strip())
    if not found or int(found[1]) < 1:
        raise UsageError(
            f"{option}: {text!r} is not a size. Give a whole number of 1 or more, or a range such "
            "as 256:8192 (doubling) or 4096:5120:+128."
        )
    first, last = int(found[1]), int(found[2] or found[1])
    adds, step = found[3] == "+", int(found[4] or 2)
    if last < first or step < (1 if adds else 2):
        raise UsageError(
            f"{option}: the range {text} does not rise from its first size to its last."
        )
    if adds:
        return range(first, last + 1, step)
    powers = (first * step**power for power in itertools.count())
    return list(itertools.takewhile(lambda size: size <= last, powers))


def shapes(text: str, suites: list[str]) -> list[tuple[int, int, int]]:
    """Three ranges give every combination, and one alone gives cubes."""
    parts = re.split("[x×]", text.lower())
    if len(parts) == 1 and ":" in text:
        require_few(len(cubes := sizes(text, f"shape={text}")))
        return [(size, size, size) for size in cubes]
    if len(parts) != 3:
        raise UsageError(
            f"shape={text} is neither MxNxK, such as 256x512x128, nor a suite: {', '.join(suites)}."
        )
    m, n, k = (sizes(part, f"shape={text}") for part in parts)
    require_few(math.prod(map(len, (m, n, k))))
    return list(itertools.product(m, n, k))


def require_few(count: int) -> None:
    if count > MOST_CASES:
        raise UsageError(
            f"That makes {count:,} cases, and the limit is {MOST_CASES:,}. Ask for fewer."
        )
