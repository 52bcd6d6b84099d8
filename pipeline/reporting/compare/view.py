"""What there is to say about a comparison, in no particular format."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import get_args

from pipeline.records.results import Result, Row
from pipeline.reporting import wording
from pipeline.reporting.compare.differences import as_lines
from pipeline.reporting.compare.floors import WRITTEN, Floor
from pipeline.reporting.compare.own_time import waits_are_known
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.compare.verdicts import Change, Comparison, Verdict
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import describe, grouped, name_results, point_name, shape, unit
from pipeline.reporting.model.tables import VERDICT, Table
from pipeline.reporting.wording import BLANK

ORDER = ("below", *get_args(Verdict)[:-1], "met", "skipped")
NAMED_BASES = 4
WIDEST_MARGIN = 10


@dataclass(frozen=True)
class View:
    """What each output says, with regressions first and the largest of them on top."""

    heading: str
    table: Table
    topics: dict[str, list[str]]
    conclusion: str
    floors: Table | None = None
    advice: list[str] = field(default_factory=list)  # on what could not be told
    runs: list[tuple[str, RecordedRun]] = field(default_factory=list)  # "base" or "new"


def view_of(comparison: Comparison, base: Path | str | None, out: Path) -> View:
    changes = sorted(comparison.changes, key=_urgency)
    names = _names(changes)
    topics = {
        "Details": [
            f"{backend} on {case}: {'; '.join(notes)}"
            for each, (case, backend) in zip(changes, names, strict=True)
            if (notes := _notes(each))
        ],
        "Change of time by backend (geometric mean)": _by_backend(changes),
    }
    if base:
        unknown = ["not known: a folder has no manifest.json"]
        options = comparison.options
        topics["Changed settings"] = unknown if options is None else as_lines(options) or ["none"]
        topics["Changes in the environment"] = as_lines(comparison.environment) or ["none"]
    topics["Notes"] = comparison.notes
    return View(
        heading=f"{out} against {base or 'the rules'}",
        table=_changes_table(changes, names),
        topics={topic: found for topic, found in topics.items() if found},
        conclusion=_conclusion(comparison),
        floors=_floors_table(comparison.floors) if comparison.floors else None,
        advice=_advice(comparison),
        runs=_runs(comparison),
    )


def describe_change(change: Change) -> str:
    """On one line, for a reader who has no table."""
    words = [f"{_outcome(change.pair.base)} → {_outcome(change.pair.new)}"]
    if change.change is not None:
        words.append(_signed(change.change))
    if change.own_change is not None:
        words.append(f"{_signed(change.own_change)} net of the machine's load")
    if change.margin is not None:
        words.append(f"margin {_margin(change.margin)}")
    return "; ".join([", ".join(words), *_notes(change)])


def describe_floor(floor: Floor) -> str:
    reached, least = _floor_figures(floor)
    return "; ".join(filter(None, (f"{reached}, and the floor is {least}", floor.note)))


def _names(changes: list[Change]) -> list[tuple[str, str]]:
    """The case and the backend of each."""
    rows = [change.pair.row for change in changes]
    entries, _ = name_results([row for row in rows if isinstance(row, Result)])
    # A missing result is named by its old row, whose host may be the only one that differs.
    fleet = len({unit(c.pair.new) for c in changes if c.pair.new}) > 1
    hidden = () if fleet else ("unit", "device")
    names = {id(e.row): (e.label(*hidden) or shape(e.row), e.backend) for e in entries}
    return [
        names[id(row)]
        if isinstance(row, Result)
        else (f"{row.instruction} {unit(row)}" if fleet else row.instruction, row.probe)
        for row in rows
    ]


def _changes_table(changes: list[Change], names: list[tuple[str, str]]) -> Table:
    net = ["net"] if any(each.own_change is not None for each in changes) else []
    lines = [
        [
            *name,
            _outcome(each.pair.base),
            _outcome(each.pair.new),
            _signed(each.change),
            *([_signed(each.own_change)] if net else []),
            BLANK if each.margin is None else _margin(each.margin),
            each.verdict,
        ]
        for each, name in zip(changes, names, strict=True)
    ]
    figures = ["base", "new", "change", *net, "margin"]
    return Table(["case", "backend", *figures, VERDICT], f"<<{'>' * len(figures)}<", lines)


def _floors_table(floors: list[Floor]) -> Table:
    several = len({unit(floor.row) for floor in floors if floor.row}) > 1
    lines = []
    for floor in sorted(floors, key=lambda floor: ORDER.index(floor.verdict)):
        row = floor.row
        case = f"{describe(row)} {unit(row) if several else ''}".rstrip() if row else BLANK
        backend = point_name(row) if row else BLANK
        lines.append(
            [case, backend, str(floor.rule), *_floor_figures(floor), floor.verdict, floor.note]
        )
    headers = ["case", "backend", "rule", "measured", "floor", VERDICT, "note"]
    return Table(headers, "<<>>><<", lines).without_blank_columns()


def _floor_figures(floor: Floor) -> tuple[str, str]:
    written = WRITTEN[floor.figure]
    return BLANK if floor.value is None else written(floor.value), written(floor.least)


def _conclusion(comparison: Comparison) -> str:
    counts = comparison.verdicts
    tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in ORDER if counts[verdict])
    outcome = {
        "regression": wording.counted(comparison.regressions, "regression"),
        "inconclusive": "Inconclusive",
        "pass": "No regression",
    }[comparison.outcome]
    return f"{outcome}: {tally or 'no results'}."


def _advice(comparison: Comparison) -> list[str]:
    unclear = [each for each in comparison.changes if each.verdict == "unclear"]
    lines = []
    if stalled := {id(c) for c in unclear if _is_stalled(c.pair.base) or _is_stalled(c.pair.new)}:
        lines.append(
            f"In {wording.counted(len(stalled), 'unclear result')}, threads waited for busy cores. "
            "Measure again on an idle machine, or with one thread."
        )
    if reaches := [each.reach for each in unclear if each.reach and id(each) not in stalled]:
        lines.append(
            f"{wording.counted(len(reaches), 'unclear result')} moved by "
            f"{wording.percent(max(reaches))} at most. To accept changes of that size as the same, "
            f"give compare.min_effect={max(reaches) + 0.005:.2f}."
        )
    if comparison.outcome == "inconclusive":
        verb = "fails" if comparison.strict else "would fail"
        lines.append(f"No regression is proven, and none is ruled out: strict=true {verb} on that.")
    return lines


def _is_stalled(row: Row | None) -> bool:
    return isinstance(row, Result) and is_disturbed(row) and not waits_are_known(row)


def _runs(comparison: Comparison) -> list[tuple[str, RecordedRun]]:
    """Of many bases: the latest, and those that the worst results were held to."""
    held_to = dict.fromkeys(each.base_run for each in sorted(comparison.changes, key=_urgency))
    named = [name for name in held_to if name][: NAMED_BASES - 1]
    bases = comparison.bases
    shown = [
        run for run in bases if len(bases) <= NAMED_BASES or run.name in named or run is bases[-1]
    ]
    return [("base", run) for run in shown] + ([("new", comparison.new)] if comparison.new else [])


def _notes(change: Change) -> list[str]:
    is_notable = change.base_run and change.verdict in ("slower", "broken")
    return [f"against {change.base_run}", *change.notes] if is_notable else change.notes


def _urgency(change: Change) -> tuple[int, float]:
    if change.verdict == "faster":
        return ORDER.index(change.verdict), change.size or 0
    notable = change.verdict in ("slower", "unclear")
    return ORDER.index(change.verdict), -(change.size or 0) if notable else 0


def _signed(share: float | None) -> str:
    return BLANK if share is None else f"{share:+.1%}"


def _margin(share: float) -> str:
    """A factor where a percentage would read as more than all of the time."""
    if share > WIDEST_MARGIN - 1:
        return f">{WIDEST_MARGIN}×"
    return f"±{wording.percent(share)}" if share < 0.995 else f"{wording.factor(1 + share, 1)}×"


def _outcome(row: Row | None) -> str:
    if isinstance(row, Result) and row.time_us:
        return wording.duration(row.time_us)
    return row.status if row else BLANK


def _by_backend(changes: list[Change]) -> list[str]:
    timed = (change for change in changes if change.size is not None)
    return [
        f"{backend}: {geometric_mean(1 + (each.size or 0) for each in own) - 1:+.1%} "
        f"over {len(own):,} results"
        for backend, own in grouped(timed, lambda change: change.pair.row.backend).items()
        if len(own) > 1
    ]
