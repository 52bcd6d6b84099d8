"""What a burn-in's sensor readings add up to, and which of them fail a device."""

from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from pipeline.records.soak import Health

SENSOR_NAMES = {
    "clock_mhz": "clock",
    "power_w": "power",
    "temperature_c": "temperature",
    "throttle": "throttle reasons",
    "ecc_corrected": "corrected ECC errors",
    "ecc_uncorrected": "uncorrected ECC errors",
    "xids": "Xid events",
}
# In how many readings a reason must show. NVML may also give the last one as a clock changes.
FAILING_THROTTLES = {
    "software thermal": 1,
    "hardware thermal": 1,
    "power brake": 1,
    "hardware slowdown": 2,
}
# Most other Xids report a program's own faults, which may be another process's.
FAILING_XIDS = {
    48: "a double-bit ECC error",
    64: "a row of memory could not be remapped",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    94: "a contained ECC error",
    95: "an uncontained ECC error",
    119: "the GPU's firmware timed out",
    120: "the GPU's firmware failed",
    140: "an unrecovered ECC error",
}


def merged(readings: list[Health]) -> Health:
    """One reading for a stretch of them, which loses no event."""

    def of(name: str, join: Callable[[list[Any]], Any]) -> Any:
        values = [value for each in readings if (value := getattr(each, name)) is not None]
        return join(values) if values else None

    def distinct(lists: list[list[Any]]) -> list[Any]:
        return sorted({item for each in lists for item in each})

    return Health(
        readings[-1].at_s,
        *(of("clock_mhz", median), of("power_w", median), of("temperature_c", max)),
        of("throttle", distinct),
        *(of("ecc_corrected", sum), of("ecc_uncorrected", sum), of("xids", distinct)),
    )


class SensedHealth:
    def __init__(self) -> None:
        self._all = Health()
        self.throttle: Counter[str] = Counter()
        self._first_s: dict[str | int, float] = {}  # of each throttle reason and each Xid

    def add(self, reading: Health) -> None:
        self._all = merged([self._all, reading])
        self.throttle.update(reading.throttle or [])
        for reason in reading.throttle or []:
            self._first_s.setdefault(reason, reading.at_s)
        for xid in reading.xids or []:
            self._first_s.setdefault(xid, reading.at_s)

    @property
    def hottest_c(self) -> float | None:
        return self._all.temperature_c

    @property
    def ecc_corrected(self) -> int | None:
        return self._all.ecc_corrected

    @property
    def ecc_uncorrected(self) -> int | None:
        return self._all.ecc_uncorrected

    @property
    def xids(self) -> list[int] | None:
        return self._all.xids

    def unread(self, kind: str) -> list[str]:
        fields = [name for name in SENSOR_NAMES if name != "xids" or kind == "cuda"]
        return [SENSOR_NAMES[name] for name in fields if getattr(self._all, name) is None]

    def faults(self) -> Iterator[str]:
        if count := self.ecc_uncorrected:
            yield f"the device had {count:,} new uncorrected ECC error{'s' if count > 1 else ''}"
        for reason, fewest in FAILING_THROTTLES.items():
            if self.throttle[reason] >= fewest:
                yield f"the device was throttled ({reason}), first at {self._first_s[reason]:.1f} s"
        for xid in self.xids or []:
            if xid in FAILING_XIDS:
                yield f"Xid {xid} at {self._first_s[xid]:.1f} s: {FAILING_XIDS[xid]}"
