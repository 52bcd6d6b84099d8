"""`report`: gather the verdicts into results.jsonl, the tables, the page and MLflow."""

import shutil
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from pipeline.engine.soak.verdict import judged_run
from pipeline.errors import UsageError
from pipeline.files import replacing
from pipeline.identity import short_hash
from pipeline.records.folder import MERGED_FOLDER, PROBE_CASE, CaseFolder, read_manifest
from pipeline.records.results import RESULTS_FILE, Result, Row, read_results, write_results
from pipeline.records.runs import Manifest, Verdicts
from pipeline.records.sweep import Sweep
from pipeline.reporting.reproduce import command_of
from pipeline.reporting.rows import case_rows
from pipeline.stages.execution import SHOWN_FAULTS


def gather(out: Path, manifest: Manifest) -> tuple[list[Row], Sweep]:
    rows: list[Row] = []
    unfinished, notes = 0, list(manifest.notes)
    for job in manifest.jobs:
        if job.settings.probe:
            path = CaseFolder(out, PROBE_CASE, job.key).path
            finished = (path / RESULTS_FILE).exists()
            rows += read_results(path) if finished else []
            unfinished += not finished
        for planned in job.cases:
            folder = CaseFolder(out, planned.id, job.key)
            if (run := folder.read_run()) and (verdicts := folder.read_verdicts(run)):
                rows += case_rows(job, planned, run, verdicts, folder.path.relative_to(out))
            else:
                unfinished += 1
                if not run and (run := judged_run(folder.soak_log)):  # a burn-in was cut short
                    verdicts = Verdicts(run=run.id, findings=[e.finding for e in run.measurements])
                    rows += case_rows(job, planned, run, verdicts, folder.path.relative_to(out))
                if folder.fault.exists() and unfinished <= SHOWN_FAULTS:
                    notes.append(f"Not finished: {folder.fault.read_text(encoding='utf-8')}")
    for merged in sorted((out / MERGED_FOLDER).glob(f"*/{RESULTS_FILE}")):
        rows += read_results(merged.parent)
    command = command_of(manifest)
    distinct = list({row.id: row for row in rows}.values())
    return distinct, Sweep(manifest.id, manifest.created, command, notes, unfinished)


def merge_into(out: Path, others: list[Path]) -> None:
    """Copy in other folders' results and attachments, so that `out` stands alone."""
    for other, rows in [(each, read_results(each)) for each in others if each != out]:
        manifest = read_manifest(other)
        origin = [manifest.id if manifest else str(other), sorted({row.host for row in rows})]
        inside = Path(MERGED_FOLDER) / short_hash(origin)
        moved = []
        for row in rows:
            artifacts = {}
            for name, path in row.artifacts.items():
                source = (other / path).resolve()
                if source.is_file() and source.is_relative_to(other.resolve()):
                    kept = inside / source.relative_to(other.resolve())
                    with replacing(out / kept) as scratch:
                        shutil.copyfile(source, scratch)
                    artifacts[name] = str(kept)
            copied = replace(row, artifacts=artifacts)
            if isinstance(copied, Result) and copied.kept_tensors:  # too large to copy
                copied = replace(copied, kept_tensors=str(other.absolute() / copied.kept_tensors))
            moved.append(copied)
        write_results(out / inside, moved)


def report(out: Path, manifest: Manifest, console: Console) -> tuple[list[Row], Sweep]:
    from pipeline.reporting import export
    from pipeline.reporting.model.layers import format_choices
    from pipeline.reporting.render import layers, terminal

    rows, sweep = gather(out, manifest)
    if not rows:
        raise UsageError(
            f"{out} holds no validated result yet. Run stage=run and stage=validate there first, "
            "or stage=all."
        )
    write_results(out, rows)
    export.write_all(out, rows, sweep)
    terminal.show(rows, sweep, console)
    if choices := format_choices(manifest.jobs, rows):
        layers.write_layers(out, choices, sweep)
        layers.show_layers(out, choices, console)
    console.print(f"Report: {out / 'report.html'}", markup=False, soft_wrap=True)
    return rows, sweep
