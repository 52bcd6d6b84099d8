"""AMD's side of a GPU: the HIP runtime, its facts, hwmon telemetry and ROCTx ranges."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from pipeline.compiler.hip import rocm_folder
from pipeline.devices.base import State
from pipeline.devices.driver import Driver
from pipeline.devices.gpu import Gpu
from pipeline.records.device import DeviceInfo

LIBRARY = "libamdhip64.so"
ROCTX_LIBRARY = "librocprofiler-sdk-roctx.so"  # the older libroctx64 cannot pause a profiler
PCI_DEVICES = Path("/sys/bus/pci/devices")

HIP_SYMBOLS = {
    "init": "hipInit",
    "error_text": "hipDrvGetErrorString",
    "driver_version": "hipRuntimeGetVersion",
    "device_count": "hipGetDeviceCount",
    "device": "hipDeviceGet",
    "device_name": "hipDeviceGetName",
    "device_attribute": "hipDeviceGetAttribute",
    "device_properties": "hipGetDevicePropertiesR0600",
    "device_memory": "hipDeviceTotalMem",
    "device_pci_address": "hipDeviceGetPCIBusId",
    "device_set": "hipSetDevice",
    "context_retain": "hipDevicePrimaryCtxRetain",
    "context_set": "hipCtxSetCurrent",
    "context_synchronize": "hipDeviceSynchronize",
    "memory_info": "hipMemGetInfo",
    "allocate": "hipMalloc",
    "free": "hipFree",
    "allocate_pinned": "hipHostMalloc",
    "upload": "hipMemcpyHtoDAsync",
    "download": "hipMemcpyDtoHAsync",
    "copy": "hipMemcpyDtoDAsync",
    "fill": "hipMemsetD8Async",
    "stream_create": "hipStreamCreateWithFlags",
    "stream_synchronize": "hipStreamSynchronize",
    "capture_begin": "hipStreamBeginCapture",
    "capture_end": "hipStreamEndCapture",
    "graph_instantiate": "hipGraphInstantiateWithFlags",
    "graph_launch": "hipGraphLaunch",
    "graph_destroy": "hipGraphDestroy",
    "graph_exec_destroy": "hipGraphExecDestroy",
    "event_create": "hipEventCreateWithFlags",
    "event_record": "hipEventRecordWithFlags",
    "event_synchronize": "hipEventSynchronize",
    "event_elapsed_ms": "hipEventElapsedTime",
    "module_load": "hipModuleLoadData",
    "module_function": "hipModuleGetFunction",
    "launch": "hipModuleLaunchKernel",
}

# hipDeviceAttribute_t
CLOCK_KHZ, MULTIPROCESSORS = 5, 63

# In hipDeviceProp_tR0600, whose layout its name fixes. No attribute gives the architecture.
PROPERTIES_BYTES, ARCHITECTURE_OFFSET = 1472, 1160

# HIP reports the L2, but the last level is the Infinity Cache. No other card has more than 128 MiB.
LAST_CACHE_MIB = {"gfx942": 256, "gfx950": 256, "gfx1200": 32, "gfx1201": 64}
OTHER_LAST_CACHE_MIB = 128

ALL_THREADS = ctypes.c_uint64(0)


def _find_library(name: str) -> str:
    """torch's wheels bring their own ROCm, and the baseline must share a runtime with the rest."""
    packages = filter(None, map(find_spec, ("torch", "_rocm_sdk_core")))
    roots = [Path(root) for each in packages for root in each.submodule_search_locations or ()]
    found = (path for root in (*roots, rocm_folder()) for path in sorted(root.glob(f"lib/{name}*")))
    return str(next(found, name))


def _read_first(folder: Path, *patterns: str) -> str | None:
    """Which files amdgpu offers depends on the card, and a container may hide them all."""
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        with suppress(OSError):
            return path.read_text().strip()
    return None


class Amd:
    language = ".hip"

    def __init__(self, pci_address: str) -> None:
        self._folder = PCI_DEVICES / pci_address
        self._roctx: ctypes.CDLL | None = None
        with suppress(OSError):  # it comes with the profiler, so without it nobody is listening
            self._roctx = ctypes.CDLL(_find_library(ROCTX_LIBRARY))
        self.set_profiling(False)
        limit_uw = _read_first(self._folder, "hwmon/*/power1_cap")
        versions = {
            "driver": _read_first(self._folder, "driver/module/version"),
            "vbios": _read_first(self._folder, "vbios_version"),
            "power_limit_w": limit_uw and str(int(limit_uw) // 10**6),
        }
        self.versions = {name: value for name, value in versions.items() if value}

    def state(self) -> State | None:
        clock_hz = _read_first(self._folder, "hwmon/*/freq1_input")
        power_uw = _read_first(self._folder, "hwmon/*/power1_input", "hwmon/*/power1_average")
        return State(int(clock_hz) // 10**6, int(power_uw or 0) / 1e6) if clock_hz else None

    @contextmanager
    def range(self, name: str) -> Iterator[None]:
        self._annotate("roctxRangePushA", name.encode())
        try:
            yield
        finally:
            self._annotate("roctxRangePop")

    def set_profiling(self, on: bool) -> None:
        self._annotate("roctxProfilerResume" if on else "roctxProfilerPause", ALL_THREADS)

    def _annotate(self, function: str, *arguments: object) -> None:
        if self._roctx:
            getattr(self._roctx, function)(*arguments)


def load_driver(library: str | None = None) -> Driver:
    """Raises OSError or KernelError where there is no runtime or no GPU."""
    path = library or _find_library(LIBRARY)
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # compiled kernels find their HIP calls here
    driver = Driver(path, HIP_SYMBOLS)
    driver.call("init", 0)
    return driver


def _architecture(driver: Driver, handle: int) -> str:
    properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
    driver.call("device_properties", properties, handle)
    target = ctypes.string_at(ctypes.addressof(properties) + ARCHITECTURE_OFFSET).decode()
    return target.partition(":")[0]  # gfx942:sramecc+:xnack-


def open_gpu(driver: Driver, ordinal: int) -> Gpu:
    driver.call("device_set", ordinal)  # HIP's contexts are deprecated, and this is what counts
    handle = driver.get("device", ordinal, kind=ctypes.c_int)
    pci_address = driver.text("device_pci_address", handle).lower()
    vendor = Amd(pci_address)
    arch = _architecture(driver, handle)
    version = driver.get("driver_version", kind=ctypes.c_int)
    clock_khz, cores = (
        driver.get("device_attribute", number, handle, kind=ctypes.c_int)
        for number in (CLOCK_KHZ, MULTIPROCESSORS)
    )
    info = DeviceInfo(
        kind="hip",
        name=driver.text("device_name", handle) or arch,
        id=pci_address,
        host=platform.node(),
        arch=arch,
        cores=cores,
        memory_bytes=driver.get("device_memory", handle),
        cache_bytes=LAST_CACHE_MIB.get(arch, OTHER_LAST_CACHE_MIB) << 20,
        max_clock_mhz=clock_khz // 1000,
        count=driver.get("device_count", kind=ctypes.c_int),
        versions={"hip": f"{version // 10**7}.{version // 10**5 % 100}"} | vendor.versions,
    )
    return Gpu(driver, ordinal, info, vendor)
