"""More launches for pools of threads that stalled, of which those that ran unhindered are kept.

A turn of several launches seldom escapes a busy machine's other work. A single launch often does.
"""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean, median

from pipeline.devices.cpu import waited_for_cores_s
from pipeline.devices.cpu_usage import CpuMeter, pace_us
from pipeline.engine.execution.batch import Batch
from pipeline.engine.execution.contender import Contender
from pipeline.engine.timing.turns import MOST_CPU_LAUNCHES, settle
from pipeline.engine.timing.waiting import is_unhindered

STALLED_SHARE = 0.3  # of the turns, beyond which the others are not trusted either
BUDGET_S_A_TURN = 0.05
ROUNDS = 12

Run = Callable[[Contender, Batch], object]  # launches and checks a batch


def retake(contenders: list[Contender], run: Run) -> None:
    """Fills in the records' `unhindered` and their paces.

    If one pool stalled, all take turns again: they compare only where they met the same machine.
    """
    pools = [each for each in contenders if (each.record.cpu_threads or 1) > 1]
    if not any(map(_has_stalled, pools)):
        return
    for round_number in range(1, ROUNDS + 1):
        for pool in pools:
            if pool.is_running:
                _take_turn(pool, round_number * len(pool.record.samples_us) // ROUNDS, run)


def _has_stalled(pool: Contender) -> bool:
    waited = pool.record.samples_waited
    return waited.count(None) > STALLED_SHARE * len(waited)


def _take_turn(pool: Contender, wanted: int, run: Run) -> None:
    record = pool.record
    usual_us, budget_s = median(record.samples_us), BUDGET_S_A_TURN * len(record.samples_us)
    affordable = int(1e6 * budget_s / ROUNDS / usual_us)
    launches = min(pool.loaded.buffers.slots, MOST_CPU_LAUNCHES, affordable)
    if launches < 2:
        return
    settle(pool)
    ends_at = time.monotonic() + budget_s / ROUNDS
    while pool.is_running and len(record.unhindered) < wanted and time.monotonic() < ends_at:
        meters = tuple(CpuMeter() for _ in range(launches))
        waited_s = waited_for_cores_s()
        run(pool, Batch(launches, launch_meters=meters))
        waited_us = 1e6 * (waited_for_cores_s() - waited_s)
        if times_us := unhindered_times_us(meters, waited_us, record.cpu_threads or 1):
            record.unhindered.append(fmean(times_us) / usual_us)
            record.unhindered_pace_us.append(round(pace_us(), 3))


def unhindered_times_us(
    meters: tuple[CpuMeter, ...], waited_us: float, threads: int
) -> list[float]:
    """Each must follow another such launch, which has woken the pool and warmed the caches."""

    def ran_freely(launch: CpuMeter) -> bool:
        cpu, waited = launch.cpu_us / launch.wall_us, waited_us / launch.wall_us
        return launch.threads >= threads and is_unhindered(cpu, waited, threads)

    return [own.wall_us for lead, own in pairwise(meters) if ran_freely(lead) and ran_freely(own)]
