"""The host's processor as a device. Its "stream" is the calling thread."""

import ctypes
import functools
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from time import perf_counter_ns  # bound now, before any kernel can replace it

import numpy as np
import psutil
import xxhash

from pipeline.devices.base import ALIGNMENT, MARKS, Launching, State, Step
from pipeline.numerics.storage import negate_columns
from pipeline.problem import Tensor
from pipeline.records.device import DeviceInfo

LONGEST_SETTLING_S = 0.25


def host_bytes(address: int, size_bytes: int) -> np.ndarray:
    """A view of host memory."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size_bytes).from_address(address)), np.uint8)


def free_host_bytes() -> int:
    """What this process can still take, within its container's limit if it has one."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    available: int = psutil.virtual_memory().available
    return available if text == "max" else min(available, int(text))


def processor_name() -> str:
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


@functools.cache
def has_bf16_units() -> bool:
    """Such instructions read subnormals as zero, and libraries use them wherever they exist."""
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text()))


def _last_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max((int(size.read_text().strip("K\n")) for size in sizes), default=32768)


class CpuDevice:
    ordinal = stream = 0

    def __init__(self) -> None:
        self.info = DeviceInfo(
            kind="cpu",
            name=processor_name(),
            id="cpu",
            host=platform.node(),
            arch=platform.machine(),
            cores=len(os.sched_getaffinity(0)),
            memory_bytes=psutil.virtual_memory().total,
            cache_bytes=_last_cache_bytes(),
        )
        self._allocations: dict[int, np.ndarray] = {}
        self._checksums: dict[int, int] = {}
        self._marks_ns = [0] * MARKS
        self._flush_buffer: np.ndarray | None = None

    def activate(self) -> None:
        """Every thread can use the processor."""

    def free_bytes(self) -> int:
        return free_host_bytes()

    def allocate(self, size_bytes: int) -> int:
        block = np.empty(size_bytes + ALIGNMENT, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % ALIGNMENT
        self._allocations[address] = block
        return address

    def free(self, address: int) -> None:
        del self._allocations[address]

    def upload(self, address: int, source: np.ndarray) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, address: int, size_bytes: int) -> np.ndarray:
        return host_bytes(address, size_bytes).copy()

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        ctypes.memset(address, byte, size_bytes)

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        ctypes.memmove(target, source, size_bytes)

    def negate_columns(self, address: int, tensor: Tensor, mask: int) -> None:
        negate_columns(host_bytes(address, tensor.stored_bytes), tensor, mask)

    def checksum(self, address: int, slot_bytes: int, slots: int, index: int) -> None:
        # The last launch's first: a thread that outlived it has had the least time to finish.
        for slot in reversed(range(slots)):
            content = host_bytes(address + slot * slot_bytes, slot_bytes)
            self._checksums[index + slot] = xxhash.xxh3_64_intdigest(content.data)

    def checksums(self, count: int) -> list[int]:
        return [self._checksums[index] for index in range(count)]

    def flush_cache(self) -> None:
        if self._flush_buffer is None:
            self._flush_buffer = np.ones(2 * self.info.cache_bytes // 8, np.int64)
        self._flush_buffer.sum()

    def mark(self, index: int) -> None:
        self._marks_ns[index] = perf_counter_ns()

    def elapsed_us(self, first: int = 0) -> float:
        return (self._marks_ns[first + 1] - self._marks_ns[first]) / 1000

    def sequence(self, steps: Sequence[Step], launching: Launching) -> Step:
        def run() -> None:
            for step in steps:
                step()

        return run

    def synchronize(self) -> None:
        """Thread pools spin for a while after a call, and would slow whoever runs next."""
        deadline = time.monotonic() + LONGEST_SETTLING_S
        while runnable_threads() > 1 and time.monotonic() < deadline:
            time.sleep(0.0002)

    def state(self) -> State | None:
        return None

    def range(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()

    def profiled(self) -> AbstractContextManager[object]:
        return nullcontext()


def _of_each_thread(file: str) -> Iterator[bytes]:
    for thread in os.listdir("/proc/self/task"):
        # A thread may end before its file is read.
        with suppress(OSError), open(f"/proc/self/task/{thread}/{file}", "rb", 0) as facts:
            yield facts.read(1024)


def waited_for_cores_s() -> float:
    """How long this process's threads have been ready to run and had no core."""
    return sum(int(counts.split()[1]) for counts in _of_each_thread("schedstat")) / 1e9


def runnable_threads() -> int:
    """Of this process: those on a core or waiting for one, the caller included."""
    return sum(stat.rpartition(b") ")[2].startswith(b"R") for stat in _of_each_thread("stat"))
