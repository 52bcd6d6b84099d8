"""What the timer and the backends need of a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from pipeline.problem import Tensor
from pipeline.records.device import DeviceInfo

ALIGNMENT = 256  # of every pointer that a kernel is given
MARKS = 4  # a start and an end for each of two batches in flight

Step = Callable[[], object]

# How steps reach a GPU without Python's dispatch between them: replayed from a graph, or queued
# behind a kernel that holds the stream. "direct" just calls them.
Launching = Literal["graph", "gate", "direct"]


@dataclass(frozen=True)
class State:
    clock_mhz: int
    power_w: float
    throttle: list[str] = field(default_factory=list)


class GateBypassed(Exception):
    """A step waited for the held stream, so these steps cannot be queued behind a gate."""


class Device(Protocol):
    """Addresses are plain integers. All work is ordered on the one stream."""

    info: DeviceInfo
    ordinal: int
    stream: int

    def activate(self) -> None:
        """Make the device usable from the calling thread."""

    def free_bytes(self) -> int: ...

    def allocate(self, size_bytes: int) -> int:
        """Aligned to 256 bytes. Raises MemoryError."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, source: np.ndarray) -> None: ...

    def download(self, address: int, size_bytes: int) -> np.ndarray: ...

    def fill(self, address: int, byte: int, size_bytes: int) -> None: ...

    def copy(self, target: int, source: int, size_bytes: int) -> None: ...

    def negate_columns(self, address: int, tensor: Tensor, mask: int) -> None:
        """Negate each of the first 32 columns whose bit is set in `mask`."""

    def checksum(self, address: int, slot_bytes: int, slots: int, index: int) -> None:
        """Enqueue a 64-bit hash of each slot, to be kept from position `index` on."""

    def checksums(self, count: int) -> list[int]:
        """Wait for the stream, and no other, then return the first `count` kept hashes."""

    def flush_cache(self) -> None: ...

    def mark(self, index: int) -> None:
        """Enqueue one of the MARKS readings of the device's clock."""

    def elapsed_us(self, first: int = 0) -> float:
        """From that reading to the next."""

    def sequence(self, steps: Sequence[Step], launching: Launching) -> Step:
        """One step that enqueues them all."""

    def synchronize(self) -> None:
        """Wait until nothing runs on the device, on any stream or thread."""

    def state(self) -> State | None: ...

    def range(self, name: str) -> AbstractContextManager[object]:
        """Name the launches inside for a profiler."""

    def profiled(self) -> AbstractContextManager[object]:
        """Let an attached profiler record the launches inside, and no others."""
