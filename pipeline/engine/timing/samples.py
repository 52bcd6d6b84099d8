"""From raw samples to a time, its spread, and a speed-up with an interval."""

from collections.abc import Callable, Sequence

import numpy as np

RESAMPLES = 400
STATISTICS: dict[str, Callable[..., np.ndarray]] = {
    "median": np.median,
    "mean": np.mean,
    "best": np.min,
}


def typical_us(samples_us: Sequence[float], statistic: str) -> float:
    return float(STATISTICS[statistic](samples_us))


def spread(samples_us: Sequence[float]) -> float:
    low, middle, high = np.percentile(samples_us, [25, 50, 75])
    return float((high - low) / middle)


def speedup_interval(
    baseline_us: Sequence[float], own_us: Sequence[float], statistic: str
) -> tuple[float, float]:
    """95%, by the bootstrap. Rivals that took the same turns are resampled in pairs."""
    rng, reduce = np.random.default_rng(0), STATISTICS[statistic]
    theirs = ours = rng.integers(len(baseline_us), size=(RESAMPLES, len(baseline_us)))
    if len(own_us) != len(baseline_us):
        ours = rng.integers(len(own_us), size=(RESAMPLES, len(own_us)))
    ratios = reduce(np.take(baseline_us, theirs), axis=1) / reduce(np.take(own_us, ours), axis=1)
    low, high = np.percentile(ratios, [2.5, 97.5])
    point = typical_us(baseline_us, statistic) / typical_us(own_us, statistic)
    return min(float(low), point), max(float(high), point)
