"""A device's sensors and error counts, read without opening it.

They can thus be read beside a worker, and after a fault has taken the worker with it.
"""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from statistics import mean
from typing import Any, Protocol

import psutil

from pipeline.devices import hip
from pipeline.devices.cuda import THROTTLE_REASONS
from pipeline.records.device import DeviceInfo
from pipeline.records.soak import Health

SYSFS = Path("/sys")
PROCESSOR_CHIPS = ("coretemp", "k10temp", "zenpower", "cpu_thermal")
MOST_XIDS_A_READING = 64


class Sensors(Protocol):
    def read(self) -> Health: ...

    def close(self) -> None: ...


def open_sensors(device: DeviceInfo) -> Sensors:
    """Errors from before this call do not count."""
    kinds: dict[str, Callable[[str], Sensors]] = {
        "cuda": NvidiaSensors,
        "hip": AmdSensors,
        "cpu": lambda _: CpuSensors(),
    }
    return kinds[device.kind](device.id)


class _Growth:
    """What a running total has gained since it was last read."""

    def __init__(self, total: Callable[[], int | None]) -> None:
        self._total, self._last = total, total()

    def __call__(self) -> int | None:
        if (now := self._total()) is None:
            return None
        before, self._last = self._last, now
        return None if before is None else max(0, now - before)


def _numbers(paths: Iterable[Path], pattern: str = r"\d+") -> list[int]:
    """One from each file that can be read. A container hides many, and some need root."""
    found = []
    for path in paths:
        with suppress(OSError):
            found += [int(each) for each in re.findall(pattern, path.read_text())[:1]]
    return found


def _total(folder: Path, files: str, pattern: str = r"\d+") -> _Growth:
    paths = list(folder.glob(files))
    return _Growth(lambda: sum(found) if (found := _numbers(paths, pattern)) else None)


class CpuSensors:
    def __init__(self) -> None:
        system = SYSFS / "devices" / "system"
        self._corrected = _total(system, "edac/mc/mc*/ce_count")
        self._uncorrected = _total(system, "edac/mc/mc*/ue_count")
        self._throttled = _total(system, "cpu/cpu*/thermal_throttle/*_throttle_count")
        self._clocks = list(system.glob("cpu/cpufreq/policy*/scaling_cur_freq"))
        zones = (SYSFS / "class" / "powercap").glob("intel-rapl:?/name")
        packages = [zone for zone in zones if _numbers([zone], r"package-(\d+)")]
        self._energies = [_total(zone.parent, "energy_uj") for zone in packages]
        self._read_at = time.monotonic()

    def read(self) -> Health:
        before, self._read_at = self._read_at, time.monotonic()
        spent_uj = [energy() or 0 for energy in self._energies]  # 0 where a counter wrapped round
        has_power = spent_uj and all(spent_uj)
        clocks_khz, throttled = _numbers(self._clocks), self._throttled()
        chips = psutil.sensors_temperatures()
        degrees = [each.current for name in PROCESSOR_CHIPS for each in chips.get(name, [])]
        return Health(
            clock_mhz=mean(clocks_khz) / 1000 if clocks_khz else None,
            power_w=sum(spent_uj) / 1e6 / (self._read_at - before) if has_power else None,
            temperature_c=max(degrees, default=None),
            throttle=None if throttled is None else ["hardware thermal"] if throttled else [],
            ecc_corrected=self._corrected(),
            ecc_uncorrected=self._uncorrected(),
        )

    def close(self) -> None:
        """It holds nothing open."""


class AmdSensors:
    def __init__(self, pci_address: str) -> None:
        self._folder = hip.PCI_DEVICES / pci_address
        self._corrected = _total(self._folder, "ras/*_err_count", r"\bce: (\d+)")
        self._uncorrected = _total(self._folder, "ras/*_err_count", r"\bue: (\d+)")

    def read(self) -> Health:
        def largest(files: str, unit: float) -> float | None:
            found = _numbers(self._folder.glob(f"hwmon/*/{files}"))
            return max(found) / unit if found else None

        return Health(
            clock_mhz=largest("freq1_input", 1e6),
            power_w=largest("power1_input", 1e6) or largest("power1_average", 1e6),
            temperature_c=largest("temp*_input", 1e3),
            ecc_corrected=self._corrected(),
            ecc_uncorrected=self._uncorrected(),
        )

    def close(self) -> None:
        """It holds nothing open."""


class NvidiaSensors:
    """Each is asked by itself: a consumer card has no ECC, and a container may refuse events."""

    def __init__(self, pci_address: str) -> None:
        self._nvml: Any = None
        self._handle: Any = None
        self._events: Any = None
        with suppress(ImportError):  # a CUDA layer on another vendor's card needs no NVML
            import pynvml

            self._nvml = pynvml
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_address)
                events = pynvml.nvmlEventSetCreate()
                xid = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(self._handle, xid, events)
                self._events = events
        self._corrected = _Growth(lambda: self._errors("NVML_MEMORY_ERROR_TYPE_CORRECTED"))
        self._uncorrected = _Growth(lambda: self._errors("NVML_MEMORY_ERROR_TYPE_UNCORRECTED"))

    def read(self) -> Health:
        power_mw = self._ask("nvmlDeviceGetPowerUsage")
        reasons = self._ask("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:  # its name before driver 535
            reasons = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons")
        named = [name for bit, name in THROTTLE_REASONS.items() if (reasons or 0) & bit]
        return Health(
            clock_mhz=self._ask("nvmlDeviceGetClockInfo", "NVML_CLOCK_SM"),
            power_w=None if power_mw is None else power_mw / 1000,
            temperature_c=self._ask("nvmlDeviceGetTemperature", "NVML_TEMPERATURE_GPU"),
            throttle=None if reasons is None else named,
            ecc_corrected=self._corrected(),
            ecc_uncorrected=self._uncorrected(),
            xids=self._new_xids(),
        )

    def close(self) -> None:
        if self._events is not None:
            with suppress(self._nvml.NVMLError):
                self._nvml.nvmlEventSetFree(self._events)

    def _ask(self, function: str, *constants: str) -> int | None:
        if self._handle is None:
            return None
        arguments = (getattr(self._nvml, name) for name in constants)
        try:
            return int(getattr(self._nvml, function)(self._handle, *arguments))
        except self._nvml.NVMLError:
            return None

    def _errors(self, kind: str) -> int | None:
        return self._ask("nvmlDeviceGetTotalEccErrors", kind, "NVML_VOLATILE_ECC")

    def _new_xids(self) -> list[int] | None:
        if self._events is None:
            return None
        xids: list[int] = []
        try:
            while len(xids) < MOST_XIDS_A_READING:
                xids.append(int(self._nvml.nvmlEventSetWait(self._events, 0).eventData))
        except self._nvml.NVMLError as error:
            if not xids and error.value != self._nvml.NVML_ERROR_TIMEOUT:
                return None
        return xids
