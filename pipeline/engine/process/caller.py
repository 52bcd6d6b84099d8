"""Running the engine in the caller's own process: quick to start, and with no time limits."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate

import numpy as np

from pipeline.backends.views import lend_stream_to_torch
from pipeline.devices.base import Device
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.engine.process.activity import ActivityBoard
from pipeline.engine.process.runner import Answer, Arguments
from pipeline.engine.session import Session
from pipeline.errors import KernelError, UsageError
from pipeline.records.device import DeviceInfo

# Once glibc has freed a block this large it keeps smaller ones in its heap, as a worker is told to.
LARGEST_HEAP_BLOCK_BYTES = (32 << 20) - 8192

_devices: dict[DeviceRequest, Device] = {}  # each has buffers and a stream that last
_one_at_a_time = threading.RLock()


class CallerProcess:
    def __init__(self, request: DeviceRequest) -> None:
        self._request = request
        self._session = Session(request, ActivityBoard())

    @property
    def info(self) -> DeviceInfo:
        return self.call(lambda session: session.device.info)

    def call(
        self,
        function: Callable[Concatenate[Session, Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        with _one_at_a_time, _keeping_torchs_stream():
            if self._request not in _devices:
                _devices[self._request] = open_device(self._request)
                np.empty(LARGEST_HEAP_BLOCK_BYTES, np.uint8)
            device = self._session.device = _devices[self._request]
            try:
                device.activate()
                lend_stream_to_torch(device)
                return function(self._session, *arguments, **keywords)
            except KernelError as error:
                raise UsageError(
                    f"The GPU is unusable in this process since a kernel faulted ({error}). "
                    "Start Python again, and run that kernel with isolate=True."
                ) from error

    def take_output(self) -> str:
        return ""

    def stop(self) -> None:
        self._session.leftovers.close()


class CallerProcesses:
    """A `Runners` for one call of the Python interface."""

    def __init__(self) -> None:
        self._runners: dict[DeviceRequest, CallerProcess] = {}

    def get(self, request: DeviceRequest) -> CallerProcess:
        if request not in self._runners:
            self._runners[request] = CallerProcess(request)
        return self._runners[request]

    def close(self) -> None:
        for runner in self._runners.values():
            runner.stop()


@contextmanager
def _keeping_torchs_stream() -> Iterator[None]:
    def cuda() -> Any:
        torch = sys.modules.get("torch")
        return torch.cuda if torch and torch.cuda.is_initialized() else None

    before = cuda().current_stream() if cuda() else None
    try:
        yield
    finally:
        if cuda():
            cuda().set_stream(before if before is not None else cuda().default_stream())
