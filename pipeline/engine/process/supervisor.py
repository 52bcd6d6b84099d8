"""Starting workers, watching their deadlines, and saying whose fault it was when one dies."""

import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Concatenate

import psutil

from pipeline import PACKAGE
from pipeline.devices.discovery import DeviceRequest
from pipeline.engine import session
from pipeline.engine.machine import OUTSIDE_SIGNALS, speaks_of_machine
from pipeline.engine.process.activity import SIZE_BYTES, Activity, ActivityBoard
from pipeline.engine.process.runner import Answer, Arguments, Stopped, WorkerLost
from pipeline.engine.process.worker import WorkerFailed
from pipeline.engine.session import Session
from pipeline.errors import MachineFault, UsageError
from pipeline.processes import POLL_S, RunningClock, kill_family
from pipeline.records.device import DeviceInfo

WORKER_MODULE = "pipeline.engine.process.worker"
LONGEST_STOP_S = 600  # of the worker alone, for which nobody may ever send SIGCONT
STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
KEPT_OUTPUT_BYTES, MOST_OUTPUT_BYTES = 16384, 1 << 24
QUOTED_OUTPUT_LINES = 8

# Defaults, which the user's own environment overrides.
WORKER_ENVIRONMENT = {
    # Idle thread pools spin for up to 100 ms unless told otherwise, and slow the next backend.
    "OPENBLAS_THREAD_TIMEOUT": "20",
    "GOMP_SPINCOUNT": "20000",
    "KMP_BLOCKTIME": "1",
    # Temporaries reuse the heap. Page faults would cost numpy's baseline and the check dearly.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_TOP_PAD_": str(16 << 20),
}


def python_command(module: str) -> list[str]:
    """Runs a module's `main` from this very package, whatever the working folder holds."""
    code = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); import pipeline; "
    return [sys.executable, "-P", "-c", f"{code}del sys.path[0]; import {module} as m; m.main()"]


class Worker:
    """One device's worker, started on demand and again after it is lost."""

    def __init__(self, request: DeviceRequest) -> None:
        self._request = request
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._closed = False
        self._info: DeviceInfo | None = None
        # In memory, so that a full disk stops neither.
        self._output = os.memfd_create("worker-output")
        self._board_file = os.memfd_create("worker-activity")
        os.ftruncate(self._board_file, SIZE_BYTES)
        self._board = ActivityBoard(self._board_file)
        for descriptor in self._output, self._board_file:
            weakref.finalize(self, os.close, descriptor)

    @property
    def info(self) -> DeviceInfo:
        if self._info is None:
            try:
                self._info = self.call(session.describe)
            except WorkerLost as lost:
                raise UsageError(f"The device could not be opened: {lost.reason}") from lost
        return self._info

    def call(
        self,
        function: Callable[Concatenate[Session, Arguments], Answer],
        *arguments: Arguments.args,
        **no_keywords: Arguments.kwargs,
    ) -> Answer:
        """Raises WorkerLost, or the UsageError or OSError that the function raised."""
        with self._turn:
            return self._call(function, arguments)

    def _call(self, function: Callable[..., Answer], arguments: tuple[object, ...]) -> Answer:
        self._board.post("", "preparing the case")
        process = self._started()
        watch = _Watch(process.pid)
        try:
            self._connection.send((function, arguments))
            while not self._connection.poll(POLL_S):
                if process.poll() is not None:
                    raise EOFError
                if os.fstat(self._output).st_size > MOST_OUTPUT_BYTES:
                    self.take_output()
                if overdue := watch.overdue(self._board.read()):
                    self.stop()
                    raise overdue
            answer: Answer
            answer, error = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._death(process) from None
        if isinstance(error, WorkerFailed):
            self.stop()
            raise WorkerLost("crashed", "", f"the worker failed: {error}")
        if error:
            raise error
        return answer

    def take_output(self) -> str:
        """The end of what the kernels have printed since it was last taken."""
        size = os.fstat(self._output).st_size
        text = os.pread(self._output, KEPT_OUTPUT_BYTES, max(0, size - KEPT_OUTPUT_BYTES))
        os.ftruncate(self._output, 0)
        os.lseek(self._output, 0, os.SEEK_SET)
        return text.decode(errors="replace")

    def take_files(self) -> dict[str, str]:
        """The state of each file that the kernels have loaded since this was last called."""
        return self._board.take_files()

    def stop(self) -> None:
        with self._lock:
            if self._process:
                kill_family(self._process)
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
                self._process = None

    def close(self) -> None:
        self._closed = True
        self.stop()

    def _started(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._closed:
                raise Stopped
            if self._process is None or self._process.poll() is not None:
                self._connection, theirs = Pipe()
                shared = (theirs.fileno(), self._board_file)
                self._process = subprocess.Popen(
                    [
                        *python_command(WORKER_MODULE),
                        *map(str, (os.getpid(), *shared)),
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=shared,
                    env=WORKER_ENVIRONMENT | dict(os.environ),
                    process_group=0,  # Ctrl-C is for the supervisor, and no kernel's fault
                )
                theirs.close()
                self._connection.send(self._request)
            return self._process

    def _death(self, process: "subprocess.Popen[bytes]") -> Exception:
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        self.stop()
        if self._closed:
            return Stopped()
        code, activity = process.returncode, self._board.read()
        cause = f"exited with status {code}"
        if code < 0:
            names = {each.value: each.name for each in signal.Signals}
            cause = f"was killed by {names.get(-code, 'a signal')} ({signal.strsignal(-code)})"
        printed = self.take_output().strip().splitlines()
        lines = [f"the process {cause} while {activity.step}", *printed[-QUOTED_OUTPUT_LINES:]]
        is_outside = -code in OUTSIDE_SIGNALS or any(map(speaks_of_machine, lines[1:]))
        if code == -signal.SIGKILL:
            lines[0] += ", as happens when memory runs out"
        return WorkerLost("crashed", activity.backend, "\n".join(lines), is_outside)


class _Watch:
    """Holds each step to its limit, leaving out the time for which the job was suspended."""

    def __init__(self, pid: int) -> None:
        self._pid, self._clock, self._stopped_s = pid, RunningClock(), 0.0
        self._activity: Activity | None = None

    def overdue(self, activity: Activity) -> Exception | None:
        if activity != self._activity:
            self._activity, self._clock, self._stopped_s = activity, RunningClock(), 0.0
        before_s, elapsed_s = self._clock.elapsed_s, self._clock.tick()
        with suppress(psutil.Error):
            if psutil.Process(self._pid).status() in STOPPED:
                self._stopped_s += elapsed_s - before_s
        if self._stopped_s > LONGEST_STOP_S:
            return MachineFault(f"the worker was suspended while {activity.step}, and not resumed")
        if elapsed_s - self._stopped_s > activity.limit_s:
            reason = f"no end after {activity.limit_s:g} s while {activity.step}"
            return WorkerLost("timeout", activity.backend, f"{reason} (see timeout_s)")
        return None


class Workers:
    """A worker for each device that a sweep uses. They live across its jobs."""

    def __init__(self) -> None:
        self._workers: dict[DeviceRequest, Worker] = {}
        self.closed = False

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get(self, request: DeviceRequest) -> Worker:
        if request not in self._workers:
            self._workers[request] = worker = Worker(request)
            if request.kind == "auto":
                found = DeviceRequest(worker.info.kind, request.ordinal, request.driver)
                self._workers.setdefault(found, worker)
        return self._workers[request]

    def close(self) -> None:
        self.closed = True
        for worker in list(self._workers.values()):
            worker.close()
