"""A history on the terminal and in history.json and history.html."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console

from pipeline.files import write_text
from pipeline.reporting import wording
from pipeline.reporting.charts import svg
from pipeline.reporting.charts.trend import trend_chart
from pipeline.reporting.compare.differences import as_lines, as_record
from pipeline.reporting.compare.matching import subject_fields
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.history.trends import History, Shift, Trend
from pipeline.reporting.model.labels import describe, grouped, shape
from pipeline.reporting.model.tables import VERDICT, Table
from pipeline.reporting.render.page import render
from pipeline.reporting.render.printing import STYLES, print_line, print_table, print_topic
from pipeline.reporting.wording import BLANK

SCHEMA = 1
FILES = ("history.json", "history.html")
PAGE = FILES[-1]
TERMINAL_RUNS, TERMINAL_ROWS, TOPIC_LINES = 8, 12, 12
DRAWN_TRENDS = 500
WORSE = ("broken", "slower")


@dataclass(frozen=True)
class Event:
    """All the changes that began at one run."""

    run: RecordedRun
    table: Table
    changed: list[str]  # besides the results


def events_of(history: History) -> list[Event]:
    """The latest first."""
    by_run = grouped(_shifts(history), lambda pair: id(pair[1].first.run))
    return [_event(run, by_run[id(run)]) for run in history.runs[::-1] if id(run) in by_run]


def heading(history: History) -> str:
    first, last = (wording.moment(run.date) for run in (history.runs[0], history.runs[-1]))
    size = f"{wording.counted(len(history.trends), 'result')} over {len(history.runs):,} runs"
    return f"{size}, {first} to {last}" if first and last else size


def conclusion(history: History) -> str:
    if not (shifts := _shifts(history)):
        return "No change beyond the noise."
    by_verdict = grouped(shifts, lambda pair: pair[1].verdict)
    tally = ", ".join(f"{len(same):,} {verdict}" for verdict, same in by_verdict.items())
    runs = wording.counted(len({id(shift.first.run) for _, shift in shifts}), "run")
    return f"{wording.counted(len(shifts), 'change')} at {runs}: {tally}."


def show(history: History, console: Console) -> None:
    print_line(console, heading(history), "bold")
    events = events_of(history)
    for event in events[:TERMINAL_RUNS]:
        console.print()
        print_line(console, f"{event.run.name} {wording.moment(event.run.date)}", "bold")
        print_table(console, event.table.part(0, TERMINAL_ROWS))
        if (left_out := len(event.table.lines) - TERMINAL_ROWS) > 0:
            print_line(console, f"and {left_out:,} more in {PAGE}", "dim")
        print_topic(console, "What else changed", event.changed, TOPIC_LINES, PAGE)
    if (left_out := len(events) - TERMINAL_RUNS) > 0:
        print_line(console, f"\nand changes at {left_out:,} earlier runs in {PAGE}", "dim")
    if history.notes:
        print_topic(console, "Notes", history.notes, TOPIC_LINES, PAGE)
    console.print()
    is_worse = any(shift.verdict in WORSE for _, shift in _shifts(history))
    print_line(console, conclusion(history), STYLES["bad" if is_worse else "good"])


def write_files(history: History, out: Path) -> None:
    places = {id(run): place for place, run in enumerate(history.runs)}
    shifts = sorted(_shifts(history), key=lambda pair: places[id(pair[1].first.run)])
    record = {
        "schema": SCHEMA,
        "settings": asdict(history.settings),
        "changes": [_shift_record(trend, shift) for trend, shift in shifts],
        "runs": [run.record for run in history.runs],
        "results": [_trend_record(trend, places) for trend in history.trends],
        "notes": history.notes,
    }
    write_text(out / FILES[0], json.dumps(record) + "\n")
    trends = sorted(history.trends, key=lambda trend: (not trend.shifts, -_overall(trend)))
    palette = svg.colours(trend.entry.backend for trend in history.trends)
    pictures = [
        (bool(trend.shifts), trend_chart(trend, history.runs, places, palette))
        for trend in trends[:DRAWN_TRENDS]
        if trend.timed
    ]
    page = render(
        "history.html.j2",
        history=history,
        heading=heading(history),
        conclusion=conclusion(history),
        events=events_of(history),
        moved=[picture for has_moved, picture in pictures if has_moved],
        steady=[picture for has_moved, picture in pictures if not has_moved],
        undrawn=max(0, len(trends) - DRAWN_TRENDS),
        table=_trends_table(trends),
        folder=out,
    )
    write_text(out / PAGE, page)


def _shifts(history: History) -> list[tuple[Trend, Shift]]:
    """The worst first."""
    pairs = ((trend, shift) for trend in history.trends for shift in trend.shifts)
    return sorted(pairs, key=lambda pair: (pair[1].verdict != "broken", -(pair[1].change or 0)))


def _event(run: RecordedRun, shifts: list[tuple[Trend, Shift]]) -> Event:
    lines = [
        [
            trend.entry.case or shape(trend.entry.row),
            trend.entry.backend,
            wording.duration(shift.before_us) if shift.before_us else shift.previous.status,
            wording.duration(shift.after_us) if shift.after_us else shift.first.status,
            BLANK if shift.change is None else f"{shift.change:+.1%}",
            shift.verdict,
            _manner(shift),
        ]
        for trend, shift in shifts
    ]
    headers = ["case", "backend", "before", "after", "change", VERDICT, "how"]
    table = Table(headers, "<<>>><<", lines).without_blank_columns()
    said = [(line, trend) for trend, shift in shifts for line in as_lines(shift.changed)]
    changed = [
        line
        if len(same) == len(shifts)
        else f"{line} ({wording.some([trend.entry.title for _, trend in same], 2)})"
        for line, same in grouped(said, lambda pair: pair[0]).items()
    ]
    return Event(run, table, changed or ["nothing that the runs record"])


def _manner(shift: Shift) -> str:
    if shift.kind == "creep":
        return f"a creep until {wording.moment(shift.last.run.date) or shift.last.run.name}"
    if shift.kind == "status":
        return ""
    return "a step" if shift.is_confirmed else "a step, too recent to be sure"


def _ends(trend: Trend) -> tuple[float, float]:
    """Its level at the start and at the end."""
    if trend.stretches:
        return trend.stretches[0].first, trend.stretches[-1].last
    return (trend.levels[0], trend.levels[-1]) if trend.timed else (0, 0)


def _overall(trend: Trend) -> float:
    first, last = _ends(trend)
    return math.expm1(last - first)


def _trends_table(trends: list[Trend]) -> Table:
    lines = [
        [
            trend.entry.case or shape(trend.entry.row),
            trend.entry.backend,
            f"{len(trend.points):,}",
            *(wording.duration(math.exp(end) if trend.timed else None) for end in _ends(trend)),
            f"{_overall(trend):+.1%}" if len(trend.timed) > 1 else BLANK,
            f"{len(trend.shifts):,}",
            wording.moment(trend.points[-1].run.date),
            trend.points[-1].status,
        ]
        for trend in trends
    ]
    headers = ["case", "backend", "runs", "at first", "at last", "change", "changes", "last run"]
    return Table([*headers, VERDICT], "<<>>>>><<", lines)


def _subject(trend: Trend) -> dict[str, object]:
    row = trend.entry.row
    place = {name: getattr(row, name) for name in ("host", "device", "device_id")}
    return subject_fields(row) | place | {"problem": describe(row), "title": trend.entry.title}


def _shift_record(trend: Trend, shift: Shift) -> dict[str, object]:
    own = {key: getattr(shift, key) for key in ("verdict", "change", "before_us", "after_us")}
    return (
        _subject(trend)
        | own
        | {
            "run": shift.first.run.name,
            "date": shift.first.run.date,
            "previous_run": shift.previous.run.name,
            "until_run": shift.last.run.name,
            "manner": shift.kind,
            "confirmed": shift.is_confirmed,
            "changed": as_record(shift.changed),
        }
    )


def _trend_record(trend: Trend, places: dict[int, int]) -> dict[str, object]:
    return _subject(trend) | {
        "runs": [places[id(point.run)] for point in trend.points],
        "times_us": [point.time_us for point in trend.points],
    }
