"""The three timing modes. docs/reference/timing.md says what each is for."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from pipeline.devices.cpu import runnable_threads, waited_for_cores_s
from pipeline.devices.cpu_usage import CpuMeter, pace_us
from pipeline.engine.checking.judge import Judge
from pipeline.engine.execution.batch import Batch, Observation
from pipeline.engine.execution.contender import Contender
from pipeline.engine.execution.disguise import varies_product
from pipeline.engine.timing.retakes import retake
from pipeline.engine.timing.slowing import sustained_remarks
from pipeline.engine.timing.turns import rest_after, settle, short_turn, take_turn
from pipeline.engine.timing.waiting import CpuTurn, joined, pool_size, waited_shares
from pipeline.records.results import Reading
from pipeline.settings import Timing

FEWEST_TURNS = 5
TURNS_A_READING = 5  # asking the driver takes longer than a short turn
SUSTAINED_BATCH_US = 10_000
MOST_REPEATS, REPEATS_US = 24, 20_000
UNVARIED_REPEATS = 3


@dataclass
class _Turns:
    """What one contender's turns add up to."""

    checksums: set[int] = field(default_factory=set)  # of its outputs on the timed inputs
    taken_s: float = 0  # on a CPU: how long they took,
    waited_s: float = 0  # and how long its threads waited for a core in them
    on_cpu: list[CpuTurn] = field(default_factory=list)  # one for each sample


class Timer:
    def __init__(self, timing: Timing, judge: Judge | None, seed: str) -> None:
        self._timing, self._judge = timing, judge
        self._order = random.Random(seed)
        self._start = time.monotonic()
        self._turns: defaultdict[Contender, _Turns] = defaultdict(_Turns)

    def time(self, contenders: list[Contender]) -> None:
        contenders = [each for each in contenders if each.is_running]
        for each in contenders:
            if not math.isfinite(each.planned.estimate_us):
                self._turn(each, Batch(), counts=False)
        self._repeat_unvaried(contenders)
        modes = {"burst": self._burst, "sustained": self._sustained, "single": self._single}
        modes[self._timing.mode](contenders)
        for each in contenders:
            each.record.timing_method = self._method(each)
            turns = self._turns[each]
            each.record.cpu_wait = turns.waited_s / turns.taken_s if turns.taken_s else None
            each.record.cpu_threads = pool_size(turns.on_cpu) if turns.on_cpu else None
            each.record.samples_waited = waited_shares(turns.on_cpu)
            each.record.samples_pace_us = [round(turn.pace_us, 3) for turn in turns.on_cpu]
        if self._timing.mode == "burst":
            retake(contenders, partial(self._turn, counts=False))
        for each in contenders:
            checksums = self._turns[each].checksums
            each.record.deterministic = len(checksums) == 1 if each.is_running else None
            if self._rotates:
                each.record.rotation_bytes = each.loaded.buffers.rotation_bytes

    def repeat_untimed(self, contenders: list[Contender]) -> None:
        """In place of timing: a moment's more launches, for faults that come and go."""
        for each in contenders:
            each_us = max(each.planned.estimate_us, 1) if each.is_running else math.inf
            launches = max(2, min(MOST_REPEATS, int(REPEATS_US / each_us)))
            for count in range(launches, 0, -each.loaded.buffers.slots):
                if each.is_running:
                    batch = Batch(min(count, each.loaded.buffers.slots))
                    self._turn(each, batch, counts=False, varies=False)
            if each.is_running:
                each.record.deterministic = len(self._turns[each].checksums) == 1

    def _repeat_unvaried(self, contenders: list[Contender]) -> None:
        """Where every timed launch has a product of its own, these show whether bits repeat."""
        for each in contenders:
            for _ in range(UNVARIED_REPEATS):
                if each.is_running and varies_product(each):
                    self._turn(each, Batch(), counts=False, varies=False)

    def _burst(self, contenders: list[Contender]) -> None:
        """Short turns with rests, which keep a GPU under its power cap."""
        timing = self._timing
        batches = {each: short_turn(each, 1000 * timing.turn_ms) for each in contenders}
        spent_s = dict.fromkeys(contenders, 0.0)
        for turn in range(timing.turns):
            for each in self._shuffled(contenders):
                if turn >= FEWEST_TURNS and spent_s[each] > timing.budget_s:
                    continue
                settle(each)
                reads = turn % TURNS_A_READING == 0
                seen = self._turn(each, batches[each], reads=reads)
                each.record.samples_us.append(seen.time_us)
                spent_s[each] += seen.time_us * len(batches[each].slots) / 1e6
                rest_after(each, batches[each], seen, timing.rest)

    def _sustained(self, contenders: list[Contender]) -> None:
        """Long turns without rests. A turn's first half runs at the clock of the one before."""
        warm_at = time.monotonic() + self._timing.warmup_s
        warming_us: defaultdict[Contender, list[float]] = defaultdict(list)
        for each in contenders:
            self._turn(each, short_turn(each, SUSTAINED_BATCH_US), counts=False)
        while time.monotonic() < warm_at and any(each.is_running for each in contenders):
            each = next(self._shuffled(contenders))
            warming_us[each].append(self._long_turn(each, counts=False))
        for _ in range(self._timing.turns):
            for each in self._shuffled(contenders):
                each.record.samples_us.append(self._long_turn(each, counts=True))
        for each in filter(lambda each: each.is_running, contenders):
            turns, times_us = self._turns[each], warming_us[each] + each.record.samples_us
            waited = turns.waited_s / turns.taken_s if turns.taken_s else None
            each.record.remarks += sustained_remarks(times_us, waited)

    def _long_turn(self, contender: Contender, counts: bool) -> float:
        half_us = 500 * self._timing.turn_ms
        settle(contender)
        if contender.launching == "graph" and not contender.is_users:
            count = contender.loaded.buffers.slots
            count = count if count * contender.planned.estimate_us < half_us else 1
            replays = math.ceil(half_us / (count * contender.planned.estimate_us))
            batch = Batch(count, replays=replays)
            return self._turn(contender, batch, counts=counts, reads=counts).time_us
        batch = short_turn(contender, SUSTAINED_BATCH_US)
        times_us: list[float] = []
        ends_at = time.monotonic() + 2 * half_us / 1e6
        while contender.is_running and (time.monotonic() < ends_at or len(times_us) < 2):
            times_us.append(self._turn(contender, batch, counts=counts).time_us)
        if counts:
            self._read_state(contender)
        kept = times_us[len(times_us) // 2 :]
        if counts and (on_cpu := self._turns[contender].on_cpu):
            on_cpu[-len(times_us) :] = [joined(on_cpu[-len(kept) :])]
        return sum(kept) / len(kept)

    def _single(self, contenders: list[Contender]) -> None:
        """The clock is read around each launch, one backend after another, as other tools do."""
        timing = self._timing
        for each in contenders:
            settle(each)
            on_gpu = each.device.info.kind != "cpu"
            batch = Batch(
                flush="flush" in timing.cache, host_clock=on_gpu and timing.clock == "host"
            )
            for launch in range(-timing.warmup, timing.repeats):
                if each.is_running:
                    seen = self._turn(each, batch, counts=launch >= 0)
                    each.record.samples_us += [seen.time_us] if launch >= 0 else []
            self._read_state(each)

    @property
    def _rotates(self) -> bool:
        return "rotate" in self._timing.cache

    def _shuffled(self, contenders: list[Contender]) -> Iterator[Contender]:
        return (each for each in self._order.sample(contenders, len(contenders)) if each.is_running)

    def _turn(
        self,
        contender: Contender,
        batch: Batch,
        counts: bool = True,
        reads: bool = False,
        varies: bool = True,
    ) -> Observation:
        record, on_cpu = contender.record, contender.device.info.kind == "cpu"
        rotate = self._rotates and (on_cpu or self._timing.mode == "single")
        meter = CpuMeter() if on_cpu and counts else None
        waited_s = waited_for_cores_s() if meter else 0
        batch, began = replace(batch, may_change_product=varies, meter=meter), time.monotonic()
        with contender.device.profiled() if counts else nullcontext():
            seen = take_turn(contender, batch, rotate)
        turns = self._turns[contender]
        if meter:
            runnable = runnable_threads()
            turns.taken_s += time.monotonic() - began
            waited_s = max(0, waited_for_cores_s() - waited_s)
            turns.waited_s += waited_s
            timed_us = seen.time_us * batch.timed
            shares = meter.cpu_us / timed_us, 1e6 * waited_s / timed_us
            turns.on_cpu.append(CpuTurn(*shares, meter.threads, runnable, pace_us()))
        if reads:
            self._read_state(contender)
        if not seen.changed_a:
            turns.checksums.update(seen.checksums.values())
        finding = self._judge and self._judge.find_fault(contender, contender.loaded.timed, seen)
        if finding:
            contender.fail(finding)
        if counts:
            record.launches_timed += batch.timed * max(1, batch.replays)
        if counts and self._judge:
            timed = list(seen.checksums)[batch.lead :]
            record.launches_checked += self._judge.count_passed(contender, seen, timed)
        return seen

    def _read_state(self, contender: Contender) -> None:
        if state := contender.device.state():
            at_s = round(time.monotonic() - self._start, 4)
            reading = Reading(at_s, state.clock_mhz, state.power_w, state.throttle)
            contender.record.telemetry.append(reading)

    def _method(self, contender: Contender) -> str:
        timing = self._timing
        by_host = timing.clock == "host" or contender.device.info.kind == "cpu"
        launching = "direct" if by_host else contender.launching
        clock = "host" if by_host else "device"
        return f"{launching} launches, {clock} clock, {timing.cache} cache, {timing.statistic}"
