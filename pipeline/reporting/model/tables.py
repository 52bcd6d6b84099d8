"""The tables of a report as text cells, for any output to lay out."""

from dataclasses import dataclass
from statistics import median

from pipeline.records.results import FAILED, ProbeResult
from pipeline.reporting import wording
from pipeline.reporting.model.fleet import Member
from pipeline.reporting.model.labels import NamedResult, grouped, name_probes, shape
from pipeline.reporting.model.ranking import cost_us
from pipeline.reporting.wording import BLANK

VERDICT = "verdict"  # outputs colour the column of this name by `tone`


@dataclass(frozen=True)
class Table:
    """The first column names what a line is about, and may repeat or be empty."""

    headers: list[str]
    align: str  # "<" or ">" for each column
    lines: list[list[str]]

    def part(self, start: int, stop: int) -> "Table":
        return Table(self.headers, self.align, self.lines[start:stop])

    def with_column(self, after: str, header: str, cells: list[str]) -> "Table":
        """A column of figures, which is left out if all its cells are blank."""
        if all(cell == BLANK for cell in cells):
            return self
        at = self.headers.index(after) + 1
        return Table(
            [*self.headers[:at], header, *self.headers[at:]],
            f"{self.align[:at]}>{self.align[at:]}",
            [[*line[:at], cell, *line[at:]] for line, cell in zip(self.lines, cells, strict=True)],
        )

    def without_blank_columns(self) -> "Table":
        kept = [
            column
            for column in range(len(self.headers))
            if column == 0 or any(line[column] not in ("", BLANK) for line in self.lines)
        ]
        return Table(
            [self.headers[column] for column in kept],
            "".join(self.align[column] for column in kept),
            [[line[column] for column in kept] for line in self.lines],
        )


def tone(verdict: str) -> str:
    if verdict in (*FAILED, "failed", "slower", "slow", "broken", "missing", "failing", "below"):
        return "bad"
    if verdict in ("ok", "passed", "faster", "fixed", "met"):
        return "good"
    return "doubtful" if verdict in ("unchecked", "unfinished", "untested", "unclear") else "quiet"


def results_table(entries: list[NamedResult]) -> Table:
    lines = [
        [
            entry.case,
            entry.backend,
            wording.duration(entry.row.time_us),
            wording.figure(entry.row.tflops),
            wording.figure(entry.row.gbps),
            wording.percent(entry.row.roofline_share),
            wording.speedup(entry.row),
            entry.row.status,
        ]
        for entry in entries
    ]
    headers = ["case", "backend", "time", "TFLOP/s", "GB/s", "roofline", "speed-up", VERDICT]
    ranks = [str(entry.row.rank or BLANK) for entry in entries]
    table = Table(headers, "<<>>>><<", lines).with_column("backend", "rank", ranks)
    if len({(entry.row.dtype, *entry.row.formats.values()) for entry in entries}) > 1:
        errors = [wording.figure(entry.row.quantization_error) for entry in entries]
        table = table.with_column("speed-up", "rounding", errors)
    return with_file_times(table, entries)


def with_file_times(table: Table, entries: list[NamedResult]) -> Table:
    times = [wording.duration(entry.row.file_time_us) for entry in entries]
    return table.with_column("time", "file's time", times)


def detailed_table(entries: list[NamedResult]) -> Table:
    """The results with what only a wide page has room for."""
    brief = results_table(entries)
    lines = [
        [
            entry.case or shape(entry.row),
            *line[1:],
            wording.percent(entry.row.spread),
            wording.figure(entry.row.max_error),
            wording.percent(entry.row.bound_used),
            {True: "yes", False: "no", None: BLANK}[entry.row.deterministic],
            entry.row.variant or BLANK,
        ]
        for entry, line in zip(entries, brief.lines, strict=True)
    ]
    headers = [*brief.headers, "spread", "max error", "of bound", "same bits", "variant"]
    return Table(headers, brief.align + ">>><<", lines).without_blank_columns()


def costliest(entries: list[NamedResult], limit: int) -> list[NamedResult]:
    """At most `limit` entries: the cases with a failure, then those that take longest."""

    def weight(case: list[NamedResult]) -> tuple[bool, float]:
        failed = any(entry.row.status in FAILED for entry in case)
        return failed, min(filter(None, map(cost_us, case)), default=0)

    cases = sorted(grouped(entries, lambda entry: entry.case).values(), key=weight, reverse=True)
    return [entry for case in cases for entry in case][:limit]


def probe_tables(probes: list[ProbeResult]) -> dict[str, Table]:
    """A table for each probe, since each has properties of its own."""
    tables = {}
    for probe, named in grouped(name_probes(probes), lambda pair: pair[1].probe).items():
        properties = list(dict.fromkeys(key for _, row in named for key in row.properties))
        lines = [
            [
                name,
                *(row.properties.get(key, BLANK) for key in properties),
                *(BLANK if n is None else f"{n:,}" for n in (row.elements, row.differing)),
                row.model or BLANK,
                row.status,
            ]
            for name, row in named
        ]
        headers = ["instruction", *properties, "elements", "differing", "model", VERDICT]
        tables[probe] = Table(headers, f"<{'<' * len(properties)}>><<", lines)
    return tables


def counters_table(entries: list[NamedResult]) -> Table:
    lines = [
        [entry.title, name, wording.figure(value)]
        for entry in entries
        for name, value in entry.row.counters.items()
    ]
    return Table(["result", "counter", "value"], "<<>", lines)


def fleet_table(members: list[Member]) -> Table:
    lines = [
        [
            member.name,
            member.model,
            f"{member.shared:,}",
            f"{median(member.ratios) - 1:+.1%}" if member.ratios else BLANK,
            f"{len(member.slow):,}",
            f"{len(member.wrong):,}",
            "wrong" if member.wrong else "slow" if member.is_slow else "ok",
        ]
        for member in members
    ]
    headers = ["device", "model", "results", "time against fellows", "slow", "failed", VERDICT]
    return Table(headers, "<<>>>><", lines)
