"""What a burn-in found, as its row holds it. A new field needs a default."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Health:
    """One reading of a device's sensors. None where a sensor could not be read."""

    at_s: float = 0  # of the burn-in
    clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    throttle: list[str] | None = None
    # These three hold what is new since the reading before.
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    xids: list[int] | None = None


@dataclass(frozen=True)
class WrongLaunch:
    """A launch whose output was not the validated one."""

    at_s: float
    what: str  # the first wrong element and its two codes, or what else had changed
    elements: int = 0
    bits: list[int] = field(default_factory=list)  # that differed in any of them; 0 is the lowest
    sms: list[int] = field(default_factory=list)  # that worked on them, if the kernel logs it
    inputs_changed: bool = False  # in memory, since they were written


@dataclass(frozen=True)
class Speed:
    """One backend in one stretch of the burn-in."""

    at_s: float
    tflops: float  # of its launches alone
    mismatches: int


@dataclass(frozen=True, kw_only=True)
class BurnIn:
    length_s: float  # as asked for
    elapsed_s: float  # for all the case's backends together
    finished: bool
    launches: int
    compared: bool  # bit for bit; a kernel that never repeats its bits is only spot-checked
    mismatches: int
    mismatch_rate: float  # for each launch
    last_mismatch_s: float | None
    wrong_launches: list[WrongLaunch]  # the first few
    bits: dict[int, int]  # in how many of the examined launches each bit was wrong
    sms: dict[int, int]  # and each SM had worked on the wrong elements
    suspect_sm: int | None
    tflops: float | None  # over all its turns, the comparisons included
    slowdown: float | None  # a launch's time at the end over that in its best stretch
    memory_bytes: int  # of the inputs that it went through
    memory_share: float  # of the device's
    hottest_c: float | None
    throttle: list[str]
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    xids: list[int] | None
    unread: list[str]  # sensors that never answered
    faults: list[str]  # why it failed; empty if it passed
    speeds: list[Speed]
    health: list[Health]
