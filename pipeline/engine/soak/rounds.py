"""One backend going round the ring. A round is some launches and then their comparison."""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pipeline.backends.base import PREPARED_ROLES, Arguments, Launch, ReturningLaunch
from pipeline.devices.base import Device, Step
from pipeline.devices.cpu import waited_for_cores_s
from pipeline.engine.execution.allocation import Allocation
from pipeline.engine.execution.contender import Contender
from pipeline.engine.soak.comparing import comparer_for
from pipeline.engine.soak.examining import TileLogs, examine
from pipeline.engine.soak.expected import Expected, output_slot
from pipeline.engine.soak.log import Ready, Turn
from pipeline.engine.soak.ring import Ring
from pipeline.numerics.check import check
from pipeline.numerics.reference import Reference
from pipeline.records.soak import WrongLaunch

# A GPU's rounds are long, since each reads the expected output once. A CPU's are short, so that
# some of them escape the machine's other work.
ROUND_US = {"cpu": 1000, "gpu": 20_000}
MOST_ROUND_LAUNCHES = {"cpu": 16, "gpu": 64}
HOST_PACED_US = 100  # a shorter launch, unless a graph replays it, may have to wait for Python
# Looking at outputs on the host takes the load off the device.
EXAMINING_SHARE, MOST_EXAMINED_A_TURN = 0.1, 32


def round_launches(contender: Contender) -> int:
    """A power of two, so that rounds of any length fit the ring's groups."""
    kind = "cpu" if contender.device.info.kind == "cpu" else "gpu"
    fitting = ROUND_US[kind] / max(contender.planned.estimate_us, 1)
    return 1 << int(max(1, min(fitting, MOST_ROUND_LAUNCHES[kind]))).bit_length() - 1


def rounds_in_flight(device: Device) -> int:
    """A GPU runs the next round, into other outputs, while the host reads this one's verdict."""
    return 1 if device.info.kind == "cpu" else 2


class Rounds:
    def __init__(
        self, contender: Contender, ring: Ring, expected: list[Expected], reference: Reference
    ) -> None:
        self._contender, self._ring, self._device = contender, ring, ring.device
        self._expected, self._reference = expected, reference
        self._on_cpu = ring.device.info.kind == "cpu"
        self._compares = all(each.repeats for each in expected)
        self._lanes = min(rounds_in_flight(ring.device), ring.group)
        self._length = min(round_launches(contender), ring.group // self._lanes)
        self._comparers = [
            comparer_for(ring.device, ring.outputs.size_bytes, self._length)
            for _ in range(self._lanes)
        ]
        self._logs = TileLogs(ring.device, ring.group) if contender.plan.bind_logged else None
        self._prepared_memory: list[Allocation] = []
        self._next, self._examining_s = 0, 0.0
        self._rounds = [self._round(i) for i in range(ring.slots // self._length)]

    @property
    def ready(self) -> Ready:
        contender = self._contender
        is_brief = contender.planned.estimate_us < HOST_PACED_US
        return Ready(
            backend=contender.record.backend,
            compared=self._compares,
            host_paced=self._on_cpu or (is_brief and contender.launching != "graph"),
            slots=self._ring.slots,
            slot_bytes=self._ring.inputs.size_bytes,
        )

    def take_turn(self, at_s: float, length_s: float) -> Turn:
        began, cpu_s = time.monotonic(), time.process_time()
        waited_s = waited_for_cores_s() if self._on_cpu else 0
        self._examining_s = min(self._examining_s, 0) + EXAMINING_SHARE * length_s
        times_us: list[float] = []
        examined: list[WrongLaunch] = []
        mismatches = 0
        for differing, time_us in self._finished_rounds(began + length_s):
            times_us.append(time_us)
            mismatches += len(differing)
            for slot in differing:
                # The first of a turn always is, so that damaged inputs are soon put right.
                if not examined or (self._examining_s > 0 and len(examined) < MOST_EXAMINED_A_TURN):
                    examined.append(self._examine(slot, at_s + time.monotonic() - began))
                self._ring.poison(range(slot, slot + 1))
        if not self._compares and self._examining_s > 0:
            last_slot = (self._next * self._length - 1) % self._ring.slots
            examined = self._validate(last_slot, at_s + time.monotonic() - began)
            mismatches = len(examined)
        taken_s, cpu_s = time.monotonic() - began, time.process_time() - cpu_s
        waited_s = max(0, waited_for_cores_s() - waited_s) if self._on_cpu else 0
        return Turn(
            at_s=at_s + taken_s,
            backend=self._contender.record.backend,
            taken_s=taken_s,
            launches=len(times_us) * self._length,
            # Other work only ever adds to a CPU's time, while a GPU's swings about its power cap.
            time_us=min(times_us) if self._on_cpu else statistics.median(times_us),
            threads=(cpu_s + waited_s) / taken_s if self._on_cpu else 0,
            waited=waited_s / max(taken_s, cpu_s + waited_s),
            mismatches=mismatches,
            examined=examined,
        )

    def _finished_rounds(self, ends_at: float) -> Iterator[tuple[list[int], float]]:
        """Each one's differing slots, and a launch's time in it. The last begins by `ends_at`."""
        queued: deque[int] = deque()
        has_time = True
        while queued or has_time:
            with self._contender.attempt("burning in", self._lanes * self._length):
                while has_time and len(queued) < self._lanes:
                    self._rounds[self._next]()
                    self._comparers[self._next % self._lanes].send()
                    queued.append(self._next)
                    self._next = (self._next + 1) % len(self._rounds)
                index = queued.popleft()
                lane, slots = index % self._lanes, self._slots(index)
                differing = [slots[position] for position in self._comparers[lane].differing()]
                time_us = self._device.elapsed_us(2 * lane) / self._length
            yield differing, time_us
            has_time = time.monotonic() < ends_at

    def _slots(self, index: int) -> range:
        return range(index * self._length, (index + 1) * self._length)

    def _round(self, index: int) -> Step:
        slots, lane = self._slots(index), index % self._lanes
        ring, device, contender = self._ring, self._device, self._contender
        expected = self._expected[ring.product(slots.start)]
        with contender.attempt("preparing for the burn-in", len(slots)):
            launches = [self._bind(slot) for slot in slots]
            returning = [each for each in launches if isinstance(each, ReturningLaunch)]
            steps: list[Step] = [partial(self._logs.clear, slots)] if self._logs else []
            if first := expected.first_output:
                source = first.address, ring.outputs.size_bytes
                steps += [partial(device.copy, ring.output(slot), *source) for slot in slots]
            steps += [partial(device.mark, 2 * lane), *launches, partial(device.mark, 2 * lane + 1)]
            steps += [each.collect for each in returning] + [each.discard for each in returning]
            if self._compares:
                where = ring.output(slots.start), len(slots), expected.on_device.address
                steps.append(partial(self._comparers[lane].compare, *where))
            return device.sequence(steps, "direct" if returning else contender.launching)

    def _bind(self, slot: int) -> Launch:
        plan, data = self._contender.plan, self._ring.addresses(slot)
        workspace = self._contender.planned.arguments(0).workspace
        arguments = Arguments(data, workspace, self._device.stream, owner=self._ring.owner)
        if plan.prepare:
            weights = {role: at for role, at in data.items() if role in PREPARED_ROLES}
            shown = replace(arguments, data=weights)
            if plan.prepared_bytes:
                self._prepared_memory.append(Allocation(self._device, plan.prepared_bytes))
                shown = replace(shown, prepared=self._prepared_memory[-1].address)
            arguments = replace(arguments, prepared=plan.prepare(shown))
        if self._logs and plan.bind_logged:
            return plan.bind_logged(arguments, self._logs.of(slot))
        return plan.bind(arguments)

    def _examine(self, slot: int, at_s: float) -> WrongLaunch:
        began, ring = time.monotonic(), self._ring
        expected = self._expected[ring.product(slot)]
        found = self._device.download(ring.output(slot), ring.outputs.size_bytes)
        tiles = self._logs.read(slot) if self._logs else None
        wrong = examine(ring.problem, found, expected.on_host, tiles, at_s)
        if not wrong.elements:
            self._device.upload(expected.on_device.address, expected.on_host)
        wrong = replace(wrong, inputs_changed=ring.restore(slot))
        self._examining_s -= time.monotonic() - began
        return wrong

    def _validate(self, slot: int, at_s: float) -> list[WrongLaunch]:
        """All that can be done for a kernel that never repeats its bits."""
        began, ring = time.monotonic(), self._ring
        self._device.copy(output_slot(ring.staging), ring.output(slot), ring.outputs.size_bytes)
        outputs, stray = ring.staging.read_outputs(0)
        inputs, precision = ring.products[ring.product(slot)], self._contender.plan.precision
        reason = stray and f"it wrote outside its output, {stray}"
        reason = reason or check(inputs, precision, outputs, self._reference).reason
        self._examining_s -= time.monotonic() - began
        return [WrongLaunch(at_s, reason)] if reason else []
