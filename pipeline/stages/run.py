"""`run`: measure a case, and write its record."""

import shutil
from collections.abc import Iterable
from dataclasses import replace

from pipeline.backends.user_code.loaded_files import file_state
from pipeline.engine.lineup import Lineup
from pipeline.engine.process.supervisor import Worker
from pipeline.engine.running import run_task
from pipeline.engine.soak.burning import burn_in
from pipeline.engine.task import CaseTask
from pipeline.errors import MachineFault
from pipeline.records.folder import CaseFolder
from pipeline.records.runs import Measurement, Run
from pipeline.settings import PlannedCase, Settings


def is_current(run: Run, lineup: Lineup) -> bool:
    """Whether it was measured on the code, the libraries and the device of today."""
    return run.fingerprint == lineup.fingerprint and not changed_files(run.loaded_files.items())


def changed_files(states: Iterable[tuple[str, str]]) -> list[str]:
    return sorted({path for path, state in states if file_state(path) != state})


def deserves_retry(run: Run, lineup: Lineup) -> bool:
    failed = {each.backend for each in run.measurements if _may_pass_later(each)}
    return bool(failed & {each.spec.name for each in lineup.ready})


def _may_pass_later(record: Measurement) -> bool:
    """What a kernel lacked, such as a package or memory, may be there by then."""
    return record.stopped == "build_failed" or record.may_be_machines


def require_tools(run: Run, lineup: Lineup) -> None:
    """A node that lacks a compiler must not turn finished measurements into `unsupported`."""
    measured = {each.backend for each in run.measurements if each.stopped is None}
    for name in measured & lineup.lacking.keys():
        raise MachineFault(
            f"{name} was measured in this folder, but now {lineup.lacking[name]}. Its results "
            "are kept. To run without it, name another out=."
        )


def run_case(
    settings: Settings,
    planned: PlannedCase,
    folder: CaseFolder,
    lineup: Lineup,
    worker: Worker,
    keep_outputs: bool,
) -> Run:
    """Raises MachineFault, and then an earlier record of the same code stays."""
    if not (earlier := folder.read_run()) and not folder.soak_log.exists():
        shutil.rmtree(folder.path, ignore_errors=True)
    task = CaseTask(
        *(settings, planned.case, lineup.ready, lineup.stopped),
        folder=folder.path,
        saved_inputs=folder.inputs,
        keep_outputs=folder.outputs if keep_outputs else None,
    )
    try:
        run = burn_in(task, run_task(task, worker, lineup.fingerprint), worker, folder.soak_log)
    finally:
        printed, files = worker.take_output(), worker.take_files()
    finished = {e.key for e in earlier.measurements if e.stopped is None} if earlier else set()
    for each in run.measurements:
        if _may_pass_later(each) and each.key in finished:
            raise MachineFault(f"{each.backend}, whose earlier result is kept: {each.reason}")
    if printed:
        folder.path.mkdir(parents=True, exist_ok=True)
        (folder.path / "printed.txt").write_text(printed, encoding="utf-8")
    folder.write_run(run := replace(run, loaded_files=files))
    return run
