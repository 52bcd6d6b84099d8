"""What `strict=true` fails on, beyond the failures themselves."""

from collections.abc import Iterable

from pipeline.records.results import Result, Row
from pipeline.reporting.model.labels import describe, point_name
from pipeline.settings import Job


def asked_for(jobs: Iterable[Job]) -> set[str]:
    specs = (spec for job in jobs for spec in job.settings.backends)
    return {spec.kernel_name for spec in specs if spec.is_named or spec.is_users}


def objections(rows: Iterable[Row], named: set[str]) -> list[str]:
    lines = []
    for row in rows:
        if isinstance(row, Result) and row.backend in named:
            subject = f"{point_name(row)} on {describe(row)}"
            if row.status == "unsupported":
                lines.append(f"{subject} is unsupported: {row.reason}")
            elif row.deterministic is False:
                lines.append(f"{subject} is not deterministic")
    return lines
