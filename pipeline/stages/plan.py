"""`plan`: write down what is to be measured. It runs nothing."""

import uuid
from pathlib import Path

from pipeline.files import write_text
from pipeline.records.cases import case_fields
from pipeline.records.folder import (
    CASES_FILE,
    MANIFEST_FILE,
    adapter,
    read_manifest,
    set_results_aside,
    write_record,
)
from pipeline.records.results import RESULTS_FILE, CaseRow
from pipeline.records.runs import Manifest, now
from pipeline.settings import Job


def _remove_reports(out: Path) -> None:
    from pipeline.reporting.export import REPORT_FILES

    for name in REPORT_FILES:
        (out / name).unlink(missing_ok=True)


def plan(
    out: Path, jobs: list[Job], overrides: list[str], multirun: bool, notes: list[str]
) -> Manifest:
    earlier = read_manifest(out)
    if earlier and _contents(earlier.jobs) - _contents(jobs) and (out / RESULTS_FILE).exists():
        kept = set_results_aside(out)
        _remove_reports(out)
        notes = [*notes, f"This folder held other measurements. They are in earlier/{kept.name}."]
    manifest = Manifest(
        id=earlier.id if earlier else uuid.uuid4().hex,
        created=earlier.created if earlier else now(),
        overrides=overrides,
        multirun=multirun,
        jobs=jobs,
        notes=notes,
    )
    distinct = {planned.id: planned for job in jobs for planned in job.cases}
    rows = (adapter(CaseRow).dump_json(CaseRow(**case_fields(each))) for each in distinct.values())
    write_record(out / MANIFEST_FILE, manifest)  # first, since it marks the folder as ours
    write_text(out / CASES_FILE, "".join(row.decode() + "\n" for row in rows))
    return manifest


def _contents(jobs: list[Job]) -> set[tuple[str, str]]:
    return {(job.key, planned.id) for job in jobs for planned in job.cases}
