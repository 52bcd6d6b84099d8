"""What tells a busy machine from a slow kernel: its threads' CPU time, and the core's pace."""

import os
import time
from contextlib import suppress
from time import perf_counter_ns

import numpy as np

WORKING_SHARE = 0.05  # of the CPU time, for a thread to count as one of the kernel's
PACE_SIDE = 48  # small enough for any BLAS to use one thread, and for the first cache
# A core whose wide vector units have rested runs them at half speed for the first 150 µs or so.
PACE_CALLS, PACE_READINGS = 4, 10

_OPERAND = np.ones((PACE_SIDE, PACE_SIDE), np.float32)
_PRODUCT = np.empty_like(_OPERAND)


def pace_us() -> float:
    """How long this core now takes over a fixed, small product.

    A virtual machine's neighbours slow a core by half or more, and no clock or counter shows it.
    Stored results are compared by this figure, so the work must stay as it is.
    """
    readings_ns = []
    for _ in range(PACE_READINGS):
        began = perf_counter_ns()
        for _ in range(PACE_CALLS):
            np.matmul(_OPERAND, _OPERAND, out=_PRODUCT)
        readings_ns.append(perf_counter_ns() - began)
    return min(readings_ns) / PACE_CALLS / 1000


class CpuMeter:
    """The CPU time that this process spends between `start` and `stop`."""

    def __init__(self) -> None:
        # Linux's id for the CPU clock of a thread, as pthread_getcpuclockid makes it.
        self._clocks = [~int(thread) << 3 | 6 for thread in os.listdir("/proc/self/task")]
        self._before: tuple[dict[int, int], int] = ({}, 0)
        self._after = self._before
        self._began_ns = self._ended_ns = 0

    def start(self) -> None:
        self._before = self._read()
        self._began_ns = perf_counter_ns()

    def stop(self) -> None:
        self._ended_ns = perf_counter_ns()
        self._after = self._read()

    @property
    def wall_us(self) -> float:
        return (self._ended_ns - self._began_ns) / 1000

    @property
    def cpu_us(self) -> float:
        return (self._after[1] - self._before[1]) / 1000

    @property
    def threads(self) -> int:
        """Those that began or ended meanwhile count as one."""
        before, after = self._before[0], self._after[0]
        each_us = [(after[clock] - before[clock]) / 1000 for clock in after.keys() & before.keys()]
        each_us.append(self.cpu_us - sum(each_us))
        return sum(spent_us > WORKING_SHARE * self.cpu_us for spent_us in each_us)

    def _read(self) -> tuple[dict[int, int], int]:
        """The process's clock lags by a tick for each running thread whose own was not read."""
        threads_ns = {}
        for clock in self._clocks:
            with suppress(OSError):  # the thread has ended
                threads_ns[clock] = time.clock_gettime_ns(clock)
        return threads_ns, time.process_time_ns()
