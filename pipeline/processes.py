"""Limiting the time of other processes, and ending them."""

import subprocess
import time
from contextlib import suppress
from typing import Any

import psutil

POLL_S = 0.2
LONGEST_TICK_S = 0.5


class RunningClock:
    """Counts the time between frequent ticks. A longer gap means that the job was suspended."""

    def __init__(self) -> None:
        self.elapsed_s, self._last = 0.0, time.monotonic()

    def tick(self) -> float:
        now = time.monotonic()
        self.elapsed_s += min(now - self._last, LONGEST_TICK_S)
        self._last = now
        return self.elapsed_s


def output_within(process: "subprocess.Popen[Any]", limit_s: float) -> Any:
    """What it prints until its end. Raises TimeoutExpired, having killed it and its children."""
    clock = RunningClock()
    try:
        while clock.tick() < limit_s:
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=POLL_S)[0]
        raise subprocess.TimeoutExpired(process.args, limit_s)
    finally:
        kill_family(process)


def kill_family(process: "subprocess.Popen[Any]") -> None:
    """Its descendants too, even those that left its process group, as ninja's compilers do."""
    if process.poll() is not None:
        return
    family: set[psutil.Process] = set()
    found = set()
    with suppress(psutil.Error):
        found.add(psutil.Process(process.pid))
    while fresh := found - family:
        family |= fresh
        for member in fresh:
            with suppress(psutil.Error):
                member.suspend()  # so that it starts no child after we have looked
                found |= set(member.children())
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
