"""On a shared CPU: how a pool of threads moved, beyond the other pools of the same turns.

The pace is one core's, and misses how far apart a virtual machine's cores lie. Rival pools feel
both. Levels and shifts are logarithms.
"""

import math

import numpy as np

from pipeline.records.results import Result
from pipeline.reporting.compare.own_time import USUAL_RESPONSE, own_samples, waits_are_known

QUANTILES = (0, 0.25, 0.5)  # others' work spoils the slower samples first
RESPONSE_TO_BETTER_PACE = 0.5  # the other cores need not share it
MOST_BEYOND_STEADIEST = 0.25  # or kernels that one change slowed would excuse each other
MOST_OF_MACHINE = math.log(2)


def is_pool(row: Result) -> bool:
    return (row.cpu_threads or 1) > 1


def witnesses_among(rivals: list[tuple[Result, Result]]) -> list[tuple[Result, Result]]:
    return [pair for pair in rivals if all(is_pool(row) and waits_are_known(row) for row in pair)]


def pool_shift(base: Result, new: Result, witnesses: list[tuple[Result, Result]]) -> float:
    """0 where the machine could explain it all."""
    (own, pace), of_rivals = _shifts(base, new), [_shifts(*pair)[0] for pair in witnesses]
    for sign in (1, -1):
        machine = _of_machine(sign * pace, [sign * each for each in of_rivals])
        if (beyond := float(np.mean(sign * own - machine))) > 0:
            return sign * beyond
    return 0


def _of_machine(pace: np.ndarray, of_rivals: list[np.ndarray]) -> np.ndarray:
    paced = np.maximum(USUAL_RESPONSE * pace, RESPONSE_TO_BETTER_PACE * pace)
    if not of_rivals:
        return np.maximum(0, paced)
    steadiest = np.maximum(0, np.min(of_rivals, axis=0))
    felt = np.minimum(np.max(of_rivals, axis=0), steadiest + MOST_BEYOND_STEADIEST)
    return np.minimum(np.maximum(felt, paced), MOST_OF_MACHINE)


def _shifts(base: Result, new: Result) -> np.ndarray:
    """Of the time and of the pace, at each quantile."""
    before, after = (np.quantile(own_samples(row), QUANTILES, axis=1).T for row in (base, new))
    return after - before
