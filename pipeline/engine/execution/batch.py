"""The one timed region: some launches between two readings of a clock.

Tuning, screening and all three timing modes go through it, so a kernel cannot tell a checked
launch from a timed one. In stream order: poison the outputs, launch, and hash every output and
input at once. Work that started early or is not finished by then leaves the wrong hash.
"""

from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns

from pipeline.backends.base import PlanAgain, ReturningLaunch
from pipeline.devices.base import GateBypassed, Launching, Step
from pipeline.devices.cpu_usage import CpuMeter
from pipeline.engine.execution.contender import Contender
from pipeline.engine.execution.disguise import Disguise, disguise_for
from pipeline.errors import Unsupported


@dataclass(frozen=True)
class Batch:
    timed: int = 1
    lead: int = 0  # untimed launches first, which bring a rested device up to speed
    first_slot: int = 0
    flush: bool = False
    replays: int = 0  # if any: a graph of `timed` launches runs so often untimed, then timed
    host_clock: bool = False
    may_change_product: bool = False  # the only way to disguise the inputs of prepared weights
    meter: CpuMeter | None = None  # read around the timed launches
    launch_meters: tuple[CpuMeter, ...] = ()  # or one around each, which slows the batch

    @property
    def slots(self) -> range:
        return range(self.first_slot, self.first_slot + self.lead + self.timed)


@dataclass(frozen=True)
class Observation:
    time_us: float  # of one launch
    checksums: dict[int, int]  # of the outputs, by slot
    inputs_changed: bool
    changed_a: dict[int, int]  # by slot, the mask of A's columns that only this launch saw negated


def warm_up(contender: Contender) -> None:
    """Loading code and compiling wait for the device, which a graph or the gate forbids.

    Raises Unsupported if the kernel declines only when called.
    """
    while not contender.planned.has_launched:
        try:
            if contender.loaded.buffers.loaded is None:
                contender.loaded.buffers.load(contender.loaded.timed, everywhere=False)
            _prepare(contender, range(1))
            with contender.attempt("launching for the first time"):
                launch = contender.planned.launch(0)
                launch()
                if isinstance(launch, ReturningLaunch):
                    launch.discard()
                _finish(contender)
        except PlanAgain:
            contender.use(str(contender.record.variant))
        else:
            contender.planned.has_launched = True
            contender.planned.unbind()  # a first launch may be wrapped in checks that take time


def run_batch(contender: Contender, batch: Batch) -> Observation:
    """Raises Unsupported if the kernel declines only when called."""
    warm_up(contender)
    _prepare(contender, batch.slots)
    buffers, device, planned = contender.loaded.buffers, contender.device, contender.planned
    disguise = disguise_for(contender, batch.slots, batch.may_change_product)
    launches = len(batch.slots) * max(1, 2 * batch.replays)
    with contender.attempt("launching", launches), device.range(contender.record.key):
        try:
            elapsed_us, sums = _run(contender, batch, disguise)
        except GateBypassed:
            contender.launching = "direct"  # it waits for the GPU, and is timed with that wait
            device.synchronize()
            elapsed_us, sums = _run(contender, batch, disguise)
    changed = any(each != buffers.pristine for each in sums[len(batch.slots) :])
    if changed:
        buffers.loaded = None
    time_us = elapsed_us / (batch.timed * max(1, batch.replays))
    planned.estimate_us = time_us if batch.timed > 1 else min(planned.estimate_us, time_us)
    checksums = dict(zip(batch.slots, sums, strict=False))
    return Observation(time_us, checksums, changed, disguise.changed_a)


def _prepare(contender: Contender, slots: range) -> None:
    for slot in contender.planned.unprepared(slots):
        with contender.attempt("preparing its weights"):
            contender.planned.prepare(slot)
            _finish(contender)


def _finish(contender: Contender) -> None:
    """A CPU's work is done when its call returns."""
    if contender.device.info.kind != "cpu":
        contender.device.synchronize()


def _run(contender: Contender, batch: Batch, disguise: Disguise) -> tuple[float, list[int]]:
    buffers, device, slots = contender.loaded.buffers, contender.device, batch.slots
    launches = [contender.planned.launch(slot) for slot in slots]
    returning = [each for each in launches if isinstance(each, ReturningLaunch)]
    lead, timed = launches[: batch.lead], launches[batch.lead :]
    launching: Launching = contender.launching
    if returning and launching == "graph":
        raise Unsupported("a graph cannot replay a function that allocates: use timing.launch=gate")
    if batch.replays:
        lead = timed = [_recorded(contender, batch.timed, launches)] * batch.replays
    if batch.replays or batch.host_clock:
        launching = "direct"

    host_ns: list[int] = []

    def read_host_clock() -> None:
        device.synchronize()
        host_ns.append(perf_counter_ns())

    start, stop = (read_host_clock if batch.host_clock else partial(device.mark, i) for i in (0, 1))
    if batch.launch_meters:
        metered = zip(batch.launch_meters, timed, strict=True)
        timed = [step for meter, launch in metered for step in (meter.start, launch, meter.stop)]
    clocked = [start, *timed, stop]
    if batch.meter:
        clocked = [batch.meter.start, *clocked, batch.meter.stop]
    steps: list[Step] = [
        *disguise.late,
        partial(buffers.poison, slots),
        *contender.planned.output_fillers(slots),
        *([device.flush_cache] if batch.flush else []),
        *(*lead, *clocked),
        *(each.collect for each in reversed(returning)),
        partial(buffers.checksum_outputs, slots),
        *(each.discard for each in returning),
        *(*disguise.early, *disguise.late),
        partial(buffers.checksum_inputs, slots),
    ]
    if launching == "graph" and not disguise.late:
        enqueue = _recorded(contender, batch, steps)
    else:
        enqueue = device.sequence(steps, launching)
    for step in disguise.early:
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
    graphs = contender.planned.graphs
    if key not in graphs:
        graphs[key] = contender.device.sequence(steps, "graph")
    return graphs[key]
