"""Whether a kernel has lost speed for good in the course of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

STRETCH = 3  # samples, so that no lucky one sets the standard
END_SHARE = 1 / 6
HOST_DECAY = 1.6  # a host's speed moves by less with its clock and its neighbours
SUSTAINED_GPU_DECAY = 1.25  # its warm-up counts, in which a GPU falls to its power cap


@dataclass(frozen=True)
class Slowing:
    best_us: float  # a launch's time in the best stretch before the end
    end_us: float
    end_samples: int

    @property
    def factor(self) -> float:
        return self.end_us / self.best_us

    def __str__(self) -> str:
        times = f"from {self.best_us:.4g} to {self.end_us:.4g} µs a launch"
        return f"it slowed {self.factor:.3g}×, {times}"


def slowing(times_us: Sequence[float]) -> Slowing | None:
    """None if there are too few. The end is its faster quarter, since a passing dip is no decay."""
    count = max(2, round(END_SHARE * len(times_us)))
    before, end = times_us[:-count], sorted(times_us[-count:])
    if len(before) < 2:
        return None
    starts = range(max(1, len(before) - STRETCH + 1))
    best_us = min(median(before[start : start + STRETCH]) for start in starts)
    return Slowing(best_us, end[count // 4], count)


def sustained_remarks(times_us: Sequence[float], waited_s_per_s: float | None) -> list[str]:
    """From its turns, those of the warm-up first. Only a CPU's threads wait for cores."""
    found = slowing(times_us)
    limit = SUSTAINED_GPU_DECAY if waited_s_per_s is None else HOST_DECAY
    if not (found and found.factor > limit * (1 + (waited_s_per_s or 0))):
        return []
    return [f"Under sustained load {found}, so no one time describes it. Try soak= on it."]
