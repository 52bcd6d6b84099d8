"""A comparison on the terminal and in comparison.json, .md and .html."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import geometric_mean
from typing import get_args

from rich.console import Console

from pipeline.files import write_text
from pipeline.records.results import CaseRow, Result, Row
from pipeline.reporting import wording
from pipeline.reporting.compare.verdicts import Change, Comparison, Verdict
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import grouped, name_results, shape, unit
from pipeline.reporting.model.tables import VERDICT, Table
from pipeline.reporting.render import markdown
from pipeline.reporting.render.page import render
from pipeline.reporting.render.printing import STYLES, print_line, print_table, print_topic
from pipeline.reporting.wording import BLANK

SCHEMA = 1
FILES = ("comparison.json", "comparison.md", "comparison.html")
PAGE = FILES[-1]
TERMINAL_ROWS = 60
TOPIC_LINES = 15
ORDER = get_args(Verdict)


@dataclass(frozen=True)
class View:
    """What each output says, with regressions first and the largest of them on top."""

    heading: str
    table: Table
    topics: dict[str, list[str]]
    conclusion: str


def view_of(comparison: Comparison, base: Path, out: Path) -> View:
    rows = [change.pair.row for change in comparison.changes]
    entries, _ = name_results([row for row in rows if isinstance(row, Result)])
    # A missing result is named by its old row, whose host may be the only one that differs.
    fleet = len({unit(c.pair.new) for c in comparison.changes if c.pair.new}) > 1
    hidden = () if fleet else ("unit", "device")
    names = {id(e.row): (e.label(*hidden) or shape(e.row), e.backend) for e in entries}
    lines, details = [], []
    for change in sorted(comparison.changes, key=_urgency):
        row = change.pair.row
        case, backend = names[id(row)] if isinstance(row, Result) else (row.instruction, row.probe)
        if fleet and not isinstance(row, Result):
            case += f" {unit(row)}"
        lines.append([case, backend, *_figures(change), change.verdict])
        if change.notes:
            details.append(f"{backend} on {case}: {'; '.join(change.notes)}")
    headers = ["case", "backend", "base", "new", "change", "margin", VERDICT]
    changed = [f"{key}: {old} → {new}" for key, (old, new) in comparison.environment.items()]
    topics = {
        "Details": details + _busy_cores(comparison.changes),
        "Change of time by backend (geometric mean)": _by_backend(comparison.changes),
        "Changes in the environment": changed or ["none"],
    }
    counts = comparison.verdicts
    tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in ORDER if counts[verdict])
    regressions = comparison.regressions
    outcome = wording.counted(regressions, "regression") if regressions else "No regression"
    return View(
        heading=f"{out} against {base}",
        table=Table(headers, "<<>>>><", lines),
        topics={topic: found for topic, found in topics.items() if found},
        conclusion=f"{outcome}: {tally}.",
    )


def show(comparison: Comparison, view: View, console: Console) -> None:
    print_line(console, view.heading, "bold")
    console.print()
    print_table(console, view.table.part(0, TERMINAL_ROWS))
    if (left_out := len(view.table.lines) - TERMINAL_ROWS) > 0:
        print_line(console, f"and {left_out:,} more in {PAGE}", "dim")
    for topic, lines in view.topics.items():
        print_topic(console, topic, lines, TOPIC_LINES, PAGE)
    console.print()
    print_line(console, view.conclusion, STYLES["bad" if comparison.regressions else "good"])


def write_files(comparison: Comparison, view: View, base: Path, out: Path) -> None:
    record = {
        "schema": SCHEMA,
        "base": str(base),
        "settings": asdict(comparison.settings),
        "regression": comparison.regressions > 0,
        "verdicts": comparison.verdicts,
        "environment": {
            key: {"base": old, "new": new} for key, (old, new) in comparison.environment.items()
        },
        "results": [_record(change) for change in comparison.changes],
    }
    blocks = [f"# {markdown.escape(view.heading)}", f"**{view.conclusion}**"]
    blocks.append(markdown.table(view.table.part(0, markdown.RESULT_ROWS)))
    blocks += markdown.left_out(len(view.table.lines) - markdown.RESULT_ROWS, "result", PAGE)
    for topic, lines in view.topics.items():
        blocks += [f"## {topic}", markdown.bullets(lines)]
    page = render("comparison.html.j2", comparison=comparison, view=view)
    texts = (json.dumps(record, indent=1) + "\n", "\n\n".join(blocks) + "\n", page)
    for name, text in zip(FILES, texts, strict=True):
        write_text(out / name, text)


def _urgency(change: Change) -> tuple[int, float]:
    notable = change.verdict in ("slower", "faster")
    return ORDER.index(change.verdict), -abs(change.change or 0) if notable else 0


def _figures(change: Change) -> list[str]:
    return [
        _outcome(change.pair.base),
        _outcome(change.pair.new),
        BLANK if change.change is None else f"{change.change:+.1%}",
        BLANK if change.margin is None else _margin(change.margin),
    ]


def _margin(share: float) -> str:
    """A factor where a percentage would read as more than all of the time."""
    return f"±{wording.percent(share)}" if share < 0.995 else f"{wording.factor(1 + share, 1)}×"


def _outcome(row: Row | None) -> str:
    if isinstance(row, Result) and row.time_us:
        return wording.duration(row.time_us)
    return row.status if row else BLANK


def _busy_cores(changes: list[Change]) -> list[str]:
    count = sum(
        any(
            isinstance(row, Result) and is_disturbed(row) for row in (each.pair.base, each.pair.new)
        )
        for each in changes
        if each.verdict == "unclear"
    )
    advice = "threads waited for busy cores. Measure again on an idle machine."
    return [f"In {wording.counted(count, 'unclear result')}, {advice}"] if count else []


def _by_backend(changes: list[Change]) -> list[str]:
    timed = (change for change in changes if change.change is not None)
    return [
        f"{backend}: {geometric_mean(1 + (each.change or 0) for each in own) - 1:+.1%} "
        f"over {len(own):,} results"
        for backend, own in grouped(timed, lambda change: change.pair.row.backend).items()
        if len(own) > 1
    ]


def _record(change: Change) -> dict[str, object]:
    row = change.pair.row
    case = [field.name for field in fields(CaseRow) if field.name != "schema"]
    subject = [*case, "timing"] if isinstance(row, Result) else ["probe", "instruction"]
    sides = {"base": change.pair.base, "new": change.pair.new}
    measured = ("id", "host", "device_id", "status", "time_us")
    return (
        {key: getattr(row, key) for key in ("kind", "backend", *subject)}
        | {key: getattr(change, key) for key in ("verdict", "change", "margin", "notes")}
        | {
            side: each and {key: getattr(each, key, None) for key in measured}
            for side, each in sides.items()
        }
    )
