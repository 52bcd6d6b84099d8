"""What a table has no room for: why rows failed, and how to read the rest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.records.results import FAILED, Failure, ProbeResult, Result, Row
from pipeline.reporting import wording
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import NamedResult, grouped, name_probes, shape

EXAMPLES = 4
PREPARED = "its time leaves out the step that prepares the weights"
BUSY = "its threads waited for cores, so other work or too many threads slowed it"


@dataclass(frozen=True)
class FailureNote:
    """Rows that failed in one way. The details are those of the first."""

    title: str
    row: Row

    @property
    def details(self) -> list[str]:
        if isinstance(self.row, ProbeResult):
            return self.row.differences
        lines = list(_failure_lines(self.row, self.row.failure)) if self.row.failure else []
        kept = self.row.kept_tensors
        if not kept:
            return lines
        place = kept if Path(kept).is_absolute() else f"the run's folder, under {kept}"
        return [*lines, f"Its tensors are kept in {place}"]

    @property
    def reproduce(self) -> str | None:
        return self.row.reproduce if isinstance(self.row, Result) else None


def _failure_lines(row: Result, failure: Failure) -> Iterator[str]:
    """The count and the hint are left out where the reason has given them."""
    reason = row.reason or ""
    if f"{failure.count} of {failure.total}" not in reason.replace(",", ""):
        yield (
            f"{failure.count:,} of {failure.total:,} elements of {failure.tensor.upper()} are "
            f"wrong on the {failure.input_set} inputs"
        )
    for each in failure.examples[:EXAMPLES]:
        place = f"row {each.row}, column {each.col}"
        place = f"batch {each.batch}, {place}" if row.batch > 1 else place
        yield f"{place}: expected {each.expected}, actual {each.actual}"
    if failure.hint and failure.hint not in reason:
        yield f"Hint: {failure.hint}"


def failures(entries: list[NamedResult], probes: list[ProbeResult]) -> list[FailureNote]:
    """Each backend's first failure comes before any backend's second."""
    failed = (entry for entry in entries if entry.row.status in FAILED)
    turns = []
    for own in grouped(failed, lambda entry: entry.backend).values():
        # A wrong output has details of its own; a build fails alike for every case.
        ways = grouped(own, lambda e: (e.row.status, e.row.reason, e.row.failure and e.row.id))
        for turn, same in enumerate(ways.values()):
            title = f"{same[0].backend} on {_cases(same)}"
            turns.append((turn, FailureNote(title, same[0].row)))
    turns.sort(key=lambda pair: pair[0])
    probed = [
        FailureNote(f"{p.probe} {name}", p) for name, p in name_probes(probes) if p.status in FAILED
    ]
    return [note for _, note in turns] + probed


def notes_by_topic(entries: list[NamedResult], probes: list[ProbeResult]) -> dict[str, list[str]]:
    """Lines by topic, each said once for all the cases that it holds for."""
    topics: dict[str, Callable[[Result], str | None]] = {
        "Unsupported": lambda row: row.reason if row.status == "unsupported" else None,
        "Declared precision": lambda row: row.precision,
        "Prepared weights": lambda row: PREPARED if row.prepared and row.time_us else None,
        "Routes": lambda row: row.route,
        "Stand-in baselines (*)": _stand_in,
        "Simulated": lambda row: "ran on a CPU, so it has no speed" if _simulated(row) else None,
        "Not deterministic": lambda row: (
            "repeated runs give different bits" if row.deterministic is False else None
        ),
        "Busy cores": lambda row: BUSY if is_disturbed(row) else None,
        "Unchecked": lambda row: "no verdict on its output" if row.status == "unchecked" else None,
        "Remarks": lambda row: row.reason if row.status in ("ok", "unchecked") else None,
    }
    found = {topic: list(_lines(entries, say)) for topic, say in topics.items()}
    for (topic, text), same in grouped(probes, _probe_remark).items():
        if text:
            found[topic].append(f"{wording.some([probe.instruction for probe in same])}: {text}")
    return {topic: lines for topic, lines in found.items() if lines}


def _probe_remark(row: ProbeResult) -> tuple[str, str | None]:
    reason = None if row.status in FAILED else row.reason  # a failure shows its own
    if _simulated(row):
        stand_in = reason and reason.removeprefix("simulated: ")
        return "Simulated", stand_in or "ran on a CPU, not on the hardware"
    return "Unsupported" if row.status == "unsupported" else "Remarks", reason


def _simulated(row: Row) -> bool:
    return row.simulated and row.status != "unsupported"


def _stand_in(row: Result) -> str | None:
    if not row.baseline_dtype or row.speedup is None:
        return None
    return f"the speed-up is over {row.baseline} in {row.baseline_dtype}, not in {row.dtype}"


def _lines(entries: list[NamedResult], say: Callable[[Result], str | None]) -> Iterator[str]:
    for backend, own in grouped(entries, lambda entry: entry.backend).items():
        for text, same in grouped(own, lambda entry: say(entry.row)).items():
            if text:
                where = "" if len(same) == len(own) else f" on {_cases(same)}"
                yield f"{backend}{where}: {text}"


def _cases(entries: list[NamedResult]) -> str:
    return wording.some([entry.case or shape(entry.row) for entry in entries], limit=2)
