"""Everything that the terminal, the page and the Markdown file say about a sweep."""

from collections import Counter
from dataclasses import dataclass

from pipeline.records.results import ProbeResult, Result, Row
from pipeline.records.sweep import Sweep
from pipeline.reporting import wording
from pipeline.reporting.model.burn_in import BurnedDevice, burned_devices
from pipeline.reporting.model.cliffs import Cliff, find_cliffs
from pipeline.reporting.model.fleet import Member, survey
from pipeline.reporting.model.labels import NamedResult, name_results
from pipeline.reporting.model.notes import FailureNote, failures, notes_by_topic
from pipeline.reporting.model.ranking import Ranking, rankings


@dataclass(frozen=True)
class Summary:
    sweep: Sweep
    rows: list[Row]
    entries: list[NamedResult]
    probes: list[ProbeResult]
    heading: str  # what all the results share
    rankings: list[Ranking]
    failures: list[FailureNote]
    remarks: dict[str, list[str]]
    cliffs: list[Cliff]
    fleet: list[Member]

    @property
    def statuses(self) -> Counter[str]:
        return Counter(row.status for row in self.rows)

    @property
    def tally(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.statuses.most_common())
        return f"{wording.counted(len(self.rows), 'result')}: {counts}" if counts else "No results"

    @property
    def suspects(self) -> list[str]:
        return [finding for member in self.fleet for finding in member.findings]

    @property
    def burned(self) -> list[BurnedDevice]:
        return burned_devices(self.entries)

    @property
    def notes(self) -> list[str]:
        if not self.sweep.unfinished:
            return self.sweep.notes
        left = wording.counted(self.sweep.unfinished, "case")
        advice = "Run the same command with the same out= to finish."
        return [f"Unfinished: {left} without a verdict. {advice}", *self.sweep.notes]

    @property
    def topics(self) -> dict[str, list[str]]:
        """All the lists of lines, for the outputs that show them alike."""
        found = self.remarks | {
            "Cliffs": [str(cliff) for cliff in self.cliffs],
            "Suspect devices": self.suspects,
            "Burn-in": [str(device) for device in self.burned],
            "Notes": self.notes,
        }
        return {topic: lines for topic, lines in found.items() if lines}


def summarise(rows: list[Row], sweep: Sweep) -> Summary:
    entries, shared = name_results([row for row in rows if isinstance(row, Result)])
    probes = [row for row in rows if isinstance(row, ProbeResult)]
    return Summary(
        sweep=sweep,
        rows=rows,
        entries=entries,
        probes=probes,
        heading=_heading(shared, rows),
        rankings=rankings(entries),
        failures=failures(entries, probes),
        remarks=notes_by_topic(entries, probes),
        cliffs=find_cliffs(entries),
        fleet=survey(rows),
    )


def _heading(shared: dict[str, str], rows: list[Row]) -> str:
    phrases = {"init": "{} inputs", "timing": "{} timing"}
    if "dtype" not in shared:
        phrases = {"layout": "layout {}"} | phrases
    apart = (*phrases, "device", "unit", "repeat")
    problem = " ".join(text for key, text in shared.items() if text and key not in apart)
    conditions = [phrase.format(shared[key]) for key, phrase in phrases.items() if key in shared]
    devices = wording.some([row.device or row.hw for row in rows], limit=2)
    return " · ".join(filter(None, (devices, problem, *conditions)))
