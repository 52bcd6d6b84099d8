"""A burn-in from the supervisor's side: whose turn it is, the sensors, the log and the progress."""

import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pipeline.devices.health import Sensors, open_sensors
from pipeline.durations import duration_text
from pipeline.engine.process.runner import Runner, WorkerLost
from pipeline.engine.soak import load
from pipeline.engine.soak.log import End, Line, LogWriter, Sensed, Start, Stop, Turn, read_log
from pipeline.engine.soak.verdict import judged_run
from pipeline.engine.task import CaseTask
from pipeline.errors import MachineFault
from pipeline.numerics.input_set import TIMED
from pipeline.records.runs import Measurement, Run
from pipeline.records.soak import Health

LONGEST_TURN_S, FEWEST_TURNS = 1, 30  # for each backend
READING_S = 0.1, 1  # the shortest and the longest time between two
PROGRESS_S = 2, 60
PROGRESS_LINES = 20


def burn_in(task: CaseTask, run: Run, runner: Runner, log: Path | None) -> Run:
    """`run` with the burn-in's findings. One that was cut short goes on from its `log`."""
    backends = [each.backend for each in run.measurements if _is_fit(each)]
    if not (task.settings.soak and backends):
        return run
    if log is None:
        with tempfile.TemporaryDirectory() as folder:
            run = burn_in(task, run, runner, Path(folder) / "log")
        for record in run.measurements:
            record.artifacts.pop("soak", None)
        return run
    flops = task.case.problem.flops
    start = Start(length_s=task.settings.soak, flops=flops, backends=backends, run=run)
    _set_aside_unless_resumable(log, start)
    with closing(LogWriter(log)) as writer, closing(open_sensors(runner.info)) as sensors:
        if not any(read_log(log)):
            writer.write(start)
        try:
            _BurnIn(task, runner, log, writer, sensors).run()
        finally:
            runner.stop()
    judged = judged_run(log)
    assert judged
    return judged


def _is_fit(record: Measurement) -> bool:
    """One that went wrong on the timed inputs may do so rarely, and that is worth counting."""
    if record.stand_in or record.simulated or record.variant is None:
        return False
    failure = record.finding and record.finding.failure
    return record.stopped is None or bool(failure and failure.input_set == TIMED)


def _set_aside_unless_resumable(log: Path, start: Start) -> None:
    def subject(start: Start) -> object:
        run = start.run
        builds = [(each.backend, each.build, each.stopped) for each in run.measurements]
        return start.length_s, run.fingerprint, run.device, builds

    earlier = next(read_log(log), None)
    is_same = isinstance(earlier, Start) and subject(earlier) == subject(start)
    if log.exists() and not (is_same and End() not in read_log(log)):
        log.rename(log.with_stem(f"{log.stem}-before-{start.run.id[:8]}"))


class _BurnIn:
    def __init__(
        self, task: CaseTask, runner: Runner, log: Path, writer: LogWriter, sensors: Sensors
    ) -> None:
        self._task, self._runner, self._writer, self._sensors = task, runner, writer, sensors
        self._length_s = task.settings.soak or 0.0
        self._running: dict[str, Measurement] = {}
        self._spent_s: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._at_s, self._health = 0.0, Health()
        self._unwritten: deque[Health] = deque()
        for line in read_log(log):
            self._note(line)
        self._shown_s = self._at_s

    def run(self) -> None:
        """Whenever a backend fails, the others go on in a new worker."""
        while self._is_due():
            stops = self._load_until_stopped()
            self._runner.stop()
            for stop in stops:
                self._write(replace(stop, at_s=self._at_s))
        self._write(End())

    def _is_due(self) -> bool:
        """Nobody passes without a turn, however long the others' launches take."""
        has_time = self._at_s < self._length_s
        return any(has_time or not self._spent_s[name] for name in self._running)

    def _load_until_stopped(self) -> list[Stop]:
        suspects = list(self._running)
        try:
            ready = self._runner.call(load.set_up, self._task, list(self._running.values()))
            if isinstance(ready, Stop):
                return [ready]
            for line in ready:
                self._write(line)
            with self._watching():
                while self._is_due():
                    suspects = [min(self._running, key=self._spent_s.__getitem__)]
                    if stop := self._take_turn(suspects[0]):
                        return [stop]
        except WorkerLost as lost:
            if lost.may_be_machines and not _blames_memory_chips(lost):
                raise MachineFault(f"the burn-in was cut short: {lost.reason}") from lost
            suspects = [lost.backend] if lost.backend else suspects
            return [Stop(backend=name, status=lost.status, reason=lost.reason) for name in suspects]
        except MachineFault as fault:
            if not _blames_memory_chips(fault):
                raise
            return [Stop(backend=name, status="crashed", reason=str(fault)) for name in suspects]
        return []

    def _take_turn(self, backend: str) -> Stop | None:
        turn_s = min(LONGEST_TURN_S, self._length_s / FEWEST_TURNS / len(self._running))
        began = time.monotonic()
        turn = self._runner.call(load.take_turn, backend, self._at_s, turn_s)
        if isinstance(turn, Stop):
            return turn
        taken_s = time.monotonic() - began
        self._write(replace(turn, at_s=self._at_s + taken_s, taken_s=taken_s))
        self._write_health()
        if self._at_s - self._shown_s >= _between(self._length_s / PROGRESS_LINES, PROGRESS_S):
            self._shown_s = self._at_s
            print(self._progress(turn), file=sys.stderr, flush=True)
        return None

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """On a thread, so that the device neither waits for the sensors nor idles as they look."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_between(self._length_s / FEWEST_TURNS, READING_S)):
                self._unwritten.append(self._sensors.read())
                with suppress(OSError):  # the next line's write says what is wrong with the disk
                    self._writer.sync()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            # For the errors of the last moment. The load is off, so the rest would mislead.
            last = self._sensors.read()
            self._unwritten.append(replace(last, clock_mhz=None, power_w=None))
            self._write_health()

    def _write_health(self) -> None:
        while self._unwritten:
            self._write(Sensed(health=replace(self._unwritten.popleft(), at_s=self._at_s)))

    def _write(self, line: Line) -> None:
        self._writer.write(line)
        self._note(line)

    def _note(self, line: Line) -> None:
        if isinstance(line, Start):
            records = {each.key: each for each in line.run.measurements}
            self._running = {name: records[name] for name in line.backends}
            self._spent_s = dict.fromkeys(line.backends, 0.0)
        elif isinstance(line, Turn):
            self._at_s = line.at_s
            self._spent_s[line.backend] += line.taken_s
            self._counts.update(launches=line.launches, mismatches=line.mismatches)
        elif isinstance(line, Sensed):
            self._health = line.health
        elif isinstance(line, Stop):
            del self._running[line.backend]

    def _progress(self, turn: Turn) -> str:
        device, health, problem = self._runner.info, self._health, self._task.case.problem
        parts = [f"{count:,} {name}" for name, count in self._counts.items()]
        parts.append(f"{turn.backend} at {problem.flops / turn.time_us / 1e6:.3g} TFLOP/s")
        sensed = (health.clock_mhz, "MHz"), (health.power_w, "W"), (health.temperature_c, "C")
        parts += [f"{value:.0f} {unit}" for value, unit in sensed if value is not None]
        done = f"{duration_text(round(self._at_s))} of {duration_text(self._length_s)}"
        return f"Burn-in on {device.host}:{device.id}, {done}: {', '.join(parts)}"


def _between(value: float, limits: tuple[float, float]) -> float:
    return min(max(value, limits[0]), limits[1])


def _blames_memory_chips(fault: Exception) -> bool:
    """Elsewhere that is the machine's fault and leaves a case unjudged. Here it is the finding."""
    return "uncorrectable" in str(fault).lower()
