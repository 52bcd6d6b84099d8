"""How much of each sample on a CPU was spent waiting for a core."""

from dataclasses import dataclass
from statistics import fmean, median_low

NEGLIGIBLE = 0.05  # of a sample
ALL_RUNNING = 0.9  # of its threads' wall time


@dataclass(frozen=True)
class CpuTurn:
    """Times are shares of the turn's timed launches' wall time."""

    cpu: float  # of all threads, so it may exceed 1
    waited: float  # by all threads, anywhere in the turn: no less than the launches waited
    threads: int  # that worked
    runnable: int  # just after it, which includes those that never got a core
    pace_us: float


def joined(turns: list[CpuTurn]) -> CpuTurn:
    """Several turns that make one sample."""
    return CpuTurn(
        cpu=fmean(turn.cpu for turn in turns),
        waited=fmean(turn.waited for turn in turns),
        threads=max(turn.threads for turn in turns),
        runnable=max(turn.runnable for turn in turns),
        pace_us=fmean(turn.pace_us for turn in turns),
    )


def waited_shares(turns: list[CpuTurn]) -> list[float | None]:
    """None where it cannot be told: threads that spin for a waiting one use CPU time too."""
    threads = pool_size(turns)
    return [_waited_share(turn, threads) for turn in turns]


def pool_size(turns: list[CpuTurn]) -> int:
    """Not the highest count, which a stray thread of the interpreter's may have raised."""
    if not turns:
        return 1
    worked = min(sorted(turn.threads for turn in turns)[-2:])
    return max(worked, median_low(turn.runnable for turn in turns))


def is_unhindered(cpu: float, waited: float, threads: int) -> bool:
    return waited < NEGLIGIBLE or cpu >= ALL_RUNNING * threads


def _waited_share(turn: CpuTurn, threads: int) -> float | None:
    if threads <= 1:
        # Time off the core that was no wait, such as a sleep, is the kernel's own.
        return round(max(0, min(1 - turn.cpu, turn.waited)), 4)
    return 0 if is_unhindered(turn.cpu, turn.waited, threads) else None
