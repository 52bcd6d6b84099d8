"""Which device is slow or wrong against others of its model."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import median, median_low

from pipeline.records.results import FAILED, ProbeResult, Result, Row
from pipeline.reporting import wording
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import describe, grouped, unit

# Healthy GPUs of one model differ by a few per cent, and hosts' CPUs by what else they run.
SLOW_GPU = 0.045
SLOW_CPU = 0.25
# Weak memory shows only in the shapes that it bounds, so a minority is enough.
SLOW_SHARE = 0.25


@dataclass
class Member:
    """One device, on the work that it shares with its fellows."""

    name: str
    model: str
    shared: int = 0
    ratios: list[float] = field(default_factory=list)  # its time over the fleet's median
    slow: list[float] = field(default_factory=list)  # the ratios beyond the allowance
    wrong: list[Row] = field(default_factory=list)  # failed here and passed elsewhere

    @property
    def is_slow(self) -> bool:
        return bool(self.slow) and len(self.slow) >= SLOW_SHARE * len(self.ratios)

    @property
    def findings(self) -> list[str]:
        found = []
        if self.wrong:
            which = wording.some([f"{_work_name(row)}: {row.status}" for row in self.wrong])
            found.append(
                f"{self.name} ({self.model}) is wrong: it fails "
                f"{wording.counted(len(self.wrong), 'result')} that its fellows pass ({which})."
            )
        if self.is_slow:
            found.append(
                f"{self.name} ({self.model}) is slow: it takes {median(self.slow) - 1:.0%} longer "
                f"than its fellows on {len(self.slow):,} of "
                f"{wording.counted(len(self.ratios), 'result')}."
            )
        return found


def survey(rows: list[Row]) -> list[Member]:
    """Every device that ran the same work as another of its model, suspects first."""
    members: dict[tuple[str, str], Member] = {}
    for same in grouped(rows, _work).values():
        if len({unit(row) for row in same}) < 2:
            continue
        passed_on = {unit(row) for row in same if row.status == "ok"}
        times_us = [row.time_us for row in same if isinstance(row, Result) and row.time_us]
        usual_us = median_low(times_us) if len(times_us) > 1 else None
        for row in same:
            key = (unit(row), row.device or row.hw)
            member = members.setdefault(key, Member(*key))
            member.shared += 1
            if row.status in FAILED and passed_on - {member.name}:
                member.wrong.append(row)
            if isinstance(row, Result) and row.time_us and usual_us:
                ratio = row.time_us / usual_us
                member.ratios.append(ratio)
                allowance = max(SLOW_CPU if row.hw == "cpu" else SLOW_GPU, row.spread or 0)
                if ratio - 1 > allowance and not is_disturbed(row):
                    member.slow.append(ratio)
    return sorted(members.values(), key=lambda m: (not m.wrong, not m.is_slow, m.model, m.name))


def _work(row: Row) -> Hashable:
    model = row.device or row.hw
    if isinstance(row, ProbeResult):
        return model, row.probe, row.instruction
    return model, row.backend, row.case, row.timing, row.statistic, *row.options.items()


def _work_name(row: Row) -> str:
    return row.instruction if isinstance(row, ProbeResult) else f"{row.backend} on {describe(row)}"
