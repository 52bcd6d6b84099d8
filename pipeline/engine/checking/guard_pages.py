"""One launch on a CPU with each input ending at a page that nothing has touched.

A read past an input shows in the output only if the value is used. If it is thrown away, the
kernel still crashes on the day that an array ends at the end of a mapping. Our guard pages can be
read, so nothing crashes here: the operating system says afterwards which were brought into memory.
"""

import ctypes
import faulthandler
import mmap
import os
import resource
import signal
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pipeline.backends.base import Launch
from pipeline.backends.user_code.users_function import UsersBackend
from pipeline.devices.base import ALIGNMENT
from pipeline.engine.execution.contender import Contender
from pipeline.errors import Unsupported
from pipeline.problem import Role
from pipeline.problem.tensors import round_up
from pipeline.records.runs import Finding

GUARD_BYTES = max(1 << 16, mmap.PAGESIZE)
ARRAY_ALIGNMENT = 16  # all that numpy promises
CHILD_PATIENCE_S, CHILD_PATIENCE_LAUNCHES = 0.5, 5
POLL_S = 0.0005

_mincore = ctypes.CDLL(None).mincore
_mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)

_cannot_fork: set[tuple[str, str | None]] = set()  # kernels that wait for threads of their own


class _Guarded:
    """A copy of one input, in memory that a child process shares."""

    def __init__(self, source: int, size_bytes: int, alignment: int) -> None:
        self._inner_bytes = round_up(size_bytes, mmap.PAGESIZE)
        self._mapping = mmap.mmap(-1, self._inner_bytes + 2 * GUARD_BYTES)
        self._start = np.frombuffer(self._mapping, np.uint8).ctypes.data
        self.address = self._start + GUARD_BYTES + self._inner_bytes
        self.address -= round_up(size_bytes, alignment)
        ctypes.memmove(self.address, source, size_bytes)
        self._before = self._resident()  # a huge page, or locked memory, is there from the start

    def _resident(self) -> np.ndarray:
        """Of the pages before the input, and of those after it."""
        pages = np.ones((2, GUARD_BYTES // mmap.PAGESIZE), np.uint8)
        for row, offset in zip(pages, (0, GUARD_BYTES + self._inner_bytes), strict=True):
            _mincore(self._start + offset, GUARD_BYTES, row.ctypes.data)
        return pages & 1

    def touched(self) -> str | None:
        before, after = map(np.any, self._resident() > self._before)
        return "past the end" if after else "before the start" if before else None


def find_stray_read(contender: Contender) -> Finding | None:
    """On whatever inputs are loaded. The outputs are not judged."""
    sizes = [tensor.stored_bytes for tensor in contender.loaded.case.problem.inputs.values()]
    if isinstance(contender.backend, UsersBackend):
        return _launch_guarded(contender, ARRAY_ALIGNMENT)
    # To end at a page, an input must start where it may, and compiled code is promised better. If
    # it relies on that, only a child process dies.
    name = contender.record.backend, contender.record.build
    if name not in _cannot_fork and any(size % ALIGNMENT for size in sizes):
        with suppress(ChildProcessError):
            return _launch_guarded(contender, 1)
        _cannot_fork.add(name)
    return _launch_guarded(contender, ALIGNMENT)


def _launch_guarded(contender: Contender, alignment: int) -> Finding | None:
    buffers, arguments = contender.loaded.buffers, contender.planned.arguments(0)
    inputs: dict[Role, _Guarded] = {
        role: _Guarded(arguments.data[role], tensor.stored_bytes, alignment)
        for role, tensor in buffers.problem.inputs.items()
    }
    data = {**arguments.data, **{role: each.address for role, each in inputs.items()}}
    finished = False
    with suppress(Unsupported), contender.attempt("launching beside guard pages"):
        launch = contender.plan.bind(replace(arguments, data=data, owner=(arguments.owner, inputs)))
        if alignment == 1:
            patience_s = (
                CHILD_PATIENCE_S + CHILD_PATIENCE_LAUNCHES * contender.planned.estimate_us / 1e6
            )
            finished = _run_in_child(launch, min(patience_s, contender.timeout_s / 2))
        else:
            finished = _run_here(launch)
    touched = [(role, where) for role, each in inputs.items() if (where := each.touched())]
    for role, where in touched:
        return Finding(
            f"it reads {where} of {role.name}. The value may go unused, but the read can crash "
            "where the array lies at the edge of mapped memory"
        )
    if alignment == 1 and not finished:
        raise ChildProcessError
    return None


def _run_here(launch: Launch) -> bool:
    with suppress(Exception):  # such as a complaint about alignment; other launches are judged
        launch()
        return True
    return False


def _run_in_child(launch: Launch, patience_s: float) -> bool:
    """Whether it finished."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of our other threads: the child may hang, and is killed
        try:
            child = os.fork()
        except OSError:
            return False
    if not child:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(patience_s) + 2)  # should the parent die first
            # GNU OpenMP would wait for this thread's team, which a fork leaves behind.
            thread = threading.Thread(target=lambda: os._exit(not _run_here(launch)))
            thread.start()
            thread.join()
        finally:
            os._exit(1)
    deadline, status = time.monotonic() + patience_s, None
    try:
        while status is None and time.monotonic() < deadline:
            time.sleep(POLL_S)
            ended, code = os.waitpid(child, os.WNOHANG)
            status = code if ended else None
    except ChildProcessError:  # our caller ignores SIGCHLD, so the child is gone without a status
        status = 1
    finally:
        if status is None:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return status == 0
