"""The one timed region: some launches between two readings of a clock.

Tuning, screening and all three timing modes go through it, so a kernel cannot tell a checked
launch from a timed one. In stream order: poison the outputs, launch, and hash every output and
input at once. Work that started early or is not finished by then leaves the wrong hash.
"""

import random
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter_ns

from pipeline.devices.base import GateBypassed, Launching, Step
from pipeline.engine.execution.buffers import Buffers
from pipeline.engine.execution.contender import Contender
from pipeline.numerics.exact_sets import TWIN_SETS
from pipeline.problem import Role

_MASKS = random.Random(0)


@dataclass(frozen=True)
class Batch:
    timed: int = 1
    lead: int = 0  # untimed launches first, which bring a rested device up to speed
    first_slot: int = 0
    flush: bool = False
    replays: int = 0  # if any: a graph of `timed` launches runs so often untimed, then timed
    host_clock: bool = False

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.lead + self.timed)


@dataclass(frozen=True)
class Observation:
    time_us: float  # of one launch
    checksums: dict[int, int]  # of the outputs, by slot
    inputs_changed: bool


def run_batch(contender: Contender, batch: Batch) -> Observation:
    """Raises Unsupported if the kernel declines only when called."""
    buffers, device = contender.loaded.buffers, contender.loaded.buffers.device
    if not contender.has_launched:
        # Loading code and compiling wait for the device, which a graph or the gate forbids.
        with contender.attempt("launching for the first time"):
            contender.launch(0)()
            device.synchronize()
    launches = len(batch.slots) * max(1, 2 * batch.replays)
    with contender.attempt("launching", launches), device.range(contender.record.key):
        try:
            elapsed_us, sums = _run(contender, batch)
        except GateBypassed:
            contender.launching = "direct"  # it waits for the GPU, and is timed with that wait
            device.synchronize()
            elapsed_us, sums = _run(contender, batch)
    count = len(batch.slots)
    changed = any(each != buffers.pristine for each in sums[count:])
    if changed:
        buffers.loaded = None
    time_us = elapsed_us / (batch.timed * max(1, batch.replays))
    contender.estimate_us = time_us if batch.timed > 1 else min(contender.estimate_us, time_us)
    return Observation(time_us, dict(zip(batch.slots, sums, strict=False)), changed)


def _run(contender: Contender, batch: Batch) -> tuple[float, list[int]]:
    buffers, device, slots = contender.loaded.buffers, contender.loaded.buffers.device, batch.slots
    launches = [contender.launch(slot) for slot in slots]
    lead, timed = launches[: batch.lead], launches[batch.lead :]
    launching: Launching = contender.launching
    if batch.replays:
        lead = timed = [_recorded(contender, batch.timed, launches)] * batch.replays
    if batch.replays or batch.host_clock:
        launching = "direct"

    host_ns: list[int] = []

    def read_host_clock() -> None:
        device.synchronize()
        host_ns.append(perf_counter_ns())

    start, stop = (read_host_clock if batch.host_clock else partial(device.mark, i) for i in (0, 1))
    negate_a, negate_b = _disguise(buffers, slots) if contender.is_users else ([], [])
    steps: list[Step] = [
        *negate_b,
        partial(buffers.poison, slots),
        *[device.flush_cache] * batch.flush,
    ]
    steps += [*lead, start, *timed, stop, partial(buffers.checksum_outputs, slots)]
    steps += [*negate_a, *negate_b, partial(buffers.checksum_inputs, slots)]

    if launching == "graph" and not negate_a:
        enqueue = _recorded(contender, batch, steps)
    else:
        enqueue = device.sequence(steps, launching)
    for step in negate_a:
        step()
    try:
        enqueue()
    except GateBypassed:
        raise
    except BaseException:
        buffers.loaded = None  # the disguise may still be on
        raise
    sums = device.checksums(len(slots) + len(buffers.used_inputs(slots)))
    return (host_ns[1] - host_ns[0]) / 1000 if batch.host_clock else device.elapsed_us(), sums


def _recorded(contender: Contender, key: object, steps: list[Step]) -> Step:
    if key not in contender.sequences:
        contender.sequences[key] = contender.loaded.buffers.device.sequence(steps, "graph")
    return contender.sequences[key]


def _disguise(buffers: Buffers, slots: range) -> tuple[list[Step], list[Step]]:
    """Steps that negate some columns of A, and steps that negate the same rows of B.

    Together they change no product, yet every launch meets inputs that it has never seen, so a
    stored result is of no use. B's half runs on our stream just before the launches: a kernel
    that reads its inputs earlier, from another stream, reads a wrong pair.
    """
    # The twins must differ from `signs` in one element and no more.
    if not (buffers.loaded and buffers.loaded.can_negate) or buffers.loaded.name in (
        "signs",
        *TWIN_SETS,
    ):
        return [], []
    a, b = buffers.problem.tensors[Role.A], buffers.problem.tensors[Role.B]
    b_transposed = replace(b, rows=b.cols, cols=b.rows, column_major=not b.column_major)
    width = min(a.cols, 32)
    masks = {slot: _MASKS.randrange(1, 1 << width) for slot in buffers.used_inputs(slots)}
    negate_a, negate_b = (
        [
            partial(buffers.device.negate_columns, buffers.address(role, slot), tensor, mask)
            for slot, mask in masks.items()
        ]
        for role, tensor in ((Role.A, a), (Role.B, b_transposed))
    )
    return [*negate_a], [*negate_b]
