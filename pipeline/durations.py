"""Lengths of time as users write them: 90s, 10m, 1h30m."""

import math
import re
from datetime import timedelta

UNITS_S = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1, "ms": 0.001}
LONGEST_S = 30 * UNITS_S["d"]
_PART = r"(\d+\.?\d*|\.\d+) *(min|ms|[dhms]) *"


def seconds(value: object) -> float:
    """A bare number counts seconds. Raises ValueError."""
    text, length_s = str(value).strip().lower(), math.nan
    if isinstance(value, timedelta):
        length_s = value.total_seconds()
    elif re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        length_s = float(text)
    elif re.fullmatch(f"({_PART})+", text):
        length_s = sum(float(count) * UNITS_S[unit] for count, unit in re.findall(_PART, text))
    if not 0 < length_s <= LONGEST_S:
        raise ValueError("it takes a length of time up to 30d, such as 90s, 10m or 1h30m")
    return length_s


def duration_text(length_s: float) -> str:
    minutes, rest_s = divmod(length_s, 60)
    parts = zip((*divmod(minutes, 60), rest_s), "hms", strict=True)
    return "".join(f"{count:.4g}{unit}" for count, unit in parts if count) or "0s"
