"""A GPU driver through ctypes.

CUDA's driver API and HIP's module API take the same arguments, so one caller serves both. It can
also load any library that implements either, which the vendors' own bindings cannot.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

from pipeline.errors import KernelError

OUT_OF_MEMORY = 2  # in both APIs

# Our name for each call, and its symbol in libcuda.
CUDA_SYMBOLS = {
    "init": "cuInit",
    "error_text": "cuGetErrorString",
    "driver_version": "cuDriverGetVersion",
    "device_count": "cuDeviceGetCount",
    "device": "cuDeviceGet",
    "device_name": "cuDeviceGetName",
    "device_attribute": "cuDeviceGetAttribute",
    "device_memory": "cuDeviceTotalMem_v2",
    "device_pci_address": "cuDeviceGetPCIBusId",
    "context_retain": "cuDevicePrimaryCtxRetain",
    "context_set": "cuCtxSetCurrent",
    "context_synchronize": "cuCtxSynchronize",
    "memory_info": "cuMemGetInfo_v2",
    "allocate": "cuMemAlloc_v2",
    "free": "cuMemFree_v2",
    "allocate_pinned": "cuMemHostAlloc",
    "upload": "cuMemcpyHtoDAsync_v2",
    "download": "cuMemcpyDtoHAsync_v2",
    "copy": "cuMemcpyDtoDAsync_v2",
    "fill": "cuMemsetD8Async",
    "stream_create": "cuStreamCreate",
    "stream_synchronize": "cuStreamSynchronize",
    "capture_begin": "cuStreamBeginCapture_v2",
    "capture_end": "cuStreamEndCapture",
    "graph_instantiate": "cuGraphInstantiateWithFlags",
    "graph_launch": "cuGraphLaunch",
    "graph_destroy": "cuGraphDestroy",
    "graph_exec_destroy": "cuGraphExecDestroy",
    "event_create": "cuEventCreate",
    "event_record": "cuEventRecordWithFlags",
    "event_synchronize": "cuEventSynchronize",
    "event_elapsed_ms": "cuEventElapsedTime",
    "module_load": "cuModuleLoadData",
    "module_function": "cuModuleGetFunction",
    "function_set_attribute": "cuFuncSetAttribute",
    "launch": "cuLaunchKernel",
    "profiler_start": "cuProfilerStart",
    "profiler_stop": "cuProfilerStop",
}


class Driver:
    """Raises OSError if the library cannot be loaded. Symbols are looked up on first use."""

    def __init__(self, library: str, symbols: Mapping[str, str]) -> None:
        self.library = ctypes.CDLL(library)
        self.path = library
        self._symbols = symbols

    def call(self, name: str, *arguments: Any) -> None:
        """Integers go as 64 bits, which a 32-bit parameter reads correctly on every 64-bit ABI."""
        status = self._function(name)(
            *(ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
        )
        if status:
            message = f"{self._symbols[name]}: {self._describe(status)}"
            raise MemoryError(message) if status == OUT_OF_MEMORY else KernelError(message)

    def get(self, name: str, *arguments: Any, kind: Any = ctypes.c_void_p) -> Any:
        """For the many calls that return a value through their first parameter."""
        value = kind()
        self.call(name, ctypes.byref(value), *arguments)
        return value.value or 0

    def text(self, name: str, *arguments: Any) -> str:
        buffer = ctypes.create_string_buffer(256)
        self.call(name, buffer, len(buffer), *arguments)
        return buffer.value.decode(errors="replace")

    def _function(self, name: str) -> Any:
        try:
            return getattr(self.library, self._symbols[name])
        except AttributeError as error:
            raise KernelError(f"{self.path} lacks {self._symbols[name]}") from error

    def _describe(self, status: int) -> str:
        text = ctypes.c_char_p()
        self._function("error_text")(status, ctypes.byref(text))
        return f"{(text.value or b'error').decode(errors='replace')} ({status})"
