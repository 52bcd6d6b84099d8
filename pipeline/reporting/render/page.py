"""report.html, and what all pages share: each needs no network and is whole without its script."""

import base64
import hashlib
import os
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline import __version__
from pipeline.records.results import Result, Row
from pipeline.reporting import wording
from pipeline.reporting.charts import figures, svg
from pipeline.reporting.charts.burn_in import burn_in_pictures
from pipeline.reporting.charts.error_map import error_map
from pipeline.reporting.charts.timeline import Timeline, read_timeline
from pipeline.reporting.model import tables, totals
from pipeline.reporting.model.artifacts import artifacts_of
from pipeline.reporting.model.burn_in import burn_in_table
from pipeline.reporting.model.labels import describe, environment_of, grouped
from pipeline.reporting.model.summary import Summary

TIMELINES = 16


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("pipeline.reporting.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = environment.get_template("tables.js.j2").render()
    environment.globals.update(
        wording=wording,
        tables=tables,
        version=__version__,
        link=_relative_link,
        script=script,
        # The pages' policy lets this script run and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return wording.printable(environment.get_template(template).render(values))


def _relative_link(page: Path, folder: Path) -> str:
    """It survives moving both folders together."""
    return quote(os.fsencode(os.path.relpath(page.resolve(), folder.resolve())))


def report_html(summary: Summary, folder: Path) -> str:
    entries = summary.entries
    palette = svg.colours(entry.backend for entry in entries)
    return render(
        "report.html.j2",
        summary=summary,
        totals=totals,
        palette=palette,
        rooflines=figures.rooflines(entries, palette),
        sizes=figures.speed_against_size(entries, palette),
        speedups=figures.speedups(entries, palette),
        accuracy=figures.accuracy_against_speed(entries, palette),
        telemetry=figures.clock_and_power(entries, palette),
        throttles=sorted({why for e in entries for r in e.row.telemetry for why in r.throttle}),
        efficiency=figures.efficiency(entries),
        error_map=lambda row: isinstance(row, Result) and error_map(row),
        burn_in_table=burn_in_table,
        burn_in_pictures=burn_in_pictures,
        timelines=_timelines(summary, folder),
        environment=_environment(summary.rows),
    )


def _timelines(summary: Summary, folder: Path) -> list[tuple[str, str, Timeline | None]]:
    found: list[tuple[str, str, Timeline | None]] = []
    for entry in summary.entries:
        if name := entry.row.artifacts.get("timeline"):
            path = artifacts_of(entry.row, folder).get("timeline")
            drawn = read_timeline(path) if path and len(found) < TIMELINES else None
            found.append((f"{entry.backend} on {describe(entry.row)}", name, drawn))
    return found


def _environment(rows: list[Row]) -> tables.Table:
    pairs = dict.fromkeys(pair for row in rows for pair in environment_of(row).items())
    lines = [
        [key, wording.some([value for _, value in same], limit=8)]
        for key, same in grouped(pairs, lambda pair: pair[0]).items()
    ]
    return tables.Table(["setting", "value"], "<<", lines)
