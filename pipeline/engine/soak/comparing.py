"""Comparing outputs with the expected bytes, where they lie."""

import ctypes
from typing import Protocol

import numpy as np

from pipeline.devices.base import Device
from pipeline.devices.gpu import THREADS, Gpu
from pipeline.engine.execution.allocation import Allocation
from pipeline.problem.tensors import ceil_div

BYTES_A_THREAD = 16  # as in kernels/harness/harness.cu
BLOCKS_A_CORE = 32


class Comparer(Protocol):
    def compare(self, outputs: int, slots: int, expected: int) -> None:
        """Enqueue the comparison of some neighbouring slots."""

    def send(self) -> None:
        """Enqueue the result's way to the host. Other work may be queued behind it."""

    def differing(self) -> list[int]:
        """Wait for that, and return the positions of those that differ."""


def comparer_for(device: Device, slot_bytes: int, most_slots: int) -> Comparer:
    if isinstance(device, Gpu):
        return _OnGpu(device, slot_bytes, most_slots)
    return _OnCpu(slot_bytes)


class _OnCpu:
    def __init__(self, slot_bytes: int) -> None:
        self._slot_bytes, self._memcmp = slot_bytes, ctypes.CDLL(None).memcmp
        self._memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
        self._differing: list[int] = []

    def compare(self, outputs: int, slots: int, expected: int) -> None:
        size = self._slot_bytes
        self._differing = [
            slot for slot in range(slots) if self._memcmp(outputs + slot * size, expected, size)
        ]

    def send(self) -> None:
        """It is here already."""

    def differing(self) -> list[int]:
        return self._differing


class _OnGpu:
    def __init__(self, gpu: Gpu, slot_bytes: int, most_slots: int) -> None:
        self._gpu, self._slot_bytes, self._most_slots = gpu, slot_bytes, most_slots
        self._flags = Allocation(gpu, most_slots)
        self._received, self._arrived = gpu.pinned(most_slots), gpu.driver.get("event_create", 0)
        gpu.fill(self._flags.address, 0, most_slots)
        # The driver loads a kernel at its first launch, which should not be inside a capture.
        gpu.launch(gpu.harness, "compare", (1, 1), THREADS, 0, 0, 0, 0, 0)

    def compare(self, outputs: int, slots: int, expected: int) -> None:
        gpu, size = self._gpu, self._slot_bytes
        blocks = min(ceil_div(size, BYTES_A_THREAD * THREADS), BLOCKS_A_CORE * gpu.info.cores)
        arguments = (outputs, size, slots, expected, self._flags.address)
        gpu.launch(gpu.harness, "compare", (blocks, 1), THREADS, *arguments)

    def send(self) -> None:
        gpu, flags, count = self._gpu, self._flags.address, self._most_slots
        gpu.driver.call("download", self._received.ctypes.data, flags, count, gpu.stream)
        gpu.driver.call("event_record", self._arrived, gpu.stream, 0)
        gpu.fill(flags, 0, count)

    def differing(self) -> list[int]:
        self._gpu.driver.call("event_synchronize", self._arrived)
        return list(np.flatnonzero(self._received).tolist())
