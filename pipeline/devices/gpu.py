"""A GPU of either vendor, over its driver and the kernels of kernels/harness/."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from pipeline import KERNELS
from pipeline.compiler.cache import build_code_object
from pipeline.devices.base import MARKS, GateBypassed, Launching, State, Step
from pipeline.devices.cpu import host_bytes
from pipeline.devices.driver import Driver
from pipeline.errors import Unsupported, UsageError
from pipeline.formats import FORMATS
from pipeline.problem import Tensor
from pipeline.problem.tensors import ceil_div
from pipeline.records.device import DeviceInfo

THREADS = 256
MOST_CHECKSUMS = 4096
GATE_TIMEOUT_NS = 300_000_000
PINNED_AND_MAPPED = 0x3
CAPTURE_RELAXED = 2
RECORD_OUTSIDE_GRAPH = 0x1


class Vendor(Protocol):
    """The little that differs between vendors once the driver is loaded."""

    language: str  # the key of TOOLCHAINS that compiles for it

    def state(self) -> State | None: ...

    def range(self, name: str) -> AbstractContextManager[object]: ...

    def set_profiling(self, on: bool) -> None: ...


class Gpu:
    def __init__(self, driver: Driver, ordinal: int, info: DeviceInfo, vendor: Vendor) -> None:
        self.driver, self.ordinal, self.info, self.vendor = driver, ordinal, info, vendor
        # The primary context is the one that the runtime API, torch and numba use too.
        handle = driver.get("device", ordinal, kind=ctypes.c_int)
        self._context = driver.get("context_retain", handle)
        self.activate()
        # A blocking stream, so that a kernel launched on the default stream is timed in full.
        self.stream: int = driver.get("stream_create", 0)
        self._capturing = False

    def activate(self) -> None:
        self.driver.call("context_set", self._context)

    def free_bytes(self) -> int:
        return int(self.driver.get("memory_info", ctypes.byref(ctypes.c_size_t())))

    def allocate(self, size_bytes: int) -> int:
        return int(self.driver.get("allocate", size_bytes))

    def free(self, address: int) -> None:
        self.driver.call("free", address)

    def pinned(self, size_bytes: int) -> np.ndarray:
        """Host memory that the GPU reaches at the same address. It lasts as long as the worker."""
        address = self.driver.get("allocate_pinned", size_bytes, PINNED_AND_MAPPED)
        return host_bytes(address, size_bytes)

    def upload(self, address: int, source: np.ndarray) -> None:
        self.driver.call("upload", address, source.ctypes.data, source.nbytes, self.stream)
        self.driver.call("stream_synchronize", self.stream)

    def download(self, address: int, size_bytes: int) -> np.ndarray:
        target = np.empty(size_bytes, np.uint8)
        self.download_into(target, address)
        return target

    def download_into(self, target: np.ndarray, address: int) -> None:
        self.driver.call("download", target.ctypes.data, address, target.nbytes, self.stream)
        self.driver.call("stream_synchronize", self.stream)

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        self.driver.call("fill", address, byte, size_bytes, self.stream)

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        self.driver.call("copy", target, source, size_bytes, self.stream)

    def load(self, image: bytes) -> int:
        """A module from a code object or from PTX text."""
        return int(self.driver.get("module_load", image + b"\0"))

    def launch(
        self, module: int, name: str, grid: tuple[int, int], threads: int, *arguments: Any
    ) -> None:
        """Integer arguments go as 64 bits; give any other as a ctypes value."""
        function = self.driver.get("module_function", module, name.encode())
        values = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self.driver.call("launch", function, *grid, 1, threads, 1, 1, 0, self.stream, pointers, 0)

    @cached_property
    def harness(self) -> int:
        source = KERNELS / "harness" / "harness.cu"
        try:
            built = build_code_object(source, self.info.arch, self.vendor.language)
        except Unsupported as error:
            raise UsageError(f"Measuring on a GPU needs its compiler, and {error}.") from error
        return self.load(built.path.read_bytes())

    def negate_columns(self, address: int, tensor: Tensor, mask: int) -> None:
        blocks = min(ceil_div(tensor.batch * tensor.rows, THREADS), 1024)
        shape = (tensor.batch, tensor.rows, min(tensor.cols, 32), *tensor.strides)
        format = FORMATS[tensor.format]
        arguments = (address, *shape, format.abi_code, format.bits, mask)
        self.launch(self.harness, "negate_columns", (blocks, 1), THREADS, *arguments)

    @cached_property
    def _sums(self) -> int:
        return self.allocate(8 * (MOST_CHECKSUMS + 1))

    def checksum(self, address: int, slot_bytes: int, slots: int, index: int) -> None:
        sums = self._sums + 8 * index
        self.fill(sums, 0, 8 * slots)
        blocks = min(ceil_div(slot_bytes, 64 * THREADS), ceil_div(8 * self.info.cores, slots))
        self.launch(self.harness, "checksum", (blocks, slots), THREADS, address, slot_bytes, sums)

    def checksums(self, count: int) -> list[int]:
        return list(self.download(self._sums, 8 * count).view(np.uint64).tolist())

    @cached_property
    def _flush_buffer(self) -> tuple[int, int]:
        size_bytes = 256 * ceil_div(2 * self.info.cache_bytes, 256)
        address = self.allocate(size_bytes)
        self.fill(address, 0, size_bytes)
        return address, size_bytes

    def flush_cache(self) -> None:
        # By reading: writing would leave dirty lines for the timed kernel to write back.
        self.checksum(*self._flush_buffer, 1, MOST_CHECKSUMS)

    @cached_property
    def _events(self) -> list[int]:
        return [self.driver.get("event_create", 0) for _ in range(MARKS)]

    def mark(self, index: int) -> None:
        flags = RECORD_OUTSIDE_GRAPH if self._capturing else 0
        self.driver.call("event_record", self._events[index], self.stream, flags)

    def elapsed_us(self, first: int = 0) -> float:
        events = self._events[first : first + 2]
        return 1000 * float(self.driver.get("event_elapsed_ms", *events, kind=ctypes.c_float))

    def sequence(self, steps: Sequence[Step], launching: Launching) -> Step:
        # None of these can be made inside a capture or behind the gate.
        _ = self.harness, self._sums, self._flush_buffer, self._events, self._gate

        def direct() -> None:
            for step in steps:
                step()

        if launching == "graph":
            return self._record(direct)
        return (lambda: self._behind_gate(direct)) if launching == "gate" else direct

    def _record(self, enqueue: Step) -> Step:
        driver, graph = self.driver, ctypes.c_void_p()
        driver.call("capture_begin", self.stream, CAPTURE_RELAXED)
        self._capturing = True
        try:
            enqueue()
        finally:
            self._capturing = False
            driver.call("capture_end", self.stream, ctypes.byref(graph))
        executable = driver.get("graph_instantiate", graph, 0)
        driver.call("graph_destroy", graph)

        def replay() -> None:
            driver.call("graph_launch", executable, self.stream)

        weakref.finalize(replay, driver.call, "graph_exec_destroy", executable).atexit = False
        return replay

    @cached_property
    def _gate(self) -> np.ndarray:
        """Two words that the gate kernel shares with us: open, and timed out."""
        return self.pinned(8).view(np.uint32)

    def _behind_gate(self, enqueue: Step) -> None:
        self.driver.call("stream_synchronize", self.stream)
        self._gate[:] = 0
        self.launch(self.harness, "gate", (1, 1), 1, self._gate.ctypes.data, GATE_TIMEOUT_NS)
        try:
            enqueue()
        finally:
            self._gate[0] = 1
        if self._gate[1]:
            raise GateBypassed

    def synchronize(self) -> None:
        self.driver.call("context_synchronize")

    def state(self) -> State | None:
        return self.vendor.state()

    def range(self, name: str) -> AbstractContextManager[object]:
        return self.vendor.range(name)

    @contextmanager
    def profiled(self) -> Iterator[None]:
        self.vendor.set_profiling(True)
        try:
            yield
        finally:
            self.vendor.set_profiling(False)
