"""`run`: measure a case, and write its record."""

import shutil

from pipeline.engine.lineup import Lineup
from pipeline.engine.process.supervisor import Worker
from pipeline.engine.running import run_task
from pipeline.engine.task import CaseTask
from pipeline.records.folder import CaseFolder
from pipeline.records.runs import Run
from pipeline.settings import PlannedCase, Settings


def is_current(run: Run | None, lineup: Lineup) -> bool:
    """A kernel that failed to load is tried again: what it lacked may be installed by now."""
    if run is None or run.fingerprint != lineup.fingerprint:
        return False
    unbuilt = {each.backend for each in run.measurements if each.stopped == "build_failed"}
    return not unbuilt & {each.spec.name for each in lineup.ready}


def run_case(
    settings: Settings,
    planned: PlannedCase,
    folder: CaseFolder,
    lineup: Lineup,
    worker: Worker,
    keep_outputs: bool,
) -> Run:
    shutil.rmtree(folder.path, ignore_errors=True)
    task = CaseTask(
        *(settings, planned.case, lineup.ready, lineup.stopped),
        folder=folder.path,
        saved_inputs=folder.inputs,
        keep_outputs=folder.outputs if keep_outputs else None,
    )
    run = run_task(task, worker, lineup.fingerprint)
    if printed := worker.take_output():
        folder.path.mkdir(parents=True, exist_ok=True)
        (folder.path / "printed.txt").write_text(printed, encoding="utf-8")
    folder.write_run(run)
    return run
