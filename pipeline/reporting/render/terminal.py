"""A sweep's results on the terminal."""

from rich.console import Console

from pipeline.records.results import FAILED, Row
from pipeline.records.sweep import Sweep
from pipeline.reporting import wording
from pipeline.reporting.model import tables, totals
from pipeline.reporting.model.notes import FailureNote
from pipeline.reporting.model.summary import Summary, summarise
from pipeline.reporting.render.printing import (
    STYLES,
    print_line,
    print_table,
    print_topic,
    print_verbatim,
)

WHOLE_TABLE_ROWS = 150
EXCERPT_ROWS = 30
TOTALS = 8
FEW_ROWS = 12  # a reader finds the losses among so few
LOSSES_OF_A_BACKEND = 3
FAILURES = 10
TOPIC_LINES = 12
PAGE = "report.html"


def show(rows: list[Row], sweep: Sweep, console: Console) -> None:
    summary = summarise(rows, sweep)
    if summary.heading:
        print_line(console, wording.one_line(summary.heading), "bold")
    if summary.entries:
        _show_results(summary, console)
    _show_probes(summary, console)
    for failed in summary.failures[:FAILURES]:
        _show_failure(failed, console)
    if (left_out := len(summary.failures) - FAILURES) > 0:
        print_line(console, f"\n{wording.counted(left_out, 'more failure')} in {PAGE}", "dim")
    for topic, lines in summary.topics.items():
        print_topic(console, topic, lines, TOPIC_LINES, PAGE)
    console.print()
    print_line(console, summary.tally, STYLES["bad"] if summary.failures else "bold")


def _show_results(summary: Summary, console: Console) -> None:
    shown = summary.entries
    if len(shown) > WHOLE_TABLE_ROWS:
        shown = tables.costliest(shown, EXCERPT_ROWS)
    table, is_timed = tables.results_table(shown), any(each.row.time_us for each in shown)
    _show_table(console, "", table if is_timed else table.without_blank_columns())
    if len(shown) < len(summary.entries):
        excerpt = f"{len(shown)} of {len(summary.entries):,} results, failed and costliest cases"
        print_line(console, f"{excerpt}. All are in {PAGE}.", "dim")
    if sums := [
        each
        for each in summary.rankings
        if len(each.choices) > 1 or each.choices[0].best.row.calls > 1 or each.unexplained_share
    ]:
        _show_table(console, "Totals, weighted by calls", totals.totals_table(sums[:TOTALS]))
        if len(sums) > TOTALS:
            print_line(console, f"and {len(sums) - TOTALS:,} more in {PAGE}", "dim")
    for doubt in totals.labelled_doubts(summary.rankings)[:TOPIC_LINES]:
        print_line(console, doubt, STYLES["doubtful"])
    if (losses := totals.losses_table(sums, LOSSES_OF_A_BACKEND)).lines and len(shown) > FEW_ROWS:
        _show_table(console, "Where each backend loses most", losses.part(0, TOPIC_LINES))
    if counters := tables.counters_table(shown).lines:
        lines = [f"{title}: {name} = {value}" for title, name, value in counters]
        print_topic(console, "Profiler counters", lines, 3 * TOPIC_LINES, PAGE)


def _show_probes(summary: Summary, console: Console) -> None:
    shown = summary.probes
    if len(shown) > WHOLE_TABLE_ROWS:
        shown = sorted(shown, key=lambda row: row.status not in FAILED)[:EXCERPT_ROWS]
    for probe, table in tables.probe_tables(shown).items():
        _show_table(console, f"Probe {probe}", table.without_blank_columns())
    if len(shown) < len(summary.probes):
        print_line(console, f"and {len(summary.probes) - len(shown):,} more in {PAGE}", "dim")
    tolerated = [row for row in shown if row.differences and row.status not in FAILED]
    for row in tolerated[:FAILURES]:
        topic = f"First differences of {row.instruction}"
        print_topic(console, topic, row.differences, TOPIC_LINES, PAGE)


def _show_table(console: Console, title: str, table: tables.Table) -> None:
    console.print()
    if title:
        print_line(console, title, "bold")
    print_table(console, table)


def _show_failure(failed: FailureNote, console: Console) -> None:
    console.print()
    print_line(console, f"{failed.row.status}: {wording.one_line(failed.title)}", STYLES["bad"])
    if reason := failed.row.reason:
        if failed.row.status == "build_failed":
            print_verbatim(console, reason)
        else:
            for line in reason.splitlines():
                print_line(console, line, indent=2)
    for line in failed.details:
        print_line(console, line, indent=2)
    if failed.reproduce:
        print_verbatim(console, f"  Reproduce: {failed.reproduce}")
