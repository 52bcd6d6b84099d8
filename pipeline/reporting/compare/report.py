"""A comparison on the terminal and in comparison.json, .md, .xml and .html."""

import json
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from pipeline.files import write_text
from pipeline.records.results import Result, Row
from pipeline.reporting import wording
from pipeline.reporting.compare.differences import as_record
from pipeline.reporting.compare.floors import Floor
from pipeline.reporting.compare.matching import subject_fields
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.compare.verdicts import REGRESSIONS, Change, Comparison
from pipeline.reporting.compare.view import View, describe_change, describe_floor, view_of
from pipeline.reporting.model.labels import describe, point_name, unit
from pipeline.reporting.render import junit, markdown
from pipeline.reporting.render.page import render
from pipeline.reporting.render.printing import STYLES, print_line, print_table, print_topic

__all__ = ["FILES", "View", "show", "view_of", "write_files"]

SCHEMA = 1
FILES = ("comparison.json", "comparison.md", "comparison.xml", "comparison.html")
PAGE = FILES[-1]
TERMINAL_ROWS = 60
TOPIC_LINES = 15
TONES = {"regression": "bad", "inconclusive": "doubtful", "pass": "good"}


def show(comparison: Comparison, view: View, console: Console) -> None:
    print_line(console, view.heading, "bold")
    for table in view.table, view.floors:
        if table and table.lines:
            console.print()
            print_table(console, table.part(0, TERMINAL_ROWS))
            if (left_out := len(table.lines) - TERMINAL_ROWS) > 0:
                print_line(console, f"and {left_out:,} more in {PAGE}", "dim")
    for topic, lines in _topics(view).items():
        print_topic(console, topic, lines, TOPIC_LINES, PAGE)
    console.print()
    for line in view.advice:
        print_line(console, line)
    print_line(console, view.conclusion, STYLES[TONES[comparison.outcome]])


def write_files(comparison: Comparison, view: View, base: Path | str | None, out: Path) -> None:
    record = {
        "schema": SCHEMA,
        "base": base and str(base),
        "settings": asdict(comparison.settings) | {"strict": comparison.strict},
        "outcome": comparison.outcome,
        "regression": comparison.regressions > 0,
        "verdicts": comparison.verdicts,
        "bases": [run.record for run in comparison.bases],
        "new": comparison.new and comparison.new.record,
        "environment": as_record(comparison.environment),
        "changed_settings": comparison.options and as_record(comparison.options),
        "results": [_change_record(change) for change in comparison.changes],
        "floors": [_floor_record(floor) for floor in comparison.floors],
        "notes": comparison.notes,
    }
    page = render("comparison.html.j2", comparison=comparison, view=view, folder=out)
    texts = (json.dumps(record, indent=1) + "\n", _markdown(view), _junit(comparison), page)
    for name, text in zip(FILES, texts, strict=True):
        write_text(out / name, text)


def _topics(view: View) -> dict[str, list[str]]:
    runs = [f"{role}: {_about(run)}" for role, run in view.runs]
    return view.topics | ({"Runs": runs} if runs else {})


def _about(run: RecordedRun) -> str:
    return ", ".join(filter(None, (run.name, wording.moment(run.date), run.command)))


def _markdown(view: View) -> str:
    blocks = [f"# {markdown.escape(view.heading)}", f"**{view.conclusion}**"]
    blocks += map(markdown.escape, view.advice)
    for table in view.table, view.floors:
        if table and table.lines:
            blocks.append(markdown.table(table.part(0, markdown.RESULT_ROWS)))
            blocks += markdown.left_out(len(table.lines) - markdown.RESULT_ROWS, "result", PAGE)
    for topic, lines in _topics(view).items():
        blocks += [f"## {topic}", markdown.bullets(lines)]
    return "\n\n".join(blocks) + "\n"


def _junit(comparison: Comparison) -> str:
    """A case fails there if it fails the comparison. Its name is the same every night."""
    tags = dict.fromkeys(REGRESSIONS, "failure") | dict.fromkeys(("failing", "skipped"), "skipped")
    tags["unclear"] = "failure" if comparison.strict else "skipped"
    fleet = len({unit(row) for row in comparison.new.rows}) > 1 if comparison.new else False

    def name(row: Row) -> str:
        subject = describe(row) if isinstance(row, Result) else row.instruction
        return f"{subject} {unit(row)}" if fleet else subject

    checks = []
    for each in comparison.changes:
        row, message = each.pair.row, f"{each.verdict}: {describe_change(each)}"
        suite = f"compare.{point_name(row) if isinstance(row, Result) else row.probe}"
        checks.append(junit.Check(suite, name(row), tags.get(each.verdict), each.verdict, message))
    for floor in comparison.floors:
        where = f": {point_name(floor.row)} on {name(floor.row)}" if floor.row else ""
        title = f"rule {floor.rule} min_{floor.figure}{where}"
        message = f"{floor.verdict}: {describe_floor(floor)}"
        checks.append(junit.Check("floors", title, tags.get(floor.verdict), floor.verdict, message))
    return junit.xml_of(checks)


def _change_record(change: Change) -> dict[str, object]:
    judged = ("verdict", "change", "own_change", "margin", "notes", "base_run")
    sides = {"base": change.pair.base, "new": change.pair.new}
    measured = ("id", "host", "device_id", "status", "time_us")
    return (
        subject_fields(change.pair.row)
        | {key: getattr(change, key) for key in judged}
        | {
            side: each and {key: getattr(each, key, None) for key in measured}
            for side, each in sides.items()
        }
    )


def _floor_record(floor: Floor) -> dict[str, object]:
    judged = ("rule", "figure", "least", "value", "verdict", "note")
    subject = subject_fields(floor.row) | {"id": floor.row.id} if floor.row else {}
    return {key: getattr(floor, key) for key in judged} | subject
