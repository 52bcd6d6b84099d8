"""What the worker is about to do, in memory that its supervisor shares.

A message for every launch would wake the supervisor while a CPU kernel is being timed.
"""

import math
import mmap
import struct
import time
from dataclasses import dataclass

SIZE_BYTES = 4096
_LAYOUT = struct.Struct("dd1024s1024s")


@dataclass(frozen=True)
class Activity:
    deadline: float  # on the monotonic clock, which processes share
    limit_s: float
    backend: str  # empty while the worker does its own work
    step: str


class ActivityBoard:
    def __init__(self, descriptor: int = -1) -> None:
        self.is_watched = descriptor >= 0
        self._memory = mmap.mmap(descriptor, SIZE_BYTES)

    def post(self, backend: str, step: str, limit_s: float = math.inf) -> None:
        # Not pack_into, which clears the memory first: a reader would see a deadline of 0.
        packed = _LAYOUT.pack(time.monotonic() + limit_s, limit_s, backend.encode(), step.encode())
        self._memory[: _LAYOUT.size] = packed

    def read(self) -> Activity:
        deadline, limit_s, *texts = _LAYOUT.unpack_from(self._memory)
        backend, step = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
        return Activity(deadline, limit_s, backend, step)
