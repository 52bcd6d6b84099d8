"""What the worker is about to do, in memory that its supervisor shares.

A message for every launch would wake the supervisor while a CPU kernel is being timed.
"""

import json
import math
import mmap
import os
import struct
import time
from dataclasses import dataclass

SIZE_BYTES = 4096
SAVED_MEANWHILE = "saved meanwhile"  # the state of no file, so the case is measured again
_LAYOUT = struct.Struct("dd1024s1024s")


@dataclass(frozen=True)
class Activity:
    began: float  # tells it from the next step of the same name
    limit_s: float
    backend: str  # empty while the worker does its own work
    step: str


class ActivityBoard:
    def __init__(self, descriptor: int = -1) -> None:
        self._descriptor, self.is_watched = descriptor, descriptor >= 0
        self._memory = mmap.mmap(descriptor, SIZE_BYTES)

    def post(self, backend: str, step: str, limit_s: float = math.inf) -> None:
        # Not pack_into, which clears the memory first: a reader would see a limit of 0.
        packed = _LAYOUT.pack(time.monotonic(), limit_s, backend.encode(), step.encode())
        self._memory[: _LAYOUT.size] = packed

    def read(self) -> Activity:
        began, limit_s, *texts = _LAYOUT.unpack_from(self._memory)
        backend, step = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
        return Activity(began, limit_s, backend, step)

    def post_file(self, path: str, state: str | None) -> None:
        """A kernel has loaded it. It goes behind the activity, where it outlives a crash."""
        line = json.dumps([path, state]).encode() + b"\n"
        os.pwrite(self._descriptor, line, os.fstat(self._descriptor).st_size)

    def take_files(self) -> dict[str, str]:
        """The state of each file posted since the last call."""
        posted = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, SIZE_BYTES)
        os.ftruncate(self._descriptor, SIZE_BYTES)
        files: dict[str, str] = {}
        for path, state in map(json.loads, posted.split(b"\n")[:-1]):
            if state is None:
                files.pop(path, None)
            elif files.setdefault(path, state) != state:
                files[path] = SAVED_MEANWHILE
        return files
