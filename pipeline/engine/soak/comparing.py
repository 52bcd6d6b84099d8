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

    def differing(self) -> list[int]:
        """Wait for it, and return the positions of those that differ."""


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

    def differing(self) -> list[int]:
        return self._differing


class _OnGpu:
    def __init__(self, gpu: Gpu, slot_bytes: int, most_slots: int) -> None:
        self._gpu, self._slot_bytes, self._most_slots = gpu, slot_bytes, most_slots
        self._flags = Allocation(gpu, most_slots)
        gpu.fill(self._flags.address, 0, most_slots)
        # The driver loads a kernel at its first launch, which should not be inside a capture.
        gpu.launch(gpu.harness, "compare", (1, 1), THREADS, 0, 0, 0, 0, 0)

    def compare(self, outputs: int, slots: int, expected: int) -> None:
        gpu, size = self._gpu, self._slot_bytes
        blocks = min(ceil_div(size, BYTES_A_THREAD * THREADS), BLOCKS_A_CORE * gpu.info.cores)
        arguments = (outputs, size, slots, expected, self._flags.address)
        gpu.launch(gpu.harness, "compare", (blocks, 1), THREADS, *arguments)

    def differing(self) -> list[int]:
        found = np.flatnonzero(self._gpu.download(self._flags.address, self._most_slots))
        if found.size:
            self._gpu.fill(self._flags.address, 0, self._most_slots)
        return list(found.tolist())
