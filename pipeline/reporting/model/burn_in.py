"""One verdict for each device that was burned in."""

from dataclasses import dataclass

from pipeline.durations import duration_text
from pipeline.records.results import FAILED
from pipeline.records.soak import BurnIn
from pipeline.reporting import wording
from pipeline.reporting.model.labels import NamedResult, describe, grouped, unit
from pipeline.reporting.model.tables import VERDICT, Table


@dataclass(frozen=True)
class BurnedDevice:
    name: str
    model: str
    entries: list[NamedResult]  # those that a burn-in was asked of

    @property
    def cases(self) -> list[list[NamedResult]]:
        """The backends that shared each burn-in, and with it its sensor readings."""
        burned = (entry for entry in self.entries if entry.row.soak)
        return list(grouped(burned, lambda entry: (entry.row.case, entry.row.measured_at)).values())

    @property
    def burn_ins(self) -> list[BurnIn]:
        return [entry.row.soak for entry in self.entries if entry.row.soak]

    @property
    def verdict(self) -> str:
        if any(entry.row.status in FAILED for entry in self.entries):
            return "failed"
        if not self.burn_ins:
            return "untested"
        return "passed" if all(each.finished for each in self.burn_ins) else "unfinished"

    @property
    def doubts(self) -> list[str]:
        """What a pass does not cover, and what was seen that fails nothing."""
        shared = [case[0].row.soak for case in self.cases if case[0].row.soak]
        found = []
        if unread := dict.fromkeys(name for each in shared for name in each.unread):
            found.append(f"could not read: {', '.join(unread)}")
        if corrected := sum(each.ecc_corrected or 0 for each in shared):
            found.append(wording.counted(corrected, "corrected ECC error"))
        if xids := sorted({xid for each in shared for xid in each.xids or []}):
            found.append(f"Xid {', '.join(map(str, xids))}")
        if reasons := sorted({reason for each in shared for reason in each.throttle}):
            found.append(f"throttled by: {', '.join(reasons)}")
        if loose := [e.backend for e in self.entries if e.row.soak and not e.row.soak.compared]:
            found.append(f"only spot-checked: {wording.some(loose)}")
        return found

    @property
    def findings(self) -> list[str]:
        failed = [_fault(entry) for entry in self.entries if entry.row.status in FAILED]
        return [*failed, self._totals(), *self.doubts]

    def __str__(self) -> str:
        return f"{self.name} ({self.model}): {self.verdict}. {'; '.join(self.findings)}"

    def _totals(self) -> str:
        if not (burn_ins := self.burn_ins):
            return "no backend got as far as the burn-in"
        elapsed_s = sum(case[0].row.soak.elapsed_s for case in self.cases if case[0].row.soak)
        launches, wrong = (sum(getattr(e, n) for e in burn_ins) for n in ("launches", "mismatches"))
        parts = [
            f"{duration_text(round(elapsed_s, 1))} under load",
            f"{wrong:,} of {launches:,} launches wrong",
            f"{wording.percent(max(each.memory_share for each in burn_ins))} of the memory used",
        ]
        degrees = [each.hottest_c for each in burn_ins if each.hottest_c is not None]
        return ", ".join([*parts, f"up to {max(degrees):.0f} °C"] if degrees else parts)


def _fault(entry: NamedResult) -> str:
    soak = entry.row.soak
    return f"{entry.backend}: {soak.faults[0] if soak and soak.faults else entry.row.status}"


def burned_devices(entries: list[NamedResult]) -> list[BurnedDevice]:
    """Those that did not pass come first."""
    asked = (entry for entry in entries if entry.row.soak_s)
    by_device = grouped(asked, lambda entry: (unit(entry.row), entry.row.device or entry.row.hw))
    devices = [BurnedDevice(*key, own) for key, own in by_device.items()]
    return sorted(devices, key=lambda each: (each.verdict == "passed", each.verdict, each.name))


def burn_in_table(device: BurnedDevice) -> Table:
    headers = ["result", VERDICT, "launches", "mismatches", "wrong bits", "suspect SM"]
    headers += ["TFLOP/s", "slowdown", "memory"]
    lines = [
        [
            *(f"{entry.backend} on {describe(entry.row)}", entry.row.status, f"{soak.launches:,}"),
            wording.BLANK if entry.row.mismatches is None else f"{soak.mismatches:,}",
            ", ".join(map(str, soak.bits)) or wording.BLANK,
            wording.BLANK if soak.suspect_sm is None else str(soak.suspect_sm),
            wording.figure(soak.tflops),
            f"{wording.factor(soak.slowdown)}×" if soak.slowdown else wording.BLANK,
            wording.percent(soak.memory_share),
        ]
        for entry in device.entries
        if (soak := entry.row.soak)
    ]
    return Table(headers, "<<>><>>>>", lines)
