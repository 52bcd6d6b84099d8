"""More launches for a pool of threads that stalled, of which those that ran unhindered are kept.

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
from pipeline.engine.timing.turns import MOST_CPU_LAUNCHES
from pipeline.engine.timing.waiting import CpuTurn, is_unhindered, pool_size

STALLED_SHARE = 0.3  # of the turns, beyond which the others are not trusted either
BUDGET_S_A_TURN = 0.05
FEWEST_BATCHES = 3  # that the budget must cover


def retake(contender: Contender, turns: list[CpuTurn], run: Callable[[Batch], object]) -> None:
    """Fills in the record's `unhindered` and their paces. `run` launches and checks a batch."""
    record = contender.record
    if record.samples_waited.count(None) <= STALLED_SHARE * len(turns):
        return
    usual_us, budget_s = median(record.samples_us), BUDGET_S_A_TURN * len(turns)
    affordable = int(1e6 * budget_s / FEWEST_BATCHES / usual_us)
    launches = min(contender.loaded.buffers.slots, MOST_CPU_LAUNCHES, affordable)
    ends_at = time.monotonic() + (budget_s if launches > 1 else 0)
    while contender.is_running and len(record.unhindered) < len(turns):
        if time.monotonic() >= ends_at:
            break
        meters = tuple(CpuMeter() for _ in range(launches))
        waited_s = waited_for_cores_s()
        run(Batch(launches, launch_meters=meters))
        waited_us = 1e6 * (waited_for_cores_s() - waited_s)
        if times_us := unhindered_times_us(meters, waited_us, pool_size(turns)):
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
