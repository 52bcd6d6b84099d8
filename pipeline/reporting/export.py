"""The files that a report leaves beside results.jsonl."""

import json
from pathlib import Path
from statistics import median

from pipeline.files import write_text
from pipeline.records.results import Result, Row
from pipeline.records.sweep import Sweep
from pipeline.reporting.model.summary import summarise
from pipeline.reporting.render.junit import junit_xml
from pipeline.reporting.render.markdown import report_markdown
from pipeline.reporting.render.page import report_html
from pipeline.reporting.render.prometheus import prometheus_text
from pipeline.reporting.render.spreadsheet import results_csv

METRICS_FILE = "metrics.json"
REPORT_FILES = (
    "results.csv",
    "junit.xml",
    "report.md",
    "report.html",
    *("layers.html", "layers.md", "layers.csv"),
    "metrics.prom",
    METRICS_FILE,
)


def write_all(folder: Path, rows: list[Row], sweep: Sweep) -> None:
    summary = summarise(rows, sweep)
    write_text(folder / "results.csv", results_csv(rows))
    write_text(folder / "junit.xml", junit_xml(summary))
    write_text(folder / "report.md", report_markdown(summary))
    write_text(folder / "report.html", report_html(summary, folder))
    write_text(folder / "metrics.prom", prometheus_text(summary))
    results = [entry.row for entry in summary.entries]
    if any(row.metric_names for row in results):
        write_text(folder / METRICS_FILE, json.dumps(_named_metrics(results), indent=2) + "\n")
    else:
        (folder / METRICS_FILE).unlink(missing_ok=True)


def _named_metrics(rows: list[Result]) -> dict[str, float]:
    """A name that several results carry, as in a fleet, gets their median."""
    rates: dict[str, list[float]] = {}
    for row in rows:
        for name in row.metric_names:
            if row.tflops is not None:
                rates.setdefault(name, []).append(row.tflops)
    return {name: median(found) for name, found in rates.items()}
