"""How many slots a case gets, and how many launches make up a turn."""

import math
import time
from dataclasses import replace

from pipeline.devices.base import Device
from pipeline.engine.execution.batch import Batch, Observation, run_batch
from pipeline.engine.execution.buffers import slot_bytes
from pipeline.engine.execution.contender import Contender
from pipeline.problem import Problem
from pipeline.settings import Timing

MOST_SLOTS = {"cpu": 64, "gpu": 160}
UNTIMED_SLOTS = 4  # a kernel that takes its tensors for wider types then stays in our memory
MOST_QUEUED_LAUNCHES = 32  # the gate holds them all, and a stream's queue is not endless
MOST_CPU_LAUNCHES = 10  # its clock needs no more, and each has an output to check
CACHES_ROTATED = {"cpu": 2, "gpu": 3}
LARGEST_CPU_ROTATION_BYTES = 512 << 20
USUAL_TURN_US = 2000
LEAD_SHARE = 0.25
LONGEST_LEAD_US = 5000
LONGEST_REST_S = 0.1

# Faster than any GPU, so that the slots that a turn needs are never underestimated.
CEILING_FLOPS_PER_US, CEILING_BYTES_PER_US = 2.5e9, 5e6


def count_slots(
    device: Device, problem: Problem, timing: Timing | None, has_users_kernel: bool
) -> tuple[int, int]:
    """For the outputs, and for the inputs. `timing` is None where nothing is timed."""
    on_cpu = device.info.kind == "cpu"
    kind = "cpu" if on_cpu else "gpu"
    input_bytes, output_bytes = slot_bytes(problem)
    rotation_bytes = CACHES_ROTATED[kind] * device.info.cache_bytes
    if on_cpu:
        rotation_bytes = min(rotation_bytes, LARGEST_CPU_ROTATION_BYTES)
    inputs = slots = max(2, math.ceil(rotation_bytes / input_bytes))
    if timing is None:
        slots = UNTIMED_SLOTS
    starts_afresh = not on_cpu and timing is not None and timing.mode != "single"
    if starts_afresh:
        least_us = max(problem.flops / CEILING_FLOPS_PER_US, input_bytes / CEILING_BYTES_PER_US)
        slots = max(slots, math.ceil((1 + LEAD_SHARE) * USUAL_TURN_US / least_us))
    slots = min(slots, MOST_SLOTS[kind])
    if has_users_kernel or not starts_afresh:
        inputs = slots
    room_bytes = device.free_bytes() // 5
    while slots > 1 and min(inputs, slots) * input_bytes + slots * output_bytes > room_bytes:
        slots -= 1
    return slots, min(inputs, slots)


def short_turn(contender: Contender, turn_us: float) -> Batch:
    """About `turn_us` of launches on cold buffers."""
    buffers, estimate_us = contender.loaded.buffers, contender.planned.estimate_us
    on_cpu = buffers.device.info.kind == "cpu"
    slots = buffers.slots
    if contender.launching != "graph":
        slots = min(slots, MOST_CPU_LAUNCHES if on_cpu else MOST_QUEUED_LAUNCHES)
    timed = max(1, min(round(turn_us / estimate_us), int(slots / (1 + LEAD_SHARE))))
    leads = estimate_us < (turn_us if on_cpu else LONGEST_LEAD_US)
    lead = min(math.ceil(LEAD_SHARE * timed), slots - timed) if leads else 0
    # A GPU starts from the first slot, as a graph must, and so its cache is flushed first.
    return Batch(timed, lead, flush=not on_cpu)


def take_turn(contender: Contender, batch: Batch, rotate: bool) -> Observation:
    """A batch on the timed inputs; with `rotate`, in the slots that were used longest ago."""
    buffers = contender.loaded.buffers
    buffers.load(contender.loaded.timed, everywhere=True)
    if rotate:
        batch = replace(batch, first_slot=buffers.advance(len(batch.slots)))
    return run_batch(contender, batch)


def settle(contender: Contender) -> None:
    """Wait until whoever ran last, the check included, has stopped using the device."""
    contender.device.synchronize()


def rest_after(contender: Contender, batch: Batch, seen: Observation, factor: float) -> None:
    if contender.device.info.kind != "cpu":
        time.sleep(min(LONGEST_REST_S, factor * len(batch.slots) * seen.time_us / 1e6))
