"""report.md: the report as a pull request or a CI summary shows it."""

import re

from pipeline.reporting import tables, wording
from pipeline.reporting.remarks import Trouble
from pipeline.reporting.summary import Summary

# These keep the file within the 1 MiB that CI summaries allow.
RESULT_ROWS = 500
ANSWERS = 16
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
    if shown := summary.answers[:ANSWERS]:
        blocks += ["## Totals, weighted by calls", table(tables.totals_table(shown))]
        for answer in shown:
            blocks.append(f"## Best backend per shape{answer.label and ': '}{escape(answer.label)}")
            blocks.append(table(tables.choices_table(answer).part(0, LIST_LINES)))
            blocks += left_out(len(answer.choices) - LIST_LINES, "case")
        blocks += left_out(len(summary.answers) - ANSWERS, "total")
    if entries := summary.entries:
        excerpt = entries if len(entries) <= RESULT_ROWS else tables.costliest(entries, RESULT_ROWS)
        blocks += ["## Results", table(tables.results_table(excerpt))]
        blocks += left_out(len(entries) - RESULT_ROWS, "result")
    for probe, probed in tables.probe_tables(summary.probes).items():
        blocks += [f"## Probe {escape(probe)}", table(probed.without_blank_columns())]
    if summary.troubles:
        blocks.append("## Failures")
        for trouble in summary.troubles[:LIST_LINES]:
            blocks += _trouble(trouble)
        blocks += left_out(len(summary.troubles) - LIST_LINES, "failure")
    for topic, lines in summary.topics.items():
        blocks += [f"## {escape(topic)}", bullets(lines)]
    return "\n\n".join(blocks) + "\n"


def _trouble(trouble: Trouble) -> list[str]:
    blocks = [f"### {trouble.row.status}: {escape(trouble.title)}"]
    if reason := trouble.row.reason:
        blocks.append(fenced(reason[:REASON_CHARACTERS]))
        blocks += left_out(len(reason) - REASON_CHARACTERS, "character")
    if trouble.details:
        blocks.append(bullets(trouble.details))
    return blocks + ([fenced(trouble.reproduce)] if trouble.reproduce else [])


def left_out(count: int, noun: str, page: str = "report.html") -> list[str]:
    return [f"{page} has {wording.counted(count, f'more {noun}')}."] if count > 0 else []
