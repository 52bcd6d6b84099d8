"""On a CPU: how a kernel's own time moved, without its waits for a core and at a like pace.

Levels and shifts are logarithms. docs/reference/compare.md explains the method.
"""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from pipeline.records.results import Result

FEWEST_SAMPLES = 3
MOST_SAMPLES = 200  # every two are compared
TRUSTED_SHARE = 0.7  # of its samples; a pool that is mostly stalled is slow in the others too
USUAL_RESPONSE = 0.9  # a kernel's time follows the pace to this power; 0.2 to 1.3 occur
CLOSEST_PACES = 0.25
SIGMAS_PER_QUARTILES = 1 / 1.349
ERROR_OF_MEDIAN = 1.25  # against that of a mean


@dataclass(frozen=True)
class OwnShift:
    size: float
    error: float  # its standard error, from the samples
    unmatched_pace: float  # how far apart the closest paces that the two runs met still are


def own_level(row: Result) -> float | None:
    """Its time, less waits, over the pace. It compares only with levels of the same `pace_kind`."""
    if not waits_are_known(row):
        return None
    level = median(
        each - USUAL_RESPONSE * pace for each, pace in zip(*own_samples(row), strict=True)
    )
    return level + math.log((row.time_us or math.nan) / median(row.samples_us))


def pace_kind(row: Result) -> tuple[str, str | None]:
    """The pace is numpy's, so another release or processor gives another scale."""
    return row.device, row.environment.get("numpy")


def own_shift(base: Result, new: Result, heed_pace: bool) -> OwnShift | None:
    """None where the run that seems slower may only have waited."""
    if not (_is_metered(base) and _is_metered(new)):
        return None
    if heed_pace and pace_kind(base) != pace_kind(new):
        return None
    (before, paces_before), (after, paces_after) = own_samples(base), own_samples(new)
    paces = heed_pace * np.subtract.outer(paces_after, paces_before).ravel()
    shifts = np.subtract.outer(after, before).ravel() - USUAL_RESPONSE * paces
    closest = np.abs(paces) <= np.quantile(np.abs(paces), CLOSEST_PACES)
    # Like paces need no model of the kernel, and all the samples together are steadier.
    size = float(np.median(shifts[closest]) + np.median(shifts)) / 2
    low, high = np.quantile(shifts, [0.25, 0.75])
    error = SIGMAS_PER_QUARTILES * (high - low) * math.sqrt((1 / len(before) + 1 / len(after)) / 2)
    unmatched = abs(float(np.median(paces[closest])))
    shift = OwnShift(size, ERROR_OF_MEDIAN * error, unmatched)
    return shift if waits_are_known(new if shift.size > 0 else base) else None


def _is_metered(row: Result) -> bool:
    count = len(row.samples_us)
    return FEWEST_SAMPLES <= count == len(row.samples_waited) == len(row.samples_pace_us)


def waits_are_known(row: Result) -> bool:
    known = len(row.samples_waited) - row.samples_waited.count(None)
    return _is_metered(row) and (known >= TRUSTED_SHARE * len(row.samples_us) or _is_retaken(row))


def least_own_us(row: Result) -> float:
    """Its quickest time without waits, where those are known."""
    return min(math.exp(min(own_samples(row)[0])), *row.samples_us)


def _is_retaken(row: Result) -> bool:
    return FEWEST_SAMPLES <= len(row.unhindered) == len(row.unhindered_pace_us)


def own_samples(row: Result) -> tuple[list[float], list[float]]:
    """The levels and paces of the samples whose waits are known; failing that, upper bounds."""
    if _is_retaken(row):
        levels = [math.log(share * median(row.samples_us)) for share in row.unhindered]
        return levels, [math.log(pace_us) for pace_us in row.unhindered_pace_us]
    samples = list(zip(row.samples_us, row.samples_waited, row.samples_pace_us, strict=True))
    known = [sample for sample in samples if sample[1] is not None]
    kept = known if len(known) >= FEWEST_SAMPLES else samples
    kept = kept[:: math.ceil(len(kept) / MOST_SAMPLES)]
    levels = [math.log(time_us * max(1 - (waited or 0), 1e-4)) for time_us, waited, _ in kept]
    return levels, [math.log(pace_us) for _, _, pace_us in kept]
