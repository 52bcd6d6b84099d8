"""From a burn-in's log to its verdict. However long the log, only a few hundred values are held."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import mean, median

from pipeline.durations import duration_text
from pipeline.engine.soak.log import End, Ready, Sensed, Start, Stop, Turn, read_log
from pipeline.engine.soak.rounds import HOST_PACED_US
from pipeline.engine.soak.sensed import SensedHealth, merged
from pipeline.engine.timing.slowing import HOST_DECAY, slowing
from pipeline.records.runs import Measurement, Run
from pipeline.records.soak import BurnIn, Speed, WrongLaunch

STRETCHES = 120
KEPT_WRONG_LAUNCHES, SHOWN_WRONG_LAUNCHES = 100, 4
# A GPU begins above the clock that its power cap allows, and loses a few per cent as it warms.
SETTLING_S, SETTLING_SHARE = 4, 0.25
GPU_DECAY = 1.1
SINCE_TIMING_DECAY = 4  # a rested device and warmer caches explain less than this
BUSY_WAIT, SEVERAL_THREADS = 0.15, 1.2
UNINTERRUPTED_US = 1000  # so short a launch often has its core to itself, however busy the host
FEWEST_LOCATED, SUSPECT_SHARE = 3, 0.8
FREQUENT_RATE = 0.05


def judged_run(log: Path) -> Run | None:
    """The run with what its burn-in has found so far; None if none was begun."""
    start = next(read_log(log), None)
    if not isinstance(start, Start):
        return None
    ready: dict[str, Ready] = {}
    stops: dict[str, Stop] = {}
    sensed, elapsed_s, finished = SensedHealth(), 0.0, False
    for line in read_log(log):
        if isinstance(line, Ready):
            ready[line.backend] = line
        elif isinstance(line, Stop):
            stops[line.backend] = line
        elif isinstance(line, Turn):
            elapsed_s = line.at_s
        elif isinstance(line, Sensed):
            sensed.add(line.health)
        finished = isinstance(line, End)
    stretch_s = (elapsed_s or 1) / STRETCHES
    readings = (line.health for line in read_log(log) if isinstance(line, Sensed))
    health = [merged(list(same)) for _, same in groupby(readings, lambda h: h.at_s // stretch_s)]

    assert start.run.device
    records = []
    for record in start.run.measurements:
        name = record.key
        if name in ready:
            turns = _Turns(
                start,
                ready[name],
                _turns_of(log, name),
                stretch_s,
                _timed_us(start, ready[name], record),
            )
            memory_bytes = min(turns.launches, ready[name].slots) * ready[name].slot_bytes
            burn_in = BurnIn(
                length_s=start.length_s,
                elapsed_s=elapsed_s,
                finished=finished,
                launches=turns.launches,
                compared=ready[name].compared,
                mismatches=turns.mismatches,
                mismatch_rate=turns.rate,
                last_mismatch_s=turns.last_mismatch_s,
                wrong_launches=turns.wrong,
                bits=dict(sorted(turns.bits.items())),
                sms=dict(turns.sms.most_common()),
                suspect_sm=turns.suspect_sm,
                tflops=turns.tflops,
                slowdown=turns.slowing.factor if turns.slowing else None,
                memory_bytes=memory_bytes,
                memory_share=memory_bytes / start.run.device.memory_bytes,
                hottest_c=sensed.hottest_c,
                throttle=sorted(sensed.throttle),
                ecc_corrected=sensed.ecc_corrected,
                ecc_uncorrected=sensed.ecc_uncorrected,
                xids=sensed.xids,
                unread=sensed.unread(start.run.device.kind),
                faults=[*turns.faults(), *sensed.faults()],
                speeds=turns.speeds,
                health=health,
            )
            record = replace(record, artifacts=record.artifacts | {"soak": log.name})
            if turns.may_have_decayed:
                doubt = f"In the burn-in {turns.slowing}, but other work had taken its cores."
                record.remarks = [*record.remarks, doubt]
            record = _with_burn_in(record, burn_in, stops.get(name))
        elif name in stops:
            record = _failed(record, stops[name])
        records.append(record)
    return replace(start.run, measurements=records)


def _turns_of(log: Path, backend: str) -> Iterator[Turn]:
    return (line for line in read_log(log) if isinstance(line, Turn) and line.backend == backend)


def _timed_us(start: Start, ready: Ready, record: Measurement) -> float:
    """A launch's time before the burn-in, where a GPU's was free of Python's."""
    on_gpu = start.run.device and start.run.device.kind != "cpu"
    least_us = HOST_PACED_US if on_gpu and ready.host_paced else 0
    is_cold = record.samples_us and record.rotation_bytes
    return max(median(record.samples_us), least_us) if is_cold else math.inf


class _Turns:
    """What one backend's turns add up to."""

    def __init__(
        self, start: Start, ready: Ready, turns: Iterator[Turn], stretch_s: float, timed_us: float
    ) -> None:
        self._ready = ready
        self.launches = self.mismatches = self._located = 0
        self.last_mismatch_s: float | None = None
        self.wrong: list[WrongLaunch] = []
        self.bits: Counter[int] = Counter()
        self.sms: Counter[int] = Counter()
        self.speeds: list[Speed] = []
        settled_s = 0 if ready.host_paced else min(SETTLING_S, SETTLING_SHARE * start.length_s)
        taken_s, times_us, waits, threads = 0.0, [], [], []
        for _, stretch in groupby(turns, lambda turn: turn.at_s // stretch_s):
            same = list(stretch)
            for turn in same:
                taken_s += turn.taken_s
                self._count(turn)
            time_us, at_s = median(turn.time_us for turn in same), same[-1].at_s
            mismatches = sum(turn.mismatches for turn in same)
            self.speeds.append(Speed(at_s, start.flops / time_us / 1e6, mismatches))
            if at_s >= settled_s:
                times_us.append(time_us)
                waits.append(mean(turn.waited for turn in same))
                threads.append(mean(turn.threads for turn in same))
        self.rate = self.mismatches / max(1, self.launches)
        self.tflops = start.flops * self.launches / taken_s / 1e12 if taken_s else None
        self.slowing = slowing(times_us)
        if self.slowing and self.slowing.end_us > SINCE_TIMING_DECAY * timed_us:
            # It may have slowed too early for the burn-in to have a fast stretch.
            self.slowing = replace(self.slowing, best_us=min(timed_us, self.slowing.best_us))
        self.has_decayed = self.may_have_decayed = False
        limit = HOST_DECAY if ready.host_paced else GPU_DECAY
        if (found := self.slowing) and found.factor > limit:
            waited, wanting = (median(each[-found.end_samples :]) for each in (waits, threads))
            own_share = 1 - waited if found.end_us > UNINTERRUPTED_US else 1
            # Threads that spin for one that has no core can lose any amount of time.
            is_crowded = waited > BUSY_WAIT and wanting > SEVERAL_THREADS
            self.has_decayed = found.factor * own_share > limit and not is_crowded
            self.may_have_decayed = not self.has_decayed

    def _count(self, turn: Turn) -> None:
        self.launches += turn.launches
        self.mismatches += turn.mismatches
        self.wrong += turn.examined[: KEPT_WRONG_LAUNCHES - len(self.wrong)]
        for wrong in turn.examined:
            self.last_mismatch_s = wrong.at_s
            self.bits.update(wrong.bits)
            self.sms.update(wrong.sms)
            self._located += bool(wrong.sms)

    @property
    def suspect_sm(self) -> int | None:
        """The only one that had a hand in nearly every wrong launch."""
        often = [sm for sm, count in self.sms.items() if count >= SUSPECT_SHARE * self._located]
        return often[0] if len(often) == 1 and self._located >= FEWEST_LOCATED else None

    def faults(self) -> Iterator[str]:
        if self.mismatches:
            yield self._describe_mismatches()
        if self.has_decayed:
            yield f"its speed decayed: {self.slowing}"

    def _describe_mismatches(self) -> str:
        first_s, last_s = self.wrong[0].at_s, self.last_mismatch_s or 0
        times = f"at {first_s:.1f} s" if first_s == last_s else f"{first_s:.1f} s to {last_s:.1f} s"
        text = f"{self.mismatches:,} of {self.launches:,} launches gave a wrong output"
        text += f" (1 in {1 / self.rate:,.0f}; {times})"
        if self.bits:
            text += f", in bit{'s' if len(self.bits) > 1 else ''} "
            text += ", ".join(map(str, sorted(self.bits)))
        if (sm := self.suspect_sm) is not None:
            text += f". SM {sm} worked on {self.sms[sm]:,} of the {self._located:,} examined"
        elif self._located >= FEWEST_LOCATED:
            text += ". They point to no one SM"
        return text


def _with_burn_in(record: Measurement, burn_in: BurnIn, stop: Stop | None) -> Measurement:
    remarks = [_describe(each) for each in burn_in.wrong_launches[:SHOWN_WRONG_LAUNCHES]]
    if burn_in.compared and burn_in.mismatch_rate > FREQUENT_RATE and burn_in.suspect_sm is None:
        remarks.append("So many may also mean a kernel whose order of summing varies.")
    if not burn_in.compared:
        record = replace(record, deterministic=False)
        remarks.append(
            "Its bits differ from launch to launch, so the burn-in could only spot-check it."
        )
    faults, earlier = burn_in.faults, record.reason
    if stop:
        record = _failed(record, stop)
        burn_in = replace(burn_in, faults=[_when(stop), *faults])
    if faults and record.stopped:
        remarks = [f"In the burn-in, {'; '.join(faults)}.", *remarks]
    elif faults:
        record = replace(record, stopped="wrong" if burn_in.mismatches else "degraded")
        record.reason = f"in the burn-in, {'; '.join(faults)}"
        remarks += [earlier] if earlier else []
    return replace(record, soak=burn_in, remarks=[*record.remarks, *remarks])


def _failed(record: Measurement, stop: Stop) -> Measurement:
    if record.stopped:  # it had failed before the burn-in, and that is what to look at first
        return record
    finding = stop.finding or record.finding
    return replace(record, stopped=stop.status, reason=_when(stop), finding=finding)


def _when(stop: Stop) -> str:
    return f"after {duration_text(round(stop.at_s, 1))} of the burn-in: {stop.reason}"


def _describe(wrong: WrongLaunch) -> str:
    notes = [f"{wrong.elements:,} elements differ"] if wrong.elements > 1 else []
    notes += [f"from SM {', '.join(map(str, wrong.sms))}"] if 0 < len(wrong.sms) <= 8 else []
    notes += ["its inputs had changed in memory"] if wrong.inputs_changed else []
    return "; ".join([f"At {wrong.at_s:.2f} s: {wrong.what}", *notes])
