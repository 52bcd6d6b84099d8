"""The three timing modes. docs/reference/timing.md says what each is for."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import nullcontext

from pipeline.devices.cpu import waited_for_cores_s
from pipeline.engine.checking.judge import Judge
from pipeline.engine.execution.batch import Batch, Observation
from pipeline.engine.execution.contender import Contender
from pipeline.engine.timing.turns import rest_after, settle, short_turn, take_turn
from pipeline.records.results import Reading
from pipeline.settings import Timing

FEWEST_TURNS = 5
TURNS_A_READING = 5  # asking the driver takes longer than a short turn
SUSTAINED_BATCH_US = 10_000


class Timer:
    def __init__(self, timing: Timing, judge: Judge | None, seed: str) -> None:
        self._timing, self._judge = timing, judge
        self._order = random.Random(seed)
        self._start = time.monotonic()

    def time(self, contenders: list[Contender]) -> None:
        contenders = [each for each in contenders if each.is_running]
        for each in contenders:
            if not math.isfinite(each.estimate_us):
                self._turn(each, Batch(), counts=False)
        modes = {"burst": self._burst, "sustained": self._sustained, "single": self._single}
        modes[self._timing.mode](contenders)
        for each in contenders:
            each.record.timing_method = self._method(each)
            each.record.deterministic = len(each.timed_checksums) == 1 if each.is_running else None
            each.record.cpu_wait = each.waited_s / each.turns_s if each.turns_s else None
            if self._rotates:
                each.record.rotation_bytes = each.loaded.buffers.rotation_bytes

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
        for each in contenders:
            self._turn(each, short_turn(each, SUSTAINED_BATCH_US), counts=False)
        while time.monotonic() < warm_at and any(each.is_running for each in contenders):
            self._long_turn(next(self._shuffled(contenders)), counts=False)
        for _ in range(self._timing.turns):
            for each in self._shuffled(contenders):
                each.record.samples_us.append(self._long_turn(each, counts=True))

    def _long_turn(self, contender: Contender, counts: bool) -> float:
        half_us = 500 * self._timing.turn_ms
        settle(contender)
        if contender.launching == "graph" and not contender.is_users:
            count = contender.loaded.buffers.slots
            count = count if count * contender.estimate_us < half_us else 1
            replays = math.ceil(half_us / (count * contender.estimate_us))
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
        return sum(kept) / len(kept)

    def _single(self, contenders: list[Contender]) -> None:
        """The clock is read around each launch, one backend after another, as other tools do."""
        timing = self._timing
        for each in contenders:
            settle(each)
            on_gpu = each.loaded.buffers.device.info.kind != "cpu"
            batch = Batch(
                flush="flush" in timing.cache, host_clock=on_gpu and timing.clock == "host"
            )
            for launch in range(-timing.warmup, timing.repeats):
                if each.is_running:
                    seen = self._turn(each, batch, counts=launch >= 0)
                    each.record.samples_us += [seen.time_us] * (launch >= 0)
            self._read_state(each)

    @property
    def _rotates(self) -> bool:
        return "rotate" in self._timing.cache

    def _shuffled(self, contenders: list[Contender]) -> Iterator[Contender]:
        return (each for each in self._order.sample(contenders, len(contenders)) if each.is_running)

    def _turn(
        self, contender: Contender, batch: Batch, counts: bool = True, reads: bool = False
    ) -> Observation:
        record, on_cpu = contender.record, contender.loaded.buffers.device.info.kind == "cpu"
        rotate = self._rotates and (on_cpu or self._timing.mode == "single")
        waited_s, began = waited_for_cores_s() if on_cpu else 0, time.monotonic()
        with contender.loaded.buffers.device.profiled() if counts else nullcontext():
            seen = take_turn(contender, batch, rotate)
        if on_cpu and counts:
            contender.turns_s += time.monotonic() - began
            contender.waited_s += max(0, waited_for_cores_s() - waited_s)
        if reads:
            self._read_state(contender)
        contender.timed_checksums.update(seen.checksums.values())
        finding = self._judge and self._judge.find_fault(contender, contender.loaded.timed, seen)
        if finding:
            contender.fail(finding)
        if counts:
            record.launches_timed += batch.timed * max(1, batch.replays)
        if counts and self._judge:
            timed = list(seen.checksums.values())[batch.lead :]
            record.launches_checked += self._judge.count_passed(contender, timed)
        return seen

    def _read_state(self, contender: Contender) -> None:
        if state := contender.loaded.buffers.device.state():
            at_s = round(time.monotonic() - self._start, 4)
            reading = Reading(at_s, state.clock_mhz, state.power_w, state.throttle)
            contender.record.telemetry.append(reading)

    def _method(self, contender: Contender) -> str:
        timing = self._timing
        by_host = timing.clock == "host" or contender.loaded.buffers.device.info.kind == "cpu"
        launching = "direct" if by_host else contender.launching
        clock = "host" if by_host else "device"
        return f"{launching} launches, {clock} clock, {timing.cache} cache, {timing.statistic}"
