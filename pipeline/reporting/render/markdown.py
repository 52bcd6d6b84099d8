"""report.md: the report as a pull request or a CI summary shows it."""

import re

from pipeline.reporting import wording
from pipeline.reporting.model import tables, totals
from pipeline.reporting.model.notes import FailureNote
from pipeline.reporting.model.summary import Summary

# These keep the file within the 1 MiB that CI summaries allow.
RESULT_ROWS = 500
RANKINGS = 16
LIST_LINES = 50
REASON_CHARACTERS = 8000

# An underscore inside a word is never emphasis, so names such as fp8_block stay readable.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|^[-+]|(?<=^\d)[.)](?= )")


def escape(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", wording.one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{wording.printable(text).rstrip()}\n{fence}"


def table(source: tables.Table) -> str:
    first = 0 if any(line[0] for line in source.lines) else 1
    header, *lines = ([*map(escape, line)] for line in (source.headers, *source.lines))
    rule = ["---:" if side == ">" else ":---" for side in source.align]
    return "\n".join(f"| {' | '.join(line[first:])} |" for line in (header, rule, *lines))


def bullets(lines: list[str]) -> str:
    rest = [f"and {len(lines) - LIST_LINES:,} more"] if len(lines) > LIST_LINES else []
    return "\n".join(f"- {escape(line)}" for line in lines[:LIST_LINES] + rest)


def report_markdown(summary: Summary) -> str:
    blocks = [f"# {escape(summary.heading or 'GEMM report')}", f"{summary.tally}."]
    blocks.append(fenced(summary.sweep.command))
    if summary.failures:
        blocks.append("## Failures")
        for failed in summary.failures[:LIST_LINES]:
            blocks += _failure(failed)
        blocks += left_out(len(summary.failures) - LIST_LINES, "failure")
    if shown := summary.rankings[:RANKINGS]:
        blocks += ["## Totals, weighted by calls", table(totals.totals_table(shown))]
        blocks += [bullets(doubts)] if (doubts := totals.labelled_doubts(shown)) else []
        for ranking in shown:
            blocks.append(
                f"## Best backend per shape{ranking.label and ': '}{escape(ranking.label)}"
            )
            blocks.append(table(totals.choices_table(ranking).part(0, LIST_LINES)))
            blocks += left_out(len(ranking.choices) - LIST_LINES, "case")
        blocks += left_out(len(summary.rankings) - RANKINGS, "total")
        if (losses := totals.losses_table(shown)).lines:
            blocks += ["## Where each backend loses", table(losses.part(0, LIST_LINES))]
            blocks += left_out(len(losses.lines) - LIST_LINES, "line")
    if entries := summary.entries:
        excerpt = entries if len(entries) <= RESULT_ROWS else tables.costliest(entries, RESULT_ROWS)
        blocks += ["## Results", table(tables.results_table(excerpt))]
        blocks += left_out(len(entries) - RESULT_ROWS, "result")
    for probe, probed in tables.probe_tables(summary.probes).items():
        blocks += [f"## Probe {escape(probe)}", table(probed.without_blank_columns())]
    for topic, lines in summary.topics.items():
        blocks += [f"## {escape(topic)}", bullets(lines)]
    return "\n\n".join(blocks) + "\n"


def _failure(failed: FailureNote) -> list[str]:
    blocks = [f"### {failed.row.status}: {escape(failed.title)}"]
    if reason := failed.row.reason:
        blocks.append(fenced(reason[:REASON_CHARACTERS]))
        blocks += left_out(len(reason) - REASON_CHARACTERS, "character")
    if failed.details:
        blocks.append(bullets(failed.details))
    return blocks + ([fenced(failed.reproduce)] if failed.reproduce else [])


def left_out(count: int, noun: str, page: str = "report.html") -> list[str]:
    return [f"{page} has {wording.counted(count, f'more {noun}')}."] if count > 0 else []
